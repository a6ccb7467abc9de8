"""The commands. A test pays for a JVM of its own only to see it fail or die, or for a cluster."""

import json
import os
import signal
import site
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

from ebt_node import EbtError
from ebt_node.cli.main import root
from tests.pipeline.corpus import QUICK_SPARK, bodies, stored
from tests.support.commands import eventually

pytestmark = pytest.mark.spark
QUICK = [f"--conf={name}={value}" for name, value in QUICK_SPARK.items()]


def run_here(*arguments):
    """In this process, so on the shared JVM."""
    words = ["pipeline", *map(str, arguments)]
    return CliRunner().invoke(root, words, catch_exceptions=False).stdout


def test_graph_prints_its_counts(spark, planted, tmp_path):
    lake, ann = planted.copy_of_lake(tmp_path), planted.people[0].id
    printed = run_here("graph", "--from", f" '{ann}' ", "--lake", lake, "--json")
    assert json.loads(printed) == {"edges": 5, "reachable": 4}


def test_load_goes_through_a_running_node(spark, planted, homes):
    home = homes("ann")
    home.serve()
    printed = run_here("load", home.path, "--lake", planted.lake, "--json")
    assert json.loads(printed) == {"feeds": 8, "messages": home.one("status")["messages"]}
    assert {one.body for one in stored(home.path)} == {one.body for one in planted.loadable}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("ingest missing.ndjson", "no file or folder missing.ndjson"),
        ("ingest . --lake .", "is the lake itself"),
        ("stream .", "no node's store"),
        ("report", "there is no lake"),
        ("compact", "there is no lake"),
        ("load home", "there is no lake"),
        ("graph --from ann", "not a feed id"),
        ("graph --from me", "no identity"),
        ("sweep nothing", "no scenario"),
        ("sweep --grid colour=red", "no setting 'colour'"),
        ("sweep --grid nodes=10,many", "give a whole number"),
        ("sweep --grid seed=1,2", "number of seeds"),
        ("sweep --plot out.doc", "end its name"),
    ],
)
def test_a_mistake_is_refused_before_spark_starts(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ebt_node.pipeline.session.spark_session", None)
    with pytest.raises(EbtError, match=cause):
        run_here(*words.split())
    assert not any(tmp_path.iterdir())


def test_without_java_one_line_says_how_to_install_it(homes, tmp_path):
    bare = {"PATH": str(tmp_path)}
    line = homes("ann").fails("pipeline", "ingest", __file__, cwd=tmp_path, env=bare)
    assert "needs Java 17" in line and "apt install" in line


def test_a_failure_of_spark_is_one_line_with_its_cause(homes, tmp_path):
    words = "pipeline", "ingest", __file__, "--master", "nonsense"
    line = homes("ann").fails(*words, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)})
    [log] = tmp_path.glob("ebt-node-spark-*.log")
    assert "Master must" in line and str(log) in line


def test_without_pyspark_one_line_says_how_to_install_it():
    script = "import sys; sys.modules['pyspark'] = None; from ebt_node.cli.main import main; main()"
    command = [sys.executable, "-c", script, "pipeline", "ingest", __file__]
    done = subprocess.run(command, capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert "needs pyspark" in line and "pip install" in line


@pytest.mark.timeout(600)
def test_a_stream_that_is_killed_and_restarted_leaves_the_lake_equal(spark, homes, tmp_path):
    home, lake = homes("ann"), tmp_path / "lake"
    home.serve()
    home.run("publish", "before")
    words = "pipeline", "stream", home.path, "--lake", lake, "--json", *QUICK
    scratch = f"--conf=spark.local.dir={tmp_path}"  # A killed job cannot tidy up.
    stream = home.start(*words, scratch, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert json.loads(stream.stdout.readline())["added"] == 1

    home.run("publish", "--file", "-", input='{"type": "post"}\n' * 50)
    eventually(lambda: os.listdir(lake / "_work"))  # It is in the middle of a batch.
    family = [psutil.Process(stream.pid), *psutil.Process(stream.pid).children()]
    for process in family:
        process.send_signal(signal.SIGKILL)
    assert stream.stderr.read() == b""
    home.run("append", "sensor", "1")

    run_here("stream", home.path, "--lake", lake, "--once")
    assert len(stored(home.path)) == 53
    assert bodies(lake) == sorted(one.body for one in stored(home.path))
    assert not os.listdir(lake / "_work")


@pytest.mark.timeout(600)
def test_a_cluster_of_processes_gets_our_code_shipped(planted, homes, tmp_path):
    # With -S the executors' Python has our dependencies, but does not find ebt-node itself.
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\nexport PYTHONPATH="$PYTHONPATH:{site.getsitepackages()[0]}"\n'
        f'exec "{sys.executable}" -S "$@"\n'
    )
    python.chmod(0o700)
    assert subprocess.run([python, "-c", "import ebt_node"], capture_output=True).returncode

    java = QUICK_SPARK["spark.driver.defaultJavaOptions"]
    job = homes("ann").start(
        *("pipeline", "ingest", planted.archives, "--lake", tmp_path / "lake", "--json", *QUICK),
        *("--master", "local-cluster[2,1,1024]", f"--conf=spark.executor.extraJavaOptions={java}"),
        env=os.environ | {"PYSPARK_PYTHON": str(python)},
    )
    printed, complaints = job.communicate()
    assert complaints == b""
    assert json.loads(printed) == planted.ingested.counts
    assert bodies(tmp_path / "lake") == bodies(planted.lake)
