"""A page of the feeds and logs that are held or wanted, searched and sorted."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.state import EbtState
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import indexes, listing, reading
from ebt_node.storage.formats.records import EMPTY
from ebt_node.storage.keys import ids

Order = Literal["hops", "name", "sequence", "lag", "bytes"]

_FAR = 1 << 30


@dataclass(frozen=True, slots=True)
class FeedRow:
    """One feed or log in the list."""

    # A feed's id, or FEED/NAME for a log, and the name that its author gives itself.
    feed: str
    name: str | None
    sequence: int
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
    matching: int
    feeds: list[FeedRow]


@dataclass(frozen=True, slots=True)
class Query:
    """Which feeds to list."""

    search: str
    order: Order
    reverse: bool
    offset: int
    limit: int


async def page(
    store: Store, ebt: EbtState, graph: FollowGraph, forks: Iterable[str], query: Query
) -> FeedList:
    """The sorting has a thread of its own, so that it holds up neither peers nor the store."""
    sizes, names = await store.read(reading.sizes), await store.read(indexes.names)
    heads, wanted = ebt.holdings.heads.copy(), ebt.holdings.wanted.copy()
    lags, distances = ebt.fetching.lacking(), dict(graph.distances)
    every = {*wanted, *heads}
    forked, words = set(forks), query.search.strip().casefold()

    def hops(feed: str) -> int:
        distance = distances.get(ids.author_of(feed), -1)
        return distance if distance >= 0 else _FAR

    def by_name(feed: str) -> tuple[bool, str]:
        name = names.get(ids.author_of(feed))
        return not name, (name or "").casefold()

    def matches(feed: str) -> bool:
        return words in feed.lower() or words in by_name(feed)[1]

    keys: dict[Order, Callable[[str], Any]] = {
        "hops": lambda feed: (hops(feed), *by_name(feed)),
        "name": by_name,
        "sequence": lambda feed: -heads.of(feed).sequence,
        "lag": lambda feed: -lags.get(feed, 0),
        "bytes": lambda feed: -sizes.get(feed, 0),
    }

    def select() -> list[str]:
        # By id first, so that equal rows keep their places from one page to the next.
        by_id = sorted(filter(matches, every) if words else every)
        return sorted(by_id, key=keys[query.order], reverse=query.reverse)

    found = await asyncio.to_thread(select)
    shown = found[query.offset :][: query.limit]
    received = await store.read(listing.last_received, shown)
    rows = [
        FeedRow(
            feed=feed,
            name=names.get(ids.author_of(feed)),
            sequence=heads.get(feed, EMPTY).sequence,
            lag=lags.get(feed, 0),
            bytes=sizes.get(feed, 0),
            hops=None if hops(feed) == _FAR else hops(feed),
            wanted=feed in wanted,
            forked=feed in forked,
            received=received.get(feed),
        )
        for feed in shown
    ]
    return FeedList(len(every), len(lags), sum(sizes.values()), len(found), rows)
