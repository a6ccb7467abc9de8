"""What waits to go to each peer. The driver pulls it when the socket has room.

Nothing here holds a message. A slow peer makes the driver read the store more slowly, and that
is all. Notes go before messages. Live messages go before a backlog, but never twice in a row.
"""

from collections.abc import Collection
from itertools import islice
from typing import NamedTuple

from ebt_node.netproto.ebt.frames import ANY_START, HEAD_BYTES, Frame, Note, Run
from ebt_node.plumtree import Plumtree
from ebt_node.replication.audience import FeedAudiences
from ebt_node.replication.holdings import Holdings
from ebt_node.replication.link import DECLINED, Link


class Read(NamedTuple):
    """The driver should read some or all of these sequences, from `start`, and send them."""

    feed: str
    start: int
    end: int


class Outbox:
    def __init__(self, holdings: Holdings, audience: FeedAudiences) -> None:
        self._holdings = holdings
        self._audience = audience
        # A feed's eager links are the peers that asked us to push it.
        self._tree: Plumtree[str, str, None] = Plumtree()
        # The peers that have new output.
        self.woken: dict[str, None] = {}

    def pushes(self, feed: str, peer: str) -> bool:
        return peer in self._tree.eager(feed)

    def receivers(self, feed: str) -> Collection[str]:
        return self._tree.eager(feed)

    def queue_frame(self, link: Link, frame: Frame) -> None:
        link.frames.append(frame)
        self.woken[link.peer] = None

    def queue_note(self, link: Link, feed: str, *, news_only: bool = False) -> None:
        restate = not (news_only and link.native and feed in link.told)
        link.notes[feed] = restate or link.notes.get(feed, False)
        link.presumed.discard(feed)
        self._audience.include(link, feed)
        self.woken[link.peer] = None

    def queue_decline(self, link: Link, feed: str) -> None:
        link.declines[feed] = None
        self.woken[link.peer] = None

    def start_pushing(self, link: Link, feed: str) -> None:
        self._tree.graft(feed, link.peer)
        link.unqueue(feed)
        self.keep_pushing(link, feed)

    def keep_pushing(self, link: Link, feed: str) -> None:
        """What either side holds has changed, so there may be something to send that was not."""
        if feed in link.live or not self.pushes(feed, link.peer):
            return
        if self._next_read(link, feed):
            link.backlog[feed] = None
            self.woken[link.peer] = None
        elif link.native and _reached(link, feed) < self._holdings.head(feed).sequence:
            # It waits for what we have trimmed, and a run never says where our tail starts.
            self.queue_note(link, feed, news_only=True)

    def stop_pushing(self, link: Link, feed: str) -> None:
        self._tree.remove(feed, link.peer)
        link.unqueue(feed)

    def turn_lazy(self, link: Link, feed: str) -> None:
        """What was to be pushed was never announced, so announce it now."""
        unsent = feed in link.live or feed in link.backlog
        self.stop_pushing(link, feed)
        if unsent and link.clock[feed] < self._holdings.head(feed).sequence:
            self.queue_note(link, feed, news_only=True)

    def remove_peer(self, link: Link) -> None:
        self._tree.remove_peer(link.peer, link.listed)
        self.woken.pop(link.peer, None)

    def spread(self, link: Link, feed: str) -> None:
        """A feed has grown: push it on an eager link, and announce it on a lazy one."""
        if link.has_declined(feed):
            return
        if self._next_read(link, feed):
            if feed not in link.backlog:
                link.live[feed] = None
            self.woken[link.peer] = None
        # A classic peer resumes from every note, so it gets none while it may be sending.
        elif link.native or link.clock.get(feed, DECLINED) < self._holdings.head(feed).sequence:
            self.queue_note(link, feed, news_only=True)

    def start_moved(self, link: Link, feed: str, before: int) -> None:
        """A run never says where our copy starts, so tell a peer to whom that matters."""
        first = self._holdings.head(feed).first
        if self.pushes(feed, link.peer) and (first < before or _reached(link, feed) + 1 < first):
            self.queue_note(link, feed, news_only=True)

    def note_for(self, link: Link, feed: str, eager: bool | None) -> Note:
        link.told.add(feed)
        head = self._holdings.head(feed)
        keep = self._holdings.windows.get(feed, ANY_START if feed in link.skips else 0)
        id = head.id if head.first > head.sequence else head.id[:HEAD_BYTES]
        return Note(head.sequence, eager, id, head.first, keep)

    def reads(self, link: Link, limit: int) -> list[Read]:
        reads: list[Read] = []
        is_their_turn = link.opened and not link.has_notes()
        while is_their_turn and not reads and (link.live or link.backlog):
            is_live = bool(link.live) and not link.is_backlog_due
            link.is_backlog_due = is_live and bool(link.backlog)
            for feed in list(islice(link.live if is_live else link.backlog, limit)):
                if read := self._next_read(link, feed):
                    reads.append(read)
                else:
                    link.unqueue(feed)
        return reads

    def is_due(self, link: Link, feed: str, start: int) -> bool:
        read = self._next_read(link, feed)
        return read is not None and read.start == start

    def sending(self, link: Link, run: Run) -> bool:
        """False if the run is no longer wanted: a block or a note came while it was being read."""
        read = self._next_read(link, run.feed)
        if read is None or not _reached(link, run.feed) < run.last <= read.end:
            return False
        if run.first > read.start:
            return False
        link.sent[run.feed] = run.last
        link.asked += 1
        if run.last == read.end:
            link.unqueue(run.feed)
        elif run.feed in link.live:
            del link.live[run.feed]
            link.backlog[run.feed] = None
            if link.native:  # The peer has not heard how much is coming.
                self.queue_note(link, run.feed, news_only=True)
        return True

    def _next_read(self, link: Link, feed: str) -> Read | None:
        if not self.pushes(feed, link.peer):
            return None
        head = self._holdings.head(feed)
        start = _reached(link, feed) + 1
        if window := link.windows.get(feed):
            start = max(start, head.sequence - window + 1, head.first)
        return Read(feed, start, head.sequence) if head.first <= start <= head.sequence else None


def _reached(link: Link, feed: str) -> int:
    return max(link.clock[feed], link.sent.get(feed, 0))
