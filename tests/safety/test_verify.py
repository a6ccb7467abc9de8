"""`verify` finds each kind of damage, and says where it starts."""

import asyncio

import pytest

from ebt_node.storage.db.database import PAGE_BYTES
from ebt_node.storage.feeds import message_ids
from ebt_node.storage.repair import fsck
from tests.support import damage
from tests.support.nodes import post
from tests.support.signed import BOB


@pytest.fixture
async def ann(nodes):
    """Twelve messages: a follow, a name, nine posts, and the announcement of a log of six."""
    ann = await nodes.start("ann")
    await ann.follow(BOB.id)
    await ann.publish({"type": "about", "about": ann.id, "name": "Ann"})
    await ann.publish_many(map(post, range(9)))
    for _ in range(3):
        await ann.append("sensor", 1, 2)
    return ann


async def test_a_sound_store_passes_with_progress_beside_its_running_node(nodes, ann):
    steps = []
    reader = await nodes.start("ann", readonly=True)
    result = await reader.verify(on_progress=lambda *step: steps.append(step))
    assert (result.ok, result.feeds, result.messages) == (True, 2, 18)
    assert (steps[0], steps[-1]) == ((0, 18), (18, 18))


async def test_a_store_in_memory_is_verified_too(nodes):
    ann = await nodes.start()
    await ann.publish(post())
    assert (await ann.verify()).messages == 1


async def test_writes_during_a_verify_are_no_damage(nodes, ann, monkeypatch):
    monkeypatch.setattr(fsck, "BATCH_BYTES", 1)
    for _ in range(10):
        verifying = asyncio.create_task(ann.verify())
        while not verifying.done():
            await ann.follow(BOB.id)
        assert verifying.result().ok


@pytest.mark.parametrize("batch", [1, fsck.BATCH_BYTES])
@pytest.mark.parametrize(("log", "sequence", "start"), [("", 5, 5), ("/sensor", 4, 3)])
@pytest.mark.parametrize(
    "harm",
    [
        damage.spoil,
        lambda *place: damage.spoil(*place, mend_checksum=True),
        damage.lose,
        lambda *place: damage.change(*place, "entries", 7),
        lambda *place: damage.change(*place, "id_prefix", 7),
        lambda *place: damage.change(*place, "body", "text"),
    ],
)
async def test_a_bad_record_is_found(nodes, ann, monkeypatch, harm, log, sequence, start, batch):
    monkeypatch.setattr(fsck, "BATCH_BYTES", batch)
    harm(damage.store_of(nodes, "ann"), ann.id + log, sequence)
    (found,) = (await ann.verify()).damage
    assert (found.feed, found.sequence) == (ann.id + log, start)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("DELETE FROM records WHERE sequence = 12", "up to 12 are missing"),
        ("DELETE FROM records WHERE sequence = 1", "chain is broken"),
        ("UPDATE records SET sealed = 0 WHERE entries = 2", "does not end on"),
        ("UPDATE feeds SET head = zeroblob(32) WHERE sequence = 12", "head or size"),
        ("UPDATE feeds SET sequence = 11 WHERE sequence = 12", "head or size"),
        ("UPDATE feeds SET bytes = 1 WHERE sequence = 12", "head or size"),
        ("UPDATE contacts SET edge = -1", "follows"),
        ("DELETE FROM names", "follows"),
        ("DELETE FROM announced_logs", "follows"),
        ("DELETE FROM feeds WHERE sequence = 6", "belong to no feed"),
        ("INSERT INTO named_blobs SELECT author, x'00' FROM names", "blobs or pubs"),
        ("ALTER TABLE peers RENAME last_seen TO last_seem", "not defined as"),
        ("UPDATE feeds SET keep = 'x'", "wrong type"),
        ("DELETE FROM message_ids", "message ids"),
        ("INSERT INTO forks VALUES ('x', 1, 1, x'00')", "fork proof"),
    ],
)
async def test_a_wrong_head_or_index_is_found(nodes, ann, monkeypatch, statement, cause):
    monkeypatch.setattr(message_ids, "MAX_UNINDEXED", 0)
    await ann.get((await anext(ann.read("me"))).id)
    damage.run_sql(damage.store_of(nodes, "ann"), statement)
    result = await ann.verify()
    assert not result.ok
    assert [cause in str(found) for found in result.damage] == [True]


@pytest.mark.parametrize("offset", [0, 100, 5 * PAGE_BYTES, -PAGE_BYTES])
async def test_a_damaged_file_is_reported_and_not_raised(nodes, ann, offset):
    await nodes.stop(ann)
    path = damage.store_of(nodes, "ann")
    damage.overwrite(path, offset, b"\xff" * (PAGE_BYTES - offset % PAGE_BYTES))
    assert fsck.check_file(path, lambda *_: None).broken
