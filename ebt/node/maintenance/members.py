"""When each member of a fleet was last heard of. `explain`, the dashboard and metrics share it."""

import sqlite3
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.runtime import paced_map
from ebt_node.replication.receipt_exchange import ReceiptExchange
from ebt_node.replication.state import EbtState
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import listing
from ebt_node.storage.network import peers

# Those that most need a look come first.
MemberState = Literal["silent", "never_heard", "forked", "heard", "connected", "revoked"]
STATES: tuple[MemberState, ...] = get_args(MemberState)


class Member(NamedTuple):
    """One feed on the list of `members_of`, as this node knows it."""

    id: str
    state: MemberState
    # In seconds since 1970: when it was last connected to this node, when anything that it wrote
    # last arrived by any way, and the later of the two.
    last_connected: float | None
    last_arrival: float | None
    last_contact: float | None
    # Its messages and entries that peers have offered, and that are still to come.
    lag: int
    # Its entries that wait for a receipt.
    unreceipted: int


class _Times(NamedTuple):
    """What the store recalls of each member, in seconds since 1970."""

    connected: dict[str, float]
    arrived: dict[str, float]


@dataclass(frozen=True, slots=True)
class MemberReports:
    """Describes the members, and those who have been revoked. This node itself is left out."""

    store: Store
    ebt: EbtState
    manager: ConnectionManager
    receipts: ReceiptExchange
    known_forks: Mapping[str, int]
    silent_seconds: float

    async def everyone(self) -> list[Member]:
        members = self.ebt.holdings.members
        if members.feed is None:
            return []
        listed = {members.feed, *members.admitted, *members.revoked} - {self.ebt.holdings.own_id}
        times, lags = await self.store.read(_recall, None), self.ebt.fetching.lacking()
        return await paced_map(lambda member: self._describe(member, times, lags), listed)

    async def one(self, author: str) -> Member | None:
        """None unless it is a member."""
        if author not in self.ebt.holdings.members or author == self.ebt.holdings.own_id:
            return None
        times = await self.store.read(_recall, author)
        return self._describe(author, times, self.ebt.fetching.lacking())

    def _describe(self, member: str, times: _Times, lags: Mapping[str, int]) -> Member:
        now, holdings = time.time(), self.ebt.holdings
        feeds, peer = holdings.feeds_of(member), self.manager.peers.get(member)
        connected = now if peer else times.connected.get(member)
        arrived = times.arrived.get(member)
        contact = max(connected or 0, arrived or 0) or None
        state: MemberState
        if holdings.is_shunned(member):
            state = "revoked"
        elif contact is None:
            state = "never_heard"
        elif now - contact > self.silent_seconds and not peer:
            state = "silent"
        elif any(feed in self.known_forks for feed in feeds):
            state = "forked"
        else:
            state = "connected" if peer and not peer.is_unresponsive else "heard"
        lag = sum(lags.get(feed, 0) for feed in feeds)
        unreceipted = sum(map(self.receipts.unreceipted, feeds))
        return Member(member, state, connected, arrived, contact, lag, unreceipted)


def _recall(db: sqlite3.Connection, author: str | None) -> _Times:
    return _Times(peers.last_seen(db, author), listing.last_arrivals(db, author))
