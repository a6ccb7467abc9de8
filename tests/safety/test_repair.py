"""`verify --repair` drops what is damaged, and peers send it again."""

import random
from pathlib import Path

import pytest

from ebt_node import (
    HomeBusyError,
    InvalidInputError,
    NetworkError,
    Node,
    PublishRefusedError,
    StorageError,
)
from ebt_node.node.maintenance import worker
from ebt_node.storage.db.database import PAGE_BYTES
from tests.support import damage
from tests.support.nodes import collect, head, holds, post
from tests.support.twins import keeper_of

SEEDS = 30


@pytest.fixture
async def pair(nodes):
    """Ann has 101 messages and a log of 6. Bob holds them too."""
    ann = await nodes.start("ann")
    await ann.publish_many(map(post, range(100)))
    for _ in range(3):
        await ann.append("sensor", 1, 2, public=True)
    return ann, await keeper_of(nodes, ann, name="bob")


@pytest.mark.parametrize(("log", "sequence"), [("", 1), ("", 50), ("/sensor", 4)])
async def test_a_running_node_fetches_again_what_it_dropped(nodes, pair, log, sequence):
    ann, bob = pair
    await bob.connect(ann.address)
    damage.spoil(damage.store_of(nodes, "bob"), ann.id + log, sequence)
    result = await bob.verify(repair=True)
    assert (result.ok, len(result.damage), result.rescued) == (True, 1, None)
    await bob.caught_up(ann.id)
    assert await bob.clock() == await ann.clock()
    assert (await bob.verify()).damage == []
    await bob.publish(post("another's damage holds nothing of ours"))


async def test_damage_is_never_served_and_the_same_link_heals_after_a_repair(nodes, pair):
    ann, bob = pair
    damage.spoil(damage.store_of(nodes, "bob"), ann.id, 50)
    cat = await nodes.start()
    await cat.request(ann.id)
    await cat.connect(bob.address)
    with pytest.raises(NetworkError, match="is damaged"):
        await cat.caught_up(bob.id)
    assert head(cat, ann.id) == 49
    with pytest.raises(StorageError, match="verify --repair"):
        await collect(bob.read(ann.id))
    await bob.verify(repair=True)
    await bob.sync(ann.address)
    await holds(cat, ann.id, 101)


@pytest.mark.parametrize("running", [True, False])
async def test_a_repaired_own_feed_is_held_until_all_of_it_is_back(nodes, pair, running):
    ann, stale = pair
    await ann.publish_many(map(post, range(9)))
    bob = await keeper_of(nodes, ann)
    damage.spoil(damage.store_of(nodes, "ann"), ann.id, 50)
    if running:
        await ann.verify(repair=True)
    else:
        await nodes.stop(ann)
        await Node(nodes.folder / "ann").verify(repair=True)
        ann = await nodes.start("ann")
    await ann.append("sensor", "the log is whole")
    await ann.sync(stale.address)
    with pytest.raises(PublishRefusedError, match="110 elsewhere and 101 here"):
        await ann.publish(post())
    await ann.sync(bob.address)
    assert (await ann.publish(post())).sequence == 111


async def test_own_messages_that_no_peer_holds_survive_a_repair(nodes, pair):
    ann, bob = pair
    last = await ann.publish(post("only here"))
    damage.spoil(damage.store_of(nodes, "ann"), ann.id, 50)
    result = await ann.verify(repair=True)
    await ann.sync(bob.address)
    assert (await ann.import_archive(result.rescued)).imported == 1
    assert await ann.get(last.id) == last


async def test_wrong_heads_and_indexes_are_mended_with_nothing_dropped(nodes, pair):
    ann, bob = pair
    await ann.follow(bob.id)
    await bob.publish(post())
    clock = await ann.clock()
    await nodes.stop(ann)
    path = damage.store_of(nodes, "ann")
    damage.run_sql(path, "UPDATE contacts SET edge = -1")
    damage.run_sql(path, "UPDATE feeds SET first = 3, bytes = 0 WHERE sequence > 0")
    damage.run_sql(path, "INSERT INTO forks VALUES ('x', 1, 1, x'00')")
    assert len((await Node(path.parent).verify(repair=True)).damage) == 3
    ann = await nodes.start("ann")
    assert ((await ann.verify()).ok, await ann.clock()) == (True, clock)
    assert (await ann.sync(bob.address)).received == 1
    await ann.publish(post())


def cut_tail(path):
    path.write_bytes(path.read_bytes()[: -2 * PAGE_BYTES - 100])


def ruin_list_of_tables(path):
    """It does not fit the first page, and in an upgraded store it may lie anywhere."""
    start = path.read_bytes().rindex(b"CREATE TABLE records") // PAGE_BYTES * PAGE_BYTES
    damage.overwrite(path, start, b"\xff" * PAGE_BYTES)


