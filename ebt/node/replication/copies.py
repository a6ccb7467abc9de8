"""Which entries of an own log peers have said that they hold."""

from dataclasses import dataclass

from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.fork_detection import ForkDetector
from ebt_node.node.replication.sessions import Session, Sessions
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.network import peers

# How long connected peers get to say it afresh. One that stays silent counts for nothing.
ANSWER_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Copies:
    """A peer that is connected counts by what it says now, and any other by what it said last."""

    driver: EbtDriver
    sessions: Sessions
    forks: ForkDetector
    store: Store
    committer: Committer

    async def of(self, log: str) -> list[range]:
        connected = self.sessions.by_peer
        with self.driver.refreshing_claims(log):
            await self.driver.changed.within(
                ANSWER_SECONDS,
                lambda: (
                    not self.sessions.expected()
                    and all(self._has_spoken(one, log) for one in connected.values())
                ),
            )
        await self.committer.flush()  # The clock of a peer that has just left is being saved.
        held = await self.store.read(peers.ranges_held, log)
        held |= dict.fromkeys(self.sessions.expected(), (1, 0))
        for peer, session in connected.items():
            link = session.link
            last = link.clock.get(log, 0) if self._has_spoken(session, log) else 0
            held[peer] = link.firsts.get(log, 1), last
        # A copy that is longer than ours may be of another history.
        longest = self.driver.state.holdings.head(log).sequence
        return [range(first, last + 1) for first, last in held.values() if last <= longest]

    def _has_spoken(self, session: Session, log: str) -> bool:
        link = session.link
        return link.heard and log not in link.dated and not self.forks.is_busy(session.peer)
