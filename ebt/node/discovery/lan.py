"""Announces this node on each private IPv4 network that it is on, and dials the peers there."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Interface

import ifaddr

from ebt_node.errors import NetworkError
from ebt_node.netproto.interfaces import is_every_interface
from ebt_node.netproto.ssb import lan
from ebt_node.netproto.ssb.address import EVERY_INTERFACE, Address
from ebt_node.node.peers.dial_scheduler import DialScheduler, DiscoverySource
from ebt_node.node.runtime import Tasks, log
from ebt_node.storage.keys.identity import Identity

ANNOUNCE_SECONDS = 2.0
_NEIGHBOURS = DiscoverySource("the local network", max_peers=32, first_delay=10.0, max_delay=60.0)


class LanDiscovery:
    """Broadcasts our address, and suggests the peers that broadcast theirs."""

    def __init__(
        self,
        identity: Identity,
        caps: bytes,
        bound: tuple[str, int] | None,
        scheduler: DialScheduler,
    ) -> None:
        """`bound` is the host and port that we listen on."""
        self._identity = identity
        self._caps = caps
        self._bound = bound
        self._scheduler = scheduler
        self._interfaces: list[IPv4Interface] = []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loop, tasks = asyncio.get_running_loop(), Tasks()
        async with contextlib.AsyncExitStack() as stack:
            sockets = {port: stack.enter_context(_bound(port)) for port in lan.ports(self._caps)}
            stack.push_async_callback(tasks.close)
            for port, sock in sockets.items():
                loop.add_reader(sock, self._hear, port, sock)
                stack.callback(loop.remove_reader, sock)
            tasks.spawn(self._announce(sockets))
            yield

    async def _announce(self, sockets: dict[int, socket.socket]) -> None:
        identity, caps = self._identity, self._caps
        announced = None
        while True:
            self._interfaces = _private_interfaces()  # A laptop's networks come and go.
            places = self._places()
            if places != announced:
                announced = places
                _report(places)
            for interface, listening_port in places:
                address = Address(str(interface.ip), listening_port, identity.public_key)
                everyone = str(interface.network.broadcast_address)
                for port, datagram in lan.encode(address, identity.signing_key, caps):
                    with contextlib.suppress(OSError):  # The interface is down, or busy.
                        sockets[port].sendto(datagram, (everyone, port))
            await asyncio.sleep(ANNOUNCE_SECONDS)

    def _hear(self, port: int, sock: socket.socket) -> None:
        try:
            datagram, (host, _) = sock.recvfrom(lan.MAX_DATAGRAM_BYTES + 1)
        except OSError:
            return
        is_near = any(IPv4Address(host) in interface.network for interface in self._interfaces)
        if is_near and (address := lan.decode(port, datagram, self._caps)) is not None:
            # We dial the sender, whatever host it names, so nobody can point us at a third one.
            self._scheduler.suggest((replace(address, host=host),), _NEIGHBOURS)

    def _places(self) -> list[tuple[IPv4Interface, int]]:
        if self._bound is None:
            return []
        host, port = self._bound
        everywhere = is_every_interface(host)
        return [(one, port) for one in self._interfaces if everywhere or host == str(one.ip)]


def _private_interfaces() -> list[IPv4Interface]:
    addresses = (ip for adapter in ifaddr.get_adapters() for ip in adapter.ips if ip.is_IPv4)
    interfaces = (IPv4Interface(f"{ip.ip}/{ip.network_prefix}") for ip in addresses)
    # A network of one or two hosts has no broadcast address.
    return [
        one
        for one in interfaces
        if one.ip.is_private and not one.ip.is_loopback and one.network.num_addresses > 2
    ]


def _bound(port: int) -> socket.socket:
    sock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    try:
        # Every SSB program on the machine shares these ports.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sock.setblocking(False)
        sock.bind((EVERY_INTERFACE, port))
    except OSError as error:
        sock.close()
        raise NetworkError(
            f"cannot use UDP port {port} to find peers: {error.strerror};"
            " stop what holds it, or leave out --lan"
        ) from None
    return sock


def _report(places: list[tuple[IPv4Interface, int]]) -> None:
    if places:
        networks = ", ".join(str(interface.network) for interface, _ in places)
        log.info("announcing this node on %s", networks)
    else:
        log.warning("this node listens on no private network, so it is not announced on any")
