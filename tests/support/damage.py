"""Harms a store as a failing disk, or a careless hand, would."""

import sqlite3
import zlib
from contextlib import closing

_OF_FEED = "feed = (SELECT id FROM feeds WHERE key = ?) AND sequence = ?"


def store_of(nodes, name):
    return nodes.folder / name / "store.sqlite"


def run_sql(path, statement, *values):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def spoil(path, feed, sequence, *, mend_checksum=False):
    """Change one byte of a record's signature."""
    ((body,),) = run_sql(path, f"SELECT body FROM records WHERE {_OF_FEED}", feed, sequence)
    body = body[:-30] + (b"B" if body[-30:-29] == b"A" else b"A") + body[-29:]
    change(path, feed, sequence, "body", body)
    if mend_checksum:
        change(path, feed, sequence, "checksum", zlib.crc32(body))


def change(path, feed, sequence, column, value):
    run_sql(path, f"UPDATE records SET {column} = ? WHERE {_OF_FEED}", value, feed, sequence)


def lose(path, feed, sequence):
    run_sql(path, f"DELETE FROM records WHERE {_OF_FEED}", feed, sequence)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        file.write(data)
