"""A libp2p socket after its upgrade: streams in and out, time limits and goodbyes."""

import asyncio
import logging
from collections.abc import Callable

from ebt_node.errors import NetworkError, ProtocolError
from ebt_node.netproto.libp2p import yamux
from ebt_node.netproto.libp2p.limits import MAX_LOGGED_FAULTS, TransportLimits
from ebt_node.netproto.libp2p.noise import Records
from ebt_node.netproto.peer_socket import CHECKS_PER_LIMIT, PeerSocket

_log = logging.getLogger(__name__)


class YamuxSocket(PeerSocket):
    """Carries yamux streams in Noise records. Each stream's window holds a fast peer back."""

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
        super().__init__(transport, limits.idle_seconds / CHECKS_PER_LIMIT)
        self.limits = limits
        self.muxer = yamux.Muxer(dialled=dialled, max_streams=limits.max_streams, on_fault=self.log)
        self.unfinished_bytes = 0  # Taken from a stream, and not yet a whole frame.
        self.bytes_out = 0
        self._records = records
        self._name = name
        self._flush_due = self._socket_full = self._finished = False
        self._faults = self._seen_in = self._silent_checks = 0

    @property
    def unsent_bytes(self) -> int:
        """Encrypted, and not yet taken by the kernel."""
        return self._transport.get_write_buffer_size()

    @property
    def held_bytes(self) -> int:
        return (
            super().held_bytes + self.muxer.held_bytes + self.unfinished_bytes + self.unsent_bytes
        )

    def start(self, early: bytes = b"") -> None:
        """`early` is the plain text that arrived together with the upgrade."""
        self._read(b"", early)
        super().start()

    def log(self, fault: object) -> None:
        self._faults += 1
        level = logging.INFO if self._faults <= MAX_LOGGED_FAULTS else logging.DEBUG
        _log.log(level, "%s: %s", self._name, fault)

    def flush_soon(self) -> None:
        """All that one turn of the loop writes goes out together."""
        if not self._flush_due and self.muxer.has_output:
            self._flush_due = True
            self._loop.call_soon(self.cpu.run, self._flush)

    def close(self, error: NetworkError | None = None) -> None:
        """With no error, what is queued is first given `closing_seconds` to leave."""
        self._start_closing(error)
        if error is None:
            self._flush()
        else:
            self._finish()

    def eof_received(self) -> None:
        self.close(NetworkError("the peer hung up"))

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
            self._start_closing(NetworkError(f"the peer left with error {code}") if code else None)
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

    def _start_closing(self, error: NetworkError | None) -> None:
        if not self.closed:
            self._mark_closed(error, self.limits.closing_seconds)
            if error is not None:
                _log.info("%s: closed: %s", self._name, error)

    def _finish(self) -> None:
        if self._finished:
            return
        self._finished = True
        self.muxer.abort(str(self.error or "the connection closed"))
        blamed = isinstance(self.error, ProtocolError)
        self.muxer.go_away(yamux.PROTOCOL_ERROR if blamed else yamux.NORMAL)
        self._write()
        self._shut_our_half()

    def _check_time_limits(self) -> None:
        is_silent = self.bytes_in == self._seen_in and not self.paused
        self._silent_checks = self._silent_checks + 1 if is_silent else 0
        self._seen_in = self.bytes_in
        if self._silent_checks >= CHECKS_PER_LIMIT:
            self.abort(NetworkError(f"the peer was silent for {self.limits.idle_seconds:g} s"))
        elif self._silent_checks:
            self.muxer.ping()
            self.flush_soon()
