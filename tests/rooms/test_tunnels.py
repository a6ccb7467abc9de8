"""ebt-nodes that listen nowhere meet in a room of ours, and all that they do crosses it."""

import io
import logging
import re
import socket

import pytest

from ebt_node import InvalidInputError, NetworkError, PublishRefusedError
from ebt_node.config.loading import load_config
from ebt_node.netproto import peer_socket
from ebt_node.netproto.addresses import parse_addresses
from ebt_node.node.node import reload, services_of
from ebt_node.node.peers import dial, dial_scheduler, manager
from ebt_node.node.peers.peer import Need
from ebt_node.node.rooms import attendance, attendant_dialler
from tests.support.nodes import collect, eventually, head, holds, is_connected, parted, post
from tests.support.proxy import proxy_to
from tests.support.rooms import attendant, invite_of, through, tunnel

NO_DIALLING = {"settings": {"pub": {"dial_attendants": 0}}}


@pytest.fixture
async def room(nodes):
    return await nodes.start("room", room=True)


@pytest.fixture(autouse=True)
def quick_redials(monkeypatch):
    monkeypatch.setattr(dial_scheduler, "FIRST_DELAY_SECONDS", 0.02)
    monkeypatch.setattr(attendant_dialler, "REST_SECONDS", 0.005)


async def test_attendants_fetch_the_feeds_that_they_follow_by_themselves(nodes, room):
    ann, bob, cat = [await attendant(nodes, room) for _ in range(3)]
    await ann.publish(post("before"))
    await bob.follow(ann.id)
    await holds(bob, ann.id, 1)
    await ann.publish(post("live"))
    await holds(bob, ann.id, 2)
    assert through(ann, bob) == through(bob, ann) == room.id
    assert not is_connected(cat, ann) and not is_connected(cat, bob)
    assert await room.clock() == {}
    (seen,) = await ann.rooms()
    assert (seen.id, seen.address) == (room.id, invite_of(room))
    assert seen.attendants == sorted([bob.id, cat.id])
    assert seen.tunnel == ann.address == f"{room.address}~{tunnel(room, ann)}"
    peers = {peer.id: (peer.protocol, peer.room, peer.error) for peer in await bob.peers()}
    assert peers == {room.id: ("room", None, None), ann.id: ("ebt-node", room.id, None)}


async def test_logs_files_receipts_blobs_and_topics_cross_a_tunnel(nodes, room):
    ann, bob = await attendant(nodes, room), await attendant(nodes, room, logs="*")
    picture = bytes(range(256)) * 12_000  # Several times what a tunnel has credit for.
    await ann.share("sensor", bob.id)
    entry = await ann.append("sensor", 21.5, attach=[("picture", io.BytesIO(picture))])
    blob = await bob.add_blob(picture[::-1])
    await bob.follow(ann.id)
    assert await ann.held_by(entry, by=bob.id, timeout=30) == [bob.id]
    (read,) = await collect(bob.read(ann.id, log="sensor"))
    assert (read.value, await bob.get_blob(read.attachments[0].id)) == (21.5, picture)
    assert await ann.get_blob(blob) == picture[::-1]
    async with ann.subscribe("chat") as chat:
        await bob.broadcast("chat", "hello", min_peers=1)
        assert (await anext(chat)).data == b"hello"


@pytest.mark.parametrize("router", ["episub", "floodsub"])
async def test_other_routers_cross_it(nodes, room, router):
    ann, bob = [await attendant(nodes, room, router=router, listen="127.0.0.1:0") for _ in "ab"]
    await bob.connect(tunnel(room, ann))
    async with ann.subscribe("chat") as chat, bob.subscribe("chat"):
        await bob.broadcast("chat", "hello", min_peers=1)
        assert (await anext(chat)).data == b"hello"
    assert through(bob, ann) == room.id


