"""What one small entry costs, in counts that do not depend on the machine."""

import asyncio
from statistics import median

from ebt_node.node.node import services_of
from ebt_node.storage.db import committer, database
from ebt_node.storage.db.connection_thread import ConnectionThread
from tests.support.counting import calls_to

WAL_FRAME_BYTES = 24 + database.PAGE_BYTES


async def test_an_append_is_three_statements_and_four_pages(nodes, monkeypatch):
    monkeypatch.setattr(committer, "COMMITS_A_REWIND", 1000)
    ann, wal = await nodes.start("ann"), nodes.folder / "ann" / "store.sqlite-wal"
    await ann.append("sensor", 0)
    await services_of(ann).committer.flush()
    statements, pages = [], []
    await services_of(ann).opened.store.maintain(
        lambda db: db.set_trace_callback(statements.append)
    )
    for number in range(9):
        before = wal.stat().st_size
        await ann.append("sensor", number)
        pages.append((wal.stat().st_size - before) / WAL_FRAME_BYTES)
    verbs = [statement.split()[0] for statement in statements]
    assert verbs == ["BEGIN", "SELECT", "INSERT", "UPDATE", "COMMIT"] * 9
    assert median(pages) == 4


async def test_a_live_entry_visits_one_thread_at_each_end(nodes, monkeypatch):
    monkeypatch.setattr(committer, "COMMITS_A_REWIND", 1000)
    ann, bob = await nodes.several(2)
    await ann.share("sensor", bob.id)
    await ann.append("sensor", "first")
    await bob.request(ann.id, log="sensor")
    await bob.connect(ann.address)
    await bob.caught_up(ann.id)
    entries, arrived = bob.read(ann.id, log="sensor", live=True), asyncio.Queue()

    async def read():
        async for entry in entries:
            arrived.put_nowait(entry.value)

    async def append_and_read(value):
        await ann.append("sensor", value)
        while await arrived.get() != value:
            pass

    reader = asyncio.create_task(read())
    await append_and_read("second")
    await bob.caught_up(ann.id)
    hops = calls_to(monkeypatch, ConnectionThread, "start")
    for number in range(10):
        await append_and_read(number)
    reader.cancel()
    assert len(hops) == 2 * 10
