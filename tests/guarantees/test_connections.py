"""No connection is kept while dead, leaked, or dialled for ever, and no good address is lost."""

import asyncio
import itertools
import re
import socket
from dataclasses import replace

import pytest

from ebt_node import (
    EbtError,
    InvalidInputError,
    NetworkError,
    Node,
    PublishRefusedError,
    StorageError,
)
from ebt_node.netproto.addresses import parse_addresses
from ebt_node.node.node import services_of
from tests.support.nodes import eventually, post, sockets_to
from tests.support.proxy import proxy_to
from tests.support.ssb_wire import pass_time

LOOPBACK = "127.0.0.1:0"
on_each_transport = pytest.mark.parametrize("kind", ["address", "libp2p_address"])


@pytest.fixture
def closed():
    """Gives the same peer's address at a port where nothing listens."""
    held = []

    def at_closed_port(address):
        held.append(socket.socket())
        held[-1].bind(("127.0.0.1", 0))
        return str(replace(parse_addresses(address)[0], port=held[-1].getsockname()[1]))

    yield at_closed_port
    for one in held:
        one.close()


async def connected(node):
    return [peer for peer in await node.peers() if peer.connected]


async def passing_time_until(work):
    """Run the work with the clock hurried, for as long as it waits on timers."""
    task = asyncio.ensure_future(work)
    while not task.done():
        await pass_time(0.1, 0.1)
        await asyncio.wait([task], timeout=0.005)
    return task.result()


# Dead links.


@on_each_transport
async def test_both_ends_notice_a_silent_link_within_30_seconds(nodes, kind):
    ann, bob = await nodes.several(2, libp2p=LOOPBACK)
    async with proxy_to(getattr(ann, kind)) as proxy:
        await bob.connect(proxy.address)
        await pass_time(3)
        proxy.freeze()
        proxy.answering.clear()
        await pass_time(10)
        assert [len(await connected(node)) for node in (ann, bob)] == [1, 1]
        await pass_time(20, 0.5)
        assert [await connected(node) for node in (ann, bob)] == [[], []]
        proxy.answering.set()
        await passing_time_until(eventually(lambda: connected(bob)))


async def test_a_link_that_dies_under_a_backlog_is_noticed_as_soon(nodes):
    ann, bob = await nodes.several(2)
    await bob.request(ann.id, log="bulk")
    async with proxy_to(bob.address) as proxy:
        await ann.connect(proxy.address)
        await ann.append("bulk", 0, public=True)
        await ann.caught_up(bob.id)
        proxy.freeze()
        proxy.answering.clear()
        for _ in range(40):
            await ann.append("bulk", bytes(250_000), public=True)
        # The kernel's last acknowledgements follow the real clock, and each is a sign of life.
        link, silent = services_of(ann).manager.peers[bob.id].connection, 0
        while await connected(ann):
            assert silent < 30
            delivered = link.bytes_out - link.undelivered_bytes
            await pass_time(0.5, 0.5)
            silent = silent + 0.5 if delivered == link.bytes_out - link.undelivered_bytes else 0
        assert "silent for 25 s" in (await ann.explain("me")).peers[0].error


@on_each_transport
async def test_an_idle_link_is_kept_for_under_20_bytes_a_second(nodes, kind):
    ann, bob = await nodes.several(2, libp2p=LOOPBACK)
    await bob.connect(getattr(ann, kind))
    await pass_time(10)
    (before,) = await bob.peers()
    await pass_time(300, 1.25)
    (after,) = await bob.peers()
    assert after.since == before.since and after.connected
    assert 0 < after.bytes_in + after.bytes_out - before.bytes_in - before.bytes_out < 300 * 20


@pytest.mark.parametrize("verb", ["sync", "connect"])
@pytest.mark.parametrize("we_dialled", [True, False])
async def test_a_working_address_replaces_a_dead_connection(nodes, verb, we_dialled):
    ann, bob = await nodes.several(2)
    await bob.request(ann.id)
    dialler, listener = (bob, ann) if we_dialled else (ann, bob)
    async with proxy_to(listener.address) as proxy:
        await dialler.connect(proxy.address)
        await dialler.caught_up(listener.id)
        proxy.freeze()
        proxy.answering.clear()
        message = await ann.publish(post())
        await passing_time_until(getattr(bob, verb)(ann.address))
        if verb == "connect":
            await bob.caught_up(ann.id)
        assert await bob.get(message.id)


