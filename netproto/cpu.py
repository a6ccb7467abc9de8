"""Shares the event loop's time fairly among connections.

A connection is charged the time for which its socket and its tasks hold the loop. After each
`TIME_SLICE` of that it yields, and waits until its use is back within its share. Each connection
that waits so has an equal share, and all the others that have had work lately get one more between
them. A connection with no competition has the whole loop, so it only yields and never waits.

The time is taken by the wall clock. On a busy machine, CPU time would understate what others lose.

A single packet cannot be interrupted, but its sender waits for as long afterwards.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from ebt_node.netproto.turns import Turns

# Seconds that a connection may use before the others get a turn.
TIME_SLICE = 0.002
# A connection keeps its claim to a share for this long after it has had work, since more is likely
# to follow: a commit, a reply, or the peer's next request.
ACTIVE_SECONDS = 0.1

Result = TypeVar("Result")


class CpuScheduler:
    """Knows which of a node's connections compete for the loop."""

    def __init__(self) -> None:
        self._waiting: set[CpuAccount] = set()
        # When each of the others last had work, the latest last.
        self._active: dict[CpuAccount, float] = {}

    def worked(self, account: "CpuAccount") -> None:
        if account not in self._waiting:
            self._active.pop(account, None)
            self._active[account] = time.monotonic()

    def waits(self, account: "CpuAccount") -> None:
        self._active.pop(account, None)
        self._waiting.add(account)

    def resumes(self, account: "CpuAccount") -> None:
        self._waiting.discard(account)
        self.worked(account)

    def remove(self, account: "CpuAccount") -> None:
        self._active.pop(account, None)
        self._waiting.discard(account)

    def shares(self, since: float) -> int:
        """Into how many equal shares the time since then is divided."""
        return len(self._waiting) + self._was_any_active(since)

    def is_next(self, account: "CpuAccount", since: float) -> bool:
        """When every connection with work is waiting, the one least in debt need not."""
        if self._was_any_active(since):
            return False
        return all(account.debt <= other.debt for other in self._waiting)

    def _was_any_active(self, since: float) -> bool:
        latest = next(reversed(self._active.values()), None)
        return latest is not None and latest >= since - ACTIVE_SECONDS


class CpuAccount:
    """Counts the loop's time that one connection costs, and says when its work must wait."""

    def __init__(self, scheduler: CpuScheduler) -> None:
        self.scheduler = scheduler
        # Seconds that it has used beyond its share.
        self.debt = 0.0
        self._loop = asyncio.get_running_loop()
        self._turns = Turns(self._offer_turn)
        # Seconds that it has used of its present slice.
        self.used = 0.0
        self._settled_at = time.monotonic()
        self._timer: asyncio.Handle | None = None
        self._closed = False

    @property
    def must_yield(self) -> bool:
        return self.used >= TIME_SLICE and not self._closed

    def run(self, work: Callable[..., Result], *arguments: object) -> Result:
        """Call a function, and charge for it."""
        start = time.perf_counter()
        try:
            return work(*arguments)
        finally:
            self.used += time.perf_counter() - start
            if not self._closed:
                self.scheduler.worked(self)

    def metered(self, work: Coroutine[Any, Any, Result]) -> Coroutine[Any, Any, Result]:
        """The same coroutine, charged for the time that it runs and not for its waits."""
        return _Metered(work, self)

    def turn(self) -> asyncio.Future[None] | None:
        """None if more work may start now; otherwise a place in the connection's queue for it."""
        turns = self._turns
        if self._closed:
            return None
        if not (turns.has_waiters or turns.is_taken) and (not self.must_yield or self._renews()):
            return None
        waiter = turns.join()
        self._offer_turn()
        return waiter

    def close(self) -> None:
        """Nothing waits from here on, so that the connection's tasks can end."""
        self._closed = True
        self.scheduler.remove(self)
        self._turns.wake_all()
        if self._timer is not None:
            self._timer.cancel()

    def _renews(self) -> bool:
        """A slice that took long to use up is followed by the next, since yielding has a cost."""
        now = time.monotonic()
        is_light = self.used < 2 * TIME_SLICE and now - self._settled_at >= ACTIVE_SECONDS
        if is_light and not self.debt and self._timer is None:
            self.used, self._settled_at = 0, now
        return not self.used

    def _offer_turn(self) -> None:
        if self._turns.is_taken or self._timer is not None or not self._turns.has_waiters:
            return
        if self.must_yield:
            self.scheduler.waits(self)
            # Unlike `call_soon`, this runs after the sockets that are ready have been read.
            self._timer = self._loop.call_later(0, self._settle)
        else:
            self._turns.wake_next()

    def _settle(self) -> None:
        """Set what was used against the connection's share of the time that has passed."""
        since, now = self._settled_at, time.monotonic()
        shares = self.scheduler.shares(since)
        self.debt = max(0, self.debt + self.used - (now - since) / shares)
        self.used, self._settled_at = 0, now
        if self.debt >= TIME_SLICE and not self.scheduler.is_next(self, since):
            # It looks again before long, since its share grows when the others finish.
            wait = min(self.debt * shares, ACTIVE_SECONDS)
            self._timer = self._loop.call_later(wait, self._settle)
        else:
            self._timer = None
            self.scheduler.resumes(self)
            self._turns.wake_next()


class _Metered(Coroutine[Any, Any, Result], Generator[Any, Any, Result]):
    """A coroutine that runs each step of another on an account."""

    def __init__(self, work: Coroutine[Any, Any, Result], account: CpuAccount) -> None:
        self._work = work
        self._run = account.run

    def send(self, value: Any) -> Any:
        return self._run(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return self._run(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, Any, Result]:
        return self
