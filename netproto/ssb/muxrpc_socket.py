"""An SSB socket after its handshake: packets in and out, back-pressure and time limits."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

from ebt_node.errors import NetworkError, ProtocolError
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.peer_socket import CHECKS_PER_LIMIT, PeerSocket
from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.boxstream import Boxer, Unboxer
from ebt_node.netproto.ssb.handshake import Session
from ebt_node.netproto.ssb.limits import TransportLimits
from ebt_node.netproto.ssb.outbox import Outbox


class PacketHandler(Protocol):
    """What a socket passes its packets to."""

    def on_run(self, run: muxrpc.Run) -> None: ...

    def on_inbox_stuck(self) -> None: ...

    def on_close(self, error: NetworkError | None) -> None: ...


class MuxrpcSocket(PeerSocket):
    """Carries muxrpc packets in a box stream, and stops reading while too many wait."""

    owner: PacketHandler

    def __init__(
        self, transport: asyncio.Transport, session: Session, limits: TransportLimits
    ) -> None:
        check_seconds = min(limits.idle_seconds, limits.stalled_seconds) / CHECKS_PER_LIMIT
        super().__init__(transport, check_seconds)
        self.limits = limits
        self.budget = Budget(limits.max_buffered_bytes)  # Its own, until it shares one.
        self.boxer = Boxer(session.send_key, session.send_nonce)
        self.outbox = Outbox(transport, self.boxer, self.cpu, limits.outbox_bytes, self._on_space)
        self.unboxer = Unboxer(session.receive_key, session.receive_nonce)
        self._decoder = muxrpc.Decoder(limits.max_packet_bytes)
        self._unread_bytes = 0
        self._served_bytes = 0  # Held by handlers and readers on the peer's behalf.
        self._reply_bytes = 0  # Queued since the outbox last had space.
        self._seen_in = self._seen_sent = 0
        self._active_at = self._sending_at = self._taken_at = self._loop.time()

    @property
    def inbox_full(self) -> bool:
        return self._unread_bytes > self.limits.inbox_bytes

    @property
    def paused(self) -> bool:
        replies_pile_up = self._reply_bytes > self.limits.max_reply_bytes
        return super().paused or self.inbox_full or replies_pile_up

    @property
    def held_bytes(self) -> int:
        unfinished = self.unboxer.unfinished_bytes + self._decoder.unfinished_bytes
        incoming = super().held_bytes + unfinished + self._unread_bytes + self._served_bytes
        return incoming + self.outbox.size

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
            self.recount()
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
        """Bytes have entered a stream's inbox, or left it."""
        if change < 0 or not self._unread_bytes:
            self._taken_at = self._loop.time()
        self._unread_bytes += change
        self._steer_reading()

    def count_served(self, change: int) -> None:
        """A handler or a reader holds more bytes for the peer, or fewer."""
        self._served_bytes += change
        if change > 0:
            self.recount()

    def close(self, error: NetworkError | None = None) -> None:
        if self.closed:
            return
        self._mark_closed(error, self.limits.closing_seconds)
        self._decoder.discard()
        self.owner.on_close(error)
        if self._transport.is_closing():
            self.outbox.discard()
            return
        self.outbox.write(muxrpc.GOODBYE)
        self.outbox.say_goodbye()
        self._shut_our_half()

    def eof_received(self) -> None:
        self.close(NetworkError("the peer hung up without a goodbye"))

    def resume_writing(self) -> None:
        self.outbox.offer_space()

    def _read(self, data: bytes) -> None:
        if self.closed:
            return
        frames: list[bytes] = []
        try:
            try:
                frames.extend(self.unboxer.feed(data))
            finally:  # What came before a damaged frame still counts.
                self._dispatch(b"".join(frames))
        except ProtocolError as error:
            self.close(error)
        if self._decoder.ended or self.unboxer.ended:
            self.close()

    def _dispatch(self, plain: bytes) -> None:
        for run in self._decoder.feed(plain):
            if self.closed:
                return
            self.owner.on_run(run)

    def _on_space(self) -> None:
        if self._reply_bytes:
            self._reply_bytes = 0
            self._steer_reading()

    def _check_time_limits(self) -> None:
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
