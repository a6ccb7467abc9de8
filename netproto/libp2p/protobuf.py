"""Varints, length-prefixed frames, and the little of protobuf that libp2p uses."""

from ebt_node.errors import ProtocolError

MAX_VARINT_BYTES = 10
MAX_FIELDS = 1024
"""Fields in one message, unless its decoder names another limit."""

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_FIXED_SIZES = {FIXED64: 8, FIXED32: 4}
_ONE_BYTE = [bytes([value]) for value in range(0x80)]


def encode_varint(value: int) -> bytes:
    if value < 0x80:
        return _ONE_BYTE[value]
    if value < 0x4000:
        return bytes((value & 0x7F | 0x80, value >> 7))
    return bytes((value & 0x7F | 0x80,)) + encode_varint(value >> 7)


def decode_varint(data: bytes | bytearray, at: int = 0) -> tuple[int, int]:
    """Return the value and the position after it. Raises IndexError if the data ends first."""
    value = 0
    for shift in range(0, 7 * MAX_VARINT_BYTES, 7):
        byte = data[at]
        at += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            if value >> 64:
                break
            return value, at
    raise ProtocolError("a varint is longer than 64 bits")


def prefixed(data: bytes) -> bytes:
    """The data behind its length."""
    return encode_varint(len(data)) + data


def bytes_field(number: int, value: bytes) -> bytes:
    return encode_varint(number << 3 | BYTES) + encode_varint(len(value)) + value


def varint_field(number: int, value: int) -> bytes:
    return encode_varint(number << 3 | VARINT) + encode_varint(value)


def read_field(data: bytes, at: int) -> tuple[int, bytes | int, int]:
    """Return the tag and value of the field at a position, and the position after it."""
    try:
        tag = data[at]
        if tag < 0x80:
            at += 1
        else:
            tag, at = decode_varint(data, at)
        kind = tag & 7
        if kind == BYTES:
            size = data[at]
            if size < 0x80:
                at += 1
            else:
                size, at = decode_varint(data, at)
        elif kind == VARINT:
            value, at = decode_varint(data, at)
            return tag, value, at
        elif kind in _FIXED_SIZES:
            size = _FIXED_SIZES[kind]
        else:
            raise ProtocolError(f"a protobuf field has the unknown wire type {kind}")
    except IndexError:
        raise ProtocolError("a protobuf field is cut short") from None
    end = at + size
    if end > len(data):
        raise ProtocolError("a protobuf field is cut short")
    return tag, data[at:end], end


class Fields:
    """One decoded message. A field of another wire type than the one asked for counts as absent."""

    __slots__ = ("_numbers", "_strings", "count")

    def __init__(self, data: bytes, max_fields: int = MAX_FIELDS) -> None:
        self._numbers: dict[int, int] = {}
        self._strings: dict[int, list[bytes]] = {}
        at = count = 0
        while at < len(data):
            count += 1
            if count > max_fields:
                raise ProtocolError("a protobuf message has too many fields")
            tag, value, at = read_field(data, at)
            if isinstance(value, int):
                self._numbers[tag >> 3] = value
            elif tag & 7 == BYTES:
                self._strings.setdefault(tag >> 3, []).append(value)
        self.count = count

    def repeated(self, number: int) -> list[bytes]:
        return self._strings.get(number, [])

    def last(self, number: int) -> bytes:
        values = self._strings.get(number)
        return values[-1] if values else b""

    def integer(self, number: int) -> int | None:
        return self._numbers.get(number)


def decode_text(data: bytes, what: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ProtocolError(f"{what} is not UTF-8") from None


class OversizedFrameError(ProtocolError):
    """The frame is being skipped, so reading may go on."""


class FrameReader:
    """Cuts a byte stream into length-prefixed frames. An oversized one is refused by its prefix."""

    __slots__ = ("_buffer", "_max_bytes", "_to_skip", "_what")

    def __init__(self, what: str, max_bytes: int) -> None:
        self._what = what
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._to_skip = 0

    @property
    def held_bytes(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> None:
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        self._buffer += data[skipped:]

    def next_frame(self) -> bytes | None:
        buffer = self._buffer
        try:
            size, start = decode_varint(buffer)
        except IndexError:
            return None
        end = start + size
        if size > self._max_bytes:
            self._to_skip = max(0, end - len(buffer))
            del buffer[:end]
            raise OversizedFrameError(
                f"{self._what} of {size} bytes is over the limit of {self._max_bytes}"
            )
        if end > len(buffer):
            return None
        frame = bytes(buffer[start:end])
        del buffer[:end]
        return frame

    def rest(self) -> bytes:
        """What was fed beyond the frames taken."""
        return bytes(self._buffer)
