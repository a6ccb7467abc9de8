"""The store's table of single values, such as its id and its owner."""

import sqlite3
from typing import Any

OWNER = "owner"


def get(db: sqlite3.Connection, key: str) -> Any:
    """None if it is not set."""
    row = db.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
    return row[0] if row else None


def number(db: sqlite3.Connection, key: str) -> int:
    """0 if it is not set."""
    return int(get(db, key) or 0)


def put(db: sqlite3.Connection, key: str, value: str | float | None) -> None:
    db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, value))


def delete(db: sqlite3.Connection, key: str) -> None:
    db.execute("DELETE FROM meta WHERE key = ?", (key,))


def owner(db: sqlite3.Connection) -> str | None:
    """The id of the key that the store belongs to."""
    found: str | None = get(db, OWNER)
    return found


def store_id(db: sqlite3.Connection) -> Any:
    """Text, unless the store is damaged. A backup has the id of its store."""
    return get(db, "store_id")


def renew_store_id(db: sqlite3.Connection) -> None:
    """Make all earlier cursors invalid, for a store that may give out an arrival number twice."""
    db.execute("INSERT OR REPLACE INTO meta VALUES ('store_id', lower(hex(randomblob(8))))")
