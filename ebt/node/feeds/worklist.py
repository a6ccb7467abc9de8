"""Background work on whichever logs need it, many at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable

from ebt_node.errors import StorageError
from ebt_node.node.runtime import Signal, Tasks, log, now

# Where a pause may grow, it is so many times as long as the round before it. A busy fleet then
# costs a tenth of the node's time, and each round does more for each log.
PAUSE_FACTOR = 9


class Worklist:
    """Passes the logs that were added to `work`, at once, and then after each pause."""

    def __init__(
        self, work: Callable[[list[str]], Awaitable[object]], pause: float, longest_pause: float = 0
    ) -> None:
        self._work = work
        self._pause = pause
        self._longest_pause = longest_pause
        self._waiting: dict[str, None] = {}
        self._tasks = Tasks()
        self._changed = Signal()
        self._is_running = False
        # Rounds of work: how many have begun, have ended, and are waited for.
        self._begun = self._ended = self._awaited = 0
        self._error: StorageError | None = None

    def add(self, logs: Iterable[str]) -> None:
        self._waiting.update(dict.fromkeys(logs))
        if self._waiting and not self._is_running:
            self._is_running = True
            self._tasks.spawn(self._run())

    async def settle(self) -> None:
        """Wait for the work on all that has been added so far, with no pause before it."""
        last = self._begun + bool(self._waiting)
        if last > self._ended:
            self._awaited = last
            self.add(())
            self._changed.notify()
            await self._changed.until(lambda: self._ended >= last)
            if self._error is not None:
                raise self._error

    async def close(self) -> None:
        """What waits is done first, since a command may have opened the node for one job."""
        await asyncio.gather(self.settle(), return_exceptions=True)
        await self._tasks.close()

    async def _run(self) -> None:
        try:
            while self._waiting:
                began = now()
                if not await self._one_round():
                    break
                pause = max(self._pause, min(PAUSE_FACTOR * (now() - began), self._longest_pause))
                await self._changed.within(pause, lambda: self._awaited > self._begun)
        finally:
            self._is_running = False

    async def _one_round(self) -> bool:
        """After a failure the logs stay on the list, until more are added or someone waits."""
        logs, self._waiting, self._error = self._waiting, {}, None
        self._begun += 1
        try:
            await self._work(list(logs))
        except StorageError as error:
            log.warning("receipts and retention must wait: %s", error)
            self._waiting, self._error = logs | self._waiting, error
        finally:
            self._ended += 1
            self._changed.notify()
        return self._error is None or self._awaited > self._begun
