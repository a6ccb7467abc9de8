"""Episub's frames as msgpack: an array of the frame's number and then its fields, in order.

A later version may add frames, and fields at the end of a frame. Both are skipped.

Each result of `encode_frame` is one binary packet of a stream that keeps packets whole and in
order. `decode_frame` raises `ProtocolError` for a bad one, which spoils no other.
"""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import msgpack

from ebt_node.errors import EbtError, ProtocolError
from ebt_node.netproto.episub import frames
from ebt_node.netproto.episub.frames import (
    MAX_ADDRESS_BYTES,
    MAX_HOPS,
    MAX_PEER_BYTES,
    MAX_PEERS_LISTED,
    MAX_TTL,
    Contact,
    Frame,
    Intent,
)
from ebt_node.netproto.libp2p.rpc import decode_message, encode_message
from ebt_node.netproto.pubsub import (
    MAX_FRAME_BYTES,
    MAX_MESSAGE_ID_BYTES,
    MAX_TOPIC_BYTES,
    TopicMessage,
)

# The most messages, ids or topics in one frame.
MAX_ITEMS = 4096

# Checks a decoded value and converts it. Raises ValueError with what was expected.
_Reader = Callable[[Any], Any]


def _number(most: int) -> _Reader:
    def read(value: object) -> int:
        if type(value) is not int or not 0 <= value <= most:
            raise ValueError(f"a whole number from 0 to {most}")
        return value

    return read


def _text(most: int) -> _Reader:
    def read(value: object) -> str:
        if type(value) is not str or not 0 < len(value.encode()) <= most:
            raise ValueError(f"text of 1 to {most} bytes")
        return value

    return read


def _binary(most: int) -> _Reader:
    def read(value: object) -> bytes:
        if type(value) is not bytes or len(value) > most:
            raise ValueError(f"at most {most} bytes")
        return value

    return read


def _list(item: _Reader, most: int) -> _Reader:
    def read(value: object) -> tuple[Any, ...]:
        if type(value) is not tuple or len(value) > most:
            raise ValueError(f"a list of at most {most} items")
        return tuple(map(item, value))

    return read


def _pair(first: _Reader, second: _Reader) -> _Reader:
    def read(value: object) -> tuple[Any, Any]:
        if type(value) is not tuple or len(value) != 2:
            raise ValueError("a pair")
        return first(value[0]), second(value[1])

    return read


_topic = _text(MAX_TOPIC_BYTES)
_peer = _text(MAX_PEER_BYTES)
_id = _binary(MAX_MESSAGE_ID_BYTES)
_ttl = _number(MAX_TTL)
_hops = _number(MAX_HOPS)
_uint32 = _number(2**32 - 1)
_known_address = _text(MAX_ADDRESS_BYTES)
_intent_number = _number(max(Intent))


def _address(value: object) -> Any:
    return None if value is None else _known_address(value)


_peer_and_address = _pair(_peer, _address)


def _contact(value: object) -> Contact:
    return Contact(*_peer_and_address(value))


def _intent(value: object) -> Intent:
    return Intent(_intent_number(value))


_protobuf = _binary(MAX_FRAME_BYTES)


def _message(value: object) -> TopicMessage:
    return decode_message(_protobuf(value))


_contacts = _list(_contact, MAX_PEERS_LISTED)
_topics = _list(_topic, MAX_ITEMS)
_path = _list(_peer, MAX_TTL + 1)

