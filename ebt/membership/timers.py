"""At most one deadline for each key, with the earliest always at hand."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from math import inf
from typing import Generic, TypeVar

Key = TypeVar("Key", str, int)


class Timers(Generic[Key]):
    """Keeps a deadline for each key, and gives the keys whose time has come."""

    __slots__ = ("_deadlines", "_heap", "earliest")

    def __init__(self) -> None:
        self.earliest = inf
        self._deadlines: dict[Key, float] = {}
        # Entries that no longer match their key's deadline are skipped when they surface.
        self._heap: list[tuple[float, Key]] = []

    def wake_by(self, key: Key, deadline: float) -> None:
        """Set a key's timer, unless it runs out sooner already."""
        if deadline < self._deadlines.get(key, inf):
            self._deadlines[key] = deadline
            heappush(self._heap, (deadline, key))
            if len(self._heap) > 4 * len(self._deadlines) + 64:
                self._heap = [(when, name) for name, when in self._deadlines.items()]
                heapify(self._heap)
            self.earliest = self._heap[0][0]

    def cancel(self, key: Key) -> None:
        if self._deadlines.pop(key, None) == self.earliest:
            heap = self._heap
            while heap and self._deadlines.get(heap[0][1]) != heap[0][0]:
                heappop(heap)
            self.earliest = heap[0][0] if heap else inf

    def due(self, now: float) -> Iterator[Key]:
        while self.earliest <= now:
            key = self._heap[0][1]
            self.cancel(key)
            yield key
