"""A byte stream in a WebSocket's binary messages, as an asyncio transport."""

import asyncio
import logging
from typing import Any, cast

from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, CloseCode, Frame
from websockets.http11 import Request, Response
from websockets.protocol import SEND_EOF, State
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from ebt_node.errors import NetworkError
from ebt_node.netproto.peer_socket import PeerSocket

MAX_MESSAGE_BYTES = 256 << 10
SENT_MESSAGE_BYTES = 64 << 10
# A read full of tiny messages cannot yield to other connections, so a read is short.
READ_BYTES = 64 << 10
# What a peer may send before it has proved its key: an HTTP header, and the secret handshake.
MAX_GREETING_BYTES = 32 << 10

# The library has a line for each connection, and the node has its own.
_log = logging.getLogger(__name__)
_log.setLevel(logging.WARNING)


class WebSocket(asyncio.BufferedProtocol, asyncio.Transport):
    """The protocol of a TCP or TLS socket, and the transport of the protocol above it."""

    _socket: asyncio.Transport

    def __init__(self, codec: ClientProtocol | ServerProtocol, above: asyncio.BaseProtocol) -> None:
        asyncio.Transport.__init__(self)
        self._codec = codec
        self._above = cast(asyncio.Protocol, above)
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._greeting_bytes = 0
        self._is_congested = False
        # The HTTP exchange is over, for better or worse.
        self._answered = asyncio.Event()
        self._status: int | None = None

    @classmethod
    def server(cls, above: asyncio.Protocol) -> "WebSocket":
        """`above` is connected at once, so that its time limit covers the HTTP exchange too."""
        return cls(ServerProtocol(max_size=MAX_MESSAGE_BYTES, logger=_log), above)

    @classmethod
    def client(cls, url: str) -> "WebSocket":
        """Connect it to a socket, and then await `open`."""
        codec = ClientProtocol(parse_uri(url), max_size=MAX_MESSAGE_BYTES, logger=_log)
        codec.send_request(codec.connect())
        return cls(codec, asyncio.Protocol())

    async def open(self, above: asyncio.Protocol) -> None:
        """Wait for the server's consent, and connect the protocol above."""
        try:
            await self._answered.wait()
            if self._codec.state is not State.OPEN or self.is_closing():
                answer = f"HTTP {self._status}" if self._status else "no HTTP"
                raise NetworkError(
                    f"it opened no WebSocket, and answered with {answer};"
                    " check the port and the path, and whether it is ws:// or wss://"
                )
        except BaseException:
            self.abort()
            raise
        self._above = above
        above.connection_made(self)

    # What the socket calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._flush()
        self._above.connection_made(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._buffer[:nbytes])
        if isinstance(self._above, PeerSocket):
            # It is called even with nothing, since that is how it finds its share used up.
            self._above.data_received(self._above.cpu.run(self._decode, data))
        elif self._greeting_bytes > MAX_GREETING_BYTES:
            self.abort()
        else:
            self._greeting_bytes += nbytes
            if data := self._decode(data):
                self._above.data_received(data)
        # After our own Close the peer has yet to send its own. To close first would reset it.
        codec = self._codec
        if codec.eof_sent or codec.close_rcvd is not None or codec.parser_exc is not None:
            self.close()

    def eof_received(self) -> None:
        self._above.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._answered.set()
        self._above.connection_lost(exc or self._codec.parser_exc)

    def pause_writing(self) -> None:
        self._is_congested = True

    def resume_writing(self) -> None:
        self._is_congested = False
        self._above.resume_writing()

    # What the protocol above calls.

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._codec.state is State.OPEN:
            for start in range(0, len(data), SENT_MESSAGE_BYTES):
                self._codec.send_binary(bytes(data[start : start + SENT_MESSAGE_BYTES]))
            self._flush()

    def write_eof(self) -> None:
        if self._codec.state is State.OPEN:
            self._codec.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._above = cast(asyncio.Protocol, protocol)

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._above

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._socket.get_extra_info(name, default)

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._socket.set_write_buffer_limits(high, low)

    def get_write_buffer_size(self) -> int:
        return 0 if self.is_closing() else self._socket.get_write_buffer_size()

    def pause_reading(self) -> None:
        if not self.is_closing():
            self._socket.pause_reading()

    def resume_reading(self) -> None:
        if not self.is_closing():
            self._socket.resume_reading()

    def is_closing(self) -> bool:
        return self._socket.is_closing()

    def close(self) -> None:
        if not self.is_closing():
            self._socket.close()

    def abort(self) -> None:
        self._socket.abort()

    def _decode(self, data: bytes) -> bytes:
        codec, parts = self._codec, []
        codec.receive_data(data)
        for event in codec.events_received():
            if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                parts.append(event.data)
            elif isinstance(event, Request) and not codec.eof_sent:
                assert isinstance(codec, ServerProtocol)
                codec.send_response(codec.accept(event))
            elif isinstance(event, Response):
                self._status = event.status_code
                self._answered.set()
        if self._is_congested and codec.state is State.OPEN:
            codec.data_to_send()  # Pongs, which a peer that never reads could pile up.
        self._flush()
        return b"".join(parts)

    def _flush(self) -> None:
        for data in self._codec.data_to_send():
            if data != SEND_EOF and not self.is_closing():
                self._socket.write(data)
