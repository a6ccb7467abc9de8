"""Keeps this process's locks on the stores that it has open.

SQLite uses POSIX locks, and a process loses all that it has on a file when it closes any
descriptor of that file. Another process then takes itself for the last user of the store, and
deletes the write-ahead log that we still commit to. So we open no such file by a caller's path.
An app may still open one itself, so where the system has locks that belong to one descriptor,
we also repeat with those the two locks by which SQLite knows that a store is in use.
"""

import os
import sqlite3
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from ebt_node.errors import InvalidInputError

try:
    import fcntl
except ImportError:  # Windows, whose locks belong to one handle.
    fcntl = None  # type: ignore[assignment]

# By the ending of the file's name, the start and length of what each user of a store locks for
# reading: SQLite's "shared" range, and the "dead man's switch" of the log's index.
_IN_USE = {"": (0x4000_0002, 510), "-shm": (128, 1)}


@dataclass(slots=True)
class _OpenStore:
    path: Path
    connections: int = 0
    pins: dict[str, IO[bytes]] = field(default_factory=dict)


_open_stores: dict[tuple[int, int], _OpenStore] = {}
_mutex = threading.Lock()


class Connection(sqlite3.Connection):
    """A connection to an existing file, which counts as open until `close`. Raises OSError."""

    def __init__(self, path: Path, query: str, **options: Any) -> None:
        path = path.resolve()
        self._inode: tuple[int, int] | None = None
        with _mutex:
            super().__init__(f"{path.as_uri()}?{query}", uri=True, **options)
            status = path.stat()
            self._inode = status.st_dev, status.st_ino
            self._store = _open_stores.setdefault(self._inode, _OpenStore(path))
            self._store.connections += 1

    def pin(self, *, index: bool) -> None:
        """Make the locks last, once the store is in WAL mode and has been read.

        Only a writer may pin the log's `index`, since that tells readers to trust what is in it.
        """
        if not hasattr(fcntl, "F_OFD_SETLK"):
            return
        store = self._store
        with _mutex, suppress(OSError):  # Not every file system has these locks.
            for ending in _IN_USE if index else [""]:
                if ending not in store.pins:
                    store.pins[ending] = open(f"{store.path}{ending}", "rb", 0)  # noqa: SIM115
                    _set_lock(store.pins[ending], fcntl.F_RDLCK, *_IN_USE[ending])

    def close(self) -> None:
        with _mutex:
            inode, self._inode = self._inode, None
            if inode is None:
                return
            self._store.connections -= 1
            if self._store.connections:
                super().close()
                return
            # The last connection folds the log into the file, which our own pins would prevent.
            for pin in self._store.pins.values():
                with suppress(OSError):
                    _set_lock(pin, fcntl.F_UNLCK, 0, 0)
            super().close()
            for pin in _open_stores.pop(inode).pins.values():
                pin.close()


def refuse_open_store(path: str | os.PathLike[str]) -> None:
    """Call this before opening a path that a caller gave. It opens nothing itself."""
    for store in list(_open_stores.values()):
        for ending in ("", "-wal", "-shm"):
            if _is_same_file(path, f"{store.path}{ending}"):
                raise InvalidInputError(
                    f"{os.fspath(path)} is part of a store that is in use; name another file"
                )


def is_locked(path: Path) -> bool:
    """Whether a `filelock.FileLock` is held on this file. It writes nothing.

    For an instant it shares the lock, so whoever fails to take that must ask here, and try again.
    """
    try:
        file = path.open("rb", 0)
    except OSError:
        return False
    with file:
        try:
            if fcntl is None:
                file.read(1)  # Windows refuses to read what is locked.
            else:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError | PermissionError)
    return False


def _is_same_file(one: str | os.PathLike[str], other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except (OSError, ValueError):
        return False


def _set_lock(file: IO[bytes], kind: int, start: int, length: int) -> None:
    # Linux's `struct flock`: type, whence, start, length, and a process id that must be 0.
    fcntl.fcntl(
        file, fcntl.F_OFD_SETLK, struct.pack("hhqqi0q", kind, os.SEEK_SET, start, length, 0)
    )
