"""Which blobs the blocks of logs have attached, and which have been let go.

Both change in the commit that stores or deletes the blocks. A blob's file is deleted later, and its
row in `released_blobs` only after that, so a crash in between leaves nothing for good.
"""

import sqlite3
from collections.abc import Container, Iterable, Iterator, Sequence

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats import logs
from ebt_node.storage.formats.records import MAX_SEQUENCE, Record
from ebt_node.storage.formats.registry import format_of

# Set in a store whose blocks were stored by a version that had no such index.
_UNINDEXED = "attachments_unindexed"
_OF_LOG = "feed = (SELECT id FROM feeds WHERE key = ?)"


def attached(records: Sequence[Record]) -> list[tuple[int, bytes]]:
    """The blobs of one feed's records, each with the last sequence of its block."""
    if not records or format_of(records[0].feed) is not logs.LOGS:
        return []
    return [
        (one.last, digest) for one in logs.with_blobs(records) for digest in logs.blobs_of(one.body)
    ]


def index(db: sqlite3.Connection, row: int, records: Sequence[Record]) -> list[bytes]:
    """Index new records, and return their blobs. `row` is their feed's, in `feeds`."""
    if found := attached(records):
        rows = [(row, *pair) for pair in found]
        db.executemany("INSERT OR IGNORE INTO attached_blobs VALUES (?, ?, ?)", rows)
    return [digest for _, digest in found]


def clear(db: sqlite3.Connection, row: int) -> None:
    """The blobs stay, since blocks that a repair drops are to come back."""
    db.execute("DELETE FROM attached_blobs WHERE feed = ?", (row,))


def release(db: sqlite3.Connection, log: str, up_to: int = MAX_SEQUENCE, after: int = 0) -> None:
    """Let go of the blobs of the blocks that end at or before a sequence, and after another."""
    rows = f"FROM attached_blobs WHERE {_OF_LOG} AND sequence <= ? AND sequence > ?"
    if db.execute(
        f"INSERT OR REPLACE INTO released_blobs (hash) SELECT hash {rows}", (log, up_to, after)
    ).rowcount:
        db.execute(f"DELETE {rows}", (log, up_to, after))


def add_released(db: sqlite3.Connection, digests: Iterable[bytes]) -> None:
    db.executemany("INSERT OR REPLACE INTO released_blobs (hash) VALUES (?)", zip(digests))


def released(db: sqlite3.Connection, after: int, count: int) -> dict[int, bytes]:
    """By row number, in order. A blob that is released again gets a new row."""
    query = "SELECT id, hash FROM released_blobs WHERE id > ? ORDER BY id LIMIT ?"
    return dict(db.execute(query, (after, count)))


def remove_released(db: sqlite3.Connection, rows: Iterable[int]) -> None:
    db.executemany("DELETE FROM released_blobs WHERE id = ?", zip(rows))


def is_in_use(db: sqlite3.Connection) -> bool:
    """Whether any blob is attached or released."""
    query = "SELECT 1 FROM attached_blobs UNION ALL SELECT 1 FROM released_blobs LIMIT 1"
    return db.execute(query).fetchone() is not None


def is_attached(db: sqlite3.Connection, digest: bytes) -> bool:
    query = "SELECT 1 FROM attached_blobs WHERE hash = ?"
    return db.execute(query, (digest,)).fetchone() is not None


def blocks_with(db: sqlite3.Connection, digest: bytes) -> Iterator[tuple[str, int]]:
    """The log and the last sequence of each block that has this blob."""
    query = "SELECT key, attached_blobs.sequence FROM attached_blobs JOIN feeds ON id = feed"
    return db.execute(f"{query} WHERE hash = ?", (digest,))


def logs_with(db: sqlite3.Connection, digest: bytes) -> set[str]:
    return {log for log, _ in blocks_with(db, digest)}


def of_log(db: sqlite3.Connection, log: str, start: int = 1) -> Iterator[tuple[int, bytes]]:
    """As `attached`, in order, from the block that holds `start`."""
    query = f"SELECT sequence, hash FROM attached_blobs WHERE {_OF_LOG} AND sequence >= ?"
    return db.execute(f"{query} ORDER BY sequence", (log, start))


def logs_lacking(db: sqlite3.Connection, held: Container[bytes]) -> set[str]:
    rows = db.execute("SELECT key, hash FROM attached_blobs JOIN feeds ON id = feed")
    return {log for log, digest in rows if digest not in held}


def first_incomplete(
    db: sqlite3.Connection, log: str, start: int, held: Container[bytes]
) -> int | None:
    """Where the first block starts that lacks a blob, from the block that holds `start`."""
    last = next((last for last, digest in of_log(db, log, start) if digest not in held), None)
    return None if last is None else next(reading.in_order(db, log, last)).first


def is_complete(db: sqlite3.Connection) -> bool:
    return meta.get(db, _UNINDEXED) is None


def catch_up(db: sqlite3.Connection) -> None:
    """Index the blocks that an older version stored."""
    for row, log in db.execute("SELECT id, key FROM feeds").fetchall():
        if format_of(log) is logs.LOGS:
            query = "SELECT body, checksum FROM records WHERE feed = ?"
            for body, checksum in db.execute(query, (row,)):
                if reading.is_intact(body, checksum):
                    index(db, row, [logs.LOGS.parse(body)])
    meta.delete(db, _UNINDEXED)
