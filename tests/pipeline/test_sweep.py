import pytest

from ebt_node import InvalidInputError, pipeline
from ebt_node.pipeline import sweeping
from ebt_node.sim import scenarios
from tests.pipeline.corpus import table

pytestmark = pytest.mark.spark


def test_each_run_gives_what_the_simulator_gives(spark, tmp_path):
    grid = {"router": ["floodsub", "gossipsub"], "nodes": [8, 12, 16], "messages": 2}
    plot = tmp_path / "lake" / "plot.svg"  # As by default, in a lake that is yet to be made.
    runs = pipeline.sweep(spark, tmp_path / "lake", "broadcast", grid, 2, plot=plot).collect()
    assert len({(*run.settings.values(), run.seed) for run in runs}) == 12
    for run in runs:
        alone = scenarios.run("broadcast", seed=run.seed, **run.settings)
        assert run.results["sent.publish"] == alone["sent"]["publish"]
        assert run.results["latency_ms.p50"] == alone["latency_ms"]["p50"]
    assert len(table(tmp_path / "lake", "sweeps")) == 12
    assert all(words in plot.read_text() for words in ("router floodsub", "redundancy"))


def test_the_size_of_a_grid_is_limited():
    assert len(sweeping.checked_points("broadcast", {}, sweeping.MAX_RUNS)) == 1
    with pytest.raises(InvalidInputError, match="100,001 runs"):
        sweeping.checked_points("broadcast", {}, sweeping.MAX_RUNS + 1)
