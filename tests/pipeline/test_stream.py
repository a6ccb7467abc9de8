import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest

from ebt_node import Node, StorageError, pipeline
from ebt_node.pipeline import admitting, streaming
from ebt_node.pipeline.lake import Lake
from tests.pipeline.corpus import bodies, on_node, stored, table, tuples
from tests.support.nodes import holds, post

pytestmark = pytest.mark.spark


async def test_the_lake_gets_all_that_a_node_with_a_window_does(
    spark, nodes, tmp_path, monkeypatch
):
    home, lake, loop = tmp_path / "hq", tmp_path / "lake", asyncio.get_running_loop()
    batches, stopping = asyncio.Queue(), asyncio.Event()
    monkeypatch.setattr(streaming, "MERGE_BATCHES", 2)
    device, hq = await nodes.start("device"), await nodes.start("hq")
    await device.share("sensor", hq.id)
    await device.append("sensor", 1)
    await hq.request(device.id, log="sensor", keep=2)
    await hq.connect(device.address)
    await holds(hq, f"{device.id}/sensor", 1)

    def on_batch(counts):
        """The stream stands still until the test has looked."""
        asyncio.run_coroutine_threadsafe(batches.put(counts), loop).result()
        asyncio.run_coroutine_threadsafe(batches.join(), loop).result()

    options = {"on_batch": on_batch, "should_stop": stopping.is_set, "as_home": home}
    running = loop.run_in_executor(None, lambda: pipeline.stream(spark, lake, home, **options))
    running.add_done_callback(batches.put_nowait)
    try:
        assert (await batches.get())["closed"] == 0
        for value in range(2, 43):
            await device.append("sensor", value)
            await holds(hq, f"{device.id}/sensor", value)
        batches.task_done()
        assert (await batches.get())["added"] == 41
        await device.append("sensor", 43)
        await holds(hq, f"{device.id}/sensor", 43)
        batches.task_done()
        assert (await batches.get())["gaps"] == 0
    finally:
        stopping.set()
        batches.task_done()
        await running
    assert tuples(table(lake, "entries"), "sequence", "value") == [
        (n, str(n)) for n in range(1, 44)
    ]
    assert len(Lake(lake).files("entries")) == 2  # The first two batches were merged.
    await device.append("sensor", 44)
    await holds(hq, f"{device.id}/sensor", 44)
    assert [(log.first, log.last) for log in await hq.logs()] == [(43, 44)]


def test_no_fault_of_a_node_or_a_batch_goes_unsaid(spark, tmp_path, monkeypatch, caplog):
    home, lake, batches = tmp_path / "home", tmp_path / "lake", []
    admit, failures = admitting.admit, [StorageError("the disk is busy")]

    def failing_once(*given):
        if failures:
            raise failures.pop()
        return admit(*given)

    async def write_again(node):
        """These take the arrival numbers that the stream has passed."""
        await node.publish(post("again"), force=True)
        await node.publish(post("damaged"))
        await node.append("log", 1, public=True)

    async def drop_unread(node: Node):
        await node.append("log", 2)
        await node.append("log", 3)
        await node.trim("log", before=3, force=True)

    monkeypatch.setattr(admitting, "admit", failing_once)
    monkeypatch.setattr(streaming, "POLL_SECONDS", 0)
    on_node(home, lambda node: node.publish(post("first")))
    shutil.copy(home / "store.sqlite", tmp_path / "copy")
    on_node(home, lambda node: node.publish(post("only in the lake")))
    pipeline.stream(spark, lake, home, once=True, on_batch=batches.append)
    assert [hold.read_text() for hold in (home / "stream-holds").iterdir()] == ["2"]
    assert "Trying again in 0 s: the disk is busy" in caplog.text

    shutil.copy(tmp_path / "copy", home / "store.sqlite")
    on_node(home, write_again)
    sound = {one.body for one in stored(home) if b"damaged" not in one.body}
    with closing(sqlite3.connect(home / "store.sqlite")) as db, db:
        db.execute("UPDATE records SET checksum = 0 WHERE arrival = 3")
    pipeline.stream(spark, lake, home, once=True, on_batch=batches.append)
    assert "read again from its start" in caplog.text
    assert sound < set(bodies(lake))
    assert "damaged at sequence 3" in table(lake, "rejected")[0]["cause"]

    with closing(sqlite3.connect(home / "store.sqlite")) as db, db:
        db.execute("DELETE FROM records WHERE arrival = 3")
    on_node(home, drop_unread)
    pipeline.stream(spark, lake, home, once=True, on_batch=batches.append)
    assert "/log up to 2 before the stream had read it" in caplog.text
    names = "added", "duplicates", "rejected", "forks", "gaps", "lost"
    assert [tuple(map(counts.get, names)) for counts in batches] == [
        (2, 0, 0, 0, 0, None),
        (3, 1, 1, 1, 1, None),
        (1, 0, 0, 1, 2, 1),
    ]
