"""The authors whose feeds came from an archive, and are served though they are not fetched."""

import sqlite3
from collections.abc import Iterable

from ebt_node.storage.feeds import reading
from ebt_node.storage.keys import ids


def load(db: sqlite3.Connection) -> set[str]:
    return {author for (author,) in db.execute("SELECT author FROM imported")}


def add(db: sqlite3.Connection, feed: str) -> bool:
    """Mark the author of a feed that an import has extended, and say whether that was done.

    A log does not count if the main feed is held: only that says whom the author has since blocked.
    """
    author = ids.author_of(feed)
    if feed != author and reading.head(db, author).sequence:
        return False
    db.execute("INSERT OR IGNORE INTO imported VALUES (?)", (author,))
    return True


def remove(db: sqlite3.Connection, authors: Iterable[str]) -> None:
    db.executemany("DELETE FROM imported WHERE author = ?", [(author,) for author in authors])
