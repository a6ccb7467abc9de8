"""What all of a node's connections share: an allowance of memory, and the event loop's time."""

from typing import Protocol

from ebt_node.errors import NetworkError
from ebt_node.netproto.cpu import CpuScheduler


class Holder(Protocol):
    """A connection, as far as the budget needs to know it."""

    @property
    def held_bytes(self) -> int: ...

    def abort(self, error: NetworkError) -> None: ...


class Budget:
    """Limits the memory of all connections together, since their own limits add up to far more.

    Past the limit, whoever holds most is cut off. Making all wait would let a hoarder win.
    """

    def __init__(self, limit: int) -> None:
        self.cpu = CpuScheduler()
        self._limit = limit
        self._held: dict[Holder, int] = {}
        self._total = 0

    def recount(self, holder: Holder) -> None:
        """Call this when a holder may have grown. Shrinking is noticed when it matters."""
        size = holder.held_bytes
        self._total += size - self._held.get(holder, 0)
        self._held[holder] = size
        if self._total > self._limit:
            self._shed()

    def release(self, holder: Holder) -> None:
        self._total -= self._held.pop(holder, 0)

    def _shed(self) -> None:
        self._held = {holder: holder.held_bytes for holder in self._held}
        self._total = sum(self._held.values())
        while self._total > self._limit:
            largest = max(self._held, key=self._held.__getitem__)
            self.release(largest)
            largest.abort(
                NetworkError(
                    f"peers made us hold over {self._limit} bytes, and this one held most;"
                    " if it is honest, raise limits.max_buffered_bytes"
                )
            )
