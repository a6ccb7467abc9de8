"""The accepted messages that episub can still send again, oldest first."""

from collections import deque
from dataclasses import dataclass

from ebt_node.netproto.episub.frames import MAX_HOPS, Peer
from ebt_node.netproto.pubsub import TopicMessage

MAX_CACHED_MESSAGES = 200_000
MAX_CACHED_BYTES = 64 << 20


@dataclass(slots=True)
class Cached:
    """One accepted message, with how it came and who has asked for it again."""

    id: bytes
    message: TopicMessage
    # The links that it crossed to get here, and the last of them. 0 and None for our own.
    hops: int
    parent: Peer | None
    time: float
    # How often it has been sent again to each peer.
    resent: dict[Peer, int] | None = None

    @property
    def onward_hops(self) -> int:
        return min(self.hops + 1, MAX_HOPS)

    def may_resend(self, peer: Peer, limit: int) -> bool:
        """Count a request for the message. False once the peer has had its share."""
        if self.resent is None:
            self.resent = {}
        self.resent[peer] = self.resent.get(peer, 0) + 1
        return self.resent[peer] <= limit


class Cache:
    """Keeps recent messages, so that a neighbour which missed one can ask for it."""

    def __init__(self, ttl: float) -> None:
        self.by_id: dict[bytes, Cached] = {}
        self._ttl = ttl
        self._oldest_first: deque[tuple[Cached, int]] = deque()
        self._by_topic: dict[str, deque[Cached]] = {}
        self._bytes = 0

    def add(self, entry: Cached) -> None:
        size = entry.message.size
        self.by_id[entry.id] = entry
        self._oldest_first.append((entry, size))
        if (of_topic := self._by_topic.get(entry.message.topic)) is None:
            of_topic = self._by_topic[entry.message.topic] = deque()
        of_topic.append(entry)
        self._bytes += size
        while self._bytes > MAX_CACHED_BYTES or len(self._oldest_first) > MAX_CACHED_MESSAGES:
            self._drop_oldest()

    def since(self, topic: str, time: float, limit: int) -> list[Cached]:
        """A topic's newest messages from a time on, oldest first."""
        found: list[Cached] = []
        for entry in reversed(self._by_topic.get(topic, ())):
            if entry.time < time or len(found) == limit:
                break
            found.append(entry)
        return found[::-1]

    def expire(self, now: float) -> None:
        while self._oldest_first and self._oldest_first[0][0].time + self._ttl <= now:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        entry, size = self._oldest_first.popleft()
        self._bytes -= size
        self.by_id.pop(entry.id, None)
        of_topic = self._by_topic[entry.message.topic]
        of_topic.popleft()
        if not of_topic:
            del self._by_topic[entry.message.topic]
