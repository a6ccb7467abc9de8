"""Queries over feeds and their records."""

import sqlite3
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ebt_node.errors import StorageError
from ebt_node.storage.formats.records import EMPTY, MAX_SEQUENCE, Head
from ebt_node.storage.formats.registry import is_registered
from ebt_node.storage.keys import ids

# What one query returns at most, give or take a record.
PAGE_BYTES = 256 << 10


class Stored(NamedTuple):
    """A record as the store holds it."""

    arrival: int
    feed: str
    first: int
    last: int
    # When it was stored, in milliseconds since 1970.
    received: int
    sealed: bool
    body: bytes


class Span(NamedTuple):
    """The bodies that hold a feed's sequences first..last."""

    first: int
    last: int
    bodies: list[bytes]


class DamagedRecordError(StorageError):
    def __init__(self, feed: str, sequence: int) -> None:
        super().__init__(
            f"the store's copy of {feed} is damaged at sequence {sequence};"
            " run `ebt-node verify --repair`"
        )


_SELECT_STORED = (
    "SELECT arrival, key, records.sequence, entries, received, sealed, checksum, body"
    " FROM records JOIN feeds ON feeds.id = feed"
)


def heads(db: sqlite3.Connection) -> dict[str, Head]:
    return dict(each_head(db))


def each_head(db: sqlite3.Connection) -> Iterator[tuple[str, Head]]:
    """What is held of each feed and log that is not empty. Lazy."""
    rows = db.execute("SELECT key, sequence, head, first FROM feeds WHERE sequence > 0")
    return ((sys.intern(key), Head(*rest)) for key, *rest in rows)


def heads_of(db: sqlite3.Connection, author: str) -> dict[str, Head]:
    """As `heads`, for one author's feeds in every format."""
    rows = db.execute(
        "SELECT key, sequence, head, first FROM feeds WHERE key BETWEEN ? AND ? AND sequence > 0",
        ids.key_range(author),
    )
    return {sys.intern(key): Head(*rest) for key, *rest in rows}


def head(db: sqlite3.Connection, feed: str) -> Head:
    row = db.execute(
        "SELECT sequence, head, first FROM feeds WHERE key = ? AND sequence > 0", (feed,)
    ).fetchone()
    return Head(*row) if row else EMPTY


def sizes(db: sqlite3.Connection) -> dict[str, int]:
    """The bytes of records held of each feed and log."""
    return dict(db.execute("SELECT key, bytes FROM feeds WHERE sequence > 0"))


def requests(db: sqlite3.Connection) -> dict[str, int]:
    """Each feed that was requested by hand, and how much to keep of it (0: all).

    One in a format that is not registered is left out, since nothing of it could be verified.
    """
    rows = db.execute("SELECT key, keep FROM feeds WHERE requested")
    return {sys.intern(key): keep for key, keep in rows if is_registered(key)}


def last_arrival(db: sqlite3.Connection) -> int:
    row = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'records'").fetchone()
    return row[0] if row else 0


def in_order(db: sqlite3.Connection, feed: str, start: int) -> Iterator[Stored]:
    """A feed's records, from the one that holds `start`. Lazy: take only what is needed."""
    query = f"{_SELECT_STORED} WHERE key = ? AND records.sequence >= ? ORDER BY records.sequence"
    return _checked(db.execute(query, (feed, min(start, MAX_SEQUENCE))))


def head_record(db: sqlite3.Connection, feed: str) -> Stored | None:
    """The last record of a feed, unless none is held."""
    query = f"{_SELECT_STORED} WHERE key = ? AND records.sequence = feeds.sequence"
    return next(_checked(db.execute(query, (feed,))), None)


def bodies_with(db: sqlite3.Connection, feed: str, text: bytes, after: int = 0) -> Iterator[bytes]:
    """The sound bodies of a feed that contain `text`, in order. SQLite passes over the rest."""
    rows = db.execute(
        "SELECT body, checksum FROM records WHERE feed = (SELECT id FROM feeds WHERE key = ?)"
        " AND sequence > ? AND instr(body, ?) ORDER BY sequence",
        (feed, after, text),
    )
    return (body for body, checksum in rows if is_intact(body, checksum))


def page(db: sqlite3.Connection, feed: str, start: int, count: int) -> list[Stored]:
    """The next records of a feed, from the one that holds `start`."""
    return _one_page(in_order(db, feed, start), count)


