"""Opens the store's SQLite file, and turns SQLite's failures into our errors.

Queries and changes are plain functions that take a connection. The node runs them through
`store.Store`; a process with no event loop, such as a Spark executor, calls them directly.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

from ebt_node.errors import StorageError
from ebt_node.storage.db import schema
from ebt_node.storage.files import locks

BUSY_SECONDS = 30
# Pages are small, since every page of a commit delays its fsync.
PAGE_BYTES = 4096
WAL_BYTES = 16 << 20

# A worker thread sets this. Once it gives True, queries on the thread's connections are aborted.
is_cancelled: ContextVar[Callable[[], bool] | None] = ContextVar("is_cancelled", default=None)
_STEPS_BETWEEN_CHECKS = 100_000

# How opening fails where SQLite cannot make the write-ahead log's index.
_CANNOT_WRITE = (
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_FULL,
)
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


def explained(error: BaseException, name: object) -> BaseException:
    """Our error for a failure of the disk or the file. Any other is a bug, and stays as it is."""
    if isinstance(error, OSError):
        cause = error.strerror
    elif not isinstance(error, sqlite3.Error) or (cause := _CAUSES.get(_code(error))) is None:
        return error
    ours = StorageError(f"cannot use the store {name}: {cause}")
    ours.__cause__ = error
    return ours


@contextmanager
def storage_errors(name: object) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        if (ours := explained(error, name)) is error:
            raise
        raise ours from error


def open_writer(path: Path | None) -> sqlite3.Connection:
    """Open, create or migrate a store; None is one in memory. The caller holds the home's lock."""
    with storage_errors(path):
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
            _pin(db, index=True)
        return db


def open_reader(path: Path) -> sqlite3.Connection:
    """Open a store for reading. It needs no lock, and sees each commit of a running node."""
    with storage_errors(path):
        db = connect_existing(path)
        with _closed_on_error(db):
            check_current(db, path)
            _pin(db, index=False)
        return db


def connect_existing(path: Path) -> sqlite3.Connection:
    """For reading a file in whatever state. Raises SQLite's own errors."""
    # Not mode=ro, which would leave the WAL's side files behind. SQLite falls back to
    # reading only where it may not write.
    db: sqlite3.Connection = _connect(path)
    if not _can_read(db):
        db = _connect_without_writing(path)
    db.execute("PRAGMA query_only = ON")
    return db


def open_migrated_copy(path: Path) -> sqlite3.Connection:
    """Read an older store that cannot be written. The copy is a nameless temporary file."""
    db = _Frozen("", isolation_level=None)
    _allow_cancelling(db)
    with (
        _closed_on_error(db),
        storage_errors(f"{path}, of an older version, or its copy in TMPDIR"),
    ):
        with closing(connect_existing(path)) as source, snapshot(source):
            version = schema.version_of(source, str(path))
            source.backup(db)
        db.watch(path)
        schema.migrate(db, version)
        db.execute("PRAGMA query_only = ON")
    return db


def disable_journal(db: sqlite3.Connection) -> None:
    """For a temporary file, which is thrown away after any failure, and so needs no journal."""
    for pragma in ("journal_mode", "synchronous", "secure_delete"):
        db.execute(f"PRAGMA {pragma} = OFF")
    _allow_cancelling(db)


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


def data_version(db: sqlite3.Connection) -> int:
    """On one connection, this changes whenever another has committed."""
    return int(db.execute("PRAGMA data_version").fetchone()[0])


def is_damage(error: Exception) -> bool:
    """Whether a query that works on a sound store failed because of what is in the file."""
    # A mangled schema gives "no such column", or a message that is not UTF-8.
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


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
        if isinstance(db, _Frozen):
            db.check_unchanged()


def _connect(path: Path, query: str = "mode=rw") -> locks.Connection:
    db = locks.Connection(path, query, timeout=BUSY_SECONDS, isolation_level=None)
    _allow_cancelling(db)
    return db


def _allow_cancelling(db: sqlite3.Connection) -> None:
    db.set_progress_handler(is_cancelled.get(), _STEPS_BETWEEN_CHECKS)


def _can_read(db: sqlite3.Connection) -> bool:
    """If not, it is closed. Damage is left for the caller's own queries to find."""
    try:
        db.execute("PRAGMA schema_version").fetchall()
    except sqlite3.DatabaseError as error:
        if _code(error) in _CANNOT_WRITE:
            db.close()
            return False
    return True


def _connect_without_writing(path: Path) -> sqlite3.Connection:
    """For a store that no node has open, on a disk that is full or read-only."""
    wal = Path(f"{path.resolve()}-wal")
    if not (wal.exists() and wal.stat().st_size):
        return _Unlocked(path, "mode=ro&immutable=1")
    # A crash has left commits in the log. Both of these ways index it in memory.
    if os.path.exists(f"{path.resolve()}-shm") or os.access(wal.parent, os.W_OK):
        return _connect(path, "mode=ro&readonly_shm=1")
    # With no locks it would delete the log as it closes, so this is only for where it cannot.
    db = _Unlocked(path, f"mode=ro&vfs={'win32' if os.name == 'nt' else 'unix'}-none")
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    return db


class _Frozen(sqlite3.Connection):
    """Cannot see a store's later commits, so it fails once there are any."""

    def watch(self, path: Path) -> None:
        self._files = path.resolve(), Path(f"{path.resolve()}-wal")
        self._first_state = self._state()

    def check_unchanged(self) -> None:
        if self._state() != self._first_state:
            raise StorageError(f"the store {self._files[0]} changed while it was read; try again")

    def _state(self) -> list[tuple[int, int]]:
        files = (file.stat() for file in self._files if file.exists())
        return [(file.st_size, file.st_mtime_ns) for file in files if file.st_size]


class _Unlocked(locks.Connection, _Frozen):
    """Reads a store without SQLite's locks."""

    def __init__(self, path: Path, query: str) -> None:
        self.watch(path)
        super().__init__(path, query, isolation_level=None)
        _allow_cancelling(self)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF


def _pin(db: sqlite3.Connection, *, index: bool) -> None:
    db.execute("PRAGMA schema_version").fetchall()  # Any read opens the log.
    (mode,) = db.execute("PRAGMA journal_mode").fetchone()
    if type(db) is locks.Connection and mode == "wal":
        db.pin(index=index)


@contextmanager
def _closed_on_error(db: sqlite3.Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        db.close()
        raise
