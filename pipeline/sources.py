"""Finds the files of archives and stores, on a disk or on S3, and cuts them into parts."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import IO, NamedTuple

from ebt_node.errors import EbtError, InvalidInputError
from ebt_node.pipeline import store_reader
from ebt_node.pipeline.paths import Location, is_on_s3, local_path
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import storable
from ebt_node.storage.archive.ndjson import Found, parse_line
from ebt_node.storage.archive.outputs import Kind, kind_in
from ebt_node.storage.encoding.json_stream import MAX_RECORD_BYTES
from ebt_node.storage.feeds import reading
from ebt_node.storage.files.home import Home, is_own_name
from ebt_node.storage.files.locks import refuse_open_store
from ebt_node.storage.files.streams import SQLITE

PART_BYTES = 32 << 20

# A file of a disk is a Path, since Arrow cannot name all that a disk can.
Source = Path | Place

_STORE = Home(Path()).store.name
_SIDE_FILE = re.compile(r"(.+)-(?:wal|shm|journal)")
_SSB_LOGS = {"flume": "log.offset", "db2": "log.bipf"}
_KINDS_READ = (Kind.ARCHIVE, Kind.BACKUP)
_TYPICAL_RECORD_BYTES = 700


class Part(NamedTuple):
    """Bytes of a file or arrivals of a store. With no end it is the whole file."""

    path: Source
    size: int = 0
    start: int = 0
    end: int | None = None
    is_store: bool = False
    # Why it cannot be read, if that is already known.
    fault: str | None = None


def source_name(path: Source) -> str:
    return storable(str(path.parent if path.name == _STORE else path))


def open_file(path: Source) -> IO[bytes]:
    if isinstance(path, Place):
        return path.open()
    refuse_open_store(path)
    return path.open("rb")


def is_store(path: Source) -> bool:
    try:
        with open_file(path) as file:
            return file.read(len(SQLITE)) == SQLITE
    except InvalidInputError:  # This process has it open, and opening it again would unlock it.
        return True


def plan(sources: Iterable[Location], lake: Place) -> list[Part]:
    """The parts of all the sources, each file once. The lake is skipped if a folder holds it."""
    seen: set[Source] = {lake if lake.on_s3 else Path(lake.path)}
    return [part for path in checked_paths(sources, lake) for part in _parts_under(path, seen)]


def checked_paths(sources: Iterable[Location], lake: Place) -> list[Source]:
    paths = [Place.at(one) if is_on_s3(one) else local_path(one) for one in sources]
    if not paths:
        raise InvalidInputError("there is nothing to ingest; name an archive, a folder or a home")
    for path in paths:
        try:
            exists = _exists(path)
        except OSError as error:
            raise InvalidInputError(
                f"cannot read {path}: {error}; check the AWS_* variables"
            ) from None
        if not exists:
            raise InvalidInputError(f"there is no file or folder {path}; check the path")
        if str(_real(path)) == str(lake):
            raise InvalidInputError(f"{path} is the lake itself; give --lake another folder")
    return paths


def _parts_under(top: Source, seen: set[Source]) -> Iterator[Part]:
    waiting: list[tuple[Source, int | None]] = [(top, None)]
    while waiting:
        given, size = waiting.pop()
        if (path := _real(given)) in seen:
            continue
        seen.add(path)
        try:
            if (size := _size_of(path) if size is None else size) is None:
                waiting += sorted(_contents(path).items(), reverse=True)
            else:
                yield from _parts_of(path, size)
        except OSError as error:
            yield Part(path, fault=f"cannot read it: {error.strerror or error}")
        except EbtError as error:
            yield Part(path, fault=str(error))


def _contents(folder: Source) -> Mapping[Source, int | None]:
    """With the sizes that a listing gives. Never the secret or the blobs of a home or of .ssb."""
    found: Mapping[Source, int | None]
    if isinstance(folder, Path):
        found = dict.fromkeys(folder.iterdir())
    else:
        found = {one.place: one.size for one in folder.listing()}
    names = {path.name for path in found}
    found = {path: size for path, size in found.items() if not _is_side_file(path)}
    logs = [folder / name / log for name, log in _SSB_LOGS.items() if name in names]
    if logs := list(filter(_exists, logs)):  # The rest are its indexes, but for what a user left.
        return dict.fromkeys([*logs, *filter(_holds_messages, found)])
    if _STORE in names:
        return {
            path: size for path, size in found.items() if path.name == _STORE or not _is_own(path)
        }
    return found


def _is_own(path: Source) -> bool:
    return Home(path.parent).owns(path) if isinstance(path, Path) else is_own_name(path.name)


def _holds_messages(path: Source) -> bool:
    try:
        if not _is_file(path):
            return False
        with open_file(path) as file:
            return path.name == _STORE or kind_in(file) in _KINDS_READ
    except (OSError, EbtError):
        return True  # Reading it will name the cause.


def _is_side_file(path: Source) -> bool:
    """SQLite reads these itself, with their store."""
    if (side := _SIDE_FILE.fullmatch(path.name)) is None:
        return False
    store = path.parent / side[1]
    try:
        return _is_file(store) and is_store(store)
    except OSError:
        return False


def _parts_of(path: Source, size: int) -> list[Part]:
    if isinstance(path, Path) and is_store(path):
        with store_reader.opened(path) as db:
            spans = store_reader.ranges(0, reading.last_arrival(db))
        return [Part(path, (b - a) * _TYPICAL_RECORD_BYTES, a, b, is_store=True) for a, b in spans]
    if size <= PART_BYTES:
        return [Part(path, size)]
    with open_file(path) as file:
        head = file.readline(MAX_RECORD_BYTES)
    if not isinstance(parse_line(head), Found):  # Only plain NDJSON can be entered in the middle.
        return [Part(path, size)]
    pieces = pairwise([*range(0, size, PART_BYTES), size])
    return [Part(path, end - start, start, end) for start, end in pieces]


def _size_of(path: Source) -> int | None:
    """None for a folder."""
    if isinstance(path, Place):
        if (found := path.find()) is None:
            raise InvalidInputError("it is gone")
        return found.size
    if path.is_dir():
        return None
    size = path.stat().st_size
    if not path.is_file():
        raise InvalidInputError("it is a pipe, socket or device; save its content to a file")
    return size


def _is_file(path: Source) -> bool:
    if isinstance(path, Path):
        return path.is_file()
    return (found := path.find()) is not None and found.size is not None


def _exists(path: Source) -> bool:
    return os.path.lexists(path) if isinstance(path, Path) else path.find() is not None


def _real(path: Source) -> Source:
    return Path(os.path.realpath(path)) if isinstance(path, Path) else path
