"""Finds a main feed's message by its id, through an index that is brought up to date on demand."""

import sqlite3

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import reading, writing
from ebt_node.storage.formats.registry import format_of

# Up to this many records beyond the index are scanned, which is quicker than a commit.
MAX_UNINDEXED = 5_000
_INDEXED_TO = "ids_indexed_to"


def find(db: sqlite3.Connection, message_hash: bytes) -> reading.Stored | None:
    candidates = db.execute(
        "SELECT arrival FROM message_ids WHERE id_prefix = :prefix UNION ALL"
        " SELECT arrival FROM records WHERE arrival > :indexed AND id_prefix = :prefix",
        {"prefix": writing.id_prefix(message_hash), "indexed": meta.number(db, _INDEXED_TO)},
    )
    for (arrival,) in candidates:
        # The index may name a record that has since been deleted.
        for stored in reading.arrivals(db, arrival - 1, arrival):
            if format_of(stored.feed).parse(stored.body).id == message_hash:
                return stored
    return None


def is_behind(db: sqlite3.Connection) -> bool:
    return reading.last_arrival(db) - meta.number(db, _INDEXED_TO) > MAX_UNINDEXED


def catch_up(db: sqlite3.Connection) -> None:
    db.execute(
        "INSERT INTO message_ids SELECT id_prefix, arrival FROM records"
        " WHERE arrival > ? AND id_prefix IS NOT NULL ORDER BY id_prefix",
        (meta.number(db, _INDEXED_TO),),
    )
    meta.put(db, _INDEXED_TO, reading.last_arrival(db))


def is_complete(db: sqlite3.Connection) -> bool:
    missing = db.execute(
        "SELECT 1 FROM records WHERE arrival <= ? AND id_prefix IS NOT NULL AND NOT EXISTS"
        " (SELECT 1 FROM message_ids AS ids"
        " WHERE ids.id_prefix = records.id_prefix AND ids.arrival = records.arrival)",
        (meta.number(db, _INDEXED_TO),),
    )
    return missing.fetchone() is None


def reset(db: sqlite3.Connection) -> None:
    """Empty the index. The next search builds it again."""
    db.execute("DELETE FROM message_ids")
    meta.put(db, _INDEXED_TO, 0)
