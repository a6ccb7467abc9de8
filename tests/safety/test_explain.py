"""`explain` names the reason that a feed is, or is not, arriving."""

import io

import pytest

from ebt_node import NetworkError
from ebt_node.node.node import services_of
from ebt_node.storage.network import peers
from tests.support.nodes import eventually, post
from tests.support.scripted_ebt import scripted_ebt_peer
from tests.support.signed import ANN, posts
from tests.support.twins import keeper_of, secret_of


async def meet(node, *others):
    for other in others:
        await node.connect(other.address)
        await node.caught_up(other.id)


def states(explained):
    return [peer.state for peer in explained.peers]


async def test_it_gives_the_path_and_what_each_peer_holds(nodes):
    me, ann, bob, stranger, newcomer = await nodes.several(5)
    await bob.publish(post())
    stale = await keeper_of(nodes, bob)
    await bob.publish(post())
    await ann.follow(bob.id)
    await me.follow(ann.id)
    await me.sync(ann.address)
    await meet(me, bob, stranger)
    found = await me.explain(bob.id)
    assert (found.sequence, found.hops, found.path) == (2, 2, [me.id, ann.id, bob.id])
    assert states(found) == ["level", "declined", "offline"]
    assert [(peer.holds, peer.source) for peer in found.peers[:2]] == [(2, True), (None, False)]
    assert found.summary[0].startswith("Up to date")
    assert all(peer.last_level for peer in found.peers)
    assert (await bob.explain("me")).summary[0] == "Written here. Peers known to hold all of it: 1."
    # These two are told of more, but cannot take it.
    await newcomer.request(bob.id)
    for peer in (stale, newcomer):
        with services_of(peer).driver.step() as ebt:
            ebt.pause("its disk is full")
        await me.connect(peer.address)
        await eventually(lambda peer=peer: has_heard(me, peer, bob.id))
    assert states(await me.explain(bob.id))[2:4] == ["behind", "empty"]


def has_heard(node, peer, feed):
    link = services_of(node).ebt.links.get(peer.id)
    return link is not None and feed in link.clock


async def test_it_names_each_reason_that_a_feed_is_not_fetched(nodes):
    me, ann, far, shunned, blocked = await nodes.several(5)
    await ann.block(shunned.id)
    await ann.append("sensor", 1)
    await me.follow(ann.id)
    await me.block(blocked.id)
    await meet(me, ann)
    for feed, log, interest, words in (
        (far, None, "out_of_range", "not within 2 hops"),
        (shunned, None, "out_of_range", f"{ann.id} has blocked its author"),
        (blocked, None, "blocked", "you block its author"),
        (ann, "sensor", "log_not_chosen", "request it with --log"),
    ):
        found = await me.explain(feed.id, log=log)
        assert (found.wanted, found.interest, states(found)) == (False, interest, ["not_asked"])
        assert words in found.summary[0]
    assert (await me.explain(shunned.id)).blocked_by == [ann.id]
    await me.request(ann.id, log="sensr")
    assert "announces no log" in (await me.explain(ann.id, log="sensr")).summary[-1]


async def test_it_shows_a_block_and_a_fork(nodes):
    me, ann, eve = await nodes.several(3)
    twin = await nodes.start(secret=secret_of(nodes, ann))
    await twin.publish(post(), force=True)
    await ann.block(eve.id)
    await me.request(ann.id)
    await me.sync(ann.address)
    await meet(me, eve, await keeper_of(nodes, twin))
    found = await me.explain(ann.id)
    assert (states(found), found.forked_at) == (["blocked", "other_branch", "offline"], 1)
    assert found.summary[0].startswith("Forked")


async def test_a_feed_whose_author_has_blocked_us_says_so(nodes):
    me, ann = await nodes.several(2)
    await ann.publish(post())
    await me.request(ann.id)
    relay = await keeper_of(nodes, ann)
    await meet(me, relay)
    await ann.block(me.id)
    await relay.sync(ann.address)
    await eventually(lambda: services_of(me).ebt.links[relay.id].clock.get(ann.id) != 1)
    assert "its author blocks you" in (await me.explain(ann.id)).summary[0]
    await me.disconnect(relay.id)
    with pytest.raises(NetworkError) as refusal:
        await me.sync(ann.address)
    assert "block" in str(refusal.value)
    assert str(refusal.value) in (await me.explain(ann.id)).summary[0]


async def test_what_a_peer_offered_before_it_left_is_not_up_to_date(nodes):
    me, level = await nodes.several(2)
    for node in (me, level):
        await node.import_archive(io.BytesIO(posts(1)[0].body))
        await node.request(ANN.id)
    await meet(me, level)
    async with scripted_ebt_peer({ANN.id: 5}, dialled_by=me) as peer:
        await me.disconnect(peer.id)
    assert (await me.status()).sync == "incomplete"
    assert "offered up to 5, but none of those" in (await me.explain(ANN.id)).summary[0]


async def test_a_frozen_peer_is_neither_level_nor_syncing(nodes):
    me, ann = await nodes.start(), await nodes.start()
    await ann.publish(post())
    await me.request(ann.id)
    await meet(me, ann)
    assert ((await me.peers())[0].state, (await me.status()).sync) == ("level", "up_to_date")
    services_of(me).manager.peers[ann.id].is_unresponsive = True
    assert ((await me.peers())[0].state, (await me.status()).sync) == ("unresponsive", "offline")
    assert "stopped answering" in (await me.explain(ann.id)).summary[0]


async def test_it_tells_a_source_at_work_from_one_that_has_stalled(nodes):
    me = await nodes.start(settings={"replication": {"timeout": 0.3}})
    patient = await nodes.start(settings={"replication": {"timeout": 600}})
    for node in (me, patient):
        await node.request(ANN.id)

    async def stalled():
        return states(found := await me.explain(ANN.id)) == ["stalled"] and found

    async with scripted_ebt_peer({ANN.id: 1}, dialled_by=me):
        assert "stalled" in (await eventually(stalled)).summary[0]
        assert ((await me.peers())[0].state, (await me.status()).sync) == ("stalled", "stalled")
    async with scripted_ebt_peer({ANN.id: 1}, dialled_by=patient):
        found = await patient.explain(ANN.id)
        assert {(await patient.peers())[0].state, (await patient.status()).sync} == {"syncing"}
    assert (states(found), found.summary[0]) == (["sending"], "Arriving: peers hold up to 1.")


async def test_a_stopped_node_recalls_what_peers_held_and_the_last_error(nodes):
    ann = await nodes.start()
    await ann.publish(post())
    me, address = await keeper_of(nodes, ann, name="me"), ann.address
    await nodes.stop(ann)
    with pytest.raises(NetworkError) as failure:
        await me.sync(address)
    await nodes.stop(me)
    found = await (await nodes.start("me", readonly=True)).explain(ann.id)
    (peer,) = found.peers
    assert (peer.state, peer.holds, peer.error) == ("offline", 1, str(failure.value))
    assert peer.last_level <= peer.error_at
    assert (found.interest, "no peer is connected" in found.summary[0]) == ("requested", True)


async def test_remembered_errors_are_bounded(nodes, monkeypatch):
    monkeypatch.setattr(peers, "MAX_REMEMBERED_ERRORS", 5)
    store = services_of(await nodes.start()).opened.store
    for number in range(9):
        await store.write(peers.note_error, str(number), None, "\ud800" * 1000, 0)
    errors = await store.read(peers.last_errors, "any")
    assert {peer: len(error) for peer, (error, _) in errors.items()} == dict.fromkeys("45678", 300)
