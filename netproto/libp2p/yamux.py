"""yamux: many streams on one connection, each with its own flow control.

A stream holds at most its window of unread bytes, since credit goes back only as they are read.
A fault on one stream resets that stream. Only a header that makes no sense raises, because the
start of the next frame is then unknown.
"""

from collections.abc import Callable
from struct import Struct

from ebt_node.errors import ProtocolError

PROTOCOL = "/yamux/1.0.0"
INITIAL_WINDOW = 256 * 1024
MAX_BODY_BYTES = 65535 - 16 - 12
"""The largest body that we send. With its header and tag, it fills one Noise record."""
MAX_CONTROL_BYTES = 256 * 1024
"""Answers that may wait for a peer that asks without reading."""

HEADER = Struct(">BBHII")
DATA, WINDOW_UPDATE, PING, GO_AWAY = range(4)
SYN, ACK, FIN, RST = 1, 2, 4, 8
NORMAL, PROTOCOL_ERROR = 0, 1


class Stream:
    """One byte stream of a connection, with a window in each direction."""

    def __init__(self, muxer: "Muxer", stream_id: int) -> None:
        self.id = stream_id
        self.window = INITIAL_WINDOW
        """The unread bytes that the peer may make us hold. It may be raised."""
        self.sent_bytes = 0
        self.ended = False
        """Nothing more will arrive, though there may be something left to read."""
        self.fault: str | None = None
        """Why the stream was reset, if it was."""
        self.on_change: Callable[[], object] = lambda: None
        """Called when something arrives or leaves. It must not call back into the muxer."""
        self._muxer = muxer
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._granted = INITIAL_WINDOW  # What the peer may still send.
        self._credit = INITIAL_WINDOW  # What we may still send.
        self._closing = self._closed = False

    @property
    def queued_bytes(self) -> int:
        return len(self._outbox)

    def read(self) -> bytes:
        """Take all that has arrived."""
        data = bytes(self._inbox)
        self._inbox.clear()
        owed = self.window - self._granted
        if owed >= self.window // 2 and not self.ended:
            self._granted = self.window
            self._muxer._control(WINDOW_UPDATE, 0, self.id, owed)
        return data

    def write(self, data: bytes) -> None:
        if data and not self._closing:
            self._outbox += data
            self._muxer._senders[self.id] = self

    def close(self) -> None:
        """End our half, after what is queued."""
        if not self._closing:
            self._closing = True
            self._muxer._senders[self.id] = self

    def reset(self, fault: str) -> None:
        if self.id in self._muxer._streams:
            self._muxer._control(WINDOW_UPDATE, RST, self.id, 0)
            self._abort(fault)

    def _abort(self, fault: str) -> None:
        self.fault = fault
        self.ended = self._closing = self._closed = True
        self._outbox.clear()
        self._muxer._forget(self)
        self.on_change()

    def _take_frames(self) -> list[bytes | bytearray]:
        frames: list[bytes | bytearray] = []
        while size := min(len(self._outbox), self._credit, MAX_BODY_BYTES):
            frames += [HEADER.pack(0, DATA, 0, self.id, size), self._outbox[:size]]
            del self._outbox[:size]
            self._credit -= size
            self.sent_bytes += size
        if self._closing and not self._outbox and not self._closed:
            self._closed = True
            frames.append(HEADER.pack(0, WINDOW_UPDATE, FIN, self.id, 0))
            if self.ended:
                self._muxer._forget(self)
        self.on_change()
        return frames


