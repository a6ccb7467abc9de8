"""Hop distances over follows and blocks, by SSB's rules, kept up one edge at a time.

We are at 0. A feed at d, with 0 <= d < hops, offers d + 1 to those it follows, -(d + 1) to those
it blocks and -(d + 2) to those it has unfollowed. The offer nearest to zero wins, and a tie goes
to the positive one. A feed is replicated if its distance is not negative.

With `members_of`, that feed is at 1 as if we followed it, and only it and we make offers.
"""

from collections import deque
from collections.abc import Mapping

from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW


class FollowGraph:
    """Who follows and blocks whom, and how many hops from us each feed is."""

    def __init__(
        self,
        own_id: str,
        hops: int,
        edges: dict[str, dict[str, int]],
        members_of: str | None = None,
    ) -> None:
        self._own_id = own_id
        self.edges = edges
        self.set_reach(hops, members_of)

    def set_reach(self, hops: int, members_of: str | None) -> None:
        """Work out every distance afresh, up to this many hops."""
        self._hops = hops
        self._members_of = members_of
        self.distances: dict[str, int] = {self._own_id: 0}
        # For each feed, how many edges make each offer. So no change rereads a feed's followers.
        self._offers: dict[str, dict[int, int]] = {}
        touched = self._offer_all(self._own_id, 0, +1)
        if members_of is not None:
            self._count(members_of, 1, +1)
            touched.append(members_of)
        self._settle(touched)

    def update(self, author: str, changes: Mapping[str, int | None]) -> list[str]:
        """Replace some of an author's edges; None removes one. Returns the feeds that moved."""
        edges = self.edges.setdefault(author, {})
        distance = self.distances.get(author)
        touched = []
        for contact, edge in changes.items():
            old = edges.pop(contact, None)
            if edge is not None:
                edges[contact] = edge
            if distance is not None and self._reaches_out(author, distance):
                for value, count in ((old, -1), (edge, +1)):
                    if value is not None:
                        self._count(contact, _offer(distance, value), count)
                touched.append(contact)
        return self._settle(touched)

    def is_followed(self, feed: str) -> bool:
        """Whether we follow it ourselves."""
        return self.edges.get(self._own_id, {}).get(feed) == FOLLOW

    def follows_anyone(self) -> bool:
        return FOLLOW in self.edges.get(self._own_id, {}).values()

    def blockers_of(self, feed: str) -> list[str]:
        return [author for author, edges in self.edges.items() if edges.get(feed) == BLOCK]

    def path_to(self, feed: str) -> list[str]:
        """The chain of edges that gives a feed its distance, from us to it. Empty if none does."""
        if feed not in self.distances:
            return []
        path = [feed]
        while path[-1] != self._own_id:
            path.append(self._parent(path[-1]))
        return path[::-1]

    def _parent(self, feed: str) -> str:
        if feed == self._members_of:
            return self._own_id
        return next(
            author
            for author, distance in self.distances.items()
            if self._reaches_out(author, distance)
            and (edge := self.edges.get(author, {}).get(feed)) is not None
            and _offer(distance, edge) == self.distances[feed]
        )

    def _settle(self, touched: list[str]) -> list[str]:
        before: dict[str, int | None] = {}
        queue = deque(touched)
        while queue:
            feed = queue.popleft()
            offers = self._offers.get(feed, ())
            best = min(offers, key=lambda offer: (abs(offer), offer < 0), default=None)
            old = self.distances.get(feed)
            if feed == self._own_id or best == old:
                continue
            before.setdefault(feed, old)
            if old is not None:
                del self.distances[feed]
                queue += self._offer_all(feed, old, -1)
            if best is not None:
                self.distances[feed] = best
                queue += self._offer_all(feed, best, +1)
        return [feed for feed, old in before.items() if self.distances.get(feed) != old]

    def _offer_all(self, author: str, distance: int, count: int) -> list[str]:
        edges = self.edges.get(author, {}) if self._reaches_out(author, distance) else {}
        for contact, edge in edges.items():
            self._count(contact, _offer(distance, edge), count)
        return list(edges)

    def _count(self, feed: str, offer: int, count: int) -> None:
        offers = self._offers.setdefault(feed, {})
        offers[offer] = offers.get(offer, 0) + count
        if not offers[offer]:
            del offers[offer]
            if not offers:
                del self._offers[feed]

    def _reaches_out(self, author: str, distance: int) -> bool:
        may_offer = self._members_of is None or author in (self._own_id, self._members_of)
        return may_offer and 0 <= distance < self._hops


def _offer(distance: int, edge: int) -> int:
    return distance + 1 if edge == FOLLOW else edge - distance
