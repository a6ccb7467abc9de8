"""Rooms with `allow` or `members_of`, and invites that are redeemed through a room."""

import base64
from contextlib import AsyncExitStack

import pytest

from ebt_node import InvalidInputError, NetworkError
from ebt_node.netproto.ssb import rooms
from ebt_node.node.invites import codes
from ebt_node.node.node import services_of
from ebt_node.node.peers import dial_scheduler
from ebt_node.node.rooms import strangers
from tests.support.nodes import collect, eventually, holds, is_connected, parted, post
from tests.support.rooms import attendant, caller_at, invite_of, through

CAPS = base64.b64encode(b"a network of our own".ljust(32)).decode()


@pytest.fixture(autouse=True)
def quick_redials(monkeypatch):
    monkeypatch.setattr(dial_scheduler, "FIRST_DELAY_SECONDS", 0.02)


async def fleet(nodes, **options):
    """A headquarters that listens nowhere, and its room."""
    hq = await nodes.start("hq", listen=None, members_of="me", logs="*", **options)
    room = await nodes.start("room", room=True, members_of=hq.id, hops=1, **options)
    await hq.follow(room.id)
    await hq.connect(room.address)
    await holds(room, hq.id, 1)
    return hq, room


@pytest.mark.parametrize("network", [{}, {"caps": CAPS}])
async def test_a_device_joins_by_an_invite_through_the_room_and_stays_after_a_restart(
    nodes, network
):
    hq, room = await fleet(nodes, **network)
    await hq.append("commands", "start")
    device = await nodes.start("device", listen=None)
    joined = await device.use_invite(await hq.create_invite(share="commands"))
    assert (joined.id, joined.address, joined.following) == (hq.id, hq.address, True)
    assert [one.value for one in await collect(device.read(hq.id, log="commands"))] == ["start"]
    await nodes.stop(device)
    device = await nodes.start("device", listen=None)
    await device.share("sensor", hq.id)
    await device.held_by(await device.append("sensor", 21.5), by=hq.id, timeout=30)
    assert through(device, hq) == room.id and device.id not in await room.clock()
    assert await device.rooms() == []  # It need not hear of every other device.
    await holds(room, hq.id, (await hq.block(device.id)).sequence)
    await parted(device, room, hq)
    with pytest.raises(NetworkError, match="refuses us"):
        await device.sync(hq.address)


async def test_a_device_that_dials_the_room_already_becomes_its_peer_once_it_is_a_member(nodes):
    hq, room = await fleet(nodes)
    device = await nodes.start("device", listen=None)
    await device.connect(room.address)
    assert "you are none yet" in (await device.status()).warnings[0]
    assert not is_connected(room, device)
    assert (await device.use_invite(await hq.create_invite())).following
    assert (await eventually(device.rooms))[0].attendants == [hq.id]
    assert (await device.status()).warnings == []


async def test_a_home_that_has_only_joined_a_room_still_counts_as_new(nodes):
    room = await nodes.start(room=True)
    hq, device = await attendant(nodes, room, members_of="me"), await attendant(nodes, room)
    await device.use_invite(await hq.create_invite())
    assert (await device.status()).members_of == hq.id and through(device, hq) == room.id


async def test_a_stranger_may_tunnel_to_whoever_admits_members_and_do_nothing_else(nodes):
    hq, room = await fleet(nodes)
    member = await nodes.start(listen=None)
    await hq.follow(member.id)
    await holds(room, hq.id, 2)
    await member.connect(room.address)
    async with caller_at(room.address, announce=False) as eve:
        link = eve.connection
        assert (await link.call(rooms.METADATA))["membership"] is False
        for stream in (
            eve.tunnel_to(member),
            eve.tunnel_to(eve),
            *(link.open(name, kind="source") for name in (rooms.ATTENDANTS, rooms.ENDPOINTS)),
            link.open("createHistoryStream", {"id": hq.id}, kind="source"),
            link.open("ebt.replicate", {"version": 3}),
        ):
            with pytest.raises(NetworkError, match="for members"):
                await stream.receive()
        for method in (rooms.ANNOUNCE, "ebt.clock", "blobs.has", "invite.use"):
            with pytest.raises(NetworkError, match="not in list of allowed"):
                await link.call(method)
    with pytest.raises(NetworkError, match="refuses us"):
        await (await nodes.start()).sync(hq.address)
    assert {peer.id for peer in await room.peers()} == {hq.id, member.id}


async def test_strangers_are_limited_in_number_in_tunnels_and_in_time(nodes, monkeypatch):
    monkeypatch.setattr(strangers, "MAX_STRANGERS", 2)
    monkeypatch.setattr(strangers, "TUNNELS_PER_SECOND", 1 / 1000)
    monkeypatch.setattr(strangers, "TUNNEL_BURST", 5)
    hq, room = await fleet(nodes)
    async with AsyncExitStack() as stack:

        async def stranger():
            return await stack.enter_async_context(caller_at(room.address, announce=False))

        async def tunnels_granted(caller):
            for count in range(10):
                stream = caller.tunnel_to(hq, credit=1)
                try:
                    await stream.receive()
                except NetworkError as error:
                    assert "too many tunnels" in str(error)
                    return count
                stream.end()
            return None

        first, second = await stranger(), await stranger()
        assert [await tunnels_granted(one) for one in (first, second)] == [strangers.MAX_TUNNELS, 2]
        monkeypatch.setattr(strangers, "STAY_SECONDS", 0.01)
        third = await stranger()
        await first.connection.wait_closed()
        await third.connection.wait_closed()
        assert not second.connection.closed


async def test_a_room_with_an_allow_list_or_with_its_own_members_lets_no_stranger_in(nodes):
    ann = await nodes.start(listen=None)
    for closed in ({"allow": [ann.id]}, {"members_of": "me"}):
        room = await nodes.start(room=True, **closed)
        await room.follow(ann.id)
        await ann.connect(invite_of(room))
        link = services_of(ann).manager.peers[room.id].connection
        assert (await link.call(rooms.METADATA))["features"] == ["tunnel", "room2"]
        with pytest.raises(NetworkError, match="refuses us"):
            await attendant(nodes, room)


async def test_a_pub_behind_nat_gives_a_code_with_its_room_and_a_public_one_a_classic_code(nodes):
    room = await nodes.start(room=True)
    hidden = await attendant(nodes, room, listen="127.0.0.1:0", external="127.0.0.1:1")
    public = await attendant(nodes, room, listen="127.0.0.1:0", external="pub.example.org")
    assert (code := await public.create_invite()) == code.classic
    code, ann = await hidden.create_invite(), await nodes.start(listen=None)
    assert [str(one) for one in codes.parse(code).addresses] == [
        hidden.address,
        (await hidden.rooms())[0].tunnel,
    ]
    await hidden.publish(post())
    assert (await ann.use_invite(code)).following
    await holds(ann, hidden.id, 2)
    assert [one.content["type"] for one in await collect(ann.read("me"))] == ["contact"]
    with pytest.raises(InvalidInputError, match="takes TCP"):
        _ = (await (await attendant(nodes, room)).create_invite()).classic
