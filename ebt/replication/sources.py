"""Chooses the one peer that pushes each feed to us: EBT's policy over the Plumtree engine.

A feed's eager link is its *source*. A feed is missing while any peer *offers* more than we hold.
A claim alone wins nothing: the source keeps the feed until its own timer for that feed runs out.
An offer's rank counts its stalls, and each stall doubles the wait before it is tried again.
Anyone can make new keys, so an author, or a peer that has delivered, is asked before a stranger.
A source that is delivering other feeds has not stalled: it gives way only to a peer that owes us
fewer feeds, which spreads a long sync over all who can serve it.
A source that delivers, but slowly, gives way to a peer that beats it in a trial (`trials.py`).
A feed that its source alone offers has no timer until a rival comes (`sole_offers.py`).
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from math import inf

from ebt_node.netproto.ebt.frames import Run
from ebt_node.plumtree import Missing, Plumtree
from ebt_node.replication.intake import Intake
from ebt_node.replication.settings import Settings
from ebt_node.replication.sole_offers import SoleOffers
from ebt_node.replication.trials import Trials

MAX_DOUBLINGS = 4
# A busy source gets one more timeout for each so many feeds that it owes, to spare the timers.
FEEDS_PER_TIMEOUT = 1000
# More timers than this that have run out wait for the next call.
TIMERS_A_TURN = 1000


class Sources:
    """Keeps each feed's offers, its source, and the timer that replaces a source which stalls."""

    def __init__(
        self, settings: Settings, tell: Callable[[str, str], None], lead: Callable[[str, str], int]
    ) -> None:
        """`tell(peer, feed)` is called whenever the answer of `asks` changes.

        `lead(peer, feed)` is how many messages a peer's offer has beyond ours.
        """
        self._settings = settings
        self._tell = tell
        self._lead = lead
        self._trials = Trials(settings.timeout, tell, self._idle_rivals, self._lead_of_rival)
        self._tree: Plumtree[str, str, None] = Plumtree()
        self._sole = SoleOffers(settings.timeout)
        # Each peer's offers in the tree, which has all but the sole ones.
        self._offer_counts: Counter[str] = Counter()
        # Peers that stalled and have not delivered since. Their new offers start one rank down.
        self.suspects: set[str] = set()
        # Those of them that stalled on no feed in particular, so that any delivery clears them.
        self._silent: set[str] = set()
        # The tree's feeds whose source has offered more than we hold, and how many each peer owes.
        self._debtors: dict[str, str] = {}
        self._debts: Counter[str] = Counter()
        self._delivered_at: dict[str, float] = {}
        # The peers that have delivered, or that write a feed which we fetch.
        self._proven: set[str] = set()

    def of(self, feed: str) -> str | None:
        for source in self._tree.eager(feed):
            return source
        return None

    def asks(self, feed: str, peer: str) -> bool:
        """Whether we want the peer to push the feed, as its source or in a trial."""
        return peer in self._tree.eager(feed) or peer == self._trials.challenger(feed)

    def offers(self, feed: str) -> Collection[str]:
        if self._sole.by_peer:
            for source in self._tree.eager(feed):
                if feed in self._sole.by_peer.get(source, ()):
                    return (source,)
        missing = self._tree.missing(feed, None)
        return missing.announcers if missing else ()

    def offers_anything(self, peer: str) -> bool:
        return peer in self._sole.by_peer or self._offer_counts.get(peer, 0) > 0

    def feeds_owed(self, peer: str) -> int:
        """Of how many feeds the peer is the source, and has offered more than we hold."""
        return self._debts[peer] + len(self._sole.of(peer))

    def is_idle(self) -> bool:
        return not (self._sole.by_peer or self._tree.all_missing())

    def offered_by(self, peer: str) -> list[str]:
        missing = self._tree.all_missing() if self._offer_counts[peer] else ()
        return [*self._sole.of(peer), *(feed for feed, _ in missing if peer in self.offers(feed))]

    def feeds_in_use(self) -> list[str]:
        return self._tree.keys()

    def adopt(self, feed: str, peer: str) -> None:
        """Give a feed that has no source one, so that its next message needs no round trip."""
        if not self._tree.eager(feed):
            self._tree.graft(feed, peer)

    def offer(self, feed: str, peer: str, now: float, *, from_author: bool, is_own: bool) -> None:
        """A claim to more of an own feed holds up publishing, so that is always timed by itself."""
        offers = self.offers(feed)
        if peer in offers:
            return
        if from_author:
            self._proven.add(peer)
        source = self.of(feed)
        if not (offers or is_own or self._trials.challenger(feed)) and source in (None, peer):
            if source is None and self._tree.graft(feed, peer):
                self._tell(peer, feed)
            self._sole.add(feed, peer, now)
            return
        if source is not None and feed in self._sole.of(source):
            self._announce(feed, source, self._sole.deadline_of(source))
            self._sole.remove(feed, source)
        missing = self._announce(feed, peer, inf)
        outranks = source not in self._proven and peer not in self.suspects
        if from_author and (outranks or source not in missing.announcers):
            self._switch(feed, peer, now)  # Nobody has a message before its author.
        else:
            self._review(feed, now, restart=peer == source)

    def retract(self, feed: str, peer: str, now: float) -> None:
        """The peer has nothing more for us. It stays the source, if it is."""
        if not self._sole.remove(feed, peer) and peer in self.offers(feed):
            self._offer_counts[peer] -= 1
            self._tree.retract(feed, None, peer)
            if not self._has_rival(feed):
                self._trials.stop_measuring(feed)
            self._review(feed, now, restart=peer == self.of(feed))

    def pass_on(self, feed: str, peer: str, now: float) -> None:
        """If this is the source, and another peer has an offer, ask that one instead."""
        if peer == self.of(feed):
            self._switch_to_next(feed, now)

    def dismiss(self, feed: str, peer: str, now: float) -> None:
        """The peer cannot supply this feed at all."""
        if peer == self._trials.challenger(feed):
            self._trials.cancel(feed)
        was_source = self._tree.remove(feed, peer)
        self.retract(feed, peer, now)
        if was_source:
            self._review(feed, now, restart=False)

    def release(self, feed: str) -> None:
        """We no longer fetch this feed."""
        for peer in self._tree.eager(feed):
            self._sole.remove(feed, peer)
        self._offer_counts.subtract(list(self.offers(feed)))
        self._tree.arrived(feed, None)
        self._account(feed)
        self._end_trial(feed)
        if (source := self.of(feed)) is not None:
            self._tree.remove(feed, source)
            self._tell(source, feed)

    def remove_peer(self, peer: str, now: float, among: Collection[str] | None) -> None:
        """If it is known to be the source of no feeds but those `among`, only they are searched."""
        self._offer_counts.pop(peer, None)
        self._acquit(peer)
        self._sole.remove_peer(peer)
        self._trials.remove_peer(peer)
        orphaned = self._tree.remove_peer(peer, among)
        for feed in orphaned if self._debtors or self._tree.all_missing() else ():
            if feed in self._debtors or self._tree.missing(feed, None):
                self._review(feed, now, restart=False)
        for feed in self._trials.feeds_measured():
            if not self._has_rival(feed):
                self._trials.stop_measuring(feed)
        self._debts.pop(peer, None)
        self._delivered_at.pop(peer, None)
        self._proven.discard(peer)

    def progressed(self, peer: str, run: Run, now: float, *, disk_is_idle: bool) -> None:
        """A run is stored. `disk_is_idle` if no other run of its feed waits to be."""
        feed = run.feed
        self._delivered_at[peer] = now
        self._proven.add(peer)
        self._sole.restart(peer, now)
        if peer in self.suspects and (peer in self._silent or not self.offers_anything(peer)):
            self._acquit(peer)
        is_contested = self._has_rival(feed) or peer == self._trials.challenger(feed)
        if is_contested and self._trials.stored(peer, run, now, disk_is_idle=disk_is_idle):
            self._switch(feed, peer, now)
            self._trials.reward(peer, feed, now)
        missing = self._tree.missing(feed, None)
        if missing is None:
            return
        if missing.announcers.get(peer):
            self._acquit(peer)
            self._tree.announce(feed, None, peer, now, rank=0)
        self._tree.progressed(feed, None, now + self._patience(feed, missing))

    def duplicated(self, peer: str, run: Run, reached: int, now: float) -> None:
        """A run brought nothing new, since the feed had `reached` its end or more."""
        self._trials.duplicated(peer, run, reached, now)

    def on_timer(self, now: float, intake: Intake) -> None:
        """While a run is being stored the delay is ours, and the timer starts again."""
        for feed, _ in list(islice(self._tree.overdue(now), TIMERS_A_TURN)):
            if intake.has_feed(feed):
                self._review(feed, now, restart=True)
            else:
                self._give_up_on_source(feed, now)
        for peer in self._sole.overdue(now):
            if intake.has_sender(peer):
                self._sole.restart(peer, now)
            elif peer not in self.suspects:
                self.suspects.add(peer)
                self._silent.add(peer)
        self._trials.on_timer(now)

    def next_deadline(self) -> float | None:
        stall_at = self._tree.next_deadline()
        deadline = min(self._trials.next_deadline(), self._sole.next_deadline())
        if stall_at is not None and stall_at < deadline:
            return stall_at
        return None if deadline == inf else deadline

    def _announce(self, feed: str, peer: str, deadline: float) -> Missing[str]:
        self._offer_counts[peer] += 1
        return self._tree.announce(feed, None, peer, deadline, int(peer in self.suspects))

    def _acquit(self, peer: str) -> None:
        self.suspects.discard(peer)
        self._silent.discard(peer)

    def _has_rival(self, feed: str) -> bool:
        """Whether a peer other than the source offers the feed."""
        missing = self._tree.missing(feed, None)
        if missing is None:
            return False
        return len(missing.announcers) > 1 or self.of(feed) not in missing.announcers

    def _idle_rivals(self, feed: str) -> Iterator[str]:
        """A peer that is busy with other feeds for us could not show its speed."""
        return (
            peer for peer in self.offers(feed) if not self.feeds_owed(peer) or peer in self.suspects
        )

    def _lead_of_rival(self, peer: str, feed: str) -> int:
        is_rival = peer in self.offers(feed) and peer != self.of(feed)
        return self._lead(peer, feed) if is_rival else 0

    def _end_trial(self, feed: str) -> None:
        if (challenger := self._trials.challenger(feed)) is not None:
            self._trials.cancel(feed)
            self._tell(challenger, feed)
        self._trials.stop_measuring(feed)

    def _give_up_on_source(self, feed: str, now: float) -> None:
        """The feed's timer ran out. With no other offer, the source stays, one rank down."""
        source = self.of(feed)
        missing = self._tree.missing(feed, None)
        if missing is not None and source is not None and source in missing.announcers:
            if self._share_out(feed, source, now):
                return
            self.suspects.add(source)
            self._silent.discard(source)
            self._tree.announce(feed, None, source, inf, missing.announcers[source] + 1)
            if len(missing.announcers) == 1:
                return
        self._switch_to_next(feed, now)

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
        """Count the feed as owed by its source, if that has offered more than we hold."""
        if (debtor := self._debtors.pop(feed, None)) is not None:
            self._debts[debtor] -= 1
        if (source := self.of(feed)) is not None and source in self.offers(feed):
            self._debtors[feed] = source
            self._debts[source] += 1

    def _share_out(self, feed: str, source: str, now: float) -> bool:
        """Move a busy source's feed to a peer that owes less, or else wait longer for it.

        False if the source has sent nothing at all, or if only suspects could help.
        """
        timeout, owed = self._settings.timeout, self.feeds_owed
        if now - self._delivered_at.get(source, -inf) >= timeout:
            return False
        others = (
            peer for peer in self.offers(feed) if peer != source and peer not in self.suspects
        )
        helper = min(others, key=owed, default=None)
        if helper is None:
            return False
        if owed(helper) < owed(source):
            self._switch(feed, helper, now)
        else:
            timeouts = min(1 + owed(source) // FEEDS_PER_TIMEOUT, 2**MAX_DOUBLINGS)
            self._tree.wait_until(feed, None, now + timeout * timeouts)
        return True

    def _patience(self, feed: str, missing: Missing[str]) -> float:
        """How long the source may send nothing of the feed before another peer is asked."""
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
        # A proven peer that has stalled gets every other turn, so strangers cannot crowd it out.
        stranger_stalled = any(peer in self.suspects for peer in besides - self._proven)
        if any(stranger_stalled or not ranks[peer] for peer in proven):
            besides |= ranks.keys() - self._proven
        peer = self._tree.next_announcer(feed, None, besides=besides)
        if peer is not None:
            self._switch(feed, peer, now)

    def _switch(self, feed: str, peer: str, now: float) -> None:
        is_pushing = peer == self._trials.challenger(feed)
        if is_pushing:
            self._trials.cancel(feed)
        if (old := self.of(feed)) is not None:
            self._tree.remove(feed, old)
            self._tell(old, feed)
        if self._tree.graft(feed, peer):
            if not is_pushing:  # Told again, it would repeat what is on its way.
                self._tell(peer, feed)
            self._review(feed, now, restart=True)


def _best_rank(ranks: Mapping[str, float], besides: str | None) -> float | None:
    """The lowest rank of the other offers. It stops at the first 0, so many cost no more."""
    best = None
    for peer, rank in ranks.items():
        if peer != besides and (best is None or rank < best):
            best = rank
            if not best:
                break
    return best
