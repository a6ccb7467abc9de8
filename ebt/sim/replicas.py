"""Replicas on a model network: who they are, what they send, and whether all is as it should be.

The checks read the replicas' disks, and never ask a replicator what it may share or has missed.
"""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from ebt_node.netproto.ebt.frames import ANY_START, Digest, Frame, Level, Note, Notes, Probe, Run
from ebt_node.netproto.ebt.native import NativeCodec
from ebt_node.replication.settings import Settings
from ebt_node.replication.tails import Backfill
from ebt_node.sim.network import Network
from ebt_node.sim.replica import Disk, Replica, author_of
from ebt_node.sim.ssb_sizes import wire_bytes
from ebt_node.storage.keys import ids

_CODEC = NativeCodec(ids.is_feed_key)
_ID_CHARACTERS = len(ids.feed_id(bytes(32)))
_body = lru_cache(16)(bytes)


class Replicas:
    """Starts and restarts replicas, carries their frames, and checks the outcome."""

    def __init__(self, network: Network, settings: Settings, size: int = 0) -> None:
        """`size` is the bytes of each message."""
        self.network = network
        self._size = size
        # How many messages of a feed one turn of a sender takes.
        self.turn_messages = 10
        self.settings = settings
        self.by_name: dict[str, Replica] = {}
        self.names: list[str] = []
        self.numbers: dict[str, int] = {}
        # The nodes that speak only `ebt.replicate`.
        self.classic: set[str] = set()
        self.classic_skips_nothing = False
        # The nodes that count as leaves whenever they dial, however many feeds they have.
        self.leaves: set[str] = set()
        # For each author and peer, the sequences that block (True) and unblock it.
        self.blocks: dict[str, dict[str, list[tuple[int, bool]]]] = {}
        # frames, messages, notes and digests sent; messages delivered.
        self.counts: Counter[str] = Counter()
        self.leaks: list[str] = []
        self.errors: list[str] = []

    def add(self, name: str, disk: Disk | None = None) -> Replica:
        """Start a node, which follows itself."""
        disk = disk or Disk()
        disk.wanted.setdefault(name, 0)
        replica = self.by_name[name] = Replica(self, len(self.names), name, disk)
        self.numbers[name] = self.network.add(replica)
        self.names.append(name)
        return replica

    def restart(self, name: str, disk: Disk | None = None) -> Replica:
        """Crash a node and start it again, from its own disk or from another."""
        old = self.by_name[name]
        new = self.by_name[name] = Replica(self, old.node, name, disk or old.disk)
        self.network.restart(old.node, new)
        return new

    def is_native(self, name: str, peer: str) -> bool:
        return name not in self.classic and peer not in self.classic

    def knows_block(self, disk: Disk, author: str, peer: str) -> bool:
        held = disk.head(author).sequence
        said = [blocks for at, blocks in self.blocks.get(author, {}).get(peer, ()) if at <= held]
        return bool(said) and said[-1]

    def send(self, sender: Replica, peer: str, frame: Frame) -> None:
        feeds = []
        self.counts["frames"] += 1
        if isinstance(frame, Notes):
            self.counts["notes"] += len(frame.notes)
            feeds = [feed for feed, note in frame.notes.items() if note is not None]
        elif isinstance(frame, Run):
            self.counts["messages"] += frame.last - frame.first + 1
            feeds = [frame.feed]
        elif isinstance(frame, Digest):
            self.counts["digests"] += 1
        if self.blocks and any(self.forbids(sender, feed, peer) for feed in feeds):
            self.leaks.append(f"{sender.name} leaks to {peer}: {describe(frame)}")
        self.network.send(sender.node, self.numbers[peer], frame, wire_bytes(self.size_of(frame)))

    def size_of(self, frame: Frame) -> int:
        """As ebt-node's own codec packs it, with real ids and messages."""
        if isinstance(frame, Run):
            bodies = list(map(_body, self.message_sizes(frame.feed, frame.first, frame.last)))
            frame = Run(_real_key(frame.feed), frame.first, frame.last, bodies)
        elif isinstance(frame, Notes):
            notes = {_real_key(feed): note for feed, note in frame.notes.items()}
            frame = Notes(notes, frame.more, frame.to_leaf)
        return sum(map(len, _CODEC.encode(frame)))

    def message_sizes(self, feed: str, first: int, last: int) -> list[int]:
        return [self._size] * (last - first + 1)

    def on_stored(self, holder: str, feed: str, first: int, last: int) -> None:
        self.counts["delivered"] += last - first + 1

    def held_before(self, taker: str, request: Backfill) -> int:
        """From where the peer can give the past that is asked for: `before` if it cannot."""
        giver, (_, feed, _, before) = self.by_name[request.link.peer], request
        head = giver.disk.head(feed)
        is_served = giver.ebt.holdings.may_share(feed, taker)
        if not (is_served and head.first < before <= head.sequence + 1):
            return before
        self.counts["backfills"] += 1
        if self.forbids(giver, feed, taker):
            self.leaks.append(f"{giver.name} leaks to {taker}: the past of {feed}")
        return head.first

    def forbids(self, holder: Replica, feed: str, peer: str) -> bool:
        author, disk = author_of(feed), holder.disk
        pairs = ((author, peer), (holder.name, peer), (holder.name, author))
        return any(self.knows_block(disk, *pair) for pair in pairs)

    def faults(self) -> Iterator[str]:
        """What is wrong, once the network has come to rest."""
        yield from self.leaks
        yield from self.errors
        feeds = sorted({feed for one in self.by_name.values() for feed in one.disk.wanted})
        for taker in self.by_name.values():
            givers = [self.by_name[self.names[peer]] for peer in self.network.peers(taker.node)]
            for giver in givers:
                if not taker.ebt.is_level(taker.ebt.links[giver.name]):
                    yield f"{taker.name} is not level with {giver.name}"
            for giver, feed in product(givers, feeds):
                if self._is_owed(taker, giver, feed):
                    yield f"{taker.name} lacks some of {feed}, which {giver.name} holds"
                asked = taker.ebt.fetching.sources.of(feed) == giver.name
                if asked != giver.ebt.outbox.pushes(feed, taker.name):
                    yield f"{taker.name} and {giver.name} disagree on who pushes {feed}"

    def _is_owed(self, taker: Replica, giver: Replica, feed: str) -> bool:
        keep = taker.disk.wanted.get(feed)
        if keep is None or (feed != author_of(feed) and not self.is_native(taker.name, giver.name)):
            return False
        if self.forbids(giver, feed, taker.name) or self.forbids(taker, feed, giver.name):
            return False
        ours, theirs = taker.disk.head(feed), giver.disk.head(feed)
        start = max(taker.disk.floors.get(feed, 1), ours.sequence - keep + 1 if keep else 1)
        if max(start, theirs.first) < ours.first <= theirs.sequence + 1:
            return True
        is_carried = taker.disk.is_relay and giver.name == author_of(feed)
        joins = theirs.first <= ours.sequence + 1 or keep > 0 or not ours.messages or is_carried
        return theirs.sequence > ours.sequence and theirs.messages > 0 and joins


