"""Waits until enough direct peers have said that they hold a message. They sign nothing."""

import asyncio
import math
from dataclasses import dataclass
from functools import partial

from ebt_node.errors import NetworkError
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.fork_detection import ForkDetector
from ebt_node.node.replication.sessions import Sessions
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.network import peers

# A classic peer acknowledges nothing, so it is asked this often.
ASK_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class NextHop:
    """Answers `held_by`, from what connected peers say and what others said before they left."""

    driver: EbtDriver
    sessions: Sessions
    forks: ForkDetector
    store: Store
    committer: Committer

    async def wait(self, feed: str, sequence: int, count: int, timeout: float | None) -> list[str]:
        await self.committer.flush()  # The clock of a peer that has just left is being saved.
        remembered = await self.store.read(peers.holders_of, feed, sequence)
        # The end of each peer's copy as it last said, for those whose copy includes the sequence.
        ends = {peer: end for peer, end in remembered.items() if peer not in self.sessions.by_peer}
        holders = partial(self._holders, feed, sequence, ends)
        asking = asyncio.create_task(self._ask_classic_peers(feed))
        try:
            with self.driver.refreshing_claims(feed):
                await self.driver.changed.within(timeout, lambda: len(holders()) >= count)
        finally:
            asking.cancel()
        if len(found := holders()) < count:
            raise NetworkError(
                f"only {len(found)} of {count} peers hold sequence {sequence} of {feed};"
                " connect to more peers that fetch it"
            )
        return found

    def _holders(self, feed: str, sequence: int, ends: dict[str, int]) -> list[str]:
        # This runs after every step, so it passes over the peers that never held the feed.
        sharing = [link.peer for link in self.driver.state.audience.of(feed)]
        for session in filter(
            None, map(self.sessions.by_peer.get, dict.fromkeys([*sharing, *ends]))
        ):
            peer, link = session.peer.id, session.link
            if link.heard and feed not in link.dated:
                last = link.clock.get(feed, 0)
                holds = link.firsts.get(feed, 1) <= sequence <= last
                # A copy that is being searched for a fork may be of another history.
                if holds and not self.forks.is_busy(session.peer):
                    ends[peer] = last
                else:
                    ends.pop(peer, None)
        # So may one of an own feed that is longer than ours, until we have fetched the rest.
        holdings = self.driver.state.holdings
        longest = holdings.head(feed).sequence if feed.startswith(holdings.own_id) else math.inf
        return [peer for peer, last in ends.items() if 0 < last <= longest]

    async def _ask_classic_peers(self, feed: str) -> None:
        while True:
            await asyncio.sleep(ASK_SECONDS)
            sessions = self.sessions.by_peer.values()
            silent = [one for one in sessions if not one.link.native and feed in one.link.sent]
            await asyncio.gather(*(session.confirm_by_clock() for session in silent))
