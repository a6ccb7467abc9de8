"""`members_of`: whom a node lets in, whom it dials, and whose feeds it fetches."""

import cProfile
import pstats

import pytest

from ebt_node import InvalidInputError, NetworkError, Node
from ebt_node.config.settings import Config
from ebt_node.node.node import reload, services_of
from ebt_node.storage.keys import ids
from tests.support.nodes import eventually, head, holds, is_connected, parted, post


def wanted(node):
    return set(services_of(node).ebt.holdings.wanted) - {node.id}


async def is_refused(node, by):
    with pytest.raises(NetworkError, match=r"refuses us.*no member"):
        await node.sync(by.address)
    return True


async def test_a_follow_admits_and_the_relay_carries_the_members_logs(nodes):
    hq, device, stranger = await nodes.several(3)
    relay = await nodes.start(members_of=hq.id, logs="*")
    assert await is_refused(device, by=relay)
    assert "no member is known" in (await relay.status()).warnings[0]

    await hq.follow(device.id)
    await hq.follow(relay.id)
    await hq.sync(relay.address)
    await device.append("sensor", 1, 2)
    await device.sync(relay.address)

    assert head(relay, f"{device.id}/sensor") == 2
    assert await is_refused(stranger, by=relay)
    status = await relay.status()
    assert (status.members_of, status.members, status.warnings) == (hq.id, 2, [])
    assert (await relay.explain(device.id)).interest == "member"
    assert "not a member" in (await relay.explain(stranger.id)).summary[0]


@pytest.mark.parametrize("hops", [2, 3])
async def test_nobody_fetches_whom_the_members_follow(nodes, hops):
    hq = await nodes.start(members_of="me", hops=hops)
    relay, device, stranger = (
        await nodes.start(members_of=hq.id, hops=hops),
        *await nodes.several(2),
    )
    await hq.follow(device.id)
    await device.follow(stranger.id)
    await hq.sync(relay.address)
    await device.sync(relay.address)
    await hq.sync(relay.address)
    assert head(hq, device.id) == head(relay, device.id) == 1
    assert wanted(hq) == {device.id}
    assert wanted(relay) == {hq.id, device.id}


@pytest.mark.parametrize("hops", [0, 1])
async def test_a_device_with_fewer_hops_knows_the_members_and_fetches_none(nodes, hops):
    hq, other = await nodes.several(2)
    device = await nodes.start(members_of=hq.id, hops=hops)
    await hq.follow(other.id)
    await device.sync(hq.address)
    await other.sync(device.address)
    assert wanted(device) == {hq.id}
    assert f"hops is {hops}" in (await device.explain(other.id)).summary[0]
    assert "this node is no member" in (await device.status()).warnings[0]


@pytest.mark.slow
async def test_one_change_costs_the_same_however_many_members_there_are(nodes):
    """Counted in the calls that Python makes, at headquarters and at a relay together."""

    async def calls_with(members):
        hq = await nodes.start(members_of="me")
        relay = await nodes.start(members_of=hq.id, logs="*")
        feeds = [ids.feed_id(number.to_bytes(32)) for number in range(members + 1)]
        await hq.publish_many(
            {"type": "contact", "contact": feed, "following": True} for feed in feeds[1:]
        )
        await hq.connect(relay.address)
        await hq.caught_up(relay.id)
        await hq.follow(relay.id)
        await hq.caught_up(relay.id)
        with cProfile.Profile() as profile:
            await hq.follow(feeds[0])
            await hq.block(feeds[1])
            await hq.unfollow(feeds[2])
            await hq.caught_up(relay.id)
        assert (await relay.status()).members == members
        return pstats.Stats(profile).total_calls

    assert await calls_with(5_000) < await calls_with(10) + 5_000


async def test_an_empty_relay_learns_the_list_from_another(nodes):
    hq, device = await nodes.several(2)
    old, new = await nodes.several(2, members_of=hq.id)
    for member in (device, old, new):
        await hq.follow(member.id)
    await hq.sync(old.address)
    await new.connect(old.address)
    await holds(new, hq.id, 3)
    await device.sync(new.address)


