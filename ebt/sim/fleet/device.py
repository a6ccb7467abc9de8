"""A device writes entries, brings them to its relay, and trims what headquarters has signed for."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.scheduler import SchedulerState
from ebt_node.sim.fleet import wire
from ebt_node.sim.fleet.records import ANNOUNCEMENT, LOG
from ebt_node.sim.fleet.station import FleetSurroundings, Station
from ebt_node.sim.replica import TRUNK, Disk
from ebt_node.storage.feeds.retention import first_unreceipted
from ebt_node.storage.formats.receipts import Receipt
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import ids

TRIMMING_PAUSE_SECONDS = 2.0

# Each step of a sync says what it waits for.
_Steps = Iterator[Callable[[], object]]


class DeviceSurroundings(FleetSurroundings, Protocol):
    def on_receipted(self, device: "Device", entries: range) -> None: ...

    def on_synced(self, device: "Device", seconds: float) -> None: ...


@dataclass(slots=True, eq=False)
class Device:
    """What lasts from one visit to the next. Between those it is a node that does nothing."""

    node: int
    name: str
    relay: int
    # When it writes its first entry, and when it first dials.
    start: float
    first_dial: float
    is_online: bool
    log: str = field(init=False)
    disk: Disk = field(init=False)
    receipt: Receipt | None = None
    # How often it has dialled since it wrote its last entry.
    last_syncs: int = 0

    def __post_init__(self) -> None:
        self.log = ids.log_key(self.name, LOG)
        self.disk = Disk({self.name: Head(ANNOUNCEMENT, TRUNK)})

    def link_up(self, *event: Any) -> None:
        """Nobody dials a device."""

    link_down = receive = wake = link_up


class Visit(Station):
    """A device while it runs `ebt-node sync`, or `serve` if it stays online."""

    def __init__(
        self, fleet: DeviceSurroundings, device: Device, on_end: Callable[[], None]
    ) -> None:
        book = ReceiptBook({(device.log, fleet.reader): True}, filter(None, [device.receipt]))
        state = SchedulerState({}, {}, [device.log], [], set(), {}, None, None)
        super().__init__(fleet, device.node, device.name, device.disk, book, state)
        self._others: DeviceSurroundings = fleet
        self._device = device
        self._on_end = on_end
        self._trim_soon = self.paced(lambda logs: self._trim(), TRIMMING_PAUSE_SECONDS)
        self._steps = iter(()) if device.is_online else self._sync()
        self._awaited = next(self._steps, None)

    def append(self) -> None:
        head = self.disk.head(self._device.log)
        self.hold(self._device.log, head.sequence + 1, first=head.first)

    def link_down(self, peer: int, now: float) -> None:
        self._awaited = None
        super().link_down(peer, now)
        self._on_end()

    def react(self) -> None:
        super().react()
        while self._awaited is not None and self._awaited():
            self._awaited = None  # The step itself may react.
            self._awaited = next(self._steps, None)
            super().react()

    def store_receipts(self, receipts: Iterable[Receipt], source: str | None) -> None:
        super().store_receipts(receipts, source)
        device = self._device
        before, device.receipt = device.receipt, self.book.get(device.log, self._others.reader)
        if device.receipt is not None and device.receipt is not before:
            first = before.last + 1 if before else 1
            self._others.on_receipted(device, range(first, device.receipt.last + 1))
            if device.is_online:
                self._trim_soon(device.log)

    def _sync(self) -> _Steps:
        began, relay = self._now, self._others.names[self._device.relay]
        yield lambda: relay in self.ebt.links
        link = self.ebt.links[relay]
        yield partial(self.ebt.is_level, link)
        while not link.has_answered(link.asked):
            yield partial(link.has_answered, self.ebt.probe(link))
            yield partial(self.ebt.is_level, link)
        self.exchange.pull(receipts := self.exchange.links[relay])
        yield lambda: receipts.has_pulled_all
        number = self.exchange.ask_to_settle(receipts)
        yield lambda: receipts.settled >= number
        self._trim()
        self._others.on_synced(self._device, self._now - began)
        self._network.send(self.node, self._device.relay, wire.Goodbye(False), wire.GOODBYE_BYTES)
        self._network.hang_up(self.node, self._device.relay)

    def _trim(self) -> None:
        log, receipt = self._device.log, self._device.receipt
        if receipt is not None:
            self.trim(log, first_unreceipted(self.disk.head(log).first, receipt.entries))
