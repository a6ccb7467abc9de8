"""A restored node signs nothing until it has heard from all who may hold more of its feed."""

import re
import time

import pytest

from ebt_node import NetworkError, Node, PublishRefusedError
from tests.support import damage
from tests.support.nodes import post
from tests.support.twins import keeper_of


async def restored_elsewhere(nodes, name="new"):
    secret = nodes.folder / "ann" / "secret"
    await Node(nodes.folder / name, secret=secret).restore(nodes.folder / "backup")
    return await nodes.start(name, redial=False)


@pytest.mark.parametrize("log", [None, "sensor"])
async def test_the_hold_names_each_peer_that_the_backup_dials(nodes, log):
    def sign(node):
        return node.append(log, 1) if log else node.publish(post())

    ann = await nodes.start("ann")
    await sign(ann)
    await sign(ann)
    near, far = await keeper_of(nodes, ann), await keeper_of(nodes, ann)
    for peer in (near, far):
        await ann.connect(peer.address)
    await ann.backup(nodes.folder / "backup")
    await ann.disconnect(near.id)
    assert await ann.held_by(await sign(ann)) == [far.id]
    await nodes.stop(ann)

    ann = await restored_elsewhere(nodes)
    await ann.sync(near.address)
    await nodes.stop(ann)
    ann = await nodes.start("new", redial=False)
    with pytest.raises(PublishRefusedError, match=re.escape(far.id)) as refusal:
        await sign(ann)
    assert near.id not in str(refusal.value)
    await ann.sync(far.address)
    assert (await sign(ann)).sequence == 4


@pytest.mark.parametrize("way_out", ["sync", "disconnect", "force"])
async def test_a_dialled_peer_that_lacks_the_feed_is_waited_for_too(nodes, way_out):
    ann, stranger = await nodes.start("ann"), await nodes.start()
    await ann.publish(post())
    keeper = await keeper_of(nodes, ann)
    await ann.connect(stranger.address)
    await ann.backup(nodes.folder / "backup")
    await nodes.stop(ann)
    ann = await restored_elsewhere(nodes)
    await ann.sync(keeper.address)
    assert stranger.id in (await ann.status()).warnings[0]
    if way_out == "sync":
        await ann.sync(stranger.address)
    if way_out == "disconnect":
        await ann.disconnect(stranger.id)
    assert (await ann.publish(post(), force=way_out == "force")).sequence == 2


async def test_a_restored_key_waits_for_the_pub_that_its_feed_names(nodes):
    ann, pub = await nodes.start("ann"), await nodes.start()
    await ann.use_invite(await pub.create_invite())
    stale = await keeper_of(nodes, ann)
    await ann.held_by(await ann.publish(post()))
    await nodes.stop(ann)
    ann = await nodes.start(secret=nodes.folder / "ann" / "secret")
    await ann.sync(stale.address)
    with pytest.raises(PublishRefusedError, match=re.escape(pub.id)):
        await ann.publish(post())
    await ann.sync(pub.address)
    assert (await ann.publish(post())).sequence == 4


def shift_clock(monkeypatch, seconds):
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + seconds * 10**9)


async def test_a_slow_clock_does_not_make_the_own_feed_look_like_another_devices(
    nodes, monkeypatch
):
    ann = await nodes.start("ann")
    await ann.publish(post())
    await ann.append("sensor", 1)
    keeper = await keeper_of(nodes, ann)
    shift_clock(monkeypatch, -3600)
    ann = await nodes.start(secret=nodes.folder / "ann" / "secret")
    await ann.sync(keeper.address)
    assert (await ann.publish(post())).sequence == 3
    assert (await ann.append("sensor", 2)).sequence == 2


async def test_another_device_is_noticed_though_its_clock_is_slow(nodes, monkeypatch):
    shift_clock(monkeypatch, -3600)
    other = await nodes.start("ann")
    await other.publish(post())
    keeper = await keeper_of(nodes, other)
    with monkeypatch.context() as here:
        shift_clock(here, 3600)
        ann = await nodes.start(secret=nodes.folder / "ann" / "secret")
    await ann.connect(keeper.address)
    await ann.caught_up(keeper.id)
    await other.publish(post())
    await other.sync(keeper.address)
    await anext(ann.read("me", start=2, live=True))
    with pytest.raises(PublishRefusedError, match="another device"):
        await ann.publish(post())


async def backed_up_with_a_log(nodes, dialled):
    """Ann's backup and `near` have two entries of her log. `far` is about to get more."""
    ann = await nodes.start("ann")
    for value in (1, 2):
        await ann.append("sensor", value)
    near, far = await keeper_of(nodes, ann), await keeper_of(nodes, ann, name="far")
    for peer in (near, far) if dialled else ():
        await ann.connect(peer.address)
    await ann.backup(nodes.folder / "backup")
    await nodes.stop(ann)
    return await nodes.start("ann", redial=False), near, far


@pytest.mark.parametrize("dialled", [False, True])
@pytest.mark.parametrize("obstacle", ["a damaged record", "a tail", "a tail that it will replace"])
async def test_a_peer_that_has_more_and_cannot_give_it_keeps_the_hold(nodes, obstacle, dialled):
    ann, near, far = await backed_up_with_a_log(nodes, dialled)
    for value in range(3, 11):
        await ann.append("sensor", value)
    await ann.sync(far.address)
    await nodes.stop(ann)
    if obstacle == "a damaged record":
        damage.spoil(damage.store_of(nodes, "far"), f"{ann.id}/sensor", 3)
        await nodes.stop(far)
        far = await nodes.start("far", logs="*")
    else:
        await far.request(ann.id, log="sensor", keep=2)
    if obstacle == "a tail that it will replace":
        await far.request(ann.id, log="sensor")

    ann = await restored_elsewhere(nodes)
    with pytest.raises(NetworkError, match="not level") as failure:
        await ann.sync(far.address)
    assert "--keep" not in str(failure.value)
    await ann.sync(near.address)
    with pytest.raises(PublishRefusedError, match="reaches sequence 10 elsewhere and 2 here"):
        await ann.append("sensor", "a second third entry")
