"""A node whose own feed may be behind fetches before it signs."""

import asyncio
import io
import shutil

import pytest

from ebt_node import PublishRefusedError
from ebt_node.node.feeds import fork_guard
from ebt_node.node.node import services_of
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds.publish_locks import HoldReason
from tests.support import damage
from tests.support.nodes import eventually, head, holds, is_connected, post
from tests.support.scripted_ebt import scripted_ebt_peer
from tests.support.twins import archive_of, keeper_of, secret_of, twin_of, wipe


@pytest.fixture
async def ann(nodes):
    ann = await nodes.start("ann")
    await ann.publish_many(map(post, range(10)))
    return ann


async def is_held(node, log=None):
    key = node.id + (f"/{log}" if log else "")
    return services_of(node).guard.refusal(key) is not None


def claimed(victim, liar):
    return services_of(victim).ebt.links[liar.id].clock.get(victim.id)


async def test_a_restored_key_signs_nothing_until_it_has_fetched_its_feed(nodes, ann):
    bob = await keeper_of(nodes, ann)
    secret = secret_of(nodes, ann)
    await nodes.stop(ann)
    ann = await nodes.start("new", secret=secret)
    for sign in (ann.follow(bob.id), ann.publish(post()), ann.append("sensor", 1)):
        with pytest.raises(PublishRefusedError, match=r"sync with a peer.*--force"):
            await sign
    assert await ann.clock() == {}
    assert "publishing is held" in (await ann.status()).warnings[0]
    await nodes.stop(ann)
    ann = await nodes.start("new")
    assert await is_held(ann)
    await ann.sync(bob.address)
    await nodes.stop(ann)
    ann = await nodes.start("new")
    assert (await ann.follow(bob.id)).sequence == 11
    assert (await ann.status()).warnings == []


async def test_a_secret_found_with_no_store_is_held(nodes, ann):
    await wipe(nodes, ann, "ann")
    assert await is_held(await nodes.start("ann"))


async def test_zero_a_refusal_and_an_echo_of_our_own_copy_confirm_nothing(nodes, ann):
    twin = await twin_of(nodes, ann, "twin")
    await ann.publish(post("the twin lacks this"))
    stranger, newcomer = await nodes.several(2)
    await newcomer.request(ann.id)
    for _ in range(2):
        await twin.sync(stranger.address)
        await twin.sync(newcomer.address)
        assert head(newcomer, ann.id) == 10
        assert await is_held(twin)
        await nodes.stop(twin)
        twin = await nodes.start("twin")
    await newcomer.sync(ann.address)
    await twin.sync(newcomer.address)
    assert (await twin.publish(post())).sequence == 12


async def test_the_highest_claim_among_connected_peers_counts(nodes, ann):
    bob, settings = await keeper_of(nodes, ann), {"replication": {"timeout": 0.05}}
    twin = await nodes.start(secret=secret_of(nodes, ann), settings=settings)
    async with scripted_ebt_peer({ann.id: 50}, dialled_by=twin) as liar:
        await twin.connect(bob.address)
        await holds(twin, ann.id, 10)
        assert "reaches sequence 50 elsewhere and 10 here" in (await twin.status()).warnings[0]
        await twin.disconnect(liar.id)
    assert (await twin.publish(post())).sequence == 11


async def test_a_peer_that_leaves_half_way_is_still_believed(nodes, ann):
    stale = await keeper_of(nodes, ann)
    bodies = [canonical.compact(message.to_json()["value"]) async for message in ann.read("me")]
    twin = await nodes.start(secret=secret_of(nodes, ann))
    async with scripted_ebt_peer({ann.id: 1510}, dialled_by=twin) as leaver:
        leaver.send(ann.id, 1, bodies)
        await holds(twin, ann.id, 10)
        await twin.disconnect(leaver.id)
    await twin.sync(stale.address)
    with pytest.raises(PublishRefusedError, match="reaches sequence 1510"):
        await twin.publish(post())


async def test_each_own_log_waits_for_a_peer_that_holds_it(nodes, ann):
    await ann.append("sensor", 1, 2, 3)
    bob, cat = await keeper_of(nodes, ann), await nodes.start()
    await cat.request(ann.id)
    await cat.sync(ann.address)
    twin = await nodes.start(secret=secret_of(nodes, ann))
    await twin.sync(cat.address)
    with pytest.raises(PublishRefusedError, match="your log 'sensor'"):
        await twin.append("sensor", 4)
    assert (await twin.append("fresh", 1)).sequence == 1
    await twin.sync(bob.address)
    assert (await twin.append("sensor", 4)).sequence == 4


async def test_force_lifts_only_the_hold_that_is_in_the_way_and_for_good(nodes, ann):
    await ann.append("sensor", 1, public=True)
    await ann.append("other", 1, public=True)
    twin = await twin_of(nodes, ann, "twin")
    await twin.append("sensor", 2, force=True)
    await nodes.stop(twin)
    twin = await nodes.start("twin")
    assert [await is_held(twin, log) for log in ("sensor", "other", None)] == [False, True, True]
    await twin.publish(post(), force=True)
    await twin.publish(post())
    assert await is_held(twin, "other")


