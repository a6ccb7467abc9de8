"""Files that appear whole or not at all, and leave no temporary file behind.

The temporary file lies in a hidden folder beside its target, with a lock that its writer holds. So
that of a process that was killed can be told from one that is still being written.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

SUFFIX = ".ebt-node.part"
# A folder that is not marked as begun may be one whose writer is about to take its lock.
_STARTING_SECONDS = 60


@contextmanager
def temp_file_beside(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """An empty file, in a folder that vanishes with all that is left in it. Raises OSError."""
    remove_abandoned(path.parent)
    folder = Path(tempfile.mkdtemp(SUFFIX, f".{path.name[:50]}-", path.parent))
    try:
        with _lock_of(folder):
            (folder / "begun").touch()
            temporary = folder / "file"
            temporary.touch(mode)
            yield temporary
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write a file beside `path`, which takes its place once it is on disk. Raises OSError."""
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        with path.open("wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    with temp_file_beside(path, mode) as temporary:
        with temporary.open("wb") as file:
            yield file
        put_in_place(temporary, path)


def put_in_place(temporary: Path, path: Path) -> None:
    with temporary.open("r+b") as file:  # Windows syncs only what is open for writing.
        os.fsync(file.fileno())
    temporary.replace(path)
    sync_folder(path.parent)


def remove_abandoned(folder: Path, within: str = ".") -> None:
    """Remove the temporary files of dead writers, from `folder` or its subfolders that match."""
    for found in folder.glob(f"{within}/.*{SUFFIX}"):
        with suppress(OSError):  # A lock that is held raises one too.
            if found.is_symlink() or not _was_begun(found):
                continue
            with _lock_of(found).acquire(blocking=False):
                pass
            shutil.rmtree(found)


def sync_folder(path: Path) -> None:
    """A new name survives a power cut only once its folder is synced. Windows has no such call."""
    if not hasattr(os, "O_DIRECTORY"):
        return
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _was_begun(folder: Path) -> bool:
    return (folder / "begun").exists() or time.time() - folder.stat().st_mtime > _STARTING_SECONDS


def _lock_of(folder: Path) -> FileLock:
    return FileLock(folder / "lock", mode=0o600, thread_local=False)
