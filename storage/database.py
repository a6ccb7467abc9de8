"""Opens the store's SQLite file, and turns SQLite's failures into our errors.

Queries and changes are plain functions that take a connection. The node runs them through
`store.Store`; a process with no event loop, such as a Spark executor, calls them directly.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ebt_node.errors import StorageError
from ebt_node.storage import locks, schema

BUSY_SECONDS = 30
PAGE_BYTES = 8192
WAL_BYTES = 16 << 20

_REPAIR = "run `ebt-node verify --repair`, or restore a backup"
_CAUSES = {
    sqlite3.SQLITE_FULL: "the disk is full; free some space",
    sqlite3.SQLITE_IOERR: "the disk failed or is full; check it",
    sqlite3.SQLITE_READONLY: "it is not writable; check its owner and permissions",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened; check its owner and permissions",
    sqlite3.SQLITE_BUSY: "another program has locked it; close that program",
    sqlite3.SQLITE_CORRUPT: f"it is damaged; {_REPAIR}",
    sqlite3.SQLITE_NOTADB: f"it is damaged, or is not a store; {_REPAIR}",
}


@contextmanager
def explained(name: object) -> Iterator[None]:
    """Report a failure of the disk or the file. Any other SQLite error is a bug, and passes."""
    try:
        yield
    except sqlite3.Error as error:
        cause = _CAUSES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
        if cause is None:
            raise
        raise StorageError(f"cannot use the store {name}: {cause}") from error
    except OSError as error:
        raise StorageError(f"cannot use the store {name}: {error.strerror}") from error


def open_writer(path: Path | None) -> sqlite3.Connection:
    """Open, create or migrate a store; None is one in memory. The caller holds the home's lock."""
    with explained(path):
        if path is not None and not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        db = _connect(path) if path else sqlite3.connect(":memory:", isolation_level=None)
        with _closed_on_error(db):
            version = schema.version_of(db, str(path))
            if version == 0:
                db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("PRAGMA journal_mode = WAL")
            # Every commit is synced: what we have announced must survive a power cut.
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA fullfsync = ON")
            db.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
            # Some builds zero each freed page, so deleting a feed would need as much room again.
            db.execute("PRAGMA secure_delete = FAST")
            schema.migrate(db, version)
            _pin(db)
        return db


def open_reader(path: Path) -> sqlite3.Connection:
    """Open a store for reading. It needs no lock, and sees each commit of a running node."""
    with explained(path):
        db = connect_existing(path)
        with _closed_on_error(db):
            check_current(db, path)
            _pin(db)
        return db


def connect_existing(path: Path) -> sqlite3.Connection:
    """For reading a file in whatever state. Raises SQLite's own errors."""
    # Not mode=ro, which would leave the WAL's side files behind. SQLite falls back to
    # reading only where it may not write.
    db = _connect(path)
    db.execute("PRAGMA query_only = ON")
    return db


def check_current(db: sqlite3.Connection, path: Path) -> None:
    if schema.version_of(db, str(path)) < len(schema.MIGRATIONS):
        raise OutdatedStoreError(
            f"{path} is from an older ebt-node; run `ebt-node status` on its home"
        )


def rewind_wal(db: sqlite3.Connection) -> None:
    """Let the next commits overwrite the log, which syncs sooner than growing it does."""
    db.execute("PRAGMA wal_checkpoint(PASSIVE)")
    # The first write after a checkpoint pays an extra sync, so it is one that changes nothing.
    db.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")


def is_damage(error: Exception) -> bool:
    """Whether a query that works on a sound store failed because of what is in the file."""
    # A mangled schema gives "no such column", or a message that is not UTF-8.
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def lenient_text(data: bytes) -> str:
    return data.decode(errors="replace")


class OutdatedStoreError(StorageError):
    """A writer must migrate the store before it can be read."""


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """All of the block's changes reach the disk, or none."""
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.execute("COMMIT")
    finally:
        db.rollback()


@contextmanager
def snapshot(db: sqlite3.Connection) -> Iterator[None]:
    """All of the block's queries see the same commit."""
    db.execute("BEGIN")
    try:
        yield
    finally:
        db.rollback()


def _connect(path: Path, query: str = "mode=rw") -> locks.Connection:
    return locks.Connection(path, query, timeout=BUSY_SECONDS, isolation_level=None)


def _pin(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA schema_version").fetchall()  # Any read opens the log.
    if isinstance(db, locks.Connection) and db.execute("PRAGMA journal_mode").fetchone() == (
        "wal",
    ):
        db.pin()


@contextmanager
def _closed_on_error(db: sqlite3.Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        db.close()
        raise
