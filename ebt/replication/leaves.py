"""Says when a peer is a leaf: one with a few feeds, that has dialled a node with far more.

A relay would otherwise offer each device the logs of all the others, and remember each refusal,
so a fleet would cost the square of its size. A leaf is told only of the feeds that it names, and
of those that either end writes, since the fork guard must hear an answer on each of those. It
therefore names again, on each connection, the feeds that were declined before.
"""

from ebt_node.replication.holdings import Holdings

MAX_LEAF_FEEDS = 256
# A node has at least so many times the feeds that are named between it and a leaf.
HUB_RATIO = 8
# A peer that goes on to name more than this is treated like any other.
MAX_LISTED_FEEDS = 4 * MAX_LEAF_FEEDS


def is_leaf(its_feeds: int | None, ours: Holdings) -> bool:
    """`its_feeds` is None for a peer that has not said, and so may not know of leaves."""
    if its_feeds is None:
        return False
    named = its_feeds + len(ours.feeds_of(ours.own_id))
    return named <= min(MAX_LEAF_FEEDS, ours.feed_count // HUB_RATIO)
