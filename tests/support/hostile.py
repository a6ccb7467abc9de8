"""Scripts for peers that misbehave over a real connection."""

import asyncio
import json
import struct
from contextlib import suppress
from typing import NamedTuple

import msgpack
from nacl.signing import SigningKey

from ebt_node import NetworkError
from ebt_node.netproto.ebt import classic, native
from ebt_node.netproto.ebt.frames import Note, Notes, Run
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_address
from ebt_node.netproto.ssb.muxrpc import MAX_PACKET_BYTES, BodyKind
from ebt_node.netproto.ssb.transport import TransportLimits, upgrade
from ebt_node.storage.keys import ids
from tests.support.ssb_wire import BYTES

MIB = 1 << 20
_LIMITS = TransportLimits(handshake_seconds=120)
_CODEC = native.NativeCodec(ids.is_feed_key)


class Scene(NamedTuple):
    # A feed that the node wants, and a large log that it holds.
    wanted: str
    large: str
    # The script's own `MuxrpcSocket`, which `play` fills in.
    socket: object = None


async def play(script, address, scene):
    """Returns the connection, still open unless the node has ended it."""
    peer, transports = parse_address(address), []

    async def open_tcp(protocol):
        loop = asyncio.get_running_loop()
        transports.append((await loop.create_connection(lambda: protocol, peer.host, peer.port))[0])

    key = SigningKey.generate()
    connection = await upgrade(open_tcp, address, peer.key, key, MAIN_NETWORK, _LIMITS)
    connection.start({}, {})
    with suppress(NetworkError):
        await script(connection, scene._replace(socket=transports[0].get_protocol()))
    return connection


def hang_up(connection):
    connection.abort(NetworkError("the script is over"))


def _replicate(connection, notes):
    stream = connection.open(native.METHOD, native.ARGUMENTS)
    stream.send(_CODEC.encode(Notes(notes)), BodyKind.BINARY)
    return stream


def _stop_reading(socket):
    socket.count_unread(2 * _LIMITS.inbox_bytes)


async def lies_about_its_sequence(connection, scene):
    _replicate(connection, {scene.wanted: Note(2**50, False)})


async def sends_forgeries(connection, scene):
    stream = _replicate(connection, {scene.wanted: Note(2**50, False)})
    for first in range(1, 20_000, 1000):
        run = Run(scene.wanted, first, first + 999, [b'{"x":"%s"}' % (b"x" * 300)] * 1000)
        stream.send(_CODEC.encode(run), BodyKind.BINARY)
        await stream.drain()


async def stalls_in_a_packet(connection, scene):
    stream, outbox = _replicate(connection, {}), scene.socket.outbox
    outbox.write(struct.pack(">BIi", BYTES, MAX_PACKET_BYTES, 1))
    for _ in range(4 * 14):
        if not stream.ended:
            outbox.write(bytes(MIB // 4))
            await stream.drain()


async def never_reads(connection, scene):
    _stop_reading(scene.socket)
    _replicate(connection, {scene.large: Note(0, True)})


async def names_unknown_feeds(connection, scene):
    _stop_reading(scene.socket)
    stream = _replicate(connection, {scene.large: Note(0, True)})
    for frame in range(12):
        feeds = (f"{scene.wanted}/{'x' * 40}{frame}-{number}" for number in range(4000))
        notes = dict.fromkeys(feeds, (1, True, b"", 1, 0))
        stream.send([msgpack.packb([0, notes, False])], BodyKind.BINARY)
        await stream.drain()


async def floods_with_streams(connection, scene):
    for _ in range(50):
        for _ in range(100):
            stream = connection.open("gossip.ping", {})
        await stream.drain()


async def parks_large_arguments(connection, scene):
    for _ in range(20):
        await connection.open("gossip.ping", [{}] * 60_000).drain()


async def sends_a_json_bomb(connection, scene):
    stream = connection.open(classic.METHOD, classic.ARGUMENTS)
    bomb = json.dumps({"author": []}).encode().replace(b"[]", b"[" + b"{}," * 5 * MIB + b"{}]")
    stream.send([bomb], BodyKind.JSON)
    await asyncio.sleep(0)
    await stream.drain()


SCRIPTS = (
    lies_about_its_sequence,
    sends_forgeries,
    never_reads,
    names_unknown_feeds,
    floods_with_streams,
    parks_large_arguments,
    sends_a_json_bomb,
)
