"""The analyses behind the report. Spark computes them, and the page takes a few rows of each."""

import logging
import time
from dataclasses import dataclass
from functools import partial

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as fn

from ebt_node.pipeline import chains, coverage, erasing, follow_graph, frames, report_page
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.paths import Location
from ebt_node.pipeline.schemas import MESSAGES
from ebt_node.storage.feeds.indexes import MAX_NAME_CHARACTERS
from ebt_node.storage.keys.ids import FEED_ID_PATTERN

MAX_PERIODS = 150

_log = logging.getLogger(__name__)
_DAY = 86_400
# The year 2000. A clock that was never set starts in 1970.
_EARLIEST = 946_684_800
_READ = (*chains.LINK, *follow_graph.EDGE, "log", "timestamp", "type", "size", "hash")
_PERIOD_SECONDS = (1, 10, 60, 600, 3600, 6 * 3600, _DAY, 7 * _DAY, 30 * _DAY, 90 * _DAY, 730 * _DAY)
# What differs between two records that were rejected for the same reason.
_VARYING = r"%[A-Za-z0-9+/]{43}=\.sha256|(?<=(?:message|sequence|character|byte) )\d+"
_COUNTS = (
    "messages",
    "bytes",
    "feeds",
    "sources",
    "follows",
    "blocks",
    "forks",
    "gaps",
    "rejected",
)


@dataclass(frozen=True)
class Report:
    """The outcome of `report`."""

    counts: dict[str, int]
    # activity, types, feeds, names, degrees, forks, gaps, causes, sources and lacking.
    tables: dict[str, DataFrame]


def report(spark: SparkSession, lake: Location, output: Location | None = None) -> Report:
    """Analyse the lake, and write the page to `output` if one is given."""
    opened = Lake.existing(lake)
    page = None if output is None else report_page.checked_path(opened, output)
    erasing.finish(spark, opened)
    _log.info("Analysing the lake")
    rejected, sightings = opened.read(spark, "rejected"), opened.read(spark, "sightings")
    read = partial(frames.read_files, spark, opened.files("messages"), MESSAGES)
    # A block counts as its entries, as on a node.
    messages = read(*_READ).withColumn("messages", fn.expr("last_sequence - sequence + 1"))
    found = chains.faults(messages)
    edges = follow_graph.edges_in(chains.unbroken(messages, found)).localCheckpoint()
    feeds = messages.groupBy("feed").agg(
        _total(),
        fn.sum("size").alias("bytes"),
        fn.max("last_sequence").alias("head"),
    )
    feeds = feeds.localCheckpoint()
    counts = _totals(
        feeds.selectExpr("'messages'", "messages"),
        feeds.selectExpr("'bytes'", "bytes"),
        feeds.selectExpr("'feeds'", "1"),
        edges.selectExpr("state || 's'", "1"),
        found.forks.selectExpr("'forks'", "1"),
        found.gaps.selectExpr("'gaps'", "1"),
        rejected.selectExpr("'rejected'", "1"),
        sightings.select("source").distinct().selectExpr("'sources'", "1"),
    )
    held = sightings.join(messages, "hash").groupBy("source").agg(_total())
    tables = {
        "activity": _activity(messages),
        "types": messages.groupBy(_kind().alias("type")).agg(_total()),
        "feeds": feeds,
        "names": _names(read("author", "sequence", "type", "text")),
        "degrees": _degrees(edges, feeds),
        "forks": found.forks,
        "gaps": found.gaps,
        "causes": rejected.groupBy(fn.regexp_replace("cause", _VARYING, "…").alias("cause")).agg(
            fn.count("*").alias("records"), fn.min(fn.struct("source", "line")).alias("example")
        ),
        "sources": held.selectExpr("source", "messages AS held"),
        "lacking": coverage.lacking(messages, sightings),
    }
    if page is not None:
        _log.info("Drawing the page")
        report_page.write(page, opened.place.name, counts, tables)
    return Report(counts, tables)


def _totals(first: DataFrame, *others: DataFrame) -> dict[str, int]:
    """Sums (name, amount) rows of several frames, in one job."""
    rows = first.toDF("name", "amount")
    for other in others:
        rows = rows.union(other)
    sums = {row[0]: row[1] for row in rows.groupBy("name").sum("amount").collect()}
    return {name: sums.get(name, 0) for name in _COUNTS}


def _total() -> Column:
    return fn.sum("messages").alias("messages")


def _kind() -> Column:
    unnamed = fn.when(fn.col("log").isNull(), "(private)").otherwise("(log entry)")
    return fn.coalesce("type", unnamed)


def _activity(messages: DataFrame) -> DataFrame:
    """(start, seconds, messages, authors) a period. Authors claim any date: the wildest are cut."""
    times = messages.select("author", "messages", fn.unix_seconds("timestamp").alias("at"))
    times = times.where(times.at.between(_EARLIEST, int(time.time()) + _DAY))
    [[marks]] = times.agg(fn.percentile_approx("at", [0, 0.01, 0.99, 1])).collect()
    first, low, high, last = marks or [0] * 4
    margin = (high - low) // 2
    first, last = first if first >= low - margin else low, last if last <= high + margin else high
    seconds = next(step for step in _PERIOD_SECONDS if last - first < step * MAX_PERIODS)
    start = fn.timestamp_seconds(times.at - times.at % seconds)
    periods = times.where(times.at.between(first, last)).groupBy(
        start.alias("start"), fn.lit(seconds).alias("seconds")
    )
    return periods.agg(_total(), fn.countDistinct("author").alias("authors"))


def _names(messages: DataFrame) -> DataFrame:
    about, name = (fn.get_json_object("text", f"$.content.{key}") for key in ("about", "name"))
    named = messages.where((messages.type == "about") & (about == messages.author))
    latest = named.where(name.isNotNull()).groupBy("author")
    return latest.agg(fn.max_by(name.substr(1, MAX_NAME_CHARACTERS), "sequence").alias("name"))


def _degrees(edges: DataFrame, feeds: DataFrame) -> DataFrame:
    """(feed, follows, followers, blockers), for each main feed that is held or named in an edge."""
    follow, block = "INT(state = 'follow')", "INT(state = 'block')"
    current = edges.where("state != 'unfollow'")
    ends = (
        feeds.where(feeds.feed.rlike(rf"^{FEED_ID_PATTERN}\z"))
        .selectExpr("feed", "0 AS follows", "0 AS followers", "0 AS blockers")
        .union(current.selectExpr("author", follow, "0", "0"))
        .union(current.selectExpr("contact", "0", follow, block))
    )
    return ends.groupBy("feed").agg(*(fn.sum(name).alias(name) for name in ends.columns[1:]))
