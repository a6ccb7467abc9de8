import re
import subprocess
import sys
from pathlib import Path

import pytest

from ebt_node import InvalidInputError, StorageError, pipeline
from ebt_node.pipeline.lake import Commit, Lake
from tests.pipeline.corpus import bodies, table

pytestmark = [pytest.mark.spark, pytest.mark.lowest]
MANUAL = Path(__file__).parents[2] / "docs" / "pipeline.md"


def test_the_manuals_example_reads_the_lake_with_deltalake_alone(planted, tmp_path):
    planted.copy_of_lake(tmp_path)
    [example] = re.findall(r"```python\n(from deltalake .*?)```", MANUAL.read_text(), re.DOTALL)
    barred = "import sys; sys.modules.update(pyspark=None, pyarrow=None, ebt_node=None)\n"
    printed = subprocess.check_output([sys.executable, "-c", barred + example], cwd=tmp_path)
    count = sum(b'"type":"post"' in record.body for record in planted.valid)
    assert printed.splitlines()[0] == b"post %d" % count


def test_compacting_and_cleaning_keep_every_row(spark, planted, tmp_path):
    lake = planted.copy_of_lake(tmp_path)
    before = table(lake)
    (lake / "_work" / "of-a-killed-job").mkdir()
    (lake / "messages" / "never-committed.parquet").write_bytes(b"half a file")

    counts = pipeline.compact(lake)
    assert counts["files_after"] == 5 < counts["files_before"]
    assert pipeline.clean(lake)["files_removed"] == 0
    assert pipeline.clean(lake, keep_hours=0)["files_removed"] > 2
    assert len(list(lake.rglob("*.parquet"))) == 5
    assert not any((lake / "_work").iterdir())
    assert sorted(table(lake), key=str) == sorted(before, key=str)
    assert len(pipeline.read_table(spark, lake).collect()) == len(before)


def test_a_writer_that_slips_past_the_lock_is_refused_by_delta(planted, tmp_path):
    lake = Lake(planted.copy_of_lake(tmp_path))
    first, second = Commit(lake), Commit(lake)
    for name, commit in (("one", first), ("two", second)):
        (tmp_path / name).write_bytes(lake.files("messages")[0].read_bytes())
        commit.append("messages", [tmp_path / name])
    first.publish()
    after_first = bodies(lake.path)
    with pytest.raises(StorageError, match="cannot use the lake"), lake.storage_errors():
        second.publish()
    assert bodies(lake.path) == after_first


@pytest.mark.parametrize("name", ["a[1]", "a{1}", "a*", "a?", "a%20b", "a\\b", "a|b", "s3://a"])
def test_a_path_that_would_be_misread_is_refused(name):
    with pytest.raises(InvalidInputError, match="folder"):
        Lake(name)