class Muxer:
    """Cuts a connection's bytes into streams, and joins what they send. It does no I/O."""

    def __init__(
        self, *, dialled: bool, max_streams: int, on_fault: Callable[[str], object]
    ) -> None:
        self.gone_away: int | None = None
        """The code with which the peer said goodbye."""
        self._next_id = 1 if dialled else 2
        self._max_streams = max_streams
        self._on_fault = on_fault
        self._streams: dict[int, Stream] = {}
        self._inbound = 0  # How many of those the peer opened.
        self._senders: dict[int, Stream] = {}
        self._controls = bytearray()
        self._buffer = bytearray()
        # The frame being read. Its body is passed on as it arrives, or skipped if it has no stream.
        self._target: Stream | None = None
        self._flags = self._remaining = 0
        self._opened: list[Stream] = []

    @property
    def has_output(self) -> bool:
        return bool(self._controls or self._senders)

    @property
    def queued_bytes(self) -> int:
        return sum(stream.queued_bytes for stream in self._streams.values())

    @property
    def held_bytes(self) -> int:
        streams = self._streams.values()
        return len(self._controls) + sum(len(one._inbox) + len(one._outbox) for one in streams)

    def open(self) -> Stream:
        stream = self._streams[self._next_id] = Stream(self, self._next_id)
        self._next_id += 2
        self._control(WINDOW_UPDATE, SYN, stream.id, 0)
        return stream

    def ping(self) -> None:
        self._control(PING, SYN, 0, 0)

    def go_away(self, code: int) -> None:
        self._control(GO_AWAY, 0, 0, code)

    def abort(self, fault: str) -> None:
        """The connection is gone. What has arrived can still be read."""
        for stream in list(self._streams.values()):
            stream._abort(fault)

    def receive(self, data: bytes) -> list[Stream]:
        """Return the streams that the peer opened."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (1 if self._remaining else HEADER.size):
            if self._remaining:
                body = buffer[: self._remaining]
                del buffer[: self._remaining]
                self._on_body(body)
            else:
                self._on_header(*HEADER.unpack_from(buffer))
                del buffer[: HEADER.size]
            if not self._remaining and self._target is not None:
                self._on_frame_end(self._target)
        if len(self._controls) > MAX_CONTROL_BYTES:
            raise ProtocolError("the peer keeps asking without reading the answers")
        opened, self._opened = self._opened, []
        return opened

    def take_output(self) -> bytes:
        """Return all that may be sent now."""
        frames: list[bytes | bytearray] = [self._controls]
        senders = list(self._senders.values())
        self._controls, self._senders = bytearray(), {}
        for stream in senders:
            frames += stream._take_frames()
        return b"".join(frames)

    def _on_header(self, version: int, kind: int, flags: int, stream_id: int, length: int) -> None:
        if version != 0 or kind > GO_AWAY:
            raise ProtocolError(f"a yamux frame has version {version} and type {kind}")
        if kind == PING:
            if flags & SYN:
                self._control(PING, ACK, 0, length)
        elif kind == GO_AWAY:
            self.gone_away = length
        else:
            self._on_stream_header(kind, flags, stream_id, length)

    def _on_stream_header(self, kind: int, flags: int, stream_id: int, length: int) -> None:
        stream = self._accept(stream_id) if flags & SYN else self._streams.get(stream_id)
        self._target, self._flags = stream, flags
        self._remaining = length if kind == DATA else 0
        if stream is None:
            return
        if kind == WINDOW_UPDATE:
            stream._credit += length
            if stream._outbox:
                self._senders[stream_id] = stream
            return
        stream._granted -= length
        if stream._granted < 0:
            fault = f"the peer overran a stream's window by {-stream._granted} bytes"
            stream.reset(fault)
            self._on_fault(fault)

    def _on_body(self, body: bytearray) -> None:
        self._remaining -= len(body)
        stream = self._target
        if stream is not None and not stream.ended:
            stream._inbox += body
            stream.on_change()

    def _on_frame_end(self, stream: Stream) -> None:
        self._target = None
        if self._flags & RST:
            stream._abort(stream.fault or "the peer reset the stream")
        elif self._flags & FIN:
            stream.ended = True
            stream.on_change()
            if stream._closed:
                self._forget(stream)

    def _accept(self, stream_id: int) -> Stream | None:
        if stream_id == 0 or not self._is_inbound(stream_id) or stream_id in self._streams:
            raise ProtocolError(f"the peer opened yamux stream {stream_id}, which it may not")
        if self._inbound >= self._max_streams:
            self._control(WINDOW_UPDATE, RST, stream_id, 0)
            self._on_fault(f"the peer opened more than {self._max_streams} streams at once")
            return None
        self._inbound += 1
        stream = self._streams[stream_id] = Stream(self, stream_id)
        self._opened.append(stream)
        self._control(WINDOW_UPDATE, ACK, stream_id, 0)
        return stream

    def _is_inbound(self, stream_id: int) -> bool:
        return stream_id % 2 != self._next_id % 2

    def _forget(self, stream: Stream) -> None:
        if self._streams.get(stream.id) is stream:
            del self._streams[stream.id]
            self._inbound -= self._is_inbound(stream.id)

    def _control(self, kind: int, flags: int, stream_id: int, length: int) -> None:
        self._controls += HEADER.pack(0, kind, flags, stream_id, length)
