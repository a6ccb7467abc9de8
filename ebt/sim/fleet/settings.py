"""The options of `ebt-node sim fleet`."""

from dataclasses import dataclass

from ebt_node.checks import check_range
from ebt_node.sim.limits import MAX_BANDWIDTH, MAX_DELIVERIES, MAX_MESSAGES, check_size
from ebt_node.sim.settings import LinkSettings, option
from ebt_node.storage.formats.values import MAX_ENTRY_BYTES

MAX_DEVICES = 1_000_000
MAX_RELAYS = 1000
# Each relay, and headquarters, holds every device's feeds.
MAX_COPIES = 2_000_000
MAX_VISITS = 5_000_000
MAX_BYTES = 100 * 10**9
# After its last entry, a device syncs at most this often to get its receipts.
MAX_LAST_SYNCS = 100
# An entry's limit counts the header that msgpack gives its bytes.
MAX_VALUE_BYTES = MAX_ENTRY_BYTES - 5
MAX_WAIT_SECONDS = 30 * 86_400


@dataclass(frozen=True, kw_only=True)
class FleetSettings(LinkSettings):
    """Run devices that come and go, relays and a headquarters, until every entry is trimmed.

    It fails if a device still holds an entry 100 syncs after it wrote its last.
    """

    devices: int = option(100, "How many devices there are.")
    relays: int = option(1, "How many relays share them.")
    entries: int = option(10, "How many entries each device writes.")
    size: int = option(100, "The bytes of an entry's value.")
    delay: float = option(60.0, "Seconds between a device's entries.")
    period: float = option(600.0, "Seconds between a device's syncs.")
    online: float = option(0.0, "The share of devices that stay connected instead.")
    cut: float = option(0.02, "The share of syncs whose connection is cut.")
    bandwidth: int | None = option(None, "Bytes a second that each device can send, and receive.")
    relay_bandwidth: int | None = option(None, "The same for each relay, and for headquarters.")
    retransmit: bool = option(True, "Lost frames come late, as over TCP. EBT needs that.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "devices", low=1, high=MAX_DEVICES)
        check_range(self, "relays", low=1, high=MAX_RELAYS)
        check_range(self, "entries", low=1, high=MAX_MESSAGES)
        check_range(self, "size", low=0, high=MAX_VALUE_BYTES)
        check_range(self, "delay", low=0, high=MAX_WAIT_SECONDS)
        check_range(self, "period", low=0.001, high=MAX_WAIT_SECONDS)
        check_range(self, "online", "cut", low=0, high=1)
        if self.relay_bandwidth is not None:
            check_range(self, "relay_bandwidth", low=1, high=MAX_BANDWIDTH)
        self.check_nothing_is_lost()
        servers = self.relays + 1
        check_size("(devices + relays) × relays", (self.devices + servers) * servers, MAX_COPIES)
        copies = self.devices * servers * self.entries
        check_size("devices × relays × entries", copies, MAX_DELIVERIES)
        check_size("devices × relays × entries × size", copies * self.size, MAX_BYTES)
        last_syncs = 2 / max(1 - self.cut, 2 / MAX_LAST_SYNCS)
        syncs = self.entries * self.delay / self.period + last_syncs
        check_size("the number of syncs", self.devices * (1 - self.online) * syncs, MAX_VISITS)
