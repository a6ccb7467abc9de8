"""What a node says about itself and its peers."""

from dataclasses import dataclass

from ebt_node.errors import HomeBusyError, StorageError
from ebt_node.node.parts import Parts, up_to_date
from ebt_node.node.peers.peer import Peer
from ebt_node.replication import shortfalls
from ebt_node.replication.fetching import Progress
from ebt_node.storage.db import database, forks, wal
from ebt_node.storage.db import peers as stored_peers
from ebt_node.storage.db.store import Store
from ebt_node.storage.keys import ids

MAX_GAPS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class PeerInfo:
    id: str
    # Where we dial it. None if it dialled us.
    address: str | None
    connected: bool
    # "ebt-node", "ssb" or "libp2p", once that is known.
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


@dataclass(frozen=True, slots=True)
class Status:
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
    # What needs the owner's attention, a sentence each.
    warnings: list[str]


async def describe_node(parts: Parts, connected: int) -> Status:
    """`connected` counts the peers of every transport."""
    async with up_to_date(parts) as parts:
        holdings, address = parts.ledger.ebt.holdings, parts.connections.address
        logs = sum(map(ids.is_log, holdings.heads))
        return Status(
            id=parts.identity.id,
            address=None if address is None else str(address),
            feeds=len(holdings.heads) - logs,
            logs=logs,
            messages=holdings.messages,
            peers=connected,
            forks=await parts.store.read(forks.count),
            progress=parts.ledger.ebt.fetching.progress(),
            warnings=await _warnings(parts),
        )


def refuse_if_elsewhere(parts: Parts) -> None:
    if parts.runs_elsewhere:
        raise HomeBusyError(
            "another node runs in this home, and only it knows its peers and its progress;"
            " ask that one, as `ebt-node status` does if it is `serve`"
        )


async def peers(parts: Parts) -> list[PeerInfo]:
    refuse_if_elsewhere(parts)
    known = await parts.store.read(stored_peers.known)
    connected = parts.connections.peers
    return [describe(parts, peer) for peer in connected.values()] + [
        PeerInfo(
            peer.id,
            peer.address,
            connected=False,
            error=parts.connections.objection(peer.id) or parts.redialler.errors.get(peer.id),
        )
        for peer in known
        if peer.address is not None and peer.id not in connected
    ]


def describe(parts: Parts, peer: Peer) -> PeerInfo:
    replication, connection = parts.replication, peer.connection
    session = replication.sessions.get(peer.id)
    ebt = parts.ledger.ebt
    shortfall = next(iter(shortfalls.of_link(ebt, session.link)), None) if session else None
    return PeerInfo(
        id=peer.id,
        address=None if peer.address is None else str(peer.address),
        connected=not connection.closed,
        protocol=None if session is None else "ebt-node" if session.link.native else "ssb",
        since=peer.since,
        received=peer.received,
        sent=peer.sent,
        bytes_in=connection.bytes_in,
        bytes_out=connection.bytes_out,
        level=session is not None and ebt.is_level(session.link) and not shortfall,
        error=replication.failures.get(peer) or shortfall,
    )


async def _warnings(parts: Parts) -> list[str]:
    refusals = dict.fromkeys(map(parts.safeguard.refusal, parts.safeguard.held))
    found = [f"publishing is held: {refusal}" for refusal in refusals]
    if trouble := parts.replication.ingest.trouble:
        found.append(f"fetching is paused: {trouble}")
    if shed := parts.ledger.interests.shed.keys() - parts.ledger.ebt.holdings.wanted.keys():
        found.append(f"the disk budget keeps out {len(shed):,} of the feeds; raise disk_budget")
    gaps = await _gaps(parts)
    found += gaps[:MAX_GAPS_SHOWN]
    if len(gaps) > MAX_GAPS_SHOWN:
        found.append(f"{len(gaps) - MAX_GAPS_SHOWN:,} more logs have such a gap")
    if pinned := await _pinned_bytes(parts.store):
        found.append(
            f"a reader keeps a transaction open on the store, so its write-ahead log has grown"
            f" to {pinned >> 20:,} MiB; close that program, or let a backup finish"
        )
    return found


async def _gaps(parts: Parts) -> list[str]:
    """The wanted logs that peers have been seen to hold more of, beyond a gap."""
    ebt = parts.ledger.ebt
    tails = [
        tail
        for tail in await parts.store.read(stored_peers.tails_out_of_reach)
        if tail.peer not in ebt.links
    ]
    for link in ebt.links.values():
        tails += shortfalls.tails_out_of_reach(ebt, link)
    stuck = {
        tail.feed: tail
        for tail in tails
        if tail.feed in ebt.holdings.wanted and not ebt.fetching.sources.offers(tail.feed)
    }
    return [shortfalls.describe_gap(ebt, tail) for tail in stuck.values()]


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
