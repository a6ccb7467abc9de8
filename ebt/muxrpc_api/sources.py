"""Where a stream's messages come from, a page at a time: one feed, or all in order of arrival.

A position is a sequence or an arrival number. A span is a range of them, which may run backwards.
"""

import math
import sqlite3
from functools import lru_cache
from itertools import compress
from typing import NamedTuple, Protocol

from ebt_node.errors import NotFoundError
from ebt_node.muxrpc_api.shapes import type_of
from ebt_node.node.runtime import paced_map
from ebt_node.node.wiring import Services
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import reading, stamps
from ebt_node.storage.feeds.reading import Stored
from ebt_node.storage.feeds.stamps import Stamped
from ebt_node.storage.keys import box

PAGE_MESSAGES = 250
# No query looks at more arrival numbers, so none keeps replication from the store for long.
STRETCH = 1024
MAX_TYPES_REMEMBERED = 64


class Bounds(NamedTuple):
    """The lowest and the highest sequence or time that is wanted."""

    low: float
    high: float


class Source(Protocol):
    """What a stream needs in order to send the messages held, and then those that arrive."""

    def last(self, db: sqlite3.Connection) -> int:
        """The highest position so far."""

    async def span(self, after: int, last: int) -> range:
        """Of the positions between these, those that may be wanted."""

    async def page(self, span: range) -> tuple[list[Stamped], range]:
        """What is wanted from the start of a span that is not empty, and the rest of that span."""

    async def grown_past(self, position: int) -> int:
        """Wait for a higher position, and return the highest."""


async def stamped(services: Services, messages: list[Stored]) -> list[Stamped]:
    if not messages:
        return []
    await _stamp_up_to(services, max(one.arrival for one in messages))
    return await services.opened.store.read(stamps.stamped, messages)


async def _stamp_up_to(services: Services, arrival: int) -> None:
    while await services.opened.store.read(stamps.stamped_to) < arrival:
        await services.committer.submit(stamps.catch_up)


class FeedSource:
    """One feed, between two sequences."""

    def __init__(self, services: Services, feed: str, sequences: Bounds) -> None:
        self._store, self._reader = services.opened.store, services.reader
        self._services = services
        self._holdings = services.ebt.holdings
        self._feed = feed
        self._sequences = sequences

    def last(self, db: sqlite3.Connection) -> int:
        return reading.head(db, self._feed).sequence

    async def span(self, after: int, last: int) -> range:
        low, high = (min(max(bound, after), last + 1) for bound in self._sequences)
        return range(max(math.ceil(low), after + 1), min(math.floor(high), last) + 1)

    async def page(self, span: range) -> tuple[list[Stamped], range]:
        query = reading.page if span.step > 0 else reading.page_backwards
        page = await self._store.read(query, self._feed, span[0], min(len(span), PAGE_MESSAGES))
        if not page or page[0].last != span[0]:
            raise NotFoundError(f"{self._feed} was cut short while it was being read; ask again")
        return await stamped(self._services, page), span[len(page) :]

    async def grown_past(self, position: int) -> int:
        with self._reader.watching(self._feed) as grown:
            while (last := self._holdings.head(self._feed).sequence) <= position:
                await grown.wait()
                grown.clear()
        return last


class Stretches:
    """What searches have learnt of each stretch, in place of indexes that would slow every write.

    It stays true, since an arrival number is never given to another record.
    """

    def __init__(self) -> None:
        # For a type, the stretches that have no message of it.
        self.lacking = lru_cache(MAX_TYPES_REMEMBERED)(lambda _: set[int]())
        # A bit for each private message that is not for us, since to find that out is slow.
        self.closed: dict[int, int] = {}


class LogSource:
    """The messages of all feeds, or those of one type, that arrived between two times."""

    def __init__(
        self, services: Services, stretches: Stretches, times: Bounds, kind: str | None = None
    ) -> None:
        self._store, self._identity = services.opened.store, services.opened.identity
        self._changes = services.change_reader
        self._services = services
        self._closed = stretches.closed
        self._times = times
        self._kind = kind
        self._texts = [] if kind is None else [b'"type":' + canonical.compact(kind), box.BOXED_END]
        self._lacking = set[int]() if kind is None else stretches.lacking(kind)
        # The stretch under way, and how many of its positions are known not to have the type.
        self._stretch = self._passed = 0

    def last(self, db: sqlite3.Connection) -> int:
        return reading.last_arrival(db)

    async def span(self, after: int, last: int) -> range:
        await _stamp_up_to(self._services, last)
        low, high = self._times
        first = await self._store.read(stamps.first_from, low)
        end = await self._store.read(stamps.first_from, math.nextafter(high, math.inf))
        return range(max(first, after + 1), min(end, last + 1))

    async def page(self, span: range) -> tuple[list[Stamped], range]:
        stretch, place = divmod(span[0] - 1, STRETCH)
        part = span[: STRETCH - place if span.step > 0 else place + 1]
        if stretch in self._lacking:
            return [], span[len(part) :]
        found = await self._store.read(self._read, part)
        if found:
            part = part[: part.index(found[-1].stored.arrival) + 1]
        if self._kind is not None:
            found = list(compress(found, await paced_map(self._has_type, found)))
            self._count_passed(stretch, 0 if found else len(part))
        return found, span[len(part) :]

    async def grown_past(self, position: int) -> int:
        while True:
            arrivals = self._changes.arrivals
            if (last := await self._store.read(self.last)) > position:
                return last
            await self._changes.until_more_than(arrivals)

    def _read(self, db: sqlite3.Connection, part: range) -> list[Stamped]:
        return stamps.stamped(db, reading.page_of_messages(db, part, self._texts, PAGE_MESSAGES))

    def _has_type(self, message: Stamped) -> bool:
        stretch, place = divmod(message.stored.arrival - 1, STRETCH)
        if (closed := self._closed.get(stretch, 0)) >> place & 1:
            return False
        if (kind := type_of(message.stored.body, self._identity)) is None:
            self._closed[stretch] = closed | 1 << place
        return kind == self._kind

    def _count_passed(self, stretch: int, count: int) -> None:
        self._passed = count + (self._passed if stretch == self._stretch else 0)
        self._stretch = stretch
        if self._passed == STRETCH:
            self._lacking.add(stretch)
