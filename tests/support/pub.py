"""Peers for the tests of the pub: a JavaScript one without EBT, and scripted ones."""

import asyncio
import contextlib
import hashlib

from ebt_node import NotFoundError
from ebt_node.netproto.ssb import transport
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_address
from ebt_node.netproto.ssb.blobs import blob_id
from ebt_node.netproto.ssb.history import decode_request
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.storage.keys.identity import Identity
from tests.support.nodes import PATIENCE_SECONDS, eventually
from tests.support.npm import peer_folder
from tests.support.ssb_peer import Child


class LegacyPeer(Child):
    """ssb-db, ssb-replicate, ssb-invite and ssb-blobs. `prefix` runs it in a namespace."""

    def __init__(self, folder, *flags, prefix=()):
        script = peer_folder("ssb-legacy") / "legacy-peer.js"
        super().__init__(*prefix, "node", "--no-deprecation", script, "--dir", folder, *flags)


@contextlib.asynccontextmanager
async def visiting(address, identity=None, calls=None, streams=None):
    """A bare connection, which serves only what it is given. `address` may be an invite."""
    key = (identity or Identity.generate()).signing_key
    connection = await transport.dial(parse_address(address), key, MAIN_NETWORK)
    connection.start(calls or {}, streams or {})
    try:
        yield connection
    finally:
        connection.close()
        await connection.wait_closed()


async def take(stream, count=None):
    """The packets up to the stream's end, or at least `count` of them."""
    packets = []
    async with asyncio.timeout(PATIENCE_SECONDS):
        while (count is None or len(packets) < count) and (more := await stream.receive()):
            packets += more
    return packets


async def source(connection, method, *arguments):
    return await take(connection.open(method, *arguments, kind="source"))


def history_of(records):
    """A `createHistoryStream` handler for a peer that holds these records, and gets no more."""

    async def serve(stream, arguments):
        asked = decode_request(arguments)
        held = [one.body for one in records if one.feed == asked.feed and one.last >= asked.start]
        stream.send(held[: asked.limit], BodyKind.JSON)
        if asked.live:
            await stream.wait_ended()

    return serve


def id_of(data):
    return blob_id(hashlib.sha256(data).digest())


async def holds_blob(node, data):
    with contextlib.suppress(NotFoundError):
        return await node.get_blob(id_of(data), timeout=0) == data
    return False


async def eventually_held(node, data):
    """Without asking for it."""
    await eventually(lambda: holds_blob(node, data))
