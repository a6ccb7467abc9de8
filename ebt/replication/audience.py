"""Which links must hear that a feed has changed.

Those are the leaves that list it (`leaves.py`), and all other links but those whose peer has
declined it. A set of the latter is a number with one bit for each, which costs a feed one entry.
"""

from collections.abc import Iterable

from ebt_node.replication.link import DECLINED, Link


class FeedAudiences:
    """Finds a feed's links without looking at the others."""

    def __init__(self) -> None:
        self._by_bit: dict[int, Link] = {}
        self._everyone = 0
        # The links of which `has_declined` is true, or some of them.
        self._declined: dict[str, int] = {}
        self._leaves: dict[str, dict[Link, None]] = {}

    def of(self, feed: str) -> Iterable[Link]:
        declined = self._declined.get(feed)
        if declined is None:
            return self.with_decliners(feed)
        found, left = list(self._leaves.get(feed, ())), self._everyone ^ declined
        while left:
            found.append(self._by_bit[bit := left & -left])
            left ^= bit
        return found

    def with_decliners(self, feed: str) -> Iterable[Link]:
        leaves = self._leaves.get(feed)
        return [*self._by_bit.values(), *leaves] if leaves else self._by_bit.values()

    def add(self, link: Link) -> None:
        if link.listed is not None:
            for feed in link.clock:
                self.include(link, feed)
            return
        link.bit = ~self._everyone & (self._everyone + 1)  # The lowest that is free.
        self._everyone |= link.bit
        self._by_bit[link.bit] = link

    def remove(self, link: Link) -> None:
        if link.listed is not None:
            for feed in link.listed:
                del self._leaves[feed][link]
                if not self._leaves[feed]:
                    del self._leaves[feed]
            return
        if self._declined:
            for feed in link.clock.feeds_with(DECLINED):
                self.include(link, feed)
        self._everyone ^= link.bit
        del self._by_bit[link.bit]
        link.bit = 0

    def exclude(self, link: Link, feed: str) -> None:
        """The peer has declined the feed. A leaf's stays listed, since that bounds its tables."""
        if link.listed is None:
            self._declined[feed] = self._declined.get(feed, 0) | link.bit

    def include(self, link: Link, feed: str) -> None:
        """Call it whenever the feed's entry in the link's clock changes, or we name the feed."""
        if link.listed is not None:
            link.listed[feed] = None
            self._leaves.setdefault(feed, {})[link] = None
        elif feed in self._declined and (others := self._declined.pop(feed) & ~link.bit):
            self._declined[feed] = others
