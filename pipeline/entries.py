"""Keeps the table `entries` level with `messages`. An entry with no key waits in `closed`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial

import orjson
from pyspark.sql import DataFrame

from ebt_node.pipeline import frames, parquet
from ebt_node.pipeline.keys import Keys, LogEpoch
from ebt_node.pipeline.parquet import File, Writer
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import (
    BYTES,
    TABLES,
    TEXT,
    Row,
    batches,
    claimed_time,
    columns,
    rows_of,
)
from ebt_node.pipeline.work import Work
from ebt_node.storage.formats import logs, values
from ebt_node.storage.keys import ids

ENTRY_TABLES = ("closed", "entries")

_log = logging.getLogger(__name__)
_LOG_AND_EPOCH = columns(author=TEXT, log=TEXT, epoch=BYTES)


def catch_up(work: Work, keys: Keys | None) -> None:
    while not _add_new_blocks(work, keys):
        # The other job may have had the key to what this one has just put in `closed`.
        work.delete("closed", lambda _: work.lake.read(work.spark, "entries", "id"))
    while keys is not None and not _open_closed(work, keys):
        pass


def _add_new_blocks(work: Work, keys: Keys | None) -> bool:
    """False if another job got in the way."""
    closed, entries = (work.lake[name].snapshot() for name in ENTRY_TABLES)
    if (news := work.lake.news_for(*ENTRY_TABLES)) is None:
        return True
    if news.has_removals:
        work.delete_orphans()  # If it finds any, the commits below fail, and all is done again.
    waiting, opened = list[File](), list[File]()
    if files := [file for file in news.files if file.may_hold("log", None, None)]:
        _log.info("Reading the entries of logs")
        blocks = _blocks(work, files)
        if news.has_removals or not news.tables_agree:
            blocks = _not_in(work, "closed", closed.files, blocks)
            blocks = _not_in(work, "entries", entries.files, blocks)
        waiting, opened = _decoded(work, blocks, keys.find(work, _epochs(blocks)) if keys else {})
    return work.commit("closed", closed, waiting, marks=news.marks) and work.commit(
        "entries", entries, opened, marks=news.marks
    )


def _open_closed(work: Work, keys: Keys) -> bool:
    """False if another job got in the way."""
    closed, entries = (work.lake[name].snapshot() for name in ENTRY_TABLES)
    if not closed.files:
        return True
    waiting = work.read("closed", closed.files, "author", "log", "epoch").distinct().collect()
    found = keys.find(work, ((f"{author}/{log}", bytes(epoch)) for author, log, epoch in waiting))
    if not found:
        return True
    _log.info("Opening entries that were closed")
    openable = [(*ids.split_key(log), epoch) for log, epoch in found]
    epochs = frames.small_frame(work.spark, openable, _LOG_AND_EPOCH)
    rows = work.read("closed", closed.files, *_LOG_AND_EPOCH.names, "id")
    near = parquet.overlapping(work.lake.files("messages"), closed.files, ["author", "timestamp"])
    blocks = frames.among(
        _blocks(work, near), frames.among(rows, epochs, _LOG_AND_EPOCH.names), ["id"]
    )
    _, opened = _decoded(work, _not_in(work, "entries", entries.files, blocks), found)
    work.add("entries", opened, entries)
    old, new = work.without("closed", closed.files, epochs)
    return work.commit("closed", closed, new, old)


def _blocks(work: Work, messages: Sequence[File]) -> DataFrame:
    rows = work.read("messages", messages, "feed", "id", "block")
    return rows.where(rows.feed.rlike(f"^{ids.FEED_ID_PATTERN}/"))


def _not_in(work: Work, name: str, files: Sequence[File], blocks: DataFrame) -> DataFrame:
    return frames.among(blocks, work.read(name, files, "id"), ["id"], "anti") if files else blocks


def _epochs(blocks: DataFrame) -> set[LogEpoch]:
    return set[LogEpoch]().union(*frames.each_partition(blocks, _epochs_in))


def _epochs_in(blocks: frames.Batches) -> set[LogEpoch]:
    envelopes = ((feed, logs.envelope_of(block)) for feed, _, block in rows_of(blocks))
    return {(feed, envelope.epoch) for feed, envelope in envelopes if envelope is not None}


def _decoded(
    work: Work, blocks: DataFrame, keys: Mapping[LogEpoch, bytes]
) -> tuple[list[File], list[File]]:
    """Files for `closed` and for `entries`. Executors get only the keys of these blocks."""
    parts = frames.each_partition(blocks, partial(_write_entries, work.folder, keys))
    return frames.joined(parts, (list[File](), list[File]()))


def _write_entries(
    folder: Place, keys: Mapping[LogEpoch, bytes], blocks: frames.Batches
) -> tuple[list[File], list[File]]:
    closed, layout = Writer(folder, TABLES["closed"]), TABLES["entries"]

    def opened() -> Iterator[Row]:
        for feed, id, block in rows_of(blocks):
            envelope = logs.envelope_of(block)
            key = keys.get((feed, envelope.epoch)) if envelope else None
            for entry in logs.entries(block, key):
                place = entry.author, entry.log, entry.sequence, claimed_time(entry.timestamp)
                if envelope is not None and key is None:
                    closed.add_row((*place, envelope.epoch, id))
                else:
                    value, files = values.to_json(entry.value), list(map(asdict, entry.attachments))
                    yield *place, _json(value), _json(files) if files else None, id

    entries = parquet.write(batches(opened(), layout.schema, "value"), folder, layout)
    return closed.close(), entries


def _json(value: object) -> str:
    return orjson.dumps(value).decode()
