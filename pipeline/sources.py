"""Cuts archives and stores into parts, and reads each part on an executor.

The node's own reader opens the files, not Spark's. So both take the same formats and give the same
causes, and no file is skipped for its name or fails the job for its content.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import IO, NamedTuple, cast

import pyarrow as pa

from ebt_node.errors import EbtError, InvalidInputError, InvalidMessageError
from ebt_node.pipeline import store_reader
from ebt_node.pipeline.paths import local_path
from ebt_node.pipeline.schemas import (
    BYTES,
    FLAG,
    NUMBER,
    TEXT,
    Row,
    batches,
    columns,
    extended,
    rows_of,
    storable,
)
from ebt_node.storage.archive.ndjson import (
    Found,
    Unreadable,
    parse_line,
    read_archive,
    read_records,
)
from ebt_node.storage.archive.outputs import Kind, kind_of
from ebt_node.storage.encoding import canonical
from ebt_node.storage.encoding.json_stream import MAX_RECORD_BYTES
from ebt_node.storage.feeds import reading
from ebt_node.storage.files.home import Home
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids

PART_BYTES = 32 << 20

# A record has a body or a cause. A part ends in a row with neither, whose `line` counts its lines.
RECORDS = columns(
    part=NUMBER, line=NUMBER, feed=TEXT, sequence=NUMBER, hash=BYTES, body=BYTES, cause=TEXT
)
# `unread` marks a cause that stands for a whole source, or for an unknown number of its records.
READ = extended(RECORDS, unread=FLAG)

_CHUNK_BYTES = 64 << 10
_RECORD_START = b'\n{"'
_SIDE_FILE = re.compile(r"(.+)-(?:wal|shm|journal)")
_SSB_LOGS = ("flume/log.offset", "db2/log.bipf")
_KINDS_READ = (Kind.ARCHIVE, Kind.BACKUP)
_TYPICAL_RECORD_BYTES = 700


class Part(NamedTuple):
    """Bytes of a file or arrivals of a store. With no end it is the whole file."""

    path: Path
    size: int = 0
    start: int = 0
    end: int | None = None
    is_store: bool = False
    # Why it cannot be read, if that is already known.
    fault: str | None = None


def source_name(path: Path) -> str:
    home = Home(path.parent)
    return storable(str(home.path if path == home.store else path))


def plan(sources: Iterable[str | os.PathLike[str]], lake: Path) -> list[Part]:
    """The parts of all the sources, each file once. The lake is skipped if a folder holds it."""
    seen = {lake}
    return [part for path in checked_paths(sources, lake) for part in _parts_under(path, seen)]


def checked_paths(sources: Iterable[str | os.PathLike[str]], lake: Path) -> list[Path]:
    paths = [local_path(source) for source in sources]
    if not paths:
        raise InvalidInputError("there is nothing to ingest; name an archive, a folder or a home")
    for path in paths:
        if not os.path.lexists(path):
            raise InvalidInputError(f"there is no file or folder {path}; check the path")
        if Path(os.path.realpath(path)) == lake:
            raise InvalidInputError(f"{path} is the lake itself; give --lake another folder")
    return paths


def read_parts(
    parts: Sequence[Part], numbers: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    rows = (row for (number,) in rows_of(numbers) for row in _read(number, parts[number]))
    return batches(rows, READ, "body")


def _parts_under(top: Path, seen: set[Path]) -> Iterator[Part]:
    waiting = [top]
    while waiting:
        path = Path(os.path.realpath(waiting.pop()))
        if path in seen:
            continue
        seen.add(path)
        try:
            if path.is_dir():
                waiting += sorted(_contents(path), reverse=True)
            else:
                yield from _parts_of(path)
        except OSError as error:
            yield Part(path, fault=f"cannot read it: {error.strerror}")
        except EbtError as error:
            yield Part(path, fault=str(error))


def _contents(folder: Path) -> Iterable[Path]:
    """Of a home or an .ssb folder only the messages are read, never its secret or its blobs."""
    home, entries = Home(folder), list(folder.iterdir())
    if logs := [folder / log for log in _SSB_LOGS if os.path.lexists(folder / log)]:
        return logs + list(filter(_holds_messages, entries))  # The rest are its indexes.
    entries = [path for path in entries if not _is_side_file(path)]
    if home.store.is_file():
        return [home.store, *(path for path in entries if not home.owns(path))]
    return entries


def _holds_messages(path: Path) -> bool:
    if not path.is_file() or _is_side_file(path):
        return False
    try:
        return path.name == Home(path.parent).store.name or kind_of(path) in _KINDS_READ
    except (OSError, EbtError):
        return True  # Reading it will name the cause.


def _is_side_file(path: Path) -> bool:
    """SQLite reads these itself, with their store."""
    side = _SIDE_FILE.fullmatch(str(path))
    try:
        return side is not None and os.path.isfile(side[1]) and store_reader.is_store(Path(side[1]))
    except OSError:
        return False


def _parts_of(path: Path) -> list[Part]:
    size = path.stat().st_size
    if not path.is_file():
        raise InvalidInputError("it is a pipe, socket or device; save its content to a file")
    if store_reader.is_store(path):
        with store_reader.opened(path) as db:
            spans = store_reader.ranges(0, reading.last_arrival(db))
        return [Part(path, (b - a) * _TYPICAL_RECORD_BYTES, a, b, is_store=True) for a, b in spans]
    with path.open("rb") as file:
        head = file.readline(MAX_RECORD_BYTES)
    # Only plain NDJSON can be entered in the middle.
    if size <= PART_BYTES or not isinstance(parse_line(head), Found):
        return [Part(path, size)]
    return [Part(path, PART_BYTES, at, at + PART_BYTES) for at in range(0, size, PART_BYTES)]


def _read(number: int, part: Part) -> Iterator[Row]:
    lines = 0
    try:
        if part.fault:
            raise InvalidInputError(part.fault)
        if part.is_store:
            yield from _stored_rows(number, part)
        elif part.end is None:
            yield from _archive_rows(number, read_archive(part.path))
        else:
            with part.path.open("rb") as file:
                piece = _Piece(file, part.start, part.end)
                yield from _archive_rows(number, read_records(cast(IO[bytes], piece)))
                lines = piece.lines
    except (EbtError, OSError) as error:
        yield number, None, None, None, None, None, storable(str(error)), True
    yield number, lines, None, None, None, None, None, False


def _stored_rows(number: int, part: Part) -> Iterator[Row]:
    with store_reader.opened(part.path) as db:
        for arrival, item in store_reader.past_damage(db, part.start, part.end or 0):
            if isinstance(item, reading.Stored):
                digest = sha256(item.body).digest()
                yield number, arrival, item.feed, item.first, digest, item.body, None, False
            else:
                yield number, arrival, None, None, None, None, str(item), False


def _archive_rows(number: int, items: Iterable[Found | Unreadable]) -> Iterator[Row]:
    for item in items:
        if isinstance(item, Unreadable):
            yield number, item.line, None, None, None, None, storable(item.cause), item.uncounted
        elif cause := _misfiled(item):
            yield number, item.line, item.feed, item.first, None, None, storable(cause), False
        else:
            digest = sha256(item.body).digest()
            yield number, item.line, item.feed, item.first, digest, item.body, None, False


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

    def __init__(self, file: IO[bytes], start: int, end: int) -> None:
        self._file = file
        end, start = self._next_record(end), start and self._next_record(start)
        self._left = end - start
        self._after_return = False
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
