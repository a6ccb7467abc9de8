"""Asks a classic peer what its replication stream does not say. Not every program answers."""

import asyncio
from typing import Any

from ebt_node.errors import NetworkError
from ebt_node.node.network.peer import Peer

# How long a peer may leave a call unanswered, once it has read all that came before.
ANSWER_SECONDS = 2.0

_WHOAMI, _CLOCK = "whoami", "ebt.clock"


class Asker:
    """Makes calls that a peer may answer, refuse, or, as solar does, ignore."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._ignored: set[str] = set()
        # Sent ahead of any backlog, this shows whether a late answer is worth waiting for.
        self._greeting = peer.tasks.spawn(self._call(_WHOAMI))

    async def round_trip(self) -> None:
        """Wait until the peer has dealt with all that we have sent, if it lets us know."""
        if await self._is_answered(_WHOAMI, self._greeting):
            await self._call(_WHOAMI)

    async def clock(self) -> dict[str, Any] | None:
        """What the peer holds of each feed, or None if it will not say."""
        if _CLOCK in self._ignored:
            return None
        asking = self._peer.tasks.spawn(self._call(_CLOCK))
        await self.round_trip()
        clock = asking.result() if await self._is_answered(_CLOCK, asking) else None
        return clock if isinstance(clock, dict) else None

    async def _is_answered(self, method: str, call: asyncio.Task[Any]) -> bool:
        connection = self._peer.connection
        while not call.done() and method not in self._ignored:
            is_held_up = connection.queued_bytes or connection.paused
            await asyncio.wait([call], timeout=ANSWER_SECONDS)
            if not (call.done() or is_held_up or connection.queued_bytes or connection.paused):
                self._ignored.add(method)
        return call.done() and not call.cancelled()

    async def _call(self, method: str) -> Any:
        try:
            return await self._peer.connection.call(method)
        except NetworkError:  # A refusal, too, comes after all that was sent before it.
            return None