def _real_key(feed: str) -> str:
    return feed.ljust(len(feed) - len(author_of(feed)) + _ID_CHARACTERS)


def describe(frame: Frame) -> str:
    match frame:
        case Run():
            span = f"{frame.first}" if frame.first == frame.last else f"{frame.first}..{frame.last}"
            return f"MESSAGES {frame.feed} {span}"
        case Notes():
            notes = ", ".join(f"{feed} {_describe_note(n)}" for feed, n in frame.notes.items())
            ending = ", and more" * frame.more + ", to a leaf" * frame.to_leaf
            return f"NOTES {notes or 'none'}{ending}"
        case Digest():
            return f"DIGEST of {frame.feeds} in {len(frame.buckets)}"
        case Probe() | Level():
            return f"{type(frame).__name__.upper()} {frame.number}"


def _describe_note(note: Note | None) -> str:
    if note is None:
        return "declined"
    held = f"{note.first}..{note.sequence}" if note.first > 1 else str(note.sequence)
    if note.first > note.sequence > 0:
        held = f"{note.sequence} (all trimmed)"
    mode = {True: " eager", False: " lazy", None: ""}[note.eager]
    keep = {0: "", ANY_START: " from any start"}.get(note.keep, f" keep {note.keep}")
    return f"{held}{mode}{keep}"
