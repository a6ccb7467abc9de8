"""Which source lacks which of the lake's messages."""

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as fn


def lacking(messages: DataFrame, sightings: DataFrame) -> DataFrame:
    """(source, feed, first, last, messages): each stretch of a feed that a source does not hold.

    It looks for holes in what each source holds, so the work never grows as sources times messages.
    """
    in_feed = Window.partitionBy("feed").orderBy("sequence", "hash")
    ranked = messages.select(
        "feed",
        "hash",
        fn.row_number().over(in_feed).alias("rank"),
        fn.lag("last_sequence").over(in_feed).alias("before"),
        fn.lead("sequence").over(in_feed).alias("after"),
    )
    # Every source gets a made-up row at each end of every feed.
    feeds = messages.groupBy("feed").agg(
        fn.count("*").alias("total"),
        fn.min("sequence").alias("first"),
        fn.max("last_sequence").alias("last"),
    )
    bounds = feeds.selectExpr(
        "feed", "stack(2, 0L, 0L, first, total + 1, last, 0L) AS (rank, before, after)"
    ).crossJoin(sightings.select("source").distinct())
    held = sightings.join(ranked, "hash").drop("hash").unionByName(bounds)
    in_source = Window.partitionBy("source", "feed").orderBy("rank")
    return held.select(
        "source",
        "feed",
        held.after.alias("first"),
        fn.lead("before").over(in_source).alias("last"),
        (fn.lead("rank").over(in_source) - held.rank - 1).alias("messages"),
    ).where("messages > 0")
