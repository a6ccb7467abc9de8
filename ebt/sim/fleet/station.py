"""One running member of a fleet: a replica with the real scheduler and exchange of receipts.

It drives those as `ebt_node.node` does, with the same round trips. It checks no signature.
"""

from collections.abc import Callable, Iterable
from typing import Protocol

from ebt_node.netproto.ebt import receipts as receipt_frames
from ebt_node.netproto.ebt.frames import Frame
from ebt_node.replication import leaves
from ebt_node.replication.link import Link
from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.receipt_exchange import ReceiptExchange, ReceiptLink
from ebt_node.replication.scheduler import Scheduler, SchedulerState, Scope
from ebt_node.sim.fleet import wire
from ebt_node.sim.fleet.records import ANNOUNCEMENT, ASK, LOG
from ebt_node.sim.replica import Disk, Replica, Surroundings
from ebt_node.sim.ssb_sizes import wire_bytes
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.formats.receipts import Receipt
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import ids
from ebt_node.storage.network.peers import MAX_REMEMBERED_VISITORS

_SCOPE = Scope(hops=2, logs=["*"])


class FleetSurroundings(Surroundings, Protocol):
    # The id of headquarters.
    reader: str

    def size_of(self, frame: Frame) -> int: ...


class Station(Replica):
    """As it is, this is a relay. Headquarters and a device each add their part."""

    def __init__(
        self,
        fleet: FleetSurroundings,
        node: int,
        name: str,
        disk: Disk,
        book: ReceiptBook,
        state: SchedulerState,
    ) -> None:
        super().__init__(fleet, node, name, disk)
        self._others: FleetSurroundings = fleet
        self.book = book
        self.exchange = ReceiptExchange(self.ebt, book, relays=disk.is_relay)
        self._scheduler = Scheduler(self.ebt, state, _SCOPE, self._now)
        self._choose_feeds()
        self._scheduler.start(self._now)
        # By peer: the frames that will leave in one write, and the request to settle that waits.
        self._unwritten: dict[str, list[Frame]] = {}
        self._settles_owed: dict[str, int] = {}
        # What a peer says of receipts waits until we know which logs it shares.
        self._unread: dict[str, list[receipt_frames.Frame]] = {}
        self.most_connections = 0

    def link_up(self, peer: int, outbound: bool, now: float) -> None:
        self.most_connections = max(self.most_connections, len(self._network.peers(self.node)))
        if outbound:
            self._shake_hands(peer, 0)

    def link_down(self, peer: int, now: float) -> None:
        self.exchange.disconnect(name := self._others.names[peer])
        self._settles_owed.pop(name, None)
        self._unread.pop(name, None)
        super().link_down(peer, now)

    def receive(self, peer: int, frame: wire.Write, now: float) -> None:
        name = self._others.names[peer]
        match frame:
            case wire.FeedFrames(frames):
                for one in frames:
                    self._take(self.ebt.links[name], one)
                self._open_receipts(self.ebt.links[name])
            case wire.ReceiptFrames(frames) if name in self.exchange.links:
                self._take_receipt_frames(self.exchange.links[name], frames)
            case wire.ReceiptFrames(frames):
                self._unread.setdefault(name, []).extend(frames)
            case wire.Handshake(step) if step + 1 < len(wire.HANDSHAKE_BYTES):
                self._shake_hands(peer, step + 1)
            case wire.Handshake():
                offer = wire.Offer(self.ebt.holdings.feed_count)
                self._network.send(self.node, peer, offer, wire.OFFER_BYTES)
                self._open(name, dialled=True, is_leaf=False)
            case wire.Offer(feeds):
                self._network.send(self.node, peer, wire.Answer(), wire.ANSWER_BYTES)
                is_leaf = leaves.is_leaf(feeds, self.ebt.holdings)
                self._open(name, dialled=False, is_leaf=is_leaf)
            case wire.Goodbye(is_reply=False):
                self._network.send(self.node, peer, wire.Goodbye(True), wire.GOODBYE_BYTES)
        self.react()

    def react(self) -> None:
        super().react()
        unwritten, self._unwritten = self._unwritten, {}
        for peer, frames in unwritten.items():
            size = wire_bytes(sum(map(self._others.size_of, frames)), len(frames))
            self._network.send(self.node, self._others.numbers[peer], wire.FeedFrames(frames), size)
        for peer in self.exchange.take_woken():
            while waiting := self.exchange.take_frames(self.exchange.links[peer]):
                size = wire_bytes(sum(map(len, map(receipt_frames.encode, waiting))), len(waiting))
                write = wire.ReceiptFrames(waiting)
                self._network.send(self.node, self._others.numbers[peer], write, size)

    def paced(self, work: Callable[[list[str]], None], pause: float) -> Callable[[str], None]:
        """A function that has `work` done on a log at once, or else at the end of a pause."""
        waiting: dict[str, None] = {}
        is_running = False

        def add(log: str) -> None:
            nonlocal is_running
            waiting[log] = None
            if not is_running:
                is_running = True
                self._later(self.write_seconds, run)

        def run() -> None:
            nonlocal is_running
            logs = list(waiting)
            waiting.clear()
            if is_running := bool(logs):
                work(logs)
                self._later(pause, run)

        return add

    def store_receipts(self, receipts: Iterable[Receipt], source: str | None) -> None:
        new = [receipt for receipt in receipts if self.book.is_news(receipt)]
        for receipt in new:
            self.book.put(receipt)
        self.exchange.stored(new, source)

    def _shake_hands(self, peer: int, step: int) -> None:
        self._network.send(self.node, peer, wire.Handshake(step), wire.HANDSHAKE_BYTES[step])

    def _send(self, link: Link, frame: Frame) -> None:
        self._unwritten.setdefault(link.peer, []).append(frame)

    def _open_receipts(self, link: Link) -> None:
        if link.peer not in self.exchange.links and link.has_shown_what_it_shares():
            early = self._unread.pop(link.peer, ())
            self._take_receipt_frames(self.exchange.connect(link.peer), early)

    def _take_receipt_frames(
        self, link: ReceiptLink, frames: Iterable[receipt_frames.Frame]
    ) -> None:
        for frame in frames:
            if isinstance(frame, receipt_frames.Receipts):
                self.store_receipts(self.exchange.offered(frame), link.peer)
            elif isinstance(frame, receipt_frames.Settle):
                self._settles_owed[link.peer] = frame.number
                self.exchange.pull(link)
            else:
                self.exchange.on_control(link, frame)
        if link.peer in self._settles_owed and link.has_pulled_all:
            self.exchange.say_settled(link, self._settles_owed.pop(link.peer))

    def _report_stored(self, feed: str, head: Head) -> None:
        held, run = self.ebt.holdings.head(feed).sequence, Appended(feed, head)
        log, reader = feed if ids.is_log(feed) else f"{feed}/{LOG}", self._others.reader
        if feed != log and held < ANNOUNCEMENT <= head.sequence:
            run.indexed.logs.append(log)
        self._scheduler.stored(run, {}, self._now, signed_here=False)
        self._choose_feeds()
        if feed != log and held < ASK <= head.sequence:
            self.book.set_asks({(log, reader): True})
            self.exchange.on_news(log, [reader])
        elif feed == log and not held and not log.startswith(self.name):
            self.exchange.on_news(log, [reader])

    def _choose_feeds(self) -> None:
        while self._scheduler.advance(self._now):
            pass

    def _save(self, link: Link) -> None:
        """A node remembers only its latest visitors."""
        clocks = self.disk.clocks
        clocks[link.peer] = clocks.pop(link.peer, {})
        super()._save(link)
        if len(clocks) > MAX_REMEMBERED_VISITORS:
            del clocks[oldest := next(iter(clocks))], self.disk.firsts[oldest]
