"""What gossipsub remembers for a few heartbeats: accepted messages, and who declined which."""

from collections import deque
from collections.abc import Hashable, Iterable
from itertools import islice
from typing import Generic, TypeVar

from ebt_node.netproto.pubsub import TopicMessage

Peer = TypeVar("Peer", bound=Hashable)

MAX_CACHE_BYTES = 128 << 20
MAX_ANSWERS_PER_MESSAGE = 3  # To one peer.
# What a cached message costs besides its data.
_BOOKKEEPING_BYTES = 512


class MessageCache(Generic[Peer]):
    """The specification's `mcache`: recent messages, to announce and to answer IWANT with."""

    def __init__(self, windows: int) -> None:
        self._messages: dict[bytes, TopicMessage] = {}
        # The ids by topic, for each heartbeat, newest first.
        self._windows: deque[dict[str, list[bytes]]] = deque([{}])
        self._length = windows
        self._answers: dict[bytes, dict[Peer, int]] = {}
        self._bytes = 0

    def put(self, id: bytes, message: TopicMessage) -> None:
        """A full cache takes no more, since what it holds may be promised to peers already."""
        cost = _cost(message)
        if self._bytes + cost <= MAX_CACHE_BYTES and id not in self._messages:
            self._bytes += cost
            self._messages[id] = message
            self._windows[0].setdefault(message.topic, []).append(id)

    def get(self, id: bytes) -> TopicMessage | None:
        return self._messages.get(id)

    def answer(self, id: bytes, peer: Peer) -> TopicMessage | None:
        """The message that a peer asks for, unless it is gone or the peer has asked too often."""
        message = self._messages.get(id)
        if message is None:
            return None
        answers = self._answers.setdefault(id, {})
        answers[peer] = answers.get(peer, 0) + 1
        return message if answers[peer] <= MAX_ANSWERS_PER_MESSAGE else None

    def recent(self, windows: int) -> dict[str, list[bytes]]:
        """The ids in the newest windows by topic, oldest first."""
        recent: dict[str, list[bytes]] = {}
        for window in reversed(list(islice(self._windows, windows))):
            for topic, ids in window.items():
                recent.setdefault(topic, []).extend(ids)
        return recent

    def shift(self) -> None:
        self._windows.appendleft({})
        if len(self._windows) > self._length:
            for ids in self._windows.pop().values():
                for id in ids:
                    self._bytes -= _cost(self._messages.pop(id))
                    self._answers.pop(id, None)


class Declined(Generic[Peer]):
    """Who sent IDONTWANT for which message."""

    def __init__(self, windows: int) -> None:
        self.peers: dict[bytes, tuple[Peer, ...]] = {}
        self._windows: deque[list[bytes]] = deque([[]])
        self._length = windows

    def add(self, peer: Peer, ids: Iterable[bytes]) -> None:
        for id in ids:
            peers = self.peers.get(id, ())
            if not peers:
                self._windows[0].append(id)
            if peer not in peers:
                self.peers[id] = (*peers, peer)

    def shift(self) -> None:
        self._windows.appendleft([])
        if len(self._windows) > self._length:
            for id in self._windows.pop():
                del self.peers[id]


def _cost(message: TopicMessage) -> int:
    return len(message.data) + len(message.raw or b"") + _BOOKKEEPING_BYTES
