"""The member of a fleet that reads every log, and signs receipts."""

from ebt_node.replication.receipt_book import ReceiptBook
from ebt_node.replication.scheduler import SchedulerState
from ebt_node.sim.fleet.station import FleetSurroundings, Station
from ebt_node.sim.replica import Disk
from ebt_node.storage.formats import receipts
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

SIGNING_PAUSE_SECONDS = 0.05


class Headquarters(Station):
    def __init__(
        self,
        fleet: FleetSurroundings,
        node: int,
        identity: Identity,
        disk: Disk,
        state: SchedulerState,
    ) -> None:
        super().__init__(fleet, node, identity.id, disk, ReceiptBook({}), state)
        self._identity = identity
        self._sign_soon = self.paced(self._sign, SIGNING_PAUSE_SECONDS)

    def _report_stored(self, feed: str, head: Head) -> None:
        super()._report_stored(feed, head)
        if ids.is_log(feed):
            self._sign_soon(feed)

    def _sign(self, logs: list[str]) -> None:
        heads = {log: self.disk.head(log) for log in logs}
        self.store_receipts(
            (
                receipts.create(self._identity, log, head.first, head.sequence, head.id)
                for log, head in heads.items()
            ),
            source=None,
        )
