"""Listens for libp2p peers, dials them, and keeps one connection and one wire to each."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from ebt_node.broadcast.router import ConnectionInfo
from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.interfaces import dialable_hosts, is_every_interface
from ebt_node.netproto.libp2p.dialects import Dialect
from ebt_node.netproto.libp2p.keys import (
    format_peer_id,
    key_name,
    parse_peer_id,
    peer_id_from_ed25519,
)
from ebt_node.netproto.libp2p.multiaddr import Multiaddr, is_multiaddr
from ebt_node.netproto.libp2p.reopening import ReopeningChannel
from ebt_node.netproto.pubsub import PeerInfo
from ebt_node.netproto.ssb.address import parse_host_port
from ebt_node.node.config.pubsub_settings import TopicsTable
from ebt_node.node.overview import status
from ebt_node.node.parts import Parts
from ebt_node.node.peers.dial_scheduler import Redialling
from ebt_node.node.peers.rivals import old_one_stays
from ebt_node.node.pubsub.routers import RpcDriver
from ebt_node.node.pubsub.wires import Wire
from ebt_node.node.waiting import Tasks, log

if TYPE_CHECKING:  # The transport loads on first use, since Noise would slow every command's start.
    from ebt_node.netproto.libp2p.connection import Connection
    from ebt_node.netproto.libp2p.transport import Listener

DEFAULT_PORT = 4001
# Each refused peer is logged once, for this many peers in a run.
MAX_LOGGED_REFUSALS = 256
_NO_NETWORK_KEY = (
    "this node is on a private network, whose key libp2p cannot check;"
    " set `allow` to the ids of all your peers"
)


@dataclass(eq=False)
class Libp2pPeer:
    connection: "Connection"
    # Where we dialled it; None if it dialled us.
    address: Multiaddr | None
    # The name under which it is blocked or allowed.
    name: str
    # We dialled it at an address that the owner gave.
    is_chosen: bool
    since: float = field(default_factory=time.time)
    dialect: Dialect = field(default_factory=Dialect)
    wire: Wire | None = None
    # Why it has no wire.
    error: str | None = None

    @property
    def id(self) -> str:
        return self.connection.remote_id

    def describe(self) -> status.PeerInfo:
        return status.PeerInfo(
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
    def __init__(self, parts: Parts, settings: TopicsTable, driver: RpcDriver) -> None:
        self.peers: dict[str, Libp2pPeer] = {}
        self.redialler = Redialling(parts.ledger, self.dial, self.objection, _stored_multiaddr)
        self._parts = parts
        self._limits = settings.libp2p
        self._adapts_ids = settings.adapts_ids
        self._driver = driver
        self._is_private = parts.config.on_private_network
        # Where others are told to find us. It may stand for every interface.
        self._host = ""
        self._refused: set[bytes] = set()
        self._own_id = peer_id_from_ed25519(parts.identity.public_key)
        self._listener: Listener | None = None
        self._tasks = Tasks()
        self._open: set[Connection] = set()
        self._closed = False
        parts.ledger.reactions.append(self._drop_unwelcome)

    @property
    def address(self) -> Multiaddr | None:
        """Where others can dial us, on the best of the machine's networks."""
        if self._listener is None:
            return None
        return Multiaddr.of(dialable_hosts(self._host)[0], self._listener.port, self._own_id)

    async def listen(self, place: str) -> None:
        from ebt_node.netproto.libp2p import transport

        host, port = parse_host_port(place, DEFAULT_PORT)
        self._listener = await transport.listen(
            host,
            port,
            self._parts.identity.signing_key,
            admit=self._admits,
            on_connection=self._accept,
            limits=self._limits,
        )
        # The port in `external` is that of the SSB listener.
        external, _ = parse_host_port(self._parts.config.external or place, port)
        self._host = host if is_every_interface(external) else external

    async def dial(self, address: Multiaddr, *, is_chosen: bool = True) -> Libp2pPeer:
        """The connection to that peer, made now if there is none.

        An address is chosen if the owner gave it, and not if a peer named it.
        """
        from ebt_node.netproto.libp2p import transport

        if (peer := self._live(address.id)) is not None:
            return peer
        if address.peer_id == self._own_id:
            raise InvalidInputError("that is this node's own address; give another peer's")
        if (reason := self.objection(address.id, is_chosen=is_chosen)) is not None:
            raise NetworkError(f"will not connect to {address.id}: {reason}")
        connection = await transport.dial(address, self._parts.identity.signing_key, self._limits)
        return self._register(connection, address, is_chosen=is_chosen)

    async def settled(self, peer: Libp2pPeer) -> None:
        """Wait until it is known whether the peer speaks pubsub."""
        await self._parts.ledger.changed.until(
            lambda: peer.wire or peer.error or peer.connection.closed
        )

    async def hang_up(self, peer: Libp2pPeer) -> None:
        peer.connection.close()
        await self._parts.ledger.changed.until(lambda: self.peers.get(peer.id) is not peer)

    def objection(self, peer_id: str, *, is_chosen: bool = True) -> str | None:
        return self._objection(key_name(parse_peer_id(peer_id)), is_chosen=is_chosen)

    def warnings(self) -> list[str]:
        if self._listener is not None and self._admits_nobody:
            return [f"no libp2p peer can dial in: {_NO_NETWORK_KEY}"]
        return []

    def describe(self, stored: Iterable[status.PeerInfo]) -> dict[str, status.PeerInfo]:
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
        self._parts.ledger.reactions.remove(self._drop_unwelcome)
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

    @property
    def _admits_nobody(self) -> bool:
        return self._is_private and self._parts.connections.allow is None

    def _objection(self, name: str, *, is_chosen: bool) -> str | None:
        reason = self._parts.connections.objection(name)
        if reason is None and self._admits_nobody and not is_chosen:
            return _NO_NETWORK_KEY
        return reason

    def _admits(self, peer_id: bytes) -> bool:
        reason = self._objection(key_name(peer_id), is_chosen=False)
        if reason and peer_id not in self._refused and len(self._refused) < MAX_LOGGED_REFUSALS:
            self._refused.add(peer_id)
            log.warning("refused the libp2p peer %s: %s", format_peer_id(peer_id), reason)
        return reason is None

    def _live(self, peer_id: str) -> Libp2pPeer | None:
        peer = self.peers.get(peer_id)
        return None if peer is None or peer.connection.closed else peer

    def _accept(self, connection: "Connection") -> None:
        self._register(connection, None, is_chosen=False)

    def _register(
        self, connection: "Connection", address: Multiaddr | None, *, is_chosen: bool
    ) -> Libp2pPeer:
        peer = Libp2pPeer(connection, address, key_name(connection.remote_peer), is_chosen)
        rival = self._live(peer.id)
        connection.share(self._parts.connections.budget)
        connection.start(self._driver.router.protocols, self._addresses(connection))
        self._open.add(connection)
        self._tasks.spawn(self._accompany(peer))
        is_lower = self._own_id < connection.remote_peer
        if self._closed or (
            rival and old_one_stays(rival.connection, rival.since, connection, is_lower)
        ):
            connection.close()
            return rival or peer
        if rival is not None:
            rival.connection.close()
        self.peers[peer.id] = peer
        log.info("connected to %s at %s", peer.id, connection.remote_host)
        self._parts.ledger.react()
        return peer

    def _addresses(self, connection: "Connection") -> list[Multiaddr]:
        """Of several addresses, a peer hears the one that it is known to reach."""
        if self._listener is None:
            return []
        host = connection.local_host if is_every_interface(self._host) else self._host
        return [Multiaddr.of(host, self._listener.port)]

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
            reopening = ReopeningChannel(
                connection,
                channel,
                lambda: peer.dialect.reads_large_frames,
                partial(self._driver.greet, peer.id),
            )
            peer.wire = Wire(peer.id, connection.remote_host, reopening, dialect, peer.name)
            ledger.react()
            link = ConnectionInfo(
                reopening.protocol, connection.dialled, connection.remote_host, info
            )
            await self._driver.serve(peer.wire, link)
        if not connection.closed:
            # A peer says its subscriptions once, so only a new connection can start afresh.
            connection.close(NetworkError("the peer ended our pubsub stream"))

    def _drop_unwelcome(self) -> None:
        if self._parts.connections.admits_everyone and not self._is_private:
            return
        for peer in self.peers.values():
            if (reason := self._objection(peer.name, is_chosen=peer.is_chosen)) is not None:
                peer.connection.close(NetworkError(reason))


async def _identify(peer: Libp2pPeer, info: PeerInfo) -> None:
    """Pubsub works without the answer, and the transport has logged any failure."""
    with suppress(NetworkError):
        told = await peer.connection.identify()
        peer.dialect.identified(told.agent)
        info.record = None if told.record is None else told.record.envelope


def _stored_multiaddr(text: str) -> Multiaddr | None:
    return Multiaddr.parse(text) if is_multiaddr(text) else None
