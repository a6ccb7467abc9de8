"""Addresses that others name. Anyone can name any host, so none is taken at its word.

A peer may point us only at hosts that are as public as it is itself. The wildcard and loopback
addresses mean the machine of whoever says them, and are replaced by the host that we see it at.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import TypeVar, cast

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.sockets import look_up
from ebt_node.netproto.ssb.address import Address, parse_address
from ebt_node.netproto.ssb.ws_address import WsAddress

MAX_RECALLED_NAMES = 4096
MAX_ADDRESSES_TRIED = 3
MAX_CACHED = 1024
# A gateway passes what is sent here on to the IPv4 address in the last 32 bits (RFC 6052).
_NAT64 = IPv6Network("64:ff9b::/96")

HostAddress = Address | WsAddress | Multiaddr
Place = TypeVar("Place", bound=HostAddress)


class Reach(IntEnum):
    """How far from this machine a host is."""

    NEVER = 0
    MACHINE = 1
    PRIVATE = 2
    PUBLIC = 3


class AddressFilter:
    """Keeps others from steering this node into its own machine or network.

    `speaker` is the IP address of the peer that named a host, or empty if it has none, as in a
    tunnel. Such a speaker counts as far away.
    """

    def __init__(self, *, dial_private: bool = False) -> None:
        self._nearest_for_strangers = Reach.PRIVATE if dial_private else Reach.PUBLIC
        # How near each host name may lead, which is known only once it is looked up.
        self._names: dict[str, Reach] = {}

    def host(self, host: str, speaker: str) -> str | None:
        """What to dial for a host that a peer named, or None for nothing."""
        ip, standing = _ip(host), self.standing(speaker)
        if ip is None:
            self._names[host] = min(standing, self._names.pop(host, standing))
            if len(self._names) > MAX_RECALLED_NAMES:
                del self._names[next(iter(self._names))]
            return host
        if ip.is_unspecified or (ip.is_loopback and standing > Reach.MACHINE):
            return speaker or None
        return host if host == speaker or _reach(ip) >= standing else None

    def address(self, peer: str, text: str | None, speaker: str) -> str | None:
        """The same for the SSB address of `peer`, which must hold that peer's key."""
        if text is None or (address := _address_of(peer, text)) is None:
            return None
        host = self.host(address.host, speaker)
        return None if host is None else _text_at(address, host)

    async def resolve(self, addresses: Sequence[Place], nearest: Reach | None) -> tuple[Place, ...]:
        """The same addresses by IP, less those nearer than `nearest`. Raises if none is left.

        Dial what this returns, since a second lookup could differ. With no `nearest`, each host
        has been through `host`, and a name may lead as near as whoever named it.
        """
        found = await self._look_up_all(addresses, nearest)
        by_ip = (cast(Place, _at(address, ip)) for address, ips in found.items() for ip in ips)
        return tuple(dict.fromkeys(by_ip))[:MAX_ADDRESSES_TRIED]

    async def passing(self, addresses: Sequence[Place], nearest: Reach) -> list[Place]:
        """Those that `resolve` would not refuse, as they are."""
        return list(await self._look_up_all(addresses, nearest))

    async def look_up(self, host: str, nearest: Reach) -> list[str]:
        """The host's IP addresses, less those nearer than `nearest`. Raises if none is left."""
        try:
            ips = [place[0] for _, place in await look_up(host, 0)]
        except (OSError, UnicodeError):
            raise NetworkError(f"the host {host} is unknown") from None
        if not (allowed := [ip for ip in ips if _reach(_ip(ip)) >= nearest]):
            raise NetworkError(f"{host} is less public than its source may name")
        return allowed

    async def _look_up_all(
        self, addresses: Sequence[Place], nearest: Reach | None
    ) -> dict[Place, list[str]]:
        found, failures = {}, []
        for address in addresses:
            named_by = self._names.get(address.host, self._nearest_for_strangers)
            vetted_as = named_by if is_name(address.host) else Reach.NEVER
            try:
                found[address] = await self.look_up(
                    address.host, vetted_as if nearest is None else nearest
                )
            except NetworkError as error:
                failures.append(error)
        if not found:
            raise failures[-1]
        return found

    def standing(self, speaker: str) -> Reach:
        """The nearest kind of host that a peer may name."""
        ip = _ip(speaker)
        reach = Reach.PUBLIC if ip is None else _reach(ip) or Reach.PRIVATE
        return min(reach, self._nearest_for_strangers)


def is_name(host: str) -> bool:
    return _ip(host) is None


# Peers name the same few addresses in the upkeep of every topic, so these answers are kept.


@lru_cache(MAX_CACHED)
def _address_of(peer: str, text: str) -> Address | None:
    try:
        address = parse_address(text)
    except InvalidInputError:
        return None
    return address if address.id == peer and address.seed is None else None


@lru_cache(MAX_CACHED)
def _text_at(address: Address, host: str) -> str:
    return str(replace(address, host=host))


@lru_cache(MAX_CACHED)
def _ip(host: str) -> IPv4Address | IPv6Address | None:
    try:
        ip = ip_address(host)
    except ValueError:
        return None
    return ip.ipv4_mapped or ip if isinstance(ip, IPv6Address) else ip


@lru_cache(MAX_CACHED)
def _reach(ip: IPv4Address | IPv6Address | None) -> Reach:
    if isinstance(ip, IPv6Address):
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.sixtofour
        if inner is not None:  # It leads to that host, through a gateway.
            return Reach.NEVER if inner.is_loopback else _reach(inner)
    if ip is not None and ip.is_loopback:
        return Reach.MACHINE
    if ip is None or ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved:
        return Reach.NEVER
    return Reach.PUBLIC if ip.is_global else Reach.PRIVATE


def _at(address: HostAddress, host: str) -> HostAddress:
    if isinstance(address, Multiaddr):
        return Multiaddr.of(host, address.port, address.peer_id)
    if isinstance(address, WsAddress):
        return replace(address, ip=host)
    return replace(address, host=host)
