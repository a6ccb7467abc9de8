"""Pubsub on one connection: we write only to our stream, and read only the peer's."""

import asyncio
from collections import deque
from collections.abc import Iterable

from ebt_node.errors import InvalidInputError, NetworkError, ProtocolError
from ebt_node.netproto.libp2p.pipe import Pipe
from ebt_node.netproto.libp2p.protobuf import FrameReader, OversizedFrameError, encode_varint
from ebt_node.netproto.libp2p.yamux_socket import YamuxSocket
from ebt_node.netproto.pubsub import Protocol

PUBSUB_PROTOCOLS = (
    Protocol.MESHSUB_1_2,
    Protocol.MESHSUB_1_1,
    Protocol.MESHSUB_1_0,
    Protocol.FLOODSUB,
)
# The most that one `receive` returns, so that a reader of many tiny frames yields to other peers.
MAX_BATCH_FRAMES = 512


class Inbox:
    """The frames on the peer's stream. A new stream replaces the old, whose frames still count."""

    def __init__(self, socket: YamuxSocket) -> None:
        self.changed = asyncio.Event()
        self._socket = socket
        self._sources: deque[tuple[Pipe, FrameReader]] = deque(maxlen=2)

    def attach(self, pipe: Pipe) -> None:
        if self._sources:
            self._sources[-1][0].reset("the peer opened another pubsub stream")
        limits = self._socket.limits
        pipe.stream.window = max(pipe.stream.window, limits.inbox_bytes)
        pipe.stream.on_change = self.changed.set
        self._sources.append((pipe, FrameReader("an RPC", limits.max_rpc_bytes)))
        self.changed.set()

    def take(self) -> list[bytes]:
        frames: list[bytes] = []
        while self._sources:
            pipe, reader = self._sources[0]
            try:
                self._read(pipe, reader, frames)
            except OversizedFrameError as error:
                self._socket.log(f"{error}, and is skipped")
                continue
            except ProtocolError as error:
                self._socket.log(f"its pubsub stream is reset: {error}")
                pipe.reset(str(error))
            if len(frames) == MAX_BATCH_FRAMES or not pipe.stream.ended:
                break
            pipe.close()
            self._sources.popleft()
        self._socket.unfinished_bytes = sum(reader.held_bytes for _, reader in self._sources)
        return frames

    @staticmethod
    def _read(pipe: Pipe, reader: FrameReader, frames: list[bytes]) -> None:
        # The stream is read only when no whole frame is left, so that the window bounds the rest.
        while len(frames) < MAX_BATCH_FRAMES:
            if (frame := reader.next_frame()) is not None:
                frames.append(frame)
            elif data := pipe.take():
                reader.feed(data)
            else:
                return


class Channel:
    """Sends and receives pubsub RPCs. It ends when our stream does, or the connection."""

    def __init__(self, socket: YamuxSocket, inbox: Inbox, pipe: Pipe, protocol: Protocol) -> None:
        self.protocol = protocol
        self._socket = socket
        self._inbox = inbox
        self._pipe = pipe
        pipe.stream.on_change = self._on_change

    @property
    def ended(self) -> bool:
        """The peer never writes to our stream, so it closes its half only to stop reading."""
        return self._pipe.stream.ended

    @property
    def queued_bytes(self) -> int:
        """Sent by us, and not yet taken by the kernel."""
        return self._pipe.stream.queued_bytes + self._socket.unsent_bytes

    async def receive(self) -> list[bytes]:
        """The next batch of RPCs, or [] after a clean end. Cancelling it loses nothing."""
        while True:
            if (turn := self._socket.cpu.turn()) is not None:
                await turn
            if (frames := self._inbox.take()) or self.ended:
                break
            self._inbox.changed.clear()
            await self._inbox.changed.wait()
        if not frames and self._socket.error is not None:
            raise self._socket.error
        if not frames and not self._socket.closed:
            cause = self._pipe.stream.fault or "the peer closed the stream"
            raise NetworkError(f"pubsub has ended: {cause}")
        return frames

    def send(self, frames: Iterable[bytes]) -> None:
        """Queue encoded RPCs. Follow it with `drain`, or drop while `queued_bytes` is high."""
        limits = self._socket.limits
        parts: list[bytes] = []
        for frame in frames:
            if len(frame) > limits.max_rpc_bytes:
                raise InvalidInputError(
                    f"an RPC of {len(frame)} bytes is over the limit of {limits.max_rpc_bytes}"
                )
            parts += (encode_varint(len(frame)), frame)
        if self._socket.closed:
            return
        data = b"".join(parts)
        if self.queued_bytes + len(data) > limits.max_queued_bytes:
            cause = f"the peer reads too slowly: over {limits.max_queued_bytes} bytes wait for it"
            self._socket.abort(NetworkError(cause))
        else:
            self._pipe.write(data)
            self._socket.recount()

    async def drain(self) -> None:
        """Wait for room in the outbox."""
        await self._pipe.drain()

    def close(self) -> None:
        """Give up pubsub, and leave the connection open."""
        self._pipe.reset("pubsub was closed")

    def _on_change(self) -> None:
        self._pipe.wake()
        if self.ended:
            self._inbox.changed.set()
