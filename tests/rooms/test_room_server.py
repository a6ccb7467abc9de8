"""The calls of our room, made by hand, and what a slow tunnel costs it."""

import asyncio
import gc
from contextlib import AsyncExitStack

import pytest

from ebt_node import NetworkError
from ebt_node.netproto.ssb import rooms, tunnel
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.node.node import services_of
from ebt_node.node.rooms import server
from tests.support.nodes import eventually, holds, post
from tests.support.rooms import attendant, caller_at, news, through

PIECE = bytes(64 << 10)


@pytest.fixture
async def room(nodes):
    return await nodes.start(room=True, external="room.example.org:1")


@pytest.fixture
async def callers(room):
    address = str(services_of(room).tcp.addresses()[0]).replace(
        "room.example.org:1", f"127.0.0.1:{services_of(room).tcp.bound[1]}"
    )
    async with AsyncExitStack() as stack:

        async def some(count, **options):
            return [
                await stack.enter_async_context(caller_at(address, **options)) for _ in range(count)
            ]

        yield some


def backlogs():
    return [one for one in gc.get_objects() if isinstance(one, tunnel.Backlog) and one.held_bytes]


async def flood(stream):
    """Sends until the stream ends, and returns how much."""
    sent = 0
    while not stream.ended:
        stream.send([PIECE], BodyKind.BINARY)
        sent += len(PIECE)
        await stream.drain()
        await asyncio.sleep(0)
    return sent


async def test_it_says_that_it_is_a_room_of_both_kinds(callers):
    (ann,) = await callers(1, announce=False)
    said = {
        "name": "room.example.org",
        "membership": True,
        "features": ["tunnel", "room2", "room1"],
    }
    assert await ann.connection.call(rooms.METADATA) == said
    assert await ann.connection.call(rooms.IS_ROOM) == said
    assert await ann.connection.call(rooms.PING) > 1.7e12
    manifest = await ann.connection.call("manifest")
    assert manifest["room"] == {"attendants": "source", "metadata": "async"}
    assert (manifest["tunnel"]["endpoints"], manifest["tunnel"]["connect"]) == ("source", "duplex")


async def test_both_lists_follow_who_comes_and_goes(callers):
    ann, bob, cat = await callers(3, announce=False)
    changes = ann.connection.open(rooms.ATTENDANTS, kind="source")
    assert await news(changes) == [{"type": "state", "ids": [ann.id]}]
    whole = bob.connection.open(rooms.ENDPOINTS, kind="source")
    assert await news(whole) == [[ann.id, bob.id]]
    assert await news(changes) == [{"type": "joined", "id": bob.id}]
    for method, kind, there in ((rooms.ANNOUNCE, "joined", [cat.id]), (rooms.LEAVE, "left", [])):
        await cat.connection.call(method)
        assert await news(changes) == [{"type": kind, "id": cat.id}]
        assert await news(whole) == [[ann.id, bob.id, *there]]
    bob.connection.close()
    assert await news(changes) == [{"type": "left", "id": bob.id}]
    again = ann.connection.open(rooms.ATTENDANTS, kind="source")
    assert (await news(again), await news(changes)) == ([{"type": "state", "ids": [ann.id]}], [])


async def test_a_tunnel_carries_bytes_and_the_rooms_own_word_for_its_origin(callers, room):
    ann, bob = await callers(2)
    near = ann.tunnel_to(bob, origin=room.id, instance=0)
    near.send([b"hel", b"lo"], BodyKind.BINARY)
    far, request = await bob.tunnels.get()
    assert request == {"target": bob.id, "portal": room.id, "origin": ann.id}
    assert b"".join(packet.body for packet in await far.receive()) == b"hello"
    far.send([b"last words"], BodyKind.BINARY)
    bob.connection.close()
    assert [packet.body for packet in await near.receive()] == [b"last words"]
    assert await near.receive() == []


async def test_a_tunnel_that_cannot_be_is_refused_with_the_cause(callers, room, monkeypatch):
    monkeypatch.setattr(server, "MAX_TUNNELS", 5)
    (ann, bob, cat), (absent,) = await callers(3), await callers(1, announce=False)
    kept = [ann.tunnel_to(bob) for _ in range(server.MAX_TUNNELS_TO_ONE)]
    for stream, cause in (
        (ann.tunnel_to(absent), "could not connect to: @"),
        (ann.tunnel_to(room), "could not connect to: @"),
        (ann.tunnel_to(ann), "to itself"),
        (ann.tunnel_to(cat, portal=bob.id), "another room"),
        (ann.connection.open(rooms.CONNECT, {"target": [1]}), "expected tunnel.connect"),
        (ann.connection.open(rooms.CONNECT), "expected tunnel.connect"),
        (ann.tunnel_to(bob), "too many tunnels"),
        ([ann.tunnel_to(cat), ann.tunnel_to(cat)][1], "too many tunnels"),
    ):
        with pytest.raises(NetworkError, match=cause):
            await stream.receive()
    kept[0].end()
    await eventually(lambda: services_of(room).rooms.server._opened.total() == 8)
    ann.tunnel_to(cat)
    await eventually(lambda: cat.tunnels.qsize() == 2)


