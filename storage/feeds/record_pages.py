"""A store's records as they were signed, in the order of arrival, for a stream that copies them."""

import re
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple, Self

from ebt_node.errors import InvalidInputError
from ebt_node.storage.db import meta
from ebt_node.storage.feeds import cursors, gaps, reading

PAGE_BYTES = 4 << 20
PAGE_RECORDS = 10_000

_CURSOR = re.compile(r"([0-9a-f]{16})" + r"-([0-9]{1,16})" * 4)


class Cursor(NamedTuple):
    """A place in the order of arrival, with enough to tell whether the store still has it."""

    store: str
    arrival: int
    # The checksum of the last record up to there, and when that was stored.
    mark: int
    received: int
    # The gaps up to this number were there before the reader began, so it lost nothing by them.
    known_gaps: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if (found := _CURSOR.fullmatch(text.strip())) is None:
            raise InvalidInputError("that is not a cursor of records; pass one that a page gave")
        return cls(found[1], *map(int, found.groups()[1:]))

    def __str__(self) -> str:
        return "-".join(map(str, self))


class Signed(NamedTuple):
    """A message or a block, exactly as it is stored."""

    arrival: int
    feed: str
    sequence: int
    body: bytes


class Damaged(NamedTuple):
    """A record that the disk has changed."""

    arrival: int
    cause: str


class Lost(NamedTuple):
    """The feed was dropped up to the sequence `last` before the reader came to it."""

    feed: str
    last: int


class RecordPage(NamedTuple):
    """The next records, and the cursor after them."""

    records: list[Signed]
    damaged: list[Damaged]
    lost: list[Lost]
    cursor: str
    more: bool
    # The given cursor was of another store, or from before a restore, so this is the first page.
    restarted: bool
    # The node keeps what follows the given cursor, for the stream that was named.
    kept: bool = False


def page(db: sqlite3.Connection, start: Cursor, restarted: bool, limit: int) -> RecordPage:
    """It never ends between a block and the signature that vouches for it."""
    records, damaged, size = list[Signed](), list[Damaged](), 0
    top = reading.last_arrival(db)
    end = top if limit else start.arrival
    for item in past_damage(db, start.arrival, end):
        is_sealed = isinstance(item, Damaged) or item.sealed
        if isinstance(item, Damaged):
            damaged.append(item)
        else:
            records.append(Signed(item.arrival, item.feed, item.first, item.body))
            size += len(item.body)
        if is_sealed and (size >= PAGE_BYTES or len(records) + len(damaged) >= limit):
            end = item.arrival
            break
    lost, cursor = lost_between(db, start, end), moved(db, start, end)
    return RecordPage(records, damaged, lost, str(cursor), end < top, restarted)


def next_seal(db: sqlite3.Connection, arrival: int, up_to: int) -> int:
    """The first place from `arrival` at which a page could end, found without reading a body."""
    query = "SELECT min(arrival) FROM records WHERE arrival BETWEEN ? AND ? AND sealed"
    return int(db.execute(query, (arrival, up_to)).fetchone()[0] or up_to)


def resume(db: sqlite3.Connection, after: str | None) -> tuple[Cursor, bool]:
    """Where to go on from, and whether that is the start because `after` does not fit."""
    if after is None or cursors.is_start(after):
        return beginning(db), False
    cursor = Cursor.parse(after)
    return (cursor, False) if fits(db, cursor) else (beginning(db), True)


def beginning(db: sqlite3.Connection) -> Cursor:
    return Cursor(meta.store_id(db), 0, 0, 0, gaps.latest(db) if _has_gaps(db) else 0)


def moved(db: sqlite3.Connection, cursor: Cursor, arrival: int) -> Cursor:
    if arrival == cursor.arrival:
        return cursor
    _, mark, received = _last_record(db, arrival)
    return cursor._replace(arrival=arrival, mark=mark, received=received)


def fits(db: sqlite3.Connection, cursor: Cursor) -> bool:
    """An older copy of a store has the same id, and gives the same numbers to later records.

    So the last record that is left at or before the cursor must have been there when it was made.
    """
    if cursor.store != meta.store_id(db) or cursor.arrival > reading.last_arrival(db):
        return False
    arrival, mark, received = _last_record(db, cursor.arrival)
    if cursor.received and received > cursor.received:
        return False
    return arrival != cursor.arrival or mark == cursor.mark


def lost_between(db: sqlite3.Connection, start: Cursor, end: int) -> list[Lost]:
    found = gaps.between(db, start.arrival, end, start.known_gaps) if _has_gaps(db) else []
    return [Lost(gap.feed, gap.last) for gap in found]


def past_damage(
    db: sqlite3.Connection, after: int, up_to: int
) -> Iterator[reading.Stored | Damaged]:
    """As `reading.arrivals`, but a damaged record costs only itself."""
    while True:
        try:
            for stored in reading.arrivals(db, after, up_to):
                after = stored.arrival
                yield stored
            return
        except reading.DamagedRecordError as error:
            query = "SELECT min(arrival) FROM records WHERE arrival > ?"
            (after,) = db.execute(query, (after,)).fetchone()
            yield Damaged(after, str(error))


def _last_record(db: sqlite3.Connection, up_to: int) -> tuple[int, int, int]:
    query = "SELECT arrival, checksum, received FROM records WHERE arrival <= ?"
    return db.execute(f"{query} ORDER BY arrival DESC LIMIT 1", (up_to,)).fetchone() or (0, 0, 0)


def _has_gaps(db: sqlite3.Connection) -> bool:
    """A stream never migrates its source, and the first version has no such table."""
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'gaps'").fetchone())
