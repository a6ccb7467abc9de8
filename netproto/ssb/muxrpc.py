"""muxrpc's packets, and the calls and errors inside them, with no I/O.

A packet is flags (u8), body length (u32), call number (i32), body. The caller's packets carry
the call's number and the answerer's its negative. An empty body means goodbye.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NoReturn

import orjson

from ebt_node.errors import InvalidInputError, ProtocolError, RemoteError

MAX_PACKET_BYTES = 16 * 1024 * 1024
# Parsed, `{}` takes 24 times its size, so bytes alone are no limit. A full clock has 300,000 items.
MAX_JSON_ITEMS = 1 << 19
MAX_JSON_CONTAINERS = 1 << 16
MAX_QUOTED_CHARS = 300  # Of a peer's text, in an error of ours.

STREAM = 8
END = 4
_KIND_BITS = 3
_PIECE_BYTES = 32 << 10
_HEADER = struct.Struct(">BIi")
HEADER_BYTES = _HEADER.size
GOODBYE = bytes(HEADER_BYTES)
CLEAN_END = b"true"


class BodyKind(IntEnum):
    BINARY = 0
    TEXT = 1
    JSON = 2


_KINDS = tuple(BodyKind)


@dataclass(slots=True)
class Packet:
    """One packet's body, and whether it is binary, text or JSON."""

    kind: BodyKind
    body: bytes

    def json(self) -> Any:
        if has_too_many_items(self.body):
            raise ProtocolError(
                f"the peer sent JSON with over {MAX_JSON_ITEMS} items,"
                f" or over {MAX_JSON_CONTAINERS} arrays and objects"
            )
        try:
            return orjson.loads(self.body)
        except orjson.JSONDecodeError:
            return _parse_unusual_json(self.body)


@dataclass(slots=True)
class Run:
    """Packets that arrived one after another with the same number and flags."""

    number: int
    flags: int
    packets: list[Packet]


@dataclass(frozen=True, slots=True)
class Request:
    """The first packet of a call or a stream, decoded."""

    name: str  # Dotted.
    args: list[Any]
    kind: object  # "source", "sink" or "duplex" for a stream.


class Decoder:
    """Cuts a decrypted byte stream into packets."""

    def __init__(self, max_packet_bytes: int = MAX_PACKET_BYTES) -> None:
        self.ended = False  # The goodbye has arrived; whatever follows is ignored.
        self._max_packet_bytes = max_packet_bytes
        # The start of one packet is `_pieces` and then `_rest`. One buffer that grew to megabytes
        # would leave holes in the heap, as large again.
        self._pieces: list[bytes] = []
        self._piece_bytes = 0
        self._rest = bytearray()
        self._expected = HEADER_BYTES  # No use looking at it before it is this long.

    @property
    def unfinished_bytes(self) -> int:
        return self._piece_bytes + len(self._rest)

    def discard(self) -> None:
        self._pieces, self._piece_bytes, self._rest = [], 0, bytearray()

    def feed(self, data: bytes) -> Iterator[Run]:
        """Yield the packets that `data` completes, up to the first bad header."""
        if self.ended:
            return
        if held := self.unfinished_bytes:
            if held + len(data) < self._expected:
                self._keep(data)
                return
            data = b"".join((*self._pieces, self._rest, data))
            self.discard()
        start = 0
        self._expected = HEADER_BYTES
        while len(data) - start >= HEADER_BYTES:
            flags, length, number = _HEADER.unpack_from(data, start)
            if length == 0:
                self.ended = True
                return
            self._check(flags, length)
            if start + HEADER_BYTES + length > len(data):
                self._expected += length
                break
            run = Run(number, flags, [])
            start = self._extend(run, data, start)
            yield run
        if start < len(data):
            self._keep(data[start:])

    def _keep(self, data: bytes) -> None:
        if len(self._rest) + len(data) < _PIECE_BYTES:
            self._rest += data
            return
        self._pieces += bytes(self._rest), data
        self._piece_bytes += len(self._rest) + len(data)
        self._rest.clear()

    def _check(self, flags: int, length: int) -> None:
        if length > self._max_packet_bytes:
            raise ProtocolError(
                f"the peer sent a packet of {length} bytes; the limit is {self._max_packet_bytes}"
            )
        if flags & _KIND_BITS >= len(_KINDS):
            raise ProtocolError("the peer sent a packet of an unknown type")

    def _extend(self, run: Run, data: bytes, start: int) -> int:
        """The hot loop: take the whole packets that belong to `run`, and return their end."""
        kind = _KINDS[run.flags & _KIND_BITS]
        size, limit = len(data), self._max_packet_bytes
        unpack, append = _HEADER.unpack_from, run.packets.append
        while (body := start + HEADER_BYTES) <= size:
            flags, length, number = unpack(data, start)
            end = body + length
            if flags != run.flags or number != run.number or end > size or not 0 < length <= limit:
                break
            append(Packet(kind, data[body:end]))
            start = end
        return start


