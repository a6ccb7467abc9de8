"""One way to send and receive a protocol's packets, whichever transport carries them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol, TypeVar

from ebt_node.errors import NetworkError, ProtocolError
from ebt_node.netproto.libp2p.dialects import Dialect
from ebt_node.netproto.libp2p.limits import MAX_LOGGED_FAULTS
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.netproto.ssb.stream import BodyKind, Packet, Stream
from ebt_node.node.peers.peer import Peer
from ebt_node.node.runtime import log

# With this much queued for a peer, `broadcast` waits; and with this much, messages are dropped.
CROWDED_BYTES = 512 << 10
MAX_QUEUED_BYTES = 16 << 20
# One stuck party cannot drag a wait out for longer.
PATIENCE_SECONDS = 5.0

Frame = TypeVar("Frame")


class Backpressure:
    """Waits while a queue is full. After one wait in vain, it waits no more until that ends."""

    def __init__(self, is_full: Callable[[], bool], drain: Callable[[], Awaitable[object]]) -> None:
        self._is_full = is_full
        self._drain = drain
        self._exhausted = False

    def should_wait(self) -> bool:
        if self._is_full():
            return not self._exhausted
        self._exhausted = False
        return False

    async def wait(self) -> None:
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._drain()
        except TimeoutError:
            self._exhausted = True


class Channel(Protocol):
    """A stream of packets, in both directions."""

    @property
    def queued_bytes(self) -> int: ...

    async def receive(self) -> list[bytes]:
        """The next packets, or [] after a clean end."""

    def send(self, frames: Iterable[bytes]) -> None: ...

    async def drain(self) -> None: ...

    def close(self) -> None: ...


class SsbChannel:
    """A muxrpc stream as a `Channel`."""

    def __init__(self, connection: Connection, stream: Stream, heard: Iterable[Packet] = ()):
        self._connection = connection
        self._stream = stream
        self._heard = list(heard)

    @property
    def queued_bytes(self) -> int:
        return self._connection.queued_bytes

    async def receive(self) -> list[bytes]:
        packets, self._heard = self._heard, []
        return [packet.body for packet in packets or await self._stream.receive()]

    def send(self, frames: Iterable[bytes]) -> None:
        self._stream.send(frames, BodyKind.BINARY)

    async def drain(self) -> None:
        await self._stream.drain()

    def close(self) -> None:
        self._stream.end()


class Wire:
    """Carries one protocol's packets to and from one peer."""

    def __init__(self, peer: Peer, channel: Channel, dialect: Dialect | None = None) -> None:
        self._peer = peer
        self.is_ssb = isinstance(channel, SsbChannel)
        # A feed id on an SSB connection, and a peer id on a libp2p one.
        self.peer = peer.id
        # The name under which it is blocked.
        self.name = peer.id if self.is_ssb else peer.key
        self.host = peer.connection.remote_host
        # Whatever reads the wire runs through this, which charges the peer for the CPU time.
        self.metered = peer.connection.metered
        self.channel = channel
        self.dialect = dialect
        self.outbox = Backpressure(lambda: channel.queued_bytes > CROWDED_BYTES, channel.drain)
        self._faults = 0

    @property
    def is_jammed(self) -> bool:
        return self.channel.queued_bytes > MAX_QUEUED_BYTES

    def count(self, received: int = 0, sent: int = 0) -> None:
        """An SSB peer's figures are of feeds, and a libp2p peer's of topic messages."""
        if not self.is_ssb:
            self._peer.received += received
            self._peer.sent += sent

    async def receive(self) -> list[bytes]:
        """The next packets, or [] after the end."""
        try:
            return await self.channel.receive()
        except NetworkError:
            return []

    def send(self, packets: list[bytes]) -> bool:
        try:
            self.channel.send(packets)
        except ValueError as error:  # It is over the transport's limit, or the peer's.
            self.log(f"a frame was not sent: {error}")
            return False
        return True

    def decode(self, decode: Callable[[bytes], Frame | None], packets: list[bytes]) -> list[Frame]:
        """A malformed packet costs only itself."""
        frames = []
        for packet in packets:
            try:
                if (frame := decode(packet)) is not None:
                    frames.append(frame)
            except ProtocolError as error:
                self.log(f"a frame is skipped: {error}")
        return frames

    def log(self, fault: str) -> None:
        self._faults += 1
        level = logging.INFO if self._faults <= MAX_LOGGED_FAULTS else logging.DEBUG
        log.log(level, "%s: %s", self.peer, fault)
