"""Reads the logs of the JavaScript SSB stores: ssb-db's `log.offset` and ssb-db2's `log.bipf`.

A record's number stands in for a line number. Deleted records are all zeros; they are counted
and skipped.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.storage import bipf, canonical
from ebt_node.storage.jsonstream import MAX_RECORD_BYTES, Parsed, Unreadable
from ebt_node.storage.streams import Source, Stream, opened

_BLOCK_BYTES = 65536
_HEAD_BYTES = 12

_Decode = Callable[[bytes], Any]


class _Frame(NamedTuple):
    number: int
    data: bytes


def records_of(stream: Stream) -> Iterator[Parsed | Unreadable] | None:
    """The records in `stream`, or None, with nothing consumed, if it is neither kind of log."""
    found = _frames_of(stream)
    return None if found is None else _records(*found)


def count_deleted(source: Source) -> int:
    with opened(source) as stream:
        frames, _ = _frames_of(stream) or ((), None)
        return sum(isinstance(frame, _Frame) and not any(frame.data) for frame in frames)


def _frames_of(stream: Stream) -> tuple[Iterator[_Frame | Unreadable], _Decode] | None:
    stream.fill(_HEAD_BYTES)
    head = bytes(stream.ahead[:_HEAD_BYTES])
    if len(head) < _HEAD_BYTES:
        return None
    if not any(head[:2]) and any(head[2:4]) and (head[4:6] == b'{"' or not any(head[4:])):
        return _flume_frames(stream), canonical.loads
    size = int.from_bytes(head[:2], "little")
    if size and (bipf.starts_object(head[2:], size) or not any(head[2:])):
        return _db2_frames(stream), bipf.decode
    return None


def _records(
    frames: Iterator[_Frame | Unreadable], decode: _Decode
) -> Iterator[Parsed | Unreadable]:
    for frame in frames:
        if isinstance(frame, Unreadable):
            yield frame
        elif any(frame.data) and not _has_another_format(record := _decoded(*frame, decode)):
            yield record


def _flume_frames(stream: Stream) -> Iterator[_Frame | Unreadable]:
    """Each is its length, its JSON, its length again, and the offset of its end."""
    number = 1
    while header := stream.read(4):
        size = int.from_bytes(header, "big")
        data = stream.read(size) if size <= MAX_RECORD_BYTES else b""
        trailer = stream.read(8)
        if not data or len(trailer) < 8 or trailer[:4] != header:
            torn = "the log is torn at this record, so nothing after it can be read"
            yield Unreadable(number, stream.damage or torn)
            return
        yield _Frame(number, data)
        number += 1
    if stream.damage:
        yield Unreadable(number, stream.damage)


def _db2_frames(stream: Stream) -> Iterator[_Frame | Unreadable]:
    numbers = count(1)
    while block := stream.read(_BLOCK_BYTES):
        for data in _records_in(block):
            number = next(numbers)
            if data is None:
                yield Unreadable(number, "the log is torn from this record to the end of its block")
            else:
                yield _Frame(number, data)
    if stream.damage:
        yield Unreadable(next(numbers), stream.damage)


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
