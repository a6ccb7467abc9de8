"""EBT between two ebt-nodes: one msgpack array a packet. See docs/internals/replication.md."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import msgpack

from ebt_node.errors import ProtocolError
from ebt_node.netproto.ebt.frames import (
    HEAD_BYTES,
    ID_BYTES,
    Digest,
    Frame,
    Level,
    Note,
    Notes,
    Probe,
    Run,
    checked_number,
)

METHOD = "ebtNode.replicate"
ARGUMENTS = {"version": 1}

# No array or map of a frame is longer, which bounds what a packet can make us allocate.
MAX_ITEMS = 1 << 16
_NOTES, _RUN, _DIGEST, _PROBE, _LEVEL = range(5)


def arguments_for(feeds: int) -> list[object]:
    """Of a dialler with so many feeds. Version 0.1 reads only the first."""
    return [ARGUMENTS, {"feeds": feeds}]


def feeds_in(arguments: list[Any]) -> int | None:
    match arguments:
        case [_, {"feeds": int(feeds)}, *_]:
            return feeds
    return None


class NativeCodec:
    """Turns frames into the msgpack packets of `ebtNode.replicate`, and back."""

    def __init__(self, is_feed: Callable[[object], bool]) -> None:
        self._is_feed = is_feed

    def encode(self, frame: Frame) -> list[bytes]:
        fields: tuple[object, ...]
        match frame:
            case Run():
                fields = (_RUN, frame.feed, frame.first, frame.last, frame.bodies)
            case Notes(to_leaf=False):
                fields = (_NOTES, frame.notes, frame.more)
            case Notes():
                fields = (_NOTES, frame.notes, frame.more, frame.to_leaf)
            case Digest():
                fields = (_DIGEST, frame.feeds, frame.buckets)
            case Probe():
                fields = (_PROBE, frame.number)
            case Level(gaps=(), unreadable=()):
                fields = (_LEVEL, frame.number)
            case Level():
                fields = (_LEVEL, frame.number, frame.gaps, frame.unreadable)
        return [msgpack.packb(fields)]

    def decode(self, packets: Iterable[bytes]) -> list[Frame]:
        return [frame for packet in packets if (frame := self._frame(unpack(packet)))]

    def _frame(self, fields: object) -> Frame | None:
        """Later versions may add kinds of frame, and fields at the end: those are skipped."""
        if not isinstance(fields, list) or not fields or type(fields[0]) is not int:
            raise ProtocolError("the peer sent a replication frame with no kind")
        match fields:
            case [0, dict(notes), bool(more), *rest]:
                feeds = (key for key in notes if isinstance(key, str) and self._is_feed(key))
                known = {sys.intern(feed): _note(notes[feed]) for feed in feeds}
                return Notes(known, more, to_leaf=bool(rest) and rest[0] is True)
            case [1, str(feed), first, last, list(bodies), *_] if (
                self._is_feed(feed)
                and 0 < checked_number(first) <= checked_number(last)
                and set(map(type, bodies)) == {bytes}
            ):
                return Run(sys.intern(feed), first, last, bodies)
            case [2, count, list(buckets), *_] if set(map(type, buckets)) == {int}:
                return Digest(checked_number(count), tuple(buckets))
            case [3, number, *_]:
                return Probe(checked_number(number))
            case [4, number, list(gaps), list(unreadable), *_]:
                named = (tuple(filter(self._is_feed, feeds)) for feeds in (gaps, unreadable))
                return Level(checked_number(number), *named)
            case [4, number, *_]:
                return Level(checked_number(number))
        if _NOTES <= fields[0] <= _LEVEL:
            raise ProtocolError(f"the peer sent a malformed replication frame of kind {fields[0]}")
        return None


def unpack(packet: bytes) -> Any:
    """Any msgpack from a peer, in bounded memory."""
    containers = 0

    def count(container: Any) -> Any:
        nonlocal containers
        containers += 1 + len(container) // 64
        if containers > 2 * MAX_ITEMS:
            raise ValueError("too many items")
        return container

    try:
        # Skipping first proves that each declared length is real, before memory is set aside.
        scanner = msgpack.Unpacker(max_buffer_size=len(packet))
        scanner.feed(packet)
        scanner.skip()
        return msgpack.unpackb(
            packet,
            max_array_len=min(MAX_ITEMS, len(packet)),
            max_map_len=MAX_ITEMS,
            max_ext_len=0,
            list_hook=count,
            object_hook=count,
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"the peer sent a frame that is not valid msgpack: {error}") from None


def _note(fields: object) -> Note | None:
    match fields:
        case None:
            return None
        case [sequence, bool() | None as eager, bytes(head), first, keep, *_]:
            sequence, first, keep = map(checked_number, (sequence, first, keep))
            size = ID_BYTES if first == sequence + 1 else HEAD_BYTES
            return Note(sequence, eager, head[:size], first, keep)
    raise ProtocolError("the peer sent a malformed note")
