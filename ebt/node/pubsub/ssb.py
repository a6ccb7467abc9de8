"""Opens the stream for topics on each SSB connection between two ebt-nodes.

The dialler calls `ebtNode.topics({version: 1, protocols: [...], address})`. The first packet of the
answer is the JSON `{protocol, address}`. Every later one is an RPC or an episub frame, in binary.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from ebt_node.broadcast.router import ConnectionInfo
from ebt_node.errors import NetworkError, RemoteError
from ebt_node.netproto.libp2p.keys import peer_id_from_ed25519
from ebt_node.netproto.pubsub import PeerInfo, Protocol
from ebt_node.netproto.ssb.stream import Packet, Stream
from ebt_node.node.peers.address_filter import AddressFilter
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.ssb import SsbConnected, SsbPeer
from ebt_node.node.pubsub.wires import SsbChannel, Wire
from ebt_node.node.runtime import log

METHOD = "ebtNode.topics"
VERSION = 1


class SsbTopics:
    """Gives the routers a wire to each SSB peer that is an ebt-node."""

    def __init__(
        self,
        manager: ConnectionManager,
        address_filter: AddressFilter,
        own_address: Callable[[], str | None],
        protocols: Callable[[str], Awaitable[Sequence[Protocol]]],
        serve: Callable[[Wire, ConnectionInfo], object],
    ) -> None:
        """`protocols` says what we speak with a peer, best first. `serve` takes each new wire."""
        self._manager = manager
        self._filter = address_filter
        self._address = own_address
        self._protocols = protocols
        self._serve = serve

    def on_connected(self, event: SsbConnected) -> None:
        if (peer := event.peer).connection.dialled:
            peer.tasks.spawn(self._offer(peer))
        else:
            peer.streams[METHOD] = partial(self._answer, peer)

    async def _offer(self, peer: SsbPeer) -> None:
        ours = await self._protocols(peer.id)
        offer = {"version": VERSION, "protocols": ours, "address": self._address()}
        stream = peer.connection.open(METHOD, offer)
        try:
            packets = await stream.receive()
            answer = packets[0].json() if packets else None
            if not isinstance(answer, dict) or answer.get("protocol") not in ours:
                raise NetworkError("it chose no protocol that was offered")
        except NetworkError as error:
            log.debug("no topics with %s: %s", peer.id, error)
            stream.end()
        else:
            self._start(peer, stream, Protocol(answer["protocol"]), answer, packets[1:])

    async def _answer(self, peer: SsbPeer, stream: Stream, arguments: list[Any]) -> None:
        offer = arguments[0] if arguments and isinstance(arguments[0], dict) else {}
        if offer.get("version") != VERSION or not isinstance(offer.get("protocols"), list):
            raise RemoteError(f"expected {METHOD}({{version: {VERSION}, protocols: [...]}})")
        ours = await self._protocols(peer.id)
        protocol = next((one for one in ours if one in offer["protocols"]), None)
        if protocol is None:
            raise RemoteError(f"this node speaks only {', '.join(ours)}")
        stream.send_json({"protocol": protocol, "address": self._address()})
        self._start(peer, stream, protocol, offer, [])
        await stream.wait_ended()

    def _start(
        self,
        peer: SsbPeer,
        stream: Stream,
        protocol: Protocol,
        greeting: dict[str, Any],
        heard: list[Packet],
    ) -> None:
        connection = peer.connection
        if self._manager.peers.get(peer.id) not in (peer, None):
            stream.end()  # A newer connection has taken over, and keeps its own wire.
            return
        host = connection.remote_host
        address = self._filter.address(peer.id, greeting.get("address"), host)
        record = None if address is None else address.encode()
        info = PeerInfo(peer_id_from_ed25519(connection.remote_key), record)
        wire = Wire(peer, SsbChannel(connection, stream, heard))
        self._serve(wire, ConnectionInfo(protocol, connection.dialled, host, info))
