"""What a node says of itself is so, and it closes when it is told to."""

import asyncio
import itertools
import shutil
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from ebt_node import HomeBusyError, NetworkError, Node, StorageError
from tests.support import damage
from tests.support.nodes import eventually, post
from tests.support.twins import archive_of, keeper_of, twin_of


async def test_a_read_only_node_claims_nothing_about_the_peers_of_a_running_one(nodes):
    ann, bob = await nodes.start("ann"), await nodes.start()
    await ann.connect(bob.address)
    async with Node(nodes.folder / "ann", readonly=True) as reader:
        for ask in (reader.peers, reader.status, reader.progress):
            with pytest.raises(HomeBusyError, match="another node runs"):
                await ask()
        await ann.follow(bob.id)
        explained = await reader.explain(bob.id)
        assert (explained.wanted, explained.summary[0][:9]) == (True, "Not known")
        await nodes.stop(ann)
        assert (await reader.status()).messages == 1


@pytest.mark.slow
async def test_the_status_command_beside_an_app_gives_what_is_held_and_no_more(nodes, homes):
    await (await nodes.start("ann")).publish(post())
    status = homes("ann").one("status")
    assert (status["messages"], status["peers"], status["progress"]) == (1, None, None)
    assert "another program runs this node" in homes("ann").run("status").stdout
    assert "another node runs" in homes("ann").fails("peers")


async def test_a_sync_fails_on_both_sides_if_a_damaged_record_cannot_be_sent(nodes):
    ann, bob = await nodes.start("ann"), await nodes.start()
    await ann.publish_many([post("x" * 5000)] * 5)
    damage.spoil(damage.store_of(nodes, "ann"), ann.id, 3)
    await bob.request(ann.id)
    for one, other in ((ann, bob), (bob, ann)):
        with pytest.raises(NetworkError, match=r"is damaged; run `ebt-node verify --repair`"):
            await one.sync(other.address)


async def test_a_sync_names_the_feed_that_it_left_out_for_a_fork(nodes):
    ann = await nodes.start()
    await ann.publish(post())
    twin = await twin_of(nodes, ann)
    for device in (ann, twin):
        await device.publish(post(id(device)), force=True)
    one, other = await keeper_of(nodes, ann), await keeper_of(nodes, twin)
    assert (await one.sync(other.address)).refused == [
        f"{ann.id} was left out: it holds another branch"
    ]


async def test_status_says_when_a_reader_makes_the_write_ahead_log_grow(nodes):
    ann = await nodes.start("ann")
    with closing(sqlite3.connect(nodes.folder / "ann" / "store.sqlite")) as reader:
        reader.execute("BEGIN").execute("SELECT * FROM records").fetchall()
        for _ in range(10):
            await ann.append("log", bytes(1_000_000), public=True)
        assert "keeps a transaction open" in (await ann.status()).warnings[0]
    assert (await ann.status()).warnings == []


@pytest.mark.slow
async def test_fetching_leaves_room_on_the_disk_by_default(nodes, monkeypatch):
    ann, bob = await nodes.start(), await nodes.start("bob")
    for _ in range(30):
        await ann.append("endless", bytes(500_000), public=True)
    await bob.request(ann.id, log="endless")
    room = (1 << 30) + 4_000_000

    def disk_usage(path):
        used = sum(file.stat().st_size for file in (nodes.folder / "bob").iterdir())
        return SimpleNamespace(total=100 << 30, free=room - used)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    with pytest.raises(StorageError, match="disk_reserve"):
        await bob.sync(ann.address)
    assert (await bob.clock()).get(f"{ann.id}/endless", 0) < 16
    assert "fetching is paused" in (await bob.status()).warnings[0]
    assert (await bob.publish(post())).sequence == 1, "the reserve is for the node's own writing"

    async def has_resumed():
        return not (await bob.status()).warnings

    room = 50 << 30
    await eventually(has_resumed)
    await bob.sync(ann.address)
    assert (await bob.clock())[f"{ann.id}/endless"] == 30


@pytest.mark.parametrize("work", ["append", "request", "import"])
async def test_a_node_closes_while_tasks_write_in_a_loop(nodes, work):
    other, started, acknowledged = await nodes.start(), asyncio.Event(), []
    await other.publish(post())

    async def keep_writing(node):
        for number in itertools.count():
            if work == "append":
                acknowledged.append((await node.append("log", number)).sequence)
            elif work == "request":
                await node.request(other.id)
            else:
                await node.import_archive(await archive_of(other))
            started.set()

    async with Node(nodes.folder / "ann") as ann:
        writers = [asyncio.create_task(keep_writing(ann)) for _ in range(4)]
        await started.wait()
    outcomes = await asyncio.gather(*writers, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [StorageError] * 4
    clock = await (await nodes.start("ann")).clock()
    assert clock.get(f"{ann.id}/log", 0) == len(acknowledged)


async def test_a_wait_says_that_its_own_node_has_closed(nodes):
    ann = await nodes.start()
    waiting = asyncio.create_task(ann.held_by(await ann.publish(post())))
    await ann.status()
    await nodes.stop(ann)
    with pytest.raises(StorageError, match="the node is closed"):
        await waiting
