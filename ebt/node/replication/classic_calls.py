"""Asks a classic peer what its replication stream does not say. Not every program answers."""

import asyncio
from typing import Any

from ebt_node.node.peers.ssb import SsbPeer

# How long a peer may leave a call unanswered, once it has read all that came before.
ANSWER_SECONDS = 2.0


class ClassicCalls:
    """Makes calls that a peer may answer, refuse, or, as solar does, ignore."""

    def __init__(self, peer: SsbPeer) -> None:
        self._peer = peer
        self._clock: asyncio.Task[Any] | None = None
        # Calls that we have stopped waiting for. An answer may still come, and then counts.
        self._overdue: set[asyncio.Task[Any]] = set()

    async def round_trip(self) -> None:
        """Wait until the peer has dealt with all that we have sent, if it lets us know."""
        if await self._is_answered(self._peer.try_first_call()):
            await self._peer.call_quietly("whoami")

    async def clock(self) -> dict[str, Any] | None:
        """What the peer holds of each feed, or None if it will not say."""
        if self._clock is None or self._clock.done():
            self._clock = self._peer.tasks.spawn(self._peer.call_quietly("ebt.clock"))
        asking = self._clock
        await self.round_trip()
        clock = asking.result() if await self._is_answered(asking) else None
        return clock if isinstance(clock, dict) else None

    async def _is_answered(self, call: asyncio.Task[Any]) -> bool:
        connection = self._peer.connection
        while not call.done() and call not in self._overdue:
            is_held_up = connection.queued_bytes or connection.paused
            await asyncio.wait([call], timeout=ANSWER_SECONDS)
            if not (call.done() or is_held_up or connection.queued_bytes or connection.paused):
                self._overdue.add(call)
                call.add_done_callback(self._overdue.discard)
        return call.done() and not call.cancelled()
