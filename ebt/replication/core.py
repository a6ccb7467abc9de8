"""The EBT state machine. The live node, the simulator and the `Replicator` facade all drive it.

The rules that it keeps:
- A note or a run never mentions a sequence that the driver has not reported as stored.
- A feed has at most one source (`sources.py`), and is pushed only on request (`outbox.py`).
- Whoever sends -1 forgets the feed on that link, and so names it again when it next shares it.
  A -1 is therefore never answered. One from an earlier connection is only presumed to hold.
- The side that answered the dial speaks first. It offers a leaf only a few feeds (`leaves.py`).
- No call writes more than a frame of notes, so a large clock leaves a frame at a time.

After any call, the driver serves each peer of `take_woken` with `take_frames`, `take_reads` and
`sending`, carries out `take_requests`, and sets one timer for `next_deadline`.
"""

from collections.abc import Callable, Iterable, Mapping

from ebt_node.errors import ProtocolError
from ebt_node.netproto.ebt.frames import HEAD_BYTES, Digest, Frame, Level, Note, Notes, Probe, Run
from ebt_node.replication import leaves
from ebt_node.replication.holdings import Holdings
from ebt_node.replication.link import DECLINED, OTHER_BRANCH, Link
from ebt_node.replication.note_writer import NoteWriter
from ebt_node.replication.outbox import Read
from ebt_node.replication.settings import Settings
from ebt_node.replication.state import EbtState, OwnClaims
from ebt_node.replication.tables import FeedMap, FeedNumbers, FeedSet
from ebt_node.replication.tails import Backfill, Gap
from ebt_node.storage.formats.records import Head

MAX_SHORTFALLS_NAMED = 16
MAX_PAST_CLAIMANTS = 64


