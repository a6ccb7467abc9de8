"""Runs the simulator over a grid of settings and seeds."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as fn

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline import frames, parquet, sweep_plot
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.paths import Location
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import TABLES, Row, batches
from ebt_node.sim import scenarios

MAX_RUNS = 100_000
# An empty task costs as much as a short run, so runs share tasks.
TASKS_PER_CORE = 4

Grid = Mapping[str, Sequence[object]]
Point = dict[str, str]

_log = logging.getLogger(__name__)
_NOT_IN_A_GRID = {
    "seed": "give the number of seeds instead",
    "plot": "a sweep draws one plot for all its runs",
    "trace": "trace one run with `ebt-node sim`",
}


class Spread(NamedTuple):
    """One figure of one point, over its seeds."""

    mean: float
    least: float
    most: float


def sweep(
    spark: SparkSession,
    lake: Location,
    scenario: str,
    grid: Grid,
    seeds: int = 3,
    *,
    plot: Location | None = None,
    metrics: Sequence[str] = (),
) -> DataFrame:
    """Run each mix of the values in `grid` with the seeds from 1. Returns a row a run.

    The rows are also added to the table `sweeps`. `plot` shows `metrics`, or else the usual ones.
    """
    opened = Lake(lake)
    plot = None if plot is None else opened.check_output(plot)
    points = checked_points(scenario, grid, seeds)
    runs, started = len(points) * seeds, time.time_ns() // 1000
    tasks = min(runs, TASKS_PER_CORE * frames.cores(spark))
    _log.info("Simulating %s runs", f"{runs:,}")
    # Runs go to the tasks in turn, so that the slow end of the grid does not fall to one task.
    shares = [range(task, runs, tasks) for task in range(tasks)]
    with opened.workspace() as folder:
        if plot is not None:  # Only now, since it may be in a lake that has just been made.
            sweep_plot.check_path(plot)
        simulate = partial(_simulate, folder, scenario, points, seeds, started)
        files = [file for some in frames.each_item(spark, shares, simulate) for file in some]
        while not opened["sweeps"].commit(opened["sweeps"].snapshot(), files):
            pass
    results = opened.read(spark, "sweeps").where(fn.unix_micros("started") == started)
    if plot is not None:
        title = f"{scenario}: mean and range of {seeds} seed{'s' * (seeds > 1)}"
        sweep_plot.draw(plot, title, summary(results, points), metrics)
    return results


def checked_points(scenario: str, grid: Grid, seeds: int) -> list[Point]:
    """Refuses, before anything runs, whatever one of the runs would refuse."""
    axes: dict[str, list[str]] = {}
    for given, values in grid.items():
        name = given.replace("-", "_")
        if name in _NOT_IN_A_GRID:
            raise InvalidInputError(f"the grid cannot hold {name}; {_NOT_IN_A_GRID[name]}")
        listed = values if isinstance(values, list | tuple | range) else [values]
        axes[name] = list(dict.fromkeys(map(str, listed[: MAX_RUNS + 1])))
    runs = seeds * math.prod(map(len, axes.values()))
    if not 1 <= runs <= MAX_RUNS:
        raise InvalidInputError(
            f"the grid and the seeds make {runs:,} runs; make that 1 to {MAX_RUNS:,}"
        )
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    for point in points:
        scenarios.settings_for(scenario, **point)
    return points


def summary(results: DataFrame, points: Sequence[Point]) -> list[tuple[Point, dict[str, Spread]]]:
    """Each point with its figures, in the grid's order."""
    figures = results.selectExpr("array_sort(map_entries(settings)) AS point", "explode(results)")
    spreads = figures.groupBy("point", "key").agg(fn.avg("value"), fn.min("value"), fn.max("value"))
    found: dict[frozenset[Any], dict[str, Spread]] = {}
    for point, metric, *spread in sorted(spreads.collect()):
        found.setdefault(frozenset(map(tuple, point)), {})[metric] = Spread(*spread)
    return [(point, found.get(frozenset(point.items()), {})) for point in points]


def _simulate(
    folder: Place, scenario: str, points: Sequence[Point], seeds: int, started: int, runs: range
) -> list[parquet.File]:
    def row(run: int) -> Row:
        point, seed = points[run // seeds], run % seeds + 1
        results = scenarios.run(scenario, seed=seed, **point)
        return started, scenario, list(point.items()), seed, list(_figures(results))

    layout = TABLES["sweeps"]
    return parquet.write(batches(map(row, runs), layout.schema), folder, layout)


def _figures(results: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in results.items():
        if isinstance(value, dict):
            yield from _figures(value, f"{prefix}{name}.")
        elif isinstance(value, int | float) and name != "seed":
            yield prefix + name, float(value)
