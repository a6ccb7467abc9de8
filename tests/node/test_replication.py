"""Feeds between real nodes on loopback."""

import asyncio

import pytest

from ebt_node import NetworkError
from ebt_node.node.node import services_of
from tests.support.nodes import collect, eventually, head, holds, is_connected, post
from tests.support.scripted_ebt import scripted_ebt_peer
from tests.support.signed import ANN


async def test_a_follower_gets_stored_messages_and_then_live_ones(nodes):
    ann, bob = await nodes.start("ann"), await nodes.start("bob")
    first = await ann.publish(post("stored"))
    await bob.follow(ann.id)
    await bob.connect(ann.address)
    reader = bob.read(ann.id, live=True)
    assert await anext(reader) == first
    second = await ann.publish(post("live"))
    assert await anext(reader) == second


async def test_sync_moves_feeds_both_ways_and_hangs_up(nodes):
    ann, bob = await nodes.several(2)
    await ann.publish_many(map(post, range(700)))
    await bob.publish_many(map(post, range(300)))
    await ann.request(bob.id)
    await bob.request(ann.id)
    result = await bob.sync(ann.address)
    assert (result.received, result.sent) == (700, 300)
    assert await ann.clock() == await bob.clock() == {ann.id: 700, bob.id: 300}
    assert await bob.peers() == []
    again = await bob.sync(ann.address)
    assert (again.received, again.sent) == (0, 0)


async def test_sync_includes_the_feeds_found_on_the_way_within_the_hops(nodes):
    hub, ann, bob, cat = await nodes.several(4)
    await ann.follow(bob.id)
    await bob.follow(cat.id)
    await cat.publish(post())
    await hub.request(ann.id, bob.id, cat.id)
    for author in (ann, bob, cat):
        await author.sync(hub.address)
    for hops, expected in ((1, [ann]), (2, [ann, bob]), (3, [ann, bob, cat])):
        reader = await nodes.start(hops=hops)
        await reader.follow(ann.id)
        await reader.sync(hub.address)
        assert set(await reader.clock()) == {reader.id, *(author.id for author in expected)}


async def test_a_relay_passes_live_messages_on(nodes):
    ann, relay, cat = await nodes.several(3)
    await relay.request(ann.id)
    await cat.request(ann.id)
    await ann.connect(relay.address)
    await cat.connect(relay.address)
    message = await ann.publish(post())
    assert await anext(cat.read(ann.id, live=True)) == message


async def test_follow_and_unfollow_take_effect_on_an_open_connection(nodes):
    ann, bob = await nodes.several(2)
    await ann.publish(post(1))
    await bob.connect(ann.address)
    await bob.caught_up(ann.id)
    assert head(bob, ann.id) == 0
    await bob.follow(ann.id)
    await holds(bob, ann.id, 1)
    await bob.unfollow(ann.id)
    await ann.publish(post(2))
    await bob.caught_up(ann.id)
    assert head(bob, ann.id) == 1


async def test_a_relay_keeps_a_feed_from_the_peer_that_its_author_blocks(nodes):
    ann, relay, eve = await nodes.several(3)
    await relay.request(ann.id)
    await eve.request(ann.id)
    await ann.connect(relay.address)
    await eve.connect(relay.address)
    await ann.publish(post("for all"))
    await holds(eve, ann.id, 1)
    await ann.block(eve.id)
    await ann.publish(post("not for eve"))
    await holds(relay, ann.id, 3)
    await eve.caught_up(relay.id)
    assert head(eve, ann.id) == 1
    await ann.unblock(eve.id)
    await holds(eve, ann.id, 4)


async def test_a_blocked_peer_is_dropped_and_refused_both_ways(nodes):
    ann, eve = await nodes.several(2)
    await ann.connect(eve.address)
    await ann.block(eve.id)
    await eventually(lambda: not is_connected(eve, ann))
    with pytest.raises(NetworkError):
        await eve.sync(ann.address)
    with pytest.raises(NetworkError, match="you block it"):
        await ann.connect(eve.address)


async def test_a_remembered_peer_is_dialled_again_after_either_restarts(nodes):
    ann, bob = await nodes.start("ann"), await nodes.start("bob")
    port = services_of(ann).tcp.bound[1]
    await bob.follow(ann.id)
    await bob.connect(ann.address)
    await nodes.stop(ann)
    ann = await nodes.start("ann", listen=f"127.0.0.1:{port}")
    await ann.publish(post(1))
    await holds(bob, ann.id, 1)
    await nodes.stop(bob)
    await ann.publish(post(2))
    bob = await nodes.start("bob")
    await holds(bob, ann.id, 2)
    await bob.disconnect(ann.id)
    await nodes.stop(bob)
    assert await (await nodes.start("bob")).peers() == []


async def test_peers_that_dial_each_other_at_once_end_with_one_working_connection(nodes):
    ann, bob = await nodes.several(2)
    await ann.follow(bob.id)
    await bob.follow(ann.id)
    await asyncio.gather(ann.sync(bob.address), bob.sync(ann.address), return_exceptions=True)
    await asyncio.gather(ann.connect(bob.address), bob.connect(ann.address))
    await ann.publish(post())
    await holds(bob, ann.id, 2)
    assert len(await ann.peers()) == len(await bob.peers()) == 1


async def test_concurrent_publishes_share_commits_and_never_fork(nodes):
    ann = await nodes.start("ann")
    committer = services_of(ann).committer
    published = await asyncio.gather(*(ann.publish(post(n)) for n in range(100)))
    assert [message.sequence for message in published] == list(range(1, 101))
    assert await collect(ann.read("me")) == published
    assert committer.commits <= 2


async def test_held_by_waits_for_peers_to_commit_and_remembers_those_that_left(nodes):
    ann, bob, cat = await nodes.several(3)
    message = await ann.publish(post())
    await bob.request(ann.id)
    await cat.request(ann.id)
    await bob.sync(ann.address)
    with pytest.raises(NetworkError, match="only 1 of 2"):
        await ann.held_by(message, 2, timeout=0.01)
    await cat.connect(ann.address)
    assert set(await ann.held_by(message, 2)) == {bob.id, cat.id}
    assert head(cat, ann.id) == 1


async def test_progress_ends_at_the_total(nodes):
    ann, bob = await nodes.several(2)
    await ann.publish_many(map(post, range(50)))
    await bob.follow(ann.id)
    await bob.sync(ann.address)
    assert bob.progress() == (1, 51, 51)
    status = await bob.status()
    assert (status.feeds, status.messages, status.peers, status.forks) == (2, 51, 0, 0)


async def test_several_waits_on_one_link_all_end_though_messages_keep_coming(nodes):
    ann, bob = await nodes.several(2)
    await bob.request(ann.id)
    await ann.connect(bob.address)
    waits = []
    for number in range(30):
        waits.append(asyncio.create_task(ann.caught_up(bob.id)))
        await ann.publish(post(number))
    await asyncio.gather(*waits, ann.caught_up(bob.id))
    assert head(bob, ann.id) == 30


async def test_a_stalled_sync_times_out_though_the_node_is_busy_with_other_feeds(nodes):
    bob = await nodes.start()
    await bob.request(ANN.id)
    async with scripted_ebt_peer({ANN.id: 1}) as ann, asyncio.timeout(20):
        sync = asyncio.create_task(bob.sync(ann.address, timeout=0.3))
        while not sync.done():
            await bob.append("busy", 1)
    with pytest.raises(NetworkError, match=r"no progress|did not answer"):
        await sync
