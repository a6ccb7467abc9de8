"""Staged records into the lake: drop what is held or repeated, verify the rest, and commit.

Only hashes are shuffled. They choose which rows of each staged file a task then verifies.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as fn

from ebt_node.pipeline import block_signatures, frames, parquet, staging, stretches, validation
from ebt_node.pipeline.parquet import File, Writer
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import BYTES, NUMBER, TABLES, TEXT, Layout, columns
from ebt_node.pipeline.staging import FILE_ROWS, Staged
from ebt_node.pipeline.table import Snapshot
from ebt_node.pipeline.work import KEYS, Work
from ebt_node.storage.formats.records import not_covered

_log = logging.getLogger(__name__)
_FAILED = columns(hash=BYTES, feed=TEXT, sequence=NUMBER, cause=TEXT)
# Records are copies if they agree in these. A damaged store may file a sound text in a wrong place.
_COPY = ["hash", "feed", "sequence"]


class _Chosen(NamedTuple):
    """A staged file, with a bit for each row that is to be verified."""

    file: File
    bitmap: bytes


class _Verdicts(NamedTuple):
    """The fields are named as the verdicts are. `invalid` has the columns of _FAILED."""

    valid: list[File]
    unsealed: list[File]
    invalid: list[File]


def admit(
    work: Work, staged: Staged, lines_before: Mapping[int, int], whole_sources: Collection[str]
) -> dict[str, int]:
    """`lines_before` is for each part that starts within its file.

    Each of `whole_sources` was read from start to end, and so holds nothing but what was staged.
    """
    lake, records = work.lake, list(staged.records.values())
    # `messages` last: a sighting that is known then has its message, and so counts as a repeat.
    sightings, rejected, messages = (
        lake[name].snapshot() for name in ("sightings", "rejected", "messages")
    )
    _log.info("Verifying what is new in %s records", f"{staged.count():,}")
    valid, failed = _verify(work, _choose(work, staged, messages), messages)
    added = work.add("messages", valid, messages)

    _log.info("Noting what each source holds")
    seen = frames.read_files(work.spark, records, staging.RECORDS, *staging.WHERE.names, "hash")
    bad = frames.read_files(work.spark, staged.unreadable, staging.UNREADABLE)
    rejections = parquet.row_count(staged.unreadable)
    if failed is not None:
        forged = seen.join(failed, _COPY).drop("hash")
        bad, rejections = bad.unionByName(forged), rejections + forged.count()
        seen = seen.join(failed, _COPY, "anti")
    if rejections:
        _note_rejected(work, bad, lines_before, rejected)
    duplicates = staged.count() - staged.forgotten - added - rejections
    seen = seen.select(*KEYS["sightings"])
    _note_sightings(work, seen, records, sightings, whole_sources, has_repeats=duplicates > 0)
    counts = {"read": staged.count(), "added": added, "duplicates": duplicates}
    return counts | {"rejected": rejections, "forgotten": staged.forgotten}


def _choose(work: Work, staged: Staged, messages: Snapshot) -> list[_Chosen]:
    """One copy of each text that the lake lacks. Never by id: a forgery can share one."""
    if not (files := list(staged.records.values())):
        return []
    read = partial(frames.read_files, work.spark, files, staging.RECORDS)
    copies, held = read(*_COPY, "position"), parquet.overlapping(messages.files, files)
    if held and stretches.may_hold(work, messages, read("feed", "sequence")):
        hashes = work.read("messages", held, *_COPY)
        copies = copies.union(_cut_down(hashes, copies, files).withColumn("position", fn.lit(-1)))
    same = copies.groupBy("hash", fn.xxhash64("feed", "sequence"))
    firsts = same.agg(fn.min("position").alias("at")).where("at >= 0")
    bitmaps = firsts.groupBy(fn.expr(f"at DIV {FILE_ROWS}")).agg(
        fn.expr(f"bitmap_construct_agg(at % {FILE_ROWS})")
    )
    return [_Chosen(staged.records[n], bytes(bitmap)) for n, bitmap in sorted(bitmaps.collect())]


def _cut_down(held: DataFrame, new: DataFrame, files: Sequence[File]) -> DataFrame:
    """A small batch is sent to the table's rows, so that it never has them all shuffled."""
    if parquet.row_count(files) > validation.TASK_RECORDS[1]:
        return held
    return held.join(fn.broadcast(new.select("hash")), "hash", "semi")


