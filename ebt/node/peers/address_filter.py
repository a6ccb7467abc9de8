"""Addresses that peers name. Any peer can name any host, so none is taken at its word.

A peer may point us only at hosts that are as public as it is itself. The wildcard and loopback
addresses mean the machine of whoever says them, and are replaced by the host that we see it at.
"""

from dataclasses import replace
from enum import IntEnum
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import TypeVar

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.episub import frames
from ebt_node.netproto.episub.frames import Contact, Frame
from ebt_node.netproto.sockets import look_up
from ebt_node.netproto.ssb.address import parse_address

MAX_RECALLED_NAMES = 4096

F = TypeVar("F", bound=Frame)


class Reach(IntEnum):
    NEVER = 0
    MACHINE = 1
    PRIVATE = 2
    PUBLIC = 3


class Hearsay:
    """`speaker` is always the IP address of the connected peer that said it."""

    def __init__(self, *, dial_private: bool = False) -> None:
        self._farthest = Reach.PRIVATE if dial_private else Reach.PUBLIC
        # How near each host name may lead, which is known only once it is looked up.
        self._names: dict[str, Reach] = {}

    def host(self, host: str, speaker: str) -> str | None:
        """What to dial for a host that a peer named, or None for nothing."""
        ip, standing = _ip(host), self._standing(speaker)
        if ip is None:
            self._names[host] = min(standing, self._names.pop(host, standing))
            if len(self._names) > MAX_RECALLED_NAMES:
                del self._names[next(iter(self._names))]
            return host
        if ip.is_unspecified or (ip.is_loopback and standing > Reach.MACHINE):
            return speaker
        return host if host == speaker or _reach(ip) >= standing else None

    def address(self, peer: str, text: str | None, speaker: str) -> str | None:
        """The same for the SSB address of `peer`, which must hold that peer's key."""
        if text is None:
            return None
        try:
            address = parse_address(text)
        except InvalidInputError:
            return None
        if address.id != peer or address.seed is not None:
            return None
        host = self.host(address.host, speaker)
        return None if host is None else str(replace(address, host=host))

    def frame(self, frame: F, sender: str, speaker: str) -> F:
        """Put right every address in a frame that has just been decoded."""

        def vetted(contact: Contact) -> Contact:
            return Contact(contact.peer, self.address(*contact, speaker))

        if isinstance(frame, frames.Topics):
            frame.address = self.address(sender, frame.address, speaker)
        elif isinstance(frame, frames.GetNodes) and frame.path:
            frame.address = self.address(frame.path[0], frame.address, speaker)
        elif isinstance(frame, frames.Join | frames.ForwardJoin):
            frame.joiner = vetted(frame.joiner)
        elif isinstance(frame, frames.Shuffle):
            frame.origin = vetted(frame.origin)
        if isinstance(frame, frames.Nodes | frames.Shuffle | frames.ShuffleReply):
            frame.contacts = tuple(map(vetted, frame.contacts))
        return frame

    async def resolve(self, host: str) -> str:
        """An IP address for what `host` gave. Dial that, since a second lookup could differ."""
        if _ip(host) is not None:
            return host
        standing = self._names.get(host, self._farthest)
        try:
            found = await look_up(host, 0)
        except (OSError, UnicodeError):
            raise NetworkError(f"a peer named the unknown host {host}") from None
        for _, place in found:
            if (ip := _ip(place[0])) is not None and _reach(ip) >= standing:
                return str(ip)
        raise NetworkError(f"a peer named {host}, which is less public than that peer")

    def _standing(self, speaker: str) -> Reach:
        """The nearest kind of host that a peer may name."""
        ip = _ip(speaker)
        reach = Reach.PUBLIC if ip is None else _reach(ip) or Reach.PRIVATE
        return min(reach, self._farthest)


def _ip(host: str) -> IPv4Address | IPv6Address | None:
    try:
        ip = ip_address(host)
    except ValueError:
        return None
    return ip.ipv4_mapped or ip if isinstance(ip, IPv6Address) else ip


def _reach(ip: IPv4Address | IPv6Address) -> Reach:
    if ip.is_loopback:
        return Reach.MACHINE
    if ip.is_link_local or ip.is_multicast or ip.is_unspecified or ip.is_reserved:
        return Reach.NEVER
    return Reach.PUBLIC if ip.is_global else Reach.PRIVATE
