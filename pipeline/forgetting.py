"""Deletes from every table and file what `forget` names, and what authors have trimmed.

The tombstone is committed first. So whichever job comes next finishes for one that was killed.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession
from pyspark.sql import functions as fn

from ebt_node.pipeline import frames, parquet, stretches, upkeep
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.parquet import File, Writer
from ebt_node.pipeline.paths import Location
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import BYTES, TABLES, Layout, Row, claimed_time, columns, rows_of
from ebt_node.pipeline.table import storage_errors
from ebt_node.pipeline.tombstones import Tombstone, Tombstones
from ebt_node.pipeline.work import OvertakenError, Work
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats import trims
from ebt_node.storage.keys import ids

_log = logging.getLogger(__name__)
# The mark on `messages` of how many tombstones have been carried out.
_ERASED = "erased"
_HASHES = columns(hash=BYTES)
# What `Tombstones.cover` is given for a row of each table, or a feed's key that stands for that.
_OF_AN_ENTRY = ("author", "log", "sequence", "timestamp")
_JUDGED_BY = {
    "entries": _OF_AN_ENTRY,
    "closed": _OF_AN_ENTRY,
    "rejected": ("feed",),
    "edges": ("author",),
    "hops": ("root", "feed"),
    "messages": ("author", "log", "last_sequence", "timestamp"),
}


class _Sifted(NamedTuple):
    old: list[File]
    new: list[File]
    # Of `messages` alone: the hashes of the rows that go.
    hashes: list[File]


def forget(
    spark: SparkSession, lake: Location, feed: str, log: str | None = None
) -> dict[str, int]:
    """Delete an author's feed with its logs, or one log, and keep it out of later ingests."""
    opened, stone = Lake.existing(lake), tombstone_for(feed, log)
    while True:
        with suppress(OvertakenError):
            with Work.on(spark, opened) as work:
                base = opened["forgotten"].snapshot()
                if not work.commit("forgotten", base, _files_of(work, {stone})):
                    continue
            with Work.on(spark, opened) as work:
                return _erase(work)


def tombstone_for(feed: str, log: str | None) -> Tombstone:
    author = ids.parse_feed_id(feed)
    return Tombstone(*ids.split_key(author if log is None else ids.log_key(author, log)))


def note_trims(work: Work) -> None:
    """Make a tombstone of each signed trim that has come since this last ran."""
    while True:
        base = work.lake["forgotten"].snapshot()
        if (news := work.lake.news_for("forgotten")) is None:
            return
        stones = _trims(work, news.files, news.messages.files) if news.files else []
        if work.commit("forgotten", base, _files_of(work, stones), marks=news.marks):
            return


def finish(work: Work) -> None:
    """Carry out the tombstones, unless that has been done."""
    messages = work.lake["messages"]
    if work.forgotten and messages.snapshot() and messages.mark(_ERASED) != _count(work):
        _erase(work)


def _count(work: Work) -> int:
    return parquet.row_count(work.forgotten)


def _files_of(work: Work, stones: Iterable[Tombstone]) -> list[File]:
    writer = Writer(work.folder, TABLES["forgotten"])
    with storage_errors(work.lake.place):
        for stone in set(stones) - work.tombstones.stones:
            writer.add_row(stone)
        return writer.close()


def _trims(work: Work, files: Sequence[File], everything: Sequence[File]) -> list[Tombstone]:
    """As on a node, a trim covers only older blocks, unless it names the block at which it cuts."""
    rows = work.read("messages", files, "type", "text").where(fn.col("type") == trims.TYPE)
    found: dict[tuple[str, int, str | None], int] = {}
    for message in (canonical.loads(row.text) for row in rows.select("text").toLocalIterator()):
        if trim := trims.read(message["author"], message["content"]):
            cut = trim.log, trim.before - 1, message["content"].get("previous")
            found.setdefault(cut, claimed_time(message["timestamp"]) or 0)
    if not found:
        return []
    logs = sorted({log for log, _, _ in found})
    near = [file for file in everything if file.may_hold_any("feed", logs)]
    blocks = work.read("messages", near, "feed", "last_sequence", "id")
    held = set(map(tuple, blocks.where(fn.col("id").isin([id for *_, id in found])).collect()))
    return [
        Tombstone(*ids.split_key(cut[0]), cut[1] + 1, None if cut in held else time)
        for cut, time in found.items()
    ]


def _erase(work: Work) -> dict[str, int]:
    _log.info("Deleting what is forgotten")
    lake, counts = work.lake, {name: _delete_rows(work, name) for name in _JUDGED_BY}
    stretches.catch_up(work)
    with storage_errors(lake.place):
        lake.remove_abandoned_work()
        for folder in lake.work_folders():
            if not folder.name.startswith(f"{_count(work)}-"):
                folder.delete()
        for table in lake.tables.values():
            if table.name not in ("forgotten", "sweeps") and table.exists():
                upkeep.sweep(table, keep_hours=0)
    while not work.commit("messages", lake["messages"].snapshot(), marks={_ERASED: _count(work)}):
        pass
    return {"messages": counts["messages"], "entries": counts["entries"]}


def _delete_rows(work: Work, name: str) -> int:
    """It commits even if no row goes, which stops a job that began before the tombstone."""
    table, stones, clean = work.lake[name], work.tombstones, set[Place]()
    sifted = _Sifted([], [], [])
    while True:
        base = table.snapshot()
        if any(file not in base.files for file in sifted.old):  # They have been merged.
            sifted, clean = _Sifted([], [], []), set()
        files = [file for file in base.files if file.place not in clean]
        files = [file for file in files if file.may_hold_any("author", stones.authors)]
        groups = frames.shared_out(
            work.spark, files, [one.size for one in files], 4 << 20, 256 << 20
        )
        sift = partial(_sift, work.folder, name, stones)
        frames.joined(frames.each_item(work.spark, groups, sift), sifted)
        clean |= {file.place for file in base.files}
        if name == "messages":
            _delete_sightings(work, sifted.hashes)
        if work.commit(name, base, sifted.new, sifted.old):
            return parquet.row_count(sifted.old) - parquet.row_count(sifted.new)


def _delete_sightings(work: Work, hashes: Sequence[File]) -> None:
    """Before their messages go, since only those say whose a hash is."""
    while not work.commit("sightings", work.lake["sightings"].snapshot()):
        pass
    if hashes:
        work.delete("sightings", frames.read_files(work.spark, hashes, _HASHES), lambda _: True)


def _sift(folder: Place, name: str, stones: Tombstones, files: Sequence[File]) -> _Sifted:
    layout, sifted = TABLES[name], _Sifted([], [], [])
    hashes = Writer(folder, Layout(_HASHES))
    for file in files:
        rows = rows_of(parquet.read([file], _JUDGED_BY[name]))
        goes = pa.array(_verdicts(stones, rows), pa.bool_())
        if not goes.true_count:
            continue
        whole = pa.Table.from_batches(parquet.read([file], layout.schema.names))
        kept = whole.filter(pc.invert(goes)).to_batches()
        sifted.old.append(file)
        sifted.new.extend(parquet.write(kept, folder, layout))
        for batch in whole.filter(goes).to_batches() if name == "messages" else ():
            hashes.add(batch)
    return sifted._replace(hashes=hashes.close())


def _verdicts(stones: Tombstones, rows: Iterable[Row]) -> Iterator[bool]:
    for row in rows:
        if len(row) == len(_OF_AN_ENTRY):
            yield stones.cover(*row)
        else:
            yield any(key and stones.cover(*ids.split_key(key), None, None) for key in row)
