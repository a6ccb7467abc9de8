"""What a reader is asked to hold may be the only copy, whatever happens to it or to the author."""

import io
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from ebt_node.node.node import services_of
from ebt_node.storage.feeds import reading, receiving
from ebt_node.storage.formats.logs import LOGS
from tests.support.nodes import collect
from tests.support.receipts import LOG, extent, start_device, start_holder, stored, via, write


@pytest.fixture
async def unsigned(nodes):
    """Headquarters holds three entries, and has given no receipt, since its key is yet to come."""
    device = await start_device(nodes)
    hq = await start_holder(nodes, device)
    await device.retain(LOG, until_held_by=hq.id)
    await write(device, 3)
    await via(hq, device)
    assert (await extent(hq, device), await stored(hq)) == ((1, 3), {})
    return device, hq


@pytest.mark.parametrize(
    ("how", "withdraws"), [("everywhere", True), ("tail", True), ("emptied", False)]
)
async def test_a_thief_erases_nothing_before_the_first_receipt(unsigned, how, withdraws):
    device, hq = unsigned
    if withdraws:
        await device.retain(LOG, all=True)
    await write(device, 2)
    before = 6 if how == "emptied" else 5
    await device.trim(LOG, before=before, force=True, everywhere=how == "everywhere")
    await via(hq, device)
    assert await extent(hq, device) == (1, 3)


async def test_a_new_start_that_was_agreed_before_the_ask_replaces_nothing(unsigned):
    device, hq = unsigned
    await write(device, 2)
    tail = await services_of(device).opened.store.read(reading.head_record, f"{device.id}/{LOG}")
    run = [LOGS.parse(tail.body)]
    outcome = await services_of(hq).committer.submit(
        lambda db: receiving.receive(db, run, 0, receiving.honours_by_default, restart=True)
    )
    assert (outcome.head.first, outcome.head.sequence) == (1, 3)


async def test_a_reader_with_a_late_key_drops_nothing_on_anothers_receipt(nodes):
    device = await start_device(nodes)
    quick = await start_holder(nodes, device)
    late = await start_holder(nodes, device, settings={"disk_budget": 100_000})
    await device.share(LOG, quick.id)
    await device.retain(LOG, until_held_by=[quick.id, late.id])
    for _ in range(2):
        await device.append(LOG, os.urandom(30_000))
    await via(quick, device)
    await via(late, device)
    other = await start_device(nodes)
    await late.follow(other.id)
    await other.retain(LOG, until_held_by=quick.id)
    await write(other, 1)
    await via(late, other, device)  # It is a relay for that log, and so takes others' receipts.
    await other.append(LOG, os.urandom(50_000))
    await via(late, other)
    await services_of(late).eviction.settle()
    await late.unfollow(other.id)
    await late.forget(other.id)
    await late.request(device.id)
    await device.share(LOG, late.id)
    await via(late, device)
    assert await extent(device) == (3, 2)


async def test_a_repair_rescues_the_signed_entries_beyond_the_damage(nodes, tmp_path):
    device = await start_device(nodes)
    hq = await start_holder(nodes, device, name="hq")
    await device.share(LOG, hq.id)
    await device.retain(LOG, until_held_by=hq.id)
    await write(device, 5)
    await via(hq, device)
    assert await extent(device) == (6, 5)
    await nodes.stop(hq)
    with closing(sqlite3.connect(tmp_path / "hq" / "store.sqlite")) as db, db:
        db.execute("UPDATE records SET checksum = 0 WHERE sequence = 2 AND id_prefix IS NULL")
    hq = await nodes.start("hq", logs="*")
    rescued = (await hq.verify(repair=True)).rescued
    # No peer can fill the gap, so the owner starts the log again just after it.
    last_three = Path(rescued).read_bytes().splitlines(keepends=True)[-3:]
    await hq.import_archive(io.BytesIO(b"".join(last_three)))
    assert [entry.value for entry in await collect(hq.read(device.id, log=LOG))] == ["2", "3", "4"]


async def test_an_import_does_not_call_a_missing_past_a_duplicate(nodes):
    device = await start_device(nodes)
    hq = await start_holder(nodes, device)
    await write(device, 3, public=True)
    await device.export_archive(archive := io.BytesIO(), "me")
    await device.trim(LOG, before=3, force=True)
    await via(hq, device)
    causes = []
    result = await hq.import_archive(
        io.BytesIO(archive.getvalue()), on_rejected=lambda _, cause: causes.append(cause)
    )
    assert (result.imported, result.rejected) == (0, 2)
    assert "`export` and `forget`" in causes[0]
