"""Where records were dropped to save room, so that a reader who comes too late can be told.

A gap takes the place of the last dropped record in the order of arrival. Each feed keeps only its
latest, since that covers all the sequences before it.
"""

import sqlite3
from typing import NamedTuple


class StoredGap(NamedTuple):
    """The feed's sequences up to `last` are not held."""

    arrival: int
    feed: str
    last: int


def mark(db: sqlite3.Connection, feed: str, up_to: int) -> None:
    """Call this before the feed's records up to that sequence are deleted."""
    db.execute(
        "INSERT OR REPLACE INTO gaps (feed, arrival, last) SELECT feed, arrival, sequence"
        " FROM records WHERE feed = (SELECT id FROM feeds WHERE key = ?) AND sequence <= ?"
        " ORDER BY sequence DESC LIMIT 1",
        (feed, up_to),
    )


def mark_skipped(db: sqlite3.Connection, row: int) -> None:
    """The log in this row of `feeds` has jumped ahead, so what precedes its start never came."""
    db.execute(
        "INSERT OR REPLACE INTO gaps (feed, arrival, last) SELECT feed, arrival, sequence - entries"
        " FROM records WHERE feed = ? ORDER BY sequence LIMIT 1",
        (row,),
    )


def clear(db: sqlite3.Connection, feed: str) -> None:
    db.execute("DELETE FROM gaps WHERE feed = (SELECT id FROM feeds WHERE key = ?)", (feed,))


def whole_feed(db: sqlite3.Connection, feed: str) -> int:
    """How long the feed was when all of it was dropped, or 0 unless that is how it stands."""
    query = "SELECT last FROM gaps JOIN feeds ON feeds.id = feed WHERE key = ? AND sequence = 0"
    (last,) = db.execute(query, (feed,)).fetchone() or (0,)
    return int(last)


def of_feed(db: sqlite3.Connection, feed: str, made_after: int) -> StoredGap | None:
    """The feed's gap, if it is newer than the one numbered `made_after`."""
    query = "SELECT arrival, key, last FROM gaps JOIN feeds ON feeds.id = feed"
    row = db.execute(f"{query} WHERE key = ? AND gaps.id > ?", (feed, made_after)).fetchone()
    return row and StoredGap(*row)


def latest(db: sqlite3.Connection) -> int:
    """Gaps are numbered as they are made. This is 0 if there is none."""
    return int(db.execute("SELECT coalesce(max(id), 0) FROM gaps").fetchone()[0])


def between(db: sqlite3.Connection, after: int, up_to: int, made_after: int) -> list[StoredGap]:
    """Those in a range of arrival numbers that are newer than the gap numbered `made_after`."""
    rows = db.execute(
        "SELECT arrival, key, last FROM gaps INDEXED BY gaps_in_order JOIN feeds ON feeds.id = feed"
        " WHERE arrival > ? AND arrival <= ? AND gaps.id > ? ORDER BY arrival",
        (after, up_to, made_after),
    )
    return [StoredGap(*row) for row in rows]
