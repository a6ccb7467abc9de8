"""A page of the feeds and logs that are held or wanted, searched and sorted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.state import EbtState
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import forks, indexes, listing, reading
from ebt_node.storage.keys import ids
from ebt_node.web.overview.paging import Query, by_name

Order = Literal["hops", "name", "sequence", "messages", "lag", "bytes"]

MAX_FORKS = 100
_FAR = 1 << 30


@dataclass(frozen=True, slots=True)
class FeedRow:
    """One feed or log in the list."""

    # A feed's id, or FEED/NAME for a log, and the name that its author gives itself.
    feed: str
    name: str | None
    # The last sequence, and how many are held, which is fewer if a log's start is not.
    sequence: int
    messages: int
    # Messages that peers offer and that are still to come.
    lag: int
    bytes: int
    hops: int | None
    wanted: bool
    forked: bool
    # When its last message was stored, in milliseconds since 1970.
    received: int | None


@dataclass(frozen=True, slots=True)
class FeedList:
    """One page of the list, with the totals."""

    # Of all feeds and logs, whatever the search.
    total: int
    behind: int
    bytes: int
    # The first of the forks, without their proofs.
    forks: list[listing.Split]
    matching: int
    feeds: list[FeedRow]
    # The feed or log that the search names in full, even if it is not in the list.
    named: str | None


async def page(store: Store, ebt: EbtState, graph: FollowGraph, query: Query) -> FeedList:
    sizes, names = await store.read(reading.sizes), await store.read(indexes.names)
    forked = await store.read(forks.splits)
    heads, wanted = ebt.holdings.heads.copy(), ebt.holdings.wanted.copy()
    lags, distances = ebt.fetching.lacking(), dict(graph.distances)
    every = {*wanted, *heads}

    def hops(feed: str) -> int:
        distance = distances.get(ids.author_of(feed), -1)
        return distance if distance >= 0 else _FAR

    def name(feed: str) -> str | None:
        return names.get(ids.author_of(feed))

    orders: dict[str, Callable[[str], Any]] = {
        "hops": lambda feed: (hops(feed), *by_name(name(feed))),
        "name": lambda feed: by_name(name(feed)),
        "sequence": lambda feed: -heads.of(feed).sequence,
        "messages": lambda feed: -heads.of(feed).messages,
        "lag": lambda feed: -lags.get(feed, 0),
        "bytes": lambda feed: -sizes.get(feed, 0),
    }
    matching, shown = await query.select(
        every, lambda feed: query.search.matches(feed, name(feed)), orders[query.order]
    )
    received = await store.read(listing.last_received, shown)
    rows = [
        FeedRow(
            feed=feed,
            name=name(feed),
            sequence=heads.of(feed).sequence,
            messages=heads.of(feed).messages,
            lag=lags.get(feed, 0),
            bytes=sizes.get(feed, 0),
            hops=None if hops(feed) == _FAR else hops(feed),
            wanted=feed in wanted,
            forked=feed in forked,
            received=received.get(feed),
        )
        for feed in shown
    ]
    splits, size = await store.read(listing.splits, MAX_FORKS), sum(sizes.values())
    return FeedList(len(every), len(lags), size, splits, matching, rows, query.search.key)
