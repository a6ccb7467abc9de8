"""A block holds until its author lifts it, whatever else happens to the node or the feed."""

import asyncio
import contextlib
import shutil
from types import SimpleNamespace

import pytest

from ebt_node import NetworkError, Node, StorageError
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import box
from tests.support import damage
from tests.support.nodes import eventually, post
from tests.support.pub import source, visiting
from tests.support.signed import ANN
from tests.support.ssb_folders import dot_ssb, flume_log
from tests.support.twins import archive_of, keeper_of


async def gets(peer, author, giver=None):
    """Whether `peer` can fetch any of the author's feed from `giver`, by default the author."""
    await peer.request(author.id)
    with contextlib.suppress(NetworkError):
        await peer.sync((giver or author).address)
    got = author.id in await peer.clock()
    await peer.forget(author.id)
    return got


async def restarted(nodes, node, name):
    await nodes.stop(node)
    return await nodes.start(name)


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("verb", ["follow", "unfollow"])
async def test_only_unblock_lifts_a_block(nodes, verb, private):
    ann, eve = await nodes.start("ann"), await nodes.start()
    await ann.block(eve.id, private=private)
    await getattr(ann, verb)(eve.id)
    assert not await gets(eve, ann)
    ann = await restarted(nodes, ann, "ann")
    assert not await gets(eve, ann)
    assert await gets(eve, ann, await keeper_of(nodes, ann)) == private
    await ann.unblock(eve.id)
    assert await gets(eve, ann)
    assert (await ann.explain(eve.id)).wanted == (verb == "follow")


async def test_other_programs_read_the_last_contact_message_as_a_block(nodes):
    """JavaScript lets `blocking` decide, and go-ssb `following`."""
    ann = await nodes.start()
    await ann.block(ANN.id)
    for verb in (ann.follow, ann.unfollow):
        await verb(ANN.id)
        last = (await anext(ann.read("me", reverse=True))).content
        assert (last["blocking"], last.get("following", False)) == (True, False)


async def test_a_block_and_an_unfollow_at_once_leave_the_block(nodes):
    ann, eve = await nodes.several(2)
    await asyncio.gather(ann.block(eve.id), ann.unfollow(eve.id))
    assert not await gets(eve, ann)


@pytest.mark.parametrize("private", [False, True])
async def test_unblock_leaves_a_follow(nodes, private):
    ann = await nodes.start()
    await ann.follow(ANN.id, private=private)
    await ann.unblock(ANN.id)
    assert (await ann.explain(ANN.id)).wanted
    await ann.block(ANN.id, private=private)
    assert not (await ann.explain(ANN.id)).wanted
    await ann.unblock(ANN.id)
    assert (await ann.explain(ANN.id)).wanted
    await ann.unfollow(ANN.id)
    assert not (await ann.explain(ANN.id)).wanted


async def test_private_contacts_are_never_named_in_public(nodes):
    ann = await nodes.start()
    await ann.follow(ANN.id, private=True)
    await ann.block(ANN.id, private=True)
    for _ in range(2):  # A command may be run again.
        await ann.unblock(ANN.id)
        await ann.unfollow(ANN.id)
    assert await ann.clock() == {ann.id: 6}
    assert ANN.id.encode() not in (await archive_of(ann)).read()


@pytest.mark.slow
def test_block_private_by_command(homes):
    ann, eve = homes("ann"), homes("eve")
    assert ann.one("block", "--private", eve.id)["value"]["content"].endswith(".box")
    assert ann.one("explain", eve.id)["interest"] == "blocked"
    eve.run("follow", ann.id)
    assert "refuses us" in eve.fails("sync", ann.serve().address)


async def test_the_private_block_and_follow_of_a_moved_feed_count(nodes, tmp_path):
    eve, bob = await nodes.several(2)
    records = []
    for contact, relation in ((eve.id, "blocking"), (bob.id, "following")):
        boxed = box.seal({"type": "contact", "contact": contact, relation: True}, [ANN.id])
        previous = records[-1].id if records else None
        records.append(classic.create(ANN, previous, len(records) + 1, boxed, 1))
    folder = dot_ssb(tmp_path, flume_log(records))
    ann = await nodes.start("ann", secret=folder / "secret")
    await ann.move_in(folder)
    for _ in range(2):
        assert (await gets(eve, ann), await gets(bob, ann)) == (False, True)
        assert (await ann.explain(bob.id)).interest == "followed"
        ann = await restarted(nodes, ann, "ann")


@pytest.mark.parametrize("private", [False, True])
async def test_a_restore_in_place_keeps_the_blocks_of_the_replaced_store(nodes, tmp_path, private):
    ann, bob, eve = await nodes.start("ann"), *await nodes.several(2)
    await bob.publish(post())
    await ann.follow(bob.id)
    await ann.sync(bob.address)
    await ann.backup(tmp_path / "backup")
    await ann.block(eve.id, private=private)
    cat = await nodes.start()
    await bob.block(cat.id)
    await ann.sync(bob.address)
    await nodes.stop(ann)
    await Node(tmp_path / "ann").restore(tmp_path / "backup")
    ann = await nodes.start("ann")
    assert (await gets(eve, ann), await gets(cat, bob, ann)) == (False, False)
    assert await gets(cat, ann)
    await ann.publish_many([post()] * 3, force=True)
    ann = await restarted(nodes, ann, "ann")
    assert not await gets(eve, ann)
    await ann.unblock(eve.id)
    assert await gets(eve, ann)
    assert await gets(eve, await restarted(nodes, ann, "ann"))


