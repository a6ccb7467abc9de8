"""Starts a task for each request that the EBT machine makes about the tails of logs."""

from dataclasses import dataclass

from ebt_node.node.feeds.known_receipts import ReceiptsStored
from ebt_node.node.replication.backfill import Backfiller
from ebt_node.node.replication.driver import EbtDriver, TailsDue
from ebt_node.node.replication.restarts import Restarts
from ebt_node.node.replication.sessions import Sessions
from ebt_node.node.runtime import now
from ebt_node.replication.tails import Backfill


@dataclass(frozen=True, slots=True)
class TailRequests:
    """A task belongs to its peer's connection, and ends with it."""

    driver: EbtDriver
    sessions: Sessions
    backfiller: Backfiller
    restarts: Restarts

    def on_receipts(self, event: ReceiptsStored) -> None:
        """A receipt may show that what we hold has reached its reader."""
        with self.driver.step() as ebt:
            for log in {receipt.log for receipt in event.receipts}:
                ebt.reconsider_gaps(log)

    def on_due(self, _: TailsDue) -> None:
        with self.driver.step() as ebt:
            for request in ebt.take_requests(now()):
                peer = self.sessions.by_peer[request.link.peer].peer
                if isinstance(request, Backfill):
                    peer.tasks.spawn(self.backfiller.run(peer, request))
                else:
                    peer.tasks.spawn(self.restarts.decide(peer, request))