async def test_sync_by_a_whole_address_leaves_nothing_open_and_says_goodbye(nodes, room, caplog):
    caplog.set_level(logging.INFO, "ebt_node")
    ann, bob = await attendant(nodes, room), await nodes.start(listen=None)
    await ann.publish_many([post(n) for n in range(30)])
    await bob.request(ann.id)
    assert (await bob.sync(ann.address)).received == 30
    await eventually(lambda: not (is_connected(room, bob) or is_connected(ann, bob)))
    assert await bob.peers() == [] and f"disconnected from {bob.id}: goodbye" in caplog.text
    assert "without a goodbye" not in caplog.text and "tunnel ended" not in caplog.text


async def test_only_a_connection_with_a_tunnel_acknowledges_at_once(nodes, room, monkeypatch):
    quick = []
    monkeypatch.setattr(peer_socket, "set_option", lambda _, *option: quick.append(option))
    ann, bob = await attendant(nodes, room), await nodes.start(listen=None)
    assert not quick
    await bob.sync(ann.address)
    assert set(quick) == {(socket.IPPROTO_TCP, "TCP_QUICKACK", 1)}


async def test_a_node_that_closes_says_goodbye_through_its_tunnels(nodes, room, caplog):
    caplog.set_level(logging.INFO, "ebt_node")
    ann, bob = await attendant(nodes, room), await attendant(nodes, room)
    await bob.connect(tunnel(room, ann))
    await nodes.stop(bob)
    await eventually(lambda: not is_connected(ann, bob))
    assert caplog.text.count(f"disconnected from {bob.id}: goodbye") == 2


async def test_a_dial_that_fails_says_why(nodes, room):
    ann, bob, pub = await attendant(nodes, room), *await nodes.several(2)
    for address, cause in {
        tunnel(room, ann): "address of the room .* is not known",
        f"{room.address}~{tunnel(room, pub)}": "it is not in the room just now",
        f"{pub.address}~{tunnel(pub, ann)}": "that peer is no room",
    }.items():
        with pytest.raises(NetworkError, match=cause):
            await bob.sync(address)
    with pytest.raises(NetworkError, match="is no room"):
        await bob.use_invite(invite_of(pub))
    with pytest.raises(InvalidInputError, match="own address"):
        await ann.sync(ann.address)
    with pytest.raises(InvalidInputError, match="a room holds no feeds"):
        await bob.sync(invite_of(room))
    await eventually(lambda: not services_of(bob).manager.peers)
    assert await bob.peers() == []


async def test_blocks_and_allow_lists_apply_to_the_key_inside(nodes, room):
    bob, cat, eve = [await attendant(nodes, room) for _ in range(3)]
    ann = await attendant(nodes, room, allow=[bob.id, cat.id])
    await bob.connect(ann.address)
    await cat.connect(ann.address)
    await ann.block(cat.id)
    await parted(ann, cat)
    for refused in (cat, eve):
        with pytest.raises(NetworkError, match="refuses us"):
            await refused.sync(ann.address)
    assert through(ann, bob) == room.id
    await ann.block(room.id)
    await eventually(lambda: not (is_connected(ann, room) or is_connected(ann, bob)))
    assert await ann.rooms() == []


async def test_a_room_that_lies_about_who_is_calling_gets_nobody_in(nodes, room):
    bob, eve = await attendant(nodes, room), await attendant(nodes, room)
    ann = await attendant(nodes, room, allow=[bob.id])
    link, claimed = services_of(room).manager.peers[ann.id].connection, []
    honestly = link.open
    link.open = lambda name, request: honestly(name, request | {"origin": claimed.pop()})
    claimed += eve.id, ann.id, bob.id
    for _ in range(2):
        with pytest.raises(NetworkError, match="refuses us"):
            await eve.sync(ann.address)
    await bob.connect(ann.address)
    assert not claimed and {peer.id for peer in await ann.peers()} == {room.id, bob.id}


