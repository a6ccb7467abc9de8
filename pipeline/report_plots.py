"""The report's plots, as SVG in data URLs. They hold numbers and dates, never text from feeds."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from io import BytesIO
from typing import Any

from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from pyspark.sql import Row

from ebt_node.sim.plots import COLOURS
from ebt_node.storage.keys.ids import to_base64

_UNITS = (("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))


def activity(periods: Sequence[Row]) -> str:
    figure = Figure(figsize=(11, 4), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    seconds = periods[0].seconds
    starts = [datetime.fromtimestamp(period.start, UTC) for period in periods]
    width: Any = timedelta(seconds=0.85 * seconds)
    for axes, column, colour in ((above, "messages", COLOURS[0]), (below, "authors", COLOURS[2])):
        axes.bar(starts, [period[column] for period in periods], width, align="edge", color=colour)
        _tidy(axes, f"{column.capitalize()} {_rate(seconds)}")
        axes.margins(x=0.01)
    locator = AutoDateLocator(minticks=3, tz=UTC)  # type: ignore[no-untyped-call]
    below.xaxis.set_major_locator(locator)
    below.xaxis.set_major_formatter(ConciseDateFormatter(locator, tz=UTC))  # type: ignore[no-untyped-call]
    if len(periods) == 1:
        below.set_xlim(starts[0] - 6 * width, starts[0] + 7 * width)
    return _data_url(figure)


def degrees(counts: Sequence[Row]) -> str:
    figure = Figure(figsize=(11, 2.6), layout="constrained")
    sizes = range(max(size for _, size, _ in counts) + 1)
    labels = [str(size) if size < 2 else f"{2 ** (size - 1)}–{2**size - 1}" for size in sizes]
    feeds = {(kind, size): count for kind, size, count in counts}
    titles = {"follows": "Feeds by how many they follow", "followers": "Feeds by their followers"}
    for axes, (kind, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        bars = axes.bar(labels, [feeds.get((kind, size), 0) for size in sizes], color=COLOURS[0])
        axes.bar_label(bars, fmt="{:,.0f}", fontsize=8, padding=2)
        axes.tick_params("x", labelrotation=45 if len(sizes) > 8 else 0)
        axes.margins(y=0.15)
        _tidy(axes, title)
    return _data_url(figure)


def _rate(seconds: int) -> str:
    unit, count = next((unit, seconds // size) for unit, size in _UNITS if seconds % size == 0)
    return f"per {unit}" if count == 1 else f"per {count} {unit}s"


def _tidy(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(labelsize=9, left=False)
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.grid(axis="y", alpha=0.25)
    axes.set_axisbelow(True)


def _data_url(figure: Figure) -> str:
    picture = BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{to_base64(picture.getvalue())}"