def _verify(
    work: Work, chosen: Sequence[_Chosen], messages: Snapshot
) -> tuple[list[File], DataFrame | None]:
    """Files for `messages`, and the rows of _FAILED, if there are any."""
    counts = [int.from_bytes(one.bitmap).bit_count() for one in chosen]
    groups = frames.shared_out(work.spark, chosen, counts, *validation.TASK_RECORDS)
    results = frames.each_item(work.spark, groups, partial(_verify_files, work.folder))
    valid, unsealed, invalid = frames.joined(results, _Verdicts([], [], []))
    failed = frames.read_files(work.spark, invalid, _FAILED)
    if not unsealed:
        return valid, failed if invalid else None
    near = parquet.overlapping([*messages.files, *valid], unsealed, ["feed"])
    doubtful = work.read("messages", unsealed)
    links = work.read("messages", near + unsealed, *block_signatures.LINKS)
    covered = block_signatures.covered(frames.among(links, doubtful, ["feed"])).localCheckpoint()
    valid += work.write("messages", doubtful.join(covered, "id", "semi"))
    cause = fn.format_string(not_covered("%d"), "sequence")
    return valid, failed.union(doubtful.join(covered, "id", "anti").select(*_COPY, cause))


def _verify_files(folder: Place, chosen: Sequence[_Chosen]) -> _Verdicts:
    layouts = TABLES["messages"], TABLES["messages"], Layout(_FAILED)
    writers = [Writer(folder, layout) for layout in layouts]
    for file, bitmap in chosen:
        rows = pa.Table.from_batches(parquet.read([file], ("feed", "sequence", "body")))
        wanted = pa.Array.from_buffers(pa.bool_(), file.rows, [None, pa.py_buffer(bitmap)])
        for batch in validation.check_records(rows.filter(wanted).to_batches()):
            for verdict, writer in zip(_Verdicts._fields, writers, strict=True):
                writer.add(batch.filter(pc.equal(batch["verdict"], verdict)))
    return _Verdicts(*(writer.close() for writer in writers))


def _note_rejected(
    work: Work, bad: DataFrame, lines_before: Mapping[int, int], base: Snapshot
) -> None:
    if lines_before:
        starts = frames.small_frame(
            work.spark, lines_before.items(), columns(part=NUMBER, before=NUMBER)
        )
        bad = bad.join(fn.broadcast(starts), "part", "left")
        bad = bad.withColumn("line", fn.expr("line + coalesce(before, 0)"))
    files = work.write("rejected", bad.select(*KEYS["rejected"]).distinct())
    work.add("rejected", work.not_in("rejected", files, base.files), base)


def _note_sightings(
    work: Work,
    seen: DataFrame,
    records: Sequence[File],
    base: Snapshot,
    whole_sources: Collection[str],
    *,
    has_repeats: bool,
) -> None:
    keys = KEYS["sightings"]
    new = seen.distinct() if has_repeats else seen
    if has_repeats and (earlier := parquet.overlapping(base.files, records)):
        new = frames.among(new, work.read("sightings", earlier), keys, "anti")
    work.add("sightings", work.write("sightings", new) if records else [], base)

    # What such a source held before, and no longer does, it has forgotten or trimmed.
    names = sorted(whole_sources)
    if earlier := [file for file in base.files if file.may_hold_any("source", names)]:
        before = work.read("sightings", earlier).where(fn.col("source").isin(names))
        gone = frames.among(before, seen, keys, "anti")
        work.delete("sightings", lambda _: gone, lambda file: file.may_hold_any("source", names))
