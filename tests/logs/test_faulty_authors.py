"""An author may sign anything. What it signs must not stall those who read it."""

import asyncio
import io

import pytest

from ebt_node.storage.archive import ndjson
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats import classic, encryption, logs
from ebt_node.storage.formats.grants import Grant
from ebt_node.storage.keys import box
from tests.support.nodes import collect
from tests.support.private_logs import values
from tests.support.signed import ANN, SENSOR


def epoch(number):
    return encryption.own_epoch(ANN, "sensor", number.to_bytes(16))


async def give(reader, blocks, grants):
    """Blocks, as (value, epoch), and after them a grant for each list of (epoch, start)."""
    lines, previous = [], None
    for sequence, (value, its_epoch) in enumerate(blocks, 1):
        block = logs.create_block(ANN, "sensor", previous, sequence, [value], 1, its_epoch)
        lines.append(ndjson.archive_line(SENSOR, block.body, 0))
        previous = block.id
    await reader.import_archive(io.BytesIO(b"".join(lines)))
    lines, previous = [], None
    for sequence, keys in enumerate(grants, 1):
        boxed = box.seal(Grant(SENSOR, [reader.id], keys).content(sequence), [reader.id])
        message = classic.create(ANN, previous, sequence, boxed, sequence)
        lines.append(ndjson.archive_line(ANN.id, message.body, 0))
        previous = message.id
    await reader.import_archive(io.BytesIO(b"".join(lines)))


@pytest.fixture
def records_read(monkeypatch):
    """Grows with each record that is read, and ends a read that would never stop."""
    count, is_intact = [], reading.is_intact

    def counting(body, checksum):
        count.append(1)
        assert len(count) < 2_000
        return is_intact(body, checksum)

    monkeypatch.setattr(reading, "is_intact", counting)
    return count


@pytest.mark.parametrize("live", [False, True])
async def test_a_public_block_after_a_closed_one_is_read(nodes, records_read, live):
    bob = await nodes.start()
    await give(bob, [("closed", epoch(1)), ("open", None)], [[(epoch(2), 3)]])
    assert await values(bob, ANN, limit=1, live=live) == ["open"]


@pytest.mark.parametrize("is_honest", [True, False])
async def test_late_grants_cost_no_more_than_their_blocks(nodes, records_read, is_honest):
    bob, numbers = await nodes.start(), range(1, 41)
    grants = [[(epoch(n if is_honest else n + 100), n if is_honest else 1)] for n in numbers]
    await give(bob, [(n, epoch(n)) for n in numbers], grants)
    records_read.clear()
    changes = await collect(bob.changes(log="sensor"))
    assert [change.message.value for change in changes] == [*numbers] * is_honest
    assert len(records_read) <= 5 * len(numbers)


@pytest.mark.parametrize("way", ["forwards", "backwards", "changes"])
async def test_blocks_that_are_slow_to_decode_leave_time_for_other_work(nodes, monkeypatch, way):
    """A page is measured by its stored bytes, and a private block can expand 20,000 times."""
    bob = await nodes.start()
    await give(bob, [(n, epoch(1)) for n in range(3)], [[(epoch(1), 1)]])
    monkeypatch.setattr("ebt_node.node.runtime.TURN_SECONDS", 0)
    items = bob.read(ANN.id, log="sensor", reverse=way == "backwards")
    turns, seen = [], []
    async for _ in bob.changes(log="sensor") if way == "changes" else items:
        seen.append(len(turns))
        asyncio.get_running_loop().call_soon(turns.append, 1)
    assert seen == [0, 1, 2]
