"""Nodes that meet in a room, and bare connections that make a room's calls by hand."""

import asyncio
import os
from contextlib import asynccontextmanager

from nacl.signing import SigningKey

from ebt_node.netproto.ssb import rooms
from ebt_node.netproto.ssb.address import MAIN_NETWORK, feed_id, parse_address
from ebt_node.netproto.ssb.room_address import RoomAddress
from ebt_node.netproto.ssb.transport import dial
from ebt_node.node.node import services_of


def invite_of(room):
    """A room's open invite."""
    return str(RoomAddress(parse_address(room.address)))


def tunnel(room, target):
    return f"tunnel:{room.id}:{target.id}~shs:{target.id[1:45]}"


def through(node, other):
    """The id of the room through which these two are connected, "direct", or None."""
    peer = services_of(node).manager.connected(other.id)
    return peer and (peer.through_room or "direct")


async def attendant(nodes, room, /, name=None, **options):
    """A node that listens nowhere, and uses the room for tunnels alone."""
    node = await nodes.start(name, **{"listen": None} | options)
    await node.connect(invite_of(room))
    return node


class Caller:
    """`tunnels` gets the stream and the request of each tunnel that the room opens to it."""

    def __init__(self, connection, key):
        self.connection, self.id = connection, feed_id(bytes(key.verify_key))
        self.tunnels = asyncio.Queue()
        connection.start({}, {rooms.CONNECT: self._take})

    def tunnel_to(self, target, **more):
        request = {"portal": self.connection.remote_id, "target": target.id}
        return self.connection.open(rooms.CONNECT, request | more)

    async def _take(self, stream, arguments):
        self.tunnels.put_nowait((stream, arguments[0]))
        await stream.wait_ended()


@asynccontextmanager
async def caller_at(address, *, announce=True):
    key = SigningKey(os.urandom(32))
    caller = Caller(await dial(parse_address(address), key, MAIN_NETWORK), key)
    try:
        if announce:
            await caller.connection.call(rooms.ANNOUNCE)
        yield caller
    finally:
        caller.connection.abort(ConnectionError("the test is over"))
        await caller.connection.wait_closed()


async def news(stream):
    return [packet.json() for packet in await stream.receive()]
