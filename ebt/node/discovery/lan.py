"""Announces this node on each private IPv4 network that it is on, and dials the peers there."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Interface

import ifaddr

from ebt_node.errors import EbtError, NetworkError
from ebt_node.netproto.interfaces import is_every_interface
from ebt_node.netproto.ssb import lan
from ebt_node.netproto.ssb.address import EVERY_INTERFACE, Address
from ebt_node.node.parts import Parts
from ebt_node.node.waiting import Tasks, log

ANNOUNCE_SECONDS = 2.0
# Being dialled or connected at once.
MAX_NEIGHBOURS = 32
# After a dial fails or its connection ends.
REST_SECONDS = 10.0
MAX_RESTING = 1024


@contextlib.asynccontextmanager
async def discovering(parts: Parts) -> AsyncIterator[None]:
    loop, tasks = asyncio.get_running_loop(), Tasks()
    discovery = _Discovery(parts, tasks)
    async with contextlib.AsyncExitStack() as stack:
        ports = lan.ports(parts.connections.caps)
        sockets = {port: stack.enter_context(_bound(port)) for port in ports}
        stack.push_async_callback(tasks.close)
        for port, sock in sockets.items():
            loop.add_reader(sock, discovery.hear, port, sock)
            stack.callback(loop.remove_reader, sock)
        tasks.spawn(discovery.announce(sockets))
        yield


class _Discovery:
    def __init__(self, parts: Parts, tasks: Tasks) -> None:
        self._parts = parts
        self._tasks = tasks
        self._interfaces: list[IPv4Interface] = []
        self._neighbours: set[Address] = set()
        # When each may be dialled again, soonest first.
        self._resting: dict[Address, float] = {}

    async def announce(self, sockets: dict[int, socket.socket]) -> None:
        identity, caps = self._parts.identity, self._parts.connections.caps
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

    def hear(self, port: int, sock: socket.socket) -> None:
        try:
            datagram, (host, _) = sock.recvfrom(lan.MAX_DATAGRAM_BYTES + 1)
        except OSError:
            return
        is_near = any(IPv4Address(host) in interface.network for interface in self._interfaces)
        if not is_near or len(self._neighbours) >= MAX_NEIGHBOURS:
            return
        if (address := lan.decode(port, datagram, self._parts.connections.caps)) is not None:
            # We dial the sender, whatever host it names, so nobody can point us at a third one.
            self._consider(replace(address, host=host))

    def _places(self) -> list[tuple[IPv4Interface, int]]:
        if self._parts.connections.bound is None:
            return []
        host, port = self._parts.connections.bound
        everywhere = is_every_interface(host)
        return [(one, port) for one in self._interfaces if everywhere or host == str(one.ip)]

    def _consider(self, address: Address) -> None:
        parts = self._parts
        if (
            address.id != parts.identity.id
            and parts.redialler.may_seek(address.id)
            and address not in self._neighbours
            and self._resting.get(address, 0) <= parts.ledger.now()
        ):
            self._neighbours.add(address)
            self._tasks.spawn(self._visit(address))

    async def _visit(self, address: Address) -> None:
        try:
            peer = await self._parts.connections.dial(address)
            await peer.connection.wait_closed()
        except EbtError as error:
            log.debug("%s is on the local network, and is not reached: %s", address.id, error)
        self._neighbours.discard(address)
        self._resting.pop(address, None)
        self._resting[address] = self._parts.ledger.now() + REST_SECONDS
        if len(self._resting) > MAX_RESTING:
            del self._resting[next(iter(self._resting))]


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
