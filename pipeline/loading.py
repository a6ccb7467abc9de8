"""Chooses what a node gets from the lake. Executors sort and verify it, into scratch files."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as fn

from ebt_node.pipeline import chains, erasing, follow_graph, store_reader, store_writer, validation
from ebt_node.pipeline.frames import for_spark, read_files, small_frame, task_count, write_files
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.parquet import File
from ebt_node.pipeline.paths import Location, local_path
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import BODY, NUMBER, TEXT, Layout, columns
from ebt_node.storage.archive.ndjson import archive_line
from ebt_node.storage.files.home import Home

_log = logging.getLogger(__name__)
_LINK = (*chains.LINK, "sealed")


@dataclass(frozen=True)
class Loaded:
    """The outcome of `load`."""

    # The feeds that grew, and the messages and log entries added to them.
    counts: dict[str, int]
    # The lake's rows that were chosen, whether or not the home held them before.
    messages: DataFrame
    # Each feed that was loaded only up to some fault, with the cause.
    refused: dict[str, str]


def load(
    spark: SparkSession,
    lake: Location,
    home: Location,
    roots: str | Iterable[str] | None = None,
    hops: int = follow_graph.DEFAULT_HOPS,
    *,
    trust_lake: bool = False,
) -> Loaded:
    """Add the lake's unbroken chains to a home, or only those within `hops` of `roots`."""
    opened, target = Lake.existing(lake), Home.at(local_path(home))
    feeds = None if roots is None else follow_graph.checked_roots(roots, hops)
    store_writer.prepare(target)
    held = store_reader.state_of(target)
    chosen = choose(spark, opened, held, feeds, hops)
    with opened.workspace() as work:
        written = store_writer.write(target, _write_in_order(chosen, held.heads, trust_lake, work))
    return Loaded({"feeds": written.feeds, "messages": written.messages}, chosen, written.refused)


def choose(
    spark: SparkSession,
    lake: Lake,
    held: store_reader.HomeState,
    roots: Sequence[str] | None,
    hops: int,
) -> DataFrame:
    erasing.finish(spark, lake)
    _log.info("Choosing unbroken chains")
    files, schema = lake.files("messages"), lake["messages"].layout.schema
    faults = chains.faults(read_files(spark, files, schema, *chains.LINK))
    unbroken = chains.unbroken(read_files(spark, files, schema), faults)
    chosen = unbroken.join(fn.broadcast(_blocked(unbroken, held)), "author", "left_anti")
    chosen = chosen.select(*unbroken.columns)
    if roots is None:
        return chosen
    near = follow_graph.reachable(
        follow_graph.hop_distances(follow_graph.edges_in(chosen), roots, hops)
    )
    return chosen.join(near.selectExpr("feed AS author"), "author", "left_semi")


def _blocked(unbroken: DataFrame, held: store_reader.HomeState) -> DataFrame:
    """Those that the home blocks, and those that it will once it has the rest of its own feed."""
    unseen = (unbroken.feed == held.owner) & (unbroken.sequence > held.heads.get(held.owner, 0))
    coming = follow_graph.edges_in(unbroken.where(unseen)).where("state = 'block'").collect()
    authors = {*held.blocked, *(edge.contact for edge in coming)} - {held.owner}
    return small_frame(unbroken.sparkSession, zip(authors), columns(author=TEXT))


def write_archive(
    lake: Lake, chosen: DataFrame, heads: Mapping[str, int], archive: IO[bytes]
) -> dict[str, str]:
    """For a running node, which takes messages only by import, and verifies them itself.

    Returns each feed that is written only up to some fault, with the cause.
    """
    refused: dict[str, str] = {}
    with lake.workspace() as work:
        for run in store_writer.runs_in(_write_in_order(chosen, heads, True, work), refused):
            archive.writelines(archive_line(record.feed, record.body, 0) for record in run)
    return refused


def _write_in_order(
    chosen: DataFrame, heads: Mapping[str, int], trust_lake: bool, work: Place
) -> list[File]:
    """The columns that `store_writer` reads. A range of a long feed is a task like any other."""
    _log.info("Sorting messages" if trust_lake else "Sorting and verifying messages")
    spark = chosen.sparkSession
    held = small_frame(spark, heads.items(), columns(feed=TEXT, head=NUMBER))
    # The record at the home's head goes too: it shows whether the two hold the same history.
    wanted = chosen.join(held, "feed", "left").where("head IS NULL OR last_sequence >= head")
    tasks = task_count(spark, wanted.count(), *validation.TASK_RECORDS)
    rows = wanted.selectExpr(*_LINK, BODY).repartitionByRange(tasks, "feed", "sequence")
    rows = rows.sortWithinPartitions("feed", "sequence")
    if trust_lake:
        rows = rows.selectExpr("*", "CAST(NULL AS STRING) AS cause")
    else:
        bodies = rows.select("feed", "sequence", "body")
        checked = bodies.mapInArrow(validation.check_records, for_spark(validation.CHECKED))
        rows = checked.selectExpr(*_LINK, BODY, "cause")
    return write_files(rows, work, Layout(store_writer.SORTED))
