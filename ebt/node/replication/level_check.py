"""Finds out when a session is level. Each kind of peer shows that in its own way."""

import asyncio
from collections.abc import Callable
from functools import partial

from ebt_node.errors import StorageError
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.fork_detection import ForkDetector
from ebt_node.node.replication.history_fetching import HistorySession
from ebt_node.node.replication.sessions import Session
from ebt_node.node.runtime import now

# A classic peer never says that it is done. ssb-db2 holds messages for up to 375 ms.
QUIET_SECONDS = 0.5
# It drops in silence what does not fit its branch, so after this long we look for a fork.
SUSPICION_SECONDS = 1.5
POLL_SECONDS = 0.1


class SessionEndedError(Exception):
    """The session ended before it was level. Another with the same peer may follow."""


class LevelCheck:
    """Waits until neither end of a session has anything more for the other."""

    def __init__(self, driver: EbtDriver, forks: ForkDetector) -> None:
        self._driver = driver
        self._ebt = driver.state
        self._forks = forks

    async def until_level(self, session: Session, mark: Callable[[], object]) -> float:
        """Returns when the last of the work was done. `mark` changes whenever messages move."""
        if isinstance(session, HistorySession):
            return await self._by_history(session)
        if session.link.native:
            return await self._by_probe(session)
        return await self._by_clock(session, mark)

    async def _by_probe(self, session: Session) -> float:
        link = session.link
        with self._driver.step() as ebt:
            ebt.forget_answer(link)
        while True:
            await self._locally_level(session)
            if link.has_answered(link.asked):
                return now()
            with self._driver.step() as ebt:
                probe = ebt.probe(link)
            await self._until(session, partial(link.has_answered, probe))

    async def _by_clock(self, session: Session, mark: Callable[[], object]) -> float:
        seen, last_mark, moved_at, finished = None, mark(), now(), now()
        while True:
            await self._locally_level(session)
            if session.link.sent and await session.confirm_by_clock():
                seen = None
                if mark() != last_mark:
                    last_mark, moved_at = mark(), now()
                elif now() - moved_at > SUSPICION_SECONDS:
                    for feed in session.link.sent:
                        self._forks.investigate(session.peer, feed)
                await asyncio.sleep(POLL_SECONDS if session.link.sent else 0)
            elif seen == session.activity:
                return finished
            else:
                finished, seen = now(), session.activity
                await _let_peer_speak(session)

    async def _by_history(self, session: HistorySession) -> float:
        seen, finished = None, now()
        while True:
            await self._until(session, session.is_idle)
            await self._locally_level(session)
            if not await session.confirm():
                await asyncio.sleep(POLL_SECONDS)
            elif seen == session.chatter() and session.is_idle():
                return finished
            else:
                finished, seen = now(), session.chatter()
                await _let_peer_speak(session)

    async def _locally_level(self, session: Session) -> None:
        fetching = self._ebt.fetching

        def is_level() -> bool:
            if not self._ebt.is_level(session.link) or self._forks.is_busy(session.peer):
                return False
            # Another peer may be filling a gap, after which this one has more to give.
            return not any(map(fetching.sources.offers, fetching.gaps(session.link)))

        await self._until(session, is_level)

    async def _until(self, session: Session, ready: Callable[[], object]) -> None:
        ebt = self._ebt
        await self._driver.changed.until(lambda: session.stopped or ebt.pause_cause or ready())
        if ebt.pause_cause:
            raise StorageError(ebt.pause_cause)
        if session.stopped:
            raise SessionEndedError


async def _let_peer_speak(session: Session) -> None:
    await session.calls.round_trip()
    await asyncio.sleep(QUIET_SECONDS)
