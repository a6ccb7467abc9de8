"""One dial of one peer, at all of its addresses, shared by all who wait for it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from ebt_node.errors import EbtError, InvalidInputError, NetworkError
from ebt_node.netproto.addresses import Addresses, PeerAddress
from ebt_node.node.peers.peer import Peer
from ebt_node.node.runtime import Signal, Tasks, count_down, now

# The next address is tried as soon as one fails, or after this long. If two handshakes ended within
# a round trip of each other, each side could keep the connection that the other drops.
STAGGER_SECONDS = 2.0


class Dial:
    """Tries addresses in turn until one answers.

    A caller that is cancelled harms no other, and an attempt ends when its last caller has left.
    """

    def __init__(
        self, attempt: Callable[[PeerAddress], Coroutine[Any, Any, Peer]], tasks: Tasks
    ) -> None:
        self._tasks = tasks
        self._attempt = attempt
        self._attempts: dict[PeerAddress, asyncio.Task[Peer]] = {}
        self._waiters: Counter[asyncio.Task[Peer]] = Counter()
        self._changed = Signal()
        self._started_at = 0.0
        self._peer: Peer | None = None
        self._callers = 0

    @property
    def is_idle(self) -> bool:
        return not self._callers

    async def reach(self, addresses: Addresses) -> Peer:
        """Raises once each of these addresses has failed, with the cause for each."""
        mine: list[asyncio.Task[Peer]] = []
        self._callers += 1
        try:
            for address in addresses:
                await self._turn_of(address)
                if self._peer is None:
                    mine.append(self._join(address))
            await self._changed.until(lambda: self._peer or not set(mine) & self._running())
        finally:
            self._callers -= 1
            for attempt in mine:
                count_down(self._waiters, attempt)
                if attempt not in self._waiters:
                    attempt.cancel()
        if self._peer is not None:
            return self._peer
        errors = [attempt.exception() or NetworkError() for attempt in mine]
        # An address that is our own fails for good, and so does the dial if all of them are.
        if len(errors) == 1 or all(isinstance(error, InvalidInputError) for error in errors):
            raise errors[0]
        for error in errors:
            if not isinstance(error, EbtError):
                raise error
        raise NetworkError("; and ".join(map(str, errors)))

    async def _turn_of(self, address: PeerAddress) -> None:
        def is_free() -> bool:
            return self._peer is not None or not self._attempts or address in self._attempts

        while not is_free() and (left := self._started_at + STAGGER_SECONDS - now()) > 0:
            await self._changed.within(left, is_free)

    def _running(self) -> set[asyncio.Task[Peer]]:
        return set(self._attempts.values())

    def _join(self, address: PeerAddress) -> asyncio.Task[Peer]:
        attempt = self._attempts.get(address)
        if attempt is None or attempt.cancelling():
            attempt = self._attempts[address] = self._tasks.start(self._attempt(address))
            attempt.add_done_callback(self._on_done)
            self._started_at = now()
        self._waiters[attempt] += 1
        return attempt

    def _on_done(self, attempt: asyncio.Task[Peer]) -> None:
        self._attempts = {at: one for at, one in self._attempts.items() if one is not attempt}
        if not attempt.cancelled() and attempt.exception() is None:
            self._peer = attempt.result()
        self._changed.notify()
