"""Reads the logs of the JavaScript SSB stores: ssb-db's `log.offset` and ssb-db2's `log.bipf`.

A record's number stands in for a line number. Deleted records are all zeros.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.storage.encoding import bipf, canonical
from ebt_node.storage.encoding.json_stream import MAX_RECORD_BYTES, Parsed, Unreadable, rest_of_file
from ebt_node.storage.files.streams import Reader

_BLOCK_BYTES = 65536
_HEAD_BYTES = 12

_Decode = Callable[[bytes], Any]


class _Frame(NamedTuple):
    number: int
    data: bytes


@dataclass(slots=True)
class Skipped:
    """How many records of a log were passed over, though they are not damaged."""

    deleted: int = 0
    other_formats: int = 0


def records_of(file: Reader, skipped: Skipped) -> Iterator[Parsed | Unreadable] | None:
    """The records in `file`, or None, with nothing consumed, if it is neither kind of log."""
    head = file.peek(_HEAD_BYTES)[:_HEAD_BYTES]
    if len(head) < _HEAD_BYTES:
        return None
    if not any(head[:2]) and any(head[2:4]) and (head[4:6] == b'{"' or not any(head[4:])):
        return _records(_flume_frames(file), canonical.loads, skipped)
    size = int.from_bytes(head[:2], "little")
    if size and (bipf.starts_object(head[2:], size) or not any(head[2:])):
        return _records(_db2_frames(file), bipf.decode, skipped)
    return None


def _records(
    frames: Iterator[_Frame | Unreadable], decode: _Decode, skipped: Skipped
) -> Iterator[Parsed | Unreadable]:
    for frame in frames:
        if isinstance(frame, Unreadable):
            yield frame
        elif not any(frame.data):
            skipped.deleted += 1
        elif _has_another_format(record := _decoded(*frame, decode)):
            skipped.other_formats += 1
        else:
            yield record


def _flume_frames(file: Reader) -> Iterator[_Frame | Unreadable]:
    """Each is its length, its JSON, its length again, and the offset of its end."""
    number = 1
    while header := file.read(4):
        size = int.from_bytes(header, "big")
        data = file.read(size) if size <= MAX_RECORD_BYTES else b""
        trailer = file.read(8)
        if not data or len(trailer) < 8 or trailer[:4] != header:
            yield rest_of_file(number, "the log is torn at this record")
            return
        yield _Frame(number, data)
        number += 1


def _db2_frames(file: Reader) -> Iterator[_Frame | Unreadable]:
    numbers = count(1)
    while block := file.read(_BLOCK_BYTES):
        # No block is ever written empty, so one of zeros has lost its records.
        for data in _records_in(block) if any(block[:2]) else [None]:
            number = next(numbers)
            if data is None:
                cause = "the log is torn from this record to the end of its block"
                yield Unreadable(number, cause, uncounted=True)
            else:
                yield _Frame(number, data)


def _records_in(block: bytes) -> Iterator[bytes | None]:
    """Each is its length and its BIPF, and only zeros follow the last. None stands for damage."""
    at = 0
    while size := int.from_bytes(block[at : at + 2], "little"):
        start, at = at + 2, at + 2 + size
        if at > len(block):
            yield None
            return
        yield block[start:at]
    cut_short = len(block) < min(at + 2, _BLOCK_BYTES)
    if cut_short or any(block[at:]):
        yield None


def _decoded(number: int, data: bytes, decode: _Decode) -> Parsed | Unreadable:
    try:
        return Parsed(number, decode(data))
    except InvalidInputError as error:
        return Unreadable(number, str(error))


def _has_another_format(record: Parsed | Unreadable) -> bool:
    """ssb-db2 also holds feeds of later formats, whose authors are URIs."""
    match record:
        case Parsed(value={"value": {"author": str(author)}}):
            return author.startswith("ssb:")
    return False
