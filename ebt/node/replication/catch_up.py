"""Waits until we and one peer have nothing more for each other."""

import asyncio
import contextlib
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ebt_node.errors import NetworkError, StorageError
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.node.peers.manager import Connections
from ebt_node.node.peers.peer import Peer, Traffic
from ebt_node.node.replication.history_fetching import HistorySession
from ebt_node.node.replication.service import Replication
from ebt_node.node.replication.session import BaseSession
from ebt_node.replication import shortfalls
from ebt_node.storage.db.writing import Appended

# A classic peer never says that it is done. ssb-db2 holds messages for up to 375 ms.
QUIET_SECONDS = 0.5
# It drops in silence what does not fit its branch, so after this long we look for a fork.
SUSPICION_SECONDS = 1.5
POLL_SECONDS = 0.1
# How long a connection that crossed with ours may take to show up.
REPLACEMENT_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class SyncResult:
    # Messages and log entries.
    received: int
    sent: int
    # TCP bytes.
    bytes_in: int
    bytes_out: int
    # From the dial until all was stored.
    seconds: float
    # Of those sent, how many a classic peer gave no way to confirm.
    unconfirmed: int
    # A sentence for each feed that was left out, since the peer's copy is forked or invalid.
    refused: list[str]


class Levelling:
    """One wait, for one peer. It outlives a connection that another to the same peer replaces."""

    def __init__(
        self, peer_id: str, ledger: Ledger, connections: Connections, replication: Replication
    ) -> None:
        self._peer_id = peer_id
        self._ledger = ledger
        self._connections = connections
        self._replication = replication
        self._started = self._finished = ledger.now()
        self._peer = connections.peers.get(peer_id)
        self._session = replication.sessions.get(peer_id)
        self._used = {self._peer} if self._peer else set()
        self._arrivals = 0
        self._before = self._peer.traffic() if self._peer else Traffic()

    def result(self) -> SyncResult:
        total = Traffic().plus(*(peer.traffic() for peer in self._used))
        received, sent, bytes_in, bytes_out = map(operator.sub, total, self._before)
        seconds, session = self._finished - self._started, self._session
        refusals = session.refusals.items() if session else ()
        refused = [f"{feed} was left out: {cause}" for feed, cause in refusals]
        return SyncResult(
            received, sent, bytes_in, bytes_out, seconds, self._unconfirmed(), refused
        )

    async def wait(self, timeout: float, on_progress: Callable[[], object] | None = None) -> None:
        """Fails after `timeout` seconds in which nothing moved."""
        waiting = asyncio.create_task(self._until_level())
        self._ledger.on_stored.append(self._count_arrival)
        try:
            mark, moved_at = self._mark(), self._ledger.now()
            while not (await asyncio.wait([waiting], timeout=min(POLL_SECONDS, timeout)))[0]:
                if on_progress is not None:
                    on_progress()
                if self._mark() != mark:
                    mark, moved_at = self._mark(), self._ledger.now()
                elif self._ledger.now() - moved_at >= timeout:
                    raise NetworkError(
                        f"the sync with {self._peer_id} made no progress for {timeout:g} s;"
                        " see `ebt-node explain FEED`, or raise --timeout"
                    )
            waiting.result()
        finally:
            self._ledger.on_stored.remove(self._count_arrival)
            waiting.cancel()

    async def _until_level(self) -> None:
        while True:
            session = await self._next_session()
            with contextlib.suppress(_SessionEndedError):
                if isinstance(session, HistorySession):
                    await self._level_history(session)
                elif session.link.native:
                    await self._level_native(session)
                else:
                    await self._level_classic(session)
                for chore in self._replication.after_level:
                    await chore(session.peer)
                if found := shortfalls.of_link(self._ledger.ebt, session.link):
                    more = f" (and {len(found) - 1:,} more feeds)" * (len(found) > 1)
                    raise NetworkError(f"not level, though all else has crossed: {found[0]}{more}")
                return

    async def _next_session(self) -> BaseSession:
        replication, changed = self._replication, self._ledger.changed
        while True:
            self._peer = peer = self._connections.peers.get(self._peer_id, self._peer)
            if peer is None:
                raise NetworkError(f"{self._peer_id} is not connected; connect to it first")
            await changed.until(partial(self._has_answered, peer))
            if (session := replication.sessions.get(self._peer_id)) is not None:
                self._used.add(session.peer)
                self._peer, self._session = session.peer, session
                return session
            reason = replication.failures.get(peer)
            if reason or not await changed.within(REPLACEMENT_SECONDS, self._is_connected):
                cause = reason or peer.connection.error or "it hung up; it may block you"
                raise NetworkError(f"the sync with {self._peer_id} was cut short: {cause}")

    def _has_answered(self, peer: Peer) -> bool:
        """With a session, a refusal, or the end of this connection."""
        return (
            peer.id in self._replication.sessions
            or peer in self._replication.failures
            or self._connections.peers.get(peer.id) is not peer
        )

    async def _level_native(self, session: BaseSession) -> None:
        link = session.link

        def is_answered(probe: int) -> bool:
            # Another wait on this link may have sent a later probe, which supersedes ours.
            return link.level_at is not None and link.level_at >= probe

        link.level_at = None
        while True:
            await self._locally_level(session)
            self._finished = self._ledger.now()
            if is_answered(link.asked):
                return
            self._ledger.ebt.probe(link)
            answered = partial(is_answered, link.asked)
            self._ledger.react()
            await self._until(session, answered)

    async def _level_classic(self, session: BaseSession) -> None:
        seen, mark, moved_at = None, self._mark(), self._ledger.now()
        _ = session.asker  # Its first call must go out ahead of our messages.
        while True:
            await self._locally_level(session)
            if session.link.sent and await confirm_by_clock(session, self._ledger):
                seen = None
                if self._mark() != mark:
                    mark, moved_at = self._mark(), self._ledger.now()
                elif self._ledger.now() - moved_at > SUSPICION_SECONDS:
                    for feed in session.link.sent:
                        self._replication.forensics.investigate(session.peer, feed)
                await asyncio.sleep(POLL_SECONDS if session.link.sent else 0)
            elif seen == session.activity:
                return
            else:
                self._finished, seen = self._ledger.now(), session.activity
                await _let_peer_speak(session)

    async def _level_history(self, session: HistorySession) -> None:
        seen = None
        while True:
            await self._until(session, session.is_idle)
            await self._locally_level(session)
            if not await session.confirm():
                await asyncio.sleep(POLL_SECONDS)
            elif seen == session.chatter() and session.is_idle():
                return
            else:
                self._finished, seen = self._ledger.now(), session.chatter()
                await _let_peer_speak(session)

    async def _locally_level(self, session: BaseSession) -> None:
        ebt, forensics = self._ledger.ebt, self._replication.forensics

        def is_level() -> bool:
            if not ebt.is_level(session.link) or forensics.is_busy(session.peer):
                return False
            # Another peer may be filling a gap, after which this one has more to give.
            return not any(map(ebt.fetching.sources.offers, ebt.fetching.gaps(session.link)))

        await self._until(session, is_level)

    async def _until(self, session: BaseSession, ready: Callable[[], object]) -> None:
        ingest = self._replication.ingest
        await self._ledger.changed.until(lambda: session.stopped or ingest.trouble or ready())
        if ingest.trouble:
            raise StorageError(ingest.trouble)
        if session.stopped:
            raise _SessionEndedError

    def _is_connected(self) -> bool:
        return self._peer_id in self._connections.peers

    def _count_arrival(self, appended: Appended) -> None:
        """What this peer holds counts, whoever sent it. Other feeds' traffic hides no stall."""
        clock = self._session.link.clock if self._session else {}
        self._arrivals += clock.get(appended.feed, 0) >= appended.head.sequence

    def _mark(self) -> tuple[int, ...]:
        """Changes when messages move or are confirmed. Mere chatter is no progress."""
        if self._session is None:
            return ()
        link, peer = self._session.link, self._session.peer
        return self._arrivals, peer.sent, peer.steps, len(link.clock), self._unconfirmed()

    def _unconfirmed(self) -> int:
        if self._session is None:
            return 0
        link = self._session.link
        return sum(last - link.clock[feed] for feed, last in link.sent.items())


class _SessionEndedError(Exception):
    pass


async def _let_peer_speak(session: BaseSession) -> None:
    await session.asker.round_trip()
    await asyncio.sleep(QUIET_SECONDS)


async def confirm_by_clock(session: BaseSession, ledger: Ledger) -> bool:
    """Ask a classic peer how much of what we sent it has stored. False if it will not say."""
    clock = await session.asker.clock()
    if clock is None or session.stopped:
        return False
    link = session.link
    for feed, sent in list(link.sent.items()):
        if type(held := clock.get(feed)) is int and held > link.clock[feed]:
            link.learn(feed, min(held, sent))
    ledger.changed.notify()
    return True
