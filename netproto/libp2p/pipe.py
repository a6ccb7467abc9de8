"""A yamux stream that a task can wait on."""

import asyncio
from collections.abc import Sequence

from ebt_node.errors import NetworkError
from ebt_node.netproto.libp2p.multistream import Negotiation
from ebt_node.netproto.libp2p.yamux import Stream
from ebt_node.netproto.libp2p.yamux_socket import YamuxSocket


class Pipe:
    """Lets a task read and write one yamux stream, and agree on its protocol."""

    def __init__(self, socket: YamuxSocket, stream: Stream) -> None:
        self.stream = stream
        self._socket = socket
        self._changed = asyncio.Event()
        self._early = b""  # What arrived together with the negotiation.
        stream.on_change = self.wake

    def wake(self) -> None:
        self._changed.set()

    def take(self) -> bytes:
        """All that has arrived, with no waiting."""
        data, self._early = self._early + self.stream.read(), b""
        self._socket.flush_soon()
        return data

    async def read(self) -> bytes:
        """All that has arrived, or b"" after a clean end."""
        while True:
            if (turn := self._socket.cpu.turn()) is not None:
                await turn
            if (data := self.take()) or self.stream.ended:
                break
            await self._next_change()
        if not data and self.stream.fault is not None:
            raise NetworkError(self.stream.fault)
        return data

    async def read_more(self) -> bytes:
        """Like `read`, where the end would come too early."""
        if data := await self.read():
            return data
        raise NetworkError("the peer ended a stream before it had answered")

    def write(self, data: bytes) -> None:
        self.stream.write(data)
        self._socket.flush_soon()

    async def drain(self) -> None:
        """Wait for room. A peer that takes nothing for too long loses the connection."""
        limits = self._socket.limits
        while self.stream.queued_bytes > limits.outbox_bytes:
            sent = self.stream.sent_bytes
            try:
                async with asyncio.timeout(limits.stalled_seconds):
                    while self.stream.sent_bytes == sent and self.stream.fault is None:
                        await self._next_change()
            except TimeoutError:
                cause = f"the peer has read nothing for {limits.stalled_seconds:g} s"
                self._socket.abort(NetworkError(cause))

    async def negotiate(self, protocols: Sequence[str], *, opener: bool) -> str:
        negotiation = Negotiation(protocols, opener=opener)
        self.write(negotiation.greeting())
        while negotiation.agreed is None:
            self.write(negotiation.receive(await self.read_more()))
        self._early = negotiation.rest()
        return negotiation.agreed

    def close(self) -> None:
        self.stream.close()
        self._socket.flush_soon()

    def reset(self, fault: str) -> None:
        self.stream.reset(fault)
        self._socket.flush_soon()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
