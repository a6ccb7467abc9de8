"""Waits that one stuck party cannot drag out."""

import asyncio
from collections.abc import Awaitable, Callable

PATIENCE_SECONDS = 5.0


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
