"""The pipeline harms no home and no file, and never passes off a part of a job as the whole."""

import asyncio
import gzip
import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ebt_node import EbtError, InvalidInputError, Node, pipeline
from ebt_node.cli.main import root
from tests.pipeline.corpus import bodies, chain, lines, person, posts, save
from tests.support.commands import eventually
from tests.support.spark import QUICK_FLAGS, needs_spark, own_jvm

ANN, BOB = chain(person("ann"), posts(3)), chain(person("bob"), posts(2))
TINY = "broadcast", "--nodes", "5", "--messages", "1"


def run_here(*words):
    """In this process, so on the shared JVM."""
    return CliRunner().invoke(root, [*map(str, words)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def lake(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-authors")
    pipeline.ingest(spark, folder / "lake", save(folder / "archive", ANN + BOB))
    return folder / "lake"


@pytest.mark.spark
async def test_ingest_reads_all_of_an_open_home_and_leaves_its_store_locked(spark, tmp_path):
    home, lake = tmp_path / "home", tmp_path / "lake"
    async with Node(home) as node:
        await node.publish({"type": "post"})
        save(home / "beside.ndjson", ANN)
        done = await asyncio.to_thread(pipeline.ingest, spark, lake, home)
        assert (done.counts["added"], done.counts["rejected"], done.unread) == (4, 0, {})

        # A program that takes itself for the store's last user deletes the write-ahead log.
        script = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]);"
        script += "print(*db.execute('SELECT count(*) FROM records').fetchone()); db.close()"
        command = [sys.executable, "-c", script, home / "store.sqlite"]
        subprocess.run(command, check=True)
        await node.publish({"type": "post"})
        assert subprocess.check_output(command).strip() == b"2"


@pytest.mark.spark
def test_ingest_fails_for_a_source_that_it_cannot_read_and_keeps_the_rest(spark, tmp_path):
    (tmp_path / "a.zip").write_bytes(b"PK\x03\x04")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(b"".join(lines(BOB)))[:-40])
    save(tmp_path / "good", ANN)
    with pytest.raises(EbtError, match=r"a\.zip and 1 more: .*unpack it"):
        run_here("pipeline", "ingest", tmp_path, "--lake", tmp_path / "lake")
    assert bodies(tmp_path / "lake") == sorted(record.body for record in ANN + BOB[:1])


@pytest.mark.spark
@pytest.mark.parametrize(("served", "flags"), [(False, ["--private"]), (True, [])])
def test_load_leaves_out_whom_the_home_blocks(lake, homes, served, flags):
    home = homes("home")
    home.run("block", BOB[0].feed, *flags)
    if served:
        home.serve()
    printed = run_here("pipeline", "load", home.path, "--lake", lake, "--json")
    assert json.loads(printed) == {"feeds": 1, "messages": len(ANN)}
    assert home.one("status")["messages"] == len(ANN) + 1


@pytest.mark.spark
@needs_spark(4, 0)
def test_a_misspelt_option_of_the_data_source_is_refused(spark, homes):
    home = homes("home")
    home.run("publish", "hello")
    pipeline.register(spark)
    assert len(spark.read.format("ebt").option("FROM", 1).load(str(home.path)).collect()) == 1
    with pytest.raises(Exception, match="has no option 'feeds'"):
        spark.read.format("ebt").option("feeds", ANN[0].feed).load(str(home.path)).collect()


@pytest.mark.parametrize(
    "words",
    [
        "ingest . --lake hdfs:/x",
        "ingest gs://bucket/x",
        "stream s3://bucket/home",
        "stream dbfs:/x",
        "sweep --lake dbfs:/x",
        "load gs://bucket/home",
    ],
)
def test_a_url_is_refused_and_not_taken_for_a_folder(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidInputError, match="URL"):
        run_here("pipeline", *words.split())
    assert not any(tmp_path.iterdir())


def test_a_folder_of_other_files_never_becomes_a_table(tmp_path):
    (tmp_path / "messages").mkdir()
    archive = save(tmp_path / "messages" / "only-copy.ndjson", ANN)
    with pytest.raises(InvalidInputError, match="holds other files"):
        run_here("pipeline", "ingest", archive, "--lake", tmp_path)


@pytest.mark.spark
async def test_a_report_replaces_no_data(spark, lake, tmp_path):
    async with Node(tmp_path / "home") as node:
        await node.backup(tmp_path / "backup")
    commit = next((lake / "messages" / "_delta_log").glob("*.json"))
    for path in (tmp_path / "home/secret", tmp_path / "backup", lake.parent / "archive", commit):
        before = path.read_bytes()
        with pytest.raises(InvalidInputError, match="use another"):
            pipeline.report(spark, lake, path)
        assert path.read_bytes() == before


@pytest.mark.parametrize(
    "words", [("sim", *TINY, "--trace"), ("sim", *TINY, "--plot"), ("pipeline", "sweep", "--plot")]
)
def test_a_trace_or_a_plot_replaces_no_data(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    archive = save(tmp_path / "archive.svg", ANN)
    with pytest.raises(InvalidInputError, match="is an archive"):
        run_here(*words, archive)
    assert archive.read_bytes() == b"".join(lines(ANN))
    assert os.listdir(tmp_path) == [archive.name]


@pytest.mark.spark
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_job_in_silence_and_leaves_no_work(homes, tmp_path, number):
    lake, scratch = tmp_path / "lake", tmp_path / "scratch"
    scratch.mkdir()
    job = homes("home").start(
        *("pipeline", "ingest", save(tmp_path / "archive", ANN), "--lake", lake),
        *QUICK_FLAGS,
        env=own_jvm() | {"TMPDIR": str(scratch)},
        start_new_session=True,
    )
    eventually(lambda: list(lake.glob("_work/*/lock")))
    os.killpg(job.pid, number)  # As a terminal and systemd do, so the JVM gets it too.
    assert (job.communicate(), job.returncode) == ((b"", b""), -number)
    assert not [*lake.glob("_work/*"), *lake.glob("messages/*.parquet"), *scratch.glob("*.log")]