class Ebt(EbtState):
    """Takes every input, and changes `EbtState` by it."""

    def __init__(
        self,
        own_id: str,
        heads: Mapping[str, Head],
        settings: Settings,
        author_of: Callable[[str], str] = str,
    ) -> None:
        """A feed whose author is not itself is a named log, which only native links carry."""
        super().__init__(Holdings(own_id, heads, author_of, settings.serve_unwanted), settings)
        self._settings = settings
        self._notes = NoteWriter(self, settings)
        # The links whose probe waits for an answer.
        self._probed: dict[str, Link] = {}
        # The `first_claims` of the peers that left last.
        self._past_claims: dict[str, dict[str, int]] = {}
        self._own_claims = OwnClaims()

    # What the owner decides.

    def want(self, feed: str, now: float, *, priority: int = 0, keep: int = 0) -> None:
        holdings = self.holdings
        is_new = feed not in holdings.wanted or holdings.windows.get(feed, 0) != keep
        holdings.want(feed, priority)
        if is_new:
            holdings.windows.pop(feed, None)
            if keep:
                holdings.windows[feed] = keep
            self._reshare(feed, now)

    def unwant(self, feed: str, now: float) -> None:
        if self.holdings.wanted.discard(feed):
            self.holdings.windows.pop(feed, None)
            self.fetching.release(feed)
            self._reshare(feed, now)

    def set_floor(self, feed: str, floor: int) -> None:
        """The entries of a log before `floor` are not wanted back."""
        before = self.holdings.floors.pop(feed, 1)
        if floor > 1:
            self.holdings.floors[feed] = floor
        if floor < before:
            self._review_tails(feed)

    def reconsider_gaps(self, feed: str) -> None:
        """The driver has learnt something that may change what it `decided`."""
        for link in self.audience.of(feed):
            if feed in link.gaps:
                self.tails.review(link, feed)

    def block(self, author: str, peer: str, blocking: bool, now: float) -> None:
        if author == peer or not self.holdings.set_block(author, peer, blocking):
            return
        link = self.links.get(peer)
        if author == self.holdings.own_id:
            if link is not None and blocking:
                self._end(link, "we block this peer", now)
            for feed in self.holdings.feeds_of(peer):
                self.fetching.release(feed)
                self._reshare(feed, now)
        elif link is not None:
            for feed in self.holdings.feeds_of(author):
                self._reshare(feed, now, link)

    def withhold(self, author: str, withholding: bool, now: float) -> None:
        """Stop serving an author's feeds to anyone but the author, or serve them again."""
        if (author in self.holdings.withheld) != withholding:
            self.holdings.withheld ^= {author}
            for feed in self.holdings.feeds_of(author):
                self._reshare(feed, now)

    def refuse(self, peer: str, feed: str, cause: str, now: float) -> None:
        """Stop one feed on one link: the peer's copy is bad, or ours cannot be read."""
        if (link := self.links.get(peer)) is not None:
            link.refused[feed] = cause
            self._reshare(feed, now, link)

    def readmit(self, link: Link, feed: str) -> None:
        """Undo a refusal. Call it before the peer's note on that feed is passed in."""
        link.refused.pop(feed, None)

    def pause(self, cause: str) -> None:
        """Ask no peer for anything, since it could not be stored."""
        self.pause_cause = cause
        self.fetching.pause()

    def resume(self, now: float) -> None:
        self.pause_cause = None
        self.fetching.resume(now)
        self.tails.resume()

    def ask_again(self, feed: str) -> set[str]:
        """Have peers restate what we only remember them to hold. Returns those yet to do so."""
        unsure = set()
        for link in self.audience.of(feed):
            # What the peer has stated on this connection is answered, or its answer is queued.
            is_skipped = feed in link.clock and feed not in link.told and feed not in link.notes
            if is_skipped and not link.has_declined(feed):
                link.dated[feed] = None
            if feed in link.dated:
                unsure.add(link.peer)
                if link.heard and feed not in link.told and self.shares(link, feed):
                    self._notes.name(link, feed)
        return unsure

    # What the store reports.

    def stored(self, feed: str, head: Head, now: float) -> None:
        """The feed's durable head is now `head`, whether by publishing, import or replication."""
        before = self.holdings.head(feed)
        self.holdings.set_head(feed, head)
        if head.sequence < before.sequence:
            self._reshare(feed, now)
            return
        self.fetching.grew(feed, head, now)
        for link in self.audience.of(feed):
            # We may have reached the start of a peer's tail.
            if link.firsts and link.firsts.get(feed, 0) > before.sequence + 1:
                self.fetching.consider(link, feed, now)
            if link.opened and self.shares(link, feed):
                self.outbox.spread(link, feed)
                if head.first != before.first:
                    self.outbox.start_moved(link, feed, before.first)
                if head.first != before.first or (link.firsts and not before.messages):
                    self.tails.review(link, feed)

    def dropped(self, feed: str, head: Head, now: float) -> None:
        """Part or all of a feed was deleted. Any refusal had to do with the copy that is gone."""
        is_trim = 0 < head.sequence == self.holdings.head(feed).sequence and head.first > 1
        for link in self.audience.of(feed):
            if not (is_trim and link.refused.get(feed) == OTHER_BRANCH):
                self.readmit(link, feed)
        self.stored(feed, head, now)

    def backfilled(self, request: Backfill, *, is_lacking: bool = False) -> None:
        """Report `stored` and `refuse` first. `is_lacking` if the peer could not give that past."""
        link, feed = request.link, request.feed
        if is_lacking and feed in link.clock and link.firsts.get(feed, 1) < request.before:
            link.firsts[feed] = request.before
            link.unsaved.add(feed)
        self.tails.done(request)

    def decided(self, gap: Gap, now: float, *, restart: bool = False) -> None:
        """With `restart`, the peer's next run of that log may take the place of our copy."""
        link, feed = gap.link, gap.feed
        is_current = self.links.get(link.peer) is link and link.firsts.get(feed) == gap.first
        if restart and is_current and self.shares(link, feed):
            link.restarts[feed] = None
            self.fetching.consider(link, feed, now)
        self.tails.done(gap)

    def settled(self, peer: str, run: Run, now: float) -> None:
        """An accepted run is stored, or never will be. Report `stored` and `refuse` first."""
        self.fetching.settled(peer, run, now)

    def unreadable(self, peer: str, read: Read, now: float) -> None:
        """A read failed. If the peer still waits for it, tell it to look elsewhere."""
        link = self.links.get(peer)
        if link is not None and self.outbox.is_due(link, read.feed, read.start):
            link.unreadable[read.feed] = None
            cause = f"our copy cannot be read from {read.start}; run `ebt-node verify --repair`"
            self.refuse(peer, read.feed, cause, now)

    # What the network reports.

    def connect(
        self,
        peer: str,
        clock: Mapping[str, int],
        now: float,
        *,
        dialled: bool,
        native: bool,
        skip_nothing: bool = False,
        forked: Iterable[str] = (),
        firsts: Mapping[str, int] | None = None,
        is_leaf: bool = False,
    ) -> Link:
        """Open a link, given the peer's remembered clock. It replaces any link to that peer.

        `forked` are the feeds of which the peer is known to hold another branch, and `firsts`
        says where its copies of logs started, if not at 1.
        """
        self.disconnect(peer, now)
        is_leaf = is_leaf and len(clock) <= leaves.MAX_LISTED_FEEDS
        # A table is as long as its numbering, so a leaf has its own.
        numbers = FeedNumbers() if is_leaf else self.holdings.numbers
        remembered = FeedMap(numbers, clock)
        link = self.links[peer] = Link(
            peer,
            native,
            remembered,
            unsaved=FeedSet(numbers),
            presumed=FeedSet(numbers, remembered.feeds_with(DECLINED)),
            told=FeedSet(numbers),
            skip_nothing=skip_nothing,
            refused=dict.fromkeys(forked, OTHER_BRANCH),
            notes_allowed=self._settings.max_notes_burst,
            allowed_at=now,
            listed={} if is_leaf else None,
        )
        if is_leaf:
            link.forget_presumed()
        self.audience.add(link)
        link.firsts = dict(firsts or {})
        link.first_claims = self._past_claims.pop(peer, {})
        own_id = self.holdings.own_id
        link.dated = dict.fromkeys(filter(remembered.__contains__, self.holdings.feeds_of(own_id)))
        if self.holdings.blocks(own_id, peer):
            self._end(link, "we block this peer", now)
        elif not dialled:
            self._notes.open(link, now)
        return link

    def disconnect(self, peer: str, now: float) -> None:
        if (link := self.links.get(peer)) is not None:
            self.fetching.remove_peer(link, now)
            self.outbox.remove_peer(link)
            self.audience.remove(link)
            self._probed.pop(peer, None)
            del self.links[peer]
            self._own_claims.lose(peer)
            if link.first_claims:
                self._past_claims[peer] = link.first_claims
                if len(self._past_claims) > MAX_PAST_CLAIMANTS:
                    del self._past_claims[next(iter(self._past_claims))]

    def on_control(
        self, link: Link, frame: Notes | Digest | Probe | Level, now: float
    ) -> list[str]:
        """Returns the feeds where the peer's head is as long as ours and yet another."""
        if link.ended:
            return []
        self._charge(link, 1 + (len(frame.notes) if isinstance(frame, Notes) else 0), now)
        match frame:
            case Notes():
                return self._on_notes(link, frame, now)
            case Digest():
                self._on_digest(link, frame, now)
            case Probe():
                link.level_owed = frame.number
                self._probed[link.peer] = link
            case Level():
                link.level_at, link.its_level = frame.number, frame
        return []

    def on_run(self, link: Link, run: Run, now: float) -> bool:
        """True if the driver should check and store the run, and then call `settled`."""
        self._review_leaf(link)
        if self.shares(link, run.feed) and self.fetching.accept(link, run, now):
            return True
        self._charge(link, 1, now)
        return False

    def confirmed(self, link: Link, feed: str, sequence: int) -> None:
        """The peer has said, outside its EBT stream, that it holds a feed up to here."""
        link.learn(feed, sequence)
        self._restated(link, feed)
        self.audience.include(link, feed)

    def on_timer(self, now: float) -> None:
        self.fetching.on_timer(now)
        self.tails.on_timer(now)

    # What the driver pulls.

    def take_woken(self) -> list[str]:
        woken = self.outbox.woken
        for peer, link in self._probed.items():
            if self.is_level(link):
                woken[peer] = None
        peers = list(woken)
        woken.clear()
        return peers

    def take_requests(self, now: float) -> list[Backfill | Gap]:
        """The driver answers each with `backfilled` or `decided`, even if its link has gone."""
        return [] if self.fetching.paused else self.tails.take(now)

    def take_own_claims(self) -> OwnClaims | None:
        """None if there is no news since the last call."""
        claims = self._own_claims
        if not (claims.restated or claims.heard or claims.has_lost_peer):
            return None
        self._own_claims = OwnClaims()
        return claims

    def take_frames(self, link: Link) -> list[Frame]:
        """Everything but messages, which the driver sends first. If more is left, it is woken."""
        if not link.opened or link.ended:
            return []
        frames = self._notes.take(link)
        if link.has_notes():
            self.outbox.woken[link.peer] = None
        elif link.level_owed is not None and self.is_level(link):
            gaps = self.fetching.gaps(link)[:MAX_SHORTFALLS_NAMED]
            unreadable = [feed for feed in link.unreadable if feed in link.refused]
            frames.append(
                Level(link.level_owed, tuple(gaps), tuple(unreadable[:MAX_SHORTFALLS_NAMED]))
            )
            link.level_owed = None
            self._probed.pop(link.peer, None)
        return frames

    def take_reads(self, link: Link, limit: int) -> list[Read]:
        """What to read from the store for this peer, from at most `limit` feeds."""
        return self.outbox.reads(link, limit)

    def sending(self, link: Link, run: Run) -> bool:
        """A run has been read. True if the peer still needs it, and it must then be sent."""
        return self.outbox.sending(link, run)

    def probe(self, link: Link) -> int:
        """Ask a native peer to say when it is level too. Returns the number for `has_answered`."""
        self.outbox.queue_frame(link, Probe(link.asked))
        return link.asked

    def forget_answer(self, link: Link) -> None:
        """The peer may have got new messages since it last said that it was level."""
        link.level_at = None

    def _on_notes(self, link: Link, frame: Notes, now: float) -> list[str]:
        diverged = []
        for feed, note in frame.notes.items():
            if link.skip_check is not None and not link.heard:
                link.skip_check.leave_out(feed)
            if self._on_note(link, feed, note, now):
                diverged.append(feed)
        self._review_leaf(link)
        if len(link.declines) > self._settings.max_unknown_feeds:
            limit = self._settings.max_unknown_feeds
            raise ProtocolError(f"the peer named over {limit} unknown feeds and reads no answers")
        if not link.heard and not frame.more:
            link.heard = True
            self._own_claims.heard[link.peer] = None
            self.fetching.returned(link.peer)
            if link.tails:
                self.tails.due[link.peer] = None
            if not link.opened:
                if frame.to_leaf:
                    link.forget_presumed()
                self._notes.open(link, now)
            elif link.skip_check is not None and link.opening is None:
                self.outbox.queue_frame(link, link.skip_check.start())
        return diverged

    def _on_note(self, link: Link, feed: str, note: Note | None, now: float) -> bool:
        if link.listed is not None:
            self.audience.include(link, feed)
        if not self.shares(link, feed):
            if note is not None:
                self.outbox.queue_decline(link, feed)
            return False
        is_own = self._restated(link, feed)
        if note is None:
            if is_own and feed not in link.dated:
                self._note_out_of_reach(link, feed, link.clock.get(feed, 0))
            self._drop(link, feed, now)
            link.learn(feed, DECLINED)
            self.audience.exclude(link, feed)
            return False
        ours = self.holdings.head(feed)
        # It is behind, though we took it to be further on: we may have announced nothing.
        fell_behind = note.sequence < min(ours.sequence, link.clock.get(feed, 0))
        link.learn_note(feed, note, ours.sequence)
        if is_own:
            link.first_claims.setdefault(feed, note.last_held)
            if note.first > ours.sequence + 1 or not note.sequence:
                self._note_out_of_reach(link, feed, note.last_held)
        if note.eager:
            self.outbox.start_pushing(link, feed)
        elif note.eager is None:
            self.outbox.keep_pushing(link, feed)
        else:
            self.outbox.turn_lazy(link, feed)
        self.fetching.heard(link, feed, now)
        if ours.first > 1 or note.first > 1 or link.tails:
            self.tails.review(link, feed)
        if feed not in link.told:
            self._notes.name(link, feed)
        elif fell_behind and not link.native and not note.eager:
            self.outbox.queue_note(link, feed)
        head = note.head[:HEAD_BYTES]
        return note.sequence == ours.sequence and head not in (b"", ours.id[:HEAD_BYTES])

    def _review_leaf(self, link: Link) -> None:
        if link.listed is not None and len(link.listed) > leaves.MAX_LISTED_FEEDS:
            self.audience.remove(link)
            link.listed = None
            link.renumber(self.holdings.numbers)
            self.audience.add(link)

    def _restated(self, link: Link, feed: str) -> bool:
        """The peer's claim to a feed is changing. True if that is one of our own."""
        if is_own := self.holdings.author_of(feed) == self.holdings.own_id:
            self._own_claims.restated.setdefault(link.peer, {})[feed] = None
        return is_own

    def _note_out_of_reach(self, link: Link, feed: str, claim: int) -> None:
        if claim > self.holdings.head(feed).sequence:
            self._own_claims.out_of_reach[link.peer, feed] = claim

    def _on_digest(self, link: Link, digest: Digest, now: float) -> None:
        if link.skip_check is None:
            raise ProtocolError("the peer sent a digest out of turn")
        finer, doubtful = link.skip_check.compare(digest)
        if finer is not None:
            self.outbox.queue_frame(link, finer)
        if doubtful:
            link.doubtful = doubtful
            self.outbox.woken[link.peer] = None
        if link.skip_check.done:
            link.skip_check = None

    def _charge(self, link: Link, notes: int, now: float) -> None:
        rate, burst = self._settings.max_notes_per_second, self._settings.max_notes_burst
        link.notes_allowed = min(link.notes_allowed + (now - link.allowed_at) * rate, burst) - notes
        link.allowed_at = now
        if link.notes_allowed < 0:
            raise ProtocolError(f"the peer sent over {burst} notes at more than {rate} a second")

    def _reshare(self, feed: str, now: float, only: Link | None = None) -> None:
        """Tell peers where we now stand on a feed."""
        self.fetching.recount(feed)
        is_own = self.holdings.author_of(feed) == self.holdings.own_id
        everyone = self.links.values() if is_own else self.audience.with_decliners(feed)
        for link in [only] if only else everyone:
            in_play = feed in link.told or feed in link.notes
            if self.shares(link, feed):
                if in_play:
                    self.fetching.consider(link, feed, now)
                    self.outbox.keep_pushing(link, feed)
                    self.tails.review(link, feed)
                if link.opened or link.clock.get(feed) == DECLINED:
                    self._notes.name(link, feed)
            elif not link.ended and (in_play or feed in link.clock):
                self._drop(link, feed, now)
                self.outbox.queue_decline(link, feed)

    def _review_tails(self, feed: str) -> None:
        for link in self.audience.of(feed):
            if link.opened and self.shares(link, feed):
                self.tails.review(link, feed)

    def _drop(self, link: Link, feed: str, now: float) -> None:
        self.outbox.stop_pushing(link, feed)
        self.fetching.dismiss(link, feed, now)
        self.audience.include(link, feed)
        link.forget(feed)
        self._restated(link, feed)

    def _end(self, link: Link, reason: str, now: float) -> None:
        link.ended = reason
        self.fetching.remove_peer(link, now)
        self.outbox.remove_peer(link)
        self.outbox.woken[link.peer] = None
