"""Reads the store a page at a time, so a slow reader holds one page and skips nothing unawares."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

from ebt_node.errors import GapError, InvalidInputError, NotFoundError, StorageError
from ebt_node.node.arguments import whole_number
from ebt_node.node.feeds.events import Stored
from ebt_node.node.feeds.recent import RecentRuns
from ebt_node.node.runtime import Signal
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import cursors, gaps, indexes, message_ids, reading
from ebt_node.storage.formats import classic, registry
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.formats.records import EMPTY, MAX_SEQUENCE, Head
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import Identity

PAGE_RECORDS = 500
# A read-only node hears of no commit, so it looks this often.
POLL_SECONDS = 0.05

OnGap = Callable[[GapError], object]


class Change(NamedTuple):
    """A message or an entry, with the cursor from which to go on after it."""

    cursor: str
    message: Message | Entry


class PrivateMessage(NamedTuple):
    """A message as it was signed, with its cursor and its decrypted content."""

    cursor: str
    message: Message
    content: Any


class Reader:
    """Gives stored messages and entries to apps, and wakes live readers as more are stored."""

    def __init__(
        self, store: Store, committer: Committer, heads: Mapping[str, Head], recent: RecentRuns
    ) -> None:
        self._store = store
        self._committer = committer
        self._heads = heads
        self._recent = recent
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._arrivals = 0
        self._arrived = Signal()
        self._closed = False

    def read(
        self,
        feed: str,
        start: int | None,
        end: int | None,
        limit: int | None,
        *,
        reverse: bool,
        live: bool,
        on_gap: OnGap | None,
    ) -> AsyncIterator[Message | Entry]:
        if reverse and live:
            raise InvalidInputError("a live read cannot run in reverse; choose one")
        first = 1 if start is None else max(1, whole_number("start", start, 0))
        last = MAX_SEQUENCE if end is None else min(whole_number("end", end, 0), MAX_SEQUENCE)
        count = MAX_SEQUENCE if limit is None else whole_number("limit", limit, 0)
        if reverse:
            return self._backwards(feed, first, last, count)
        return self._forwards(feed, first, last, count, live, on_gap or _raise)

    async def changes(
        self, after: str | None, *, live: bool, on_gap: OnGap | None, containing: bytes = b""
    ) -> AsyncIterator[Change]:
        """A record whose body lacks `containing` is passed over without being decoded."""
        now, on_gap = await self._store.read(cursors.latest), on_gap or _raise
        start = now._replace(arrival=0, sequence=0) if after is None else cursors.parse(after, now)
        # The cursor may point into a block, so its own record is read again.
        read_to = start.arrival - 1
        while True:
            arrivals = self._arrivals
            try:
                page = await self._store.read(_next_arrivals, read_to, start.known_gaps)
            except StorageError:
                if live and self._closed:
                    return
                raise
            for found in page:
                read_to = found.arrival
                if isinstance(found, gaps.StoredGap):
                    if (found.arrival, found.last) > start.place:
                        cursor = start.at(found.arrival, found.last)
                        on_gap(GapError(found.feed, found.last, cursor))
                elif containing in found.body:
                    for item in registry.decode(found.feed, found.body, found.received):
                        if (found.arrival, item.sequence) > start.place:
                            yield Change(start.at(found.arrival, item.sequence), item)
            if not page:
                if not live or self._closed:
                    return
                await self._until_more_than(arrivals)

    async def private_messages(
        self, identity: Identity, after: str | None, *, live: bool
    ) -> AsyncIterator[PrivateMessage]:
        # A gap is in a log, or is a whole feed that the disk budget dropped.
        boxed = self.changes(after, live=live, on_gap=lambda _: None, containing=box.BOXED_END)
        async for cursor, message in boxed:
            if isinstance(message, Message):
                content = box.unseal(identity, message.content)
                if content is not None:
                    yield PrivateMessage(cursor, message, content)

    async def latest_cursor(self) -> str:
        """The cursor after which only what is still to arrive follows."""
        now = await self._store.read(cursors.latest)
        return now.at(now.arrival, now.sequence)

    async def get(self, id: str) -> Message:
        digest = ids.parse_message_id(id)
        if self._store.writable and await self._store.read(message_ids.is_behind):
            await self._committer.submit(message_ids.catch_up)
        stored = await self._store.read(message_ids.find, digest)
        if stored is None:
            raise NotFoundError(f"{ids.message_id(digest)} is not held; fetch its author's feed")
        return classic.decode_message(stored.body, stored.received)

    async def clock(self) -> dict[str, int]:
        heads = await self._store.read(reading.heads)
        return {feed: head.sequence for feed, head in heads.items()}

    async def names(self) -> dict[str, str]:
        return await self._store.read(indexes.names)

    @contextmanager
    def watching(self, feed: str) -> Iterator[asyncio.Event]:
        """An event that is set whenever this one feed grows, so that idle watchers cost nothing."""
        grown, watchers = asyncio.Event(), self._watchers.setdefault(feed, set())
        watchers.add(grown)
        try:
            yield grown
        finally:
            watchers.remove(grown)
            if not watchers:
                del self._watchers[feed]

    def on_stored(self, event: Stored) -> None:
        for run in event.runs:
            if run.added:
                self._arrivals += 1
                for grown in self._watchers.get(run.feed, ()):
                    grown.set()
        self._arrived.notify()

    def close(self) -> None:
        """End the live reads."""
        self._closed = True
        self._arrived.notify()
        for watchers in self._watchers.values():
            for grown in watchers:
                grown.set()

    async def _forwards(
        self, feed: str, start: int, end: int, limit: int, live: bool, on_gap: OnGap
    ) -> AsyncIterator[Message | Entry]:
        """A `start` of 1 is wherever our copy starts. From then on, nothing is passed over."""
        while start <= end and limit:
            try:
                page = await self._page(feed, start, min(limit, end - start + 1), live=live)
            except StorageError:
                if live and self._closed:
                    return
                raise
            for body, received in page:
                for item in registry.decode(feed, body, received):
                    if 1 < start < item.sequence and start <= end and limit:
                        on_gap(GapError(feed, item.sequence - 1))
                    if start <= item.sequence <= end and limit:
                        limit -= 1
                        yield item
                    start = max(start, item.sequence + 1)
            has_run_dry = not (page or self._closed) and start > 1
            if has_run_dry and (dropped := await self._store.read(gaps.whole_feed, feed)) >= start:
                on_gap(GapError(feed, dropped))
                start = dropped + 1
            if not page and (not live or self._closed):
                return
            if live and start <= end and limit:
                if self._store.writable:
                    await self._until_held(feed, start)
                elif not page:
                    await asyncio.sleep(POLL_SECONDS)

    async def _page(
        self, feed: str, start: int, count: int, *, live: bool
    ) -> list[tuple[bytes, int]]:
        """Bodies from the one that holds `start`, with their times of storage."""
        if live and not self._closed and (run := self._recent.starting_at(feed, start)):
            return [(body, run.received) for body in run.span.bodies]
        page = await self._store.read(reading.page, feed, start, min(count, PAGE_RECORDS))
        return [(stored.body, stored.received) for stored in page]

    async def _backwards(
        self, feed: str, start: int, end: int, limit: int
    ) -> AsyncIterator[Message | Entry]:
        while start <= end and limit:
            count = min(limit, end - start + 1, PAGE_RECORDS)
            page = await self._store.read(reading.page_backwards, feed, end, count)
            if not page or page[0].first > end:
                return
            for stored in page:
                for item in registry.decode(feed, stored.body, stored.received, reverse=True):
                    if start <= item.sequence <= end and limit:
                        limit -= 1
                        yield item
                end = stored.first - 1

    async def _until_held(self, feed: str, sequence: int) -> None:
        with self.watching(feed) as grown:
            while not self._closed and self._heads.get(feed, EMPTY).sequence < sequence:
                await grown.wait()
                grown.clear()

    async def _until_more_than(self, arrivals: int) -> None:
        if self._store.writable:
            await self._arrived.until(lambda: self._closed or self._arrivals > arrivals)
        else:
            await asyncio.sleep(POLL_SECONDS)


def _raise(gap: GapError) -> None:
    raise gap


def _next_arrivals(
    db: sqlite3.Connection, after: int, known_gaps: int
) -> list[reading.Stored | gaps.StoredGap]:
    """A gap comes before a record with the same arrival number."""
    records = reading.page_of_arrivals(db, after, PAGE_RECORDS)
    up_to = records[-1].arrival if records else MAX_SEQUENCE
    found: list[reading.Stored | gaps.StoredGap] = [*gaps.between(db, after, up_to, known_gaps)]
    found += records
    return sorted(found, key=attrgetter("arrival"))
