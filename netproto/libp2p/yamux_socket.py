"""A socket after its upgrade: streams in and out, joined writes, time limits and goodbyes."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from ebt_node.errors import NetworkError, ProtocolError
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.libp2p import yamux
from ebt_node.netproto.libp2p.limits import MAX_LOGGED_FAULTS, TransportLimits
from ebt_node.netproto.libp2p.noise import Records

_CHECKS_PER_LIMIT = 4
_log = logging.getLogger(__name__)


class YamuxSocket(asyncio.Protocol):
    """Takes over a transport. It reads nothing before `start`, and never stops reading after it:
    each stream's window is what holds a fast peer back."""

    on_stream: Callable[[yamux.Stream], None]

    def __init__(
        self,
        transport: asyncio.Transport,
        records: Records,
        limits: TransportLimits,
        *,
        name: str,
        dialled: bool,
    ) -> None:
        self.limits = limits
        self.muxer = yamux.Muxer(dialled=dialled, max_streams=limits.max_streams, on_fault=self.log)
        self.budget: Budget | None = None
        self.unfinished_bytes = 0  # Taken from a stream, and not yet a whole frame.
        self.bytes_in = self.bytes_out = 0
        self.closed = False
        self.error: NetworkError | None = None
        self.released = asyncio.Event()  # The socket is gone.
        self._loop = asyncio.get_running_loop()
        self._transport = transport
        self._records = records
        self._name = name
        self._flush_due = self._socket_full = self._finished = False
        self._faults = self._seen_in = self._silent_checks = 0
        self._timer = self._schedule_check()
        transport.set_protocol(self)
        transport.pause_reading()

    @property
    def unsent_bytes(self) -> int:
        """Encrypted, and not yet taken by the kernel."""
        return self._transport.get_write_buffer_size()

    @property
    def held_bytes(self) -> int:
        return self.muxer.held_bytes + self.unfinished_bytes + self.unsent_bytes

    def recount(self) -> None:
        if self.budget is not None and not self.closed:
            self.budget.recount(self)

    def start(self, early: bytes) -> None:
        """`early` is the plain text that arrived together with the upgrade."""
        self._transport.resume_reading()
        self._read(b"", early)

    def log(self, fault: object) -> None:
        self._faults += 1
        level = logging.INFO if self._faults <= MAX_LOGGED_FAULTS else logging.DEBUG
        _log.log(level, "%s: %s", self._name, fault)

    def flush_soon(self) -> None:
        """All that one turn of the loop writes goes out together."""
        if not self._flush_due and self.muxer.has_output:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def close(self, error: NetworkError | None = None) -> None:
        """With no error, what is queued is first given `closing_seconds` to leave."""
        self._mark_closed(error)
        if error is None:
            self._flush()
        else:
            self._finish()

    def abort(self, error: NetworkError) -> None:
        if not self.released.is_set():  # Python 3.11 cannot abort a socket that has drained.
            self._transport.abort()
        self.close(error)

    def data_received(self, data: bytes) -> None:
        self.bytes_in += len(data)
        self._read(data)
        self.recount()

    def eof_received(self) -> None:
        self.close(NetworkError("the peer hung up"))

    def connection_lost(self, exc: Exception | None) -> None:
        cause = getattr(exc, "strerror", None) or exc or "the socket was closed"
        self.close(NetworkError(f"the connection broke: {cause}"))
        self._timer.cancel()
        if self.budget is not None:
            self.budget.release(self)
        self.released.set()

    def pause_writing(self) -> None:
        self._socket_full = True

    def resume_writing(self) -> None:
        self._socket_full = False
        self.flush_soon()

    def _read(self, encrypted: bytes, early: bytes = b"") -> None:
        if self._finished:
            return
        try:
            opened = self.muxer.receive(early + self._records.open(encrypted))
        except ProtocolError as error:
            self.close(error)
            return
        for stream in opened:
            if stream.fault is None:
                self.on_stream(stream)
        if (code := self.muxer.gone_away) is not None:
            self._mark_closed(NetworkError(f"the peer left with error {code}") if code else None)
            self._finish()
        self.flush_soon()

    def _flush(self) -> None:
        self._flush_due = False
        if not self._socket_full and not self._finished:
            self._write()
        if self.closed and not self.muxer.queued_bytes:
            self._finish()

    def _write(self) -> None:
        data = self._records.seal(self.muxer.take_output())
        if data and not self._transport.is_closing():
            self.bytes_out += len(data)
            self._transport.write(data)

    def _mark_closed(self, error: NetworkError | None) -> None:
        if self.closed:
            return
        self.closed, self.error = True, error
        if error is not None:
            _log.info("%s: closed: %s", self._name, error)
        self._timer.cancel()
        self._timer = self._loop.call_later(self.limits.closing_seconds, self._transport.abort)

    def _finish(self) -> None:
        if self._finished:
            return
        self._finished = True
        self.muxer.abort(str(self.error or "the connection closed"))
        blamed = isinstance(self.error, ProtocolError)
        self.muxer.go_away(yamux.PROTOCOL_ERROR if blamed else yamux.NORMAL)
        self._write()
        # Only our half is shut: closing with unread input could cost the peer our last bytes.
        self._transport.resume_reading()
        with contextlib.suppress(OSError):
            self._transport.write_eof()

    def _schedule_check(self) -> asyncio.TimerHandle:
        return self._loop.call_later(self.limits.idle_seconds / _CHECKS_PER_LIMIT, self._check)

    def _check(self) -> None:
        self._timer = self._schedule_check()
        self._silent_checks = self._silent_checks + 1 if self.bytes_in == self._seen_in else 0
        self._seen_in = self.bytes_in
        if self._silent_checks >= _CHECKS_PER_LIMIT:
            self.abort(NetworkError(f"the peer was silent for {self.limits.idle_seconds:g} s"))
        elif self._silent_checks:
            self.muxer.ping()
            self.flush_soon()
