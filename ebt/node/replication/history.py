"""Decides, for each peer, when replication falls back on history streams."""

import asyncio
from typing import Any

from ebt_node.netproto.ssb import history
from ebt_node.netproto.ssb.stream import Stream
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.peers.peer import Peer
from ebt_node.node.replication.history_fetching import HistorySession
from ebt_node.node.replication.history_serving import Growth, HistoryServer
from ebt_node.node.replication.service import Replication
from ebt_node.storage.db import forks

# A peer that has dialled us, and has not begun to replicate by then, is asked for its feeds.
SILENCE_SECONDS = 5.0
# Each costs a stream for every feed that we fetch, and anyone can dial.
MAX_STRANGERS = 16


class Histories:
    def __init__(self, ledger: Ledger, replication: Replication) -> None:
        self._ledger = ledger
        self._replication = replication
        self._growth = Growth(ledger)
        # Set once the peer is known not to use EBT.
        self._without_ebt: dict[Peer, asyncio.Event] = {}
        self._strangers: set[Peer] = set()
        replication.fallback = self._on_refused

    def attach(self, peer: Peer) -> None:
        server = HistoryServer(peer, self._ledger, self._growth)
        without_ebt = self._without_ebt[peer] = asyncio.Event()

        async def serve(stream: Stream, arguments: list[Any]) -> None:
            request = history.decode_request(arguments)
            if request.live and not peer.connection.dialled:
                without_ebt.set()
            await server.serve(stream, request)

        peer.streams[history.METHOD] = serve
        fetching = peer.tasks.spawn(self._fetch(peer, server, without_ebt))
        fetching.add_done_callback(lambda _: self._leave(peer))

    async def _on_refused(self, peer: Peer) -> None:
        if peer in self._without_ebt:
            self._without_ebt[peer].set()

    async def _fetch(self, peer: Peer, server: HistoryServer, without_ebt: asyncio.Event) -> None:
        ledger, replication, dialled = self._ledger, self._replication, peer.connection.dialled
        try:
            await asyncio.wait_for(without_ebt.wait(), None if dialled else SILENCE_SECONDS)
        except TimeoutError:
            without_ebt.set()
        if self._is_taken(peer):
            return
        forked = await ledger.store.read(forks.forked_at, peer.id)
        if self._is_taken(peer) or not (dialled or self._has_room_for(peer)):
            return
        with replication.hosting(
            peer,
            forked,
            lambda link: HistorySession(peer, link, ledger, replication.ingest, server),
        ) as session:
            await session.run()

    def _is_taken(self, peer: Peer) -> bool:
        session = self._replication.sessions.get(peer.id)
        has_used_ebt = peer in self._replication.failures or (session and session.peer is peer)
        return bool(peer.connection.closed or has_used_ebt)

    def _has_room_for(self, peer: Peer) -> bool:
        if peer.id not in self._ledger.ebt.holdings.wanted:
            if len(self._strangers) >= MAX_STRANGERS:
                return False
            self._strangers.add(peer)
        return True

    def _leave(self, peer: Peer) -> None:
        del self._without_ebt[peer]
        self._strangers.discard(peer)
