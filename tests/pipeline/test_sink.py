import json

import pytest

from ebt_node import BlockingNode, EbtError, InvalidInputError, pipeline
from ebt_node.pipeline import sink
from ebt_node.storage.formats import logs

pytestmark = pytest.mark.spark


def values_in(home, log="out"):
    return [entry["value"] for entry in home.json("read", "me", "--log", log)]


@pytest.mark.parametrize("dies_after", [False, True])
def test_a_batch_that_is_cut_short_and_run_again_is_written_once(
    spark, tmp_path, monkeypatch, dies_after
):
    append, calls = sink._OwnLog.append, []

    def dying(self, batch, expect):
        calls.append(expect)
        if len(calls) != 2 or dies_after:
            append(self, batch, expect)
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(logs, "BATCH_ENTRIES", 2)
    monkeypatch.setattr(sink._OwnLog, "append", dying)
    with BlockingNode(tmp_path / "home") as node:
        with pytest.raises(KeyboardInterrupt):
            pipeline.write_log(spark.range(5), node, "out")
        node.append("out", "another writer")
        assert pipeline.write_log(spark.range(4, -1, -1), node, "out") == 5
        values = [entry.value for entry in node.read(node.id, log="out")]
    values.remove("another writer")
    assert values == [{"id": number} for number in range(5)]
    assert not [file for file in (tmp_path / "state").rglob("*") if file.name == "rows"]


def test_rows_reach_a_node_by_its_home_or_its_url(spark, homes, tmp_path):
    home, token, once = homes("ann"), tmp_path / "token", {"checkpoint": tmp_path / "once"}
    rows = spark.sql(
        "SELECT TIMESTAMP '2026-01-31 08:00:00Z' AS t, NULL AS n, map('$bytes', 1.5) AS m"
    )
    expected = {"t": "2026-01-31T08:00:00.000Z", "n": None, "m": {"$map": [["$bytes", 1.5]]}}
    with pytest.raises(EbtError, match="no node in"):
        pipeline.write_log(rows, home.path, "out")
    home.run("init")
    for _ in range(2):
        pipeline.write_log(rows, home.path, "out", **once)
    served = home.serve()
    pipeline.write_log(rows, home.path, "out")
    token.write_text(home.one("token", "create", "--read-only")["token"])
    with pytest.raises(EbtError, match="read-only"):
        pipeline.write_log(rows, served.http, "out", token_file=token)
    token.write_bytes(f'\ufeff"{served.token}"\r\n'.encode("utf-16-le"))
    pipeline.write_log(rows, served.http, "out", token_file=token)
    with pytest.raises(InvalidInputError, match=r"row 2: .*over the limit"):
        pipeline.write_log(spark.range(2).selectExpr("repeat('x', id * 2e6)"), home.path, "out")
    with pytest.raises(InvalidInputError, match="two columns are called 'id'"):
        pipeline.write_log(spark.sql("SELECT 1 AS id, 2 AS id"), home.path, "out")
    assert values_in(home) == [expected] * 3

    # A write that was refused leaves no claim on a sequence, which may be trimmed by its next try.
    with pytest.raises(InvalidInputError, match="private for good"):
        pipeline.write_log(rows, home.path, "out", public=True)
    home.run("append", "out", "1")
    home.run("trim", "out", "--before", "5", "--force")
    pipeline.write_log(rows, home.path, "out")
    assert values_in(home) == [expected]


def test_a_micro_batch_that_spark_repeats_is_written_once(spark, homes, tmp_path):
    home, incoming, checkpoint = homes("ann"), tmp_path / "in", tmp_path / "checkpoint"
    home.run("init")
    incoming.mkdir()
    rows = spark.readStream.schema("n LONG").json(str(incoming)).selectExpr("n", "rand() AS r")
    with pytest.raises(InvalidInputError, match="needs `checkpoint`"):
        pipeline.write_log(rows, home.path, "out")
    for number in range(2):
        (incoming / str(number)).write_text(json.dumps({"n": number}))
        query = pipeline.write_log(rows, home.path, "out", checkpoint=checkpoint)
        query.processAllAvailable()
        query.stop()
        for commit in checkpoint.glob("*/spark/commits/*"):  # As if it had died just before this.
            commit.unlink()
    pipeline.write_log(rows, home.path, "out", checkpoint=checkpoint, once=True).awaitTermination()
    assert [value["n"] for value in values_in(home)] == [0, 1]
