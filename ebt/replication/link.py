"""What we know of one connected peer. An idle feed costs a link one number, and no object.

A table that may hold every feed is one of `tables.py`. Other sets are dicts, to keep their order.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from ebt_node.netproto.ebt.frames import ID_BYTES, Frame, Level, Note
from ebt_node.replication.skipping import SkipCheck
from ebt_node.replication.tables import FeedMap, FeedNumbers, FeedSet

# In a clock: the peer does not replicate the feed, or not with us.
DECLINED = -1
# The cause of a refusal, when the peer holds a fork of the feed.
OTHER_BRANCH = "it holds another branch"


@dataclass(slots=True, eq=False)
class Link:
    """One peer's side of replication: its clock, and what waits to be sent to it."""

    peer: str
    # The peer is an ebt-node: it carries logs, and understands news, digests and probes.
    native: bool
    # What the peer is known to hold, by its own word. This alone outlives the connection.
    clock: FeedMap
    # Entries of `clock` that differ from the stored copy.
    unsaved: FeedSet
    # Feeds that it declined on an earlier connection, and that nobody has named on this one.
    presumed: FeedSet
    # Feeds for which the peer has had a note since either side last declined them.
    told: FeedSet
    # Our opening notes name every feed, whatever the clock says.
    skip_nothing: bool
    # Feeds that are not shared on this link, though no block forbids it, each with the cause.
    refused: dict[str, str]
    # What the peer may still send before it counts as flooding, and when that was topped up.
    notes_allowed: float
    allowed_at: float

    # Its place in the sets of `audience.py`.
    bit: int = 0
    # If the peer is a leaf: the feeds that either side has named, or that we remember it to hold.
    listed: dict[str, None] | None = None

    # We have begun our opening notes, and heard all of the peer's.
    opened: bool = False
    heard: bool = False
    # The feeds that our opening is yet to name or skip. None before it, and once it has left.
    opening: deque[str] | None = None
    skip_check: SkipCheck | None = None
    # Why the driver must end the connection.
    ended: str | None = None

    # Where the peer's copy of a log starts, if not at 1, and how much it wants, if not all.
    firsts: dict[str, int] = field(default_factory=dict)
    windows: dict[str, int] = field(default_factory=dict)
    # How far we have sent a feed, while that is beyond `clock`.
    sent: dict[str, int] = field(default_factory=dict)
    # Our own feeds, and any that we asked about again, whose entry in `clock` is only remembered.
    dated: dict[str, None] = field(default_factory=dict)
    # For each of our own feeds, the first sequence that the peer has stated since we started.
    first_claims: dict[str, int] = field(default_factory=dict)
    # Logs of which it has offered more than we hold, though not the part that we need next.
    gaps: dict[str, None] = field(default_factory=dict)
    # Logs that we have asked it to send from its own first entry, which lies beyond our end.
    skips: dict[str, None] = field(default_factory=dict)
    # Logs of which we may drop what we hold for that.
    restarts: dict[str, None] = field(default_factory=dict)
    # The id of its head, for the logs in which it is ahead and holds no block.
    bare_heads: dict[str, bytes] = field(default_factory=dict)
    # Logs that wait for a request of `tails.py`, and those whose request the driver has.
    tails: dict[str, None] = field(default_factory=dict)
    requests: dict[str, None] = field(default_factory=dict)

    # Waiting to go out, in this order. A note is written as it leaves, so the newest wins.
    frames: list[Frame] = field(default_factory=list)
    declines: dict[str, None] = field(default_factory=dict)
    # True: state the link's mode, which makes the peer resume from our sequence. False: news.
    notes: dict[str, bool] = field(default_factory=dict)
    # Skipped feeds that a digest has put in doubt, to be named unless they have been meanwhile.
    doubtful: list[str] = field(default_factory=list)
    live: OrderedDict[str, None] = field(default_factory=OrderedDict)
    backlog: OrderedDict[str, None] = field(default_factory=OrderedDict)
    # Live messages have gone before the backlog, so its turn is next.
    is_backlog_due: bool = False

    # Counts what we have sent that may give the peer more to do. A probe carries the count, so
    # the answer shows whether it is still true.
    asked: int = 0
    level_at: int | None = None
    level_owed: int | None = None
    # Its last answer, which also says what kept it from being level.
    its_level: Level = field(default_factory=lambda: Level(0))
    # Feeds that it asked for, and that our disk cannot give.
    unreadable: dict[str, None] = field(default_factory=dict)

    def learn(self, feed: str, sequence: int) -> None:
        if self.clock.get(feed) != sequence:
            self.clock[feed] = sequence
            self.unsaved.add(feed)
        if self.sent and self.sent.get(feed, sequence + 1) <= sequence:
            del self.sent[feed]

    def learn_note(self, feed: str, note: Note, held: int) -> None:
        """The stated sequence replaces ours even if lower: that is how lost data is recovered."""
        self.learn(feed, note.sequence)
        if note.first > 1 or feed in self.firsts or feed in self.dated:
            self.unsaved.add(feed)
        self.dated.pop(feed, None)
        if note.eager is not None:
            self.sent.pop(feed, None)
        _set_unless_default(self.firsts, feed, note.first, 1)
        _set_unless_default(self.windows, feed, note.keep, 0)
        if len(note.head) == ID_BYTES and note.sequence > held:
            self.bare_heads[feed] = note.head
        elif self.bare_heads:
            self.bare_heads.pop(feed, None)

    def forget(self, feed: str) -> None:
        if self.clock.discard(feed):
            self.unsaved.add(feed)
        self.presumed.discard(feed)
        self.told.discard(feed)
        for table in (self.firsts, self.windows, self.sent, self.notes):
            table.pop(feed, None)
        for logs in (self.dated, self.gaps, self.skips, self.restarts, self.bare_heads, self.tails):
            logs.pop(feed, None)
        self.unqueue(feed)

    def forget_presumed(self) -> None:
        for feed in list(self.presumed):
            self.forget(feed)

    def has_declined(self, feed: str) -> bool:
        """Whether the peer sent -1 on this connection, and we have not asked again since."""
        is_declined = self.clock.get(feed) == DECLINED
        return is_declined and feed not in self.presumed and feed not in self.told

    def has_shown_what_it_shares(self) -> bool:
        """Of a leaf that we have forgotten, only the digests show the feeds that it skipped."""
        return self.heard and (self.listed is None or self.skip_check is None)

    def leaves_out(self, feed: str) -> bool:
        """Whether the peer is a leaf that has not named the feed, which is as good as a -1."""
        return self.listed is not None and self.heard and feed not in self.listed

    def renumber(self, numbers: FeedNumbers) -> None:
        self.clock = FeedMap(numbers, dict(self.clock))
        self.unsaved, self.told = FeedSet(numbers, self.unsaved), FeedSet(numbers, self.told)

    def has_answered(self, probe: int) -> bool:
        """Whether the peer has said that it is level, to this probe or to a later one."""
        return self.level_at is not None and self.level_at >= probe

    def take_unsaved(self, limit: int) -> dict[str, int | None]:
        """Some entries of `clock` that have changed since last taken. None is one that went."""
        return {feed: self.clock.get(feed) for feed in self.unsaved.take(limit)}

    def unqueue(self, feed: str) -> None:
        self.live.pop(feed, None)
        self.backlog.pop(feed, None)

    def has_output(self) -> bool:
        return bool(self.live or self.backlog or self.frames) or self.has_notes()

    def has_notes(self) -> bool:
        """Whether any note waits, or may. No message leaves before those."""
        return bool(self.notes or self.declines or self.doubtful) or self.opening is not None


def _set_unless_default(table: dict[str, int], feed: str, value: int, default: int) -> None:
    if value > default:
        table[feed] = value
    elif table:
        table.pop(feed, None)
