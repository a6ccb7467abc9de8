"""Chooses the one peer that pushes each feed to us: EBT's policy over the Plumtree engine.

A feed's eager link is its *source*. A feed is missing while any peer *offers* more than we hold.
A claim alone wins nothing: the source keeps the feed until its own timer for that feed runs out.
An offer's rank counts its stalls, and each stall doubles the wait before it is tried again.
Keys cost nothing, so a peer that has never delivered is asked after an author, or one that has.
A source that is delivering other feeds has not stalled: it gives way only to a peer that owes us
fewer feeds, which spreads a long sync over all who can serve it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

from ebt_node.plumtree import Missing, Plumtree
from ebt_node.replication.settings import Settings

MAX_DOUBLINGS = 4
# A busy source gets one more timeout for each so many feeds that it owes, to spare the timers.
FEEDS_PER_TIMEOUT = 1000


class Sources:
    def __init__(self, settings: Settings, tell: Callable[[str, str], None]) -> None:
        """`tell(peer, feed)` is called when a peer becomes, or stops being, a feed's source."""
        self._settings = settings
        self._tell = tell
        self._tree: Plumtree[str, str, None] = Plumtree()
        self._offer_counts: Counter[str] = Counter()
        # Peers that stalled and have not made it good. Their new offers start one rank down.
        self.suspects: set[str] = set()
        # The feeds whose source has offered more than we hold, and how many each peer owes.
        self._debtors: dict[str, str] = {}
        self._debts: Counter[str] = Counter()
        self._delivered_at: dict[str, float] = {}
        # The peers that have delivered, or that write a feed which we fetch.
        self._proven: set[str] = set()

    def of(self, feed: str) -> str | None:
        return next(iter(self._tree.eager(feed)), None)

    def offers(self, feed: str) -> Collection[str]:
        missing = self._tree.missing(feed, None)
        return missing.announcers if missing else ()

    def offers_anything(self, peer: str) -> bool:
        return self._offer_counts[peer] > 0

    def is_idle(self) -> bool:
        return not self._tree.all_missing()

    def offered_by(self, peer: str) -> list[str]:
        missing = self._tree.all_missing() if self.offers_anything(peer) else ()
        return [feed for feed, _ in missing if peer in self.offers(feed)]

    def feeds_in_use(self) -> list[str]:
        return self._tree.keys()

    def adopt(self, feed: str, peer: str) -> None:
        """Give a feed that has no source one, so that its next message needs no round trip."""
        if not self._tree.eager(feed):
            self._tree.graft(feed, peer)

    def offer(self, feed: str, peer: str, now: float, *, from_author: bool) -> None:
        if peer in self.offers(feed):
            return
        self._offer_counts[peer] += 1
        missing = self._tree.announce(feed, None, peer, float("inf"), int(peer in self.suspects))
        source = self.of(feed)
        if from_author:
            self._proven.add(peer)
        outranks = source not in self._proven and peer not in self.suspects
        if from_author and (outranks or source not in missing.announcers):
            self._switch(feed, peer, now)  # Nobody can have it sooner.
        else:
            self._review(feed, now, restart=peer == source)

    def retract(self, feed: str, peer: str, now: float) -> None:
        """The peer has nothing more for us. It stays the source, if it is."""
        if peer in self.offers(feed):
            self._offer_counts[peer] -= 1
            self._tree.retract(feed, None, peer)
            self._review(feed, now, restart=peer == self.of(feed))

    def pass_on(self, feed: str, peer: str, now: float) -> None:
        """If this is the source, and another peer has an offer, ask that one instead."""
        if peer == self.of(feed):
            self._switch_to_next(feed, now)

    def dismiss(self, feed: str, peer: str, now: float) -> None:
        """The peer cannot supply this feed at all."""
        was_source = self._tree.remove(feed, peer)
        self.retract(feed, peer, now)
        if was_source:
            self._review(feed, now, restart=False)

    def release(self, feed: str) -> None:
        """We no longer fetch this feed."""
        self._offer_counts.subtract(list(self.offers(feed)))
        self._tree.arrived(feed, None)
        self._account(feed)
        if (source := self.of(feed)) is not None:
            self._tree.remove(feed, source)
            self._tell(source, feed)

    def remove_peer(self, peer: str, now: float) -> None:
        self._offer_counts.pop(peer, None)
        self.suspects.discard(peer)
        for feed in self._tree.remove_peer(peer):
            self._review(feed, now, restart=False)
        self._debts.pop(peer, None)
        self._delivered_at.pop(peer, None)
        self._proven.discard(peer)

    def progressed(self, feed: str, peer: str, now: float) -> None:
        self._delivered_at[peer] = now
        self._proven.add(peer)
        if not self.offers_anything(peer):
            self.suspects.discard(peer)
        missing = self._tree.missing(feed, None)
        if missing is None:
            return
        if missing.announcers.get(peer):
            self.suspects.discard(peer)
            self._tree.announce(feed, None, peer, now, rank=0)
        self._tree.progressed(feed, None, now + self._patience(feed, missing))

    def overdue(self, now: float) -> Iterator[str]:
        return (feed for feed, _ in self._tree.overdue(now))

    def wait_longer(self, feed: str, now: float) -> None:
        self._review(feed, now, restart=True)

    def give_up_on_source(self, feed: str, now: float) -> None:
        """The feed's timer ran out. With no other offer, the source stays, one rank down."""
        source = self.of(feed)
        missing = self._tree.missing(feed, None)
        if missing is not None and source is not None and source in missing.announcers:
            if self._share_out(feed, source, now):
                return
            self.suspects.add(source)
            self._tree.announce(feed, None, source, float("inf"), missing.announcers[source] + 1)
            if len(missing.announcers) == 1:
                return
        self._switch_to_next(feed, now)

    def next_deadline(self) -> float | None:
        deadline = self._tree.next_deadline()
        return None if deadline == float("inf") else deadline

    def _review(self, feed: str, now: float, *, restart: bool) -> None:
        """Set the feed's timer. Unless it `restart`s, it may only come sooner."""
        self._account(feed)
        missing = self._tree.missing(feed, None)
        if missing is None:
            return
        if self.of(feed) is None:
            self._switch_to_next(feed, now)
            return
        deadline = now + self._patience(feed, missing)
        if restart or missing.deadline is None or deadline < missing.deadline:
            self._tree.wait_until(feed, None, deadline)

    def _account(self, feed: str) -> None:
        if (debtor := self._debtors.pop(feed, None)) is not None:
            self._debts[debtor] -= 1
        if (source := self.of(feed)) is not None and source in self.offers(feed):
            self._debtors[feed] = source
            self._debts[source] += 1

    def _share_out(self, feed: str, source: str, now: float) -> bool:
        """False if the source is not merely busy, or if no peer in good standing could help."""
        timeout, debts = self._settings.timeout, self._debts
        if now - self._delivered_at.get(source, float("-inf")) >= timeout:
            return False
        others = (
            peer for peer in self.offers(feed) if peer != source and peer not in self.suspects
        )
        helper = min(others, key=debts.__getitem__, default=None)
        if helper is None:
            return False
        if debts[helper] < debts[source]:
            self._switch(feed, helper, now)
        else:
            timeouts = min(1 + debts[source] // FEEDS_PER_TIMEOUT, 2**MAX_DOUBLINGS)
            self._tree.wait_until(feed, None, now + timeout * timeouts)
        return True

    def _patience(self, feed: str, missing: Missing[str]) -> float:
        source, ranks = self.of(feed), missing.announcers
        best = _best_rank(ranks, besides=source)
        if best is None:
            return self._settings.timeout
        if source is None or best < ranks.get(source, 1):
            return self._settings.grace
        return float(self._settings.timeout * 2 ** min(best, MAX_DOUBLINGS))

    def _switch_to_next(self, feed: str, now: float) -> None:
        missing, besides = self._tree.missing(feed, None), set(self._tree.eager(feed))
        ranks = missing.announcers if missing else {}
        proven = (self._proven & ranks.keys()) - besides
        # One that has stalled gets every other turn, and so never waits for a whole crowd.
        stranger_stalled = any(peer in self.suspects for peer in besides - self._proven)
        if any(stranger_stalled or not ranks[peer] for peer in proven):
            besides |= ranks.keys() - self._proven
        peer = self._tree.next_announcer(feed, None, besides=besides)
        if peer is not None:
            self._switch(feed, peer, now)

    def _switch(self, feed: str, peer: str, now: float) -> None:
        if (old := self.of(feed)) is not None:
            self._tree.remove(feed, old)
            self._tell(old, feed)
        if self._tree.graft(feed, peer):
            self._tell(peer, feed)
            self._review(feed, now, restart=True)


def _best_rank(ranks: Mapping[str, float], besides: str | None) -> float | None:
    """Stops at the first peer in good standing, so many offers cost no more than a few."""
    best = None
    for peer, rank in ranks.items():
        if peer != besides and (best is None or rank < best):
            best = rank
            if not best:
                break
    return best
