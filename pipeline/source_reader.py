"""Reads parts of sources on an executor, and stages their records.

The node's own reader opens the files, not Spark's. So both take the same formats and give the same
causes, and no file is skipped for its name or fails the job for its content.
"""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple, cast

from ebt_node.errors import EbtError, InvalidInputError, InvalidMessageError
from ebt_node.pipeline import store_reader
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import in_turns, storable
from ebt_node.pipeline.sources import Part, open_file, source_name
from ebt_node.pipeline.staging import Staged, Stager
from ebt_node.pipeline.tombstones import Tombstones
from ebt_node.storage.archive.ndjson import Found, Unreadable, read_archive, read_records
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import record_pages
from ebt_node.storage.files.streams import SQLITE
from ebt_node.storage.formats import classic
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.keys import ids

_CHUNK_BYTES = 64 << 10
_RECORD_START = b'\n{"'


class Read(NamedTuple):
    """What one task has read."""

    staged: Staged
    # The number of lines in each part that is a piece of a file.
    lines: dict[int, int]
    # Each source that could not be read, or not all of it, with the cause.
    unread: dict[str, str]


def read_parts(folder: Place, tombstones: Tombstones, parts: Sequence[tuple[int, Part]]) -> Read:
    """Each part comes with its number."""
    stager, lines, unread = Stager(folder, tombstones, parts[0][0]), {}, dict[str, str]()
    for number, part in parts:
        source = source_name(part.path)
        items = _Items(part)
        for item in chain.from_iterable(in_turns(items, _size_of)):
            if isinstance(item, Unreadable):
                stager.reject(source, number, item.line or None, None, None, item.cause)
                if item.uncounted:
                    unread.setdefault(source, storable(item.cause))
            elif cause := _misfiled(item):
                stager.reject(source, number, item.line, item.feed, item.first, cause)
            else:
                stager.add(source, number, item.line, item.feed, item.first, item.body)
        lines[number] = items.lines
    return Read(stager.close(), lines, unread)


class _Items:
    """The records of one part. A failure to read it is its last item, and has no line."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self.lines = 0

    def __iter__(self) -> Iterator[Found | Unreadable]:
        path, _, start, end, is_store, fault = self._part
        try:
            if fault:
                raise InvalidInputError(fault)
            if isinstance(path, Path) and is_store:
                yield from _stored(path, start, end or 0)
            elif end is not None:
                with open_file(path) as file:
                    piece = _Piece(file, start, end)
                    yield from read_records(cast(IO[bytes], piece))
                    self.lines = piece.lines
            else:
                yield from read_archive(path) if isinstance(path, Path) else _from_s3(path)
        except (EbtError, OSError) as error:
            yield Unreadable(0, str(error), uncounted=True)


def _size_of(item: Found | Unreadable) -> int:
    return len(item.body if isinstance(item, Found) else item.cause)


def _stored(store: Path, after: int, up_to: int) -> Iterator[Found | Unreadable]:
    with store_reader.opened(store) as db:
        for item in record_pages.past_damage(db, after, up_to):
            if isinstance(item, record_pages.Damaged):
                yield Unreadable(item.arrival, item.cause)
            else:
                yield Found(item.arrival, item.feed, item.first, item.body, None)


def _from_s3(place: Place) -> Iterator[Found | Unreadable]:
    with place.open() as file:
        is_store = file.read(len(SQLITE)) == SQLITE
        file.seek(0)
        if not is_store:
            yield from read_archive(cast(IO[bytes], _Piece(file, 0, None, str(place))))
            return
    with tempfile.TemporaryDirectory(prefix="ebt-node-") as folder:  # SQLite reads only a disk.
        for name in (place.name, f"{place.name}-wal"):
            if (place.parent / name).find():
                with (place.parent / name).open() as file, Path(folder, name).open("wb") as copy:
                    shutil.copyfileobj(file, copy)
        yield from _stored(Path(folder, place.name), 0, MAX_SEQUENCE)


def _misfiled(found: Found) -> str | None:
    """A wrong key is a fault of one copy, so it must be found before the copies are merged."""
    if found.claimed_id is None:
        return None
    if found.claimed_id == classic.hash_of(canonical.indent(found.body)):
        return None
    try:
        record = classic.check_one(found.body)
    except InvalidMessageError as error:
        return str(error)
    return f"the key is not the message's id, which is {ids.message_id(record.id)}"


class _Piece:
    """The records that start within a range of a file's bytes, as a file of their own."""

    def __init__(self, file: IO[bytes], start: int, end: int | None, name: str = "") -> None:
        self._file = file
        start = start and self._next_record(start)
        self._left = (MAX_SEQUENCE if end is None else self._next_record(end)) - start
        self._after_return = False
        self.name = name
        self.lines = 0
        file.seek(start)

    def read(self, size: int) -> bytes:
        chunk = self._file.read(min(size, self._left))
        self._left -= len(chunk)
        self.lines += chunk.count(b"\n") - (self._after_return and chunk.startswith(b"\n"))
        if b"\r" in chunk:
            self.lines += chunk.count(b"\r") - chunk.count(b"\r\n")
        self._after_return = chunk.endswith(b"\r")
        return chunk

    def _next_record(self, at: int) -> int:
        while True:
            self._file.seek(at)
            chunk = self._file.read(_CHUNK_BYTES)
            if (found := chunk.find(_RECORD_START)) >= 0:
                return at + found + 1
            if len(chunk) < _CHUNK_BYTES:
                return at + len(chunk)
            at += _CHUNK_BYTES - len(_RECORD_START)