# A frame's number is its place here, so new frames go at the end.
_LAYOUTS: tuple[tuple[type[Frame], tuple[_Reader, ...]], ...] = (
    (frames.Ping, (_uint32,)),
    (frames.Pong, (_uint32,)),
    (frames.GetTopics, ()),
    (frames.Topics, (_address, _topics, _topics)),
    (frames.GetNodes, (_topic, _path, _ttl, _address)),
    (frames.Nodes, (_topic, _contacts, _path)),
    (frames.Join, (_topic, _contact, _ttl)),
    (frames.ForwardJoin, (_topic, _contact, _ttl)),
    (frames.Neighbor, (_topic, _intent, _list(_peer, MAX_PEERS_LISTED))),
    (frames.Disconnect, (_topic,)),
    (frames.Leave, (_topic, _peer, _ttl)),
    (frames.Shuffle, (_topic, _contact, _contacts, _ttl)),
    (frames.ShuffleReply, (_topic, _contacts)),
    (frames.Gossip, (_topic, _list(_message, MAX_ITEMS), _hops)),
    (frames.IHave, (_topic, _list(_pair(_id, _hops), MAX_ITEMS))),
    (frames.Graft, (_topic, _list(_id, MAX_ITEMS))),
    (frames.Prune, (_topic,)),
    (frames.CatchUp, (_topic, _uint32)),
)
_NUMBERS = {kind: number for number, (kind, _) in enumerate(_LAYOUTS)}
_FIELDS = {kind: [field.name for field in fields(kind)] for kind, _ in _LAYOUTS}

# A frame that is too long becomes several, each with a part of these lists.
_DIVISIBLE: dict[type[Frame], tuple[str, ...]] = {
    frames.Topics: ("joined", "left"),
    frames.Nodes: ("contacts",),
    frames.Gossip: ("messages",),
    frames.IHave: ("summaries",),
    frames.Graft: ("ids",),
}


def encode_frame(frame: Frame, limit: int = MAX_FRAME_BYTES) -> list[bytes]:
    """The frame in as many packets as it takes to keep each within the limits."""
    kind = type(frame)
    lists = {name: getattr(frame, name) for name in _DIVISIBLE.get(kind, ())}
    items = sum(map(len, lists.values()))
    if items <= MAX_ITEMS:
        values = [_NUMBERS[kind], *(getattr(frame, name) for name in _FIELDS[kind])]
        packed = msgpack.packb(values, default=encode_message)
        if len(packed) <= limit:
            return [packed]
    if items > 1:
        return [part for half in _halves(frame, lists) for part in encode_frame(half, limit)]
    raise ProtocolError(
        f"an episub {kind.__name__} frame cannot fit in {limit:,} bytes; send a smaller message"
    )


def decode_frame(packet: bytes) -> Frame | None:
    """None for a frame that this version does not know."""
    number, *values = _unpack(packet)
    if number >= len(_LAYOUTS):
        return None
    kind, readers = _LAYOUTS[number]
    if len(values) < len(readers):
        raise ProtocolError(f"the peer's episub {kind.__name__} frame lacks a field")
    try:
        checked = [read(value) for read, value in zip(readers, values, strict=False)]
    except EbtError as error:
        raise ProtocolError(f"the peer's episub frame holds a bad message: {error}") from None
    except ValueError as expected:
        raise ProtocolError(
            f"the peer's episub {kind.__name__} frame has a field that is not {expected}"
        ) from None
    frame: Frame = kind(*checked)
    return frame


def _unpack(packet: bytes) -> tuple[Any, ...]:
    if len(packet) > MAX_FRAME_BYTES:
        raise ProtocolError(
            f"the peer's episub frame has {len(packet):,} bytes; the limit is {MAX_FRAME_BYTES:,}"
        )
    try:
        values = msgpack.unpackb(packet, use_list=False, max_array_len=MAX_ITEMS, max_map_len=0)
    except (ValueError, OverflowError, msgpack.UnpackException):
        raise ProtocolError("the peer's episub frame is not msgpack within limits") from None
    if type(values) is not tuple or not values or type(values[0]) is not int or values[0] < 0:
        raise ProtocolError("the peer's episub frame does not start with its number")
    return values


def _halves(frame: Frame, lists: dict[str, Any]) -> tuple[Frame, Frame]:
    """Two frames that say the same, with the items in the same order."""
    first, second = {}, {}
    room = sum(map(len, lists.values())) // 2
    for name, items in lists.items():
        first[name], second[name] = items[:room], items[room:]
        room -= len(first[name])
    return replace(frame, **first), replace(frame, **second)
