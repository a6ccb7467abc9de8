import asyncio
import gzip
import json
import sqlite3
import struct
from contextlib import closing

import pyarrow.parquet as pq
import pytest

from ebt_node import Node, pipeline
from ebt_node.pipeline import admitting, frames, sources, stretches
from ebt_node.storage.keys import ids
from tests.pipeline.corpus import (
    bodies,
    chain,
    lines,
    log_chain,
    on_node,
    person,
    posts,
    save,
    table,
    tuples,
)

pytestmark = pytest.mark.spark


def test_the_planted_corpus_gives_exactly_the_planted_counts(planted):
    assert planted.ingested.counts == {
        "read": len(planted.valid) + len(planted.repeated) + len(planted.bad),
        "added": len(planted.valid),
        "duplicates": len(planted.repeated),
        "rejected": len(planted.bad),
        "forks": 2,
        "gaps": 4,
        "closed": 0,
    }
    assert bodies(planted.lake) == sorted(record.body for record in planted.valid)


def test_forks_and_gaps_are_placed(planted):
    *_, dan, eve, fay, gus = (one.id for one in planted.people)
    forks, gaps = planted.ingested.forks.collect(), planted.ingested.gaps.collect()
    assert set(map(tuple, forks)) == {(dan, 6, True), (gus, 3, False)}
    tail = planted.tail[0].feed
    assert set(map(tuple, gaps)) == {(eve, 4, 5), (eve, 9, 9), (fay, 1, 2), (tail, 1, 3)}


def test_each_rejected_record_has_its_source_line_and_cause(planted):
    rejected = table(planted.lake, "rejected")
    assert {row["source"] for row in rejected} == {str(planted.archives / "all.ndjson")}
    causes = {planted.all_lines[row["line"] - 1]: row["cause"] for row in rejected}
    expected = ["signature", "key is not", "signature", "signature", "JSON", "UTF-8", "covers"]
    for line, words in zip(planted.bad, expected, strict=True):
        assert words in causes[line]


def test_the_columns_are_typed(planted):
    rows = {(row["feed"], row["sequence"]): row for row in table(planted.lake)}
    first, block = planted.ann[0], planted.sensor[1]
    row = rows[first.feed, 1]
    assert (row["id"], row["previous"], row["log"]) == (ids.message_id(first.id), None, None)
    assert (row["type"], row["contact"], row["edge"]) == ("contact", planted.people[1].id, 1)
    assert row["timestamp"].isoformat() == "2023-11-14T22:14:20+00:00"
    row = rows[block.feed, 3]
    assert (row["author"], row["log"], row["last_sequence"]) == (first.feed, "sensor", 4)
    assert (row["sealed"], row["text"], row["size"]) == (False, None, len(block.body))
    for file in (planted.lake / "messages").glob("*.parquet"):
        assert str(pq.read_schema(file).field("timestamp").type) == "timestamp[us, tz=UTC]"


def test_a_second_ingest_verifies_and_adds_only_what_is_new(spark, planted, tmp_path, monkeypatch):
    lake, verify, chosen = planted.copy_of_lake(tmp_path), admitting._verify, []

    def noting(work, picks, messages):
        chosen.extend(int.from_bytes(pick.bitmap).bit_count() for pick in picks)
        return verify(work, picks, messages)

    monkeypatch.setattr(admitting, "_verify", noting)
    more = save(tmp_path / "more", planted.eve * 2)
    counts = pipeline.ingest(spark, lake, planted.archives, more).counts
    assert (counts["added"], counts["rejected"], counts["gaps"]) == (3, len(planted.bad), 2)
    # Once each: Eve's three, two forgeries, and the block that nothing vouches for.
    assert sum(chosen) == 6
    assert len(table(lake, "rejected")) == len(planted.bad)
    assert len(table(lake, "forks")) == 2
    sightings = tuples(table(lake, "sightings"), "source", "hash")
    assert len(sightings) == len(set(sightings))


