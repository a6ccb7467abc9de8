"""The lake that each release wrote. See tests/compatibility."""

import shutil

import pyarrow.compute as pc
import pytest

from ebt_node import Node, pipeline
from ebt_node.pipeline.lake import Lake
from tests.pipeline.corpus import delta
from tests.support.generations import FRIEND, OWNER, RELEASES, records_of, unpack

pytestmark = [pytest.mark.spark, pytest.mark.lowest]
SENSOR = f"{OWNER.id}/sensor"


@pytest.mark.parametrize("release", RELEASES)
async def test_a_lake_is_read_added_to_and_loaded(release, tmp_path, spark):
    expected = unpack(release, tmp_path)
    lake, rows = tmp_path / "lake", expected["lake"]
    assert {name: len(pipeline.read_table(spark, lake, name).collect()) for name in rows} == rows
    # A lake that is older than the table gets it on first use.
    both = "(SELECT author, log FROM entries UNION ALL SELECT author, log FROM closed)"
    sensor = f"SELECT count(*) FROM {both} WHERE author = '{OWNER.id}' AND log = 'sensor'"
    assert pipeline.sql(spark, lake, sensor).first()[0] == len(expected["records"][SENSOR])
    pipeline.compact(lake)
    assert all(file.bounds for file in Lake(lake).files("messages"))
    # Another reader can filter by a column that has no statistics.
    assert delta(lake).to_pyarrow_dataset().count_rows(pc.field("size") > 0) == rows["messages"]
    counts = pipeline.ingest(spark, lake, tmp_path / "archive.ndjson").counts
    assert counts["duplicates"] == counts["read"] > 0
    assert (counts["forks"], counts["gaps"]) == (rows["forks"], rows["gaps"])
    old = pipeline.ingest(
        spark, tmp_path / "other lake", tmp_path / "home", *tmp_path.glob("backup*")
    )
    assert (old.unread, old.counts["rejected"]) == ({}, 0)
    assert min(old.counts["added"], old.counts["duplicates"]) > 0
    # The new home has the owner's key, which opens the private logs.
    (tmp_path / "new").mkdir()
    shutil.copy(tmp_path / "home" / "secret", tmp_path / "new")
    pipeline.load(spark, lake, tmp_path / "new")
    async with Node(tmp_path / "new") as node:
        loaded = await records_of(node)
    for feed in (OWNER.id, SENSOR, FRIEND.id):
        assert loaded[feed] == expected["records"][feed]
