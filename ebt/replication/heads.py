"""The head of every feed, packed in arrays. A `Head` for each would take four times the room."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from struct import Struct

from ebt_node.netproto.ebt.frames import ID_BYTES
from ebt_node.replication.tables import FeedMap, FeedNumbers
from ebt_node.storage.formats.records import EMPTY, Head

# The heads that were set last are also kept whole, since a live message looks at its own often.
MAX_RECENT = 2000
# An id, after its length.
_ID = Struct(f"{1 + ID_BYTES}p")


class Heads(Mapping[str, Head]):
    """What is durable. A feed that was never begun has no entry."""

    def __init__(
        self, heads: Iterable[tuple[str, Head]] = (), author_of: Callable[[str], str] = str
    ) -> None:
        self.numbers = FeedNumbers(author_of)
        # Only this class changes these: where each feed ends, and where it starts if not at 1.
        self.sequences = FeedMap(self.numbers)
        self.firsts: dict[str, int] = {}
        self.messages = 0
        self._ids = bytearray()
        self._recent: dict[str, Head] = {}
        for feed, head in heads:
            self.set(feed, head)

    def of(self, feed: str) -> Head:
        if head := self._recent.get(feed):
            return head
        if (sequence := self.sequences.get(feed)) is None:
            return EMPTY
        (id,) = _ID.unpack_from(self._ids, self.numbers.by_feed[feed] * _ID.size)
        return Head(sequence, id, self.firsts.get(feed, 1))

    def set(self, feed: str, head: Head) -> None:
        before, (sequence, id, first) = self.of(feed), head
        self.messages += (sequence - first) - (before.sequence - before.first)
        if before.first > 1:
            del self.firsts[feed]
        if not sequence:
            self.sequences.discard(feed)
            self._recent.pop(feed, None)
            return
        self.sequences[feed] = sequence
        place = self.numbers.by_feed[feed] * _ID.size
        if place >= len(self._ids):
            self._ids += bytes(len(self.numbers.feeds) * _ID.size - len(self._ids))
        _ID.pack_into(self._ids, place, id)
        if first > 1:
            self.firsts[feed] = first
        if len(self._recent) >= MAX_RECENT:
            self._recent.clear()
        self._recent[feed] = head

    def copy(self) -> "Heads":
        copy = Heads()
        copy.numbers, copy.messages = self.numbers, self.messages
        copy.sequences, copy.firsts = self.sequences.copy(), self.firsts.copy()
        copy._ids = self._ids[:]
        return copy

    def __getitem__(self, feed: str) -> Head:
        if (head := self.of(feed)) is EMPTY:
            raise KeyError(feed)
        return head

    def __contains__(self, feed: object) -> bool:
        return feed in self.sequences

    def __iter__(self) -> Iterator[str]:
        return iter(self.sequences)

    def __len__(self) -> int:
        return len(self.sequences)
