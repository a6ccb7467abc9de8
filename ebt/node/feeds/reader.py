"""Reads the store a page at a time, so a slow reader holds one page and skips nothing unawares."""

import asyncio
import re
import sqlite3
from collections.abc import AsyncIterator, Callable
from operator import attrgetter
from typing import NamedTuple

from ebt_node.errors import GapError, InvalidInputError, StorageError
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.storage.db import gaps, reading
from ebt_node.storage.formats import messages
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.formats.records import EMPTY, MAX_SEQUENCE

PAGE_RECORDS = 500
# A read-only node hears of no commit, so it looks this often.
POLL_SECONDS = 0.05

_CURSOR = re.compile(r"([0-9a-f]{16})-([0-9]{1,16})-([0-9]{1,16})(?:-([0-9]{1,16}))?")

OnGap = Callable[[GapError], object]


class Change(NamedTuple):
    cursor: str
    message: Message | Entry


class _Position(NamedTuple):
    """What a cursor stands for."""

    store_id: str
    arrival: int
    sequence: int
    # The gaps up to this number were there before the reader began, so it lost nothing by them.
    known_gaps: int

    @property
    def place(self) -> tuple[int, int]:
        return self.arrival, self.sequence

    def at(self, arrival: int, sequence: int) -> str:
        """The same reader's cursor at another place."""
        cursor = f"{self.store_id}-{arrival}-{sequence}"
        return f"{cursor}-{self.known_gaps}" if self.known_gaps else cursor


def refuse(gap: GapError) -> None:
    raise gap


async def forwards(
    ledger: Ledger, feed: str, start: int, end: int, limit: int, live: bool, on_gap: OnGap
) -> AsyncIterator[Message | Entry]:
    """A `start` of 1 is wherever the feed's copy starts. From then on, nothing is passed over."""

    def has_more() -> bool:
        return ledger.closed or ledger.ebt.holdings.heads.get(feed, EMPTY).sequence >= start

    while start <= end and limit:
        try:
            page = await _page(ledger, feed, start, min(limit, end - start + 1), live=live)
        except StorageError:
            if live and ledger.closed:
                return
            raise
        for body, received in page:
            for item in messages.decode(feed, body, received):
                if 1 < start < item.sequence and start <= end and limit:
                    on_gap(GapError(feed, item.sequence - 1))
                if start <= item.sequence <= end and limit:
                    limit -= 1
                    yield item
                start = max(start, item.sequence + 1)
        has_run_dry = not (page or ledger.closed) and start > 1
        if has_run_dry and (dropped := await ledger.store.read(gaps.whole_feed, feed)) >= start:
            on_gap(GapError(feed, dropped))
            start = dropped + 1
        if not page and (not live or ledger.closed):
            return
        if live and start <= end and limit:
            if ledger.store.writable:
                await ledger.changed.until(has_more)
            elif not page:
                await asyncio.sleep(POLL_SECONDS)


async def _page(
    ledger: Ledger, feed: str, start: int, count: int, *, live: bool
) -> list[tuple[bytes, int]]:
    """Bodies from the one that holds `start`, with their times of storage."""
    if live and not ledger.closed and (run := ledger.recent.starting_at(feed, start)):
        return [(body, run.received) for body in run.span.bodies]
    page = await ledger.store.read(reading.page, feed, start, min(count, PAGE_RECORDS))
    return [(stored.body, stored.received) for stored in page]


async def backwards(
    ledger: Ledger, feed: str, start: int, end: int, limit: int
) -> AsyncIterator[Message | Entry]:
    while start <= end and limit:
        count = min(limit, end - start + 1, PAGE_RECORDS)
        page = await ledger.store.read(reading.page_backwards, feed, end, count)
        if not page or page[0].first > end:
            return
        for stored in page:
            for item in messages.decode(feed, stored.body, stored.received, reverse=True):
                if start <= item.sequence <= end and limit:
                    limit -= 1
                    yield item
            end = stored.first - 1


async def changes(
    ledger: Ledger,
    after: str | None,
    *,
    live: bool,
    on_gap: OnGap = refuse,
    containing: bytes = b"",
) -> AsyncIterator[Change]:
    """A record whose body lacks `containing` is passed over without being decoded."""
    now = await ledger.store.read(_position)
    start = now._replace(arrival=0, sequence=0) if after is None else _parse_cursor(after, now)
    # The cursor may point into a block, so its own record is read again.
    read_to = start.arrival - 1
    while True:
        appends = ledger.appends
        try:
            page = await ledger.store.read(_next_arrivals, read_to, start.known_gaps)
        except StorageError:
            if live and ledger.closed:
                return
            raise
        for found in page:
            read_to = found.arrival
            if isinstance(found, gaps.StoredGap):
                if (found.arrival, found.last) > start.place:
                    on_gap(GapError(found.feed, found.last, start.at(found.arrival, found.last)))
            elif containing in found.body:
                for item in messages.decode(found.feed, found.body, found.received):
                    if (found.arrival, item.sequence) > start.place:
                        yield Change(start.at(found.arrival, item.sequence), item)
        if page:
            continue
        if not live or ledger.closed:
            return
        if ledger.store.writable:
            await ledger.changed.until(lambda: ledger.closed or ledger.appends > appends)  # noqa: B023
        else:
            await asyncio.sleep(POLL_SECONDS)


async def latest_cursor(ledger: Ledger) -> str:
    """The cursor after which only what is still to arrive follows."""
    now = await ledger.store.read(_position)
    return now.at(now.arrival, now.sequence)


def _next_arrivals(
    db: sqlite3.Connection, after: int, known_gaps: int
) -> list[reading.Stored | gaps.StoredGap]:
    """A gap comes before a record with the same arrival number."""
    records = reading.page_of_arrivals(db, after, PAGE_RECORDS)
    up_to = records[-1].arrival if records else MAX_SEQUENCE
    found: list[reading.Stored | gaps.StoredGap] = [*gaps.between(db, after, up_to, known_gaps)]
    found += records
    return sorted(found, key=attrgetter("arrival"))


def _position(db: sqlite3.Connection) -> _Position:
    store_id, arrival = reading.meta(db, "store_id"), reading.last_arrival(db)
    return _Position(store_id, arrival, 10**16 - 1, gaps.latest(db))


def _parse_cursor(cursor: object, now: _Position) -> _Position:
    match = _CURSOR.fullmatch(cursor.strip()) if isinstance(cursor, str) else None
    if match is None:
        raise InvalidInputError("that is not a cursor; pass one that `changes` gave, unchanged")
    if match[1] != now.store_id or int(match[2]) > now.arrival:
        raise InvalidInputError(
            "the cursor is from another store, or from before a restore; start again without it"
        )
    return _Position(match[1], int(match[2]), int(match[3]), int(match[4] or 0))
