"""Topics between real nodes, for tests."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

from nacl.signing import SigningKey

from ebt_node.netproto.libp2p import transport
from ebt_node.netproto.libp2p.channel import PUBSUB_PROTOCOLS
from ebt_node.netproto.libp2p.keys import format_peer_id, key_name, parse_peer_id
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.rpc import decode_rpc, encode_rpc
from ebt_node.netproto.libp2p.signing import Signer
from ebt_node.netproto.pubsub import Rpc
from ebt_node.node.node import services_of
from tests.support.nodes import PATIENCE_SECONDS

LOOPBACK = "127.0.0.1:0"
NO_MESH = dict.fromkeys(("d", "d_low", "d_high", "d_score", "d_out"), 0) | {"flood_publish": False}


def peer_id(node):
    return node.libp2p_address.rpartition("/")[2]


def sender_name(peer):
    """What an event calls a libp2p peer."""
    return key_name(parse_peer_id(peer.id))


def pubsub_of(node):
    return services_of(node).pubsub


def topics(**table):
    """The `settings` of a node with this `[topics]` table."""
    return {"topics": table}


def links(node, topic="chat"):
    """The eager peers and the lazy peers."""
    found = [info for info in pubsub_of(node).describe() if info.topic == topic]
    return (set(found[0].eager), set(found[0].lazy)) if found else (set(), set())


async def until_topics(node, ready):
    """Wait for a condition that can change only when the node's routers act."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        await pubsub_of(node).changed.until(ready)


async def meshed(node, count=1, topic="chat"):
    await until_topics(node, lambda: len(links(node, topic)[0]) >= count)


async def take(subscription, count=1):
    async with asyncio.timeout(PATIENCE_SECONDS):
        return [await anext(subscription) for _ in range(count)]


async def heard(subscription, count=1):
    return [event.data for event in await take(subscription, count)]


class ScriptedPeer:
    """A libp2p peer that says only what a test tells it to."""

    def __init__(self, key, connection, channel):
        self.connection, self.channel = connection, channel
        self.signer = Signer(key, 1 << 60)
        self.id = format_peer_id(self.signer.peer_id)
        self._rpcs = []

    def send(self, *messages, **parts):
        self.channel.send([encode_rpc(Rpc(messages=messages, **parts))])

    async def hear(self, wanted):
        """The first RPC from now on for which `wanted` holds."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                if not self._rpcs:
                    self._rpcs = list(map(decode_rpc, await self.channel.receive()))
                if wanted(rpc := self._rpcs.pop(0)):
                    return rpc


@asynccontextmanager
async def scripted_peer(node, *, pubsub=True):
    key, address = SigningKey.generate(), Multiaddr.parse(node.libp2p_address)
    connection = await transport.dial(replace(address, host="127.0.0.1"), key)
    try:
        connection.start(PUBSUB_PROTOCOLS if pubsub else ())
        yield ScriptedPeer(key, connection, await connection.open_pubsub() if pubsub else None)
    finally:
        connection.close()
        await connection.wait_closed()