async def test_two_relays_that_dial_each_other_meet_though_neither_is_followed(nodes):
    hq = await nodes.start()
    one = await nodes.start("one", members_of=hq.id)
    two = await nodes.start(members_of=hq.id, connect=one.address)
    await nodes.stop(one)
    one = await nodes.start("one", members_of=hq.id, connect=two.address)
    await hq.publish(post())
    await hq.sync(one.address)
    await holds(two, hq.id, 1)


async def test_a_peer_that_is_no_longer_dialled_is_no_longer_let_in(nodes):
    hq, peer = await nodes.several(2)
    relay = await nodes.start(members_of=hq.id)
    await relay.connect(peer.address)
    await relay.disconnect(peer.id)
    await eventually(lambda: not is_connected(peer, relay))
    assert await is_refused(peer, by=relay)


async def test_allow_adds_peers_and_any_block_or_revocation_outweighs_it(nodes):
    hq, laptop, stolen, shunned = await nodes.several(4)
    relay = await nodes.start(members_of=hq.id, allow=[laptop.id, stolen.id])
    await hq.follow(shunned.id)
    await hq.follow(stolen.id)
    await hq.unfollow(stolen.id)
    await relay.block(shunned.id)
    await hq.sync(relay.address)
    await laptop.sync(relay.address)
    assert await is_refused(stolen, by=relay)
    assert await is_refused(shunned, by=relay)


async def test_a_relays_own_follow_admits_nobody(nodes):
    hq, friend = await nodes.several(2)
    relay = await nodes.start(members_of=hq.id)
    await relay.follow(friend.id)
    assert await is_refused(friend, by=relay)


async def test_a_private_follow_admits_at_headquarters_alone(nodes):
    hq, device = await nodes.start(members_of="me"), await nodes.start()
    relay = await nodes.start(members_of=hq.id)
    await hq.follow(device.id, private=True)
    await hq.sync(relay.address)
    await device.sync(hq.address)
    assert await is_refused(device, by=relay)


async def test_members_may_dial_the_libp2p_port_of_a_private_network(nodes):
    caps = ids.to_base64(bytes(range(32)))
    hq = await nodes.start(members_of="me", caps=caps, libp2p="127.0.0.1:0")
    member, stranger = await nodes.several(2, caps=caps)
    await hq.follow(member.id)
    assert (await member.connect(hq.libp2p_address)).connected
    with pytest.raises(NetworkError):
        await stranger.connect(hq.libp2p_address)


async def test_a_running_node_takes_another_feeds_members(nodes):
    first, second, device = await nodes.several(3)
    relay = await nodes.start()
    await first.follow(device.id)
    await device.connect(relay.address)

    await reload(relay, Config(members_of=first.id))
    await eventually(lambda: not is_connected(relay, device))
    await first.sync(relay.address)
    await eventually(lambda: is_connected(relay, device))

    await reload(relay, Config(members_of=second.id))
    assert wanted(relay) == {second.id}
    assert await is_refused(first, by=relay)

    await reload(relay, Config())
    await first.sync(relay.address)


@pytest.mark.parametrize("value", ["", "hq", "@short.ed25519", ["me"]])
async def test_a_bad_value_is_refused_by_name(value):
    with pytest.raises(InvalidInputError, match="members_of"):
        await Node(None, members_of=value).__aenter__()


async def test_an_empty_variable_does_not_open_the_node(monkeypatch):
    monkeypatch.setenv("EBT_NODE_MEMBERS_OF", "")
    with pytest.raises(InvalidInputError, match="members_of"):
        await Node(None).__aenter__()


async def test_an_invited_device_hears_of_no_other_members_feeds(nodes):
    hq = await nodes.start(members_of="me", logs="*")
    for number in range(100):
        await hq.follow(ids.feed_id(bytes([number]) * 32))
    await hq.append("commands", "start")
    device = await nodes.start(listen=None)
    await device.use_invite(await hq.create_invite(share="commands"))
    await device.disconnect(hq.id)
    await parted(device, hq)

    await device.connect(hq.address)
    await device.caught_up(hq.id)
    link = services_of(hq).ebt.links[device.id]
    assert set(link.clock) == set(link.listed) == {hq.id, f"{hq.id}/commands", device.id}
    (peer,) = (await hq.explain(ids.feed_id(bytes(32)))).peers
    assert peer.state == "declined"
