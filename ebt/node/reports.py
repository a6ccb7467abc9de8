"""What a node says about itself and its peers."""

from dataclasses import dataclass

from ebt_node.node.network.peer import Peer
from ebt_node.node.parts import Parts
from ebt_node.replication.fetching import Progress
from ebt_node.storage import peers as stored_peers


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
    # Why it is not connected, or not replicating.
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


async def peers(parts: Parts) -> list[PeerInfo]:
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
        level=session is not None and parts.ledger.ebt.is_level(session.link),
        error=replication.failures.get(peer),
    )


def warnings(parts: Parts) -> list[str]:
    refusals = dict.fromkeys(map(parts.safeguard.refusal, parts.safeguard.held))
    found = [f"publishing is held: {refusal}" for refusal in refusals]
    if trouble := parts.replication.ingest.trouble:
        found.append(f"fetching is paused: {trouble}")
    if shed := parts.ledger.interests.shed.keys() - parts.ledger.ebt.holdings.wanted.keys():
        found.append(f"the disk budget keeps out {len(shed):,} of the feeds; raise disk_budget")
    return found