async def test_connect_fails_if_the_connection_is_dead_and_so_is_the_address(nodes, closed):
    ann, bob = await nodes.several(2)
    async with proxy_to(ann.address) as proxy:
        await bob.connect(proxy.address)
        await bob.caught_up(ann.id)
        proxy.freeze()
        with pytest.raises(NetworkError, match="refused"):
            await passing_time_until(bob.connect(closed(ann.address)))


async def test_a_live_connection_is_used_and_not_replaced(nodes):
    ann, bob = await nodes.several(2)
    first = await bob.connect(ann.address)
    await bob.sync(ann.address)
    assert (await bob.connect(ann.address)).since == first.since


# Several addresses.


@on_each_transport
async def test_an_address_that_never_worked_displaces_no_good_one(nodes, closed, kind):
    ann, bob = await nodes.start(libp2p=LOOPBACK), await nodes.start("bob")
    good = getattr(ann, kind)
    await bob.connect(good)
    for _ in range(12):
        await bob.connect(closed(good))
    await nodes.stop(bob)
    bob = await nodes.start("bob", connect=closed(good))
    assert [peer.address for peer in await eventually(lambda: connected(bob))] == [good]


async def test_a_peer_that_has_moved_is_found_at_its_other_address(nodes):
    ann, bob = await nodes.start(), await nodes.start("bob")
    async with proxy_to(ann.address) as old:
        await bob.connect(old.address)
        await bob.connect(ann.address)
    await eventually(lambda: sockets_to(ann.address) and not old.open and connected(bob))
    await nodes.stop(bob)
    bob = await nodes.start("bob", redial=False)
    assert [peer.address for peer in await bob.peers()] == [ann.address]


@pytest.mark.parametrize("way", ["sync", "connect", "libp2p", "setting", "join", "invite"])
async def test_each_alternative_of_an_address_is_tried(nodes, closed, way):
    ann = await nodes.start(libp2p=LOOPBACK)
    await ann.publish(post())
    good = ann.libp2p_address if way == "libp2p" else ann.address
    parts = [closed(good), good]
    if way == "invite":
        seed = (await ann.create_invite()).partition("~")[2]
        parts = [f"{part}:{seed}" for part in parts]
    text = ";".join(["dht:unused~noauth", *parts])
    bob = await nodes.start(**{"setting": {"connect": text}, "join": {"join": text}}.get(way, {}))
    if way == "sync":
        await bob.request(ann.id)
        assert (await bob.sync(text)).received == 1
        return
    if way not in ("setting", "join"):
        await (bob.use_invite if way == "invite" else bob.connect)(text)
    assert [peer.address for peer in await eventually(lambda: connected(bob))] == [good]


async def test_an_alternative_that_never_answers_does_not_hold_up_the_next(nodes):
    ann, bob = (
        await nodes.start(),
        await nodes.start(settings={"limits": {"handshake_seconds": 9e9}}),
    )
    async with proxy_to(ann.address) as hole:
        hole.answering.clear()
        peer = await passing_time_until(bob.connect(f"{hole.address};{ann.address}"))
        assert (peer.address, hole.accepted) == (ann.address, 1)
        await eventually(lambda: not hole.open)


async def test_a_slow_address_whose_proof_is_on_its_way_is_not_raced_by_a_fast_one(nodes):
    ann, bob = await nodes.several(2, settings={"limits": {"handshake_seconds": 9e9}})
    async with proxy_to(ann.address) as slow, proxy_to(ann.address) as fast:
        slow.lets_through = 1
        slow.relaying.clear()
        connecting = asyncio.create_task(bob.connect(f"{slow.address};{fast.address}"))
        await slow.waiting.wait()
        await pass_time(5)
        assert (fast.accepted, await connected(ann)) == (1, [])
        slow.relaying.set()
        first = await connecting
        await bob.caught_up(ann.id)
        assert [peer.since for peer in await connected(bob)] == [first.since]
        await eventually(lambda: not fast.open)


async def test_a_dial_ends_when_the_peer_dials_us_and_replaces_nothing(nodes):
    ann, bob = await nodes.several(2, settings={"limits": {"handshake_seconds": 9e9}})
    async with proxy_to(ann.address) as hole:
        hole.answering.clear()
        connecting = asyncio.create_task(bob.connect(hole.address))
        await eventually(lambda: hole.accepted)
        await ann.connect(bob.address)
        assert (await connecting).address is None
        await eventually(lambda: not hole.open)


