"""One dial of one peer, at all of its addresses, shared by all who wait for it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any

from ebt_node.errors import EbtError, InvalidInputError, NetworkError
from ebt_node.netproto.addresses import Addresses, PeerAddress
from ebt_node.netproto.sockets import Turn
from ebt_node.node.peers.peer import Peer
from ebt_node.node.runtime import Signal, Tasks, count_down, now

# The next address is tried as soon as one fails, or after this long.
STAGGER_SECONDS = 2.0

Attempt = Callable[[PeerAddress, Turn], Coroutine[Any, Any, Peer]]


class Dial:
    """Tries addresses in turn until one answers.

    A caller that is cancelled harms no other, and an attempt ends when its last caller has left.
    """

    def __init__(self, tasks: Tasks, existing: Callable[[], Peer | None] = lambda: None) -> None:
        """`existing` gives a connection that makes the dial needless, as when the peer dials us."""
        self._tasks = tasks
        self._existing = existing
        # The one attempt that may prove who we are. From then on, it is seen through to its end.
        self._finisher: asyncio.Task[Any] | None = None
        self._attempts: dict[PeerAddress, asyncio.Task[Peer]] = {}
        self._waiters: Counter[asyncio.Task[Peer]] = Counter()
        self.changed = Signal()
        self._started_at = 0.0
        self._peer: Peer | None = None
        self._callers = 0

    @property
    def is_idle(self) -> bool:
        return not self._callers

    async def reach(self, addresses: Addresses, make: Attempt) -> Peer:
        """Raises once each of these addresses has failed, with the cause for each.

        `make` dials those of them that no other caller is trying.
        """
        mine: list[asyncio.Task[Peer]] = []
        self._callers += 1
        try:
            untried = list(addresses)
            while (peer := self._outcome()) is None and (untried or self._runs_any(mine)):
                if not untried:
                    await self.changed.until(lambda: self._outcome() or not self._runs_any(mine))
                elif await self._turn_to_start(untried[0]):
                    mine.append(self._join(untried.pop(0), make))
        finally:
            self._callers -= 1
            for attempt in mine:
                count_down(self._waiters, attempt)
                if attempt not in self._waiters:
                    attempt.cancel()
        if peer is not None:
            return peer
        errors = [attempt.exception() or NetworkError() for attempt in mine]
        # An address that is our own fails for good, and so does the dial if all of them are.
        if len(errors) == 1 or all(isinstance(error, InvalidInputError) for error in errors):
            raise errors[0]
        for error in errors:
            if not isinstance(error, EbtError):
                raise error
        raise NetworkError("; and ".join(map(str, errors)))

    def _outcome(self) -> Peer | None:
        return self._peer or (self._existing() if self._finisher is None else None)

    async def _turn_to_finish(self) -> None:
        self.changed.notify()
        await self.changed.until(lambda: self._finisher is None and self._outcome() is None)
        self._finisher = asyncio.current_task()

    async def _turn_to_start(self, address: PeerAddress) -> bool:
        """False if the peer is reached meanwhile."""

        def is_free() -> bool:
            return self._outcome() is not None or not self._attempts or address in self._attempts

        while not is_free() and (left := self._started_at + STAGGER_SECONDS - now()) > 0:
            await self.changed.within(left, is_free)
        return self._outcome() is None

    def _runs_any(self, attempts: list[asyncio.Task[Peer]]) -> bool:
        return any(attempt in attempts for attempt in self._attempts.values())

    def _join(self, address: PeerAddress, make: Attempt) -> asyncio.Task[Peer]:
        attempt = self._attempts.get(address)
        if attempt is None or attempt.cancelling():
            attempt = self._attempts[address] = self._tasks.start(
                make(address, self._turn_to_finish)
            )
            attempt.add_done_callback(self._on_done)
            self._started_at = now()
        self._waiters[attempt] += 1
        return attempt

    def _on_done(self, attempt: asyncio.Task[Peer]) -> None:
        self._attempts = {at: one for at, one in self._attempts.items() if one is not attempt}
        if self._finisher is attempt:
            self._finisher = None
        if not attempt.cancelled() and attempt.exception() is None:
            self._peer = attempt.result()
        self.changed.notify()
