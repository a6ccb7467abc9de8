"""Copies what can still be read of a damaged file into a new store. Nothing is verified here."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ebt_node.storage.db import database, schema
from ebt_node.storage.formats import registry
from ebt_node.storage.keys import ids
from ebt_node.storage.progress import ReportProgress

# The search for readable rows ends here, since no store gets near this many.
_LAST_ROWID = 1 << 40
# Where SQLite's header holds the file's length. Zero there means "look at the file".
_PAGE_COUNT = slice(28, 32)
_FAULTS = (sqlite3.DatabaseError, UnicodeDecodeError)
# An integer column with one of these names holds the number of a row of that table.
_REFERS_TO = {"feed": "feeds", "author": "feeds", "peer": "peers"}


def rebuild(source: Path, target: Path, on_progress: ReportProgress) -> None:
    """`target` is a new file, in a folder for temporary files. `source` is only read."""
    with closing(database.open_writer(target)) as new, database.transaction(new):
        with closing(connect(source)) as old:
            is_listed = _has_its_tables(old, source)
        if not is_listed:
            source = shutil.copyfile(source, target.with_name("patched"))
        tables = (
            "SELECT name, sql LIKE '%WITHOUT ROWID' FROM sqlite_master"
            " WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
        )
        for table, keyed in new.execute(tables).fetchall():
            if not is_listed:
                _list_table(source, new, table)
            with closing(connect(source)) as old:
                _copy_table(old, new, table, keyed, on_progress)
        for rows_of_table in schema.mistyped_rows(new):
            new.execute(f"DELETE {rows_of_table}")
        _rebuild_feed_list(new)
        _drop_orphans(new)


def connect(path: Path) -> sqlite3.Connection:
    """For reading as much as possible of a file that may be damaged."""
    db = database.connect_existing(path)
    db.text_factory = database.lenient_text
    # With this, SQLite reads a file that is shorter than its header says. Nothing is written.
    db.execute("PRAGMA writable_schema = ON")
    db.execute("PRAGMA cell_size_check = ON")
    return db


def _has_its_tables(old: sqlite3.Connection, name: Path) -> bool:
    try:
        is_older = 0 < schema.version_of(old, str(name)) < len(schema.MIGRATIONS)
        return is_older or schema.has_expected_tables(old)
    except _FAULTS:
        return False


def _list_table(path: Path, new: sqlite3.Connection, table: str) -> None:
    """Give the file a first page that says where one table is.

    A store is made in the same way each time, so a new one knows. All tables would not fit a page.
    """
    rows = new.execute("SELECT * FROM sqlite_master WHERE tbl_name = ?", (table,))
    blank = path.with_name("blank")
    blank.unlink(missing_ok=True)
    with closing(sqlite3.connect(blank, isolation_level=None)) as db:
        db.execute(f"PRAGMA page_size = {database.PAGE_BYTES}")
        db.execute("PRAGMA synchronous = OFF")
        db.execute("PRAGMA writable_schema = ON")
        db.executemany("INSERT INTO sqlite_master VALUES (?, ?, ?, ?, ?)", rows)
    first_page = bytearray(blank.read_bytes())
    first_page[_PAGE_COUNT] = bytes(4)
    with path.open("r+b") as file:
        file.write(first_page)


def _copy_table(
    old: sqlite3.Connection,
    new: sqlite3.Connection,
    table: str,
    keyed: bool,
    on_progress: ReportProgress,
) -> None:
    """A store of an older version may lack a table, or some of its columns."""
    theirs = _columns(old, table)
    if names := [name for name in _columns(new, table) if name in theirs]:
        select = f"{', '.join(names)} FROM {table}"
        rows = _until_damage(old, select) if keyed else _around_damage(old, select, on_progress)
        into, slots = f"{table} ({', '.join(names)})", ", ".join("?" * len(names))
        new.executemany(f"INSERT OR IGNORE INTO {into} VALUES ({slots})", rows)


def _columns(db: sqlite3.Connection, table: str) -> list[str]:
    return [name for (name,) in _until_damage(db, f"name FROM pragma_table_info('{table}')")]


def _until_damage(db: sqlite3.Connection, select: str) -> Iterator[Any]:
    with suppress(*_FAULTS):
        yield from db.execute(f"SELECT {select}")


def _around_damage(
    db: sqlite3.Connection, select: str, on_progress: ReportProgress
) -> Iterator[Any]:
    """Steps over damaged pages, in strides that grow with the stretch that is lost."""
    position = last_read = 0
    while position < _LAST_ROWID:
        with suppress(*_FAULTS):
            query = f"SELECT rowid, {select} WHERE rowid > ? ORDER BY rowid"
            for rowid, *row in db.execute(query, (position,)):
                position = last_read = max(position, rowid)
                on_progress(0, 1)
                yield row
            return
        position += 1
        # Python reads one row ahead, so a scan loses the last row before the damage.
        with suppress(*_FAULTS):
            yield from db.execute(f"SELECT {select} WHERE rowid = ?", (position,))
        position += (position - last_read) // 256


def _rebuild_feed_list(db: sqlite3.Connection) -> None:
    """Records name their feed, so a lost part of the list of feeds can be written again."""
    for row, key in db.execute("SELECT id, key FROM feeds").fetchall():
        if not ids.is_feed_key(key):
            db.execute("DELETE FROM feeds WHERE id = ?", (row,))
    orphans = "FROM records WHERE feed NOT IN (SELECT id FROM feeds)"
    firsts = f"SELECT feed, body, min(sequence) {orphans} GROUP BY feed"
    for row, body, _ in db.execute(firsts).fetchall():
        if type(row) is int and type(body) is bytes and (key := registry.feed_of(body)):
            db.execute("INSERT OR IGNORE INTO feeds (id, key) VALUES (?, ?)", (row, key))


def _drop_orphans(db: sqlite3.Connection) -> None:
    """The number of a lost feed or peer is given to another, which must inherit nothing."""
    columns = db.execute(
        "SELECT tables.name, columns.name FROM sqlite_master AS tables,"
        " pragma_table_info(tables.name) AS columns"
        " WHERE tables.type = 'table' AND columns.type = 'INTEGER'"
    )
    for table, column in columns.fetchall():
        if parent := _REFERS_TO.get(column):
            db.execute(f"DELETE FROM {table} WHERE {column} NOT IN (SELECT id FROM {parent})")
