"""Requests that wait for news before they answer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from ebt_node.web.error_codes import TooManyError

MAX_WAIT_SECONDS = 300
MAX_WAITING = 256


class LongPolls:
    """Limits how many wait at once, and ends their waits when the server stops."""

    def __init__(self) -> None:
        self._deadlines: set[asyncio.Timeout] = set()
        self._is_closed = False

    @asynccontextmanager
    async def waiting(self, seconds: float) -> AsyncIterator[None]:
        """Leaves the block, with no error, when its time is up."""
        if len(self._deadlines) >= MAX_WAITING:
            raise TooManyError(f"{MAX_WAITING} requests are waiting; ask later, or without `wait`")
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self._is_closed else seconds) as deadline:
                self._deadlines.add(deadline)
                try:
                    yield
                finally:
                    self._deadlines.remove(deadline)

    def close(self) -> None:
        self._is_closed = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)
