"""Blobs: files named by their SHA-256, laid out as in an `.ssb` folder. Raises OSError.

A blob that was not added by hand also has an empty file under `carried/` or `collectable/`. A mark
that is lost does no harm, but one that is left could have a wanted blob deleted. One that the owner
has removed leaves an empty file under `removed/`, which tells it from one that was lost.
"""

import enum
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ebt_node.storage.files import atomic_write

_HEX_DIGEST = re.compile(r"[0-9a-f]{64}")


class Hold(enum.IntEnum):
    """How firmly a blob is held. The lowest is the firmest."""

    # By hand, or by a version that left no mark. Only its owner deletes it.
    ADDED = 0
    # It may be deleted once nothing names it.
    COLLECTABLE = 1
    # Only a peer wanted it, so it also gives way to any other.
    CARRIED = 2


class BlobFiles(Protocol):
    """Where a node keeps the bytes of its blobs."""

    def sizes(self) -> dict[bytes, int]: ...

    def read(self, digest: bytes, start: int, count: int) -> bytes | None:
        """None if the blob is not held. A `count` of -1 reads to the end."""

    def holds(self) -> dict[bytes, Hold]:
        """Of the blobs that are not ADDED, with the carried ones oldest first."""

    def write(self, digest: bytes, data: bytes, hold: Hold = Hold.ADDED) -> Hold:
        """A blob that is there keeps its hold if that is firmer. Returns the one that it has."""

    def keep(self, digest: bytes) -> None:
        """Make a blob collectable, if it is carried."""

    def remove(self, digest: bytes, *, on_request: bool = False) -> None: ...

    def removed(self) -> set[bytes]:
        """Those that were removed on request, and have not come back."""


class BlobFolder:
    """The blobs of a home, a file each."""

    def __init__(self, folder: Path) -> None:
        self._root = folder / "sha256"
        self._marks = {Hold.COLLECTABLE: folder / "collectable", Hold.CARRIED: folder / "carried"}
        self._removals = folder / "removed"

    def files(self) -> Iterator[tuple[bytes, Path]]:
        """Each file with the hash that its name claims."""
        for path in self._root.glob("??/*"):
            name = path.parent.name + path.name
            if _HEX_DIGEST.fullmatch(name) and path.is_file():
                yield bytes.fromhex(name), path

    def sizes(self) -> dict[bytes, int]:
        return {digest: stat.st_size for digest, stat in _stats(self.files())}

    def read(self, digest: bytes, start: int, count: int) -> bytes | None:
        try:
            with self._path(digest).open("rb") as file:
                file.seek(start)
                return file.read(count)
        except FileNotFoundError:
            return None

    def holds(self) -> dict[bytes, Hold]:
        carried, collectable = (
            _marked(self._marks[hold]) for hold in (Hold.CARRIED, Hold.COLLECTABLE)
        )
        return dict.fromkeys(carried, Hold.CARRIED) | dict.fromkeys(collectable, Hold.COLLECTABLE)

    def removed(self) -> set[bytes]:
        return set(_marked(self._removals))

    def write(self, digest: bytes, data: bytes, hold: Hold = Hold.ADDED) -> Hold:
        path = self._path(digest)
        for folder in (self._root.parent, self._root, path.parent):
            if not folder.is_dir():
                folder.mkdir(mode=0o700)
                atomic_write.sync_folder(folder.parent)
        if path.exists():
            hold = min(hold, self._hold_of(digest))
        self._set_hold(digest, hold)
        (self._removals / digest.hex()).unlink(missing_ok=True)
        with atomic_write.replacing(path, 0o600) as file:
            file.write(data)
        return hold

    def keep(self, digest: bytes) -> None:
        if self._hold_of(digest) is Hold.CARRIED:
            self._set_hold(digest, Hold.COLLECTABLE)

    def remove(self, digest: bytes, *, on_request: bool = False) -> None:
        self._path(digest).unlink(missing_ok=True)
        for folder in self._marks.values():
            (folder / digest.hex()).unlink(missing_ok=True)
        if on_request:
            _mark(self._removals, digest)

    def _hold_of(self, digest: bytes) -> Hold:
        marked = (hold for hold, folder in self._marks.items() if (folder / digest.hex()).exists())
        return min(marked, default=Hold.ADDED)

    def _set_hold(self, digest: bytes, hold: Hold) -> None:
        if hold in self._marks:
            _mark(self._marks[hold], digest)
        for other, folder in self._marks.items():
            if other is not hold and (mark := folder / digest.hex()).exists():
                mark.unlink()
                atomic_write.sync_folder(folder)

    def _path(self, digest: bytes) -> Path:
        name = digest.hex()
        return self._root / name[:2] / name[2:]


class BlobsInMemory:
    """The blobs of a node that has no home."""

    def __init__(self) -> None:
        self._held: dict[bytes, bytes] = {}
        self._holds: dict[bytes, Hold] = {}
        self._removed: set[bytes] = set()

    def sizes(self) -> dict[bytes, int]:
        return {digest: len(data) for digest, data in self._held.items()}

    def read(self, digest: bytes, start: int, count: int) -> bytes | None:
        data = self._held.get(digest)
        return None if data is None else data[start : None if count < 0 else start + count]

    def holds(self) -> dict[bytes, Hold]:
        return {digest: hold for digest, hold in self._holds.items() if hold is not Hold.ADDED}

    def write(self, digest: bytes, data: bytes, hold: Hold = Hold.ADDED) -> Hold:
        self._held[digest] = data
        self._holds[digest] = min(hold, self._holds.get(digest, hold))
        return self._holds[digest]

    def keep(self, digest: bytes) -> None:
        if self._holds.get(digest) is Hold.CARRIED:
            self._holds[digest] = Hold.COLLECTABLE

    def remove(self, digest: bytes, *, on_request: bool = False) -> None:
        self._held.pop(digest, None)
        self._holds.pop(digest, None)
        if on_request:
            self._removed.add(digest)

    def removed(self) -> set[bytes]:
        return self._removed - self._held.keys()


def _mark(folder: Path, digest: bytes) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / digest.hex()).touch(0o600)


def _marked(folder: Path) -> list[bytes]:
    """Oldest first."""
    paths = (path for path in folder.glob("*") if _HEX_DIGEST.fullmatch(path.name))
    marks = _stats((bytes.fromhex(path.name), path) for path in paths)
    return [digest for digest, _ in sorted(marks, key=lambda mark: mark[1].st_mtime)]


def _stats(files: Iterable[tuple[bytes, Path]]) -> Iterator[tuple[bytes, os.stat_result]]:
    """A running node may delete a file while a backup or another process lists them."""
    for digest, path in files:
        with suppress(FileNotFoundError):
            yield digest, path.stat()
