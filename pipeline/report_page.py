"""The report as one HTML file. Feeds' text goes only through the template, which escapes it."""

import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path

import jinja2
from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as fn

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline import report_plots
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.paths import Location
from ebt_node.storage.files.atomic_write import replacing
from ebt_node.storage.keys import ids

CHART_ROWS = 10
TABLE_ROWS = 20
STRETCHES_PER_SOURCE = 5

# Controls, and the marks that turn the direction of the text around them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def checked_path(lake: Lake, output: Location) -> Path:
    """A long analysis must not end in a page that cannot be saved."""
    path = lake.check_output(output)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InvalidInputError(f"cannot write {path}; check that its folder exists and is yours")
    return path


def write(
    path: Path, title: str, counts: Mapping[str, int], tables: Mapping[str, DataFrame]
) -> None:
    degrees = tables["degrees"].localCheckpoint()
    sources = _top(tables["sources"], TABLE_ROWS, fn.asc("held"))
    of_feeds = {
        "feeds": _top(tables["feeds"], CHART_ROWS, fn.desc("messages")),
        "followed": _top(degrees.where("followers > 0"), CHART_ROWS, fn.desc("followers")),
        "blocked": _top(degrees.where("blockers > 0"), CHART_ROWS, fn.desc("blockers")),
        "forks": _top(tables["forks"], TABLE_ROWS, fn.asc("sequence")),
        "gaps": _top(tables["gaps"], TABLE_ROWS, fn.expr("first - last")),
        "lacking": _longest_stretches(tables["lacking"], [row.source for row in sources]),
    }
    authors = {ids.author_of(row.feed) for rows in of_feeds.values() for row in rows}
    names = tables["names"].where(fn.col("author").isin(*authors)).collect()
    periods = tables["activity"].withColumn("start", fn.unix_seconds("start")).collect()
    page = _template().render(
        of_feeds,
        title=title,
        made=datetime.now(UTC),
        counts=counts,
        names={row.author: row.name for row in names},
        types=_top(tables["types"], CHART_ROWS, fn.desc("messages")),
        causes=_top(tables["causes"], TABLE_ROWS, fn.desc("records")),
        sources=sources,
        undated=counts["messages"] - sum(period.messages for period in periods),
        activity_plot=periods and report_plots.activity(periods),
        degree_plot=counts["follows"] and report_plots.degrees(_by_size(degrees)),
    )
    try:
        with replacing(path) as file:
            file.write(page.encode())
    except OSError as error:
        raise InvalidInputError(f"cannot write {path}: {error.strerror}; mend that") from error


def _top(rows: DataFrame, count: int, order: Column) -> list[Row]:
    return rows.orderBy(order, *rows.columns).limit(count).collect()


def _longest_stretches(lacking: DataFrame, sources: list[str]) -> list[Row]:
    longest = Window.partitionBy("source").orderBy(fn.desc("messages"), "feed", "first")
    shown = lacking.where(lacking.source.isin(*sources))
    placed = shown.withColumn("place", fn.row_number().over(longest))
    return placed.where(placed.place <= STRETCHES_PER_SOURCE).collect()


def _by_size(degrees: DataFrame) -> list[Row]:
    """(kind, size, count): how many feeds have 0, 1, 2 to 3, 4 to 7, … follows or followers."""
    long = degrees.unpivot([], ["follows", "followers"], "kind", "degree")
    size = fn.expr("IF(degree = 0, 0, length(bin(degree)))")
    return long.groupBy("kind", size.alias("size")).count().collect()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": "{:,}".format, "printable": _printable}
    environment.globals["split_key"] = ids.split_key
    return environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
