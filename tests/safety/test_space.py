"""Forgetting feeds, keeping to a disk budget, and living through a full disk."""

import pytest

from ebt_node import InvalidInputError, NotFoundError, StorageError
from ebt_node.node.node import services_of
from ebt_node.node.replication import ingest
from ebt_node.storage.db import vacuum
from ebt_node.storage.feeds import eviction
from tests.support.nodes import eventually, head, holds, post, stalled_disk
from tests.support.twins import archive_of, keeper_of

# About 100,000 bytes.
LOAD = [post("x" * 4650)] * 20


def bytes_on_disk(nodes, name):
    return sum(path.stat().st_size for path in (nodes.folder / name).glob("store.sqlite*"))


async def cap_pages(node, pages):
    await services_of(node).opened.store.maintain(
        lambda db: db.execute(f"PRAGMA max_page_count = {pages}")
    )


async def test_forget_frees_the_space_and_the_feed_can_be_fetched_again(nodes, monkeypatch):
    monkeypatch.setattr(vacuum, "VACUUM_PAGES", 50)
    ann = await nodes.start()
    await ann.publish_many(LOAD * 10)
    await ann.append("sensor", 1, 2)
    await nodes.stop(await keeper_of(nodes, ann, name="bob"))
    bob, cat = await nodes.start("bob", logs="*"), await nodes.start()
    first, before = await anext(bob.read(ann.id)), bytes_on_disk(nodes, "bob")
    gone = await bob.forget(ann.id)
    assert (len(gone.feeds), gone.messages, gone.wanted) == (2, 203, False)
    assert before - bytes_on_disk(nodes, "bob") >= gone.bytes > 900_000
    with pytest.raises(NotFoundError):
        await bob.get(first.id)
    await cat.request(ann.id)
    assert (await cat.sync(bob.address)).received == (await bob.sync(ann.address)).received == 0
    assert (await bob.clock(), (await bob.verify()).ok) == ({}, True)
    await bob.request(ann.id)
    assert (await ann.sync(bob.address)).sent == 203


async def test_forget_takes_away_what_the_feed_said_and_says_if_it_will_return(nodes):
    ann, bob, cat = await nodes.several(3)
    await ann.follow(cat.id)
    await bob.follow(ann.id)
    await bob.sync(ann.address)
    assert (await bob.explain(cat.id)).wanted
    assert (await bob.forget(ann.id)).wanted
    assert not (await bob.explain(cat.id)).wanted
    assert (await bob.sync(ann.address)).received == 1


async def test_forget_takes_one_log_and_refuses_the_own_and_the_unknown(nodes):
    ann = await nodes.start()
    await ann.append("sensor", 1)
    bob = await keeper_of(nodes, ann)
    await bob.forget(ann.id, log="sensor")
    assert await bob.clock() == {ann.id: 1}
    for log in (None, "sensor"):
        with pytest.raises(InvalidInputError, match="your own"):
            await ann.forget("me", log=log)
    with pytest.raises(NotFoundError):
        await ann.forget(bob.id)


@pytest.mark.slow
async def test_a_feed_deleted_in_mid_transfer_is_finished_from_another_peer(nodes):
    big, small, ann, bob = await nodes.several(4)
    await big.publish_many(LOAD * 80)
    await small.publish_many(LOAD)
    await ann.import_archive(await archive_of(big))
    await ann.import_archive(await archive_of(small))
    await bob.request(big.id, small.id)
    # Bob's disk stalls once the first messages are in, until Ann has deleted the feed.
    with stalled_disk(bob, when=lambda: head(bob, big.id)):
        await bob.connect(ann.address)
        await holds(bob, big.id, 1)
        await ann.forget(big.id)
    await bob.caught_up(ann.id)
    assert head(bob, small.id) == 20
    await bob.sync(big.address)
    assert (head(bob, big.id), (await bob.verify()).ok, (await ann.verify()).ok) == (
        1600,
        True,
        True,
    )


@pytest.fixture
async def world(nodes):
    """A hub with a near feed, and two far ones that the near one follows."""
    near, *far = await nodes.several(3)
    for author in far:
        await near.follow(author.id)
    for author in (near, *far):
        await author.publish_many(LOAD)
    return await keeper_of(nodes, near, *far), near, far


