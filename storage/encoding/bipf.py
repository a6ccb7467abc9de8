"""Decodes BIPF, the binary form of JSON in which ssb-db2 stores messages."""

import math
import struct
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.storage.encoding.canonical import MAX_NESTING

_STRING, _BINARY, _INTEGER, _DOUBLE, _ARRAY, _OBJECT, _ATOM = range(7)
_MAX_TAG_BYTES = 5
_UNDEFINED = object()
_ATOMS = {b"": None, b"\0": False, b"\1": True, b"\2": _UNDEFINED}


def decode(data: bytes) -> Any:
    """The value at the start of `data`, as it would be after a trip through JSON."""
    try:
        value, _ = _value(data, 0, len(data), MAX_NESTING)
    except (ValueError, struct.error) as error:
        raise InvalidInputError(f"not BIPF: {error}") from None
    return None if value is _UNDEFINED else value


def starts_object(data: bytes, size: int) -> bool:
    """Whether `data` starts with the tag of an object that takes `size` bytes in all."""
    try:
        kind, _, end = _tag(data, 0, size)
    except (ValueError, IndexError):
        return False
    return kind == _OBJECT and end == size


def _tag(data: bytes, at: int, limit: int) -> tuple[int, int, int]:
    """A value's type, and where its bytes start and end."""
    tag = shift = 0
    for position in range(at, min(limit, at + _MAX_TAG_BYTES)):
        byte = data[position]
        tag |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            end = position + 1 + (tag >> 3)
            if end <= limit:
                return tag & 7, position + 1, end
            break
    raise ValueError("a value runs past the end of what holds it")


def _value(data: bytes, at: int, limit: int, levels: int) -> tuple[Any, int]:
    kind, start, end = _tag(data, at, limit)
    if kind not in (_ARRAY, _OBJECT):
        return _scalar(kind, data[start:end]), end
    if not levels:
        raise ValueError(f"it is nested more than {MAX_NESTING} levels deep")
    items = []
    while start < end:
        item, start = _value(data, start, end, levels - 1)
        items.append(item)
    if kind == _ARRAY:
        return [None if item is _UNDEFINED else item for item in items], end
    keys, values = items[::2], items[1::2]
    if len(keys) != len(values) or not all(type(key) is str for key in keys):
        raise ValueError("an object does not alternate text keys and values")
    pairs = zip(keys, values, strict=True)
    return {key: item for key, item in pairs if item is not _UNDEFINED}, end


def _scalar(kind: int, data: bytes) -> Any:
    if kind == _STRING:
        return data.decode()
    if kind == _BINARY:
        return data
    if kind == _INTEGER:
        return struct.unpack("<i", data)[0]
    if kind == _DOUBLE:
        number: float = struct.unpack("<d", data)[0]
        return number if math.isfinite(number) else None
    if kind == _ATOM and data in _ATOMS:
        return _ATOMS[data]
    raise ValueError("a value has an unknown type")