async def test_a_connection_that_answers_its_check_late_is_kept(nodes):
    ann, bob = await nodes.several(2, settings={"limits": {"handshake_seconds": 9e9}})
    async with proxy_to(ann.address) as old, proxy_to(ann.address) as new:
        first = await bob.connect(old.address)
        await bob.caught_up(ann.id)
        old.relaying.clear()
        new.relaying.clear()
        connecting = asyncio.create_task(bob.connect(new.address))
        await passing_time_until(new.waiting.wait())
        old.relaying.set()
        await bob.caught_up(ann.id)
        new.relaying.set()
        assert (await connecting).since == first.since


async def test_an_address_that_is_edited_out_of_the_config_is_not_dialled_again(nodes, closed):
    ann, config = await nodes.start(), nodes.folder / "bob" / "config.toml"
    config.parent.mkdir()
    config.write_text(f'connect = ["{ann.address}"]')
    bob = await nodes.start("bob")
    await eventually(lambda: connected(bob))
    await nodes.stop(bob)
    config.write_text(f'connect = ["{(tunnel := closed(ann.address))}"]')
    bob = await nodes.start("bob")

    async def failed():
        return [peer for peer in await bob.peers() if peer.error]

    assert [(peer.address, peer.connected) for peer in await eventually(failed)] == [
        (tunnel, False)
    ]


async def test_a_restore_under_another_config_still_waits_for_the_peers_of_the_old_one(nodes):
    (pub, other), ann = await nodes.several(2), await nodes.start("ann")
    await nodes.stop(ann)
    (nodes.folder / "ann" / "config.toml").write_text(f'connect = ["{pub.address}"]')
    ann = await nodes.start("ann")
    await other.request(ann.id)
    await ann.publish(post())
    await ann.sync(other.address)
    await ann.backup(nodes.folder / "backup")
    await nodes.stop(ann)
    await nodes.stop(pub)
    (nodes.folder / "copy").mkdir()
    (nodes.folder / "copy" / "config.toml").write_text("hops = 2")
    secret = nodes.folder / "ann" / "secret"
    await Node(nodes.folder / "copy", secret=secret).restore(nodes.folder / "backup")
    for _ in range(2):
        copy = await nodes.start("copy")
        await copy.sync(other.address)
        with pytest.raises(PublishRefusedError, match=re.escape(pub.id)):
            await copy.publish(post())
        await nodes.stop(copy)


async def test_disconnect_stops_the_dialling_though_the_disk_is_full(nodes, monkeypatch):
    ann, bob = await nodes.start(), await nodes.start("bob")
    await bob.connect(ann.address)

    def full(*_):
        raise StorageError("the disk is full")

    monkeypatch.setattr("ebt_node.storage.network.peers.set_address", full)
    with pytest.raises(StorageError, match="full"):
        await bob.disconnect(ann.id)
    await pass_time(5)
    assert await connected(bob) == []


async def test_when_every_alternative_fails_each_cause_is_named(nodes, closed):
    ann, bob, cat = await nodes.several(3)
    first, second = closed(ann.address), closed(ann.address)
    with pytest.raises(NetworkError) as failure:
        await bob.sync(f"{first};{second}")
    for address in (first, second):
        assert f":{parse_addresses(address)[0].port}: the connection was refused" in str(
            failure.value
        )
    with pytest.raises(InvalidInputError, match="different peers"):
        await bob.connect(f"{ann.address};{cat.address}")
    assert await bob.peers() == []


# Whatever happens to a dial or its caller.


@pytest.mark.parametrize("verb", ["sync", "connect", "libp2p", "use_invite"])
async def test_a_call_that_is_cancelled_at_any_point_leaks_no_connection(nodes, verb):
    ann, bob = await nodes.several(2, libp2p=LOOPBACK)
    code = await ann.create_invite(1000)
    target = {"libp2p": ann.libp2p_address, "use_invite": code}.get(verb, ann.address)
    call = getattr(bob, verb.replace("libp2p", "connect"))
    # uvloop may need only ten turns for the whole call, so none of the first is passed over.
    cancelled = 0
    for turns in itertools.chain(range(12), itertools.count(12, 2)):
        calling = asyncio.create_task(call(target))
        for _ in range(turns):
            await asyncio.sleep(0)
        if calling.done():
            break
        calling.cancel()
        await asyncio.wait([calling])
        await bob.publish(post())  # What the call had queued for the disk is there now.
        if verb != "sync" and await bob.peers():
            break  # It got so far that the peer is now one to stay connected to.
        await eventually(lambda: not sockets_to(ann.address, ann.libp2p_address))
        cancelled += 1
    assert cancelled >= 6


