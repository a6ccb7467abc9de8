"""Holds publishing while our own feed may be longer elsewhere, since signing would fork it."""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import filterfalse

from ebt_node.errors import PublishRefusedError
from ebt_node.node.feeds import hold_refusals
from ebt_node.node.feeds.events import Dropped, Forked, Stored
from ebt_node.node.feeds.holds import Holds
from ebt_node.node.feeds.witnesses import Witnesses
from ebt_node.node.runtime import Alarm, Pace, Signal, log, now
from ebt_node.replication.link import Link
from ebt_node.replication.state import EbtState, OwnClaims
from ebt_node.storage.feeds import publish_locks
from ebt_node.storage.feeds.publish_locks import HoldReason, PublishLock
from ebt_node.storage.feeds.watermark import Watermark
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.keys import ids

# How long a publish waits while a peer claims more of our feed. Anyone can make such a claim.
CLAIM_SECONDS = 5.0
MAX_ECHOES = 1_000
MAX_HOLDS_NAMED = 5
# How many holds are looked at before the rest of the node gets a turn.
HOLDS_A_TURN = 250

_MORE = "publishing is held for {more:,} more of your logs; see `ebt-node explain me --log NAME`"


class ForkGuard:
    """Places a hold on each own feed that must not be signed, and lifts it once peers confirm it.

    Whoever signs calls `wait_until_signable` first. docs/guides/safety.md gives the rules.
    A hold is looked at again only when something that bears on it has changed.

    A claim of 0, a refusal and silence confirm nothing, nor does what a peer said before the hold.
    Witnesses need not be connected at the same time.
    """

    def __init__(
        self,
        ebt: EbtState,
        ask_again: Callable[[str], set[str]],
        changed: Signal,
        witnesses: Witnesses,
        forks: Mapping[str, int],
        holds: Holds,
        watermark: Watermark,
    ) -> None:
        """`ask_again` has peers restate what they hold of a feed, and returns those yet to do so.

        `changed` fires after each step of the EBT machine.
        """
        self._ebt = ebt
        self._ask_again = ask_again
        self._forks = forks
        self._own_id = ebt.holdings.own_id
        self._changed = changed
        # The own feeds that have been signed here since the node started.
        self._signed: set[str] = set()
        self._repairs = 0
        self._witnesses = witnesses
        self._holds = holds.by_feed
        self._hold_writer = holds
        # The witnesses that we did not shun when `review_witnesses` last looked.
        self._awaited = self._unshunned()
        # The holds that peers may have confirmed since they were last looked at.
        self._due = self._confirmed()
        # More were due than one turn could take, and the alarm is set for the rest.
        self._has_leftovers = False
        self._alarm = Alarm(self._on_alarm)
        # How long each own feed has been at most, while this node has run.
        heads, own_feeds = ebt.holdings.heads, ebt.holdings.feeds_of(self._own_id)
        self._reached = {feed: heads[feed].sequence for feed in own_feeds if feed in heads}
        self._watermark = watermark

    def start(self) -> None:
        """A hold may have waited only for a peer that is no longer dialled."""
        self._review_due()

    def is_held(self, feed: str) -> bool:
        return feed in self._holds

    def trusting(self, peer: str) -> AbstractContextManager[None]:
        """Meanwhile the owner is syncing with this peer, so its word about our feeds counts."""
        return self._witnesses.visiting(peer)

    def warnings(self) -> list[str]:
        return self._describe(self._holds)

    def refusal(self, feed: str) -> str | None:
        """Why a feed must not be signed now, in words for the owner."""
        for key in self._guards_of(feed):
            if (held := self._holds.get(key)) is not None:
                known, unheard = max([held.floor, *self._claims(key).values()]), self._unheard(held)
                return hold_refusals.refusal(key, held.kind, self._head(key), known, unheard)
        return None

    async def wait_until_signable(
        self, feed: str, *, force: bool, with_main: bool = False
    ) -> dict[str, HoldReason]:
        """Return once `feed` may be signed, or raise. The caller must then queue it at once.

        Returns the holds that `force` overrides, to pass to `signed` if that succeeds.
        """
        if not force and self._is_claimed(feed):
            await self._changed.within(CLAIM_SECONDS, lambda: not self._is_claimed(feed))
        if self._repairs:
            await self._changed.until(lambda: not self._repairs)
        if not self._holds:
            return {}
        if self._due:
            self._review(self._due.keys() & {self._own_id, feed})
        guards = [self._own_id, feed] if with_main else self._guards_of(feed)
        held = {key: self._holds[key].kind for key in guards if key in self._holds}
        if held and not force:
            raise PublishRefusedError(self.refusal(next(iter(held))))
        return held

    def signed(self, feed: str, overridden: dict[str, HoldReason]) -> None:
        """The feed has been signed, which ends the holds that the owner overrode."""
        self._signed.add(feed)
        for key, kind in overridden.items():
            if key in self._holds and self._holds[key].kind is kind:
                self._hold_writer.put(key, None)
        self._hold_writer.save()

    async def level_with(self, peer: str) -> None:
        """A sync has ended, so a peer that said nothing of an own feed has none of it."""
        link, pace = self._ebt.links.get(peer), Pace()
        stated = link.clock if link is not None and link.heard else ()
        for feed in list(self._holds) if peer in self._awaited else ():
            if (held := self._holds.get(feed)) and peer not in held.heard and feed not in stated:
                self._hold_writer.put(feed, held._replace(heard=(*held.heard, peer)))
                self._due[feed] = None
            if pace.is_due():
                self._hold_writer.save()
                await pace.pause()
        self._review_due()
        await self._changed.until(lambda: not self._has_leftovers)

    def place(self, feed: str, kind: HoldReason, floor: int = 0) -> None:
        """Hold a feed. `floor` is a sequence that it is known to have reached."""
        self._place_all([feed], kind, floor)

    def found_behind(self, feed: str, kind: HoldReason, floor: int) -> None:
        """The key has signed more than we had. If that is so of the main feed, it may be of all."""
        all_behind = feed == self._own_id and feed not in self._holds
        self.place(feed, kind, floor)
        if all_behind:
            own_logs = self._ebt.holdings.feeds_of(feed)[1:]
            self._place_all(filter(self._head, own_logs), HoldReason.BEHIND)

    @contextmanager
    def repairing(self) -> Iterator[None]:
        """Nothing is signed meanwhile, since it could land on a head that has just been cut."""
        self._repairs += 1
        try:
            yield
        finally:
            self._repairs -= 1
            self._changed.notify()

    def on_stored(self, event: Stored) -> None:
        for run in event.runs:
            if not run.feed.startswith(self._own_id):
                continue
            if run.diverges and run.feed not in self._forks:
                self.place(run.feed, HoldReason.ELSEWHERE)
            if run.is_past or not (run.added or run.skipped):
                continue
            if not event.signed_here:
                self._on_received(run)
            self._reached[run.feed] = max(run.head.sequence, self._reached.get(run.feed, 0))
            self._watermark.move(run.feed, run.head.sequence)
            if run.feed in self._holds:
                self._due[run.feed] = None
            if run.indexed.pubs and run.feed == self._own_id:
                self._witnesses.add_pubs(run.indexed.pubs)
                self.review_witnesses()
        self._hold_writer.retry()
        if self._due:
            self._review_due()

    def on_dropped(self, event: Dropped) -> None:
        """Only a repair shortens an own feed. A trim leaves its head as it is."""
        for feed, had, head, *_ in event.feeds:
            if ids.author_of(feed) == self._own_id:
                if had > head.sequence:
                    self.place(feed, HoldReason.BEHIND, had)
                self._watermark.move(feed, self._head(feed))

    def on_forked(self, event: Forked) -> None:
        if event.feed.startswith(self._own_id):
            self.place(event.feed, HoldReason.FORKED)

    def set_dialled(self, peer: str, dialled: bool) -> None:
        """The owner has added a peer to those that are dialled, or taken one away."""
        self._witnesses.set_dialled(peer, dialled)
        self.review_witnesses()

    def review_witnesses(self) -> None:
        """The witnesses may have changed, or we may have begun or ceased to shun one."""
        if (awaited := self._unshunned()) != self._awaited:
            self._awaited = awaited
            self._due = dict.fromkeys(self._holds)
            self._review_due()

    def review_claims(self, claims: OwnClaims) -> None:
        """Peers have spoken of own feeds.

        No delivery will prove a claim that is out of reach, so it counts if its peer is trusted.
        """
        for (peer, feed), claim in claims.out_of_reach.items():
            if self._witnesses.is_trusted(peer) and feed not in self._forks:
                self.found_behind(feed, HoldReason.BEHIND, claim)
        if self._holds:
            self._hear(claims)
        if self._due:
            self._review_due()
        self._changed.notify()

    def close(self) -> None:
        self._alarm.stop()

    def _hear(self, claims: OwnClaims) -> None:
        if claims.has_lost_peer:
            self._due |= self._confirmed()
        for peer in claims.heard | claims.restated:
            if (link := self._ebt.links.get(peer)) is None or not link.heard:
                continue
            if peer in claims.heard:
                is_witness = peer in self._witnesses.everyone
                feeds = [feed for feed in self._holds if is_witness or feed in link.clock]
            else:
                feeds = list(claims.restated[peer])
            for feed in feeds:
                self._note_claim(link, feed)

    def _confirmed(self) -> dict[str, None]:
        """The holds that may wait only for a peer that claims more, or for a witness."""
        return {feed: None for feed, held in self._holds.items() if held.confirmed}

    def _note_claim(self, link: Link, feed: str) -> None:
        """Do what cannot wait for the hold's turn.

        By then a peer that had none of the feed may have got our copy, or a sync may have ended.
        """
        if (held := self._holds.get(feed)) is not None and held.kind is HoldReason.BEHIND:
            self._due[feed] = None
            claim = link.clock.get(feed)
            if claim == 0 or (claim and link.peer in held.echoes):
                self._hold_writer.put(feed, self._with_echoes(feed, held, {link.peer: claim}))
            if claim is not None and feed not in link.told:
                self._ask_again(feed)

    def _place_all(self, feeds: Iterable[str], kind: HoldReason, floor: int = 0) -> None:
        news = []
        for feed in filter(publish_locks.applies_to, feeds):
            before = self._holds.get(feed)
            held = before or PublishLock(kind)
            if held.kind is HoldReason.BEHIND or kind is HoldReason.FORKED:
                held = held._replace(kind=kind)
            if floor > held.floor:  # Whoever confirmed it has been proved wrong.
                held = held._replace(floor=floor, confirmed=False)
            if held.kind is HoldReason.BEHIND:
                self._due[feed] = None
                if self._ebt.links:
                    held = self._with_echoes(feed, held, self._claims(feed))
                    self._ask_again(feed)
            self._hold_writer.put(feed, held)
            if before is None or before.kind is not held.kind:
                news.append(feed)
        for warning in self._describe(news):
            log.warning("%s", warning)
        if self._due:
            self._alarm.set(now())
        self._hold_writer.save()

    def _describe(self, feeds: Collection[str]) -> list[str]:
        """The main feed comes first, and then the logs that only the owner can release."""

        def rank(feed: str) -> tuple[bool, bool]:
            return feed != self._own_id, self._holds[feed].kind is HoldReason.BEHIND

        named = heapq.nsmallest(MAX_HOLDS_NAMED, feeds, key=rank)
        warnings = list(dict.fromkeys(f"publishing is held: {self.refusal(one)}" for one in named))
        if more := len(feeds) - len(named):
            return [*warnings, _MORE.format(more=more)]
        return warnings

    def _guards_of(self, feed: str) -> list[str]:
        """The feeds whose holds stop `feed`. A log's first block signs the main feed too."""
        main = self._holds.get(self._own_id)
        if self._head(feed) and (main is None or main.kind is HoldReason.BEHIND):
            return [feed]
        return [self._own_id, feed]

    def _head(self, feed: str) -> int:
        return self._ebt.holdings.head(feed).sequence

    def _claims(self, feed: str) -> dict[str, int]:
        links = self._ebt.links.items()
        return {peer: link.clock[feed] for peer, link in links if link.heard and feed in link.clock}

    def _is_claimed(self, feed: str) -> bool:
        sources = self._ebt.fetching.sources
        offers = *sources.offers(self._own_id), *sources.offers(feed)
        return bool(offers) and any(peer not in sources.suspects for peer in offers)

    def _on_received(self, appended: Appended) -> None:
        """Our own key signed this, and not here."""
        feed = appended.feed
        # A peer that has begun to deliver is believed about the rest, even if it then leaves.
        source = self._ebt.fetching.sources.of(feed)
        floor = self._claims(feed).get(source or "", 0)
        self.found_behind(
            feed,
            HoldReason.ELSEWHERE if self._is_new(appended, source) else HoldReason.BEHIND,
            floor,
        )
        self._place_all(filterfalse(self._head, appended.indexed.logs), HoldReason.BEHIND)

    def _is_new(self, appended: Appended, source: str | None) -> bool:
        """Whether another device has signed this while we ran, and not we before a loss.

        The order of events shows that, where timestamps would depend on two clocks: it follows
        what was signed here, or its source lacked it when we first spoke.
        """
        feed, last = appended.feed, appended.head.sequence
        if feed in self._holds or last <= self._reached.get(feed, 0):
            return False
        link = self._ebt.links.get(source or "")
        return feed in self._signed or (
            link is not None and link.first_claims.get(feed, last) < last
        )

    def _unshunned(self) -> list[str]:
        return list(filterfalse(self._ebt.holdings.is_shunned, self._witnesses.everyone))

    def _unheard(self, held: PublishLock) -> list[str]:
        """Not from `_awaited`, since the run that is being reported may have unblocked one."""
        return [peer for peer in self._unshunned() if peer not in held.heard]

    def _on_alarm(self) -> None:
        self._has_leftovers = False
        self._review_due()
        self._changed.notify()

    def _review_due(self) -> None:
        """Once holds are left over, only the alarm goes on, or the steps of a turn would add up."""
        if not self._has_leftovers:
            count = min(len(self._due), self._ebt.slice_of(HOLDS_A_TURN))
            self._review([self._due.popitem()[0] for _ in range(count)])
            if self._due:
                self._has_leftovers = True
                self._alarm.set(now())
        self._hold_writer.save()

    def _review(self, feeds: Iterable[str]) -> None:
        for feed in feeds:
            if (held := self._holds.get(feed)) is not None and held.kind is HoldReason.BEHIND:
                self._release_if_confirmed(feed, held)
        self._hold_writer.save()

    def _release_if_confirmed(self, feed: str, held: PublishLock) -> None:
        # With no peer there is no news, and only the loss of a witness can end a hold.
        claims = self._claims(feed)
        held = self._with_news(feed, held, claims) if self._ebt.links else held
        longest = max([held.floor, *claims.values()])
        if held.confirmed and self._head(feed) >= longest and not self._unheard(held):
            if feed == self._own_id or len(self._holds) <= MAX_HOLDS_NAMED:
                log.info("peers have confirmed the head of %s, so it may be signed again", feed)
            self._hold_writer.put(feed, None)
        else:
            self._hold_writer.put(feed, held)

    def _with_echoes(self, feed: str, held: PublishLock, claims: Mapping[str, int]) -> PublishLock:
        """A peer that had none of the feed has only what we sent it, and so confirms nothing."""
        head, empty = self._head(feed), [peer for peer, claim in claims.items() if claim == 0]
        echoes = {peer: None for peer in (*held.echoes, *empty) if claims.get(peer, 0) <= head}
        return held._replace(echoes=tuple(echoes)[:MAX_ECHOES])

    def _with_news(self, feed: str, held: PublishLock, claims: Mapping[str, int]) -> PublishLock:
        """The hold, with what the connected peers say of the feed."""
        ebt, head, held = self._ebt, self._head(feed), self._with_echoes(feed, held, claims)
        unsure = self._ask_again(feed)
        level = {peer for peer, claim in claims.items() if claim <= head} - unsure
        confirms = head >= held.floor and any(claims[p] > 0 for p in level.difference(held.echoes))
        if not ids.is_main_feed(feed):  # A classic peer carries none.
            level |= {peer for peer, link in ebt.links.items() if link.heard and not link.native}
        level = level.difference(held.heard)
        return held._replace(
            confirmed=held.confirmed or confirms,
            heard=(*held.heard, *(peer for peer in self._witnesses.everyone if peer in level)),
        )
