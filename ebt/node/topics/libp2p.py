"""Listens for libp2p peers, dials them, and keeps one connection and one wire to each."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ebt_node.broadcast.router import Link
from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.libp2p.keys import key_name, parse_peer_id, peer_id_from_ed25519
from ebt_node.netproto.libp2p.multiaddr import Multiaddr, is_multiaddr
from ebt_node.netproto.pubsub import PeerInfo, Protocol
from ebt_node.netproto.ssb.address import parse_host_port
from ebt_node.node import reports
from ebt_node.node.network.connections import CROSSING_SECONDS
from ebt_node.node.network.redialling import Redialling
from ebt_node.node.parts import Parts
from ebt_node.node.topics.dialects import Dialect
from ebt_node.node.topics.settings import TopicsTable
from ebt_node.node.topics.wires import Wire
from ebt_node.node.waiting import Tasks, log

if TYPE_CHECKING:  # The transport loads on first use, since Noise would slow every command's start.
    from ebt_node.netproto.libp2p.connection import Connection
    from ebt_node.netproto.libp2p.transport import Listener

DEFAULT_PORT = 4001
_EVERY_INTERFACE = ("0.0.0.0", "::")


@dataclass(eq=False)
class Libp2pPeer:
    connection: "Connection"
    # Where we dialled it; None if it dialled us.
    address: Multiaddr | None
    # The name under which it is blocked or allowed.
    name: str
    since: float = field(default_factory=time.time)
    dialect: Dialect = field(default_factory=Dialect)
    wire: Wire | None = None
    # Why it has no wire.
    error: str | None = None

    @property
    def id(self) -> str:
        return self.connection.remote_id

    def describe(self) -> reports.PeerInfo:
        return reports.PeerInfo(
            id=self.id,
            address=None if self.address is None else str(self.address),
            connected=not self.connection.closed,
            protocol="libp2p",
            since=self.since,
            received=self.wire.received if self.wire else 0,
            sent=self.wire.sent if self.wire else 0,
            bytes_in=self.connection.bytes_in,
            bytes_out=self.connection.bytes_out,
            error=self.error,
        )


class Libp2pConnections:
    def __init__(
        self,
        parts: Parts,
        settings: TopicsTable,
        protocols: Sequence[Protocol],
        serve: Callable[[Wire, Link], Awaitable[object]],
    ) -> None:
        self.peers: dict[str, Libp2pPeer] = {}
        # Where others are told to find us.
        self.address: Multiaddr | None = None
        self.redialler = Redialling(parts.ledger, self.dial, self.objection, _stored_multiaddr)
        self._parts = parts
        self._limits = settings.libp2p
        self._adapts_ids = settings.adapts_ids
        self._protocols = protocols
        self._serve = serve
        self._own_id = peer_id_from_ed25519(parts.identity.public_key)
        self._listener: Listener | None = None
        self._tasks = Tasks()
        self._open: set[Connection] = set()
        self._closed = False
        parts.ledger.reactions.append(self._drop_blocked)

    async def listen(self, place: str) -> None:
        from ebt_node.netproto.libp2p import transport

        host, port = parse_host_port(place, DEFAULT_PORT)
        self._listener = await transport.listen(
            host,
            port,
            self._parts.identity.signing_key,
            admit=lambda peer_id: self._objection(peer_id) is None,
            on_connection=self._accept,
            limits=self._limits,
        )
        if (external := self._parts.config.external) is not None:
            host, _ = parse_host_port(external, port)  # Its port is that of the SSB listener.
        self.address = Multiaddr.of(host, self._listener.port, self._own_id)

    async def dial(self, address: Multiaddr) -> Libp2pPeer:
        """The connection to that peer, made now if there is none."""
        from ebt_node.netproto.libp2p import transport

        if (peer := self._live(address.id)) is not None:
            return peer
        if address.peer_id == self._own_id:
            raise InvalidInputError("that is this node's own address; give another peer's")
        if (reason := self.objection(address.id)) is not None:
            raise NetworkError(f"will not connect to {address.id}: {reason}")
        connection = await transport.dial(address, self._parts.identity.signing_key, self._limits)
        return self._register(connection, address)

    async def settled(self, peer: Libp2pPeer) -> None:
        """Wait until it is known whether the peer speaks pubsub."""
        await self._parts.ledger.changed.until(
            lambda: peer.wire or peer.error or peer.connection.closed
        )

    async def hang_up(self, peer: Libp2pPeer) -> None:
        peer.connection.close()
        await self._parts.ledger.changed.until(lambda: self.peers.get(peer.id) is not peer)

    def objection(self, peer_id: str) -> str | None:
        return self._objection(parse_peer_id(peer_id))

    def describe(self, stored: Iterable[reports.PeerInfo]) -> dict[str, reports.PeerInfo]:
        """The connected peers, and those among `stored` that this transport is dialling."""
        errors = self.redialler.errors
        absent = {
            peer.id: replace(peer, error=self.objection(peer.id) or errors.get(peer.id))
            for peer in stored
            if is_multiaddr(peer.address)
        }
        return absent | {name: peer.describe() for name, peer in self.peers.items()}

    async def close(self) -> None:
        self._closed = True
        self._parts.ledger.reactions.remove(self._drop_blocked)
        await self.redialler.close()
        connections = list(self._open)
        for connection in connections:
            connection.close()
        if self._listener is not None:
            await self._listener.close()
        for connection in connections:
            await connection.wait_closed()
        await self._tasks.close()
        self.peers.clear()

    def _objection(self, peer_id: bytes) -> str | None:
        return self._parts.connections.objection(key_name(peer_id))

    def _live(self, peer_id: str) -> Libp2pPeer | None:
        peer = self.peers.get(peer_id)
        return None if peer is None or peer.connection.closed else peer

    def _accept(self, connection: "Connection") -> None:
        self._register(connection, None)

    def _register(self, connection: "Connection", address: Multiaddr | None) -> Libp2pPeer:
        peer = Libp2pPeer(connection, address, key_name(connection.remote_peer))
        rival = self._live(peer.id)
        connection.share(self._parts.connections.budget)
        connection.start(self._protocols, self._addresses(connection))
        self._open.add(connection)
        self._tasks.spawn(self._accompany(peer))
        if self._closed or (rival is not None and self._outranks(rival, connection)):
            connection.close()
            return rival or peer
        if rival is not None:
            rival.connection.close()
        self.peers[peer.id] = peer
        log.info("connected to %s at %s", peer.id, connection.remote_host)
        self._parts.ledger.react()
        return peer

    def _outranks(self, old: Libp2pPeer, new: "Connection") -> bool:
        """A newer connection wins, since the old may be dead. If two cross, the lower id's does."""
        if old.connection.dialled == new.dialled or time.time() - old.since > CROSSING_SECONDS:
            return False
        return old.connection.dialled == (self._own_id < new.remote_peer)

    def _addresses(self, connection: "Connection") -> list[Multiaddr]:
        """A wildcard is no use to a peer, so it hears the address at which it has reached us."""
        if self.address is None:
            return []
        if self.address.host in _EVERY_INTERFACE:
            return [Multiaddr.of(connection.local_host, self.address.port)]
        return [self.address]

    async def _accompany(self, peer: Libp2pPeer) -> None:
        connection, info = peer.connection, PeerInfo(peer.connection.remote_peer)
        self._tasks.spawn(_identify(peer, info))
        self._tasks.spawn(self._speak_pubsub(peer, info))
        await connection.wait_closed()
        self._open.discard(connection)
        if self.peers.get(peer.id) is peer:
            del self.peers[peer.id]
            log.info("disconnected from %s: %s", peer.id, connection.error or "goodbye")
        self._parts.ledger.react()

    async def _speak_pubsub(self, peer: Libp2pPeer, info: PeerInfo) -> None:
        connection, ledger = peer.connection, self._parts.ledger
        try:
            channel = await connection.open_pubsub()
        except NetworkError as error:
            peer.error = f"no topics: {error}"
            ledger.react()
            return
        if self.peers.get(peer.id) in (peer, None):
            dialect = peer.dialect if self._adapts_ids else None
            peer.wire = Wire(peer.id, connection.remote_host, channel, dialect)
            ledger.react()
            link = Link(channel.protocol, connection.dialled, connection.remote_host, info)
            await self._serve(peer.wire, link)
        if not connection.closed:
            # A peer says its subscriptions once, so only a new connection can start afresh.
            connection.close(NetworkError("the peer ended our pubsub stream"))

    def _drop_blocked(self) -> None:
        holdings = self._parts.ledger.ebt.holdings
        if holdings.blockers:
            for peer in self.peers.values():
                if holdings.blocks(holdings.own_id, peer.name):
                    peer.connection.close(NetworkError("you block this peer"))


async def _identify(peer: Libp2pPeer, info: PeerInfo) -> None:
    """Pubsub works without the answer, and the transport has logged any failure."""
    with suppress(NetworkError):
        told = await peer.connection.identify()
        peer.dialect.identified(told.agent)
        info.record = None if told.record is None else told.record.envelope


def _stored_multiaddr(text: str) -> Multiaddr | None:
    return Multiaddr.parse(text) if is_multiaddr(text) else None
