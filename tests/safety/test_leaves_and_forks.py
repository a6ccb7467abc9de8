"""Forks are cured and holds end between a hub and a small dialler, as between any two nodes."""

from ebt_node.node.node import services_of
from ebt_node.replication import leaves
from ebt_node.sim.fleet.records import id_for
from ebt_node.storage.network import peers
from tests.safety.test_forks import branches
from tests.support.nodes import eventually, head, holds, parted, post
from tests.support.twins import keeper_of, twin_of, wipe

OTHERS = [id_for(f"other{number}") for number in range(80)]


def is_leaf(node, hub):
    return services_of(hub).ebt.links[node.id].listed is not None


async def test_a_feed_flows_again_once_the_hub_gives_up_its_branch(nodes):
    one, other = await branches(nodes, 2, 5, 8)
    small, hub = await keeper_of(nodes, one), await keeper_of(nodes, other)
    await hub.request(*OTHERS)
    await small.sync(hub.address)
    assert await small.forks()
    await hub.forget(one.id)
    await hub.request(one.id)
    await small.connect(hub.address)
    await holds(hub, one.id, 5)


async def test_a_restored_hub_goes_on_from_a_peer_that_knew_it_as_forked(nodes):
    ann = await nodes.start("ann")
    await ann.append("log", 1)
    stale, twin = await keeper_of(nodes, ann), await twin_of(nodes, ann)
    await twin.append("log", 2, 3, force=True)
    await ann.append("log", "a mistake")
    bob = await keeper_of(nodes, twin)
    await bob.sync(ann.address)
    await wipe(nodes, ann, "ann")
    ann = await nodes.start("ann")
    await ann.request(*OTHERS)
    await bob.connect(ann.address)
    await holds(ann, f"{ann.id}/log", 3)
    await stale.sync(ann.address)
    assert (await ann.append("log", 4)).sequence == 4


async def test_a_witness_that_is_a_leaf_and_does_not_want_a_log_ends_its_hold(nodes):
    hub, witness = await nodes.start("hub"), await nodes.start()
    await hub.append("log", 1)
    await witness.request(hub.id)
    port = int(witness.address.partition("~")[0].rpartition(":")[2])
    address = {"host": "127.0.0.1", "port": port, "key": witness.id}
    await hub.publish({"type": "pub", "address": address})
    keeper = await keeper_of(nodes, hub)
    await wipe(nodes, hub, "hub")
    hub = await nodes.start("hub")
    await hub.request(*OTHERS)
    await keeper.connect(hub.address)
    await holds(hub, log := f"{hub.id}/log", 1)
    assert witness.id in services_of(hub).guard.refusal(log)
    await witness.connect(hub.address)
    await eventually(lambda: services_of(hub).guard.refusal(log) is None)
    assert is_leaf(witness, hub)


async def test_the_many_refusals_of_a_peer_that_has_become_a_leaf_are_deleted(nodes, monkeypatch):
    monkeypatch.setattr(leaves, "MAX_LISTED_FEEDS", 10)
    hub, small = await nodes.several(2)
    await hub.request(small.id, *OTHERS)
    await small.publish(post())

    async def remembered():
        await parted(hub, small)
        await services_of(hub).committer.flush()
        return (await services_of(hub).opened.store.read(peers.saved_clock, small.id)).clock

    with monkeypatch.context() as before:
        before.setattr(leaves, "MAX_LEAF_FEEDS", 0)
        await small.sync(hub.address)
    assert len(await remembered()) > len(OTHERS)
    await small.publish(post())
    await small.sync(hub.address)
    assert await remembered() == {small.id: 2, hub.id: -1}
    assert head(hub, small.id) == 2