def test_new_messages_are_added_without_reading_the_old(spark, planted, tmp_path):
    lake, (ann, _, _, _, eve, *_) = planted.copy_of_lake(tmp_path), planted.people
    for name in ("messages", "sightings", "entries", "rejected"):
        for file in (lake / name).glob("*.parquet"):
            file.write_bytes(b"reading this would fail")
    later = chain(ann, posts(3), after=planted.ann[-1])
    log = log_chain(ann, "sensor", [[1]], after=planted.sensor[-1])
    new = [later[0], later[2], *log, *planted.eve[3:5]]
    done = pipeline.ingest(spark, lake, save(tmp_path / "~new", new))
    assert (done.counts["added"], done.counts["forks"]) == (5, 2)
    gaps = tuples(table(lake, "gaps"), "feed", "first", "last")
    assert {(ann.id, 32, 32), (eve.id, 9, 9)} < set(gaps) and len(gaps) == 4


def test_a_copy_that_a_store_has_misfiled_costs_no_other(spark, tmp_path):
    archive = save(tmp_path / "later", chain(person("a"), posts(1)))
    on_node(tmp_path / "home", lambda node: node.import_archive(archive))
    with closing(sqlite3.connect(tmp_path / "home" / "store.sqlite")) as db, db:
        db.execute("UPDATE records SET sequence = 7")
    counts = pipeline.ingest(spark, tmp_path / "lake", tmp_path / "home", archive).counts
    assert (counts["added"], counts["rejected"]) == (1, 1)


def flume_log(records):
    log = b""
    for line in lines(records):
        size = struct.pack(">I", len(line))
        log += size + line + size + struct.pack(">I", len(log) + len(line) + 12)
    return log


async def test_no_source_fails_the_job_or_vanishes(spark, tmp_path, monkeypatch):
    feed, folder = chain(person("a"), posts(20)), tmp_path / "in"
    text = b"".join(lines(feed))
    values = [json.loads(record.body) for record in feed]
    whole = {
        **dict.fromkeys(["_under", ".hidden", "a[1]*?{x}", "a:b %20", "a\udcffb", "-"], text),
        "zipped-with-no-suffix": gzip.compress(text),
        "plain.gz": text,
        "windows": b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n"),
        "utf16": text.decode().encode("utf-16"),
        "array": json.dumps(values, indent=2).encode(),
        ".ssb/flume/log.offset": flume_log(feed),
    }
    faulty = {
        "cut.gz": (gzip.compress(text)[:-8], "cut short"),
        "torn.offset": (flume_log(feed) + b"\0\0\1\0{", "torn"),
        "late": (text + b"\r\n\r\n{bad\r\n", "not JSON"),
        "a.zip": (b"PK\x03\x04", "unpack it"),
        "other.sqlite": (b"SQLite format 3\0" + bytes(200), "damaged"),
    }
    files = {**whole, **{name: data for name, (data, _) in faulty.items()}}
    for name, data in {**files, "empty": b"", ".ssb/secret": b"never read"}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to(folder / "gone")
    monkeypatch.setattr(sources, "PART_BYTES", 3000)
    monkeypatch.setattr(frames, "task_count", lambda *_: 2)

    async with Node(folder / "running") as node:
        await node.import_archive(folder / "_under")
        await node.import_archive(save(tmp_path / "log", log_chain(person("a"), "x", [[1, 2]])))
        done = await asyncio.to_thread(pipeline.ingest, spark, folder / "lake", folder)

    assert (done.counts["added"], done.counts["duplicates"]) == (21, 20 * (len(whole) + 3))
    rejected = {row["source"].rpartition("/")[2]: row for row in table(folder / "lake", "rejected")}
    expected = {name: words for name, (_, words) in faulty.items()} | {"gone": "cannot read"}
    assert done.counts["rejected"] == len(expected)
    assert all(words in rejected[name]["cause"] for name, words in expected.items()), rejected
    assert rejected["late"]["line"] == 23


def test_the_next_job_finishes_for_one_that_died(spark, planted, tmp_path, monkeypatch):
    def die(_):
        raise KeyboardInterrupt

    lake, log = planted.copy_of_lake(tmp_path), log_chain(person("new"), "x", [["late"]])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stretches, "catch_up", die)
        pipeline.ingest(spark, lake, save(tmp_path / "more", planted.eve + log))
    assert len(table(lake, "gaps")) == 4 and not any((lake / "_work").iterdir())
    # The source has now forgotten Eve, and so no longer counts as holding her.
    assert pipeline.ingest(spark, lake, save(tmp_path / "more", log)).counts["gaps"] == 2
    assert [row["value"] for row in table(lake, "entries") if row["log"] == "x"] == ['"late"']
    assert [row["source"] for row in table(lake, "sightings")].count(str(tmp_path / "more")) == 1
