import asyncio
import json
import shutil
from datetime import UTC, datetime

import pytest
from pyspark import cloudpickle

from ebt_node import InvalidInputError, pipeline
from ebt_node.pipeline.ingesting import Intake
from ebt_node.pipeline.keys import Keys
from ebt_node.pipeline.lake import Lake
from ebt_node.storage.keys.identity import read_secret
from tests.pipeline.corpus import START_MS, delta, run_here, save, table, text_of_every_file, tuples

pytestmark = pytest.mark.spark


async def test_private_entries_stay_closed_until_a_run_has_their_key(
    spark, nodes, tmp_path, monkeypatch
):
    lake, analyst, sent = tmp_path / "lake", tmp_path / "analyst", []
    device, hq = await nodes.start("device"), await nodes.start("hq")
    await device.append("news", {"bytes": b"hi", "big": 2**64 - 1}, None, public=True)
    await device.append("diary", "never shared")
    await device.append("sensor", {"celsius": 21.5}, {"celsius": 22.5}, attach=[("a.txt", b"a")])
    # The analyst has only headquarters' secret, and so must find the grant in the lake.
    analyst.mkdir()
    shutil.copy(tmp_path / "hq" / "secret", analyst)

    async def ingest(**options):
        done = await asyncio.to_thread(pipeline.ingest, spark, lake, tmp_path / "device", **options)
        return done.counts["closed"]

    dump = cloudpickle.dumps
    monkeypatch.setattr(cloudpickle, "dumps", lambda *given: sent.append(dump(*given)) or sent[-1])
    assert await ingest() == 3
    assert tuples(table(lake, "entries"), "log", "sequence", "value") == [
        ("news", 1, '{"bytes":{"$bytes":"aGk="},"big":18446744073709551615}'),
        ("news", 2, "null"),
    ]
    assert not any("celsius" in text for text in text_of_every_file(lake).values())

    await device.share("sensor", hq.id)
    await device.append("sensor", {"celsius": 26.5})
    assert await ingest(as_home=analyst) == 1
    assert tuples(table(lake, "closed"), "log", "sequence") == [("diary", 1)]
    query = """SELECT avg(get_json_object(value, '$.celsius')), count(*), max(attachments)
        FROM entries JOIN messages USING (id, log) WHERE log = 'sensor'"""
    mean, count, attached = pipeline.sql(spark, lake, query).first()
    assert (mean, count, json.loads(attached)[0]["name"]) == (23.5, 3, "a.txt")

    everything, seed = b"".join(sent), read_secret(analyst / "secret").seed
    assert b"/sensor" in everything and seed not in everything
    with pytest.raises(TypeError, match="must not be sent"):
        dump(Keys(analyst))


def test_sql_prints_a_row_a_line_and_text_stays_text(spark, planted):
    query = "SELECT log, sequence, timestamp, X'00' AS b, NULL AS n, char(27) AS n FROM Entries"
    narrowed = "--feed", planted.people[2].id, "--since", "2023-11-14T23:13:20+01:00"
    words = "sql", f"{query} ORDER BY 2;", "--lake", planted.lake, *narrowed
    lines = [line.split() for line in run_here(*words).splitlines()]
    assert lines[0] == ["log", "sequence", "timestamp", "b", "n", "n"] and len(lines) == 4
    assert lines[1][1:] == ["4", "2023-11-14", "22:13:20", "AA==", "-", "\\x1b"]
    first = json.loads(run_here(*words, "--json").splitlines()[0])
    assert (first["timestamp"], first["n"]) == ("2023-11-14T22:13:20.000Z", "\x1b")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELEC 1", "Syntax error"),
        ("SELECT * FROM entry", "over the tables messages, entries"),
        ("SELECT valu FROM entries", "`value`"),
        ("INSERT OVERWRITE gaps VALUES ('x', 1, 1)", "give one SELECT"),
        ("WITH x AS (SELECT 1) INSERT OVERWRITE DIRECTORY 'x' USING csv SELECT 1", "one SELECT"),
    ],
)
def test_a_bad_query_is_refused_in_one_line(spark, planted, query, cause):
    with pytest.raises(InvalidInputError, match=cause) as raised:
        pipeline.sql(spark, planted.lake, query)
    assert "\n" not in str(raised.value) and len(table(planted.lake, "gaps")) == 4


def test_rows_that_another_tool_deletes_take_their_entries_along(spark, planted, tmp_path):
    lake, log = planted.copy_of_lake(tmp_path), save(tmp_path / "log", planted.sensor[2:])
    delta(lake).delete("log = 'sensor'")
    Intake(spark, Lake(lake)).catch_up()
    assert pipeline.ingest(spark, lake, log).counts["added"] == 2
    sequences = "WITH own AS (FROM entries SELECT * WHERE log = 'sensor') SELECT sequence FROM own"
    assert sorted(row[0] for row in pipeline.sql(spark, lake, sequences).collect()) == [5, 6, 7, 8]
    assert len({row["hash"] for row in table(lake, "sightings")}) == len(table(lake))


def test_a_narrowed_table_reads_no_file_that_cannot_match(spark, planted):
    start = datetime.fromtimestamp(START_MS / 1000, UTC)
    for narrowing in ({"until": start.replace(second=19)}, {"log": "zebra"}):
        assert not pipeline.read_table(spark, planted.lake, "entries", **narrowing).inputFiles()
    assert pipeline.read_table(spark, planted.lake, "entries", until=start).count() == 0
    assert pipeline.read_table(spark, planted.lake, "entries", since=start).count() == 11
