"""Writes a link's notes as they leave: first its opening, and then the news, a frame at a time."""

from collections import deque

from ebt_node.netproto.ebt.frames import Frame, Note, Notes
from ebt_node.replication.link import DECLINED, Link
from ebt_node.replication.settings import Settings
from ebt_node.replication.skipping import SkipCheck, sample
from ebt_node.replication.state import EbtState
from ebt_node.replication.tables import take_first


class NoteWriter:
    """Decides which feeds an opening names and which it skips, and fills each frame of notes."""

    def __init__(self, ebt: EbtState, settings: Settings) -> None:
        self._ebt = ebt
        self._settings = settings

    def open(self, link: Link, now: float) -> None:
        """Begin the opening notes: all that we share, less what the peer is known to agree on."""
        holdings = self._ebt.holdings
        if link.listed is None:
            feeds = holdings.wanted.by_value() + holdings.wanted.others()
        else:
            written = holdings.feeds_of(holdings.own_id) + holdings.feeds_of(link.peer)
            feeds = holdings.by_priority(dict.fromkeys([*written, *link.listed]))
        link.opened, link.opening = True, deque(feeds)
        rechecked = sample(list(link.presumed), self._settings.declines_rechecked, now)
        for feed in (holdings.own_id, link.peer, *rechecked):  # These are never skipped.
            if self._ebt.shares(link, feed) and not link.has_declined(feed):
                self.name(link, feed)
        if link.native:
            link.skip_check = SkipCheck()
        self._ebt.outbox.woken[link.peer] = None

    def name(self, link: Link, feed: str) -> None:
        """Queue a note that also says whether we want the rest from this peer."""
        self._ebt.fetching.adopt(link, feed)
        self._ebt.outbox.queue_note(link, feed)

    def take(self, link: Link) -> list[Frame]:
        """The next frames of an open link. Nothing else leaves before the end of its opening."""
        frames = [] if link.opening is None else self._take_opening(link, link.opening)
        if link.opening is None:
            frames += link.frames
            link.frames.clear()
            frames += self._take_later_notes(link)
        return frames

    def _take_opening(self, link: Link, feeds: deque[str]) -> list[Frame]:
        """The next frame of it, which may be none. Its last one is followed by the digest."""
        size = self._settings.notes_per_frame
        notes: dict[str, Note | None] = dict.fromkeys(take_first(link.declines, size))
        for _ in range(min(len(feeds), size - len(notes))):
            self._name_or_skip(link, feed := feeds.popleft())
            # One that was declined and is shared after all gets both, so the peer names it again.
            if feed in link.notes and feed not in notes and feed not in link.declines:
                notes[feed] = self._note(link, feed, restate=link.notes.pop(feed))
        if feeds or link.declines:
            return [Notes(notes, more=True)] if notes else []
        link.opening, link.notes = None, dict(link.notes.items())  # A dict does not shrink.
        last = Notes(notes, to_leaf=link.listed is not None)
        if link.heard and link.skip_check is not None:
            return [last, link.skip_check.start()]
        return [last]

    def _name_or_skip(self, link: Link, feed: str) -> None:
        if feed in link.notes or feed in link.told:
            return
        if not self._ebt.shares(link, feed):
            self._ebt.audience.include(link, feed)
            link.forget(feed)
            return
        head, theirs = self._ebt.holdings.head(feed), link.clock.get(feed)
        if theirs == DECLINED and link.has_declined(feed):
            return
        if link.skip_nothing or theirs not in (head.sequence, DECLINED):
            self.name(link, feed)
        elif theirs != DECLINED:
            if head.first > 1:
                head = head._replace(first=min(head.first, link.firsts.get(feed, 1)))
                self._ebt.tails.review(link, feed)
            if link.skip_check is not None:
                link.skip_check.skip(feed, head)

    def _take_later_notes(self, link: Link) -> list[Frame]:
        """Refusals go first, since a feed may have been declined and then shared again."""
        frames, size = list[Frame](), self._settings.notes_per_frame
        if link.doubtful:
            for feed in link.doubtful[:size]:
                if feed not in link.told and self._ebt.shares(link, feed):
                    self.name(link, feed)
            del link.doubtful[:size]
        if link.declines:
            frames.append(Notes(dict.fromkeys(take_first(link.declines, size))))
        if link.notes and not link.declines:
            due, notes, asks = take_first(link.notes, size), dict[str, Note | None](), False
            for feed in self._ebt.holdings.by_priority(due) if len(due) > 1 else due:
                notes[feed] = note = self._note(link, feed, restate=due[feed])
                # Whether it may give the peer work. An acknowledgement does not.
                asks = asks or due[feed] or note.sequence > link.clock.get(feed, 0)
            link.asked += asks
            frames.append(Notes(notes))
        return frames

    def _note(self, link: Link, feed: str, *, restate: bool) -> Note:
        eager = self._ebt.fetching.sources.asks(feed, link.peer) if restate else None
        return self._ebt.outbox.note_for(link, feed, eager)
