"""Where `keep` has dropped entries, nobody is told that they are there, or is not told at all."""

import asyncio

import aiohttp
import pytest

from ebt_node import GapError, NetworkError
from tests.support.nodes import collect, post


async def append_singly(node, values):
    return [await node.append("log", value, public=True) for value in values]


async def keeping(nodes, author, keep, name=None):
    node = await nodes.start(name)
    await node.request(author.id, log="log", keep=keep)
    await node.sync(author.address)
    return node


def sequences(items):
    return [getattr(item, "message", item).sequence for item in items]


@pytest.fixture
async def ann(nodes):
    ann = await nodes.start("ann")
    await append_singly(ann, [1, 2])
    return ann


@pytest.mark.parametrize("connected", [False, True], ids=["skipped", "trimmed"])
@pytest.mark.parametrize("way", ["read", "changes"])
async def test_a_slow_reader_is_told_what_it_missed(nodes, ann, way, connected):
    bob, told = await keeping(nodes, ann, 10), []

    def reader(**options):
        if way == "read":
            return bob.read(ann.id, log="log", live=True, **options)
        return bob.changes(live=True, **options)

    strict, lenient = reader(), reader(on_gap=told.append)
    for items in (strict, lenient):
        while sequences([await anext(items)]) != [2]:
            pass
    if connected:
        await bob.connect(ann.address)
    for value in range(3, 41):
        await ann.held_by(await ann.append("log", value), int(connected))
    await bob.sync(ann.address)

    with pytest.raises(GapError, match="up to sequence 30") as gap:
        await anext(strict)
    assert sequences([await anext(lenient) for _ in range(10)]) == list(range(31, 41))
    assert [(one.feed, one.last) for one in told] == [(f"{ann.id}/log", 30)]
    rest = bob.read(ann.id, log="log", start=31) if way == "read" else bob.changes(gap.value.cursor)
    assert sequences(await collect(rest)) == list(range(31, 41))


async def test_a_saved_place_that_was_dropped_is_a_gap_and_a_new_reader_has_none(nodes, ann):
    bob = await keeping(nodes, ann, 3, "bob")
    saved = (await collect(bob.changes()))[-1].cursor
    for value in range(3, 11):
        await ann.append("log", value)
        await bob.sync(ann.address)
    await nodes.stop(bob)
    bob = await nodes.start("bob")
    for items in (bob.changes(saved), bob.read(ann.id, log="log", start=3)):
        with pytest.raises(GapError, match="up to sequence 7"):
            await anext(items)
    announcement, *entries = await collect(bob.changes())
    assert sequences(entries) == sequences(await collect(bob.read(ann.id, log="log"))) == [8, 9, 10]
    assert await collect(bob.changes(announcement.cursor)) == entries


async def test_a_reader_that_keeps_up_meets_no_gap(nodes, ann):
    bob = await keeping(nodes, ann, 2)
    await bob.connect(ann.address)
    changes = bob.changes((await collect(bob.changes()))[-1].cursor, live=True)
    for value in range(3, 20):
        await ann.append("log", value)
        assert (await anext(changes)).message.value == value


async def test_a_feed_that_the_disk_budget_dropped_unread_is_a_gap(nodes, ann):
    bob = await nodes.start(settings={"disk_budget": 5000})
    await bob.follow(ann.id)
    saved = (await anext(bob.changes())).cursor
    await ann.publish_many([post("x" * 1000)] * 10)
    await bob.sync(ann.address)
    while ann.id in await bob.clock():
        await bob.sync(ann.address)
    for items in (bob.changes(saved), bob.read(ann.id, start=2)):
        with pytest.raises(GapError):
            await anext(items)


