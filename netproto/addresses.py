"""Reads a peer's addresses, whichever transports they are for."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.libp2p.multiaddr import Multiaddr, is_multiaddr
from ebt_node.netproto.ssb import address as ssb
from ebt_node.netproto.ssb import room_links
from ebt_node.netproto.ssb.room_address import (
    RoomAddress,
    SsbAddress,
    TunnelAddress,
    parse_ssb_alternative,
)


class PeerAddress(Protocol):
    """One way to reach one peer. It is hashable, and `str` gives the text that it is read from."""

    @property
    def id(self) -> str:
        """The peer that must answer there: a feed id, or a libp2p peer id."""


# Never empty, and all of one peer.
Addresses = tuple[PeerAddress, ...]
# Gives None for the text of another transport, and raises InvalidInputError for a faulty one.
AddressParser = Callable[[str], PeerAddress | None]


def _parse_ssb(text: str) -> SsbAddress | None:
    address = parse_ssb_alternative(text)
    if address is not None and not isinstance(address, RoomAddress) and address.seed is not None:
        raise InvalidInputError("that is an invite, not an address; redeem it with `invite use`")
    return address


def _parse_multiaddr(text: str) -> Multiaddr | None:
    address = Multiaddr.parse(text) if is_multiaddr(text) else None
    if address is not None and address.peer_id is None:
        raise InvalidInputError(f"{address} does not say which peer to expect; add /p2p/ID")
    return address


# `register_transport` adds to these.
PARSERS: list[AddressParser] = [_parse_multiaddr, _parse_ssb]


def parse_addresses(text: str) -> Addresses:
    """Each alternative that some transport can dial. The others are passed over."""
    room_links.refuse_as_address(text)
    if room := room_links.parse_open_invite(text):
        return room
    found = dict.fromkeys(filter(None, map(parse_one, ssb.alternatives(text))))
    if len({address.id for address in found}) > 1:
        raise InvalidInputError("the parts of that address name different peers; give one peer's")
    return tuple(found) or (ssb.parse_address(text),)  # This raises, and says what is lacking.


def parse_ssb_addresses(text: str) -> Addresses:
    """The same, for a peer with which feeds are to be exchanged."""
    if is_multiaddr(text):
        raise InvalidInputError("libp2p carries only topics; give the peer's net: address")
    addresses = parse_addresses(text)
    if is_only_room(addresses):
        raise InvalidInputError(
            "that is a room's invite, and a room holds no feeds; give it to `invite use`,"
            " and then `serve`"
        )
    return addresses


def is_only_room(addresses: Sequence[PeerAddress]) -> bool:
    """Whether the peer is to be dialled as a room, and for nothing else."""
    return bool(addresses) and all(isinstance(address, RoomAddress) for address in addresses)


def direct_ones(addresses: Sequence[PeerAddress]) -> Addresses:
    return tuple(one for one in addresses if not isinstance(one, TunnelAddress))


def tunnels_last(addresses: Addresses) -> Addresses:
    return tuple(sorted(addresses, key=lambda one: isinstance(one, TunnelAddress)))


def parse_one(text: str) -> PeerAddress | None:
    return next(filter(None, (parse(text) for parse in reversed(PARSERS))), None)
