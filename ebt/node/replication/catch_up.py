"""`sync` and `caught_up`: wait until we and one peer have nothing more for each other."""

import asyncio
import contextlib
import operator
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from ebt_node.errors import NetworkError
from ebt_node.netproto.addresses import Addresses
from ebt_node.node.feeds.events import Stored
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.feeds.missing_past import MissingPast
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.peer import Peer, Traffic
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.level_check import LevelCheck, SessionEndedError
from ebt_node.node.replication.sessions import Session, Sessions
from ebt_node.node.runtime import now
from ebt_node.replication import shortfalls
from ebt_node.replication.fetching import Progress
from ebt_node.replication.link import Link

POLL_SECONDS = 0.1
# How long a connection that crossed with ours may take to show up.
REPLACEMENT_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class SyncResult:
    """What crossed in one sync."""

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
    # A sentence for each log whose earlier entries one side lacks, and the other cannot give.
    missing: list[str] = field(default_factory=list)


class _Wait:
    """One wait, for one peer. It outlives a connection that another to the same peer replaces."""

    def __init__(self, peer_id: str, peer: Peer | None, session: Session | None) -> None:
        self.peer_id = peer_id
        self.peer = peer
        self.session = session
        self.started = self.finished = now()
        self.arrivals = 0
        self.used = {peer} if peer else set()
        self._before = peer.traffic() if peer else Traffic()

    def result(self, missing: list[str]) -> SyncResult:
        total = Traffic().plus(*(peer.traffic() for peer in self.used))
        received, sent, bytes_in, bytes_out = map(operator.sub, total, self._before)
        refusals = self.session.link.refused.items() if self.session else ()
        refused = [f"{feed} was left out: {cause}" for feed, cause in refusals]
        seconds = self.finished - self.started
        return SyncResult(
            received, sent, bytes_in, bytes_out, seconds, self._unconfirmed(), refused, missing
        )

    def mark(self) -> tuple[int, ...]:
        """Changes when messages move or are confirmed. Mere chatter is no progress."""
        if self.session is None:
            return ()
        link, peer = self.session.link, self.session.peer
        return self.arrivals, peer.sent, peer.progress_count, len(link.clock), self._unconfirmed()

    def _unconfirmed(self) -> int:
        if self.session is None:
            return 0
        link = self.session.link
        return sum(last - link.clock[feed] for feed, last in link.sent.items())


class CatchUp:
    """Sees a sync with one peer through to its end, or says why it cannot be."""

    def __init__(
        self,
        manager: ConnectionManager,
        driver: EbtDriver,
        sessions: Sessions,
        level_check: LevelCheck,
        guard: ForkGuard,
        missing_past: MissingPast,
        settle_trims: Callable[[], Awaitable[None]],
        settle_blobs: Callable[[SsbPeer], Awaitable[None]],
        settle_receipts: Callable[[Session], Awaitable[None]],
    ) -> None:
        self._manager = manager
        self._driver = driver
        self._sessions = sessions.by_peer
        self._level_check = level_check
        self._guard = guard
        self._missing_past = missing_past
        self._settle_trims = settle_trims
        self._settle_blobs = settle_blobs
        self._settle_receipts = settle_receipts
        self._waits: set[_Wait] = set()

    async def sync(
        self, addresses: Addresses, timeout: float, on_progress: Callable[[Progress], object] | None
    ) -> SyncResult:
        wait = self._new_wait(addresses[0].id)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._guard.trusting(wait.peer_id))
            try:
                async with asyncio.timeout(timeout):
                    connecting = self._manager.connection_to(addresses, check=True)
                    wait.peer = await stack.enter_async_context(connecting)
            except TimeoutError:
                raise NetworkError(
                    f"{addresses[0]} did not answer in {timeout:g} s;"
                    " check the address, or raise --timeout"
                ) from None
            await self._watch(wait, timeout, on_progress)
            return wait.result(await self._missing(wait.session.link) if wait.session else [])

    async def caught_up(self, peer_id: str, timeout: float) -> None:
        await self._watch(self._new_wait(peer_id), timeout, None)

    def on_stored(self, event: Stored) -> None:
        """What a peer holds counts, whoever sent it. Other feeds' traffic hides no stall."""
        for wait in self._waits:
            clock = wait.session.link.clock if wait.session else {}
            wait.arrivals += any(
                clock.get(run.feed, 0) >= (run.head.first if run.is_past else run.head.sequence)
                for run in event.runs
                if run.added or run.skipped
            )

    async def _missing(self, link: Link) -> list[str]:
        remarks = shortfalls.remarks(self._driver.state, link)
        return remarks + await self._missing_past.of_all(among=link.clock)

    def _new_wait(self, peer_id: str) -> _Wait:
        return _Wait(peer_id, self._manager.peers.get(peer_id), self._sessions.get(peer_id))

    async def _watch(
        self, wait: _Wait, timeout: float, on_progress: Callable[[Progress], object] | None
    ) -> None:
        """Fails after `timeout` seconds in which nothing moved."""
        waiting = asyncio.create_task(self._until_level(wait))
        self._waits.add(wait)
        try:
            mark, moved_at = wait.mark(), now()
            while not (await asyncio.wait([waiting], timeout=min(POLL_SECONDS, timeout)))[0]:
                if on_progress is not None:
                    on_progress(self._driver.state.fetching.progress())
                if wait.mark() != mark:
                    mark, moved_at = wait.mark(), now()
                elif now() - moved_at >= timeout:
                    raise NetworkError(
                        f"the sync with {wait.peer_id} made no progress for {timeout:g} s;"
                        " see `ebt-node explain FEED`, or raise --timeout"
                    )
            waiting.result()
        finally:
            self._waits.remove(wait)
            waiting.cancel()
        await self._guard.level_with(wait.peer_id)

    async def _until_level(self, wait: _Wait) -> None:
        while True:
            session = await self._next_session(wait)
            with contextlib.suppress(SessionEndedError):
                wait.finished = await self._level_check.until_level(session, wait.mark)
                await self._settle_trims()
                steps = session.peer.progress_count
                await self._settle_blobs(session.peer)
                if session.peer.progress_count != steps:
                    wait.finished = now()
                await self._settle_receipts(session)
                if session.link.gaps or session.link.its_level.gaps:  # A receipt may close one.
                    wait.finished = await self._level_check.until_level(session, wait.mark)
                if found := shortfalls.of_link(self._driver.state, session.link):
                    more = f" (and {len(found) - 1:,} more feeds)" * (len(found) > 1)
                    raise NetworkError(f"not level, though all else has crossed: {found[0]}{more}")
                return

    async def _next_session(self, wait: _Wait) -> Session:
        peer_id, peers = wait.peer_id, self._manager.peers
        while True:
            wait.peer = peer = peers.get(peer_id, wait.peer)
            if peer is None:
                raise NetworkError(f"{peer_id} is not connected; connect to it first")
            await self._driver.changed.until(partial(self._has_answered, peer))
            if (session := self._sessions.get(peer_id)) is not None:
                wait.used.add(session.peer)
                wait.peer, wait.session = session.peer, session
                return session
            is_back = partial(peers.__contains__, peer_id)
            if peer.error or not await self._manager.changed.within(REPLACEMENT_SECONDS, is_back):
                cause = peer.error or peer.connection.error or "it hung up; it may block you"
                raise NetworkError(f"the sync with {peer_id} was cut short: {cause}")

    def _has_answered(self, peer: Peer) -> bool:
        """With a session, a refusal, or the end of this connection."""
        is_current = self._manager.peers.get(peer.id) is peer
        return peer.id in self._sessions or peer.error is not None or not is_current
