"""Deletes what the tombstones cover from every table and file.

A tombstone is committed first, and every job that takes Spark then begins by carrying it out. So
none uses what is forgotten, and each finishes for a job that was killed.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import pyarrow as pa
from pyspark.sql import SparkSession

from ebt_node.errors import StorageError
from ebt_node.pipeline import frames, parquet, stretches, upkeep
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.parquet import File
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import TABLES, Row, rows_of
from ebt_node.pipeline.spark_errors import SPARK_ERRORS, has_ended
from ebt_node.pipeline.table import storage_errors
from ebt_node.pipeline.tombstones import Tombstones
from ebt_node.pipeline.work import DEPENDENTS, OvertakenError, Work
from ebt_node.storage.keys import ids

# Two jobs may erase at once, and the faster then deletes files that the slower is reading.
ATTEMPTS = 3

Result = TypeVar("Result")

_log = logging.getLogger(__name__)
# The mark on `messages` of the generation whose tombstones have been carried out.
_ERASED = "erased"
# The columns that say whose a row is. Those of `messages` are what `Tombstones.cover` takes, and
# each of the others is a feed's key.
_JUDGED_BY = {
    "messages": ("author", "log", "last_sequence", "timestamp"),
    "rejected": ("feed",),
    "edges": ("author",),
    "hops": ("root", "feed"),
}


class _Sifted(NamedTuple):
    old: list[File]
    new: list[File]


def run(spark: SparkSession, lake: Lake, step: Callable[[Work], Result]) -> Result:
    """Run `step` on a lake that holds nothing forgotten, and again if a tombstone overtakes it."""
    failures = 0
    while True:
        was_due = _is_due(lake)
        try:
            with Work.on(spark, lake) as work:
                if _is_due(lake):
                    _erase(work)
                return step(work)
        except OvertakenError:
            continue
        except (StorageError, *SPARK_ERRORS) as error:
            failures += 1
            if not was_due or has_ended(error) or failures == ATTEMPTS:
                raise


def finish(spark: SparkSession, lake: Lake) -> None:
    """For a job that only reads. It writes nothing unless some tombstone is still to be obeyed."""
    if _is_due(lake):
        run(spark, lake, lambda _: None)


def _is_due(lake: Lake) -> bool:
    generation = lake.generation()
    lake["messages"].snapshot()
    return generation not in (0, lake["messages"].mark(_ERASED))


def _erase(work: Work) -> None:
    """Each table gets a commit even if no row goes, which stops a job that began before."""
    _log.info("Deleting what is forgotten")
    for name in _JUDGED_BY:
        _delete_rows(work, name)
    for name in DEPENDENTS:
        work.commit_marks(name, {})
    work.delete_orphans()
    stretches.catch_up(work)
    with storage_errors(work.lake.place):
        _delete_files(work)
    work.commit_marks("messages", {_ERASED: work.generation})


def _delete_rows(work: Work, name: str) -> None:
    table, stones, searched = work.lake[name], work.tombstones, list[File]()
    sifted = _Sifted([], [])
    while True:
        base = table.snapshot()
        if parquet.apart_from(sifted.old, base.files):  # Another job has rewritten them.
            sifted, searched = _Sifted([], []), []
        files = parquet.apart_from(base.files, searched)
        files = [file for file in files if file.may_hold_any("author", stones.authors)]
        sizes = [file.size for file in files]
        groups = frames.shared_out(work.spark, files, sizes, 4 << 20, 256 << 20)
        sift = partial(_sift, work.folder, name, stones)
        frames.joined(frames.each_item(work.spark, groups, sift), sifted)
        searched += files
        if work.commit(name, base, sifted.new, sifted.old):
            return


def _sift(folder: Place, name: str, stones: Tombstones, files: Sequence[File]) -> _Sifted:
    def goes(row: Row) -> bool:
        if name == "messages":
            return stones.cover(*row)
        return any(key and stones.cover(*ids.split_key(key), None, None) for key in row)

    layout, sifted = TABLES[name], _Sifted([], [])
    for file in files:
        stays = pa.array(not goes(row) for row in rows_of(parquet.read([file], _JUDGED_BY[name])))
        if stays.false_count:
            rows = pa.Table.from_batches(parquet.read([file], layout.schema.names))
            sifted.old.append(file)
            sifted.new.extend(parquet.write(rows.filter(stays).to_batches(), folder, layout))
    return sifted


def _delete_files(work: Work) -> None:
    """Older versions of the tables, and the folders of the jobs that began before the tombstone."""
    work.lake.remove_abandoned_work()
    folders = work.lake.work_folders()
    work.check_tombstones()  # Or some of those would be of later jobs.
    for folder in folders:
        if not folder.name.startswith(f"{work.generation}-"):
            folder.delete()
    for name in (*_JUDGED_BY, *DEPENDENTS, *stretches.CHAIN_TABLES):
        upkeep.delete_unused(work.lake[name], keep_hours=0)
