"""What the SSB and the libp2p transport both do with a socket once its handshake is over."""

import asyncio
import contextlib
import socket
import sys
from abc import ABC, abstractmethod
from array import array

from ebt_node.errors import NetworkError
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.cpu import TIME_SLICE, CpuAccount, CpuScheduler
from ebt_node.netproto.sockets import set_option

if sys.platform == "linux":  # Elsewhere a socket does not answer TIOCOUTQ.
    import fcntl
    import termios

# How often a time limit is checked. It is therefore noticed at most a quarter late.
CHECKS_PER_LIMIT = 4
# Input is handled in pieces, so that a read full of tiny frames can yield to other connections.
# The pieces grow while they are cheap, since each has a cost of its own.
MIN_PIECE_BYTES = 16 << 10
MAX_PIECE_BYTES = 256 << 10


class PeerSocket(asyncio.Protocol, ABC):
    """Takes over a transport, reads it within the connection's share of the CPU, and closes it."""

    def __init__(self, transport: asyncio.Transport, check_seconds: float) -> None:
        """Nothing is read before `start`. `_check_time_limits` runs every `check_seconds`."""
        self.cpu = CpuAccount(CpuScheduler())
        self.budget: Budget | None = None
        self.bytes_in = 0
        self.acks_at_once = False
        self.closed = False
        self.error: NetworkError | None = None
        self.released = asyncio.Event()  # The socket is gone.
        self._loop = asyncio.get_running_loop()
        self._transport = transport
        self._check_seconds = check_seconds
        self._timer = self._loop.call_later(check_seconds, self._on_check_due)
        self._started = False
        self._input = b""  # Read, and not yet handled.
        self._piece_bytes = MIN_PIECE_BYTES
        self._awaits_cpu = False
        transport.set_protocol(self)
        transport.pause_reading()

    @property
    def paused(self) -> bool:
        """We have stopped reading, so silence is not the peer's fault."""
        return self._awaits_cpu

    @property
    def held_bytes(self) -> int:
        return len(self._input)

    @property
    def undelivered_bytes(self) -> int:
        """Written, and not yet acknowledged by the peer, as far as the kernel will say."""
        size, sock = array("i", [0]), self._transport.get_extra_info("socket")
        if sys.platform == "linux" and sock is not None:
            with contextlib.suppress(OSError, ValueError):
                fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, size)
        return self._transport.get_write_buffer_size() + size[0]

    def share(self, budget: Budget) -> None:
        self.budget, self.cpu.scheduler = budget, budget.cpu

    def start(self) -> None:
        self._started = True
        self._handle_input()

    def recount(self) -> None:
        """Call this when `held_bytes` may have grown."""
        if self.budget is not None and not self.closed:
            self.budget.recount(self)

    @abstractmethod
    def close(self, error: NetworkError | None = None) -> None: ...

    def abort(self, error: NetworkError) -> None:
        """Close at once, with no goodbye."""
        if not self.released.is_set():  # Python 3.11 cannot abort a socket that has drained.
            self._transport.abort()
        self.close(error)

    def data_received(self, data: bytes) -> None:
        self.bytes_in += len(data)
        self._input += data
        if self.acks_at_once:  # The kernel does not keep this option.
            set_option(self._transport, socket.IPPROTO_TCP, "TCP_QUICKACK", 1)
        if not self._started or self._awaits_cpu:
            return
        if (turn := self.cpu.turn()) is None:
            self._handle_input()
        else:
            self._wait_for(turn)

    def connection_lost(self, exc: Exception | None) -> None:
        rest, self._input = self._input, b""
        if rest and self._started:  # It may end with the peer's goodbye.
            self._read(rest)
        cause = getattr(exc, "strerror", None) or exc or "the socket was closed"
        self.close(NetworkError(f"the connection broke: {cause}"))
        self._timer.cancel()
        if self.budget is not None:
            self.budget.release(self)
        self.released.set()

    @abstractmethod
    def _read(self, data: bytes) -> None:
        """Decrypt the next piece of input, and pass on what it holds."""

    @abstractmethod
    def _check_time_limits(self) -> None: ...

    def _handle_input(self) -> None:
        data, self._input, self._awaits_cpu = self._input, b"", False
        while data:
            piece, data = data[: self._piece_bytes], data[self._piece_bytes :]
            used = self.cpu.used
            self.cpu.run(self._read, piece)
            cost = self.cpu.used - used
            if cost > TIME_SLICE:
                self._piece_bytes = MIN_PIECE_BYTES
            elif cost < TIME_SLICE / 2 and data:
                self._piece_bytes = min(2 * self._piece_bytes, MAX_PIECE_BYTES)
            if data and self.cpu.must_yield and (turn := self.cpu.turn()) is not None:
                self._input = data
                self._wait_for(turn)
                break
        self.recount()
        self._steer_reading()

    def _wait_for(self, turn: asyncio.Future[None]) -> None:
        self._awaits_cpu = True
        turn.add_done_callback(lambda _: self._handle_input())
        self._steer_reading()

    def _steer_reading(self) -> None:
        if self.closed or (self._started and not self.paused):
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()

    def _mark_closed(self, error: NetworkError | None, closing_seconds: float) -> None:
        """The peer has `closing_seconds` to close its half too."""
        self.closed, self.error = True, error
        self.cpu.close()
        self._timer.cancel()
        self._timer = self._loop.call_later(closing_seconds, self._transport.abort)

    def _shut_our_half(self) -> None:
        """Closing a socket with unread input resets it, and the peer could lose our last packets.

        So input is read and dropped until the peer shuts its own half.
        """
        self._steer_reading()
        with contextlib.suppress(OSError):
            self._transport.write_eof()

    def _on_check_due(self) -> None:
        self._timer = self._loop.call_later(self._check_seconds, self._on_check_due)
        self._check_time_limits()