async def start_within(nodes, budget):
    return await nodes.start("pub", settings={"disk_budget": budget})


async def settled_clock(node):
    await services_of(node).eviction.settle()
    return await node.clock()


async def test_the_budget_drops_the_farthest_first_and_never_fetches_it_in_a_loop(nodes, world):
    hub, near, far = world
    pub = await start_within(nodes, 150_000)
    await pub.follow(near.id)
    await pub.connect(hub.address)
    await pub.caught_up(hub.id)
    assert set(await settled_clock(pub)) == {pub.id, near.id}
    await pub.caught_up(hub.id)
    assert (await pub.peers())[0].received <= 62
    assert (await pub.explain(far[0].id)).interest == "over_budget"
    assert "disk budget" in (await pub.status()).warnings[0]
    await pub.disconnect(hub.id)
    for _ in range(2):
        await nodes.stop(pub)
        pub = await start_within(nodes, 150_000)
        assert (await pub.sync(hub.address)).received == 0
    await nodes.stop(pub)
    pub = await start_within(nodes, 1_000_000)
    assert (await pub.sync(hub.address)).received == 40


async def test_a_dropped_feed_that_comes_nearer_takes_the_place_of_a_far_one(nodes, world):
    hub, near, far = world
    pub = await start_within(nodes, 250_000)
    await pub.follow(near.id)
    await pub.sync(hub.address)
    (dropped,) = {author.id for author in far} - set(await settled_clock(pub))
    await pub.follow(dropped)
    await pub.sync(hub.address)
    assert set(await settled_clock(pub)) == {pub.id, near.id, dropped}


async def test_a_lower_budget_takes_the_unwanted_first_and_never_an_own_feed(nodes, world):
    hub, near, _ = world
    pub, stranger = await nodes.start("pub"), await nodes.start()
    await stranger.publish(post())
    await pub.follow(near.id)
    await pub.append("sensor", "x" * 1000, public=True)
    await pub.sync(hub.address)
    await pub.import_archive(await archive_of(stranger))
    clock, used = await pub.clock(), await services_of(pub).opened.store.read(eviction.used)
    await nodes.stop(pub)
    pub, before = await start_within(nodes, used - 1), bytes_on_disk(nodes, "pub")
    assert clock.keys() - await pub.clock() == {stranger.id}
    await nodes.stop(pub)
    pub = await start_within(nodes, 1)
    await pub.publish(post())
    assert await settled_clock(pub) == {pub.id: 3, f"{pub.id}/sensor": 1}
    assert bytes_on_disk(nodes, "pub") < before - 250_000


async def test_a_full_disk_stops_traffic_blames_no_peer_and_resumes_with_room(nodes, monkeypatch):
    monkeypatch.setattr(ingest, "RETRY_SECONDS", (0.02,))
    ann, bob = await nodes.start(), await nodes.start("bob")
    await ann.publish_many(LOAD * 20)
    await bob.request(ann.id)
    await cap_pages(bob, 80)
    await bob.connect(ann.address)
    with pytest.raises(StorageError, match="disk is full"):
        await bob.caught_up(ann.id)
    with pytest.raises(StorageError, match="disk is full"):
        await bob.publish_many(LOAD * 10)
    trials, prove_space = [], vacuum.prove_space
    monkeypatch.setattr(
        vacuum, "prove_space", lambda *given: trials.append(1) or prove_space(*given)
    )
    await eventually(lambda: len(trials) >= 10)
    assert (await ann.peers())[0].sent <= 400
    assert "disk is full" in (await bob.status()).warnings[0]
    explained = await bob.explain(ann.id)
    assert "disk is full" in explained.summary[0]
    assert [(peer.state, peer.error) for peer in explained.peers] == [("ahead", None)]
    await cap_pages(bob, 1 << 20)
    await eventually(lambda: head(bob, ann.id) == 400)
    assert (await bob.publish(post())).sequence == 1
    assert ((await bob.status()).warnings, (await bob.verify()).ok) == ([], True)
