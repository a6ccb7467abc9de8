"""Tables that may have an entry for every feed. A dict would take about 40 bytes for each.

So each feed gets a number, and a table is an array with a place for each number. The tables behave
as a dict or a set does, but go through their feeds in the order of those numbers.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, MutableSet
from itertools import chain, compress, filterfalse, islice, repeat
from sys import intern, maxsize
from typing import Any, TypeVar, overload

Value = TypeVar("Value")

_ABSENT = -(2**63)


class FeedNumbers:
    """Numbers each feed that is put in any table, for as long as the machine runs.

    A main feed comes before its logs, since it has their keys and should be asked for first.
    """

    def __init__(self, author_of: Callable[[str], str] = str) -> None:
        self._author_of = author_of
        self.by_feed: dict[str, int] = {}
        self.feeds: list[str] = []

    def of(self, feed: str) -> int:
        number = self.by_feed.get(feed)
        if number is None:
            if (author := self._author_of(feed)) != feed:
                self.of(author)
            feed = intern(feed)  # So the codecs and the follow graph have the same string.
            number = self.by_feed[feed] = len(self.feeds)
            self.feeds.append(feed)
        return number


class FeedMap(MutableMapping[str, int]):
    """A whole number for each of some feeds, in 8 bytes a feed."""

    __slots__ = ("_by_feed", "_count", "_numbers", "_values")

    def __init__(self, numbers: FeedNumbers, start: Mapping[str, int] | None = None) -> None:
        self._numbers, self._by_feed = numbers, numbers.by_feed
        self._values, self._count = array("q"), len(start or ())
        if start:
            for feed in filterfalse(self._by_feed.__contains__, start):
                numbers.of(feed)
            # No loop in Python, since a clock of 100,000 feeds is built in one turn.
            places = list(map(self._by_feed.__getitem__, start))
            self._values = array("q", [_ABSENT]) * (max(places) + 1)
            deque(map(self._values.__setitem__, places, start.values()), maxlen=0)

    @overload
    def get(self, feed: str, /) -> int | None: ...
    @overload
    def get(self, feed: str, /, default: Value) -> int | Value: ...
    def get(self, feed: str, /, default: Any = None) -> Any:
        number, values = self._by_feed.get(feed, maxsize), self._values
        return default if number >= len(values) or values[number] == _ABSENT else values[number]

    def feeds_with(self, value: int) -> Iterator[str]:
        return compress(self._numbers.feeds, map(value.__eq__, self._values))

    def of_each(self, feeds: "FeedSet") -> dict[str, int | None]:
        """As `get`, for many feeds at once."""
        found: dict[str, int | None] = dict(
            zip(feeds, compress(chain(self._values, repeat(_ABSENT)), feeds.flags), strict=True)
        )
        if _ABSENT in found.values():
            found |= {feed: None for feed, value in found.items() if value == _ABSENT}
        return found

    def others(self) -> list[str]:
        """The feeds that have a number, and no entry here."""
        return [*self.feeds_with(_ABSENT), *self._numbers.feeds[len(self._values) :]]

    def by_value(self) -> list[str]:
        """The feeds, lowest value first. It is for a table with few different values."""
        values = sorted(set(self._values) - {_ABSENT})
        return [feed for value in values for feed in self.feeds_with(value)]

    def copy(self) -> "FeedMap":
        copy = FeedMap(self._numbers)
        copy._values, copy._count = self._values[:], self._count
        return copy

    def __contains__(self, feed: Any) -> bool:
        number, values = self._by_feed.get(feed, maxsize), self._values
        return number < len(values) and values[number] != _ABSENT

    def __getitem__(self, feed: str) -> int:
        number, values = self._by_feed[feed], self._values
        if number >= len(values) or values[number] == _ABSENT:
            raise KeyError(feed)
        return values[number]

    def __setitem__(self, feed: str, value: int) -> None:
        number, values = self._numbers.of(feed), self._values
        if number >= len(values):
            values += array("q", [_ABSENT]) * (len(self._by_feed) - len(values))
        self._count += values[number] == _ABSENT
        values[number] = value

    def __delitem__(self, feed: str) -> None:
        if not self.discard(feed):
            raise KeyError(feed)

    def discard(self, feed: str) -> bool:
        """True if it had an entry."""
        if is_here := feed in self:
            self._values[self._by_feed[feed]] = _ABSENT
            self._count -= 1
        return is_here

    def __iter__(self) -> Iterator[str]:
        return compress(self._numbers.feeds, map(_ABSENT.__ne__, self._values))

    def __len__(self) -> int:
        return self._count


class FeedSet(MutableSet[str]):
    """Some feeds, in a byte a feed."""

    __slots__ = ("_by_feed", "_numbers", "flags")

    def __init__(self, numbers: FeedNumbers, start: Iterable[str] = ()) -> None:
        self._numbers, self._by_feed = numbers, numbers.by_feed
        self.flags = bytearray()
        for feed in start:
            self.add(feed)

    def add(self, feed: str) -> None:
        number = self._numbers.of(feed)
        if number >= len(self.flags):
            self.flags += bytes(len(self._by_feed) - len(self.flags))
        self.flags[number] = 1

    def discard(self, feed: str) -> None:
        if (number := self._by_feed.get(feed, maxsize)) < len(self.flags):
            self.flags[number] = 0

    def take(self, limit: int) -> list[str]:
        """Remove and return the first few."""
        taken, number = list[str](), 0
        while len(taken) < limit and (number := self.flags.find(1, number)) >= 0:
            self.flags[number] = 0
            taken.append(self._numbers.feeds[number])
        return taken

    def __contains__(self, feed: Any) -> bool:
        number = self._by_feed.get(feed, maxsize)
        return number < len(self.flags) and self.flags[number] == 1

    def __iter__(self) -> Iterator[str]:
        return compress(self._numbers.feeds, self.flags)

    def __len__(self) -> int:
        return self.flags.count(1)

    def __bool__(self) -> bool:
        return 1 in self.flags


def take_first(queue: dict[str, Value], count: int) -> dict[str, Value]:
    """Remove and return the oldest entries. A dict gives its room back only once it is cleared."""
    if len(queue) <= count:
        taken = queue.copy()
        queue.clear()
        return taken
    return {key: queue.pop(key) for key in list(islice(queue, count))}
