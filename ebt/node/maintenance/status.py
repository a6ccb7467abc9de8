"""What a node says about itself and its peers."""

import sqlite3
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from ebt_node.errors import HomeBusyError, StorageError
from ebt_node.node.feeds.missing_past import MissingPast
from ebt_node.node.home import OpenHome
from ebt_node.node.peers.address_book import AddressBook
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.node.peers.peer import Need, Peer
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.replication import shortfalls
from ebt_node.replication.fetching import Progress
from ebt_node.replication.state import EbtState
from ebt_node.storage.db import database, wal
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import forks
from ebt_node.storage.keys import ids
from ebt_node.storage.network import peers as stored_peers

MAX_GAPS_SHOWN = 5

PeerStanding = Literal[
    "offline", "stopped", "unresponsive", "stalled", "paused", "syncing", "level", "connected"
]
SyncState = Literal["paused", "offline", "stalled", "incomplete", "syncing", "up_to_date"]


@dataclass(frozen=True, slots=True)
class PeerInfo:
    """A peer that is connected, or is being dialled."""

    id: str
    # Where we dial it. None if it dialled us.
    address: str | None
    connected: bool
    # "ebt-node", "ssb" or "libp2p", once that is known. "room" if it is only for tunnels.
    protocol: str | None = None
    # When the connection began, in seconds since 1970.
    since: float | None = None
    # Messages and TCP bytes, on this connection.
    received: int = 0
    sent: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    # We have nothing more to ask of it or to send it.
    level: bool = False
    # Why it is not connected, not replicating, or cannot become level.
    error: str | None = None
    # The id of the room that it is connected through. None if the connection is direct.
    room: str | None = None
    # All of the above in a word. A peer that exchanges no feeds is only "connected".
    state: PeerStanding = "offline"


@dataclass(frozen=True, slots=True)
class Status:
    """What a node holds, and how far it is with catching up."""

    id: str
    # Where peers can dial this node. None if it listens nowhere.
    address: str | None
    # Main feeds and named logs of which anything is held, and their messages and entries.
    feeds: int
    logs: int
    messages: int
    peers: int
    forks: int
    progress: Progress
    # If more was offered and nobody sends it: "stalled", or "incomplete" if those peers have left.
    sync: SyncState
    # The feed of `members_of`, and how many it follows. Both are None without that setting.
    members_of: str | None
    members: int | None
    # What needs the owner's attention, a sentence each.
    warnings: list[str]


class HasWarnings(Protocol):
    """A service that may need its owner's attention."""

    def warnings(self) -> list[str]: ...