def ruin_page_of(table):
    def ruin(path):
        ((page,),) = damage.run_sql(
            path, "SELECT rootpage FROM sqlite_master WHERE name = ?", table
        )
        damage.overwrite(path, (page - 1) * PAGE_BYTES, b"\xff" * PAGE_BYTES)

    return ruin


@pytest.mark.parametrize(
    ("harm", "least_kept"),
    [
        (cut_tail, 30),
        (lambda path: damage.overwrite(path, -PAGE_BYTES, bytes(PAGE_BYTES)), 70),
        (lambda path: damage.overwrite(path, 0, b"\xff" * PAGE_BYTES), 107),
        (ruin_list_of_tables, 107),
        (ruin_page_of("feeds"), 107),
        (ruin_page_of("meta"), 107),
        (ruin_page_of("records_in_order"), 107),
        (ruin_page_of("records"), 0),
        (lambda path: path.write_bytes(b"not a database at all"), 0),
    ],
)
async def test_a_corrupt_file_is_rebuilt_and_no_sequence_is_reused(nodes, pair, harm, least_kept):
    ann, bob = pair
    cursor = (await anext(ann.changes())).cursor
    await nodes.stop(ann)
    path = damage.store_of(nodes, "ann")
    harm(path)
    damaged = path.read_bytes()
    assert not (await Node(path.parent).verify()).ok
    result = await Node(path.parent).verify(repair=True)
    assert result.messages >= least_kept
    assert Path(result.set_aside).read_bytes() == damaged
    ann = await nodes.start("ann")
    assert (await ann.verify()).damage == []
    with pytest.raises(PublishRefusedError):
        await ann.publish(post())
    with pytest.raises(InvalidInputError, match="another store"):
        await anext(ann.changes(cursor))
    await ann.sync(bob.address)
    assert (await ann.publish(post())).sequence == 102
    assert (await ann.append("sensor", 7)).sequence == 7


async def test_a_feed_that_takes_a_lost_ones_number_inherits_nothing(nodes):
    ann, bob, cat = [await nodes.start(name) for name in ("ann", "bob", "cat")]
    await ann.publish({"type": "about", "about": ann.id, "name": "Ann"})
    await ann.follow(cat.id)
    await bob.request(ann.id)
    await bob.sync(ann.address)
    await nodes.stop(bob)
    path = damage.store_of(nodes, "bob")
    damage.run_sql(path, "DELETE FROM feeds")
    damage.run_sql(path, "UPDATE records SET body = x'00'")
    await Node(path.parent).verify(repair=True)

    bob = await nodes.start("bob")
    await cat.publish(post())
    await bob.request(cat.id)
    await bob.sync(cat.address)
    assert await bob.names() == {}
    assert (await bob.verify()).damage == []


@pytest.mark.slow
async def test_random_damage_always_ends_in_a_sound_store(nodes, pair):
    ann, bob = pair
    await nodes.stop(bob)
    path = damage.store_of(nodes, "bob")
    sound = path.read_bytes()
    # Most of a small store is empty, so aim at the bytes that mean something.
    used = [at for at, byte in enumerate(sound) if byte and at >= 100]
    for seed in range(SEEDS):
        chance = random.Random(seed)
        path.write_bytes(sound)
        for at in chance.sample(used, chance.choice([1, 3, 30])):
            damage.overwrite(path, at, chance.randbytes(chance.choice([1, 1, 8, 500])))
        assert (await Node(path.parent).verify(repair=True)).ok, seed
        async with Node(path.parent) as bob:
            assert (await bob.verify()).damage == [], seed
            await bob.request(ann.id, log="sensor")
            await bob.sync(ann.address)
            assert await bob.clock() == await ann.clock(), seed


async def test_a_file_is_not_rebuilt_under_a_running_node(nodes, pair):
    ann, _ = pair
    damage.run_sql(damage.store_of(nodes, "ann"), "DELETE FROM feeds WHERE sequence = 6")
    with pytest.raises(StorageError, match="stop the node"):
        await ann.verify(repair=True)
    with pytest.raises(HomeBusyError):
        await Node(nodes.folder / "ann").verify(repair=True)


async def test_mending_an_index_keeps_what_was_published_during_the_check(nodes, pair, monkeypatch):
    ann, bob = pair
    await ann.follow(bob.id)
    damage.run_sql(damage.store_of(nodes, "ann"), "DELETE FROM contacts")
    audit = worker.run

    async def audit_while_publishing(*arguments):
        found = await audit(*arguments)
        await ann.publish(post("meanwhile"))
        return found

    with monkeypatch.context() as patch:
        patch.setattr(worker, "run", audit_while_publishing)
        result = await ann.verify(repair=True)
    assert (len(result.damage), result.rescued) == (1, None)
    assert (await ann.publish(post())).sequence == 104
    assert (await ann.verify()).ok
