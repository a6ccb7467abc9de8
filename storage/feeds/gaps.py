"""Where records were dropped to save room, so that a reader who comes too late can be told.

A gap takes the place of the last dropped record in the order of arrival. Each feed keeps only its
latest, since that covers all the sequences before it.
"""

import sqlite3
from typing import NamedTuple

_ROW = "(SELECT id FROM feeds WHERE key = :feed)"


class StoredGap(NamedTuple):
    """The feed's sequences up to `last` are not held."""

    arrival: int
    feed: str
    last: int
    # A reader that got this far in the record at `arrival` missed nothing.
    place: int


def mark(db: sqlite3.Connection, feed: str, up_to: int) -> None:
    """Call this before the feed's records up to that sequence are deleted."""
    gone = f"FROM records WHERE feed = {_ROW} AND sequence <= :up_to"
    # A backfilled record arrived after those that follow it, so the last to arrive may be any.
    db.execute(
        "INSERT OR REPLACE INTO gaps (feed, arrival, last, place)"
        f" SELECT feed, arrival, (SELECT max(sequence) {gone}), place FROM"
        f" (SELECT feed, arrival, sequence AS place {gone} UNION ALL"
        f" SELECT feed, arrival, coalesce(place, last) FROM gaps WHERE feed = {_ROW})"
        f" WHERE EXISTS (SELECT 1 {gone}) ORDER BY arrival DESC, place DESC LIMIT 1",
        {"feed": feed, "up_to": up_to},
    )


def mark_skipped(db: sqlite3.Connection, feed: str, last: int) -> None:
    """The log jumps past `last`. Call this before what follows is stored."""
    # The gap takes an arrival number of its own, since no record may follow for a long time.
    db.execute("UPDATE sqlite_sequence SET seq = seq + 1 WHERE name = 'records'")
    db.execute(
        f"INSERT OR REPLACE INTO gaps (feed, arrival, last) SELECT {_ROW}, seq, :last"
        " FROM sqlite_sequence WHERE name = 'records'",
        {"feed": feed, "last": last},
    )


def has_any(db: sqlite3.Connection, feed: str) -> bool:
    return bool(db.execute(f"SELECT 1 FROM gaps WHERE feed = {_ROW}", {"feed": feed}).fetchone())


def narrow(db: sqlite3.Connection, feed: str, first: int) -> None:
    """The log's past has come back as far as `first`."""
    if first == 1:
        clear(db, feed)
    else:
        db.execute(
            "UPDATE gaps SET place = coalesce(place, last), last = min(last, :last)"
            f" WHERE feed = {_ROW}",
            {"feed": feed, "last": first - 1},
        )


def note_unreachable(db: sqlite3.Connection, feed: str, first: int, head: bytes = b"") -> None:
    """The entries between our head and `first` are at no peer that we can reach."""
    query = "INSERT OR REPLACE INTO unreachable SELECT id, sequence, ?, ? FROM feeds WHERE key = ?"
    db.execute(query, (first, head or None, feed))


def unreachable(db: sqlite3.Connection, feed: str) -> range:
    """Those entries. There are none once the log has moved on."""
    query = (
        "SELECT feeds.sequence + 1, unreachable.first FROM feeds JOIN unreachable ON feed = id"
        " WHERE key = ? AND unreachable.sequence = feeds.sequence"
    )
    return range(*db.execute(query, (feed,)).fetchone() or (0, 0))


def head_beyond(db: sqlite3.Connection, feed: str) -> bytes | None:
    """The id of the last unreachable block, if a peer has given it."""
    row = db.execute(f"SELECT head FROM unreachable WHERE feed = {_ROW}", {"feed": feed}).fetchone()
    return row[0] if row else None


def clear_unreachable(db: sqlite3.Connection, feed: str) -> None:
    db.execute(f"DELETE FROM unreachable WHERE feed = {_ROW}", {"feed": feed})


def clear(db: sqlite3.Connection, feed: str) -> None:
    db.execute(f"DELETE FROM gaps WHERE feed = {_ROW}", {"feed": feed})


def dropped_to(db: sqlite3.Connection, feed: str) -> int:
    """The last sequence that is gone from the front of a feed, or with all of it; else 0."""
    query = (
        "SELECT iif(sequence > 0, first - 1, coalesce(last, 0))"
        " FROM feeds LEFT JOIN gaps ON feeds.id = feed WHERE key = ?"
    )
    return int((db.execute(query, (feed,)).fetchone() or (0,))[0])


def of_feed(db: sqlite3.Connection, feed: str, made_after: int) -> StoredGap | None:
    """The feed's gap, if it is newer than the one numbered `made_after`."""
    query = (
        "SELECT arrival, key, last, coalesce(place, last) FROM gaps JOIN feeds ON feeds.id = feed"
    )
    row = db.execute(f"{query} WHERE key = ? AND gaps.id > ?", (feed, made_after)).fetchone()
    return row and StoredGap(*row)


def latest(db: sqlite3.Connection) -> int:
    """Gaps are numbered as they are made. This is 0 if there is none."""
    return int(db.execute("SELECT coalesce(max(id), 0) FROM gaps").fetchone()[0])


def between(db: sqlite3.Connection, after: int, up_to: int, made_after: int) -> list[StoredGap]:
    """Those in a range of arrival numbers that are newer than the gap numbered `made_after`."""
    rows = db.execute(
        "SELECT arrival, key, last, coalesce(place, last)"
        " FROM gaps INDEXED BY gaps_in_order JOIN feeds ON feeds.id = feed"
        " WHERE arrival > ? AND arrival <= ? AND gaps.id > ? ORDER BY arrival",
        (after, up_to, made_after),
    )
    return [StoredGap(*row) for row in rows]
