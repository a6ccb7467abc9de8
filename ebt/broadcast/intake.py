"""Which messages are new: the ids seen lately, and the messages that await a verdict.

An id proves nothing until its signature is checked. So while a message waits, an equal copy joins
it, but a different message under the same id is checked in its own right: a forgery that arrives
first cannot shut out the original.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from math import ceil
from typing import Generic, TypeVar

from ebt_node.netproto.pubsub import TopicMessage

Peer = TypeVar("Peer", bound=Hashable)

MAX_SEEN_IDS = 500_000
MAX_BACKLOG_BYTES = 128 << 20
MAX_BACKLOG_BYTES_PER_PEER = 16 << 20
# Different messages that wait under one id. Each peer may have only one of them.
MAX_MESSAGES_PER_ID = 64
# What a waiting message costs besides its own bytes.
_BOOKKEEPING_BYTES = 512


class Verdict(Enum):
    """The outcome of validating a message."""

    ACCEPT = auto()  # Deliver and forward it.
    REJECT = auto()  # The application finds it invalid: drop it and blame the sender.
    IGNORE = auto()  # Drop it and blame nobody.
    FORGED = auto()  # It breaks the signing policy: blame the sender, and do not trust its id.


@dataclass(slots=True)
class Arrival(Generic[Peer]):
    """A message that is new to us."""

    id: bytes
    message: TopicMessage
    peer: Peer
    hops: int = 0  # For a router that counts them.
    also_from: tuple[Peer, ...] = ()  # Who else sent it while it waited.


class Intake(Generic[Peer]):
    """Tells new messages from duplicates, and holds the new ones until they are validated."""

    def __init__(self, seen_ttl: float, validate: bool) -> None:
        # When each id was first seen. Read it freely: `id in seen` is the test for a duplicate.
        self.seen: dict[bytes, float] = {}
        # Whether arrivals wait for `settle`. If not, `admit` accepts them at once.
        self.validate = validate
        self._seen_ttl = seen_ttl
        self._oldest_first: deque[bytes] = deque()
        self._waiting: dict[bytes, list[Arrival[Peer]]] = {}
        self._backlogs: dict[Peer, int] = {}
        self._backlog = 0

    def admit(
        self, id: bytes, message: TopicMessage, peer: Peer, now: float, hops: int = 0
    ) -> Arrival[Peer] | None:
        """Take in a message. None if it is a duplicate, or if too much waits already."""
        if id in self.seen:
            return None
        if not self.validate:
            self.mark_seen(id, now)
            return Arrival(id, message, peer, hops)
        rivals = self._waiting.get(id, ())
        for rival in rivals:
            if peer == rival.peer or peer in rival.also_from:
                return None
            if rival.message == message:
                rival.also_from += (peer,)
                return None
        cost = message.size + _BOOKKEEPING_BYTES
        if len(rivals) >= MAX_MESSAGES_PER_ID or not self._can_hold(peer, cost):
            return None
        self._charge(peer, cost)
        arrival = Arrival(id, message, peer, hops)
        self._waiting[id] = [*rivals, arrival]
        return arrival

    def settle(self, arrival: Arrival[Peer], verdict: Verdict, now: float) -> bool:
        """End an arrival's wait. True if it is now to be delivered and forwarded."""
        rivals = self._waiting.pop(arrival.id, [])
        others = [rival for rival in rivals if rival is not arrival]
        if others:
            self._waiting[arrival.id] = others
        if len(others) == len(rivals):
            return False
        self._charge(arrival.peer, -arrival.message.size - _BOOKKEEPING_BYTES)
        if verdict is Verdict.FORGED:
            return False
        return self.mark_seen(arrival.id, now) and verdict is Verdict.ACCEPT

    def is_waiting(self, id: bytes) -> bool:
        return id in self._waiting

    def backlog(self, peer: Peer) -> int:
        return self._backlogs.get(peer, 0)

    def mark_seen(self, id: bytes, now: float) -> bool:
        """True if the id is new."""
        if id in self.seen:
            return False
        if len(self.seen) >= MAX_SEEN_IDS:
            del self.seen[self._oldest_first.popleft()]
        self.seen[id] = now
        self._oldest_first.append(id)
        return True

    def expire(self, now: float) -> None:
        ids, seen = self._oldest_first, self.seen
        while ids and seen[ids[0]] + self._seen_ttl <= now:
            del seen[ids.popleft()]

    def next_expiry(self) -> float | None:
        """When to call `expire`: on a whole second, so that one call clears many ids."""
        if not self._oldest_first:
            return None
        return ceil(self.seen[self._oldest_first[0]] + self._seen_ttl)

    def _can_hold(self, peer: Peer, cost: int) -> bool:
        return (
            self._backlog + cost <= MAX_BACKLOG_BYTES
            and self.backlog(peer) + cost <= MAX_BACKLOG_BYTES_PER_PEER
        )

    def _charge(self, peer: Peer, cost: int) -> None:
        self._backlog += cost
        if total := self._backlogs.pop(peer, 0) + cost:
            self._backlogs[peer] = total
