"""Which links must hear that a feed has changed: all but those whose peer has declined it.

Each of a relay's devices declines the logs of all the others, so that is two links of a thousand.
A set of links is a number with one bit for each, which costs a feed one small entry.
"""

from collections.abc import Iterable, Mapping

from ebt_node.replication.link import DECLINED, Link


class Audience:
    """Finds a feed's links without looking at the others."""

    def __init__(self, links: Mapping[str, Link]) -> None:
        self._links = links
        self._by_bit: dict[int, Link] = {}
        self._everyone = 0
        # The links of which `has_declined` is true, or some of them.
        self._declined: dict[str, int] = {}

    def of(self, feed: str) -> Iterable[Link]:
        declined = self._declined.get(feed)
        if declined is None:
            return self._links.values()
        found, left = [], self._everyone ^ declined
        while left:
            found.append(self._by_bit[bit := left & -left])
            left ^= bit
        return found

    def add(self, link: Link) -> None:
        link.bit = ~self._everyone & (self._everyone + 1)  # The lowest that is free.
        self._everyone |= link.bit
        self._by_bit[link.bit] = link

    def remove(self, link: Link) -> None:
        if self._declined:
            for feed in link.clock.feeds_with(DECLINED):
                self.include(link, feed)
        self._everyone ^= link.bit
        del self._by_bit[link.bit]
        link.bit = 0

    def exclude(self, link: Link, feed: str) -> None:
        """The peer has declined the feed."""
        self._declined[feed] = self._declined.get(feed, 0) | link.bit

    def include(self, link: Link, feed: str) -> None:
        """Call it whenever the feed's entry in the link's clock changes, or we name the feed."""
        if feed in self._declined and (others := self._declined.pop(feed) & ~link.bit):
            self._declined[feed] = others
