"""An authenticated, encrypted libp2p connection with one peer."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from nacl.signing import SigningKey

from ebt_node.errors import NetworkError, ProtocolError
from ebt_node.netproto.libp2p import identify
from ebt_node.netproto.libp2p.channel import PUBSUB_PROTOCOLS, Channel, Inbox
from ebt_node.netproto.libp2p.keys import format_peer_id
from ebt_node.netproto.libp2p.limits import TransportLimits
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.pipe import Pipe
from ebt_node.netproto.libp2p.protobuf import FrameReader, prefixed
from ebt_node.netproto.libp2p.upgrade import Upgrade
from ebt_node.netproto.libp2p.yamux import Stream
from ebt_node.netproto.libp2p.yamux_socket import YamuxSocket
from ebt_node.netproto.peer_connection import PeerConnection
from ebt_node.netproto.pubsub import Protocol

__all__ = ["PUBSUB_PROTOCOLS", "Channel", "Connection"]

PING_PROTOCOL = "/ipfs/ping/1.0.0"
_PING_BYTES = 32


class Connection(PeerConnection[YamuxSocket]):
    """Speaks identify, ping and pubsub with one libp2p peer. Nothing is read before `start`."""

    def __init__(
        self,
        transport: asyncio.Transport,
        upgrade: Upgrade,
        signing_key: SigningKey,
        limits: TransportLimits,
        *,
        remote: Multiaddr,
        dialled: bool,
    ) -> None:
        assert upgrade.records is not None
        self.remote_peer = upgrade.peer_id
        self.remote_id = format_peer_id(upgrade.peer_id)
        self.remote_host = remote.host
        self.local_host: str = transport.get_extra_info("sockname")[0].removeprefix("::ffff:")
        self.dialled = dialled
        self._remote = remote
        self._signing_key = signing_key
        self._early = upgrade.rest()
        self._socket = YamuxSocket(
            transport, upgrade.records, limits, name=self.remote_id, dialled=dialled
        )
        self._socket.bytes_in, self._socket.bytes_out = upgrade.bytes_in, upgrade.bytes_out
        self._socket.on_stream = self._on_stream
        self._inbox = Inbox(self._socket)
        self._tasks: set[asyncio.Task[None]] = set()
        self._pubsub: Sequence[Protocol] = ()
        self._served: Sequence[str] = ()
        self._identity = b""

    @property
    def bytes_in(self) -> int:
        return self._socket.bytes_in

    @property
    def bytes_out(self) -> int:
        return self._socket.bytes_out

    def start(
        self, protocols: Sequence[Protocol] = PUBSUB_PROTOCOLS, addresses: Sequence[Multiaddr] = ()
    ) -> None:
        """Serve identify, ping and these pubsub protocols, best first. `addresses` are ours."""
        self._pubsub = protocols
        self._served = (identify.PROTOCOL, PING_PROTOCOL, *protocols)
        self._identity = identify.encode_identify(
            self._signing_key, self._served, addresses, self._remote, time.time_ns()
        )
        early, self._early = self._early, b""
        self._socket.start(early)

    async def open_pubsub(self) -> Channel:
        """Raises NoCommonProtocolError, and leaves the connection open, if the peer has none."""
        async with self._open("pubsub") as pipe:
            agreed = await pipe.negotiate(self._pubsub, opener=True)
        return Channel(self._socket, self._inbox, pipe, Protocol(agreed))

    async def identify(self) -> identify.Identify:
        """Ask the peer for its protocols, its addresses and its signed record."""
        async with self._open("identify") as pipe:
            await pipe.negotiate([identify.PROTOCOL], opener=True)
            pipe.close()
            # Go sends a long answer in parts, and joining protobuf messages merges them.
            reader, size = FrameReader("an identify answer", identify.MAX_IDENTIFY_BYTES), 0
            while data := await pipe.read():
                size += len(data)
                if size > identify.MAX_IDENTIFY_BYTES:
                    limit = identify.MAX_IDENTIFY_BYTES
                    raise ProtocolError(f"an identify answer is over the limit of {limit} bytes")
                reader.feed(data)
            answer = b"".join(iter(reader.next_frame, None))
            if not answer or reader.rest():
                raise ProtocolError("an identify answer is cut short")
            return identify.decode_identify(answer, self.remote_peer)

    async def ping(self) -> float:
        """The round trip, in seconds."""
        async with self._open("ping") as pipe:
            await pipe.negotiate([PING_PROTOCOL], opener=True)
            sent, echo, began = os.urandom(_PING_BYTES), b"", time.perf_counter()
            pipe.write(sent)
            while len(echo) < _PING_BYTES:
                echo += await pipe.read_more()
            if echo != sent:
                raise ProtocolError("the peer answered a ping with other bytes")
            seconds = time.perf_counter() - began
            await self._finish(pipe)
            return seconds

    def close(self, error: NetworkError | None = None) -> None:
        """Say goodbye: after what is queued, or at once if there is an error."""
        self._socket.close(error)

    def probe(self) -> None:
        """Send yamux's own ping, which every peer answers. The answer shows in `bytes_in`."""
        self._socket.muxer.ping()
        self._socket.flush_soon()

    async def wait_closed(self) -> None:
        """Wait until the socket is released and the handlers have finished."""
        await self._socket.released.wait()
        if self._tasks:
            await asyncio.wait(self._tasks)

    @asynccontextmanager
    async def _open(self, purpose: str) -> AsyncIterator[Pipe]:
        if self.closed:
            raise self.error or NetworkError("the connection is closed")
        pipe = Pipe(self._socket, self._socket.muxer.open())
        async with self._guard(pipe, purpose, self._socket.limits.stream_seconds):
            yield pipe

    @asynccontextmanager
    async def _guard(self, pipe: Pipe, purpose: str, seconds: float) -> AsyncIterator[None]:
        """Whatever goes wrong in here costs this one stream."""
        try:
            try:
                async with asyncio.timeout(seconds):
                    yield
            except TimeoutError:
                raise NetworkError(f"the peer did not answer in {seconds:g} s") from None
        except BaseException as error:
            # A reset that is not ours is routine, or has been logged already.
            if isinstance(error, NetworkError) and pipe.stream.fault is None:
                self._socket.log(f"{purpose} failed: {error}")
            pipe.reset(str(error))
            raise

    def _on_stream(self, stream: Stream) -> None:
        task = asyncio.create_task(self.metered(self._serve(Pipe(self._socket, stream))))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, pipe: Pipe) -> None:
        with suppress(NetworkError):
            async with self._guard(pipe, "a stream it opened", self._socket.limits.stream_seconds):
                protocol = await pipe.negotiate(self._served, opener=False)
                if protocol == identify.PROTOCOL:
                    pipe.write(prefixed(self._identity))
                    await self._finish(pipe)
            if protocol == PING_PROTOCOL:
                await self._echo(pipe)
            elif protocol in self._pubsub:
                self._inbox.attach(pipe)

    async def _echo(self, pipe: Pipe) -> None:
        while True:
            async with self._guard(pipe, "its ping", self._socket.limits.idle_seconds):
                if not (data := await pipe.read()):
                    return pipe.close()
                pipe.write(data)
                await pipe.drain()

    @staticmethod
    async def _finish(pipe: Pipe) -> None:
        """Close our half and wait for the peer's, so that the stream is forgotten."""
        pipe.close()
        with suppress(NetworkError):
            while await pipe.read():
                pass
