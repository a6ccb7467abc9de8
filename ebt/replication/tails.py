"""What the driver must do about a peer whose copy of a log starts elsewhere than ours.

A copy that starts earlier has a past that we may want, which is asked for a page at a time and
from one peer at a time. A copy that starts beyond our end leaves a gap, and only the driver knows
whether we may start again there. Neither end of a link is level until both kinds are dealt with.
"""

from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from ebt_node.replication.holdings import Holdings
from ebt_node.replication.link import DECLINED, Link

REQUESTS_A_PEER = 4


class Backfill(NamedTuple):
    """Fetch some of the blocks that end just before `before`, and none that ends before `start`."""

    link: Link
    feed: str
    start: int
    before: int


class Gap(NamedTuple):
    """Decide whether to give up our copy for the peer's, which starts at `first`."""

    link: Link
    feed: str
    first: int
    # The id of the peer's head, if it holds no block at all.
    bare_head: bytes


class Tails:
    """Keeps, for each link, the logs that call for a `Backfill` or a `Gap`, and hands those out."""

    def __init__(self, holdings: Holdings, links: Mapping[str, Link], timeout: float) -> None:
        self._holdings = holdings
        self._links = links
        self._timeout = timeout
        # The logs whose past is being fetched: from whom, and when another may be asked too.
        self._turns: dict[str, tuple[Link, float]] = {}
        # For each log, the peers that found another being asked.
        self._waiting: dict[str, dict[str, None]] = {}
        # The peers that may have a request to hand out.
        self.due: dict[str, None] = {}

    def review(self, link: Link, feed: str) -> None:
        """What one side holds or wants of a log has changed."""
        if self._has_past(link, feed) or self._starts_beyond(link, feed):
            link.tails[feed] = None
            self.due[link.peer] = None
        elif link.tails:
            link.tails.pop(feed, None)

    def take(self, now: float) -> list[Backfill | Gap]:
        requests: list[Backfill | Gap] = []
        due, self.due = self.due, {}
        for link in filter(None, map(self._links.get, due)):
            requests += self._take_for(link, now)
        return requests

    def done(self, request: Backfill | Gap) -> None:
        """Report what it stored first. Peers take turns, so that a slow one cannot keep a log."""
        link, feed = request.link, request.feed
        del link.requests[feed]
        if self._turns.get(feed, (None,))[0] is link:
            self._end_turn(feed)
        if isinstance(request, Backfill) and feed in link.clock:
            self.review(link, feed)
        self.due[link.peer] = None

    def resume(self) -> None:
        self.due |= dict.fromkeys(self._links)

    def on_timer(self, now: float) -> None:
        for feed in list(takewhile(lambda feed: self._turns[feed][1] <= now, self._turns)):
            self._end_turn(feed)

    def next_deadline(self) -> float | None:
        return next(iter(self._turns.values()))[1] if self._turns else None

    def _take_for(self, link: Link, now: float) -> list[Backfill | Gap]:
        requests: list[Backfill | Gap] = []
        taken = []
        for feed in link.tails if link.heard and not link.ended else ():
            if len(link.requests) >= REQUESTS_A_PEER:
                break
            if feed in link.requests:
                continue
            if feed in self._turns and self._has_past(link, feed):
                self._waiting.setdefault(feed, {})[link.peer] = None
                continue
            taken.append(feed)
            if request := self._request(link, feed, now):
                link.requests[feed] = None
                requests.append(request)
        for feed in taken:
            del link.tails[feed]
        return requests

    def _request(self, link: Link, feed: str, now: float) -> Backfill | Gap | None:
        if self._has_past(link, feed):
            self._turns[feed] = link, now + self._timeout
            holdings = self._holdings
            return Backfill(link, feed, holdings.wanted_from(feed), holdings.head(feed).first)
        if self._starts_beyond(link, feed):
            return Gap(link, feed, link.firsts[feed], link.bare_heads.get(feed, b""))
        return None

    def _end_turn(self, feed: str) -> None:
        del self._turns[feed]
        self.due |= self._waiting.pop(feed, {})

    def _has_past(self, link: Link, feed: str) -> bool:
        first = self._holdings.head(feed).first
        return (
            link.firsts.get(feed, 1) < first <= link.clock.get(feed, DECLINED) + 1
            and feed in self._holdings.wanted
            and self._holdings.wanted_from(feed) < first
        )

    def _starts_beyond(self, link: Link, feed: str) -> bool:
        """A copy that we take wherever it starts needs no decision."""
        holdings, first = self._holdings, link.firsts.get(feed, 1)
        return (
            first > holdings.head(feed).sequence + 1
            and link.clock.get(feed, DECLINED) > holdings.head(feed).sequence
            and feed in holdings.wanted
            and holdings.author_of(feed) != feed
            and (first > link.clock[feed] or not holdings.may_skip(feed, link.restarts))
        )
