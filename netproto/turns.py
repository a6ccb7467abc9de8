"""A queue of tasks that wait for the same thing, and get it one at a time."""

import asyncio
from collections import deque
from collections.abc import Callable


class Turns:
    """Wakes waiters singly and in order, so that each sees what the one before it has used up."""

    def __init__(self, on_turn_end: Callable[[], object]) -> None:
        """`on_turn_end` is called when a woken waiter has run, and decides on the next."""
        # A waiter has been woken, and has yet to run.
        self.is_taken = False
        self._loop = asyncio.get_running_loop()
        self._on_turn_end = on_turn_end
        self._waiters: deque[asyncio.Future[None]] = deque()

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiters)

    def join(self) -> asyncio.Future[None]:
        waiter = self._loop.create_future()
        self._waiters.append(waiter)
        return waiter

    def wake_next(self) -> None:
        while self._waiters:
            waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)
                self.is_taken = True
                self._loop.call_soon(self._end_turn)
                return

    def wake_all(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.popleft()).done():
                waiter.set_result(None)

    def _end_turn(self) -> None:
        self.is_taken = False
        self._on_turn_end()
