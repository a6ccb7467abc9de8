"""For each peer, how many feeds flow eagerly each way. The others are only announced."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from itertools import chain, compress
from operator import contains

from ebt_node.replication.link import DECLINED
from ebt_node.replication.state import EbtState

# The event loop gets a turn after this many feeds.
FEEDS_A_TURN = 500


@dataclass(frozen=True, slots=True)
class FeedLinks:
    """How feeds flow between this node and one peer."""

    peer: str
    # The feeds that it pushes to us, those that we push to it, and the other ones that we share.
    eager_in: int
    eager_out: int
    lazy: int


def of_feed(ebt: EbtState, feed: str) -> list[FeedLinks]:
    found = []
    for peer, link in ebt.links.items():
        inward, outward = ebt.fetching.sources.of(feed) == peer, ebt.outbox.pushes(feed, peer)
        is_lazy = link.clock.get(feed, DECLINED) != DECLINED and not (inward or outward)
        found.append(FeedLinks(peer, int(inward), int(outward), int(is_lazy)))
    return found


async def of_all_feeds(ebt: EbtState) -> list[FeedLinks]:
    feeds = list(ebt.holdings.feeds()) if ebt.links else []
    inward: Counter[str | None] = Counter()
    outward: Counter[str] = Counter()
    both: Counter[str | None] = Counter()
    for start in range(0, len(feeds), FEEDS_A_TURN):
        some = feeds[start : start + FEEDS_A_TURN]
        sources = list(map(ebt.fetching.sources.of, some))
        receivers = list(map(ebt.outbox.receivers, some))
        inward.update(sources)
        outward.update(chain.from_iterable(receivers))
        both.update(compress(sources, map(contains, receivers, sources)))
        await asyncio.sleep(0)
    found = []
    for peer, link in list(ebt.links.items()):
        shared = len(link.clock) - len(list(link.clock.feeds_with(DECLINED)))
        lazy = max(0, shared - inward[peer] - outward[peer] + both[peer])
        found.append(FeedLinks(peer, inward[peer], outward[peer], lazy))
        await asyncio.sleep(0)
    return found
