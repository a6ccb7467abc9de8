"""The transport against the real JavaScript stack, whichever side dials."""

import asyncio
import base64
import json
from dataclasses import replace

import pytest

from ebt_node.errors import NetworkError, RemoteError
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_address
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.netproto.ssb.transport import dial
from tests.support.ssb_peer import SsbPeer, SsbPeerError, make_corpus
from tests.support.ssb_wire import CLIENT_KEY, SERVER_KEY, Server

pytestmark = pytest.mark.interop

EBT = {"version": 3, "format": "classic"}


@pytest.fixture
async def js(tmp_path):
    async with SsbPeer(tmp_path / "js") as peer:
        yield peer


async def connect(js):
    connection = await dial(parse_address(js.address), CLIENT_KEY, MAIN_NETWORK)
    connection.start({}, {})
    return connection


async def take(stream, count):
    values = []
    while len(values) < count:
        values += [packet.json() for packet in await stream.receive()]
    return values


async def test_we_dial_call_and_replicate(js):
    posted = await js.call("publish", content={"type": "post", "text": "é😀" * 2000})
    connection = await connect(js)
    assert connection.remote_id == js.id
    with pytest.raises(RemoteError, match="method:no,such is not in list of allowed methods"):
        await connection.call("no.such")
    with pytest.raises(RemoteError, match=r"expected ebt.replicate\(\{version: 3\}\)"):
        await connection.open("ebt.replicate", {"version": 2}).receive()
    assert await connection.call("ebt.clock") == {js.id: 1}

    stream = connection.open("ebt.replicate", EBT)
    assert await take(stream, 1) == [{js.id: 2}]
    stream.send_json({js.id: 0})
    assert await take(stream, 1) == [posted["value"]]

    # Before the goodbye, which the peer may hang up on without reading it all.
    stats = await js.call("stats")
    assert (stats["bytes_in"], stats["bytes_out"]) == (connection.bytes_out, connection.bytes_in)
    connection.close()
    await connection.wait_closed()


async def test_it_dials_and_stores_what_we_send(js, tmp_path):
    lines = make_corpus(tmp_path / "corpus.ndjson", 1, 300).read_bytes().splitlines()
    messages = [json.loads(line)["value"] for line in lines]
    feed, seen = messages[0]["author"], []

    async def replicate(stream, args):
        stream.send_json({feed: 2 * 300 + 1})
        seen.extend([args, (await take(stream, 1))[0][feed]])
        stream.send([json.dumps(message).encode() for message in messages], BodyKind.JSON)
        await stream.wait_ended()

    await js.call("request", feed=feed)
    async with Server(streams={"ebt.replicate": replicate}) as server:
        assert (await js.call("connect", address=str(server.address)))["peer"] == server.address.id
        connection = await server.accepted.get()
        await js.call("wait", feed=feed, seq=300, timeout_ms=60_000)
        assert seen == [[EBT], 0]
        assert await connection.call("ebt.clock") == {feed: 300}
        await js.call("disconnect")
        await connection.wait_closed()
        assert (connection.remote_id, connection.error) == (js.id, None)


async def test_it_stays_connected_when_we_lack_the_method_that_it_calls(js):
    async with Server() as server:
        await js.call("connect", address=str(server.address))
        connection = await server.accepted.get()
        assert await asyncio.gather(*(connection.call("ebt.clock") for _ in range(2))) == [{}, {}]
        assert (await js.call("stats"))["connections"] == 1


async def test_a_wrong_key_fails_either_way(js):
    address = parse_address(js.address)
    with pytest.raises(NetworkError, match="another key than the address says"):
        await dial(replace(address, key=bytes(SERVER_KEY.verify_key)), CLIENT_KEY, MAIN_NETWORK)
    async with Server() as server:
        wrong = replace(server.address, key=bytes(CLIENT_KEY.verify_key))
        with pytest.raises(SsbPeerError, match="shs"):
            await js.call("connect", address=str(wrong))
        assert server.accepted.empty()


async def test_a_wrong_network_fails_either_way(tmp_path):
    caps = base64.b64encode(b"n" * 32).decode()
    async with SsbPeer(tmp_path, "--caps", caps) as js, Server() as server:
        with pytest.raises(NetworkError, match="on another network"):
            await connect(js)
        with pytest.raises(SsbPeerError, match="shs"):
            await js.call("connect", address=str(server.address))
        assert server.accepted.empty()
