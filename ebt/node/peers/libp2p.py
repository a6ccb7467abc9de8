"""The transport of multiaddrs: TCP, Noise and yamux. Its peers carry topics, and no feeds."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.addresses import PeerAddress
from ebt_node.netproto.interfaces import dialable_hosts, is_every_interface
from ebt_node.netproto.libp2p.keys import format_peer_id, key_name, peer_id_from_ed25519
from ebt_node.netproto.libp2p.limits import TransportLimits
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.sockets import Turn
from ebt_node.netproto.ssb.address import parse_host_port
from ebt_node.node.events import Emit, Event
from ebt_node.node.peers.gater import NO_NETWORK_KEY, Gater
from ebt_node.node.peers.peer import Peer
from ebt_node.node.peers.transport import OWN_ADDRESS
from ebt_node.node.runtime import log
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

if TYPE_CHECKING:  # Noise loads on first use, since it would slow every command's start.
    from ebt_node.netproto.libp2p.connection import Connection
    from ebt_node.netproto.libp2p.transport import Listener

DEFAULT_PORT = 4001
# Each refused peer is logged once, for this many peers in a run.
MAX_LOGGED_REFUSALS = 256


class Libp2pPeer(Peer):
    """A libp2p peer. Pubsub starts its connection, since it knows which protocols to offer."""

    connection: "Connection"

    def __init__(
        self, connection: "Connection", address: Multiaddr | None, ours: list[Multiaddr]
    ) -> None:
        self.connection = connection
        super().__init__(address, key_name(connection.remote_peer), is_vouched=False)
        # The addresses of ours that it is told.
        self.ours = ours
        # Set once it is known whether it speaks pubsub.
        self.negotiated = asyncio.Event()

    def start(self, emit: Emit) -> None:
        emit(Libp2pConnected(self))

    def stop(self, emit: Emit) -> None:
        self.negotiated.set()

    def has_higher_id_than(self, own_id: str) -> bool:
        return self.connection.remote_peer > peer_id_from_ed25519(ids.public_key(own_id))

    def probe(self) -> None:
        self.connection.probe()

    async def accepted_us(self) -> None:
        await self.negotiated.wait()
        if self.connection.error is not None:
            raise NetworkError(f"cannot connect to {self.id}: {self.connection.error}")


@dataclass(frozen=True, slots=True)
class Libp2pConnected(Event):
    """A libp2p peer has been let in. Nothing has been read from it yet."""

    peer: Libp2pPeer


class Libp2pTransport:
    """Dials libp2p peers, and listens for them if it is set to."""

    def __init__(
        self,
        identity: Identity,
        gater: Gater,
        limits: TransportLimits,
        listen: str | None,
        external: str | None,
    ) -> None:
        self._key = identity.signing_key
        self._own_id = peer_id_from_ed25519(identity.public_key)
        self._gater = gater
        self._limits = limits
        self._listen = listen
        self._external = external
        self._listener: Listener | None = None
        # Where others are told to find us. It may stand for every interface.
        self._host = ""
        self._refused: set[bytes] = set()

    def can_dial(self, address: PeerAddress) -> bool:
        return isinstance(address, Multiaddr)

    async def dial(self, address: PeerAddress, turn: Turn) -> Libp2pPeer:
        from ebt_node.netproto.libp2p import transport

        assert isinstance(address, Multiaddr)
        if address.peer_id == self._own_id:
            raise InvalidInputError(OWN_ADDRESS)
        return self._peer(await transport.dial(address, self._key, self._limits, turn), address)

    async def listen(self, accept: Callable[[Peer], None]) -> None:
        if self._listen is None:
            return
        from ebt_node.netproto.libp2p import transport

        host, port = parse_host_port(self._listen, DEFAULT_PORT)
        # The port in `external` is that of the SSB listener.
        external, _ = parse_host_port(self._external or self._listen, port)
        self._host = host if is_every_interface(external) else external
        self._listener = await transport.listen(
            host,
            port,
            self._key,
            admit=self._admits,
            on_connection=lambda connection: accept(self._peer(connection, None)),
            limits=self._limits,
        )

    def addresses(self) -> list[Multiaddr]:
        if self._listener is None:
            return []
        port = self._listener.port
        return [Multiaddr.of(host, port, self._own_id) for host in dialable_hosts(self._host)]

    def warnings(self) -> list[str]:
        stranger = self._gater.objection("", is_vouched=False)
        if self._listener is not None and stranger == NO_NETWORK_KEY:
            return [f"no libp2p peer can dial in: {NO_NETWORK_KEY}"]
        return []

    async def close(self) -> None:
        if self._listener is not None:
            await self._listener.close()

    def _peer(self, connection: "Connection", address: Multiaddr | None) -> Libp2pPeer:
        """Of several addresses of ours, a peer hears the one that it is known to reach."""
        host = connection.local_host if is_every_interface(self._host) else self._host
        ours = [] if self._listener is None else [Multiaddr.of(host, self._listener.port)]
        return Libp2pPeer(connection, address, ours)

    def _admits(self, peer_id: bytes) -> bool:
        reason = self._gater.objection(key_name(peer_id), is_vouched=False)
        if reason and peer_id not in self._refused and len(self._refused) < MAX_LOGGED_REFUSALS:
            self._refused.add(peer_id)
            log.warning("refused the libp2p peer %s: %s", format_peer_id(peer_id), reason)
        return reason is None
