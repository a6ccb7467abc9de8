"""Forks, gaps and broken chains among verified messages, and the part of each feed before them."""

from typing import NamedTuple

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as fn

from ebt_node.pipeline.schemas import is_main_feed


class Faults(NamedTuple):
    """Where the feeds of the lake fork, or lack messages."""

    # A row a forked feed: its histories differ at `sequence`. If `exact`, two messages there have
    # one predecessor. If not, it is a broken chain: the split is there or earlier.
    forks: DataFrame
    # A row a missing range, `first` to `last`.
    gaps: DataFrame
    # A row a feed with either: its one known chain ends before the sequence `stop`.
    stops: DataFrame


def faults(messages: DataFrame) -> Faults:
    """One pass over each feed in order, comparing neighbours as the node's `forks.conflict` does.

    Past a feed's first split a neighbour may be of the other branch, so only the first is kept.
    """
    in_order = Window.partitionBy("feed").orderBy("sequence")
    earlier = in_order.rangeBetween(Window.unboundedPreceding, -1)
    sequence, previous = fn.col("sequence"), fn.col("previous")
    reached = fn.coalesce(fn.max("last_sequence").over(earlier), fn.lit(0))
    parent = fn.max("sequence").over(earlier)
    is_twin = sequence.eqNullSafe(fn.lag("sequence").over(in_order))
    is_next = sequence == reached + 1
    exact = is_twin & previous.eqNullSafe(fn.lag("previous").over(in_order))
    split = (
        fn.when(exact, sequence)
        .when(is_next & (is_twin | (previous != fn.lag("id").over(in_order))), parent)
        .when(is_twin | (sequence <= reached), sequence)
    )
    gap = fn.when(~is_twin & (sequence > reached + 1), reached + 1)
    marked = messages.select(
        "feed", "sequence", split.alias("split"), exact.alias("exact"), gap.alias("gap")
    )
    found = marked.where("split IS NOT NULL OR gap IS NOT NULL").localCheckpoint()
    first_split = fn.min(fn.struct("split", (~found.exact).alias("inexact"))).alias("at")
    forks = found.where("split IS NOT NULL").groupBy("feed").agg(first_split)
    is_tail = (found.gap == 1) & ~is_main_feed()
    blocking = found.where(found["split"].isNotNull() | ~is_tail)
    return Faults(
        forks.selectExpr("feed", "at.split AS sequence", "NOT at.inexact AS exact"),
        found.where("gap IS NOT NULL").selectExpr("feed", "gap AS first", "sequence - 1 AS last"),
        blocking.groupBy("feed").agg(fn.min("sequence").alias("stop")),
    )


def unbroken(messages: DataFrame, found: Faults | None = None) -> DataFrame:
    """What a node may hold: each feed up to its first gap or split. A log may start anywhere."""
    stops = (found or faults(messages)).stops
    kept = messages.join(stops, "feed", "left").where("stop IS NULL OR last_sequence < stop")
    return kept.drop("stop")
