"""The sending half of a socket: joins one loop turn's writes, and makes senders take turns."""

import asyncio
from collections.abc import Callable

from ebt_node.netproto.cpu import CpuAccount
from ebt_node.netproto.ssb.boxstream import Boxer
from ebt_node.netproto.turns import Turns


class Outbox:
    """Encrypts and writes what is queued, and holds senders back while over `mark` bytes wait."""

    def __init__(
        self,
        transport: asyncio.Transport,
        boxer: Boxer,
        cpu: CpuAccount,
        mark: int,
        on_space: Callable[[], None],
    ) -> None:
        self.written = 0  # Bytes handed to the transport.
        self._loop = asyncio.get_running_loop()
        self._transport = transport
        self._boxer = boxer
        self._cpu = cpu
        self._mark = mark
        self._on_space = on_space
        self._pending: list[bytes] = []  # Plain text of this loop turn.
        self._pending_bytes = 0
        self._turns = Turns(self.offer_space)
        transport.set_write_buffer_limits(high=mark, low=mark // 2)

    @property
    def size(self) -> int:
        return self._pending_bytes + self._transport.get_write_buffer_size()

    @property
    def full(self) -> bool:
        return self.size > self._mark

    @property
    def sent(self) -> int:
        """Bytes that the kernel has taken."""
        return self.written - self._transport.get_write_buffer_size()

    def write(self, plain: bytes) -> None:
        if not self._pending:
            self._loop.call_soon(self._flush_and_offer)
        self._pending.append(plain)
        self._pending_bytes += len(plain)

    def turn(self) -> asyncio.Future[None] | None:
        """None if there is space now; otherwise a place in the queue for it."""
        return self._turns.join() if self._turns.has_waiters or self.full else None

    def offer_space(self) -> None:
        """Wake one waiter at a time, so that a thousand streams do not all fill the same space."""
        if not self._turns.is_taken and not self.full:
            self._on_space()
            self._turns.wake_next()

    def flush(self) -> None:
        if self._pending:
            plain = b"".join(self._pending)
            self.discard()
            self._send(self._boxer.seal(plain))

    def say_goodbye(self) -> None:
        self.flush()
        self._send(self._boxer.goodbye())

    def discard(self) -> None:
        self._pending.clear()
        self._pending_bytes = 0

    def _flush_and_offer(self) -> None:
        if self._pending:
            self._cpu.run(self.flush)
        self.offer_space()

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self.written += len(data)
            self._transport.write(data)
