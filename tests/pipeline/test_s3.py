from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from ebt_node import NotFoundError, pipeline
from ebt_node.pipeline import admitting, sources
from ebt_node.pipeline.places import Place
from tests.pipeline.corpus import (
    bodies,
    chain,
    log_chain,
    on_node,
    person,
    posts,
    save,
    stored,
    table,
    tuples,
)

pytestmark = pytest.mark.spark


def test_a_lake_and_its_sources_may_be_on_s3(spark, planted, on_s3, tmp_path, monkeypatch):
    home, bucket, lake = tmp_path / "home", Place.at(on_s3), f"{on_s3}/the lake é"
    on_node(home, lambda node: node.import_archive(save(tmp_path / "bob", planted.bob)))
    for file in (*planted.archives.iterdir(), home / "store.sqlite", home / "secret"):
        (bucket / file.parent.name / file.name).write(file.read_bytes())
    monkeypatch.setattr(sources, "PART_BYTES", 10_000)

    done = pipeline.ingest(spark, lake, on_s3)
    again = {
        name: planted.ingested.counts[name] + len(planted.bob) for name in ("read", "duplicates")
    }
    assert (done.counts, done.unread) == (planted.ingested.counts | again, {})
    for name, columns in {
        "messages": ["hash"],
        "entries": ["id", "value"],
        "rejected": ["line"],
    }.items():
        assert tuples(table(lake, name), *columns) == tuples(table(planted.lake, name), *columns)
    assert {row["source"] for row in table(lake, "sightings")} == {
        f"{on_s3}/{name}" for name in ("archives/all.ndjson", "archives/some.gz", "home")
    }

    (Place.at(lake) / "_work" / "0-killed" / "file").write(b"left")
    assert pipeline.compact(lake)["files_after"] < 10
    assert pipeline.clean(lake)["files_removed"] == 0 < pipeline.clean(lake, 0)["files_removed"]
    assert not (Place.at(lake) / "_work").listing()
    pipeline.load(spark, lake, tmp_path / "new")
    assert {one.body for one in stored(tmp_path / "new")} == {r.body for r in planted.loadable}


def test_two_ingests_at_once_add_no_row_twice(spark, on_s3, tmp_path, monkeypatch):
    feed, log = chain(person("a"), posts(30)), log_chain(person("a"), "x", [[1, 2]] * 3)
    shared = save(tmp_path / "shared", feed[10:20] + log)
    shared.write_bytes(shared.read_bytes() + b"{torn\n")
    own = save(tmp_path / "one", feed[:10]), save(tmp_path / "two", feed[20:])
    verify, both_have_verified = admitting._verify, Barrier(2)
    monkeypatch.setattr(
        admitting, "_verify", lambda *given: (verify(*given), both_have_verified.wait())[0]
    )
    with ThreadPoolExecutor(2) as threads:
        done = list(threads.map(lambda path: pipeline.ingest(spark, on_s3, shared, path), own))
    assert sorted(one.counts["added"] for one in done) == [10, 23]
    assert bodies(on_s3) == sorted(record.body for record in feed + log)
    rows = {name: len(table(on_s3, name)) for name in ("entries", "sightings", "rejected", "gaps")}
    assert rows == {"entries": 6, "sightings": 33, "rejected": 1, "gaps": 0}


def test_the_same_files_are_read_on_a_disk_and_on_s3(anywhere, tmp_path):
    archive = save(tmp_path / "archive", chain(person("a"), posts(1))).read_bytes()
    on_node(tmp_path / "home", lambda node: node.backup(tmp_path / "backup"))
    backup, top = (tmp_path / "backup").read_bytes(), Place.at(anywhere)
    read = {
        "march": archive,
        "march-journal": archive,
        "backup": backup,
        ".ssb/flume/log.offset": b"",
        ".ssb/backup": backup,
        ".ssb/export": archive,
    }
    passed_over = {
        "backup-shm": b"",
        ".ssb/secret": (tmp_path / "home" / "secret").read_bytes(),
        ".ssb/index.sqlite": b"SQLite format 3\0" + bytes(200),
        ".ssb/db/export": archive,
    }
    for name, data in (read | passed_over).items():
        (top / name).write(data)
    parts = sources.plan([anywhere], Place.at(tmp_path / "elsewhere"))
    assert {str(part.path).removeprefix(f"{top}/"): part.fault for part in parts} == dict.fromkeys(
        read
    )


def test_a_bucket_or_a_source_that_is_not_there_is_named(on_s3):
    with pytest.raises(NotFoundError, match="no bucket nowhere"):
        pipeline.ingest(None, "s3://nowhere/lake", __file__)
    with pytest.raises(ValueError, match=f"no file or folder {on_s3}/nothing"):
        pipeline.ingest(None, on_s3, f"{on_s3}/nothing")
