"""One direction of a node's access line, which all of its links share.

As in the live node, a queued frame is never taken back, so a large one holds up its own link.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from ebt_node.sim.clock import Clock

# A link's turn lasts this long, or as long as one full TCP segment takes.
_TURN_SECONDS = 0.01
_SEGMENT_BYTES = 1448

# Told the size of each piece that has passed, and whether it was the last.
OnPassed = Callable[[int, bool], object]


@dataclass(slots=True)
class _Waiting:
    size: int
    on_passed: OnPassed


class Line:
    """Passes `rate` bytes a second. Each link has a queue without limit, and the links take turns.

    So a large frame holds up its own link, and only slows the others, as between TCP connections.
    """

    __slots__ = ("_clock", "_is_busy", "_queued", "_queues", "rate")

    def __init__(self, clock: Clock, rate: float) -> None:
        self.rate = rate
        self._clock = clock
        self._queues: OrderedDict[object, deque[_Waiting]] = OrderedDict()
        self._queued: Counter[object] = Counter()
        self._is_busy = False

    def put(self, link: object, size: int, on_passed: OnPassed) -> None:
        if self.rate == inf:
            on_passed(size, True)
            return
        if (queue := self._queues.get(link)) is None:
            queue = self._queues[link] = deque()
        queue.append(_Waiting(size, on_passed))
        self._queued[link] += size
        if not self._is_busy:
            self._start_turn()

    def queued_bytes(self, link: object) -> int:
        return self._queued[link]

    def drop(self, link: object) -> None:
        self._queues.pop(link, None)
        self._queued.pop(link, None)

    def _start_turn(self) -> None:
        self._is_busy = bool(self._queues)
        if self._is_busy:
            link, queue = next(iter(self._queues.items()))
            piece = min(queue[0].size, max(_SEGMENT_BYTES, int(self.rate * _TURN_SECONDS)))
            self._clock.after(piece / self.rate, self._end_turn, link, queue, piece)

    def _end_turn(self, link: object, queue: deque[_Waiting], piece: int) -> None:
        if self._queues.get(link) is queue:
            first = queue[0]
            first.size -= piece
            self._queued[link] -= piece
            if not first.size:
                queue.popleft()
            if queue:
                self._queues.move_to_end(link)
            else:
                self.drop(link)
            first.on_passed(piece, not first.size)
        self._start_turn()