@pytest.mark.parametrize("loss", ["repair", "forget"])
async def test_a_block_outlives_its_message_until_the_feed_is_whole_again(nodes, loss):
    ann, eve = await nodes.several(2)
    await ann.publish(post())
    stale = await keeper_of(nodes, ann)
    await ann.block(eve.id)
    relay = await keeper_of(nodes, ann, name="relay")
    if loss == "repair":
        damage.spoil(damage.store_of(nodes, "relay"), ann.id, 2)
        await relay.verify(repair=True)
    else:
        await relay.forget(ann.id)
        await relay.request(ann.id)
    await relay.sync(stale.address)
    assert (await relay.clock(), await gets(eve, ann, relay)) == ({ann.id: 1}, False)
    relay = await restarted(nodes, relay, "relay")
    assert not await gets(eve, ann, relay)
    await ann.unblock(eve.id)
    await relay.sync(ann.address)
    assert await gets(eve, ann, relay)
    assert await gets(eve, ann, await restarted(nodes, relay, "relay"))


async def test_a_relay_serves_no_feed_whose_blocks_it_has_stopped_learning(nodes):
    ann, relay, eve = await nodes.start("ann"), await nodes.start("relay"), await nodes.start()
    await ann.append("sensor", 1)
    await relay.follow(ann.id)
    await relay.sync(ann.address)
    assert await gets(eve, ann, relay)
    await relay.unfollow(ann.id)
    await ann.block(eve.id)
    await ann.sync(relay.address)
    for _ in range(2):
        assert not await gets(eve, ann, relay)
        async with visiting(relay.address) as connection:
            assert await source(connection, "createHistoryStream", {"id": ann.id}) == []
        relay = await restarted(nodes, relay, "relay")
    assert "not served to others" in " ".join((await relay.explain(ann.id)).summary)

    restored = await nodes.start(secret=nodes.folder / "ann" / "secret")
    await restored.sync(relay.address)
    assert await restored.clock() == {ann.id: 1}, "its author still gets it"
    await relay.follow(ann.id)
    await relay.sync(ann.address)
    assert (await gets(eve, ann, relay), await gets(await nodes.start(), ann, relay)) == (
        False,
        True,
    )


async def test_an_imported_feed_is_served_until_it_is_known_to_have_gone_on(nodes):
    ann, relay, eve, stranger = await nodes.several(4)
    await ann.publish(post())
    await relay.import_archive(await archive_of(ann))
    await ann.block(eve.id)
    await stranger.import_archive(await archive_of(ann))
    await stranger.sync(relay.address)
    assert await gets(eve, ann, relay), "a stranger's bare word withholds nothing"
    await ann.sync(relay.address)
    assert not await gets(eve, ann, relay)
    await relay.import_archive(await archive_of(ann))
    assert (await gets(eve, ann, relay), await gets(await nodes.start(), ann, relay)) == (
        False,
        True,
    )


async def test_a_feed_that_a_restart_takes_out_of_range_is_not_served(nodes):
    ann, eve, relay = *await nodes.several(2), await nodes.start("relay")
    await ann.publish(post())
    await relay.follow(ann.id)
    await relay.sync(ann.address)
    await nodes.stop(relay)
    relay = await nodes.start("relay", hops=0)
    assert (ann.id in await relay.clock(), await gets(eve, ann, relay)) == (True, False)


async def test_an_imported_feed_is_served_after_a_restart_unless_it_was_fetched_since(nodes):
    ann, bob, eve, relay = *await nodes.several(3), await nodes.start("relay")
    for author in (ann, bob):
        await author.publish(post())
        await relay.import_archive(await archive_of(author))
    await relay.request(bob.id)
    await relay.request(bob.id, stop=True)
    relay = await restarted(nodes, relay, "relay")
    assert (await gets(eve, ann, relay), await gets(eve, bob, relay)) == (True, False)


@pytest.mark.parametrize("paused_first", [False, True])
async def test_a_relay_with_no_room_for_a_block_withholds_that_feed(
    nodes, monkeypatch, paused_first
):
    ann, bob, eve, relay = *await nodes.several(3), await nodes.start("relay")
    for author in (ann, bob):
        await author.publish(post())
        await relay.request(author.id)
        await relay.sync(author.address)
    relay = await restarted(nodes, relay, "relay")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=1000))
    await ann.block(eve.id)
    if paused_first:
        other = await nodes.start()
        await relay.request((await other.publish(post())).author)
        with pytest.raises(StorageError):
            await relay.sync(other.address)
    await ann.connect(relay.address)
    with pytest.raises(NetworkError, match="no progress"):
        await ann.caught_up(relay.id, timeout=0.3)

    async def is_withheld():
        return "not served to others" in " ".join((await relay.explain(ann.id)).summary)

    await eventually(is_withheld)
    await eve.request(ann.id, bob.id)
    await eve.sync(relay.address)
    assert await eve.clock() == {bob.id: 1}
