"""The authors whose feeds are held and not served, since their latest blocks may be missing."""

import sqlite3


def load(db: sqlite3.Connection) -> set[str]:
    return {author for (author,) in db.execute("SELECT author FROM withheld")}


def save(db: sqlite3.Connection, author: str, is_withheld: bool) -> None:
    db.execute("DELETE FROM withheld WHERE author = ?", (author,))
    if is_withheld:
        db.execute("INSERT INTO withheld VALUES (?)", (author,))
