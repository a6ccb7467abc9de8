"""One muxrpc stream. There is no half-close: an end from either side stops both directions."""

import asyncio
from collections.abc import Callable, Iterable

from ebt_node.errors import NetworkError
from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.muxrpc import BodyKind, Packet
from ebt_node.netproto.ssb.muxrpc_socket import MuxrpcSocket

__all__ = ["BodyKind", "Packet", "Stream"]

# What Python spends on a packet beside its body. Without it, tiny packets would dodge the limit.
PACKET_OVERHEAD_BYTES = 96
# A reader cannot yield in the middle of a batch, so a batch has at most so many packets, and about
# so many bytes.
MAX_BATCH_PACKETS = 512
BATCH_BYTES = 384 << 10
_END_FLAGS = muxrpc.STREAM | muxrpc.END | BodyKind.JSON


class Stream:
    """Sends and receives the packets of one call. Its `number` is positive if we opened it."""

    def __init__(
        self,
        socket: MuxrpcSocket,
        number: int,
        name: str,
        *,
        readable: bool,
        on_end: Callable[[int], object],
    ) -> None:
        self.name = name
        self.ended = False
        self._socket = socket
        self._number = number
        self._readable = readable
        self._on_end = on_end
        self._error: NetworkError | None = None
        self._inbox: list[Packet] = []
        self._counted_bytes = 0  # This stream's share of the connection's inbox.
        self._taken_bytes = 0  # The last batch, which its reader may hold until the next comes.
        self._kept_bytes = 0
        self._ever_read = False
        self._arrival: asyncio.Future[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []  # The end wakes them all.

    async def receive(self) -> list[Packet]:
        """The next batch of packets, or [] after a clean end. Cancelling it loses nothing."""
        self._ever_read = True
        while not self._inbox and not self.ended:
            if self._arrival is not None and not self._arrival.done():
                raise RuntimeError(f"two tasks are reading the stream {self.name}")
            self._arrival = asyncio.get_running_loop().create_future()
            await self._wait(self._arrival)
        if self._inbox and (turn := self._socket.cpu.turn()) is not None:
            await turn
        packets = self._take_batch()
        if not packets and self._error is not None:
            raise self._error
        return packets

    def count_kept(self, size: int) -> None:
        """The reader now holds this much that it has made of the peer's packets."""
        self._count_reader(self._taken_bytes, size)

    def send(self, bodies: Iterable[bytes], kind: BodyKind) -> None:
        """Queue one packet for each body. Follow it with `drain`."""
        if not self.ended:
            self._socket.send(self._number, muxrpc.STREAM | kind, bodies)

    def send_json(self, value: object) -> None:
        if not self.ended:
            self.send([muxrpc.encode_json(value)], BodyKind.JSON)

    def flush(self) -> None:
        """Send what is queued now, and not after the other tasks of this loop turn."""
        self._socket.outbox.flush()

    async def drain(self) -> None:
        """Wait for space in the connection's outbox. Streams get it in the order they asked."""
        if not self.ended and (turn := self._socket.cpu.turn()) is not None:
            await self._wait(turn)
        if not self.ended and (turn := self._socket.outbox.turn()) is not None:
            await self._wait(turn)

    def end(self, error: str | None = None) -> None:
        self._uncount()
        if not self.ended:
            self.finish(None)
            self._send_end(muxrpc.CLEAN_END if error is None else muxrpc.encode_error(error))

    async def wait_ended(self) -> None:
        if not self.ended:
            await self._wait(asyncio.get_running_loop().create_future())

    # The rest is for the connection.

    def deliver(self, packets: list[Packet]) -> None:
        if not self._readable or not packets:
            return
        size = _size_of(packets)
        self._inbox += packets
        self._counted_bytes += size
        self._socket.count_unread(size)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def deliver_end(self, packet: Packet) -> None:
        clean = packet.kind is BodyKind.JSON and packet.json() is True
        self.finish(None if clean else muxrpc.decode_error(self.name, packet))
        self._send_end(muxrpc.CLEAN_END)
        if self._number > 0:  # Its opener may never look again. A handler's return always ends it.
            self._uncount()

    def drop_if_ignored(self) -> None:
        """Data that nobody has ever asked for must not hold up the other streams for good."""
        if self._counted_bytes and not self._ever_read:
            self._inbox = []
            reason = f"{self.name} was sent data that it does not read"
            self.end(reason)
            self._error = NetworkError(reason)

    def finish(self, error: NetworkError | None) -> None:
        self._count_reader(0, 0)
        self.ended, self._error = True, error
        self._on_end(self._number)
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def _take_batch(self) -> list[Packet]:
        """After the end it takes all, since a handler may not get another turn."""
        packets, size = self._inbox, self._counted_bytes
        count = min(MAX_BATCH_PACKETS, len(packets) * BATCH_BYTES // max(size, 1) + 1)
        if count < len(packets) and not self.ended:
            packets, self._inbox = packets[:count], packets[count:]
            size = _size_of(packets)
        else:
            self._inbox = []
        if size:
            self._counted_bytes -= size
            self._socket.count_unread(-size)
        self._count_reader(size, self._kept_bytes)
        return packets

    def _send_end(self, body: bytes) -> None:
        self._socket.reply(self._number, _END_FLAGS, body)

    def _uncount(self) -> None:
        if self._counted_bytes:
            self._socket.count_unread(-self._counted_bytes)
            self._counted_bytes = 0

    def _count_reader(self, taken: int, kept: int) -> None:
        if not self.ended:
            change = taken + kept - self._taken_bytes - self._kept_bytes
            self._taken_bytes, self._kept_bytes = taken, kept
            self._socket.count_served(change)

    async def _wait(self, waiter: asyncio.Future[None]) -> None:
        self._waiters.append(waiter)
        try:
            await waiter
        finally:
            self._waiters.remove(waiter)


def _size_of(packets: list[Packet]) -> int:
    return sum([len(packet.body) for packet in packets]) + PACKET_OVERHEAD_BYTES * len(packets)
