"""The lake's tables as DataFrames, and SQL over them."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as fn

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline import entries, erasing, frames
from ebt_node.pipeline.ingesting import Intake
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.paths import Location
from ebt_node.pipeline.schemas import TABLES, UNIX_EPOCH
from ebt_node.storage.keys import ids

# A column, and the least and the greatest text or time that is wanted. None leaves an end open.
Range = tuple[str, str | int | None, str | int | None]

_MADE_ON_FIRST_USE = (*entries.ENTRY_TABLES, "stretches")
_NARROWED = ("messages", *entries.ENTRY_TABLES)
_ONLY_LOOKS = re.compile(r"\s*(DESC|DESCRIBE|EXPLAIN)\s", re.IGNORECASE)


def read_table(
    spark: SparkSession,
    lake: Location,
    name: str = "messages",
    *,
    feed: str | None = None,
    log: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> DataFrame:
    """One of the lake's tables, as of its last commit.

    The keywords narrow `messages`, `entries` and `closed`. Files that cannot match are not read.
    """
    if name not in TABLES:
        raise InvalidInputError(f"there is no table {name!r}; choose from {', '.join(TABLES)}")
    ranges = _ranges(feed, log, since, until)
    if ranges and name not in _NARROWED:
        raise InvalidInputError(
            f"only {', '.join(_NARROWED)} can be narrowed; filter {name} instead"
        )
    return _table(spark, Lake.existing(lake), name, ranges)


def sql(
    spark: SparkSession,
    lake: Location,
    query: str,
    *,
    feed: str | None = None,
    log: str | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> DataFrame:
    """A query. Each table that it names becomes a temporary view, narrowed as by `read_table`."""
    opened, ranges = Lake.existing(lake), _ranges(feed, log, since, until)
    for name in TABLES.keys() & set(re.findall(r"\w+", query.lower())):
        rows = _table(spark, opened, name, ranges if name in _NARROWED else ())
        rows.createOrReplaceTempView(name)
    # Only a query can stand in brackets. An INSERT could overwrite the lake, past Delta's log.
    bracketed = "(" + query.strip().rstrip(";") + "\n)"
    try:
        return spark.sql(query if _ONLY_LOOKS.match(query) else bracketed)
    except (AnalysisException, ParseException) as error:
        cause = str(error).strip().partition("\n")[0].partition(" SQLSTATE")[0].rstrip(".;")
        if isinstance(error, ParseException) or "TABLE_OR_VIEW_NOT_FOUND" in cause:
            cause += f"; give one SELECT over the tables {', '.join(TABLES)}"
        raise InvalidInputError(f"the query is refused: {cause}") from None


def _ranges(
    feed: str | None, log: str | None, since: datetime | None, until: datetime | None
) -> list[Range]:
    """`until` is the first time that is left out. A time with no zone is UTC."""
    ranges: list[Range] = []
    if feed is not None:
        ranges.append(("author", author := ids.parse_feed_id(feed), author))
    if log is not None:
        ranges.append(("log", log, log))
    if since is not None or until is not None:
        first = None if since is None else _micros(since)
        ranges.append(("timestamp", first, None if until is None else _micros(until) - 1))
    return ranges


def _table(spark: SparkSession, lake: Lake, name: str, ranges: Sequence[Range]) -> DataFrame:
    erasing.finish(spark, lake)
    if name in _MADE_ON_FIRST_USE and lake["messages"].exists() and not lake[name].exists():
        Intake(spark, lake).catch_up()  # The lake is older than this table.
    files = [file for file in lake.files(name) if all(file.may_hold(*one) for one in ranges)]
    rows = frames.read_files(spark, files, TABLES[name].schema)
    for column, low, high in ranges:
        rows = rows if low is None else rows.where(fn.col(column) >= _literal(low))
        rows = rows if high is None else rows.where(fn.col(column) <= _literal(high))
    return rows


def _literal(value: str | int) -> Column:
    return fn.lit(value) if isinstance(value, str) else fn.timestamp_micros(fn.lit(value))


def _micros(time: datetime) -> int:
    return (time.replace(tzinfo=time.tzinfo or UTC) - UNIX_EPOCH) // timedelta(microseconds=1)
