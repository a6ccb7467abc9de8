"""The commands. A test pays for a JVM of its own only to see it fail or die, or for a cluster."""

import json
import shlex
import site
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from ebt_node import EbtError
from tests.pipeline.corpus import bodies, chain, person, posts, run_here, save, stored, table
from tests.support.manual import blocks_of, run_in
from tests.support.spark import QUICK_FLAGS, QUICK_SPARK, needs_spark, own_jvm, spark_program

pytestmark = pytest.mark.spark


@needs_spark(4, 0)
def test_each_job_runs_through_spark_connect(master, planted, tmp_path):
    """So does `stream`, in the test of the fleet guide."""
    ann = planted.people[0].id
    jobs = [
        (["ingest", str(planted.archives)], planted.ingested.counts),
        (["graph", "--from", f" '{ann}' "], {"edges": 5, "reachable": 4}),
        (["load", "new"], {"feeds": 8}),
        (["report"], {"forks": 2}),
        (["sweep", "--grid=nodes=5", "--grid=messages=1", "--seeds=1"], {"runs": 1}),
        (["forget", ann, "--log", "sensor"], {"messages": 4, "entries": 8}),
    ]
    # One process for all, and not this one, which has a session of another kind.
    script = f"""if True:
        from ebt_node.cli.main import root
        for words, _ in {jobs!r}:
            root.main(["pipeline", *words, "--json", *{master!r}], standalone_mode=False)"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    for line, (_, expected) in zip(printed.splitlines(), jobs, strict=True):
        assert expected.items() <= json.loads(line).items()
    assert len(table(tmp_path / "lake", "entries")) == 3


@needs_spark(4, 0)
def test_a_server_of_spark_connect_that_is_not_there_is_refused_at_once(homes, tmp_path):
    words = "pipeline", "ingest", __file__, "--master", "sc://127.0.0.1:1/;token=secret"
    line = homes("ann").fails(*words, cwd=tmp_path)
    assert "cannot reach Spark Connect at 127.0.0.1:1" in line and "secret" not in line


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
        ("stream http://127.0.0.1:1", "needs --token-file"),
        ("stream http://me:secret@127.0.0.1:1 --token-file t", "give the token in --token-file"),
        ("stream http://127.0.0.1:1 --token-file t", "no such file as --token-file"),
        ("stream . --token-file t", "is for a node's URL"),
        ("ingest . --as nobody", "no secret in"),
        ("ingest . --lake s3://key:secret@bucket/x", "s3://BUCKET/PREFIX"),
        ("ingest . --lake s3://bucket/x", "cannot use the lake s3://bucket/x"),
        ("sql SELECT", "there is no lake"),
        ("sql SELECT --feed=", "not a feed id"),
        ("forget ann", "not a feed id"),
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
    with pytest.raises(EbtError, match=cause) as refusal:
        run_here(*words.split())
    assert ":secret" not in str(refusal.value)
    assert not any(tmp_path.iterdir())


def test_without_java_one_line_says_how_to_install_it(homes, tmp_path):
    bare = {"PATH": str(tmp_path)}
    line = homes("ann").fails("pipeline", "ingest", __file__, cwd=tmp_path, env=bare)
    assert "needs Java 17" in line and "apt install" in line


def test_a_failure_of_spark_is_one_line_with_its_cause(homes, tmp_path):
    words = "pipeline", "ingest", __file__, "--master", "nonsense"
    line = homes("ann").fails(*words, cwd=tmp_path, env=own_jvm() | {"TMPDIR": str(tmp_path)})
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
def test_the_spark_submit_recipe_runs_on_a_cluster_of_processes(tmp_path):
    # The executors' Python lacks ebt-node, which is shipped, and PyNaCl, which the archive brings.
    packages, bare, python = Path(site.getsitepackages()[0]), tmp_path / "bare", tmp_path / "python"
    bare.mkdir()
    for package in packages.iterdir():
        if package.name != "nacl":
            (bare / package.name).symlink_to(package)
    # Ahead of Spark's zip files, from which each worker would compile the same code again.
    (compiled := tmp_path / "compiled").mkdir()
    for name in ("pyspark", "py4j"):
        (compiled / name).symlink_to(Path(find_spec(name).origin).parent)
    path = f"{compiled}:$PYTHONPATH:{bare}"
    python.write_text(f'#!/bin/sh\nexport PYTHONPATH="{path}"\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o700)
    for name in ("ebt_node", "nacl"):
        assert subprocess.run([python, "-c", f"import {name}"], capture_output=True).returncode

    feed = chain(person("ann"), posts(3))
    [recipe] = [code for code in blocks_of("pipeline.md") if "spark-submit" in code]
    java = QUICK_SPARK["spark.driver.defaultJavaOptions"]
    loopback = [f"--conf=spark.driver.{name}=127.0.0.1" for name in ("host", "bindAddress")]
    flags = [*QUICK_FLAGS, *loopback, f"--conf=spark.executor.extraJavaOptions={java}"]
    for place, ours in {
        "/opt/ebt-node/bin/python": sys.executable,
        "PYSPARK_PYTHON=python3": f"PYSPARK_PYTHON={python}",
        "spark://HOST:7077": shlex.join(["local-cluster[1,2,1024]", *flags]),
        "/data/archives": shlex.quote(str(save(tmp_path / "archive", feed))),
        "/data/lake": "lake --json",
    }.items():
        assert place in recipe
        recipe = recipe.replace(place, ours)
    submit = Path(spark_program("spark-submit"))
    stand_ins = f"""
        unset ${{!SPARK_CONN*}}
        pip() {{ mkdir deps && cp -r {packages / "nacl"} deps; }}
        spark-submit() {{ {submit} "$@" 2> log; }}
    """
    variables = dict.fromkeys(("SPARK_LOCAL_IP", "SPARK_LOCAL_HOSTNAME"), "127.0.0.1")
    printed = run_in(tmp_path, [stand_ins, recipe], SPARK_HOME=str(submit.parents[1]), **variables)
    assert json.loads(printed)["added"] == len(feed)
    assert bodies(tmp_path / "lake") == sorted(record.body for record in feed)
