"""Named logs between real nodes."""

import pytest

from ebt_node import InvalidInputError
from ebt_node.node.node import services_of
from ebt_node.storage.formats import logs
from ebt_node.storage.formats.values import MAX_ENTRY_BYTES
from tests.support.counting import calls_to
from tests.support.nodes import collect, holds, post


async def values(node, author, log):
    return [entry.value async for entry in node.read(author.id, log=log)]


async def count_to(node, log, last, first=1):
    for start in range(first, last + 1, 10):
        await node.append(log, *range(start, start + 10), public=True)


async def test_one_log_crosses_a_relay_live_and_the_others_stay_behind(nodes):
    ann, relay, cat = await nodes.start(), await nodes.start(logs="*"), await nodes.start()
    await ann.append("sensor", {"celsius": 21.5}, b"raw bytes", public=True)
    await ann.append("diary", "private enough", public=True)
    await relay.request(ann.id)
    await cat.request(ann.id, log="sensor")
    await relay.connect(ann.address)
    await cat.connect(relay.address)
    last = await ann.append("sensor", None, public=True)
    entries = await collect(cat.read(ann.id, log="sensor", live=True, limit=3))
    assert [entry.value for entry in entries] == [{"celsius": 21.5}, b"raw bytes", None]
    assert entries[-1] == last
    await holds(relay, f"{ann.id}/diary", 1)
    await cat.caught_up(relay.id)
    assert await cat.clock() == {ann.id: 2, f"{ann.id}/sensor": 3}


async def test_a_pattern_fetches_the_matching_logs_that_a_followed_feed_announces(nodes):
    ann, bob = await nodes.start(), await nodes.start(logs=["sensor-*"])
    for name in ("sensor-1", "sensor-2", "diary"):
        await ann.append(name, name, public=True)
    await bob.follow(ann.id)
    await bob.sync(ann.address)
    assert {key[54:] for key in await bob.clock()} == {"", "sensor-1", "sensor-2"}


async def test_a_window_starts_at_the_tail_and_stays_small(nodes):
    ann, bob = await nodes.start(), await nodes.start("bob")
    await count_to(ann, "ticks", 1000)
    await bob.request(ann.id, log="ticks", keep=25)
    assert (await bob.sync(ann.address)).received == 1 + 30
    assert await values(bob, ann, "ticks") == list(range(971, 1001))
    await nodes.stop(bob)
    bob = await nodes.start("bob")
    await bob.connect(ann.address)
    await count_to(ann, "ticks", 1200, first=1001)
    await holds(bob, f"{ann.id}/ticks", 1200)
    assert await values(bob, ann, "ticks") == list(range(1171, 1201))
    assert (await bob.status()).messages == 1 + 30


async def test_a_peer_that_wants_the_whole_log_starts_from_a_tail(nodes):
    ann, tail, cat = await nodes.several(3)
    await count_to(ann, "ticks", 100)
    await tail.request(ann.id, log="ticks", keep=10)
    await tail.sync(ann.address)
    await cat.request(ann.id, log="ticks")
    await cat.connect(tail.address)
    await cat.caught_up(tail.id)
    assert "entries 1 to 90" in (await cat.status()).warnings[0]
    await cat.sync(ann.address)
    assert await values(cat, ann, "ticks") == list(range(1, 101))


async def test_a_window_can_be_widened_to_the_whole_log_and_narrowed_again(nodes):
    ann, bob = await nodes.several(2)
    await count_to(ann, "ticks", 100)
    await bob.connect(ann.address)
    for keep, first in ((10, 91), (None, 1), (20, 81)):
        await bob.request(ann.id, log="ticks", keep=keep)
        await bob.caught_up(ann.id)
        assert await values(bob, ann, "ticks") == list(range(first, 101))


async def test_a_block_keeps_the_authors_logs_from_the_peer(nodes):
    ann, relay, eve = await nodes.several(3)
    await ann.block(eve.id)
    await ann.append("sensor", 1, public=True)
    for node in (relay, eve):
        await node.request(ann.id, log="sensor")
    await relay.sync(ann.address)
    await eve.sync(relay.address)
    assert await values(relay, ann, "sensor") == [1]
    assert await eve.clock() == {}


@pytest.mark.parametrize(
    ("log", "batch", "cause"),
    [
        ("sensor", [1, object()], "object"),
        ("sensor", [1, 2**64], "out of range"),
        ("sensor", [1, bytes(MAX_ENTRY_BYTES + 1)], "limit"),
        ("sensor", [], "1 to"),
        ("n" * 129, [1], "longer than 128"),
        ("", [1], "empty"),
    ],
)
async def test_a_bad_batch_writes_nothing_not_even_the_announcement(nodes, log, batch, cause):
    ann = await nodes.start()
    with pytest.raises(InvalidInputError, match=cause):
        await ann.append(log, *batch, public=True)
    assert await ann.clock() == {}


async def test_the_largest_block_and_a_long_run_of_small_ones_replicate(nodes):
    ann, bob = await nodes.several(2)
    await ann.append("big", *[bytes(logs.MAX_BLOCK_BYTES // 8 - 100)] * 8, public=True)
    for number in range(300):
        await ann.append("small", number, public=True)
    for log in ("big", "small"):
        await bob.request(ann.id, log=log)
    await bob.sync(ann.address)
    assert await bob.clock() == await ann.clock()
    query = "SELECT count(*) FROM records WHERE sealed"
    assert await services_of(bob).opened.store.read(lambda db: db.execute(query).fetchone()[0]) < 10


async def test_keep_is_refused_where_it_would_mean_nothing_or_lose_own_data(nodes):
    ann, bob = await nodes.several(2)
    await ann.publish(post())
    for feed, log, keep in ((bob.id, None, 5), (bob.id, "ticks", 0), ("me", "ticks", 5)):
        with pytest.raises(InvalidInputError, match="keep"):
            await ann.request(feed, log=log, keep=keep)


async def test_an_append_looks_at_no_other_log_of_its_author(nodes, monkeypatch):
    ann = await nodes.start("ann")
    for number in range(20):
        await ann.append(f"old-{number}", number, public=True)
    ebt, seen = services_of(ann).ebt, set()
    head_of, want = ebt.holdings.head, ebt.want
    monkeypatch.setattr(ebt.holdings, "head", lambda feed: seen.add(feed) or head_of(feed))
    monkeypatch.setattr(ebt, "want", lambda feed, *a, **k: seen.add(feed) or want(feed, *a, **k))
    await ann.append("new", 1, public=True)
    assert seen == {ann.id, f"{ann.id}/new"}


async def test_a_read_decodes_only_the_entries_that_it_gives(nodes, monkeypatch):
    ann = await nodes.start()
    await ann.append("sensor", *range(1, 101))
    decoded = calls_to(monkeypatch, logs, "unpack")
    assert [entry.value async for entry in ann.read("me", log="sensor", start=50, limit=2)] == [
        50,
        51,
    ]
    assert len(decoded) == 2