async def test_a_tunnel_that_is_not_read_is_bounded_and_ends_before_it_stalls_another(
    callers, monkeypatch
):
    monkeypatch.setattr(tunnel, "STALL_SECONDS", 0.2)
    ann, slow, quick = await callers(3)
    to_quick, to_slow = ann.tunnel_to(quick), ann.tunnel_to(slow)
    (at_quick, _), (at_slow, _) = await quick.tunnels.get(), await slow.tunnels.get()
    sent = await flood(to_slow)
    with pytest.raises(NetworkError, match="read too slowly"):
        await to_slow.receive()
    (held,) = backlogs()
    assert tunnel.MAX_HELD_BYTES // 2 < held.held_bytes < 2 * tunnel.MAX_HELD_BYTES < sent
    to_quick.send([b"still here"], BodyKind.BINARY)
    assert [packet.body for packet in await at_quick.receive()] == [b"still here"]
    with pytest.raises(NetworkError, match="broken off"):
        while await at_slow.receive():
            pass
    assert not backlogs()


async def test_a_slow_tunnel_that_holds_up_no_other_is_left_to_go_at_its_pace(callers, monkeypatch):
    monkeypatch.setattr(tunnel, "STALL_SECONDS", 0.01)
    ann, slow = await callers(2)
    near = ann.tunnel_to(slow)
    flooding, (far, _) = asyncio.create_task(flood(near)), await slow.tunnels.get()
    await eventually(lambda: slow.connection.paused and ann.connection.queued_bytes)
    (held,) = await eventually(backlogs)
    looks, is_alone = [], held._is_alone
    held._is_alone = lambda: looks.append(1) or is_alone()
    await eventually(lambda: len(looks) > 3)
    assert held.held_bytes < 2 * tunnel.MAX_HELD_BYTES and not near.ended
    near.end()
    received = 0
    while packets := await far.receive():
        received += sum(len(packet.body) for packet in packets)
    assert received == await flooding


async def test_an_ebt_node_that_stops_reading_stalls_nobody_and_loses_no_tunnel(nodes, monkeypatch):
    """Credit holds its sender back, so even a room with no patience at all keeps the tunnel."""
    monkeypatch.setattr(tunnel, "STALL_SECONDS", 0)
    room = await nodes.start(room=True)
    ann, slow, quick = [await attendant(nodes, room) for _ in range(3)]
    blobs = [await ann.add_blob(bytes([n]) * 5_000_000) for n in range(4)]
    await quick.request(ann.id)
    await slow.connect(ann.address)
    await eventually(lambda: through(ann, quick))
    at_ann, at_slow = (
        services_of(ann).manager.peers[slow.id],
        services_of(slow).manager.peers[ann.id],
    )
    unread = [at_slow.connection.open("blobs.get", blob, kind="source") for blob in blobs]
    await eventually(
        lambda: at_slow.connection.paused and backlogs() and at_ann.connection.queued_bytes
    )
    await ann.publish(post())
    await holds(quick, ann.id, 1)
    assert sum(one.held_bytes for one in backlogs()) < 1.1 * tunnel.WINDOW_BYTES

    async def size_of(stream):
        packets = await stream.receive()
        return (
            packets and sum(len(packet.body) for packet in packets) + await size_of(stream)
        ) or 0

    assert await asyncio.gather(*map(size_of, unread)) == [5_000_000] * 4


async def test_the_tunnel_that_holds_most_is_cut_when_the_rooms_memory_is_used_up(nodes):
    room = await nodes.start(room=True, settings={"limits": {"max_buffered_bytes": 2 << 20}})
    async with caller_at(room.address) as ann, caller_at(room.address) as slow:
        near = ann.tunnel_to(slow)
        await flood(near)
        with pytest.raises(NetworkError, match="max_buffered_bytes"):
            await near.receive()
        assert not backlogs() and await ann.connection.call(rooms.PING)
