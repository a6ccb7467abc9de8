"""The receiving half of EBT: which offers count, which runs are taken, and how far we are."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from ebt_node.netproto.ebt.frames import Run
from ebt_node.replication.audience import FeedAudiences
from ebt_node.replication.holdings import Holdings
from ebt_node.replication.intake import Intake
from ebt_node.replication.link import DECLINED, Link
from ebt_node.replication.outbox import Outbox
from ebt_node.replication.settings import Settings
from ebt_node.replication.sources import Sources
from ebt_node.replication.tables import FeedMap
from ebt_node.storage.formats.records import MAX_SEQUENCE, Head

# So many feeds may wait to be counted again, which bounds what a call of `progress` costs.
MAX_UNCOUNTED = 1000


class Progress(NamedTuple):
    """Messages held when the present catching up began, held now, and held once it is done."""

    start: int
    current: int
    total: int


class Fetching:
    """Turns what peers say and send into offers for `Sources`, and into runs to store."""

    def __init__(
        self,
        holdings: Holdings,
        links: Mapping[str, Link],
        audience: FeedAudiences,
        outbox: Outbox,
        settings: Settings,
    ) -> None:
        self._holdings = holdings
        self._links = links
        self._audience = audience
        self._outbox = outbox
        self._intake = Intake()
        self.sources = Sources(
            settings, lambda peer, feed: outbox.queue_note(links[peer], feed), self._lead
        )
        # Nothing is fetched while the store cannot be written.
        self.paused = False
        # The peers that have offered something while we were paused.
        self._put_off: set[str] = set()
        self.duplicates = 0
        self._start = holdings.messages
        # What peers had offered when they left, so that a broken sync does not read as done.
        self._left_behind: dict[str, tuple[int, str]] = {}
        # Changes to that which are yet to be made, in order. Each step yields its feed.
        self._untidy: deque[Iterator[str]] = deque()
        # How many messages each feed lacks. Only the feeds that changed are counted again.
        self._lacking = FeedMap(holdings.numbers)
        self._lacking_in_all = 0
        self._changed: dict[str, None] = {}

    def awaits(self, peer: str) -> bool:
        """Whether the peer has something that we want and have not yet stored."""
        is_owed = peer in self._put_off or self.sources.offers_anything(peer)
        return is_owed or self._intake.has_sender(peer)

    def adopt(self, link: Link, feed: str) -> None:
        """Ask an author to push its own feed before it has offered anything.

        Any other peer must offer first, since replacing a wrongly guessed source costs duplicates.
        """
        if self._holdings.author_of(feed) == link.peer and self._fetches(feed):
            self.sources.adopt(feed, link.peer)

    def consider(self, link: Link, feed: str, now: float) -> None:
        """Bring the peer's offer in line with its clock."""
        if link.firsts or link.skips:
            self._review_skip(link, feed)
        if not self._fetches(feed) or not self._can_supply(link, feed):
            if self._is_gap(link, feed):
                link.gaps[feed] = None
            elif self.paused and feed in self._holdings.wanted and self._can_supply(link, feed):
                self._put_off.add(link.peer)
            self.recount(feed)
            self.sources.retract(feed, link.peer, now)
            return
        self._changed[feed] = None
        if self.sources.is_idle() and not self._left_behind:
            self._start = self._holdings.messages
        author = self._holdings.author_of(feed)
        is_own = author == self._holdings.own_id
        self.sources.offer(feed, link.peer, now, from_author=author == link.peer, is_own=is_own)

    def gaps(self, link: Link) -> list[str]:
        """The logs of which the peer has more, but not the part that we need next."""
        link.gaps = {feed: None for feed in link.gaps if self._is_gap(link, feed)}
        return list(link.gaps)

    def heard(self, link: Link, feed: str, now: float) -> None:
        """The peer sent a note. A source that takes its offer back loses its turn at once."""
        had_offered = link.peer in self.sources.offers(feed)
        is_ahead = link.clock[feed] > self._holdings.head(feed).sequence
        if not (had_offered or is_ahead or feed in link.skips or feed in link.restarts):
            return  # Most notes only acknowledge.
        self.consider(link, feed, now)
        if had_offered and link.peer not in self.sources.offers(feed):
            self.sources.pass_on(feed, link.peer, now)
        self._limit_uncounted()

    def accept(self, link: Link, run: Run, now: float) -> bool:
        """True if the run is new and follows what we hold, so that it should be stored."""
        feed = run.feed
        if run.last > link.clock.get(feed, DECLINED):
            link.learn(feed, run.last)
            self._audience.include(link, feed)
        if not self._fetches(feed):
            if self.paused:
                self.consider(link, feed, now)
            return False
        self.recount(feed)
        reached = self._intake.reached(feed, self._holdings.head(feed).sequence)
        self.duplicates += max(0, min(run.last, reached) - run.first + 1)
        if run.last <= reached:
            self.sources.duplicated(link.peer, run, reached, now)
            return False
        follows = run.first <= reached + 1 or feed in self._holdings.windows or feed in link.skips
        if follows and self._intake.admit(link.peer, run):
            return True
        # It has claimed to be ahead. If no run that fits comes, its timer runs out.
        self.consider(link, feed, now)
        return False

    def settled(self, peer: str, run: Run, now: float) -> None:
        """An accepted run is stored, or never will be. Report `stored` and `refuse` first."""
        feed = run.feed
        held = self._holdings.head(feed).sequence
        must_ask_again = self._intake.settle(peer, run, held)
        if held >= run.last and peer in self._links:
            self.sources.progressed(peer, run, now, disk_is_idle=not self._intake.has_feed(feed))
        if must_ask_again:
            self._consider_everyone(feed, now)
            if (source := self.sources.of(feed)) is not None:
                self._outbox.queue_note(self._links[source], feed)

    def grew(self, feed: str, head: Head, now: float) -> None:
        if (left := self._left_behind.get(feed)) is not None:
            self._changed[feed] = None
            if left[0] <= head.sequence:
                del self._left_behind[feed]
        if offers := self.sources.offers(feed):
            for peer in list(offers):
                self.consider(self._links[peer], feed, now)
            self._limit_uncounted()

    def dismiss(self, link: Link, feed: str, now: float) -> None:
        self.recount(feed)
        self.sources.dismiss(feed, link.peer, now)

    def release(self, feed: str) -> None:
        self.recount(feed)
        self.sources.release(feed)
        self._left_behind.pop(feed, None)

    def remove_peer(self, link: Link, now: float) -> None:
        is_trusted = not link.ended and link.peer not in self.sources.suspects
        offered = self.sources.offered_by(link.peer)
        self._put_off.discard(link.peer)
        self.sources.remove_peer(link.peer, now, link.listed)
        self._tidy(self._leave_behind(link, offered, is_trusted=is_trusted))

    def returned(self, peer: str) -> None:
        """The peer is back, and its new notes stand for what it had offered."""
        self._tidy(self._take_back(peer))

    def pause(self) -> None:
        self.paused = True
        self._put_off = set(filter(self.awaits, self._links))
        for feed in self.sources.feeds_in_use():
            self.recount(feed)
            self.sources.release(feed)

    def resume(self, now: float) -> None:
        self.paused = False
        self._put_off.clear()
        for feed in self._holdings.wanted:
            self._consider_everyone(feed, now)

    def on_timer(self, now: float) -> None:
        self.sources.on_timer(now, self._intake)
        self._tidy()

    def next_deadline(self) -> float | None:
        return 0.0 if self._untidy else self.sources.next_deadline()

    def progress(self) -> Progress:
        """Each missing message counts once, however many peers offer it, eager or lazy."""
        self._count_changed()
        current = self._holdings.messages
        lacking = self._lacking_in_all + sum(self.beyond_gaps().values())
        return Progress(min(self._start, current), current, current + lacking)

    def lacking(self) -> dict[str, int]:
        """How many messages are still to come, for each feed that is behind."""
        self.progress()
        return self.beyond_gaps() | dict(self._lacking)

    def recount(self, feed: str) -> None:
        """What is held, wanted or offered of a feed is changing."""
        if feed in self._left_behind or self.sources.offers(feed):
            self._changed[feed] = None

    def beyond_gaps(self) -> dict[str, int]:
        """What is missing of the logs that peers hold more of, and that none of them can supply."""
        missing: dict[str, int] = {}
        for link in self._links.values():
            for feed in self.gaps(link) if link.gaps else ():
                if feed not in self._lacking and self._holdings.head(feed).messages:
                    behind = link.clock[feed] - self._holdings.head(feed).sequence
                    missing[feed] = max(behind, missing.get(feed, 0))
        return missing

    def count_lacking(self, feed: str) -> int:
        """Counted afresh, where `progress` keeps a running total."""
        offers, left = self.sources.offers(feed), self._left_behind.get(feed)
        if not (offers or left):
            return 0
        target, first = left[0] if left else 0, MAX_SEQUENCE if offers else 1
        for peer in offers:
            link = self._links[peer]
            target, first = max(target, link.clock[feed]), min(first, link.firsts.get(feed, 1))
        # What lies before the first entry on offer is not coming.
        lacking = target - max(self._holdings.head(feed).sequence, first - 1)
        return max(0, min(lacking, self._holdings.windows.get(feed, lacking)))

    def _tidy(self, *more: Iterator[str]) -> None:
        """Do a turn's share of what peers' comings and goings mean for the count."""
        self._untidy += more
        left = MAX_UNCOUNTED
        while self._untidy and left:
            feeds = list(islice(self._untidy[0], left))
            self._changed |= dict.fromkeys(feeds)
            if left := left - len(feeds):
                self._untidy.popleft()
        self._limit_uncounted()

    def _leave_behind(self, link: Link, offered: list[str], *, is_trusted: bool) -> Iterator[str]:
        for feed in offered:
            offer = (link.clock[feed], link.peer)
            is_wanted = feed in self._holdings.wanted
            if is_trusted and is_wanted and offer[0] > self._holdings.head(feed).sequence:
                self._left_behind[feed] = max(offer, self._left_behind.get(feed, offer))
            yield feed

    def _take_back(self, peer: str) -> Iterator[str]:
        for feed in [feed for feed, left in self._left_behind.items() if left[1] == peer]:
            self._left_behind.pop(feed, None)
            yield feed

    def _limit_uncounted(self) -> None:
        if len(self._changed) > MAX_UNCOUNTED:
            self._count_changed()

    def _count_changed(self) -> None:
        for feed in self._changed:
            self._lacking_in_all -= self._lacking.get(feed, 0)
            if lacking := self.count_lacking(feed):
                self._lacking[feed] = lacking
                self._lacking_in_all += lacking
            else:
                self._lacking.discard(feed)
        self._changed.clear()

    def _lead(self, peer: str, feed: str) -> int:
        lead = self._links[peer].clock[feed] - self._holdings.head(feed).sequence
        return min(lead, self._holdings.windows.get(feed, lead))

    def _fetches(self, feed: str) -> bool:
        return feed in self._holdings.wanted and not self.paused

    def _can_supply(self, link: Link, feed: str) -> bool:
        ours, first = self._holdings.head(feed).sequence, link.firsts.get(feed, 1)
        if link.clock.get(feed, DECLINED) < max(ours + 1, first):
            return False
        return first <= ours + 1 or self._holdings.may_skip(feed, link.restarts)

    def _review_skip(self, link: Link, feed: str) -> None:
        """A peer starts beyond our end only if it is asked to, or if we have a window."""
        holdings = self._holdings
        is_beyond = link.firsts.get(feed, 1) > holdings.head(feed).sequence + 1
        if not (is_beyond and feed in holdings.wanted and self._can_supply(link, feed)):
            link.skips.pop(feed, None)
            link.restarts.pop(feed, None)
        elif feed not in link.skips and feed not in holdings.windows:
            link.skips[feed] = None
            self._outbox.queue_note(link, feed)

    def _is_gap(self, link: Link, feed: str) -> bool:
        return (
            feed in self._holdings.wanted
            and link.clock.get(feed, DECLINED) > self._holdings.head(feed).sequence
            and not self._can_supply(link, feed)
        )

    def _consider_everyone(self, feed: str, now: float) -> None:
        for link in self._audience.of(feed):
            if link.opened and not link.ended:
                self.consider(link, feed, now)
