"""The authors whose feeds came from an archive, and are served though they are not fetched."""

import sqlite3
from collections.abc import Iterable

from ebt_node.storage.db import reading
from ebt_node.storage.keys import ids


def load(db: sqlite3.Connection) -> set[str]:
    return {author for (author,) in db.execute("SELECT author FROM imported")}


def add(db: sqlite3.Connection, feed: str) -> bool:
    """A feed has grown by an import. A log alone brings none of its author's later blocks."""
    author = ids.author_of(feed)
    if feed != author and reading.head(db, author).sequence:
        return False
    db.execute("INSERT OR IGNORE INTO imported VALUES (?)", (author,))
    return True


def remove(db: sqlite3.Connection, authors: Iterable[str]) -> None:
    db.executemany("DELETE FROM imported WHERE author = ?", [(author,) for author in authors])
