"""A socket after its handshake: packets in and out, back-pressure, time limits and goodbyes."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Protocol

from ebt_node.errors import NetworkError, ProtocolError
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.boxstream import Boxer, Unboxer
from ebt_node.netproto.ssb.handshake import Session
from ebt_node.netproto.ssb.limits import TransportLimits
from ebt_node.netproto.ssb.outbox import Outbox

_CHECKS_PER_LIMIT = 4  # A time limit is noticed at most a quarter late.


class PacketHandler(Protocol):
    def on_run(self, run: muxrpc.Run) -> None: ...

    def on_inbox_stuck(self) -> None: ...

    def on_close(self, error: NetworkError | None) -> None: ...


class MuxrpcSocket(asyncio.Protocol):
    """Takes over a transport. It reads nothing before `start`."""

    owner: PacketHandler

    def __init__(
        self, transport: asyncio.Transport, session: Session, limits: TransportLimits
    ) -> None:
        self.limits = limits
        self.budget = Budget(limits.max_buffered_bytes)  # Replaced, if it shares one.
        self.bytes_in = 0
        self.closed = False
        self.error: NetworkError | None = None
        self.released = asyncio.Event()  # The socket is gone.
        boxer = Boxer(session.send_key, session.send_nonce)
        self.outbox = Outbox(transport, boxer, limits.outbox_bytes, self._on_room)
        self._loop = asyncio.get_running_loop()
        self._transport = transport
        self._unboxer = Unboxer(session.receive_key, session.receive_nonce)
        self._decoder = muxrpc.Decoder(limits.max_packet_bytes)
        self._started = False
        self._early = b""  # What arrived together with the handshake.
        self._unread_bytes = 0
        self._served_bytes = 0  # Held by handlers and readers on the peer's behalf.
        self._reply_bytes = 0  # Queued since the outbox last had room.
        self._seen_in = self._seen_sent = 0
        self._active_at = self._sending_at = self._taken_at = self._loop.time()
        self._timer = self._schedule_check()
        transport.set_protocol(self)
        transport.pause_reading()

    @property
    def inbox_full(self) -> bool:
        return self._unread_bytes > self.limits.inbox_bytes

    @property
    def paused(self) -> bool:
        return self.inbox_full or self._reply_bytes > self.limits.max_reply_bytes

    @property
    def held_bytes(self) -> int:
        incoming = self._decoder.unfinished_bytes + self._unread_bytes + self._served_bytes
        return incoming + self.outbox.size

    def start(self) -> None:
        self._started = True
        early, self._early = self._early, b""
        self._read(early)
        self._steer_reading()

    def send(self, number: int, flags: int, bodies: Iterable[bytes]) -> int:
        """Queue packets, and return their size."""
        if self.closed:
            return 0
        # A low limit must not keep us from ending a call.
        largest = muxrpc.MAX_PACKET_BYTES if flags & muxrpc.END else self.limits.max_packet_bytes
        data = muxrpc.encode(number, flags, bodies, largest)
        if self.outbox.size + len(data) > self.limits.max_queued_bytes:
            limit = self.limits.max_queued_bytes
            self.abort(NetworkError(f"the peer reads too slowly: over {limit} bytes wait for it"))
        elif data:
            self.outbox.write(data)
            self._recount()
        return len(data)

    def reply(self, number: int, flags: int, body: bytes) -> None:
        """Send what the peer provoked. If it provokes much and reads nothing, we stop reading.

        A full outbox alone must not stop us: two peers that both send would wait for each other.
        """
        was_full = self.outbox.full
        size = self.send(number, flags, [body])
        if was_full:
            self._reply_bytes += size
            self._steer_reading()

    def count_unread(self, change: int) -> None:
        if change < 0 or not self._unread_bytes:
            self._taken_at = self._loop.time()
        self._unread_bytes += change
        self._steer_reading()

    def count_served(self, change: int) -> None:
        self._served_bytes += change
        if change > 0:
            self._recount()

    def close(self, error: NetworkError | None = None) -> None:
        if self.closed:
            return
        self._mark_closed(error)
        self.outbox.write(muxrpc.GOODBYE)
        self.outbox.say_goodbye()
        self._timer = self._loop.call_later(self.limits.closing_seconds, self._transport.abort)
        # Closing a socket with unread input resets it, and the peer could lose our last packets.
        # So only our half is shut, and input is dropped until the peer shuts its own.
        self._transport.resume_reading()
        with contextlib.suppress(OSError):
            self._transport.write_eof()

    def abort(self, error: NetworkError) -> None:
        self._mark_closed(error)
        self.outbox.discard()
        if not self.released.is_set():  # Python 3.11 cannot abort a socket that has drained.
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self.bytes_in += len(data)
        if self._started:
            self._read(data)
        elif not self.closed:
            self._early += data

    def eof_received(self) -> None:
        self.close(NetworkError("the peer hung up without a goodbye"))

    def connection_lost(self, exc: Exception | None) -> None:
        cause = getattr(exc, "strerror", None) or exc or "the socket was closed"
        self._mark_closed(NetworkError(f"the connection broke: {cause}"))
        self._timer.cancel()
        self.budget.release(self)
        self.released.set()

    def resume_writing(self) -> None:
        self.outbox.offer_room()

    def _read(self, data: bytes) -> None:
        if self.closed:
            return
        frames: list[bytes] = []
        try:
            try:
                frames.extend(self._unboxer.feed(data))
            finally:  # What came before a damaged frame still counts.
                self._dispatch(b"".join(frames))
        except ProtocolError as error:
            self.close(error)
        if self._decoder.ended or self._unboxer.ended:
            self.close()
        self._recount()

    def _recount(self) -> None:
        if not self.closed:
            self.budget.recount(self)

    def _dispatch(self, plain: bytes) -> None:
        for run in self._decoder.feed(plain):
            if self.closed:
                return
            self.owner.on_run(run)

    def _on_room(self) -> None:
        if self._reply_bytes:
            self._reply_bytes = 0
            self._steer_reading()

    def _steer_reading(self) -> None:
        if self.closed or not self._started:
            return
        if self.paused:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def _mark_closed(self, error: NetworkError | None) -> None:
        if not self.closed:
            self.closed, self.error = True, error
            self._timer.cancel()
            self._decoder.discard()
            self.owner.on_close(error)

    def _schedule_check(self) -> asyncio.TimerHandle:
        shortest = min(self.limits.idle_seconds, self.limits.stalled_seconds)
        return self._loop.call_later(shortest / _CHECKS_PER_LIMIT, self._check_progress)

    def _check_progress(self) -> None:
        self._timer = self._schedule_check()
        now = self._loop.time()
        self._note_progress(now)
        idle, stalled = self.limits.idle_seconds, self.limits.stalled_seconds
        if now - self._sending_at >= stalled:
            self.abort(NetworkError(f"the peer has read nothing for {stalled:g} s"))
        elif now - self._active_at >= idle:
            self.close(NetworkError(f"the connection was idle for {idle:g} s"))
        elif self.inbox_full and now - self._taken_at >= stalled:
            self.owner.on_inbox_stuck()

    def _note_progress(self, now: float) -> None:
        sent = self.outbox.sent
        if sent != self._seen_sent or sent == self.outbox.written:
            self._sending_at = now
        if sent != self._seen_sent or self.bytes_in != self._seen_in or self.paused:
            self._active_at = now
        self._seen_in, self._seen_sent = self.bytes_in, sent
