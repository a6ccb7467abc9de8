"""The list of members never goes backwards, and a copy of a node is as closed as the node."""

import tomllib

import pytest

from ebt_node import NetworkError, Node
from ebt_node.config.audience import Audience
from ebt_node.node.node import services_of
from ebt_node.storage.keys import ids
from tests.support.damage import spoil, store_of
from tests.support.nodes import head, post

A, B = (ids.feed_id(bytes([n]) * 32) for n in (1, 2))


def members(node):
    return services_of(node).ebt.holdings.members.admitted


async def revoked_one(nodes, hq):
    """Leaves a peer that holds the feed from before `gone` was unfollowed and `late` followed."""
    gone, late, stale = await nodes.several(3)
    await hq.follow(stale.id)
    await hq.follow(gone.id)
    await stale.request(hq.id)
    await stale.sync(hq.address)
    await hq.unfollow(gone.id)
    await hq.follow(late.id)
    return gone, late, stale


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("loss", ["forget", "repair", "closed repair", "restore"])
async def test_a_stale_copy_readmits_nobody(nodes, tmp_path, loss, restarts):
    hq = await nodes.start()
    relay = await nodes.start("relay", members_of=hq.id)
    await relay.backup(tmp_path / "backup")
    gone, late, stale = await revoked_one(nodes, hq)
    await hq.sync(relay.address)

    if loss == "forget":
        await relay.forget(hq.id)
    else:
        await nodes.stop(relay)
        if loss == "restore":
            await Node(tmp_path / "relay").restore(tmp_path / "backup")
        else:
            spoil(store_of(nodes, "relay"), hq.id, 2)
        if loss == "closed repair":
            await Node(tmp_path / "relay").verify(repair=True)
        relay = await nodes.start("relay", members_of=hq.id)
        await relay.verify(repair=True)
    await stale.sync(relay.address)
    if restarts:
        await nodes.stop(relay)
        relay = await nodes.start("relay", members_of=hq.id)

    assert head(relay, hq.id) == 2
    assert members(relay) == {stale.id, late.id}
    with pytest.raises(NetworkError, match="refuses us"):
        await gone.sync(relay.address)

    await hq.follow(gone.id)
    await hq.unfollow(late.id)
    await hq.sync(relay.address)
    assert members(relay) == {stale.id, gone.id}
    await nodes.stop(relay)
    assert members(await nodes.start("relay", members_of=hq.id)) == {stale.id, gone.id}


async def test_headquarters_keeps_its_list_through_a_restore_and_can_change_it(nodes, tmp_path):
    hq = await nodes.start("hq", members_of="me")
    await hq.follow(A)
    await hq.backup(tmp_path / "backup")
    await hq.unfollow(A)
    await hq.follow(B)
    await nodes.stop(hq)
    await Node(tmp_path / "hq").restore(tmp_path / "backup")

    hq = await nodes.start("hq")
    assert members(hq) == {B}
    await hq.unfollow(B, force=True)
    await hq.publish_many([post(), post()], force=True)
    assert members(hq) == set()
    await nodes.stop(hq)
    assert members(await nodes.start("hq")) == set()


async def test_an_invite_that_is_newer_than_the_backup_keeps_its_logs(nodes, tmp_path):
    hq = await nodes.start("hq")
    await hq.backup(tmp_path / "backup")
    await hq.create_invite(share=["commands", "firmware"])
    await nodes.stop(hq)
    await Node(tmp_path / "hq").restore(tmp_path / "backup")
    assert (await (await nodes.start("hq")).invites())[0].share == ["commands", "firmware"]


async def test_the_disk_budget_spares_the_feed_that_names_the_members(nodes):
    hq, device = await nodes.several(2)
    relay = await nodes.start(members_of=hq.id, settings={"disk_budget": 1000})
    await hq.follow(device.id)
    await hq.publish_many(map(post, range(9)))
    await hq.sync(relay.address)
    await services_of(relay).eviction.settle()
    await hq.unfollow(device.id)
    await hq.sync(relay.address)
    assert (head(relay, hq.id), members(relay)) == (11, set())


async def test_a_backup_remembers_an_argument_that_no_file_shows(nodes, tmp_path):
    await nodes.stop(await nodes.start("relay", members_of=A))
    async with Node(tmp_path / "relay", readonly=True) as relay:
        await relay.backup(tmp_path / "backup")
        await relay.export_archive(tmp_path / "archive")
    await Node(tmp_path / "copy").restore(tmp_path / "backup")
    assert tomllib.loads((tmp_path / "copy/config.toml").read_text()) == {"members_of": A}
    assert (tmp_path / "archive").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("one", "other", "both"),
    [
        ({}, {"members_of": A}, {"members_of": A}),
        ({"members_of": A}, {"members_of": A, "allow": (B,)}, {"members_of": A}),
        ({"members_of": A}, {"members_of": B}, {"allow": ()}),
        ({"allow": (B,)}, {"members_of": A, "allow": (B,)}, {"allow": ()}),
    ],
)
def test_two_audiences_narrow_to_one_that_is_no_more_open_than_either(one, other, both):
    assert Audience(**one).within(Audience(**other)) == Audience(**both)
    assert Audience(**other).within(Audience(**one)) == Audience(**both)
