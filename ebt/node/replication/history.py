"""Decides, for each peer, when replication falls back on history streams."""

import asyncio
from typing import Any

from ebt_node.netproto.ssb import history
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.feeds.reader import Reader
from ebt_node.node.peers.ssb import SsbConnected, SsbDisconnected, SsbPeer
from ebt_node.node.replication.clocks import Recalled
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.history_fetching import HistorySession
from ebt_node.node.replication.history_serving import HistoryServer
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.replication.sessions import Sessions
from ebt_node.node.runtime import at_most
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import forks

# A peer that has dialled us, and has not begun to replicate by then, is asked for its feeds.
SILENCE_SECONDS = 5.0
# Each costs a stream for every feed that we fetch, and anyone can dial.
MAX_STRANGERS = 16


class HistoryStreams:
    """Serves history streams to every peer, and fetches by them from one that has no EBT."""

    def __init__(
        self, driver: EbtDriver, sessions: Sessions, ingest: Ingest, store: Store, reader: Reader
    ) -> None:
        self._driver = driver
        self._sessions = sessions
        self._ingest = ingest
        self._store = store
        self._reader = reader
        self._servers: dict[SsbPeer, HistoryServer] = {}
        self._strangers: set[SsbPeer] = set()

    def on_connected(self, event: SsbConnected) -> None:
        peer, asks_for_live = event.peer, asyncio.Event()
        server = self._servers[peer] = HistoryServer(peer, self._driver, self._store, self._reader)

        async def serve(stream: Stream, arguments: list[Any]) -> None:
            request = history.decode_request(arguments)
            if request.live:
                asks_for_live.set()
            await server.serve(stream, request)

        async def fetch_unless_it_offers_ebt() -> None:
            await at_most(SILENCE_SECONDS, asks_for_live.wait())
            await self.fetch(peer)

        peer.streams[history.METHOD] = serve
        if not peer.connection.dialled:
            peer.tasks.spawn(fetch_unless_it_offers_ebt())

    def on_disconnected(self, event: SsbDisconnected) -> None:
        del self._servers[event.peer]
        self._strangers.discard(event.peer)

    async def fetch(self, peer: SsbPeer) -> None:
        """Until the connection ends, or an EBT stream takes over."""
        if self._has_used_ebt(peer):
            return
        forked = await self._store.read(forks.forked_at, peer.id)
        if self._has_used_ebt(peer) or not (peer.connection.dialled or self._take_slot(peer)):
            return
        with self._sessions.open(
            peer,
            lambda link: HistorySession(
                peer, link, self._driver, self._ingest, self._servers[peer]
            ),
            Recalled({}, False, forked),
        ) as session:
            await session.run()

    def _has_used_ebt(self, peer: SsbPeer) -> bool:
        session = self._sessions.by_peer.get(peer.id)
        return bool(peer.connection.closed or peer.error or (session and session.peer is peer))

    def _take_slot(self, peer: SsbPeer) -> bool:
        if peer.id not in self._driver.state.holdings.wanted:
            if len(self._strangers) >= MAX_STRANGERS:
                return False
            self._strangers.add(peer)
        return True
