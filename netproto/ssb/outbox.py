"""The sending half of a socket: joins one loop turn's writes, and makes senders take turns."""

import asyncio
from collections import deque
from collections.abc import Callable

from ebt_node.netproto.ssb.boxstream import Boxer


class Outbox:
    def __init__(
        self, transport: asyncio.Transport, boxer: Boxer, mark: int, on_room: Callable[[], None]
    ) -> None:
        self.written = 0  # Bytes handed to the transport.
        self._loop = asyncio.get_running_loop()
        self._transport = transport
        self._boxer = boxer
        self._mark = mark
        self._on_room = on_room
        self._pending: list[bytes] = []  # Plain text of this loop turn.
        self._pending_bytes = 0
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._turn_taken = False  # A waiter has been woken, and has yet to run.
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
        """None if there is room now; otherwise a place in the queue for it."""
        if not self._waiters and not self.full:
            return None
        waiter = self._loop.create_future()
        self._waiters.append(waiter)
        return waiter

    def offer_room(self) -> None:
        """Wake one waiter at a time, so that a thousand streams do not all fill the same room."""
        if self._turn_taken or self.full:
            return
        self._on_room()
        while self._waiters:
            waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)
                self._turn_taken = True
                self._loop.call_soon(self._end_turn)
                return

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

    def _end_turn(self) -> None:
        self._turn_taken = False
        self.offer_room()

    def _flush_and_offer(self) -> None:
        self.flush()
        self.offer_room()

    def _send(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self.written += len(data)
            self._transport.write(data)
