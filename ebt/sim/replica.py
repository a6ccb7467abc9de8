"""One node of a replication run: the real `Ebt`, driven as the live node drives it.

A message has no content here. A run's one body, like a head's id, names its branch of the feed.
Reads and writes take time, so that notes and blocks can cross them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import Any, Protocol

from ebt_node.errors import ProtocolError
from ebt_node.netproto.ebt.frames import ID_BYTES, Frame, Note, Notes, Run
from ebt_node.replication.core import Ebt
from ebt_node.replication.link import Link
from ebt_node.replication.outbox import Read
from ebt_node.replication.settings import Settings
from ebt_node.replication.tails import Backfill, Gap
from ebt_node.sim.network import Network
from ebt_node.storage.formats.records import EMPTY, Head
from ebt_node.storage.keys import ids

TRUNK, FORGED = b"trunk".ljust(ID_BYTES), b"forged".ljust(ID_BYTES)
READ_SECONDS = 0.001
WRITE_SECONDS = 0.002
CALL_SECONDS = 0.1
# Between two frames of notes.
NOTES_SECONDS = 0.001
# One turn of the sender takes this many feeds.
TURN_FEEDS = 16


def author_of(feed: str) -> str:
    """For a short name, such as "ann/log", or a real id, which may have a slash of its own."""
    return ids.author_of(feed) if feed.startswith("@") else feed.partition("/")[0]


@dataclass(slots=True)
class Disk:
    """What outlives a crash."""

    heads: dict[str, Head] = field(default_factory=dict)
    # How much to keep of each feed that is wanted; 0 for all.
    wanted: dict[str, int] = field(default_factory=dict)
    clocks: dict[str, dict[str, int]] = field(default_factory=dict)
    # For each peer, where its copies of logs start, if not at 1.
    firsts: dict[str, dict[str, int]] = field(default_factory=dict)
    # The entries of a log before this were trimmed on purpose.
    floors: dict[str, int] = field(default_factory=dict)
    # It cannot read the logs that it holds, so it starts again wherever their author does.
    is_relay: bool = False

    def head(self, feed: str) -> Head:
        return self.heads.get(feed, EMPTY)


class Surroundings(Protocol):
    """What a replica needs of the replicas that it is among."""

    network: Network
    settings: Settings
    names: list[str]
    numbers: dict[str, int]
    classic_skips_nothing: bool
    leaves: set[str]
    turn_messages: int
    blocks: dict[str, dict[str, list[tuple[int, bool]]]]
    errors: list[str]

    def is_native(self, name: str, peer: str) -> bool: ...

    def knows_block(self, disk: Disk, author: str, peer: str) -> bool: ...

    def send(self, sender: "Replica", peer: str, frame: Frame) -> None: ...

    def on_stored(self, holder: str, feed: str, first: int, last: int) -> None: ...

    def held_before(self, taker: str, request: Backfill) -> int: ...


class Replica:
    """Drives one `Ebt` over the model network and a model disk."""

    def __init__(self, others: Surroundings, node: int, name: str, disk: Disk) -> None:
        self.node = node
        self.name = name
        self.disk = disk
        self.ebt = Ebt(name, disk.heads, others.settings, author_of)
        # Feeds on which a peer's note showed another branch.
        self.diverged: list[tuple[str, str]] = []
        self.unreadable: set[str] = set()
        self.read_seconds = READ_SECONDS
        self.write_seconds = WRITE_SECONDS
        self._others = others
        self._network = others.network
        self._reading: set[Link] = set()
        self._jobs: list[tuple[float, int, Callable[[], None]]] = []
        self._tickets = count()
        for feed in disk.heads:
            self._apply_blocks(feed)
        for feed, floor in disk.floors.items():
            self.ebt.set_floor(feed, floor)
        for feed, keep in disk.wanted.items():
            self.ebt.want(feed, self._now, priority=int(feed != name), keep=keep)

    # What its owner does.

    def follow(self, *feeds: str, keep: int = 0) -> None:
        for feed in feeds:
            self.disk.wanted[feed] = keep
            self.ebt.want(feed, self._now, priority=int(feed != self.name), keep=keep)
        self.react()

    def unfollow(self, feed: str) -> None:
        self.disk.wanted.pop(feed, None)
        self.ebt.unwant(feed, self._now)
        self.react()

    def publish(self, messages: int = 1, log: str = "") -> None:
        feed = f"{self.name}/{log}" if log else self.name
        self.hold(feed, self.disk.head(feed).sequence + messages)

    def block(self, peer: str, blocking: bool = True) -> None:
        """As in SSB, a block is a message, and binds only those who have stored it."""
        sequence = self.disk.head(self.name).sequence + 1
        self._others.blocks.setdefault(self.name, {}).setdefault(peer, []).append(
            (sequence, blocking)
        )
        self.publish()

    def hold(self, feed: str, sequence: int, branch: bytes = TRUNK, first: int = 1) -> None:
        """Set what is stored of a feed, as publishing, an import or a repair does."""
        self.disk.heads[feed] = Head(sequence, branch, first) if sequence else EMPTY
        if first < self.disk.floors.get(feed, 1):  # It has lost the log, and with it the floor.
            self._set_floor(feed, 1)
        self._apply_blocks(feed)
        self._report_stored(feed, self.disk.heads[feed])
        self.react()

    def trim(self, feed: str, before: int) -> None:
        """Drop the front of a log for good. Its head stays, even if no entry does."""
        head = self.disk.head(feed)
        if head.first < before <= head.sequence + 1:
            self._set_floor(feed, before)
            self.hold(feed, head.sequence, head.id, before)

    def set_disk_full(self, full: bool) -> None:
        if full:
            self.ebt.pause("the disk is full")
        else:
            self.ebt.resume(self._now)
        self.react()

    def save_clocks(self) -> None:
        for link in self.ebt.links.values():
            self._save(link)

    def is_busy(self) -> bool:
        return bool(self._jobs)

    # What the network does.

    def link_up(self, peer: int, outbound: bool, now: float) -> None:
        name = self._others.names[peer]
        self._open(name, dialled=outbound, is_leaf=not outbound and name in self._others.leaves)
        self.react()

    def link_down(self, peer: int, now: float) -> None:
        if link := self.ebt.links.get(self._others.names[peer]):
            self._save(link)
            self._reading.discard(link)
            self.ebt.disconnect(link.peer, now)
            self.react()

    def receive(self, peer: int, frame: Any, now: float) -> None:
        self._take(self.ebt.links[self._others.names[peer]], frame)
        self.react()

    def wake(self, now: float) -> None:
        while self._jobs and self._jobs[0][0] <= now:
            heappop(self._jobs)[2]()
        self.ebt.on_timer(now)
        self.react()

    def react(self) -> None:
        for request in self.ebt.take_requests(self._now) if self.ebt.tails.due else ():
            if isinstance(request, Backfill):
                self._later(CALL_SECONDS, partial(self._backfill, request))
            else:
                self._later(self.read_seconds, partial(self._decide, request))
        for peer in self.ebt.take_woken():
            self._serve(self.ebt.links[peer])
        deadline = self.ebt.next_deadline()
        if self._jobs and (deadline is None or self._jobs[0][0] < deadline):
            deadline = self._jobs[0][0]
        self._network.wake_at(self.node, deadline)

    @property
    def _now(self) -> float:
        return self._network.clock.now

    def _later(self, delay: float, job: Callable[[], None]) -> None:
        heappush(self._jobs, (self._now + delay, next(self._tickets), job))

    def _open(self, peer: str, *, dialled: bool, is_leaf: bool) -> None:
        if old := self.ebt.links.get(peer):
            self._save(old)
        native = self._others.is_native(self.name, peer)
        self.ebt.connect(
            peer,
            dict(self.disk.clocks.get(peer, {})),
            self._now,
            dialled=dialled,
            native=native,
            skip_nothing=not native and self._others.classic_skips_nothing,
            firsts=self.disk.firsts.get(peer),
            is_leaf=native and is_leaf,
        )

    def _take(self, link: Link, frame: Frame) -> None:
        try:
            if not isinstance(frame, Run):
                feeds = self.ebt.on_control(link, frame, self._now)
                self.diverged += [(link.peer, feed) for feed in feeds]
            elif self.ebt.on_run(link, frame, self._now):
                restart = frame.feed in link.restarts
                self._later(self.write_seconds, partial(self._write, link.peer, frame, restart))
        except ProtocolError as error:
            self._others.errors.append(f"{self.name} drops {link.peer}: {error}")
            self._network.hang_up(self.node, self._others.numbers[link.peer])

    def _send(self, link: Link, frame: Frame) -> None:
        self._others.send(self, link.peer, frame)

    def _report_stored(self, feed: str, head: Head) -> None:
        self.ebt.stored(feed, head, self._now)

    def _serve(self, link: Link) -> None:
        if link.ended:
            self._network.hang_up(self.node, self._others.numbers[link.peer])
        elif link not in self._reading:
            for frame in self.ebt.take_frames(link):
                self._send(link, frame if link.native else _as_classic(frame))
            if reads := self.ebt.take_reads(link, TURN_FEEDS):
                self._reading.add(link)
                runs = [(read, self._read(read)) for read in reads]
                self._later(self.read_seconds, partial(self._await_line, link, runs))
            elif link.has_notes() and link.opened:
                self._reading.add(link)
                self._later(NOTES_SECONDS, partial(self._await_line, link, []))

    def _read(self, read: Read) -> Run | None:
        if read.feed in self.unreadable:
            return None
        last = min(read.end, read.start + self._others.turn_messages - 1)
        return Run(read.feed, read.start, last, [self.disk.head(read.feed).id])

    def _await_line(self, link: Link, runs: list[tuple[Read, Run | None]]) -> None:
        """The store is read only as fast as the line takes what was read."""
        peer = self._others.numbers[link.peer]
        self._network.when_sent(self.node, peer, partial(self._send_runs, link, runs))

    def _send_runs(self, link: Link, runs: list[tuple[Read, Run | None]]) -> None:
        self._reading.discard(link)
        if self.ebt.links.get(link.peer) is not link:
            return
        for read, run in runs:
            if run is None:
                self.ebt.unreadable(link.peer, read, self._now)
            elif self.ebt.sending(link, run):
                self._send(link, run)
        self._serve(link)
        self.react()

    def _write(self, peer: str, run: Run, restart: bool) -> None:
        held, keep = self.disk.head(run.feed), self.disk.wanted.get(run.feed, 0)
        (branch,) = run.bodies
        may_skip = keep or restart or (not held.messages and author_of(run.feed) != run.feed)
        if run.first > held.sequence + 1 and may_skip:
            held = Head(run.first - 1, branch, run.first)
        if branch == FORGED or held.id not in (b"", branch):
            self.ebt.refuse(peer, run.feed, "its copy is invalid", self._now)
        elif run.first <= held.sequence + 1 <= run.last and not self.ebt.fetching.paused:
            self._others.on_stored(self.name, run.feed, held.sequence + 1, run.last)
            first = max(held.first, run.last - keep + 1) if keep else held.first
            self.hold(run.feed, run.last, branch, first)
        self.ebt.settled(peer, run, self._now)

    def _backfill(self, request: Backfill) -> None:
        """The call is answered as it ends, from what the peer holds then."""
        link, feed, _, before = request
        is_open = self.ebt.links.get(link.peer) is link and not self.ebt.fetching.paused
        first = self._others.held_before(self.name, request) if is_open else before
        held, wanted_from = self.disk.head(feed), self.ebt.holdings.wanted_from(feed)
        start = max(first, before - self._others.turn_messages, wanted_from)
        if start < before == held.first:
            self._others.on_stored(self.name, feed, start, before - 1)
            self.hold(feed, held.sequence, held.id, start)
        self.ebt.backfilled(request, is_lacking=is_open and first >= before)

    def _decide(self, gap: Gap) -> None:
        link, feed, first, _ = gap
        held, is_author = self.disk.head(feed), link.peer == author_of(feed)
        may_drop = is_author and (self.disk.is_relay or not held.messages)
        if may_drop and held.sequence + 1 < first == link.clock.get(feed, 0) + 1:
            self.hold(feed, first - 1, TRUNK, first)
        self.ebt.decided(gap, self._now, restart=may_drop)

    def _set_floor(self, feed: str, floor: int) -> None:
        self.disk.floors[feed] = floor
        self.ebt.set_floor(feed, floor)

    def _apply_blocks(self, feed: str) -> None:
        for peer in self._others.blocks.get(feed, ()):
            blocking = self._others.knows_block(self.disk, feed, peer)
            self.ebt.block(feed, peer, blocking, self._now)

    def _save(self, link: Link) -> None:
        clock = self.disk.clocks.setdefault(link.peer, {})
        firsts = self.disk.firsts.setdefault(link.peer, {})
        for feed, sequence in link.take_unsaved(len(link.unsaved)).items():
            firsts.pop(feed, None)
            if feed in link.firsts:
                firsts[feed] = link.firsts[feed]
            clock.pop(feed, None)
            if sequence is not None:
                clock[feed] = sequence


def _as_classic(frame: Frame) -> Notes:
    """Only what `ebt.replicate` can say."""
    assert isinstance(frame, Notes)
    notes = frame.notes.items()
    return Notes({feed: note and Note(note.sequence, bool(note.eager)) for feed, note in notes})
