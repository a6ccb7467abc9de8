"""Drops the front of a log, by whole blocks. The caller opens the transaction.

A log keeps its head even when all of its entries go. It then starts one past its own end.
"""

import sqlite3
from typing import NamedTuple

from ebt_node.storage.feeds import attachments, gaps, reading
from ebt_node.storage.formats.records import MAX_SEQUENCE, Head
from ebt_node.storage.formats.registry import format_of

_ROW = "(SELECT id FROM feeds WHERE key = :log)"


class Cut(NamedTuple):
    """The block just before the first that stays: its last sequence, and its id."""

    sequence: int
    id: bytes


def drop_front(db: sqlite3.Connection, log: str, before: int, *, for_good: bool = True) -> Head:
    """Drop the blocks that lie wholly before that sequence, and return the head.

    If they go `for_good`, they are not taken back from a peer or an archive.
    """
    held = reading.head(db, log)
    first = first_after(db, log, before)
    if first <= held.first:
        return held
    if for_good:
        note_cut(db, log, cut_before(db, log, first), for_good=True)
    gaps.mark(db, log, first - 1)
    db.execute(
        "UPDATE feeds SET first = ?, head_received = (SELECT received FROM records"
        " WHERE feed = feeds.id AND sequence = feeds.sequence) WHERE key = ?",
        (first, log),
    )
    delete_records(db, log, before=first)
    return held._replace(first=first)


def first_after(db: sqlite3.Connection, log: str, before: int) -> int:
    """Where the log would start after `drop_front`."""
    query = f"SELECT max(sequence) FROM records WHERE feed = {_ROW} AND sequence < :before"
    (last,) = db.execute(query, {"log": log, "before": min(before, MAX_SEQUENCE + 1)}).fetchone()
    return int(last + 1) if last else reading.head(db, log).first


def cut_before(db: sqlite3.Connection, log: str, first: int) -> Cut:
    """`first` is where a block that is held starts, or one past the head."""
    stored = next(reading.in_order(db, log, first), None)
    id = format_of(log).parse(stored.body).previous if stored else reading.head(db, log).id
    return Cut(first - 1, id or b"")


def delete_records(
    db: sqlite3.Connection, feed: str, *, before: int = 1, after: int | None = None
) -> None:
    """Delete the records that end before one sequence, or after another.

    Every deletion of a feed's records comes through here.
    """
    attachments.release(db, feed, before - 1)
    values = {"log": feed, "before": before, "after": after}
    ends = "< :before" if after is None else "NOT BETWEEN :before AND :after"
    doomed = f"FROM records WHERE feed = {_ROW} AND sequence {ends}"
    db.execute(
        f"UPDATE feeds SET bytes = bytes - (SELECT coalesce(sum(length(body)), 0) {doomed})"
        " WHERE key = :log",
        values,
    )
    db.execute(f"DELETE {doomed}", values)


def note_cut(db: sqlite3.Connection, log: str, cut: Cut, *, for_good: bool) -> None:
    """A head with no block has only this to be checked against, and to be repaired from."""
    db.execute(
        f"INSERT INTO cuts VALUES ({_ROW}, :sequence, :id, :floor) ON CONFLICT (feed) DO UPDATE"
        " SET sequence = :sequence, id = :id, floor = max(floor, :floor)",
        {"log": log, **cut._asdict(), "floor": cut.sequence + 1 if for_good else 1},
    )


def last_cut(db: sqlite3.Connection, log: str) -> Cut | None:
    row = db.execute(f"SELECT sequence, id FROM cuts WHERE feed = {_ROW}", {"log": log}).fetchone()
    return row and Cut(*row)


def floor(db: sqlite3.Connection, log: str) -> int:
    """The entries before this were dropped for good."""
    row = db.execute(f"SELECT floor FROM cuts WHERE feed = {_ROW}", {"log": log}).fetchone()
    return int(row[0]) if row else 1


def floors(db: sqlite3.Connection) -> dict[str, int]:
    query = "SELECT key, floor FROM cuts JOIN feeds ON feeds.id = feed WHERE floor > 1"
    return dict(db.execute(query))


def want_again(db: sqlite3.Connection, log: str) -> None:
    """What was dropped for good may come back."""
    db.execute(f"UPDATE cuts SET floor = 1 WHERE feed = {_ROW}", {"log": log})


def forget_cut(db: sqlite3.Connection, log: str) -> None:
    db.execute(f"DELETE FROM cuts WHERE feed = {_ROW}", {"log": log})
