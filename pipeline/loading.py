"""Chooses what a node gets from the lake. Executors sort and verify it, into scratch files."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as fn

from ebt_node.pipeline import chains, follow_graph, store_reader, store_writer, validation
from ebt_node.pipeline.lake import Lake, Location, write_files
from ebt_node.pipeline.paths import local_path
from ebt_node.pipeline.schemas import BODY, NUMBER, TEXT, columns, for_spark, small_frame
from ebt_node.pipeline.session import task_count
from ebt_node.storage.archive.ndjson import archive_line
from ebt_node.storage.files.home import Home

_log = logging.getLogger(__name__)
_LINK = ("feed", "sequence", "last_sequence", "id", "previous", "sealed")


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
    _log.info("Choosing unbroken chains")
    unbroken = chains.unbroken(lake.read(spark, "messages"))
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
    chosen: DataFrame, heads: Mapping[str, int], archive: Path, refused: dict[str, str]
) -> None:
    """For a running node, which takes messages only by import, and verifies them itself."""
    files = _write_in_order(chosen, heads, trust_lake=True, work=archive.parent)
    with archive.open("wb") as file:
        for run in store_writer.runs_in(files, refused):
            file.writelines(archive_line(record.feed, record.body, 0) for record in run)


def _write_in_order(
    chosen: DataFrame, heads: Mapping[str, int], trust_lake: bool, work: Path
) -> list[Path]:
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
    return write_files(rows, work / "sorted", scratch=True)
