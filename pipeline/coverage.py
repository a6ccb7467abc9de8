"""Which source lacks which of the lake's messages."""

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as fn


def lacking(messages: DataFrame, sightings: DataFrame) -> DataFrame:
    """(source, feed, first, last, messages): each stretch of a feed that a source does not hold.

    Each row of `messages` says how many it counts as, and its rank is the sum of those up to it.
    This looks for holes in what each source holds, so the work never grows as sources times rows.
    """
    in_feed = Window.partitionBy("feed").orderBy("sequence", "hash")
    ranked = messages.select(
        "feed",
        "hash",
        "messages",
        fn.sum("messages").over(in_feed).alias("rank"),
        fn.lag("last_sequence").over(in_feed).alias("before"),
        fn.lead("sequence").over(in_feed).alias("after"),
    )
    # Every source gets a made-up row at each end of every feed.
    feeds = messages.groupBy("feed").agg(
        fn.sum("messages").alias("total"),
        fn.min("sequence").alias("first"),
        fn.max("last_sequence").alias("last"),
    )
    starts = feeds.selectExpr(
        "feed", "0L AS messages", "0L AS rank", "0L AS before", "first AS after"
    )
    ends = feeds.selectExpr("feed", "1L", "total + 1", "last", "0L")
    bounds = starts.union(ends).crossJoin(sightings.select("source").distinct())
    held = sightings.join(ranked, "hash").drop("hash").unionByName(bounds)
    in_source = Window.partitionBy("source", "feed").orderBy("rank")
    return held.select(
        "source",
        "feed",
        held.after.alias("first"),
        fn.lead("before").over(in_source).alias("last"),
        (fn.lead(held.rank - held.messages).over(in_source) - held.rank).alias("messages"),
    ).where("messages > 0")
