import asyncio
import shutil

import pytest
from pyspark.errors import PySparkException

from ebt_node import Node, StorageError, pipeline
from ebt_node.pipeline import store_reader, streaming
from tests.pipeline.corpus import bodies, on_node, save, stored
from tests.support.nodes import post

pytestmark = pytest.mark.spark


def test_the_data_source_reads_a_store(spark, planted, tmp_path):
    home, ann = tmp_path / "home", planted.people[0].id
    records = planted.ann + planted.sensor
    on_node(home, lambda node: node.import_archive(save(tmp_path / "archive", records)))
    pipeline.register(spark)
    everything = spark.read.format("ebt").load(str(home))
    # A filter on a DataFrame must not stick to it.
    assert everything.where("sequence > 28").union(everything).count() == 2 + len(records)
    in_lake = pipeline.read_table(spark, planted.lake).where(f"author = '{ann}'").collect()
    rows = everything.drop("arrival", "received", "sealed").collect()
    assert {tuple(row) for row in rows} == {
        tuple(value for name, value in row.asDict().items() if name != "sealed") for row in in_lake
    }

    some = spark.read.format("ebt").options(**{"feed": ann, "from": 3, "to": 5}).load(str(home))
    assert [row.sequence for row in some.collect()] == [3, 4, 5]
    with pytest.raises(PySparkException, match="no node's store"):
        spark.read.format("ebt").load(str(tmp_path / "nowhere")).count()


async def test_the_lake_follows_a_live_node(spark, tmp_path, monkeypatch):
    home, lake, loop = tmp_path / "home", tmp_path / "lake", asyncio.get_running_loop()
    batches, stopping = asyncio.Queue(), asyncio.Event()
    monkeypatch.setattr(streaming, "MERGE_BATCHES", 2)

    def follow():
        return pipeline.stream(
            spark,
            lake,
            home,
            on_batch=lambda counts: loop.call_soon_threadsafe(batches.put_nowait, counts),
            should_stop=stopping.is_set,
        )

    async with Node(home) as node:
        await node.publish_many([post(), post()])
        running = loop.run_in_executor(None, follow)
        running.add_done_callback(batches.put_nowait)
        try:
            assert await batches.get() == {"read": 2, "added": 2, "duplicates": 0, "rejected": 0}
            with pytest.raises(StorageError, match="another job is streaming"):
                follow()
            await node.publish(post())
            assert await batches.get() == {"read": 1, "added": 1, "duplicates": 0, "rejected": 0}
        finally:
            stopping.set()
            messages = await running
    assert bodies(lake) == sorted(one.body for one in stored(home))
    assert messages.count() == 3
    assert len(messages.inputFiles()) == 1


def test_a_store_put_back_from_a_copy_is_read_again(spark, tmp_path):
    home, lake, batches = tmp_path / "home", tmp_path / "lake", []
    on_node(home, lambda node: node.publish(post("first")))
    shutil.copy(home / "store.sqlite", tmp_path / "copy")
    on_node(home, lambda node: node.publish(post("lost")))
    pipeline.stream(spark, lake, home, once=True, on_batch=batches.append)
    shutil.copy(tmp_path / "copy", home / "store.sqlite")
    # This one takes the arrival number at which the stream stopped.
    on_node(home, lambda node: node.publish(post("again"), force=True))
    pipeline.stream(spark, lake, home, once=True, on_batch=batches.append)
    assert [(counts["added"], counts["duplicates"]) for counts in batches] == [(2, 0), (1, 1)]


def test_a_batch_never_parts_a_block_from_its_seal(planted, tmp_path):
    on_node(tmp_path, lambda node: node.import_archive(save(tmp_path / "log", planted.sensor)))
    seals = [one.arrival for one in stored(tmp_path) if one.sealed]
    assert 2 not in seals
    with store_reader.opened(tmp_path / "store.sqlite") as db:
        assert store_reader.sealed_from(db, 2, 4) == min(seal for seal in seals if seal > 2)
