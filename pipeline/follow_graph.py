"""The follow graph of the lake, and hop distances by the rules of `replication.graph`."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as fn

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline import chains, erasing
from ebt_node.pipeline.frames import small_frame
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.paths import Location
from ebt_node.pipeline.schemas import NUMBER, TEXT, columns
from ebt_node.pipeline.work import Work
from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW
from ebt_node.storage.keys import ids

DEFAULT_HOPS = 2
# The columns of `messages` that `edges_in` reads, but for `sequence`.
EDGE = ("author", "contact", "edge")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Graph:
    """The outcome of `graph`."""

    # `edges` counts follows and blocks; `reachable` the feeds that the roots' nodes would fetch.
    counts: dict[str, int]
    edges: DataFrame
    hops: DataFrame


def graph(
    spark: SparkSession, lake: Location, roots: str | Iterable[str], hops: int = DEFAULT_HOPS
) -> Graph:
    """Replace the lake's tables `edges` and `hops`."""
    opened, feeds = Lake.existing(lake), checked_roots(roots, hops)

    def write(work: Work) -> dict[str, int]:
        _log.info("Reading the follow graph")
        messages = opened.read(spark, "messages", *chains.LINK, *EDGE)
        edges = edges_in(chains.unbroken(messages, chains.faults(messages))).localCheckpoint()
        _log.info("Counting hops")
        distances = hop_distances(edges, feeds, hops)
        work.replace("edges", edges)
        work.replace("hops", distances)
        current = edges.where("state != 'unfollow'")
        return {"edges": current.count(), "reachable": reachable(distances).count()}

    counts = erasing.run(spark, opened, write)
    return Graph(counts, opened.read(spark, "edges"), opened.read(spark, "hops"))


def checked_roots(roots: str | Iterable[str], hops: int) -> list[str]:
    if hops < 0:
        raise InvalidInputError(f"hops is {hops}; give 0 or more")
    return sorted(set(map(ids.parse_feed_id, [roots] if isinstance(roots, str) else roots)))


def reachable(distances: DataFrame) -> DataFrame:
    return distances.where("distance >= 0").select("feed").distinct()


def edges_in(unbroken: DataFrame) -> DataFrame:
    """Each author's latest edge to each contact: `state` is "follow", "block" or "unfollow"."""
    pairs = unbroken.where("edge IS NOT NULL").groupBy("author", "contact")
    latest = pairs.agg(fn.max_by("edge", "sequence").alias("edge"), fn.max("sequence").alias("at"))
    state = fn.when(latest.edge == FOLLOW, "follow").when(latest.edge == BLOCK, "block")
    return latest.select(
        "author", "contact", state.otherwise("unfollow").alias("state"), latest.at.alias("sequence")
    )


def hop_distances(edges: DataFrame, roots: Iterable[str], hops: int) -> DataFrame:
    """(root, feed, distance) for all roots in one pass. A node replicates those not below 0."""
    # An offer's rank is twice its size, plus one if it is negative. So the least rank wins.
    start = [(feed, feed, 0) for feed in roots]
    best = small_frame(edges.sparkSession, start, columns(root=TEXT, feed=TEXT, rank=NUMBER))
    step = fn.when(edges.state == "follow", 2).when(edges.state == "block", 3).otherwise(5)
    steps = edges.select(edges.author.alias("feed"), "contact", step.alias("step"))
    steps = steps.localCheckpoint(eager=False)
    for distance in range(hops):
        frontier = best.where(fn.col("rank") == 2 * distance)
        if distance and frontier.isEmpty():
            break
        offers = frontier.join(steps, "feed").selectExpr("root", "contact", "rank + step")
        ranked = best.union(offers).groupBy("root", "feed").agg(fn.min("rank").alias("rank"))
        best = ranked.localCheckpoint()
    return best.selectExpr("root", "feed", "(rank DIV 2) * (1 - 2 * (rank % 2)) AS distance")
