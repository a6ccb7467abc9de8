"""Tunnels: byte streams in the binary packets of a muxrpc stream, and a room's splice of two.

muxrpc has no flow control for one stream, so a slow tunnel would hold up its whole connection.
Two ebt-nodes therefore give each other credit, in JSON packets of the form `{"credit": BYTES}`.
The dialler's first credit is in its request. A target that knows of credit answers with its own,
and until then none is expected or sent. So other programs never see such a packet.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from ebt_node.errors import NetworkError
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.netproto.ssb.stream import PACKET_OVERHEAD_BYTES, BodyKind, Stream

CREDIT = "credit"
# What may be on its way to us in one tunnel.
WINDOW_BYTES = 1 << 20
PIECE_BYTES = 64 << 10
# Only a sender that takes no credit gets this far ahead. Its connection is then not read.
MAX_HELD_BYTES = 2 << 20
# If half of that has not gone on by then, and other tunnels share the connection, this one ends.
STALL_SECONDS = 2.0
_MAX_CREDIT = 1 << 32
_BROKEN = "the tunnel's other end has broken off"
TOO_SLOW = "the tunnel's other end read too slowly, and held up other tunnels"


def credit_in(value: object) -> int:
    """The credit that a request or a packet gives. 0 if it gives none."""
    credit = value.get(CREDIT) if isinstance(value, dict) else None
    return min(credit, _MAX_CREDIT) if type(credit) is int and credit > 0 else 0


class Backlog:
    """Reads one tunnel's stream, and holds what has come until it can be passed on."""

    def __init__(self, stream: Stream, budget: Budget, is_alone: Callable[[], bool]) -> None:
        """`is_alone` says whether no other tunnel is on the stream's connection."""
        self.stream = stream
        self.held_bytes = 0
        # All the credit that has come so far.
        self.credit = 0
        # Nothing more will come, and why, unless the stream ended cleanly.
        self.is_whole = False
        self.error: NetworkError | None = None
        self._budget = budget
        self._is_alone = is_alone
        self._pieces: deque[bytes] = deque()
        self._changed = asyncio.Event()

    async def fill(self) -> None:
        try:
            while not self.is_whole and (packets := await self.stream.receive()):
                self.credit += sum(credit_in(p.json()) for p in packets if p.kind is BodyKind.JSON)
                self._add(b"".join([p.body for p in packets if p.kind is not BodyKind.JSON]))
                if self.held_bytes > MAX_HELD_BYTES:
                    await self._wait_for_reader()
        except NetworkError as error:
            self.error = error
        finally:
            self.stream.end(str(self.error) if self.error else None)
            self.is_whole = True
            self.notify()

    def take(self) -> bytes:
        piece = self._pieces.popleft()
        self.held_bytes -= len(piece) + PACKET_OVERHEAD_BYTES
        if not self._pieces:
            self._budget.release(self)
        self.notify()
        return piece

    def abort(self, error: NetworkError | None) -> None:
        """End the stream, and drop what is held."""
        self.error = self.error or error
        self.stream.end(str(error) if error else None)
        self._pieces.clear()
        self.held_bytes, self.is_whole = 0, True
        self._budget.release(self)
        self.notify()

    def notify(self) -> None:
        self._changed.set()

    async def until(self, ready: Callable[[], object]) -> None:
        while not ready():
            self._changed.clear()
            await self._changed.wait()

    def _add(self, data: bytes) -> None:
        for start in range(0, 0 if self.is_whole else len(data), PIECE_BYTES):
            self._pieces.append(piece := data[start : start + PIECE_BYTES])
            self.held_bytes += len(piece) + PACKET_OVERHEAD_BYTES
        if self._pieces:
            self._budget.recount(self)
        self.notify()

    async def _wait_for_reader(self) -> None:
        while not self.stream.ended:
            with suppress(TimeoutError):
                async with asyncio.timeout(STALL_SECONDS):
                    await self.until(lambda: self.held_bytes <= MAX_HELD_BYTES // 2)
                return
            if not self._is_alone():
                raise NetworkError(TOO_SLOW)


async def pass_on(source: Backlog, target: Stream) -> None:
    """One direction of a tunnel through a room. All that has come is sent before the end is."""
    passed = 0

    def has_news() -> bool:
        return bool(source.held_bytes) or source.credit > passed

    try:
        while True:
            await source.until(lambda: has_news() or source.is_whole)
            if not has_news():
                return
            if source.credit > passed:
                target.send_json({CREDIT: source.credit - passed})
                passed = source.credit
            if source.held_bytes:
                target.send([source.take()], BodyKind.BINARY)
            await target.drain()
    finally:
        target.end(_BROKEN if source.error else None)  # The cause may be the room's own business.
        source.abort(None)


class TunnelSocket(asyncio.Transport):
    """One end of a tunnel, as the transport of the connection that runs inside it."""

    def __init__(self, room: Connection, incoming: Backlog, protocol: asyncio.Protocol) -> None:
        super().__init__()
        self._incoming = incoming
        self._stream = incoming.stream
        self._protocol = protocol
        self._outgoing = bytearray()
        self._sent_bytes = 0
        # Passed to the protocol, and not yet given back as credit.
        self._owed_bytes = 0
        self._low_water = 0
        self._is_reading = True
        # The tunnel ends once all that has been written is sent.
        self._is_ending = False
        self._is_lost = False
        work = room.metered(incoming.fill()), room.metered(self._send()), self._deliver()
        # Done once the tunnel has ended, and the protocol has been told.
        self.finished = asyncio.gather(*work)
        protocol.connection_made(self)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self.is_closing():
            self._outgoing += data
            self._incoming.notify()

    def write_eof(self) -> None:
        """A muxrpc stream has no half-close, so this ends both directions."""
        self._is_ending = True
        self._incoming.notify()

    def abort(self) -> None:
        self._is_lost = True
        self._incoming.abort(None)

    def is_closing(self) -> bool:
        return self._is_lost or self._is_ending or self._stream.ended

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.Protocol, protocol)

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._low_water = low or 0

    def get_write_buffer_size(self) -> int:
        return len(self._outgoing)

    def pause_reading(self) -> None:
        self._is_reading = False

    def resume_reading(self) -> None:
        if not self._is_reading:
            self._is_reading = True
            self._incoming.notify()

    def _sendable_bytes(self) -> int:
        credit, waiting = self._incoming.credit, min(len(self._outgoing), PIECE_BYTES)
        return max(0, min(waiting, credit - self._sent_bytes)) if credit else waiting

    async def _send(self) -> None:
        def is_over() -> bool:
            return self._stream.ended or (self._is_ending and not self._outgoing)

        while not is_over():
            await self._incoming.until(lambda: self._sendable_bytes() or is_over())
            if size := self._sendable_bytes():
                self._stream.send([bytes(self._outgoing[:size])], BodyKind.BINARY)
                del self._outgoing[:size]
                self._sent_bytes += size
                if len(self._outgoing) <= self._low_water:
                    self._protocol.resume_writing()
                await self._stream.drain()
        self._stream.end()
        self._outgoing.clear()
        self._protocol.resume_writing()

    async def _deliver(self) -> None:
        """The connection inside is charged for its own input, so this is not metered."""
        incoming = self._incoming
        try:
            while True:
                await incoming.until(
                    lambda: self._is_reading if incoming.held_bytes else incoming.is_whole
                )
                if not incoming.held_bytes:
                    return
                piece = incoming.take()
                self._give_credit(len(piece))
                self._protocol.data_received(piece)
        finally:
            self.abort()
            self._protocol.connection_lost(incoming.error or NetworkError("the tunnel ended"))

    def _give_credit(self, size: int) -> None:
        self._owed_bytes += size
        if self._incoming.credit and self._owed_bytes >= WINDOW_BYTES // 4:
            self._stream.send_json({CREDIT: self._owed_bytes})
            self._owed_bytes = 0