async def test_a_room_that_is_joined_by_its_invite_is_served_nothing(nodes, room):
    ann = await nodes.start(listen=None)
    await ann.publish(post())
    await room.request(ann.id)
    joined = await ann.use_invite(invite_of(room))
    assert (joined.id, joined.room, joined.following) == (room.id, True, False)
    link = services_of(room).manager.peers[ann.id].connection
    assert await link.call("manifest") == {
        "ebtNode": {"largeFrames": "async"},
        "gossip": {"ping": "duplex"},
        "manifest": "async",
        "tunnel": {"connect": "duplex"},
        "whoami": "async",
    }
    assert head(ann, ann.id) == 1 and head(room, ann.id) == 0
    assert (await ann.sync(room.address)).sent == 1  # The owner may still treat it as a peer.
    assert await eventually(ann.rooms)


async def test_a_pub_that_is_a_room_too_replicates_and_is_attended(nodes, room):
    ann = await nodes.start("ann", listen=None, connect=room.address)
    await room.follow(ann.id)
    await ann.publish(post())
    await holds(room, ann.id, 1)
    assert [one.address for one in await eventually(ann.rooms)] == [room.address]
    await ann.disconnect(room.id)
    assert await ann.rooms() == []


async def test_a_room_that_nobody_chose_is_not_attended_and_cannot_open_a_tunnel(nodes, room):
    ann = await nodes.start()
    await room.connect(ann.address)
    link = services_of(room).manager.peers[ann.id].connection
    with pytest.raises(NetworkError, match="not in list of allowed methods"):
        await link.open("tunnel.connect", {"target": ann.id, "origin": room.id}).receive()
    assert await ann.rooms() == []


async def test_tunnels_do_not_nest(nodes, room):
    inner = await nodes.start(listen=None, room=True, connect=invite_of(room))
    await eventually(inner.rooms)
    ann, bob = await attendant(nodes, room), await attendant(nodes, room)
    await ann.connect(inner.address)
    link = services_of(ann).manager.peers[inner.id].connection
    assert not {"room", "tunnel"} & set(await link.call("manifest"))
    with pytest.raises(NetworkError, match="cannot run through another"):
        await ann.sync(tunnel(inner, bob))
    with pytest.raises(InvalidInputError, match="cannot run through another"):
        await ann.sync(f"{inner.address}~{tunnel(inner, bob)}")


async def test_no_more_attendants_are_dialled_than_the_limit_and_the_nearest_go_first(nodes, room):
    near, far, other = [await attendant(nodes, room, **NO_DIALLING) for _ in range(3)]
    await near.follow(far.id)
    ann = await nodes.start(settings={"pub": {"dial_attendants": 2}})
    await ann.follow(near.id)
    await ann.follow(other.id)
    await ann.connect(invite_of(room))
    await holds(ann, near.id, 1)
    await eventually(
        lambda: is_connected(ann, other) and far.id in services_of(ann).ebt.holdings.wanted
    )
    assert not services_of(ann).dial_scheduler.has_slot_for(services_of(ann).rooms.dialler._source)
    assert not is_connected(ann, far)
    await nodes.stop(other)
    await eventually(lambda: is_connected(ann, far))


async def test_a_direct_address_is_tried_first_and_later_replaces_a_tunnel(
    nodes, room, monkeypatch
):
    ann = await attendant(nodes, room, listen="127.0.0.1:0")
    bob = await attendant(nodes, room)
    assert (await bob.connect(f"{tunnel(room, ann)};{ann.address}")).room is None
    await bob.disconnect(ann.id)
    monkeypatch.setattr(dial, "STAGGER_SECONDS", 0.01)
    cat = await attendant(nodes, room, settings={"limits": {"handshake_seconds": 0.5}})
    async with proxy_to(ann.address) as proxy:
        proxy.answering.clear()
        assert (await cat.connect(f"{proxy.address};{tunnel(room, ann)}")).room == room.id
        proxy.answering.set()
        await eventually(lambda: through(cat, ann) == through(ann, cat) == "direct")
        await cat.request(ann.id)
        await ann.publish(post())
        await holds(cat, ann.id, 1)
    await eventually(lambda: through(cat, ann) == room.id)


