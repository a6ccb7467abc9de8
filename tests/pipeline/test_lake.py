import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from ebt_node import InvalidInputError, pipeline
from ebt_node.pipeline.lake import Lake
from tests.pipeline.corpus import delta, table

pytestmark = [pytest.mark.spark, pytest.mark.lowest]
MANUAL = Path(__file__).parents[2] / "docs/guides/pipeline.md"


def test_the_manuals_example_reads_the_lake_with_deltalake_alone(planted, tmp_path):
    planted.copy_of_lake(tmp_path)
    [example] = re.findall(r"```python\n(from deltalake .*?)```", MANUAL.read_text(), re.DOTALL)
    barred = "import sys; sys.modules.update(pyspark=None, pyarrow=None, ebt_node=None)\n"
    printed = subprocess.check_output([sys.executable, "-c", barred + example], cwd=tmp_path)
    count = sum(b'"type":"post"' in record.body for record in planted.valid)
    assert printed.splitlines()[0] == b"post %d" % count


def test_duckdb_reads_the_entries(planted):
    entries, cat = delta(planted.lake, "entries").to_pyarrow_dataset(), planted.people[2].id
    query = "SELECT count(*), sum(value::INT) FROM entries WHERE author = ? AND value != '2'"
    found = duckdb.connect().register("entries", entries).execute(query, [cat]).fetchall()
    assert found == [(3, 3)]


def test_compacting_and_cleaning_keep_every_row(spark, planted, tmp_path):
    lake = planted.copy_of_lake(tmp_path)
    before = table(lake)
    (lake / "_work" / "of-a-killed-job").mkdir()
    (lake / "messages" / "never-committed.parquet").write_bytes(b"half a file")

    (lake / "messages" / "of-a-killed-job.parquet").touch()
    assert pipeline.clean(lake, keep_hours=0)["files_removed"] == 2
    counts = pipeline.compact(lake)
    assert len(Lake(lake).files("messages")) == 1 and counts["files_after"] < counts["files_before"]
    assert pipeline.clean(lake)["files_removed"] == 0
    assert pipeline.clean(lake, keep_hours=0)["files_removed"] >= 2
    assert len(list(lake.rglob("*.parquet"))) == counts["files_after"]
    assert not any((lake / "_work").iterdir())
    assert sorted(table(lake), key=str) == sorted(before, key=str)
    assert len(pipeline.read_table(spark, lake).collect()) == len(before)
    # The tables that follow from `messages` have nothing to do for the merged file.
    opened = Lake(lake)
    opened["stretches"].snapshot()
    news = opened.news_for("stretches")
    assert (news.files, news.has_removals) == ([], False)


@pytest.mark.parametrize("name", ["a[1]", "a{1}", "a*", "a?", "a%20b", "a\\b", "a|b", "s3://ab/#"])
def test_a_path_that_would_be_misread_is_refused(name):
    with pytest.raises(InvalidInputError, match="folder"):
        Lake(name)
