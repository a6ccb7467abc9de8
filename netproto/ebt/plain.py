"""Frames as plain dicts for the `Replicator` facade. JSON carries them if it carries a message."""

from typing import Any, TypeGuard

from ebt_node.errors import ProtocolError
from ebt_node.netproto.ebt.frames import (
    Digest,
    Frame,
    Level,
    Note,
    Notes,
    Probe,
    Run,
    checked_number,
)

MAX_ID_CHARACTERS = 1024


def is_id(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and 0 < len(value) <= MAX_ID_CHARACTERS and value.isprintable()


def encode(frame: Frame) -> dict[str, Any]:
    match frame:
        case Run():
            return {"feed": frame.feed, "first": frame.first, "messages": frame.bodies}
        case Notes():
            notes = {feed: note and list(note[:2]) for feed, note in frame.notes.items()}
            return {"notes": notes, "more": True} if frame.more else {"notes": notes}
        case Digest():
            # As text, because JSON would round a 64-bit number.
            return {"digest": [f"{bucket:x}" for bucket in frame.buckets], "feeds": frame.feeds}
        case Probe():
            return {"probe": frame.number}
        case Level():
            return {"level": frame.number}


def decode(value: object) -> Frame:
    match value:
        case {"feed": feed, "first": first, "messages": [_, *_] as messages} if (
            is_id(feed) and checked_number(first) > 0
        ):
            return Run(feed, first, checked_number(first + len(messages) - 1), list(messages))
        case {"notes": dict(notes), **rest}:
            known = {feed: _note(note) for feed, note in notes.items() if is_id(feed)}
            return Notes(known, rest.get("more") is True)
        case {"digest": [_, *_] as buckets, "feeds": feeds}:
            return Digest(checked_number(feeds), tuple(map(_bucket, buckets)))
        case {"probe": number}:
            return Probe(checked_number(number))
        case {"level": number}:
            return Level(checked_number(number))
    raise ProtocolError("the peer sent something that is no frame; pass each one on as a dict")


def _note(fields: object) -> Note | None:
    match fields:
        case None:
            return None
        case [sequence, bool() | None as eager, *_]:
            return Note(checked_number(sequence), eager)
    raise ProtocolError("the peer sent a malformed note")


def _bucket(text: Any) -> int:
    try:
        return int(text, 16)
    except (TypeError, ValueError):
        raise ProtocolError("the peer sent a malformed digest") from None
