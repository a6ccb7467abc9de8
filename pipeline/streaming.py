"""Copies a node's messages into the lake as they arrive."""

import logging
import shutil
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from threading import Lock

from filelock import FileLock
from pyspark.errors import StreamingQueryException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as fn

from ebt_node.errors import StorageError
from ebt_node.pipeline import datasource, ingesting, sources, store_reader
from ebt_node.pipeline.lake import (
    Lake,
    Location,
    read_files,
    row_count,
    spark_path,
    try_lock,
    write_files,
)
from ebt_node.pipeline.schemas import BODY

# Each batch leaves small files. After this many batches they are merged, up to this size.
MERGE_BATCHES = 50
MERGE_BYTES = 4 << 20

OnBatch = Callable[[dict[str, int]], object]

_log = logging.getLogger(__name__)


def stream(
    spark: SparkSession,
    lake: Location,
    home: Location,
    *,
    once: bool = False,
    on_batch: OnBatch = lambda counts: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> DataFrame:
    """Copy a node's messages as they arrive, until `should_stop`; with `once`, until done.

    The checkpoint only saves work. A batch that comes twice adds nothing, since it is admitted as
    any other records are. Returns the messages of the lake.
    """
    opened, store = Lake(lake), store_reader.store_at(home)
    source = sources.source_name(store)
    with opened.writing() as commit:
        commit.append("messages", [])
    name = sha256(f"{opened.id()} {source}".encode()).hexdigest()[:16]
    checkpoint = opened.folder("_streams") / name
    lock = FileLock(checkpoint.with_suffix(".lock"))
    if not try_lock(lock):
        raise StorageError(f"another job is streaming {source} into this lake; stop it first")
    try:
        datasource.register(spark)
        sink = _Sink(opened, source, on_batch)
        while not _follow(spark, store, checkpoint, sink, once, should_stop):
            _log.warning("The store was replaced, so it is read again from its start")
            with opened.workspace() as work:
                shutil.move(checkpoint, work)
    finally:
        lock.release()
    return opened.read(spark, "messages")


class _Sink:
    """Spark calls it on another thread, with each batch."""

    def __init__(self, lake: Lake, source: str, on_batch: OnBatch) -> None:
        self._lake = lake
        self._source = source
        self._on_batch = on_batch
        self.busy = Lock()

    def take(self, batch: DataFrame, number: int) -> None:
        with self.busy:
            self._on_batch(self._admit(batch))
            if (number + 1) % MERGE_BATCHES == 0:
                self._lake.merge_files(MERGE_BYTES)
        _log.info("Waiting for messages")

    def _admit(self, batch: DataFrame) -> dict[str, int]:
        no_cause = "CAST(NULL AS STRING) AS cause"
        rows = batch.selectExpr("arrival AS line", "feed", "sequence", "hash", BODY, no_cause)
        with self._lake.workspace() as work:
            files = write_files(rows, work / "read", scratch=True)
            records = read_files(batch.sparkSession, files, sources.RECORDS)
            named = records.withColumn("source", fn.lit(self._source))
            with self._lake.writing() as commit:
                return ingesting.admit(self._lake, commit, named, row_count(files), work).counts


def _follow(
    spark: SparkSession,
    store: Path,
    checkpoint: Path,
    sink: _Sink,
    once: bool,
    should_stop: Callable[[], bool],
) -> bool:
    """False if the checkpoint does not fit the store."""
    writer = spark.readStream.format("ebt").load(str(store)).writeStream.foreachBatch(sink.take)
    writer = (
        writer.trigger(availableNow=True) if once else writer.trigger(processingTime="1 second")
    )
    _log.info("Waiting for messages")
    query = writer.option("checkpointLocation", spark_path(checkpoint)).start()
    try:
        while not query.awaitTermination(1) and not should_stop():
            pass
    except StreamingQueryException as error:
        if store_reader.StoreReplacedError.__name__ in str(error):
            return False
        raise
    finally:
        query.stop()
        with sink.busy:  # A batch under way has been cancelled, and must first tidy up.
            pass
    return True