@pytest.mark.slow
async def test_commands_and_routes_name_a_gap(nodes, ann, homes):
    bob = await keeping(nodes, ann, 3, "bob")
    saved = (await collect(bob.changes()))[-1].cursor
    await append_singly(ann, range(3, 11))
    await bob.sync(ann.address)
    await nodes.stop(bob)
    done = homes("bob").run("read", ann.id, "--log", "log", "--from", 3, status=1)
    assert "up to 7 were dropped" in done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["8", "9", "10"]

    served = homes("bob").serve()
    headers = {"Authorization": f"Bearer {served.token}"}
    async with aiohttp.ClientSession(served.http, headers=headers) as client:
        for path, query in (
            ("/api/changes", {"after": saved}),
            ("/api/messages", {"feed": ann.id, "log": "log", "from": 3}),
        ):
            async with client.get(path, params=query) as response:
                assert response.status == 404
                assert "up to sequence 7" in (await response.json())["error"]["message"]
        async with client.ws_connect("/api/events", params={"after": saved}) as socket:
            gap, entry = await socket.receive_json(), await socket.receive_json()
    assert (gap["type"], gap["feed"], gap["last"]) == ("gap", f"{ann.id}/log", 7)
    assert entry["entry"]["sequence"] == 8


@pytest.mark.parametrize("moment", ["connected", "gone", "restarted", "reconnected"])
async def test_held_by_names_only_a_peer_that_holds_that_entry(nodes, ann, moment):
    first, *_, last = await append_singly(ann, range(3, 21))
    bob = await keeping(nodes, ann, 2)
    if moment in ("restarted", "reconnected"):
        await nodes.stop(ann)
        ann = await nodes.start("ann")
    if moment in ("connected", "reconnected"):
        await ann.connect(bob.address)
        await ann.caught_up(bob.id)
    assert await ann.held_by(last) == [bob.id]
    with pytest.raises(NetworkError, match="only 0 of 1"):
        await ann.held_by(first, timeout=0.05)


async def test_held_by_asks_again_a_peer_that_has_narrowed_its_window(nodes, ann):
    (first, *_, last), bob = await append_singly(ann, range(3, 9)), await keeping(nodes, ann, 100)
    assert await ann.held_by(first) == [bob.id]
    await bob.request(ann.id, log="log", keep=1)
    await ann.connect(bob.address)
    await ann.caught_up(bob.id)
    assert await ann.held_by(last) == [bob.id]
    assert await ann.held_by(first, 0) == []


async def test_a_sync_across_a_gap_fails_and_every_report_names_it(nodes, ann):
    reader = await keeping(nodes, ann, None, "reader")
    await append_singly(ann, range(3, 21))
    await ann.publish(post())
    relay = await keeping(nodes, ann, 3)
    with pytest.raises(NetworkError, match="entries 3 to 17 are missing"):
        await reader.sync(relay.address)
    assert await reader.clock() == {ann.id: 2, f"{ann.id}/log": 2}, "all else has crossed"
    with pytest.raises(NetworkError, match="lacks entries from before 18"):
        await relay.sync(reader.address)

    await nodes.stop(reader)
    reader = await nodes.start("reader")
    assert "entries 3 to 17 are missing" in (await reader.status()).warnings[0]
    await reader.connect(relay.address)
    with pytest.raises(NetworkError, match="there is a gap"):
        await reader.caught_up(relay.id)
    (peer,), status = await reader.peers(), await reader.status()
    assert (peer.level, "3 to 17" in peer.error, "3 to 17" in status.warnings[0]) == (
        False,
        True,
        True,
    )
    assert status.progress.total - status.progress.current == 18
    assert (await reader.explain(ann.id, log="log")).summary[0].startswith("Not arriving")

    await reader.sync(ann.address)
    await asyncio.gather(reader.caught_up(relay.id), relay.caught_up(reader.id))
    assert ((await reader.status()).warnings, (await reader.peers())[0].level) == ([], True)


async def test_a_tail_stays_when_a_whole_log_ends_before_it(nodes, ann):
    stale = await keeping(nodes, ann, None)
    await append_singly(ann, range(3, 11))
    bob = await keeping(nodes, ann, 2)
    await bob.request(ann.id, log="log")
    assert "entries 1 to 8" in (await bob.sync(stale.address)).missing[-1]
    assert sequences(await collect(bob.read(ann.id, log="log"))) == [9, 10]
    await bob.sync(ann.address)
    assert sequences(await collect(bob.read(ann.id, log="log"))) == list(range(1, 11))
