"""Bounds the records that are between the sockets and the disk."""

from collections import Counter, deque

from ebt_node.node.runtime import Signal

# For all peers together. Above it, sockets are not read.
MAX_BYTES_IN_FLIGHT = 3 << 20
# This much from each peer always passes, and at once: a live message overtakes a first sync.
LIVE_BYTES = 16 << 10


class InFlight:
    """Counts the bytes of each peer that are not stored yet, and makes peers queue for space."""

    def __init__(self) -> None:
        self._by_peer: Counter[str] = Counter()
        self._total = 0
        self._changed = Signal()
        self._queue: deque[object] = deque()

    async def until_space_for(self, peer: str, size: int) -> None:
        """Peers pass in the order that they asked, so one that always has more starves none."""
        if self._by_peer.get(peer, 0) + size <= LIVE_BYTES:
            return

        def may_pass() -> bool:
            has_turn = self._queue[0] is ticket and self._total < MAX_BYTES_IN_FLIGHT
            return has_turn or self._by_peer[peer] + size <= LIVE_BYTES

        self._queue.append(ticket := object())
        try:
            await self._changed.until(may_pass)
        finally:
            self._queue.remove(ticket)
            self._changed.notify()

    def is_small(self, peer: str) -> bool:
        return self._by_peer[peer] <= LIVE_BYTES

    def add(self, peer: str, size: int) -> None:
        self._by_peer[peer] += size
        self._total += size

    def remove(self, peer: str, size: int) -> None:
        self.add(peer, -size)
        if not self._by_peer[peer]:
            del self._by_peer[peer]
        self._changed.notify()

    async def drained(self) -> None:
        await self._changed.until(lambda: not self._by_peer)
