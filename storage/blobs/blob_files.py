"""Blobs: files named by their SHA-256, laid out as in an `.ssb` folder. Raises OSError.

A blob that is only carried for peers also has an empty file under `carried/`. A mark that is lost
does no harm, but one that is left could have a wanted blob deleted. One that the owner has removed
leaves an empty file under `removed/`, which tells it from one that was lost.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from ebt_node.storage.files import atomic_write

_HEX_DIGEST = re.compile(r"[0-9a-f]{64}")


class BlobFiles(Protocol):
    """Where a node keeps the bytes of its blobs."""

    def sizes(self) -> dict[bytes, int]: ...

    def read(self, digest: bytes, start: int, count: int) -> bytes | None:
        """None if the blob is not held. A `count` of -1 reads to the end."""

    def carried(self) -> list[bytes]:
        """Oldest first."""

    def write(self, digest: bytes, data: bytes, *, carried: bool = False) -> None: ...

    def keep(self, digest: bytes) -> None:
        """Take off the mark of a blob that is carried."""

    def remove(self, digest: bytes, *, on_request: bool = False) -> None: ...

    def removed(self) -> set[bytes]:
        """Those that were removed on request, and have not come back."""


class BlobFolder:
    """The blobs of a home, a file each."""

    def __init__(self, folder: Path) -> None:
        self._root = folder / "sha256"
        self._marks = folder / "carried"
        self._removals = folder / "removed"

    def files(self) -> Iterator[tuple[bytes, Path]]:
        """Each file with the hash that its name claims."""
        for path in self._root.glob("??/*"):
            name = path.parent.name + path.name
            if _HEX_DIGEST.fullmatch(name) and path.is_file():
                yield bytes.fromhex(name), path

    def sizes(self) -> dict[bytes, int]:
        return {digest: path.stat().st_size for digest, path in self.files()}

    def read(self, digest: bytes, start: int, count: int) -> bytes | None:
        try:
            with self._path(digest).open("rb") as file:
                file.seek(start)
                return file.read(count)
        except FileNotFoundError:
            return None

    def carried(self) -> list[bytes]:
        return _marked(self._marks)

    def removed(self) -> set[bytes]:
        return set(_marked(self._removals))

    def write(self, digest: bytes, data: bytes, *, carried: bool = False) -> None:
        path = self._path(digest)
        for folder in (self._root.parent, self._root, path.parent):
            if not folder.is_dir():
                folder.mkdir(mode=0o700)
                atomic_write.sync_folder(folder.parent)
        if carried:
            _mark(self._marks, digest)
        else:
            self.keep(digest)
        (self._removals / digest.hex()).unlink(missing_ok=True)
        with atomic_write.replacing(path, 0o600) as file:
            file.write(data)

    def keep(self, digest: bytes) -> None:
        if (mark := self._marks / digest.hex()).exists():
            mark.unlink()
            atomic_write.sync_folder(self._marks)

    def remove(self, digest: bytes, *, on_request: bool = False) -> None:
        self._path(digest).unlink(missing_ok=True)
        (self._marks / digest.hex()).unlink(missing_ok=True)
        if on_request:
            _mark(self._removals, digest)

    def _path(self, digest: bytes) -> Path:
        name = digest.hex()
        return self._root / name[:2] / name[2:]


class BlobsInMemory:
    """The blobs of a node that has no home."""

    def __init__(self) -> None:
        self._held: dict[bytes, bytes] = {}
        self._removed: set[bytes] = set()

    def sizes(self) -> dict[bytes, int]:
        return {digest: len(data) for digest, data in self._held.items()}

    def read(self, digest: bytes, start: int, count: int) -> bytes | None:
        data = self._held.get(digest)
        return None if data is None else data[start : None if count < 0 else start + count]

    def carried(self) -> list[bytes]:
        return []  # Marks matter only to a node that starts again.

    def write(self, digest: bytes, data: bytes, *, carried: bool = False) -> None:
        self._held[digest] = data

    def keep(self, digest: bytes) -> None:
        return

    def remove(self, digest: bytes, *, on_request: bool = False) -> None:
        self._held.pop(digest, None)
        if on_request:
            self._removed.add(digest)

    def removed(self) -> set[bytes]:
        return self._removed - self._held.keys()


def _mark(folder: Path, digest: bytes) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / digest.hex()).touch(0o600)


def _marked(folder: Path) -> list[bytes]:
    """Oldest first."""
    marks = (path for path in folder.glob("*") if _HEX_DIGEST.fullmatch(path.name))
    return [bytes.fromhex(path.name) for path in sorted(marks, key=os.path.getmtime)]
