"""Reads the store a page at a time, so a slow reader holds one page and misses nothing."""

import asyncio
import re
import sqlite3
from collections.abc import AsyncIterator
from typing import NamedTuple

from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.node.feeds.ledger import Ledger
from ebt_node.storage import messages, reading
from ebt_node.storage.messages import Entry, Message
from ebt_node.storage.records import EMPTY

PAGE_RECORDS = 500
# A read-only node hears of no commit, so it looks this often.
POLL_SECONDS = 0.05

_CURSOR = re.compile(r"([0-9a-f]{16})-([0-9]{1,16})-([0-9]{1,16})")


class Change(NamedTuple):
    cursor: str
    message: Message | Entry


async def forwards(
    ledger: Ledger, feed: str, start: int, end: int, limit: int, *, live: bool
) -> AsyncIterator[Message | Entry]:
    def has_more() -> bool:
        return ledger.closed or ledger.ebt.holdings.heads.get(feed, EMPTY).sequence >= start

    while start <= end and limit:
        try:
            page, last = await _page(ledger, feed, start, min(limit, end - start + 1), live=live)
        except StorageError:
            if live and ledger.closed:
                return
            raise
        for body, received in page:
            for item in messages.decode(feed, body, received):
                if start <= item.sequence <= end and limit:
                    limit -= 1
                    yield item
        start = last + 1
        if not live and not page:
            return
        if live and start <= end and limit:
            if ledger.store.writable:
                await ledger.changed.until(has_more)
            elif not page:
                await asyncio.sleep(POLL_SECONDS)


async def _page(
    ledger: Ledger, feed: str, start: int, count: int, *, live: bool
) -> tuple[list[tuple[bytes, int]], int]:
    """Bodies from the one that holds `start`, with their times of storage; and where they end."""
    if live and not ledger.closed and (run := ledger.recent.starting_at(feed, start)):
        return [(body, run.received) for body in run.span.bodies], run.span.last
    page = await ledger.store.read(reading.page, feed, start, min(count, PAGE_RECORDS))
    last = page[-1].last if page else start - 1
    return [(stored.body, stored.received) for stored in page], last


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
    ledger: Ledger, after: str | None, *, live: bool, containing: bytes = b""
) -> AsyncIterator[Change]:
    """A record whose body lacks `containing` is passed over without being decoded."""
    store_id, last_arrival = await ledger.store.read(_position)
    arrival, sequence = (0, 0) if after is None else _parse_cursor(after, store_id, last_arrival)
    # The cursor may point into a block, so its own record is read again.
    read_to = arrival - 1
    while True:
        appends = ledger.appends
        try:
            page = await ledger.store.read(reading.page_of_arrivals, read_to, PAGE_RECORDS)
        except StorageError:
            if live and ledger.closed:
                return
            raise
        for stored in page:
            read_to = stored.arrival
            if containing not in stored.body:
                continue
            for item in messages.decode(stored.feed, stored.body, stored.received):
                if stored.arrival > arrival or item.sequence > sequence:
                    yield Change(f"{store_id}-{stored.arrival}-{item.sequence}", item)
        if page:
            continue
        if not live:
            return
        if ledger.store.writable:
            await ledger.changed.until(lambda: ledger.closed or ledger.appends > appends)  # noqa: B023
        else:
            await asyncio.sleep(POLL_SECONDS)


async def latest_cursor(ledger: Ledger) -> str:
    """The cursor after which only what is still to arrive follows."""
    store_id, last_arrival = await ledger.store.read(_position)
    return f"{store_id}-{last_arrival}-{'9' * 16}"


def _position(db: sqlite3.Connection) -> tuple[str, int]:
    return reading.meta(db, "store_id"), reading.last_arrival(db)


def _parse_cursor(cursor: object, store_id: str, last_arrival: int) -> tuple[int, int]:
    match = _CURSOR.fullmatch(cursor.strip()) if isinstance(cursor, str) else None
    if match is None:
        raise InvalidInputError("that is not a cursor; pass one that `changes` gave, unchanged")
    if match[1] != store_id or int(match[2]) > last_arrival:
        raise InvalidInputError(
            "the cursor is from another store, or from before a restore; start again without it"
        )
    return int(match[2]), int(match[3])
