"""A protocol's one timer, and waits that one stuck party cannot drag out."""

import asyncio
from collections.abc import Awaitable, Callable

PATIENCE_SECONDS = 5.0


class Alarm:
    def __init__(self, ring: Callable[[], object]) -> None:
        self._ring = ring
        self._loop = asyncio.get_running_loop()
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
        self._timer, self._deadline = self._loop.call_at(deadline, self._on_timer), deadline

    def stop(self) -> None:
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()

    def _on_timer(self) -> None:
        self._timer = None
        self._ring()


class Patience:
    """Waits for room. After one wait in vain, it waits no more until there has been room again."""

    def __init__(self, is_full: Callable[[], bool], room: Callable[[], Awaitable[object]]) -> None:
        self._is_full = is_full
        self._room = room
        self._exhausted = False

    def should_wait(self) -> bool:
        if self._is_full():
            return not self._exhausted
        self._exhausted = False
        return False

    async def wait(self) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._room()
        except TimeoutError:
            self._exhausted = True
