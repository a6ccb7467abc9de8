"""Hop distances over follows and blocks, by SSB's rules, kept up one edge at a time.

We are at 0. A feed at d, with 0 <= d < hops, offers d + 1 to those it follows, -(d + 1) to those
it blocks and -(d + 2) to those it has unfollowed. The offer nearest to zero wins, and a tie goes
to the positive one. A feed is replicated if its distance is not negative.

With `members_of`, that feed is at 1 as if we followed it, and only it and we make offers.

A change only counts offers, and notes the feeds that may move. `settle` moves them, nearest ring
first. An offer always comes from a nearer ring, so no feed is given a distance that will not last,
and the work can stop and go on at any point.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse

from ebt_node.storage.feeds.edges import KINDS, Edges
from ebt_node.storage.feeds.indexes import FOLLOW

# The ring of the feeds that have no offer.
_OUTSIDE = 1 << 30
# Counting this many offers takes about as long as looking at one feed.
_OFFERS_A_UNIT = 16
_NO_EDGES = Edges()


class FollowGraph:
    """Who follows and blocks whom, and how many hops from us each feed is."""

    def __init__(
        self, own_id: str, hops: int, edges: dict[str, Edges], members_of: str | None = None
    ) -> None:
        """No other feed has a distance before `settle`."""
        self.edges = edges
        self.distances: dict[str, int] = {own_id: 0}
        self._own_id = own_id
        self._hops = 0
        self._members_of: str | None = None
        # For each offer, best first: how many edges make it to each feed. So no change rereads a
        # feed's followers.
        self._offers: dict[int, Counter[str]] = {}
        # The feeds whose offers are counted, each with the distance that it makes them from.
        self._offering: dict[str, int] = {}
        # The feeds that may have to move, by the nearest ring that they may enter or leave.
        self._unsettled: dict[int, dict[str, None]] = {}
        self.set_reach(hops, members_of)

    @property
    def is_settled(self) -> bool:
        return not self._unsettled

    def edges_of(self, author: str) -> Edges:
        return self.edges.get(author, _NO_EDGES)

    def set_reach(self, hops: int, members_of: str | None) -> None:
        if (hops, members_of) == (self._hops, self._members_of):
            return
        rings = range(*sorted((hops, self._hops)))
        if members_of != self._members_of:
            rings = range(max(hops, self._hops))
            self._withdraw([self._members_of] if self._members_of else [], 1)
            self._make([members_of] if members_of else [], 1)
        self._hops, self._members_of = hops, members_of
        for ring in rings:
            # Those with such an offer include all who are in that ring.
            self._unsettle(self._offers.get(ring, ()) if ring else [self._own_id], ring)

    def update(self, author: str, changes: Mapping[str, int | None]) -> None:
        """Replace some of an author's edges. None removes one."""
        if (edges := self.edges.get(author)) is None:
            edges = self.edges[author] = Edges()
        distance = self._offering.get(author)
        for contact, edge in changes.items():
            old = edges.replace(contact, edge)
            if distance is not None and old != edge:
                if old is not None:
                    self._withdraw([contact], _offer(distance, old))
                if edge is not None:
                    self._make([contact], _offer(distance, edge))

    def settle(self, budget: int) -> list[str]:
        """Do about as much work as looking at `budget` feeds. Returns those that moved."""
        moved = []
        while self._unsettled and budget > 0:
            ring = min(self._unsettled)
            feed, _ = self._unsettled[ring].popitem()
            if not self._unsettled[ring]:
                del self._unsettled[ring]
            before = self.distances.get(feed)
            budget -= 1 + self._place(feed, ring) // _OFFERS_A_UNIT
            if self.distances.get(feed) != before:
                moved.append(feed)
        return moved

    def is_followed(self, feed: str) -> bool:
        """Whether we follow it ourselves."""
        return self.edges_of(self._own_id).get(feed) == FOLLOW

    def follows_anyone(self) -> bool:
        return bool(self.edges_of(self._own_id).of_kind(FOLLOW))

    def path_to(self, feed: str) -> list[str]:
        """The chain of edges that gives a feed its distance, from us to it. Empty if none does."""
        path = [feed]
        while path[-1] != self._own_id:
            if (parent := self._parent(path[-1])) is None:
                return []
            path.append(parent)
        return path[::-1]

    def _parent(self, feed: str) -> str | None:
        if (own := self.distances.get(feed)) is None:
            return None
        if feed == self._members_of:
            return self._own_id
        for author, distance in self._offering.items():
            if distance < abs(own) and self.distances.get(author) == distance:
                edge = self.edges_of(author).get(feed)
                if edge is not None and _offer(distance, edge) == own:
                    return author
        return None

    def _place(self, feed: str, ring: int) -> int:
        """Move a feed whose nearer rings are settled. Returns how many offers that counted."""
        best = 0 if feed == self._own_id else self._best_offer(feed)
        if abs(best) > ring:
            # Its offers farther out may yet change. Meanwhile it must hold up no feed behind it.
            offering = self._offering.get(feed, _OUTSIDE)
            self._unsettle([feed], min(abs(best), offering if offering > ring else _OUTSIDE))
            return self._offer_from(feed, None) if offering <= ring else 0
        if best == _OUTSIDE:
            self.distances.pop(feed, None)
        else:
            self.distances[feed] = best
        may_offer = self._members_of is None or feed in (self._own_id, self._members_of)
        return self._offer_from(feed, best if may_offer and 0 <= best < self._hops else None)

    def _best_offer(self, feed: str) -> int:
        for offer, counts in self._offers.items():
            if feed in counts:
                return offer
        return _OUTSIDE

    def _offer_from(self, author: str, distance: int | None) -> int:
        """Count an author's offers from this distance, or from none. Returns how many changed."""
        if (old := self._offering.get(author)) == distance:
            return 0
        edges = self.edges_of(author)
        if old is not None:
            del self._offering[author]
            for kind in KINDS:
                self._withdraw(edges.of_kind(kind), _offer(old, kind))
        if distance is not None:
            self._offering[author] = distance
            for kind in KINDS:
                self._make(edges.of_kind(kind), _offer(distance, kind))
        return len(edges)

    def _make(self, feeds: Sequence[str], offer: int) -> None:
        if not feeds:
            return
        if offer not in self._offers:
            offers = [*self._offers.items(), (offer, Counter[str]())]
            self._offers = dict(sorted(offers, key=lambda one: (abs(one[0]), one[0] < 0)))
        counts = self._offers[offer]
        self._unsettle(filterfalse(counts.__contains__, feeds), abs(offer))
        counts.update(feeds)

    def _withdraw(self, feeds: Sequence[str], offer: int) -> None:
        if not feeds:
            return
        counts, lost = self._offers[offer], []
        for feed in feeds:
            if left := counts.pop(feed) - 1:
                counts[feed] = left
            else:
                lost.append(feed)
        self._unsettle(lost, abs(offer))

    def _unsettle(self, feeds: Iterable[str], ring: int) -> None:
        if new := dict.fromkeys(feeds):
            self._unsettled.setdefault(ring, {}).update(new)


def _offer(distance: int, edge: int) -> int:
    return distance + 1 if edge == FOLLOW else edge - distance
