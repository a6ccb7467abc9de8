"""Virtual time: a queue of actions, run in order of time and then of scheduling."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVarTuple

Arguments = TypeVarTuple("Arguments")


class Clock:
    """Runs scheduled actions in order, and jumps over the time between them."""

    def __init__(self) -> None:
        self.now = 0.0
        self._queue: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._tickets = count()

    def at(
        self, time: float, action: Callable[[*Arguments], object], *arguments: *Arguments
    ) -> None:
        """Schedule an action. A time in the past means now."""
        now = self.now
        heappush(self._queue, (time if time > now else now, next(self._tickets), action, arguments))

    def after(
        self, delay: float, action: Callable[[*Arguments], object], *arguments: *Arguments
    ) -> None:
        self.at(self.now + delay, action, *arguments)

    def run(self, seconds: float) -> None:
        self.run_to(self.now + seconds)

    def run_to(self, end: float) -> None:
        queue = self._queue
        while queue and queue[0][0] <= end:
            self.now, _, action, arguments = heappop(queue)
            action(*arguments)
        self.now = end

    def is_idle(self) -> bool:
        return not self._queue

    def run_until(self, condition: Callable[[], bool], timeout: float, step: float = 0) -> bool:
        """Run until a condition holds. False if `timeout` seconds pass first.

        It is tested after every action, or, if it is costly, only every `step` seconds.
        """
        end, queue = self.now + timeout, self._queue
        while not condition():
            if not queue or queue[0][0] > end:
                self.now = end
                return condition()
            if step:
                self.run(min(step, end - self.now))
            else:
                self.now, _, action, arguments = heappop(queue)
                action(*arguments)
        return True
