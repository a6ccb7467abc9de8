"""Every method that the owner's key may call, by its name in ssb-server."""

from functools import partial
from typing import Any

from orjson import Fragment

from ebt_node.muxrpc_api import friends, invites, messages
from ebt_node.muxrpc_api.blobs import OwnerBlobs
from ebt_node.muxrpc_api.sources import Stretches
from ebt_node.muxrpc_api.streams import MessageStreams
from ebt_node.netproto.ssb import blobs, history, ping
from ebt_node.netproto.ssb.muxrpc import encode_json
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.blobs.serving import BlobServer
from ebt_node.node.node import Node, services_of
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.replication.history_serving import HistoryServer


class Methods:
    """Holds what all scripts share, and gives each its handlers."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._blobs = OwnerBlobs(node)
        self._stretches = Stretches()

    def offer_to(self, peer: SsbPeer) -> None:
        """The caller must have proved the node's own key."""
        node, streams = self._node, MessageStreams(self._node, self._stretches)
        peer.calls |= {
            "publish": partial(messages.publish, node),
            "private.publish": partial(messages.publish_private, node),
            "get": partial(messages.get, node),
            "latestSequence": partial(messages.latest_sequence, node),
            "friends.isFollowing": partial(friends.is_following, node),
            "friends.isBlocking": partial(friends.is_blocking, node),
            "friends.hops": partial(friends.hops, node),
            "blobs.want": self._blobs.after_adding(self._blobs.want),
            "invite.create": partial(invites.create, node),
        }
        sources = {
            "latest": streams.latest,
            "createLogStream": streams.log,
            "createUserStream": streams.user,
            "messagesByType": streams.by_type,
        }
        peer.streams |= {**sources, "blobs.add": self._blobs.add}
        peer.kinds |= {**dict.fromkeys(sources, "source"), "blobs.add": "sink"}
        self._offer_what_peers_get(peer)

    async def close(self) -> None:
        await self._blobs.close()

    def _offer_what_peers_get(self, peer: SsbPeer) -> None:
        """The node's services would serve these too, but would also replicate with the script."""
        services, after_adding = services_of(self._node), self._blobs.after_adding
        feeds = HistoryServer(peer, services.driver, services.opened.store, services.reader)
        files = BlobServer(peer, services.blob_store)

        async def send_history(stream: Stream, arguments: list[Any]) -> None:
            await feeds.serve(stream, history.decode_request(arguments))

        async def size(arguments: list[Any]) -> object:
            # A plain None would be sent as false.
            return Fragment(encode_json(await files.size(arguments)))

        peer.calls[blobs.HAS] = after_adding(self._blobs.has)
        peer.calls[blobs.SIZE] = after_adding(size)
        peer.streams[blobs.GET] = peer.streams[blobs.GET_SLICE] = after_adding(files.send)
        peer.streams |= {history.METHOD: send_history, ping.PING: ping.answer_pings}
