"""How long each pruned link must stay out of the mesh. A backoff outlives the connection."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Peer = TypeVar("Peer", bound=Hashable)

MAX_BACKOFFS = 100_000


class Backoffs(Generic[Peer]):
    """Remembers, for each topic and peer, until when a GRAFT is not allowed."""

    def __init__(self) -> None:
        # When each began and when it ends, in the order in which they began.
        self._spans: OrderedDict[tuple[str, Peer], tuple[float, float]] = OrderedDict()

    def start(self, topic: str, peer: Peer, seconds: float, now: float) -> None:
        """A backoff that runs already is never shortened."""
        _, end = self._spans.pop((topic, peer), (now, now))
        if len(self._spans) >= MAX_BACKOFFS:
            self._spans.popitem(last=False)
        self._spans[topic, peer] = now, max(end, now + seconds)

    def age(self, topic: str, peer: Peer, now: float, slack: float = 0) -> float | None:
        """For how long a backoff has run. None if there is none, or it ended `slack` ago."""
        span = self._spans.get((topic, peer))
        return now - span[0] if span and now < span[1] + slack else None

    def expire(self, before: float) -> None:
        for slot in [slot for slot, (_, end) in self._spans.items() if end <= before]:
            del self._spans[slot]
