"""Archives and stores into the lake: read, drop what is held or repeated, verify, commit."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as fn

from ebt_node.pipeline import block_signatures, chains, sources, validation
from ebt_node.pipeline.lake import Commit, Lake, Location, read_files, row_count, write_files
from ebt_node.pipeline.parquet import map_to_files
from ebt_node.pipeline.schemas import (
    MESSAGES,
    NUMBER,
    TABLES,
    TEXT,
    columns,
    extended,
    small_frame,
)
from ebt_node.pipeline.session import task_count
from ebt_node.storage.formats.records import not_covered

# A long feed is shared out in stretches of this many sequences, and each stays together on disk.
STRETCH_BITS = 11
STRETCH = 1 << STRETCH_BITS

_log = logging.getLogger(__name__)
_PARTS = columns(part=NUMBER, source=TEXT, lines_before=NUMBER)


@dataclass(frozen=True)
class Ingested:
    """The outcome of `ingest`."""

    # read = added + duplicates + rejected, of this run. forks and gaps are of the whole lake.
    counts: dict[str, int]
    # The lake's tables, as this run left them.
    messages: DataFrame
    rejected: DataFrame
    forks: DataFrame
    gaps: DataFrame
    # Each source that could not be read, or not all of it, with the cause.
    unread: dict[str, str]


class Admitted(NamedTuple):
    """The files of new messages that `admit` staged, and its counts."""

    files: list[Path]
    counts: dict[str, int]


class _Verdicts(NamedTuple):
    valid: list[Path]
    # The hash and cause of each text that failed, if any did.
    failed: DataFrame | None


def ingest(spark: SparkSession, lake: Location, *locations: Location) -> Ingested:
    """Add what is new and valid in archives, folders of them, and node homes."""
    opened = Lake(lake)
    parts = sources.plan(locations, opened.path)
    with opened.workspace() as work:
        _log.info("Reading the sources")
        records, read = read_sources(spark, parts, work)
        unread = _unread(records)
        with opened.writing() as commit:
            held = opened.files("messages")
            new, counts = admit(opened, commit, records, read, work)
            _log.info("Looking for forks and gaps")
            found = chains.faults(read_files(spark, held + new, MESSAGES))
            for name, rows in (("forks", found.forks), ("gaps", found.gaps)):
                files = write_files(rows.coalesce(1), work / name)
                counts[name] = row_count(files)
                commit.replace(name, files)
    messages, rejected, forks, gaps = (
        opened.read(spark, name) for name in ("messages", "rejected", "forks", "gaps")
    )
    return Ingested(counts, messages, rejected, forks, gaps, unread)


def admit(lake: Lake, commit: Commit, records: DataFrame, count: int, work: Path) -> Admitted:
    """Stage the changes for `count` records: source, line, feed, sequence, hash, body, cause."""
    _log.info("Verifying what is new in %s records", f"{count:,}")
    readable = records.where("cause IS NULL")
    valid, failed = _verify(lake, _unknown(lake, readable, count), work)
    commit.append("messages", valid)

    _log.info("Noting what each source holds")
    rejected = records.where("cause IS NOT NULL")
    if failed is not None:
        rejected = rejected.unionByName(readable.drop("cause").join(failed, "hash"))
        readable = readable.join(failed, "hash", "left_anti")
    rejections = rejected.count()
    commit.append("rejected", _new_rows(lake, "rejected", rejected, work) if rejections else [])
    commit.append("sightings", _new_rows(lake, "sightings", readable, work))
    added = row_count(valid)
    counts = {"read": count, "added": added, "duplicates": count - added - rejections}
    return Admitted(valid, counts | {"rejected": rejections})


def read_sources(
    spark: SparkSession, parts: Sequence[sources.Part], work: Path
) -> tuple[DataFrame, int]:
    """The sources are read once, into scratch files, since they may change while the job runs."""
    size = sum(part.size for part in parts)
    tasks = min(len(parts), task_count(spark, size, 1 << 20, 4 * sources.PART_BYTES))
    reader = partial(sources.read_parts, parts)
    numbers = spark.range(0, len(parts), 1, tasks or 1)
    files = map_to_files(numbers, reader, work / "read", scratch=True)
    staged = read_files(spark, files, sources.READ)
    is_end = staged["hash"].isNull() & staged.cause.isNull()

    lines: dict[int, int] = {}
    if any(part.start and not part.is_store for part in parts):
        lines = {
            end.part: end.line for end in staged.where(is_end).select("part", "line").collect()
        }
    places, before = [], 0
    for number, part in enumerate(parts):
        before = before + lines.get(number - 1, 0) if part.start else 0
        places.append((number, sources.source_name(part.path), before))
    placed = staged.where(~is_end).join(fn.broadcast(small_frame(spark, places, _PARTS)), "part")
    records = placed.withColumn("line", fn.col("line") + fn.col("lines_before"))
    return records, row_count(files) - len(parts)


def _unread(records: DataFrame) -> dict[str, str]:
    losses = records.where("unread").groupBy("source").agg(fn.min("cause"))
    return {row[0]: row[1] for row in losses.collect()}


def _unknown(lake: Lake, records: DataFrame, count: int) -> DataFrame:
    """The texts that the lake lacks, copies side by side. Never by id: a forgery can share one."""
    tasks = task_count(records.sparkSession, count, *validation.TASK_RECORDS)
    lacked = _not_in(lake, "messages", records, "hash").select("feed", "sequence", "hash", "body")
    stretch = fn.floor(fn.col("sequence") / STRETCH)
    stretches = lacked.withColumn("stretch", stretch).repartition(tasks, "feed", "stretch")
    # One number that orders a stretch. Spark sorts such a key without looking at the rows.
    place = (
        fn.shiftleft(fn.xxhash64("feed", "stretch"), STRETCH_BITS) + fn.col("sequence") % STRETCH
    )
    return stretches.sortWithinPartitions(place, "hash").select("feed", "sequence", "body")


def _verify(lake: Lake, records: DataFrame, work: Path) -> _Verdicts:
    spark = records.sparkSession
    # Valid rows go straight into files that the table can take: `cause` is null throughout them.
    files = map_to_files(records, validation.check_records, work / "checked", by="verdict")
    valid, unsealed, invalid = (
        [file for file in files if file.parent.name == verdict]
        for verdict in (validation.VALID, validation.UNSEALED, validation.INVALID)
    )
    if not unsealed and not invalid:
        return _Verdicts(valid, None)
    failed = read_files(spark, invalid, extended(MESSAGES, cause=TEXT)).select("hash", "cause")
    if unsealed:
        everything = read_files(spark, lake.files("messages") + valid + unsealed, MESSAGES)
        covered = block_signatures.covered(everything.where("log IS NOT NULL")).localCheckpoint()
        doubtful = read_files(spark, unsealed, MESSAGES)
        vouched = doubtful.join(covered, "id", "left_semi").select(*MESSAGES.names)
        valid += write_files(vouched, work / "vouched")
        cause = fn.format_string(not_covered("%d"), "sequence")
        failed = failed.union(doubtful.join(covered, "id", "left_anti").select("hash", cause))
    return _Verdicts(valid, failed)


def _new_rows(lake: Lake, name: str, rows: DataFrame, work: Path) -> list[Path]:
    names = TABLES[name].names
    return write_files(_not_in(lake, name, rows.select(*names), *names).distinct(), work / name)


def _not_in(lake: Lake, name: str, rows: DataFrame, *keys: str) -> DataFrame:
    """The table is first cut down to the matches, so that a small batch never shuffles it."""
    files = lake.files(name)
    if not files:
        return rows
    held = read_files(rows.sparkSession, files, TABLES[name])
    held = held.select(*(held[key].alias(f"held_{key}") for key in keys))
    same = [fn.col(key).eqNullSafe(fn.col(f"held_{key}")) for key in keys]
    return rows.join(held.join(rows.select(*keys), same, "left_semi"), same, "left_anti")
