"""Once an unfollow or a block by the feed of `members_of` is stored, that peer gets nothing."""

import pytest

from ebt_node import NetworkError
from ebt_node.node.node import services_of
from tests.peering.test_toy_transport import unix_transport  # noqa: F401
from tests.support.nodes import eventually, head, holds, is_connected, post

REVOKE = pytest.mark.parametrize("revoke", ["unfollow", "block"])


async def fleet(nodes, **options):
    """The news must cross `near` to reach `far`, where the device is."""
    hq, device = await nodes.start(members_of="me"), await nodes.start(**options)
    near = await nodes.start(members_of=hq.id, logs="*")
    far = await nodes.start(members_of=hq.id, logs="*", **options)
    for member in (near, far, device):
        await hq.follow(member.id)
    await hq.connect(near.address)
    await holds(near, hq.id, 3)
    await far.connect(near.address)
    await holds(far, hq.id, 3)
    return hq, near, far, device


def open_connections(node):
    return [peer for peer in services_of(node).manager.peers.values() if not peer.connection.closed]


@REVOKE
@pytest.mark.parametrize("device_dials", [True, False])
@pytest.mark.parametrize("transport", ["tcp", "libp2p", "registered"])
async def test_the_news_crosses_two_relays_and_ends_the_connection(
    nodes, revoke, device_dials, transport
):
    options = {"libp2p": {"libp2p": "127.0.0.1:0"}, "registered": {"listen": None}}
    hq, near, far, device = await fleet(nodes, **options.get(transport, {}))
    dialler, dialled = (device, far) if device_dials else (far, device)
    address = dialled.libp2p_address if transport == "libp2p" else dialled.address
    assert address.startswith({"tcp": "net:", "libp2p": "/ip4", "registered": "unix:"}[transport])
    await dialler.connect(address)
    await eventually(lambda: len(open_connections(far)) == 2)

    await getattr(hq, revoke)(device.id)
    await holds(far, hq.id, 4)

    assert [peer.id for peer in open_connections(far)] == [near.id]
    await eventually(lambda: not open_connections(device))
    with pytest.raises(NetworkError, match="refuses us" if device_dials else "is revoked"):
        await dialler.connect(address)


@REVOKE
async def test_its_feeds_stay_and_are_fetched_no_more(nodes, revoke):
    hq, near, far, device = await fleet(nodes)
    await far.request(device.id)
    await device.append("sensor", 1)
    await device.request(hq.id)
    await device.connect(far.address)
    await holds(near, log := f"{device.id}/sensor", 1)
    await holds(device, hq.id, 3)

    await getattr(hq, revoke)(device.id)
    await holds(far, hq.id, 4)
    await device.append("sensor", 2)
    go_between = await nodes.start(logs="*")
    await go_between.request(device.id)
    await go_between.sync(device.address)
    await far.sync(go_between.address)

    assert (head(go_between, log), head(far, log), head(device, hq.id)) == (2, 1, 3)
    assert (await far.explain(device.id, log="sensor")).interest == "revoked"
    assert services_of(far).ebt.holdings.is_shunned(device.id)


async def test_a_follow_brings_it_back_and_it_is_dialled_again(nodes):
    hq, _, far, device = await fleet(nodes)
    await far.connect(device.address)
    await hq.unfollow(device.id)
    await eventually(lambda: not is_connected(far, device))
    assert "is revoked" in (await far.peers())[-1].error
    await device.publish(post())
    await hq.follow(device.id)
    await holds(hq, device.id, 1)


@REVOKE
async def test_what_is_stored_with_the_revocation_is_not_sent(nodes, revoke):
    hq, _, far, device = await fleet(nodes)
    await device.request(hq.id)
    await device.connect(far.address)
    await holds(device, hq.id, 3)
    said = {"following": False} if revoke == "unfollow" else {"blocking": True}
    await hq.publish_many([post(), {"type": "contact", "contact": device.id, **said}, post()])
    await holds(far, hq.id, 6)
    await eventually(lambda: not is_connected(device, far))
    assert head(device, hq.id) <= 4


@REVOKE
async def test_a_topic_message_that_it_signed_is_not_passed_on(nodes, revoke):
    hq, device, go_between = await nodes.start(members_of="me"), *await nodes.several(2)
    await hq.follow(go_between.id)
    await getattr(hq, revoke)(device.id)
    await device.connect(go_between.address)
    await go_between.connect(hq.address)
    async with hq.subscribe("chat") as at_hq, go_between.subscribe("chat") as between:
        await go_between.broadcast("chat", "first", min_peers=1)
        await device.broadcast("chat", "revoked", min_peers=1)
        assert [(await anext(between)).data for _ in range(2)] == [b"first", b"revoked"]
        await eventually(lambda: services_of(hq).pubsub.counters.refused)
        await go_between.broadcast("chat", "last")
        assert [(await anext(at_hq)).data for _ in range(2)] == [b"first", b"last"]


async def test_a_topic_message_that_awaits_a_validator_is_not_passed_on(nodes):
    hq, device, other = await nodes.start(members_of="me"), *await nodes.several(2)
    for member in (device, other):
        await hq.follow(member.id)
        await member.connect(hq.address)
    revoked = []

    async def revoke_meanwhile(event):
        if event.sender == device.id:
            revoked.append(await hq.unfollow(device.id))
        return True

    async with hq.subscribe("chat", validator=revoke_meanwhile), other.subscribe("chat") as heard:
        await eventually(lambda: services_of(hq).pubsub.describe()[0].eager)
        await device.broadcast("chat", "revoked", min_peers=1)
        await eventually(lambda: services_of(hq).pubsub.counters.accepted)
        await hq.broadcast("chat", "last")
        assert revoked
        assert (await anext(heard)).data == b"last"
