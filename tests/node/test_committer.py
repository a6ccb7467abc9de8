"""Changes that share a commit each learn how it ended."""

import asyncio
import sqlite3

import pytest

from ebt_node import StorageError
from ebt_node.storage.db import database, meta
from ebt_node.storage.db.committer import COMMITS_A_REWIND, MAX_JOBS, Committer
from ebt_node.storage.db.store import Store
from tests.support.counting import calls_to
from tests.support.nodes import PATIENCE_SECONDS, eventually, post


@pytest.fixture
async def store():
    opened = await Store.open(None)
    yield opened
    await opened.close()


async def commit_together(store, changes):
    outcomes = map(Committer(store).submit, changes)
    async with asyncio.timeout(PATIENCE_SECONDS):
        return await asyncio.gather(*outcomes, return_exceptions=True)


def setting(key, value):
    return lambda db: meta.put(db, key, value)


@pytest.mark.parametrize("count", [1, 2, 5])
async def test_a_full_disk_fails_every_change_of_the_commit(store, count):
    await store.maintain(lambda db: db.execute("PRAGMA max_page_count = 1"))
    changes = [setting(str(number), "x" * 100_000) for number in range(count)]
    outcomes = await commit_together(store, changes)
    assert [type(outcome) for outcome in outcomes] == [StorageError] * count


@pytest.mark.parametrize("faulty", range(5))
async def test_a_faulty_change_costs_no_other_wherever_it_stands(store, faulty):
    def fail_midway(db):
        meta.put(db, str(faulty), "kept")
        raise ZeroDivisionError

    changes = [fail_midway if at == faulty else setting(str(at), "kept") for at in range(5)]
    outcomes = await commit_together(store, changes)
    assert [at for at, outcome in enumerate(outcomes) if outcome is not None] == [faulty]
    assert [at for at in range(5) if await store.read(meta.get, str(at)) != "kept"] == [faulty]


async def test_the_write_ahead_log_of_a_quiet_node_stops_growing(nodes, monkeypatch):
    ann, wal, sizes = await nodes.start("ann"), nodes.folder / "ann" / "store.sqlite-wal", []
    rewinds, rewind = [], database.rewind_wal
    monkeypatch.setattr(database, "rewind_wal", lambda db: rewinds.append(rewind(db)))
    for _ in range(4):
        before = len(rewinds)
        for number in range(COMMITS_A_REWIND):
            await ann.publish(post(number))
        await eventually(lambda before=before: len(rewinds) > before)
        sizes.append(wal.stat().st_size)
    assert sizes[-1] < 1.25 * sizes[0]


async def test_a_rewind_that_fails_strands_no_change(store, monkeypatch):
    committer, loop = Committer(store), asyncio.get_running_loop()
    late = loop.create_future()

    def fail(db):
        loop.call_soon_threadsafe(lambda: late.set_result(committer.submit(setting("late", 1))))
        raise sqlite3.OperationalError("database table is locked")

    monkeypatch.setattr(database, "rewind_wal", fail)
    for number in range(COMMITS_A_REWIND):
        await committer.submit(setting("early", number))
    async with asyncio.timeout(PATIENCE_SECONDS):
        await (await late)
    assert await store.read(meta.get, "late") == 1


async def test_closing_stores_what_is_queued_and_what_its_callbacks_queue(store):
    committer = Committer(store)
    committer.submit(setting("first", 1), lambda _: committer.submit(setting("second", 2)))
    await committer.close()
    assert await store.read(meta.get, "second") == 2
    with pytest.raises(StorageError, match="closed"):
        await committer.submit(setting("third", 3))


async def test_a_long_queue_is_committed_in_parts_and_in_order(store):
    committer, order = Committer(store), []
    numbers = range(2 * MAX_JOBS + 1)
    await asyncio.gather(*(committer.submit(lambda _, n=n: n, order.append) for n in numbers))
    assert (committer.commits, order) == (3, list(numbers))


async def test_the_write_ahead_log_is_rewound_after_a_burst_that_outlasts_the_lull(
    store, monkeypatch
):
    committer, rewinds = Committer(store), calls_to(monkeypatch, database, "rewind_wal")
    for _ in range(COMMITS_A_REWIND + 2):
        await committer.submit(setting("key", 1))
    await eventually(lambda: rewinds)