async def test_a_node_that_sees_its_key_write_elsewhere_stops_until_told(nodes, ann):
    await ann.append("sensor", 1)
    bob, twin = await keeper_of(nodes, ann), await twin_of(nodes, ann)
    for device in (ann, twin):
        await device.connect(bob.address)
        await device.caught_up(bob.id)
    await twin.publish(post("from the other device"))
    await holds(ann, ann.id, 12)
    await ann.caught_up(bob.id)
    for sign in (ann.publish(post()), ann.append("sensor", 2)):
        with pytest.raises(PublishRefusedError, match="another device"):
            await sign
    assert (await ann.publish(post(), force=True)).sequence == 13


async def test_a_bare_claim_holds_a_running_node_only_briefly(nodes, ann, monkeypatch):
    monkeypatch.setattr(fork_guard, "CLAIM_SECONDS", 0.05)
    async with scripted_ebt_peer(dialled_by=ann) as liar:
        liar.claim({ann.id: 10**6})
        await eventually(lambda: claimed(ann, liar) == 10**6)
        assert (await ann.publish(post())).sequence == 11
        assert is_connected(ann, liar)


async def test_a_publish_waits_for_what_a_peer_has_offered_of_the_own_feed(nodes, ann):
    await nodes.stop(ann)
    shutil.copytree(nodes.folder / "ann", nodes.folder / "copy")
    ann = await nodes.start("ann")
    await ann.publish_many(map(post, range(500)))
    bob = await keeper_of(nodes, ann)
    copy = await nodes.start("copy")
    await copy.connect(bob.address)
    await eventually(lambda: copy.progress().total == 510)
    assert (await copy.publish(post())).sequence == 511


async def test_importing_the_own_feed_is_no_confirmation(nodes, ann):
    twin = await nodes.start(secret=secret_of(nodes, ann))
    await twin.import_archive(await archive_of(ann))
    assert head(twin, ann.id) == 10
    assert await is_held(twin)


@pytest.mark.parametrize("log", [None, "sensor"])
async def test_a_store_that_went_backwards_in_silence_reuses_no_sequence(nodes, ann, log):
    """The node was killed, and the tail of its write-ahead log was then lost."""
    await ann.append("sensor", 1)
    wal = nodes.folder / "ann" / "store.sqlite-wal"
    size = wal.stat().st_size
    await (ann.append(log, 2) if log else ann.publish(post()))
    shutil.copytree(nodes.folder / "ann", nodes.folder / "killed")
    damage.overwrite(nodes.folder / "killed" / wal.name, size + 100, b"\xff" * 100)
    bob = await keeper_of(nodes, ann)
    killed = await nodes.start("killed")
    assert sum((await killed.clock()).values()) == 12
    assert await is_held(killed, log)
    await killed.sync(bob.address)
    assert await killed.clock() == await ann.clock()
    assert not await is_held(killed, log)


@pytest.mark.parametrize("log", [None, "sensor"])
async def test_own_messages_beyond_a_gap_in_an_archive_show_how_long_the_feed_is(nodes, ann, log):
    await ann.append("sensor", 1)
    stale = await keeper_of(nodes, ann)
    for value in (2, 3):
        last = await (ann.append(log, value) if log else ann.publish(post(value)))
    lines = (await archive_of(ann)).readlines()
    twin = await nodes.start(secret=secret_of(nodes, ann))
    result = await twin.import_archive(io.BytesIO(lines[-1 if log else -2]))
    await twin.sync(stale.address)
    if log:  # A log may start anywhere, so the archive has given its head.
        assert (await twin.append(log, 4)).sequence == last.sequence + 1
    else:
        with pytest.raises(PublishRefusedError, match=f"sequence {last.sequence} elsewhere"):
            await twin.publish(post())
    assert (result.imported, result.rejected) == ((1, 0) if log else (0, 1))


async def test_an_announced_own_log_is_held_even_if_a_crash_lost_its_hold(nodes, ann):
    await ann.append("sensor", 1)
    cat, twin = await nodes.start(), await nodes.start("twin", secret=secret_of(nodes, ann))
    await cat.request(ann.id)
    await cat.sync(ann.address)
    await twin.sync(cat.address)
    await nodes.stop(twin)
    damage.run_sql(damage.store_of(nodes, "twin"), "DELETE FROM meta WHERE key LIKE 'hold:%'")
    twin = await nodes.start("twin")
    with pytest.raises(PublishRefusedError, match="your log 'sensor'"):
        await twin.append("sensor", "a second first entry")


@pytest.mark.parametrize("later", [0, 2])
async def test_what_a_peer_held_on_an_earlier_connection_confirms_nothing(nodes, ann, later):
    await ann.append("sensor", 1)
    bob, log = await keeper_of(nodes, ann), f"{ann.id}/sensor"
    await nodes.stop(ann)
    shutil.copytree(nodes.folder / "ann", nodes.folder / "copy")
    ann = await nodes.start("ann")
    for value in range(later):
        await ann.append("sensor", value)
    await bob.sync(ann.address)
    copy, held_at = await nodes.start("copy"), []
    guard = services_of(copy).guard
    guard.place(log, HoldReason.BEHIND)

    def is_free():
        held_at.append(head(copy, log))
        return guard.refusal(log) is None

    freed = asyncio.create_task(services_of(copy).driver.changed.until(is_free))
    await copy.sync(bob.address)
    await freed
    assert held_at[-2:] == [1 + later] * 2