@dataclass(frozen=True, slots=True)
class StatusReporter:
    """Answers `status`, `peers` and `progress`."""

    opened: OpenHome
    ebt: EbtState
    manager: ConnectionManager
    book: AddressBook
    dial_errors: Mapping[str, str]
    services: Sequence[HasWarnings]
    # These come from the store, so that a node that is not running can give them too.
    receipt_warnings: Callable[[sqlite3.Connection], list[str]]
    missing_past: MissingPast

    async def status(self) -> Status:
        holdings, store = self.ebt.holdings, self.opened.store
        logs = sum(map(ids.is_log, holdings.heads))
        warnings = [text for service in self.services for text in service.warnings()]
        warnings += await store.read(self.receipt_warnings)
        warnings += await self.missing_past.of_all()
        progress = self.ebt.fetching.progress()
        return Status(
            id=holdings.own_id,
            address=next(iter(self.manager.ssb_addresses()), None),
            feeds=len(holdings.heads) - logs,
            logs=logs,
            messages=holdings.messages,
            peers=sum(not peer.connection.closed for peer in self.manager.peers.values()),
            forks=await store.read(forks.count),
            progress=progress,
            sync=self._sync_state(progress),
            members_of=holdings.members.feed,
            members=len(holdings.members.admitted) if holdings.members.feed else None,
            warnings=warnings + await self._gaps() + await _wal_warnings(store),
        )

    def peers(self) -> list[PeerInfo]:
        """Those that are connected, then those that are being dialled."""
        manager = self.manager
        return [*map(self.describe, manager.peers.values())] + [
            PeerInfo(
                peer_id,
                self.book.best(peer_id),
                connected=False,
                error=self._objection(peer_id) or self.dial_errors.get(peer_id),
            )
            for peer_id in self.book
            if peer_id not in manager.peers
        ]

    def describe(self, peer: Peer) -> PeerInfo:
        link = self.ebt.links.get(peer.id)
        shortfall = next(iter(shortfalls.of_link(self.ebt, link)), None) if link else None
        protocol = None if link is None else "ebt-node" if link.native else "ssb"
        if not peer.carries_feeds:
            protocol = "room"
        error = peer.error or shortfall if peer.carries_feeds else None
        return PeerInfo(
            id=peer.id,
            address=None if peer.address is None else str(peer.address),
            connected=not peer.connection.closed,
            protocol=protocol if isinstance(peer, SsbPeer) else "libp2p",
            since=peer.since,
            level=link is not None and self.ebt.is_level(link) and not shortfall,
            error=error,
            room=peer.through_room,
            state="stopped" if error else self._standing(peer),
            **peer.traffic()._asdict(),
        )

    def refuse_if_elsewhere(self) -> None:
        if self.opened.runs_elsewhere:
            raise HomeBusyError(
                "another node runs in this home, and only it knows its peers and its progress;"
                " ask that one, as `ebt-node status` does if it is `serve`"
            )

    def _standing(self, peer: Peer) -> PeerStanding:
        ebt, link = self.ebt, self.ebt.links.get(peer.id)
        if peer.connection.closed:
            return "offline"
        if peer.is_unresponsive:
            return "unresponsive"
        if link is None:
            return "connected"
        if ebt.is_level(link):
            return "level"
        if ebt.pause_cause:
            return "paused"
        sources = ebt.fetching.sources
        is_stalled = peer.id in sources.suspects and sources.offers_anything(peer.id)
        return "stalled" if is_stalled else "syncing"

    def _sync_state(self, progress: Progress) -> SyncState:
        if self.ebt.pause_cause:
            return "paused"
        replicating = (peer for peer in self.manager.peers.values() if peer.id in self.ebt.links)
        standings = {peer.id: self._standing(peer) for peer in replicating}
        there = [peer for peer in standings if standings[peer] not in ("offline", "unresponsive")]
        if not there:
            return "offline"
        if progress.current < progress.total:
            working = (peer for peer in there if standings[peer] == "syncing")
            if any(map(self.ebt.fetching.awaits, working)):
                return "syncing"
            is_stuck = "stalled" in standings.values() or self.ebt.fetching.beyond_gaps()
            return "stalled" if is_stuck else "incomplete"
        has_heard = any(self.ebt.links[peer].heard for peer in there)
        return "up_to_date" if has_heard and not self.ebt.is_choosing else "syncing"

    def _objection(self, peer_id: str) -> str | None:
        return self.manager.objection_for(peer_id, Need.at(tuple(self.book.addresses(peer_id))))

    async def _gaps(self) -> list[str]:
        """The wanted logs that peers have been seen to hold more of, beyond a gap."""
        ebt, remembered = self.ebt, await self.opened.store.read(stored_peers.tails_out_of_reach)
        tails = [tail for tail in remembered if tail.peer not in ebt.links]
        for link in ebt.links.values():
            tails += shortfalls.tails_out_of_reach(ebt, link)
        stuck = {
            tail.feed: tail
            for tail in tails
            if tail.feed in ebt.holdings.wanted and not ebt.fetching.sources.offers(tail.feed)
        }
        shown = [shortfalls.describe_gap(ebt, tail) for tail in stuck.values()][:MAX_GAPS_SHOWN]
        more = len(stuck) - len(shown)
        return [*shown, f"{more:,} more logs have such a gap"] if more else shown


async def _wal_warnings(store: Store) -> list[str]:
    if not (pinned := await _pinned_bytes(store)):
        return []
    return [
        f"a reader keeps a transaction open on the store, so its write-ahead log has grown"
        f" to {pinned >> 20:,} MiB; close that program, or let a backup finish"
    ]


async def _pinned_bytes(store: Store) -> int:
    """The size of the write-ahead log, if a reader keeps it from being folded into the store."""
    size = 0 if store.path is None else wal.size_of(store.path)
    if size < wal.PINNED_BYTES:
        return 0
    if not store.writable:  # Only a writer can try, but a log that is folded never gets this large.
        return size if size > 2 * database.WAL_BYTES else 0
    try:
        return size if await store.maintain(wal.is_pinned) else 0
    except StorageError:
        return 0
