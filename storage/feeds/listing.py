"""Queries for an overview of the store. None reads more than a few message bodies."""

import json
import sqlite3
from collections.abc import Sequence
from typing import NamedTuple

_GIVEN = "key IN (SELECT value FROM json_each(?))"


class Arrival(NamedTuple):
    """A record that was stored lately."""

    feed: str
    sequence: int
    entries: int
    received: int
    # None but for a main feed's message, the only record with an `id_prefix`. A block can be large.
    body: bytes | None


def names(db: sqlite3.Connection, feeds: Sequence[str]) -> dict[str, str]:
    query = f"SELECT key, name FROM feeds JOIN names ON author = id WHERE {_GIVEN}"
    return dict(db.execute(query, (json.dumps(feeds),)))


def last_received(db: sqlite3.Connection, feeds: Sequence[str]) -> dict[str, int]:
    """When each feed's head was stored, in milliseconds since 1970."""
    query = (
        "SELECT key, received FROM feeds JOIN records"
        f" ON feed = id AND records.sequence = feeds.sequence WHERE {_GIVEN}"
    )
    return dict(db.execute(query, (json.dumps(feeds),)))


def latest(db: sqlite3.Connection, limit: int) -> list[Arrival]:
    rows = db.execute(
        "SELECT key, records.sequence, entries, received,"
        " CASE WHEN id_prefix IS NOT NULL THEN body END"
        " FROM records CROSS JOIN feeds ON feeds.id = feed ORDER BY arrival DESC LIMIT ?",
        (limit,),
    )
    return [Arrival(*row) for row in rows]