async def test_a_cancelled_caller_harms_no_other_and_they_share_one_dial(nodes):
    ann, bob = await nodes.several(2)
    async with proxy_to(ann.address) as proxy:
        leaving, staying = (asyncio.create_task(bob.sync(proxy.address)) for _ in range(2))
        await eventually(lambda: proxy.accepted)
        leaving.cancel()
        await staying
        assert proxy.accepted == 1
        await eventually(lambda: not proxy.open)


async def test_a_sync_that_times_out_in_the_handshake_closes_its_socket(nodes):
    ann, bob = await nodes.several(2)
    async with proxy_to(ann.address) as hole:
        hole.answering.clear()
        with pytest.raises(NetworkError, match="did not answer"):
            await bob.sync(hole.address, timeout=0.05)
        await eventually(lambda: not hole.open)


@on_each_transport
async def test_closing_the_node_ends_its_dials_and_leaves_no_task(nodes, kind):
    ann = await nodes.start(libp2p=LOOPBACK)
    async with proxy_to(getattr(ann, kind)) as hole:
        hole.answering.clear()
        before, bob = asyncio.all_tasks(), await nodes.start(connect=hole.address)
        calling = asyncio.create_task(bob.connect(hole.address))
        await eventually(lambda: hole.accepted)
        await nodes.stop(bob)
        with pytest.raises(EbtError, match="the node is closed"):
            await calling
        await eventually(lambda: asyncio.all_tasks() <= before)


async def test_a_peer_that_is_disconnected_while_it_is_dialled_stays_away(nodes):
    ann = await nodes.start()
    async with proxy_to(ann.address) as hole:
        hole.answering.clear()
        bob = await nodes.start(connect=hole.address)
        await eventually(lambda: hole.accepted)
        await bob.disconnect(ann.id)
        await eventually(lambda: not hole.open)
        await pass_time(120, 5)
        assert (hole.accepted, await bob.peers()) == (1, [])


async def test_a_peer_that_is_blocked_during_the_dial_is_not_kept(nodes):
    ann, bob = await nodes.several(2)
    async with proxy_to(ann.address) as slow:
        slow.relaying.clear()
        calling = asyncio.create_task(bob.sync(slow.address))
        await eventually(lambda: slow.accepted)
        await bob.block(ann.id)
        slow.relaying.set()
        with pytest.raises(NetworkError, match="you block"):
            await calling
    assert await connected(bob) == []


async def test_a_peer_that_is_down_is_dialled_ever_more_rarely(nodes):
    ann = await nodes.start(allow=[])
    async with proxy_to(ann.address) as proxy:
        await nodes.start(connect=proxy.address)
        for _ in range(300):
            await pass_time(2, 2)
            await eventually(lambda: not proxy.open)
        assert 10 < proxy.accepted < 25


async def test_the_nodes_own_address_is_not_dialled_for_ever(nodes, caplog):
    ann = await nodes.start("ann")
    address = ann.address
    await nodes.stop(ann)
    ann = await nodes.start("ann", listen=address[4:].partition("~")[0], connect=address)
    await pass_time(5)
    assert "own address" in (await ann.peers())[0].error
    assert "will try again" not in caplog.text


@on_each_transport
async def test_dials_that_cross_settle_on_one_connection(nodes, kind):
    for lead in range(6):
        ann, bob = await nodes.several(2, libp2p=LOOPBACK)
        addresses = [getattr(node, kind) for node in (ann, bob)]
        first = asyncio.create_task(ann.connect(addresses[1]))
        for _ in range(lead):
            await asyncio.sleep(0)
        await asyncio.gather(first, bob.connect(addresses[0]))
        await eventually(lambda addresses=addresses: len(sockets_to(*addresses)) == 1)
        kept = sockets_to(*addresses)
        await pass_time(6)
        assert sockets_to(*addresses) == kept
        await asyncio.gather(nodes.stop(ann), nodes.stop(bob))
