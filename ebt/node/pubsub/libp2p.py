"""Opens the pubsub stream on each libp2p connection."""

import asyncio
from contextlib import suppress
from functools import partial

from ebt_node.broadcast.router import ConnectionInfo
from ebt_node.errors import NetworkError
from ebt_node.netproto.libp2p.dialects import Dialect
from ebt_node.netproto.libp2p.reopening import ReopeningChannel
from ebt_node.netproto.pubsub import PeerInfo
from ebt_node.node.peers.libp2p import Libp2pConnected, Libp2pPeer
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.pubsub.routers import RpcDriver
from ebt_node.node.pubsub.wires import Wire
from ebt_node.node.runtime import Tasks


class Libp2pTopics:
    """Gives the router a wire to each libp2p peer that speaks pubsub."""

    def __init__(self, manager: ConnectionManager, driver: RpcDriver, *, adapts_ids: bool) -> None:
        self._manager = manager
        self._driver = driver
        self._adapts_ids = adapts_ids
        # Not the peer's own, so that what it sent just before it left is still read.
        self._tasks = Tasks()

    def on_connected(self, event: Libp2pConnected) -> None:
        peer, dialect = event.peer, Dialect()
        info = PeerInfo(peer.connection.remote_peer)
        peer.connection.start(self._driver.router.protocols, peer.ours)
        self._tasks.spawn(_identify(peer, dialect, info))
        self._tasks.spawn(peer.connection.metered(self._serve(peer, dialect, info)))

    async def close(self) -> None:
        """Hang up first, since to close a stream would drop what is queued on it."""
        ours = [peer.id for peer in self._manager.peers.values() if isinstance(peer, Libp2pPeer)]
        await asyncio.gather(*map(self._manager.hang_up, ours))
        await self._tasks.close()

    async def _serve(self, peer: Libp2pPeer, dialect: Dialect, info: PeerInfo) -> None:
        connection = peer.connection
        try:
            channel = await connection.open_pubsub()
        except NetworkError as error:
            peer.error = f"no topics: {error}"
            return
        finally:
            peer.negotiated.set()
        if self._manager.peers.get(peer.id) in (peer, None):
            greet = partial(self._driver.greet, peer.id)
            stream = ReopeningChannel(
                connection, channel, lambda: dialect.reads_large_frames, greet
            )
            wire = Wire(peer, stream, dialect if self._adapts_ids else None)
            await self._driver.serve(
                wire, ConnectionInfo(stream.protocol, connection.dialled, wire.host, info)
            )
        if not connection.closed:
            # A peer says its subscriptions once, so only a new connection can start afresh.
            connection.close(NetworkError("the peer ended our pubsub stream"))


async def _identify(peer: Libp2pPeer, dialect: Dialect, info: PeerInfo) -> None:
    """Pubsub works without the answer, and the transport has logged any failure."""
    with suppress(NetworkError):
        told = await peer.connection.identify()
        dialect.identified(told.agent)
        info.record = None if told.record is None else told.record.envelope