async def test_a_peer_that_is_found_nearby_replaces_its_tunnel(nodes, room):
    ann, bob = await attendant(nodes, room, listen="127.0.0.1:0"), await attendant(nodes, room)
    await bob.follow(ann.id)
    await eventually(lambda: through(bob, ann))
    nearby = dial_scheduler.DiscoverySource("the test", 1, 1, 1)
    assert services_of(bob).dial_scheduler.suggest((services_of(ann).tcp.addresses()[0],), nearby)
    await eventually(lambda: through(bob, ann) == through(ann, bob) == "direct")


async def test_attendants_meet_again_when_the_room_or_one_of_them_restarts(nodes, room):
    ann, bob = await attendant(nodes, room, "ann"), await attendant(nodes, room, "bob")
    await bob.connect(tunnel(room, ann))
    await bob.request(ann.id)
    await nodes.stop(room)
    await eventually(lambda: not is_connected(bob, ann))
    await ann.publish(post())
    await nodes.start("room", room=True, listen=room.address[4:].partition("~")[0])
    await holds(bob, ann.id, 1)
    await nodes.stop(bob)
    await ann.publish(post())
    await holds(await nodes.start("bob", listen=None), ann.id, 2)


async def test_a_restored_node_does_not_wait_to_hear_from_a_mere_room(nodes, room, tmp_path):
    ann, bob = await nodes.start("ann"), await attendant(nodes, room)
    await ann.publish(post())
    await bob.request(ann.id)
    await bob.sync(ann.address)
    await nodes.stop(ann)
    again = await nodes.start("again", secret=tmp_path / "ann/secret")
    with pytest.raises(PublishRefusedError):
        await again.publish(post())
    await again.connect(invite_of(room))
    await again.sync(tunnel(room, bob))
    assert (await again.publish(post())).sequence == 2


async def test_a_restored_room_waits_for_a_peer_that_has_come_only_for_tunnels(
    nodes, room, tmp_path
):
    ann, stale = await nodes.start("ann", room=True), await nodes.start()
    for holder in (stale, ann):
        await room.publish(post())
        await holder.request(room.id)
        await holder.sync(room.address)
    dead_address = ann.address
    await nodes.stop(room)
    await nodes.stop(ann)
    again = await nodes.start(
        "again", room=True, secret=tmp_path / "room/secret", connect=dead_address
    )
    ann = await attendant(nodes, again, "ann", room=True)
    await eventually(again.rooms)
    await again.sync(stale.address)
    with pytest.raises(PublishRefusedError, match=re.escape(ann.id)):
        await again.publish(post())


async def test_a_room_that_wants_an_attendants_feed_dials_it(nodes, room):
    ann, bob = [await attendant(nodes, room, listen="127.0.0.1:0") for _ in "ab"]
    await room.request(ann.id, bob.id)
    for author in (ann, bob):
        await author.publish(post())
    assert {peer.protocol for peer in await room.peers()} == {"room"}
    assert (await room.sync(ann.address)).received == 1
    await room.connect(bob.address)
    await holds(room, bob.id, 1)
    assert await eventually(ann.rooms) and await eventually(bob.rooms)


async def test_two_rooms_attend_each_other_unless_a_list_keeps_one_out(nodes, room):
    other, closed = await nodes.start(room=True), await nodes.start(room=True, allow=[])
    for one in (other, closed):
        await one.connect(invite_of(room))
    await room.connect(invite_of(other))
    assert [one.id for one in await room.rooms()] == [other.id]
    with pytest.raises(NetworkError, match="is no room"):
        await room.connect(invite_of(closed))


