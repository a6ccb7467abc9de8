"""A libp2p peer whose streams a test reads and writes itself."""

import asyncio
from contextlib import asynccontextmanager, suppress

from ebt_node.errors import NetworkError
from ebt_node.netproto.libp2p import identify
from ebt_node.netproto.libp2p.channel import PUBSUB_PROTOCOLS
from ebt_node.netproto.libp2p.limits import TransportLimits
from ebt_node.netproto.libp2p.pipe import Pipe
from ebt_node.netproto.libp2p.protobuf import prefixed
from ebt_node.netproto.libp2p.upgrade import Upgrade
from ebt_node.netproto.libp2p.yamux_socket import YamuxSocket


class RawPeer:
    """It answers identify with `identity`, and queues the pubsub streams that the other opens."""

    def __init__(self, transport, records, identity):
        self.transport, self.records, self.identity = transport, records, identity
        self.pubsub_streams = asyncio.Queue()
        self.socket = YamuxSocket(transport, records, TransportLimits(), name="raw", dialled=True)
        self.socket.on_stream = self._on_stream
        self._tasks = []

    async def open(self, *protocols):
        pipe = Pipe(self.socket, self.socket.muxer.open())
        await pipe.negotiate(protocols or PUBSUB_PROTOCOLS, opener=True)
        return pipe

    async def close(self):
        self.socket.close()
        await self.socket.released.wait()
        await asyncio.gather(*self._tasks)

    def _on_stream(self, stream):
        self._tasks.append(asyncio.create_task(self._serve(Pipe(self.socket, stream))))

    async def _serve(self, pipe):
        with suppress(NetworkError):
            served = (identify.PROTOCOL, *PUBSUB_PROTOCOLS)
            if await pipe.negotiate(served, opener=False) == identify.PROTOCOL:
                pipe.write(prefixed(self.identity))
                pipe.close()
            else:
                self.pubsub_streams.put_nowait(pipe)


@asynccontextmanager
async def raw_peer(address, key, extra_identity=b""):
    """Dials a multiaddr. `extra_identity` is added to its identify message."""
    reader, writer = await asyncio.open_connection(address.host, address.port)
    upgrade = Upgrade(key, dialled=True, expected=address.peer_id)
    writer.write(upgrade.greeting())
    while upgrade.records is None:
        if not (data := await reader.read(1 << 20)):
            writer.close()
            raise NetworkError("the peer hung up in the handshake")
        writer.write(upgrade.receive(data))
    identity = identify.encode_identify(key, PUBSUB_PROTOCOLS, (), address, 1) + extra_identity
    peer = RawPeer(writer.transport, upgrade.records, identity)
    peer.socket.start(upgrade.rest())
    try:
        yield peer
    finally:
        await peer.close()
