"""The values in named logs: their msgpack encoding, and their JSON form."""

import enum
import math
from binascii import a2b_base64
from collections.abc import Iterable
from typing import Any

import msgpack

from ebt_node.errors import InvalidInputError
from ebt_node.storage.keys.ids import to_base64

MAX_ENTRY_BYTES = 1024 * 1024
MAX_ENTRY_NESTING = 64

_TAGS = frozenset({"$bytes", "$float", "$ext", "$time", "$map", "$undecodable"})
_SCALARS = frozenset({str, int, bool, type(None)})
_MSGPACK_ERRORS = (ValueError, TypeError, OverflowError, RecursionError, msgpack.UnpackException)


class Undecodable(enum.Enum):
    """Stands for an entry whose author signed bytes that are not a value within the limits."""

    UNDECODABLE = enum.auto()


UNDECODABLE = Undecodable.UNDECODABLE


def pack(value: object) -> bytes:
    """Encode one value, and refuse it unless every reader can decode it."""
    try:
        packed: bytes = msgpack.packb(value)
        if type(value) is bytes or type(value) is str:
            _check_size(packed)
        else:
            _unpack(packed)
    except InvalidInputError:
        raise
    except _MSGPACK_ERRORS as error:
        raise InvalidInputError(f"msgpack cannot hold this value: {error}; convert it") from None
    return packed


def split(payload: bytes, count: int) -> list[bytes]:
    """Exactly `count` consecutive encodings, whatever the bytes are. A missing one is empty."""
    parts: list[bytes] = []
    # Skipping first proves that each declared length is real, before memory is set aside for it.
    scanner = msgpack.Unpacker(max_buffer_size=len(payload))
    scanner.feed(payload)
    start = 0
    for _ in range(count):
        try:
            scanner.skip()
        except _MSGPACK_ERRORS:
            break
        end = scanner.tell()
        parts.append(payload[start:end])
        start = end
    return parts + [b""] * (count - len(parts))


def unpack(part: bytes) -> Any:
    """The value of one result of `split`. It can take 72 times the room, so decode few at once."""
    try:
        return _unpack(part)
    except _MSGPACK_ERRORS:
        return UNDECODABLE


def to_json(value: Any) -> Any:
    """What JSON lacks becomes an object with one key, such as `{"$bytes": "aGk="}`."""
    kind = type(value)
    if kind in _SCALARS or (kind is float and math.isfinite(value)):  # Most are, so skip the rest.
        return value
    match value:
        case dict() if set(map(type, value)) <= {str} and not _is_tagged(value):
            return {key: to_json(item) for key, item in value.items()}
        case bytes():
            return {"$bytes": to_base64(value)}
        case float() if not math.isfinite(value):
            return {"$float": repr(value)}
        case list():
            return [item if type(item) in _SCALARS else to_json(item) for item in value]
        case dict():
            return {"$map": [[to_json(key), to_json(item)] for key, item in value.items()]}
        case msgpack.ExtType():
            return {"$ext": [value.code, to_base64(value.data)]}
        case msgpack.Timestamp():
            return {"$time": list(divmod(value.to_unix_nano(), 10**9))}
        case Undecodable():
            return {"$undecodable": True}
    return value


def from_json(form: Any) -> Any:
    """The inverse of `to_json`."""
    try:
        return _from_json(form)
    except _MSGPACK_ERRORS as error:
        raise InvalidInputError(f"not the JSON form of a log value: {error}") from None


def _from_json(form: Any) -> Any:
    if isinstance(form, list):
        return [item if type(item) in _SCALARS else _from_json(item) for item in form]
    if not isinstance(form, dict):
        return form
    if not _is_tagged(form):
        return {key: _from_json(item) for key, item in form.items()}
    match form:
        case {"$bytes": str(digits)}:
            return a2b_base64(digits, strict_mode=True)
        case {"$float": "nan" | "inf" | "-inf" as name}:
            return float(name)
        case {"$map": list(pairs)}:
            return {_from_json(key): _from_json(item) for key, item in pairs}
        case {"$ext": [int(code), str(digits)]}:
            return msgpack.ExtType(code, a2b_base64(digits, strict_mode=True))
        case {"$time": [int(seconds), int(nanoseconds)]}:
            return msgpack.Timestamp(seconds, nanoseconds)
        case {"$undecodable": True}:
            return UNDECODABLE
    raise ValueError(f"malformed {next(iter(form))}")


def _is_tagged(mapping: dict[Any, Any]) -> bool:
    return len(mapping) == 1 and not _TAGS.isdisjoint(mapping)


def _unpack(packed: bytes) -> Any:
    _check_size(packed)
    value = msgpack.unpackb(packed, strict_map_key=False)
    if len(packed) > MAX_ENTRY_NESTING:  # Each level takes a byte.
        _check_nesting((value,), MAX_ENTRY_NESTING)
    return value


def _check_size(packed: bytes) -> None:
    if len(packed) > MAX_ENTRY_BYTES:
        raise InvalidInputError(
            f"an entry has {len(packed)} bytes, over the limit of {MAX_ENTRY_BYTES}; split it"
        )


def _check_nesting(items: Iterable[Any], levels: int) -> None:
    for item in items:
        kind = type(item)
        if kind is dict or kind is list:
            if not levels:
                raise InvalidInputError(
                    f"an entry is nested more than {MAX_ENTRY_NESTING} levels deep; flatten it"
                )
            _check_nesting(item.values() if kind is dict else item, levels - 1)