def page_backwards(db: sqlite3.Connection, feed: str, start: int, count: int) -> list[Stored]:
    """The records of a feed, newest first, from the one that holds `start`."""
    holder = next(in_order(db, feed, start), None)
    rows = db.execute(
        f"{_SELECT_STORED} WHERE key = ? AND records.sequence <= ? ORDER BY records.sequence DESC",
        (feed, holder.last if holder else MAX_SEQUENCE),
    )
    return _one_page(_checked(rows), count)


def arrivals(db: sqlite3.Connection, after: int, up_to: int = MAX_SEQUENCE) -> Iterator[Stored]:
    """The records of all feeds in the order that they were stored. Lazy."""
    return _checked(
        db.execute(
            f"{_SELECT_STORED} WHERE arrival > ? AND arrival <= ? ORDER BY arrival", (after, up_to)
        )
    )


def page_of_arrivals(db: sqlite3.Connection, after: int, count: int) -> list[Stored]:
    return _one_page(arrivals(db, after), count)


def page_of_messages(
    db: sqlite3.Connection, among: range, containing: Sequence[bytes], count: int
) -> list[Stored]:
    """The first messages of main feeds with these arrival numbers, which may run backwards.

    If `containing` is not empty, SQLite passes over each body that has none of those texts.
    """
    has_text = " OR ".join(["instr(body, ?)"] * len(containing)) or "1"
    rows = db.execute(
        f"{_SELECT_STORED} WHERE arrival BETWEEN ? AND ? AND id_prefix IS NOT NULL AND ({has_text})"
        f" ORDER BY arrival {'ASC' if among.step > 0 else 'DESC'}",
        (*sorted((among[0], among[-1])), *containing),
    )
    return _one_page(_checked(rows), count)


def page_of_heads(db: sqlite3.Connection, after: str, count: int) -> list[Stored]:
    """The last message of each main feed, in the order of their ids, from the one after `after`."""
    query = (
        f"{_SELECT_STORED} WHERE key > ? AND records.sequence = feeds.sequence"
        " AND id_prefix IS NOT NULL ORDER BY key"
    )
    return _one_page(_checked(db.execute(query, (after,))), count)


def spans(
    db: sqlite3.Connection, wanted: Iterable[tuple[str, int, int]], budget: int
) -> list[Span | None]:
    """For each (feed, start, end) in turn a span to send, until about `budget` bytes are read.

    None stands for a feed that cannot be read from `start`. Feeds past the budget get no answer.
    """
    found: list[Span | None] = []
    for feed, start, end in wanted:
        span = _span(db, feed, start, end, budget)
        found.append(span)
        budget -= sum(map(len, span.bodies)) if span else 0
        if budget <= 0:
            break
    return found


def _span(db: sqlite3.Connection, feed: str, start: int, end: int, budget: int) -> Span | None:
    """A span ends on a signed record, since the receiver trusts the rest by that signature."""
    rows = db.execute(
        "SELECT sequence, entries, sealed, checksum, body FROM records"
        " WHERE feed = (SELECT id FROM feeds WHERE key = ?) AND sequence BETWEEN ? AND ?"
        " ORDER BY sequence",
        (feed, start, end),
    )
    bodies: list[bytes] = []
    first = reached = sealed_last = sealed_count = 0
    for last, entries, sealed, checksum, body in rows:
        if not bodies:
            reached = last - entries
            first = reached + 1
        if last - entries != reached or first > start or not is_intact(body, checksum):
            break
        bodies.append(body)
        reached = last
        budget -= len(body)
        if sealed:
            sealed_last, sealed_count = last, len(bodies)
            if budget <= 0:
                break
    return Span(first, sealed_last, bodies[:sealed_count]) if sealed_count else None


def is_intact(body: object, checksum: int) -> bool:
    """SQLite checks no contents, so each record carries a checksum against a failing disk."""
    return type(body) is bytes and zlib.crc32(body) == checksum


def _checked(rows: sqlite3.Cursor) -> Iterator[Stored]:
    for arrival, feed, last, entries, received, sealed, checksum, body in rows:
        if not is_intact(body, checksum):
            # Whoever keeps the error keeps this cursor, which would pin the reader to the past.
            rows.close()
            raise DamagedRecordError(feed, last)
        yield Stored(arrival, feed, last - entries + 1, last, received, bool(sealed), body)


def _one_page(records: Iterable[Stored], count: int) -> list[Stored]:
    found = []
    size = 0
    try:
        for record in records:
            found.append(record)
            size += len(record.body)
            if size >= PAGE_BYTES or len(found) >= count:
                break
    except DamagedRecordError:
        # The good records come first. The next page starts at the damage, and raises.
        if not found:
            raise
    return found
