"""ssb-room and ssb-room-client, against our attendant and our room, by TCP and by WebSocket."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from ebt_node import NetworkError, PublishRefusedError
from ebt_node.node.node import services_of
from tests.support.nodes import eventually, holds, is_connected, post
from tests.support.rooms import through, tunnel
from tests.support.ssb_peer import AppPeer

pytestmark = pytest.mark.interop


@pytest.fixture
async def js(tmp_path):
    async with AsyncExitStack() as stack:

        async def start(*flags_of_each):
            peers = [AppPeer(tmp_path / f"js{n}", *flags) for n, flags in enumerate(flags_of_each)]
            return await asyncio.gather(*map(stack.enter_async_context, peers))

        yield start


async def exchange(node, app):
    """Each publishes once more, and waits until the other has that."""
    theirs = await app.call("publish", content=post("from the app"))
    ours = await node.publish(post("from the node"))
    await app.call("wait", feed=node.id, seq=ours.sequence)
    await holds(node, app.id, theirs["value"]["sequence"])


async def test_feeds_cross_ssb_room_whichever_dials_and_whichever_transport(nodes, js):
    room, app = await js(["--room"], [])
    await app.call("attend", address=room.address)
    for address in (room.invite, room.ws):
        for node_dials in (True, False):
            limit = {"pub": {"dial_attendants": int(node_dials)}}
            node = await nodes.start(listen=None, connect=address, settings=limit)
            await node.request(app.id)
            await app.call("request", feed=node.id)
            await app.call("request", feed=app.id)
            found = await app.call("attendant", id=node.id)
            assert found["address"] == tunnel(room, node)
            if not node_dials:
                await app.call("connect", **found)
            await eventually(lambda node=node: through(node, app) == room.id)
            await node.caught_up(app.id)
            await exchange(node, app)
            assert services_of(node).manager.peers[app.id].connection.dialled is node_dials
            (attended,) = await node.rooms()
            assert (attended.address, app.id in attended.attendants) == (address, True)
            await eventually(
                lambda node=node: not services_of(node).manager.peers[room.id].carries_feeds
            )
            assert [peer.error for peer in await node.peers()] == [None, None]
            await nodes.stop(node)


async def test_two_apps_replicate_through_our_room_by_tcp_and_by_websocket(nodes, js):
    room, (ann, bob) = await nodes.start(room=True, ws="127.0.0.1:0"), await js([], [])
    said = await ann.call("attend", address=room.address)
    assert said["metadata"]["features"] == ["tunnel", "room2", "room1"]
    await bob.call("attend", address=room.ws_address)
    for app in (ann, bob):
        for feed in (ann.id, bob.id):
            await app.call("request", feed=feed)
        for number in range(20):
            await app.call("publish", content=post(str(number) * 2000))
    await bob.call("connect", **await bob.call("attendant", id=ann.id))
    await ann.call("wait", feed=bob.id, seq=20)
    await bob.call("wait", feed=ann.id, seq=20)
    assert await room.clock() == {}

    node = await nodes.start(listen=None)
    await node.request(ann.id, bob.id)
    assert (await node.sync(f"{room.ws_address}~{tunnel(room, ann)}")).received == 40
    direct = await nodes.start(listen=None)
    await direct.request(bob.id)
    assert (await direct.sync(bob.ws)).received == 20


async def test_two_nodes_use_ssb_room_with_credit_and_wait_for_no_feed_of_its(nodes, js, tmp_path):
    (room,) = await js(["--room"])
    ann, bob = await nodes.start("ann", listen=None), await nodes.start(listen=None)
    assert (await bob.use_invite(room.invite)).room and await bob.clock() == {}
    await ann.connect(room.address)
    data = bytes(range(256)) * 10_000
    await ann.publish(post(blob := await ann.add_blob(data)))
    await bob.follow(ann.id)
    assert await bob.get_blob(blob) == data
    await holds(bob, ann.id, 1)
    assert services_of(ann).manager.peers[bob.id].connection._transport._incoming.credit > len(data)

    await nodes.stop(ann)
    await eventually(lambda: not is_connected(bob, ann))
    again = await nodes.start("again", listen=None, secret=tmp_path / "ann/secret")
    await again.connect(room.address)
    with pytest.raises(PublishRefusedError):
        await again.publish(post())
    await again.sync(tunnel(room, bob))
    assert (await again.publish(post())).sequence == 2
    with pytest.raises(NetworkError, match="not in the room"):
        await again.sync(tunnel(room, await nodes.start()))
