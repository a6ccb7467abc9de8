"""Builds a fleet, sends its devices on their visits, and keeps the figures.

The relays form a binary tree, and headquarters stays connected to the first.
"""

from array import array
from collections.abc import Callable, Iterator
from functools import partial
from math import inf

from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.scheduler import SchedulerState
from ebt_node.replication.settings import Settings
from ebt_node.sim.fleet import records
from ebt_node.sim.fleet.device import Device, Visit
from ebt_node.sim.fleet.headquarters import Headquarters
from ebt_node.sim.fleet.settings import MAX_LAST_SYNCS, FleetSettings
from ebt_node.sim.fleet.station import Station
from ebt_node.sim.network import Network
from ebt_node.sim.replica import TRUNK, Disk
from ebt_node.sim.replicas import Replicas
from ebt_node.storage.feeds.edges import Edges
from ebt_node.storage.feeds.indexes import FOLLOW
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import SEED_BYTES, Identity

HEADQUARTERS = 0
_HEADQUARTERS_SEED = (2).to_bytes(SEED_BYTES)
# A sync takes more than this many after its dial, so a cut within them always breaks it.
_ROUND_TRIPS = 7
# What a node reads from its store for one write.
TURN_BYTES = 256 << 10


def relay_dialled_by(node: int) -> int:
    """Relays are numbered from 1 and form a binary tree, whose root headquarters dials."""
    return node // 2 or 1


class Fleet(Replicas):
    """Headquarters follows every member, and the relays have heard so, before the first entry."""

    def __init__(self, network: Network, plan: FleetSettings) -> None:
        super().__init__(network, Settings())
        self._plan = plan
        self._random = network.random("fleet")
        identity = Identity.from_seed(_HEADQUARTERS_SEED)
        self.reader = identity.id
        self._sizes = records.sizes(self.reader, plan.size)
        self.turn_messages = max(1, TURN_BYTES // self._sizes.entry)
        self.names = [
            self.reader,
            *(records.id_for(f"relay{n + 1}") for n in range(plan.relays)),
            *(records.id_for(f"device{n + 1}") for n in range(plan.devices)),
        ]
        self.numbers = {name: node for node, name in enumerate(self.names)}
        self.servers = [self._add_server(node, identity) for node in range(1 + plan.relays)]
        self.devices: list[Device] = []
        # In seconds: from an entry's writing to headquarters, and to its receipt's return.
        self.deliveries, self.receipts = array("d"), array("d")
        self.syncs = array("d")
        self.visits = 0
        self._bytes_before = [0] * len(self.servers)

    def link_servers(self) -> None:
        """They exchange their clocks, which is left out of the counts."""
        for node in (HEADQUARTERS, *range(2, len(self.servers))):
            self.network.connect(node, relay_dialled_by(node))
        self.network.clock.run_until(self.network.clock.is_idle, timeout=inf)
        self.network.counters.clear()
        self._bytes_before = list(map(self.network.bytes_moved, range(len(self.servers))))

    def start_devices(self) -> None:
        plan, clock = self._plan, self.network.clock
        online = round(plan.online * plan.devices)
        for index, name in enumerate(self.names[len(self.servers) :]):
            relay, is_online = 1 + index % plan.relays, index < online
            start = clock.now + plan.period * (1 + self._random.random())
            first_dial = start + plan.period * (-1 if is_online else self._random.random())
            device = Device(len(self.network), name, relay, start, first_dial, is_online)
            self.network.add(device, nat=True)
            self.devices.append(device)
            clock.at(first_dial, self._come_online if is_online else self._visit, device)

    def server_bytes(self, node: int) -> int:
        return self.network.bytes_moved(node) - self._bytes_before[node]

    def trimmed(self, device: Device) -> int:
        return device.disk.head(device.log).first - 1

    # What the members report.

    def message_sizes(self, feed: str, first: int, last: int) -> list[int]:
        if ids.is_log(feed):
            return [self._sizes.entry] * (last - first + 1)
        return self._sizes.enrolment[first - 1 : last]

    def on_stored(self, holder: str, feed: str, first: int, last: int) -> None:
        if holder == self.reader and ids.is_log(feed):
            device = self.devices[self.numbers[ids.author_of(feed)] - len(self.servers)]
            self.deliveries.extend(self._ages(device, range(first, last + 1)))

    def on_receipted(self, device: Device, entries: range) -> None:
        self.receipts.extend(self._ages(device, entries))

    def on_synced(self, device: Device, seconds: float) -> None:
        self.syncs.append(seconds)

    # The devices' days.

    def _come_online(self, device: Device) -> None:
        visit = self._dial(device)
        for index in range(self._plan.entries):
            self.network.clock.at(device.start + index * self._plan.delay, visit.append)

    def _visit(self, device: Device) -> None:
        """A device goes on visiting until it holds no entry, and has none left to write."""
        plan, network = self._plan, self.network
        age = network.clock.now - device.start
        written = min(plan.entries, 1 + int(age / plan.delay)) if plan.delay else plan.entries
        device.last_syncs += written == plan.entries
        device.disk.heads[device.log] = Head(written, TRUNK, 1 + self.trimmed(device))
        self._dial(device, on_end=partial(self._rest, device, network.clock.now + plan.period))
        if self._random.random() < plan.cut:
            round_trip = 2 * network.latency(device.node, device.relay)
            unsent = written - self.servers[device.relay].disk.head(device.log).sequence
            sending = unsent * self._sizes.entry / (plan.bandwidth or inf)
            delay = round_trip + self._random.random() * (_ROUND_TRIPS * round_trip + sending)
            network.clock.after(delay, network.cut, device.node, device.relay)

    def _rest(self, device: Device, until: float) -> None:
        self.network.replace(device.node, device)
        if self.trimmed(device) < self._plan.entries and device.last_syncs < MAX_LAST_SYNCS:
            self.network.clock.at(until, self._visit, device)

    def _dial(self, device: Device, on_end: Callable[[], None] = lambda: None) -> Visit:
        self.visits += 1
        self.network.replace(device.node, visit := Visit(self, device, on_end))
        self.network.dial(device.node, device.relay)
        return visit

    def _ages(self, device: Device, entries: range) -> Iterator[float]:
        age, delay = self.network.clock.now - device.start, self._plan.delay
        return (age - (entry - 1) * delay for entry in entries)

    def _add_server(self, node: int, identity: Identity) -> Station:
        members = self.names[1:]
        edges = {self.reader: Edges.of(dict.fromkeys(members, FOLLOW))}
        state = SchedulerState(edges, {}, [], [], set(), {}, self.reader, None)
        disk = Disk({self.reader: Head(len(members), TRUNK)}, is_relay=node != HEADQUARTERS)
        if node == HEADQUARTERS:
            server: Station = Headquarters(self, node, identity, disk, state)
        else:
            server = Station(self, node, self.names[node], disk, ReceiptBook({}), state)
        self.network.add(server, bandwidth=self._plan.relay_bandwidth or inf)
        return server