async def test_a_room_is_not_left_for_a_tunnel_to_it(nodes, room, monkeypatch):
    monkeypatch.setattr(manager, "CROSSING_SECONDS", -1)
    second, ann = await nodes.start(room=True), await attendant(nodes, room)
    await second.connect(invite_of(room))
    await ann.connect(invite_of(second))
    await ann.follow(second.id)
    assert not services_of(ann).dial_scheduler.is_missing(second.id)
    link = services_of(ann).manager.peers[second.id]
    for one, other in ((second, ann), (ann, second)):
        with pytest.raises(NetworkError, match="cannot meet in a tunnel"):
            await one.connect(tunnel(room, other))
    unaware = services_of(second).manager.peers[ann.id]
    unaware.through_room = room.id  # As an incoming tunnel would be.
    assert services_of(ann).manager._old_one_stays(link, unaware) and len(await ann.rooms()) == 2


async def test_nobody_elses_word_makes_a_room_that_is_joined_a_peer(nodes, room):
    ann, nearby = await nodes.start(listen=None), dial_scheduler.DiscoverySource("test", 2, 1, 1)
    scheduler, plain = services_of(ann).dial_scheduler, parse_addresses(room.address)
    async with proxy_to(room.address) as proxy:
        proxy.answering.clear()
        assert scheduler.suggest(parse_addresses(proxy.address), nearby)
        await eventually(lambda: proxy.accepted)
        await ann.use_invite(invite_of(room))
        assert services_of(ann).manager.peers[room.id].only_tunnels
    assert not scheduler.suggest(plain, nearby)
    with pytest.raises(NetworkError, match="only as a room"):
        await scheduler.visit(plain, None).__aenter__()


async def test_a_reload_that_leaves_only_a_rooms_invite_stops_serving_it(nodes, room, tmp_path):
    (tmp_path / "ann").mkdir()
    config = tmp_path / "ann/config.toml"
    config.write_text(f'connect = ["{invite_of(room)}", "{room.address}"]')
    ann = await nodes.start("ann", listen=None)
    assert not (await eventually(lambda: services_of(ann).manager.peers))[room.id].only_tunnels
    config.write_text(f'connect = ["{invite_of(room)}"]')
    await reload(ann, load_config(config, {}))
    assert through(ann, room) is None
    await eventually(lambda: services_of(ann).manager.connected(room.id, Need.DIRECT))
    assert through(ann, room) is None


async def test_a_node_that_is_a_room_no_more_can_still_dial_those_who_joined_it(nodes, room):
    ann = await attendant(nodes, room, listen="127.0.0.1:0")
    await ann.publish(post())
    await nodes.stop(room)
    former = await nodes.start("room", listen=room.address[4:].partition("~")[0])
    await former.request(ann.id)
    await eventually(lambda: is_connected(former, ann))
    await former.connect(ann.address)
    await holds(former, ann.id, 1)


async def test_a_room_that_has_moved_is_found_by_its_new_invite(nodes, room):
    ann = await nodes.start("ann", listen=None)
    await ann.connect(room.address)
    await nodes.stop(ann)
    await nodes.stop(room)
    moved = await nodes.start("room", room=True)
    ann, bob = await nodes.start("ann", listen=None), await attendant(nodes, moved)
    await ann.sync(bob.address)
    await ann.use_invite(invite_of(moved))
    await nodes.stop(ann)
    await eventually((await nodes.start("ann", listen=None)).rooms)


async def test_a_room_gains_no_places_by_ending_its_list(nodes, room, monkeypatch):
    monkeypatch.setattr(attendance, "RETRY_SECONDS", 0)
    ann = await attendant(nodes, room, settings={"limits": {"max_connections": 1}})
    await (await attendant(nodes, room)).connect(tunnel(room, ann))
    lists, at_room = (
        services_of(room).rooms.server.roll._watchers,
        services_of(room).manager.peers[ann.id],
    )
    (ended := lists[at_room]).stream.end()
    await eventually(lambda: lists.get(at_room, ended) is not ended)
    with pytest.raises(NetworkError, match="or it is full"):
        await (await attendant(nodes, room)).connect(tunnel(room, ann))
