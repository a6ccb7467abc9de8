"""Queries for an overview of the store. None reads more than a few message bodies."""

import json
import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

MAX_BLOCK_BYTES_READ = 16 << 10
_GIVEN = "key IN (SELECT value FROM json_each(?))"
# Each feed, and when its head was stored. The record itself may have been trimmed.
_HEADS = (
    "(SELECT key, coalesce(received, head_received) AS at FROM feeds LEFT JOIN records"
    " ON feed = id AND records.sequence = feeds.sequence WHERE feeds.sequence > 0) WHERE at"
)


class Arrival(NamedTuple):
    """A record that was stored lately."""

    feed: str
    sequence: int
    entries: int
    received: int
    # None for a large block.
    body: bytes | None


class Split(NamedTuple):
    """Where a forked feed's two histories differ. If `exact`, they agree on all before."""

    feed: str
    sequence: int
    exact: bool


def names(db: sqlite3.Connection, feeds: Sequence[str]) -> dict[str, str]:
    query = f"SELECT key, name FROM feeds JOIN names ON author = id WHERE {_GIVEN}"
    return dict(db.execute(query, (json.dumps(feeds),)))


def last_received(db: sqlite3.Connection, feeds: Sequence[str]) -> dict[str, int]:
    """When each feed's head was stored, in milliseconds since 1970."""
    query = f"SELECT key, at FROM {_HEADS} AND {_GIVEN}"
    return dict(db.execute(query, (json.dumps(feeds),)))


def last_arrivals(db: sqlite3.Connection, author: str | None = None) -> dict[str, float]:
    """For one author or for all, when the latest of its heads was stored, in seconds since 1970."""
    between = "key >= ? AND key < ?"
    query = f"SELECT substr(key, 1, 53), max(at) / 1000.0 FROM {_HEADS} AND {between} GROUP BY 1"
    return dict(db.execute(query, (author or "", f"{author or ''}~")))


def splits(db: sqlite3.Connection, limit: int) -> list[Split]:
    rows = db.execute("SELECT feed, sequence, exact FROM forks ORDER BY feed LIMIT ?", (limit,))
    return [Split(feed, sequence, bool(exact)) for feed, sequence, exact in rows]


def latest(db: sqlite3.Connection, limit: int) -> list[Arrival]:
    rows = db.execute(
        "SELECT key, records.sequence, entries, received,"
        " CASE WHEN id_prefix IS NOT NULL OR length(body) <= ? THEN body END"
        " FROM records CROSS JOIN feeds ON feeds.id = feed ORDER BY arrival DESC LIMIT ?",
        (MAX_BLOCK_BYTES_READ, limit),
    )
    return [Arrival(*row) for row in rows]
