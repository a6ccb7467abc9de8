"""Says when a peer is a leaf: one with a few feeds, that has dialled a node with far more.

A relay would otherwise offer each device the logs of all the others, and remember each refusal,
so a fleet would cost the square of its size. A leaf is told only of the feeds that it names, and
of its own. It therefore names again, on each connection, those that were declined before.
"""

MAX_LEAF_FEEDS = 256
# A node has at least so many times the feeds of its leaves.
HUB_RATIO = 8
# A peer that goes on to name more than this is treated like any other.
MAX_LISTED_FEEDS = 4 * MAX_LEAF_FEEDS


def is_leaf(its_feeds: int | None, our_feeds: int) -> bool:
    """`its_feeds` is None for a peer that has not said, and so may not know of leaves."""
    return its_feeds is not None and its_feeds <= min(MAX_LEAF_FEEDS, our_feeds // HUB_RATIO)
