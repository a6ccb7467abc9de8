"""Request skipping is never trusted: a peer that went backwards catches up in one sync."""

import shutil

import pytest

from tests.support.nodes import holds, post
from tests.support.ssb_peer import SsbPeer
from tests.support.twins import keeper_of, wipe


async def roll_back(nodes, node, name):
    """Put an old copy of the whole home in its place, so that nothing there shows the loss."""
    await nodes.stop(node)
    shutil.rmtree(nodes.folder / name)
    shutil.copytree(nodes.folder / "old", nodes.folder / name)


@pytest.mark.parametrize("lose", [wipe, roll_back])
@pytest.mark.parametrize("loser_dials", [True, False])
async def test_a_peer_that_lost_data_regains_all_of_it_in_one_sync(nodes, lose, loser_dials):
    friends = await nodes.several(3)
    bob = await nodes.start("bob", logs="*")
    for friend in friends:
        await bob.follow(friend.id)
        await friend.append("sensor", "old")
    await bob.append("diary", "old")
    ann = await keeper_of(nodes, *friends, bob, name="ann")
    await bob.sync(ann.address)
    await nodes.stop(bob)
    shutil.copytree(nodes.folder / "bob", nodes.folder / "old")
    bob = await nodes.start("bob", logs="*")
    await bob.append("diary", "new")
    for author in (*friends[:2], bob):
        await author.publish(post("new"))
        await author.append("sensor", "new")
        await ann.sync(author.address)
    for _ in range(2):
        await bob.sync(ann.address)
    await nodes.stop(ann)
    await lose(nodes, bob, "bob")
    ann, bob = await nodes.start("ann", logs="*"), await nodes.start("bob", logs="*")
    await (bob.sync(ann.address) if loser_dials else ann.sync(bob.address))
    assert await bob.clock() == await ann.clock()
    again = await bob.sync(ann.address)
    assert (again.received, again.bytes_in + again.bytes_out < 4096) == (0, True)
    assert (await bob.publish(post())).sequence == 7
    assert (await bob.append("diary", "next")).sequence == 3


@pytest.mark.interop
@pytest.mark.parametrize("lose", [wipe, roll_back])
async def test_the_own_feed_comes_back_from_a_javascript_peer(nodes, tmp_path, lose):
    bob = await nodes.start("bob")
    await bob.publish(post("old"))
    async with SsbPeer(tmp_path / "js", "--throttle", 0) as js:
        await js.call("request", feed=bob.id)
        await bob.sync(js.address)
        await nodes.stop(bob)
        shutil.copytree(nodes.folder / "bob", nodes.folder / "old")
        bob = await nodes.start("bob")
        await bob.publish_many(map(post, range(9)))
        for _ in range(2):
            await bob.sync(js.address)
        for sequence, js_dials in ((10, False), (11, True)):
            await lose(nodes, bob, "bob")
            bob = await nodes.start("bob")
            await (js.call("connect", address=bob.address) if js_dials else bob.sync(js.address))
            await holds(bob, bob.id, sequence)
            assert (await bob.publish(post())).sequence == sequence + 1
            await bob.sync(js.address)
            await js.call("wait", feed=bob.id, seq=sequence + 1)
