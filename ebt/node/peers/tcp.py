"""The transport of `net:HOST:PORT~shs:KEY` addresses."""

from collections.abc import Callable
from dataclasses import replace

from ebt_node.config.settings import DEFAULT_PORT
from ebt_node.errors import InvalidInputError
from ebt_node.netproto import sockets
from ebt_node.netproto.addresses import PeerAddress
from ebt_node.netproto.interfaces import dialable_hosts, is_every_interface, is_loopback
from ebt_node.netproto.ssb.address import Address, parse_host_port
from ebt_node.netproto.ssb.transport import Listener
from ebt_node.node.peers.peer import Peer
from ebt_node.node.peers.ssb import SsbPeer, Upgrader
from ebt_node.node.peers.transport import OWN_ADDRESS


class TcpTransport:
    """SSB's secret handshake over TCP."""

    def __init__(self, upgrader: Upgrader, listen: str | None, external: str | None) -> None:
        self._upgrader = upgrader
        self._listen = listen
        self._external = external
        self._listener: Listener | None = None
        # The host and port that we listen on.
        self.bound: tuple[str, int] | None = None
        # The address that we tell connected peers. If it names every interface, each of them puts
        # in the host at which it sees us, which is right even behind a NAT.
        self.announced: Address | None = None

    def can_dial(self, address: PeerAddress) -> bool:
        return isinstance(address, Address)

    async def dial(self, address: PeerAddress, turn: sockets.Turn) -> SsbPeer:
        assert isinstance(address, Address)
        if self._is_ours(address):
            raise InvalidInputError(OWN_ADDRESS)
        host, port = address.host, address.port
        open_tcp = sockets.tcp_opener(host, port, self._upgrader.limits.handshake_seconds)
        place = sockets.format_host_port(host, port)
        return await self._upgrader.dial(address, open_tcp, place, turn, address.seed, address.caps)

    async def listen(self, accept: Callable[[Peer], None]) -> None:
        if self._listen is None:
            return
        host, port = parse_host_port(self._listen, DEFAULT_PORT)
        self._listener = self._upgrader.listener(accept)
        await self._listener.serve(host, port)
        self.bound = host, port = host, self._listener.port
        if self._external is not None:
            host, port = parse_host_port(self._external, port)
        key = self._upgrader.identity.public_key
        self.announced = Address(host, port or self._listener.port, key)

    def addresses(self) -> list[Address]:
        """One for each network that we listen on. They follow the machine as it moves."""
        if self.bound is None or (given := self.announced) is None:
            return []
        host = self.bound[0] if is_every_interface(given.host) else given.host
        return [replace(given, host=one) for one in dialable_hosts(host)]

    def warnings(self) -> list[str]:
        host = self.bound and self.bound[0]
        if host and is_every_interface(host) and is_loopback(dialable_hosts(host)[0]):
            return ["this machine is on no network, so only its own programs can dial this node"]
        return []

    async def close(self) -> None:
        if self._listener is not None:
            await self._listener.close()

    def _is_ours(self, address: Address) -> bool:
        """Our own key alone does not show that, since a second device may have it too."""
        if self.bound is None or address.id != self._upgrader.identity.id:
            return False
        local = ("localhost", "127.0.0.1", "::1", *dialable_hosts(self.bound[0]))
        is_local = address.host in local or is_every_interface(address.host)
        return address in self.addresses() or (is_local and address.port == self.bound[1])