def encode(
    number: int, flags: int, bodies: Iterable[bytes], max_packet_bytes: int = MAX_PACKET_BYTES
) -> bytes:
    """One packet for each body. `flags` includes the BodyKind."""
    parts: list[bytes] = []
    pack = _HEADER.pack
    for body in bodies:
        length = len(body)
        if not 0 < length <= max_packet_bytes:
            raise InvalidInputError(
                f"a packet holds 1 to {max_packet_bytes} bytes, and this one has {length}"
            )
        parts.append(pack(flags, length, number))
        parts.append(body)
    return b"".join(parts)


def count_json_items(body: bytes) -> tuple[int, int]:
    """At least as many items, and as many arrays and objects, as parsing would make."""
    return body.count(b",") + 1, body.count(b"[") + body.count(b"{")


def has_too_many_items(body: bytes) -> bool:
    if len(body) <= MAX_JSON_CONTAINERS:
        return False
    items, containers = count_json_items(body)
    return items > MAX_JSON_ITEMS or containers > MAX_JSON_CONTAINERS


def encode_json(value: object) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # Lone surrogates, huge integers and deep nesting.
        return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def encode_request(name: str, args: Sequence[object], kind: str) -> bytes:
    return encode_json({"name": name.split("."), "args": args, "type": kind})


def decode_request(packet: Packet) -> Request | None:
    """Return None for a packet that is well formed but is not a call."""
    request = packet.json() if packet.kind is BodyKind.JSON else None
    if not isinstance(request, dict):
        return None
    name, args = request.get("name"), request.get("args")
    if isinstance(name, list) and all(isinstance(part, str) for part in name):
        name = ".".join(name)
    if not isinstance(name, str) or not isinstance(args, list | None):
        return None
    return Request(name, args or [], request.get("type"))


def encode_result(value: object) -> Packet:
    if isinstance(value, bytes):
        return Packet(BodyKind.BINARY, value)
    if isinstance(value, str) and value:
        return Packet(BodyKind.TEXT, value.encode(errors="replace"))
    return Packet(BodyKind.JSON, encode_json(False if value is None else value))


def decode_result(packet: Packet) -> Any:
    if packet.kind is BodyKind.JSON:
        return packet.json()
    return packet.body.decode(errors="replace") if packet.kind is BodyKind.TEXT else packet.body


def encode_error(message: str) -> bytes:
    return encode_json({"name": "Error", "message": message})


def decode_error(name: str, packet: Packet) -> RemoteError:
    error = packet.json() if packet.kind is BodyKind.JSON else packet.body.decode(errors="replace")
    # scuttlego calls the field "error".
    message = error.get("message", error.get("error")) if isinstance(error, dict) else error
    return RemoteError(f"the peer answered {name} with an error: {quote(message)}")


def quote(reason: object) -> str:
    """A peer's words, as one short line that is safe to print."""
    if not isinstance(reason, str) or not reason:
        return "no reason given"
    return "".join(char if char.isprintable() else " " for char in reason[:MAX_QUOTED_CHARS])


def unknown_method(name: str) -> str:
    """JavaScript peers look for exactly these words."""
    return f"method:{name[:MAX_QUOTED_CHARS].replace('.', ',')} is not in list of allowed methods"


def is_unknown_method(error: Exception) -> bool:
    """Whether the peer lacks the method that we called, in JavaScript's words or in Go's."""
    words = "not in list of allowed methods", "no such command"
    return isinstance(error, RemoteError) and any(one in str(error) for one in words)


def _parse_unusual_json(body: bytes) -> Any:
    """JavaScript takes lone surrogates and numbers beyond a double, which orjson refuses."""
    try:
        return json.loads(body.decode(), parse_constant=_refuse_constant)
    except ValueError:
        raise ProtocolError("the peer sent a packet that is not valid JSON") from None
    except RecursionError:
        raise ProtocolError("the peer sent JSON that is nested too deeply") from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)
