"""A scripted libp2p peer that reads no more than rust-libp2p or go-libp2p-pubsub does."""

import asyncio
from contextlib import asynccontextmanager
from typing import NamedTuple

from nacl.signing import SigningKey

from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.protobuf import FrameReader, bytes_field, prefixed
from ebt_node.netproto.libp2p.rpc import decode_rpc, encode_rpc
from ebt_node.netproto.libp2p.signing import Signer
from ebt_node.netproto.pubsub import Rpc
from tests.support.nodes import PATIENCE_SECONDS
from tests.support.raw_libp2p import raw_peer


class Limits(NamedTuple):
    frame_bytes: int
    control_bytes: int
    messages: int


RUST = Limits(65_536, 16_384, 500)
GO = Limits(1 << 20, 1 << 20, 1 << 20)


class StrictPeer:
    """At a frame over its limits, it closes its half of the node's stream and reads no more."""

    def __init__(self, raw, sending, key, limits):
        self.socket = raw.socket
        self.signer = Signer(key, 1 << 60)
        self.refused_frames = 0
        self._limits = limits
        self._streams = raw.pubsub_streams
        self._sending = sending
        self._pipe = self._frames = None

    def send(self, *messages, **parts):
        self._sending.write(prefixed(encode_rpc(Rpc(messages=messages, **parts))))

    def end_stream(self, how="close"):
        self._pipe.close() if how == "close" else self._pipe.reset("a test")
        self._pipe = None

    async def hear(self, wanted):
        """The first RPC from now on for which `wanted` holds."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                frame = await self._next_frame()
                if not self._fits(frame, rpc := decode_rpc(frame)):
                    self.refused_frames += 1
                    self.end_stream()
                elif wanted(rpc):
                    return rpc

    async def _next_frame(self):
        if self._pipe is None:
            self._pipe, self._frames = await self._streams.get(), FrameReader("an RPC", 4 << 20)
        while (frame := self._frames.next_frame()) is None:
            self._frames.feed(await self._pipe.read_more())
        return frame

    def _fits(self, frame, rpc):
        control = encode_rpc(Rpc(rpc.subscriptions, (), rpc.control))
        sizes = len(frame), len(control), len(rpc.messages)
        return all(size <= limit for size, limit in zip(sizes, self._limits, strict=True))


@asynccontextmanager
async def strict_peer(node, limits=RUST):
    key, agent = SigningKey.generate(), bytes_field(6, b"an app")  # The last agent named counts.
    async with raw_peer(Multiaddr.parse(node.libp2p_address), key, agent) as raw:
        yield StrictPeer(raw, await raw.open(), key, limits)
