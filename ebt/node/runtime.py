"""What every service needs of the event loop: the log, clocks, waits, timers and tasks."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from ebt_node.errors import StorageError

log = logging.getLogger("ebt_node")

TURN_SECONDS = 0.02

Key = TypeVar("Key")
Result = TypeVar("Result")
Work = Coroutine[Any, Any, Any]


def now() -> float:
    """The event loop's clock, in seconds. It is the time that every state machine is given."""
    return asyncio.get_running_loop().time()


def now_ms() -> int:
    """Milliseconds since 1970, as messages and records are stamped."""
    return time.time_ns() // 1_000_000


async def at_most(seconds: float | None, waiting: Awaitable[object]) -> None:
    """Wait for something, and give up quietly after so long."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await waiting


def count_down(counts: Counter[Key], key: Key) -> None:
    """Take one from a count of users, and forget the key when none is left."""
    counts[key] -= 1
    if counts[key] <= 0:
        del counts[key]


class Signal:
    """Wakes only the waiters whose condition has come true, in the order that they came."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], Callable[[], object]] = {}

    def notify(self) -> None:
        for waiter, ready in self._waiters.items():
            if not waiter.done() and ready():
                waiter.set_result(None)

    async def until(self, ready: Callable[[], object]) -> None:
        while not ready():
            waiter = asyncio.get_running_loop().create_future()
            self._waiters[waiter] = ready
            try:
                await waiter
            finally:
                del self._waiters[waiter]

    async def within(self, seconds: float | None, ready: Callable[[], object]) -> bool:
        """Whether the condition came true in time."""
        if ready():
            return True
        try:
            async with asyncio.timeout(seconds):
                await self.until(ready)
        except TimeoutError:
            return False
        return True


class Pace:
    """Lets other tasks run during a loop whose steps may be slow, and may never wait."""

    def __init__(self) -> None:
        # Not the loop's clock, which uvloop advances only between turns.
        self._began = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() - self._began >= TURN_SECONDS

    async def pause(self) -> None:
        await asyncio.sleep(0)
        self._began = time.monotonic()


async def paced_map(function: Callable[[Key], Result], items: Iterable[Key]) -> list[Result]:
    """As `map`, for a list that may be too long for one turn. It does not wait for a short one."""
    results, pace = [], Pace()
    for item in items:
        results.append(function(item))
        if pace.is_due():
            await pace.pause()
    return results


class RateLimit:
    """Gives out so many turns a second, after a burst."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._interval = 1 / per_second
        self.burst_seconds = burst / per_second
        self._next_turn = -math.inf

    def take(self, longest_wait: float) -> float | None:
        """The seconds until the caller's turn. None if that is too long, and then it has none."""
        turn = max(self._next_turn, now() - self.burst_seconds)
        if turn > now() + longest_wait:
            return None
        self._next_turn = turn + self._interval
        return max(0, turn - now())


class Alarm:
    """The one timer of a state machine's driver."""

    def __init__(self, ring: Callable[[], object]) -> None:
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None
        # Kept here, since uvloop's handle of a time that has passed cannot tell it.
        self._deadline = 0.0
        self._stopped = False

    def set(self, deadline: float | None) -> None:
        """An alarm that rings early does no harm, so it is moved only to come sooner."""
        if deadline is None or self._stopped:
            return
        if self._timer is not None:
            if self._deadline <= deadline:
                return
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(deadline, self._on_timer)
        self._deadline = deadline

    def stop(self) -> None:
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()

    def _on_timer(self) -> None:
        self._timer = None
        self._ring()


class Tasks:
    """Background work that ends with its owner."""

    def __init__(self, wrap: Callable[[Work], Work] = lambda work: work) -> None:
        """`wrap` is applied to each coroutine, as to charge a connection for its CPU time."""
        self._wrap = wrap
        self._running: set[asyncio.Task[Any]] = set()
        self._closed = False

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """The caller must look at the outcome."""
        task = asyncio.create_task(self._wrap(work))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        if self._closed:
            task.cancel()
        return task

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
        """As `start`, for work whose failure is a fault, and is logged."""
        task = self.start(work)
        task.add_done_callback(_log_failure)
        return task

    async def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Do a caller's work, and raise StorageError if the owner closes meanwhile."""
        task, caller = self.start(work), asyncio.current_task()
        try:
            return await task
        except asyncio.CancelledError:
            if self._closed and caller is not None and not caller.cancelling():
                raise StorageError(
                    "the node is closed, so this was not done; do it again"
                ) from None
            raise

    async def wait(self) -> None:
        """Until those that are running now have ended."""
        if self._running:
            await asyncio.wait(self._running)

    async def close(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        await self.wait()


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task failed", exc_info=error)
