"""Blocks of one user by another, which stay in force while their messages are missing.

A repair, a restore or `forget` shortens a feed. Its blocks hold until the feed is as long again,
so that a stale copy from a peer does not lift them.
"""

import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import reading
from ebt_node.storage.feeds.indexes import BLOCK
from ebt_node.storage.formats.records import MAX_SEQUENCE

_ROW = "(SELECT id FROM feeds WHERE key = :author)"
_LAPSED = (
    "EXISTS (SELECT 1 FROM records WHERE feed = author AND sequence = until"
    " AND (kept_blocks.id_prefix IS NULL OR kept_blocks.id_prefix = records.id_prefix))"
)


class KeptBlock(NamedTuple):
    """`author` still blocks `contact`, though the message that says so is not held."""

    author: str
    contact: str
    # It holds until the author's feed has a message with this sequence.
    until: int
    # For the own feed, only the message with this id will do: one signed by force lifts nothing.
    id_prefix: int | None


def load(db: sqlite3.Connection, author: str | None = None) -> list[KeptBlock]:
    """Those that are in force: one author's, or everyone's."""
    rows = db.execute(
        "SELECT key, contact, until, id_prefix FROM kept_blocks JOIN feeds ON id = author"
        f" WHERE NOT {_LAPSED}" + ("" if author is None else " AND key = :author"),
        {"author": author},
    )
    return [KeptBlock(*row) for row in rows]


def of_feed(db: sqlite3.Connection, author: str, private: Iterable[str] = ()) -> list[KeptBlock]:
    """A feed's present blocks, as they would be kept. `private` are its hidden ones."""
    until = reading.head(db, author).sequence
    if type(until) is not int or not 0 < until <= MAX_SEQUENCE:
        return []
    values = {"author": author, "block": BLOCK, "until": until}
    public = db.execute(
        f"SELECT contact FROM contacts WHERE author = {_ROW} AND edge = :block", values
    )
    contacts = [contact for (contact,) in public] + list(private)
    id_prefix = None
    if author == meta.owner(db):
        query = f"SELECT id_prefix FROM records WHERE feed = {_ROW} AND sequence = :until"
        (id_prefix,) = db.execute(query, values).fetchone() or (None,)
    return [KeptBlock(author, contact, until, id_prefix) for contact in contacts]


def add(db: sqlite3.Connection, blocks: Iterable[KeptBlock]) -> None:
    for block in blocks:
        db.execute("INSERT OR IGNORE INTO feeds (key) VALUES (?)", (block.author,))
        db.execute(
            f"INSERT INTO kept_blocks VALUES ({_ROW}, :contact, :until, :id_prefix)"
            " ON CONFLICT (author, contact) DO UPDATE"
            " SET until = :until, id_prefix = :id_prefix WHERE until < :until",
            block._asdict(),
        )


def drop_lapsed(db: sqlite3.Connection, author: str) -> None:
    """Call this before the feed is shortened, which would bring them back into force."""
    db.execute(f"DELETE FROM kept_blocks WHERE author = {_ROW} AND {_LAPSED}", {"author": author})


def lift(db: sqlite3.Connection, author: str, contact: str) -> bool:
    """True if such a block was in force."""
    drop_lapsed(db, author)
    query = f"DELETE FROM kept_blocks WHERE author = {_ROW} AND contact = :contact"
    return db.execute(query, {"author": author, "contact": contact}).rowcount > 0
