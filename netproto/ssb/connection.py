"""An authenticated, encrypted muxrpc connection with one peer."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from ebt_node.errors import NetworkError
from ebt_node.netproto.peer_connection import PeerConnection
from ebt_node.netproto.sockets import set_option
from ebt_node.netproto.ssb import handshake
from ebt_node.netproto.ssb.address import feed_id
from ebt_node.netproto.ssb.boxstream import LARGE_FRAME_BYTES
from ebt_node.netproto.ssb.calls import CallHandler, Calls, StreamHandler
from ebt_node.netproto.ssb.limits import TransportLimits
from ebt_node.netproto.ssb.muxrpc_socket import MuxrpcSocket
from ebt_node.netproto.ssb.stream import Stream

__all__ = ["CallHandler", "Connection", "StreamHandler"]

# The callee accepts large frames from then on, and answers with their size.
LARGE_FRAMES = "ebtNode.largeFrames"

_CLIENT_BYTES = handshake.HELLO_BYTES + handshake.CLIENT_PROOF_BYTES
_SERVER_BYTES = handshake.HELLO_BYTES + handshake.SERVER_PROOF_BYTES


class Connection(PeerConnection[MuxrpcSocket]):
    """Makes and serves calls and streams with one SSB peer. Nothing is read before `start`."""

    def __init__(
        self,
        transport: asyncio.Transport,
        session: handshake.Session,
        limits: TransportLimits,
        *,
        remote_host: str,
        dialled: bool,
    ) -> None:
        self.remote_key = session.remote_key
        self.remote_id = feed_id(session.remote_key)
        self.remote_host = remote_host
        self.dialled = dialled
        self._transport = transport
        self._socket = MuxrpcSocket(transport, session, limits)
        self._calls = self._socket.owner = Calls(self._socket)

    @property
    def bytes_in(self) -> int:
        return self._socket.bytes_in + (_SERVER_BYTES if self.dialled else _CLIENT_BYTES)

    @property
    def bytes_out(self) -> int:
        return self._socket.outbox.written + (_CLIENT_BYTES if self.dialled else _SERVER_BYTES)

    @property
    def queued_bytes(self) -> int:
        """Sent by us, and not yet taken by the kernel."""
        return self._socket.outbox.size

    def start(self, calls: Mapping[str, CallHandler], streams: Mapping[str, StreamHandler]) -> None:
        """Serve these dotted names. Each handler runs in a task, cancelled when we close."""
        self._calls.call_handlers, self._calls.stream_handlers = calls, streams
        self._socket.start()

    def allow_calls(self, count: int) -> None:
        """Serve so many calls at once, in place of the limit for peers."""
        self._calls.max_calls = count

    async def call(self, name: str, *args: object) -> Any:
        """The peer's answer: bytes, text or parsed JSON. Raises RemoteError if it is an error."""
        return await self._calls.call(name, args)

    def open(
        self, name: str, *args: object, kind: Literal["duplex", "source", "sink"] = "duplex"
    ) -> Stream:
        """Read the stream to its end, or end it: unread packets hold up the whole connection."""
        return self._calls.open(name, args, kind)

    async def accept_large_frames(self, _: list[Any]) -> int:
        """The handler of `LARGE_FRAMES`."""
        self._socket.unboxer.max_frame_bytes = LARGE_FRAME_BYTES
        return LARGE_FRAME_BYTES

    async def offer_large_frames(self) -> None:
        """Send large frames from now on, if the peer agrees."""
        with suppress(NetworkError):
            if await self.call(LARGE_FRAMES) == LARGE_FRAME_BYTES:
                self._socket.boxer.max_frame_bytes = LARGE_FRAME_BYTES

    def close(self, error: NetworkError | None = None) -> None:
        """Send what is queued, and say goodbye. `error` is for our side; the peer is not told."""
        self._socket.close(error)

    def require_acks_within(self, seconds: float) -> None:
        """Have the kernel end it when TCP acknowledges nothing that we send for this long."""
        set_option(self._transport, socket.IPPROTO_TCP, "TCP_USER_TIMEOUT", round(seconds * 1000))

    def ack_at_once(self) -> None:
        """A JavaScript peer holds a small write until its last is acknowledged, 40 ms later."""
        self._socket.acks_at_once = True

    async def wait_closed(self) -> None:
        """Wait until the socket is released and the handlers have finished."""
        await self._socket.released.wait()
        if tasks := self._calls.tasks - {asyncio.current_task()}:
            await asyncio.wait(tasks)
