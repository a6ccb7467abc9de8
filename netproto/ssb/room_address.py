"""The addresses of rooms, and of the peers that are reached through one.

    net:HOST:PORT~shs:ROOM:SSB+Room+PSK…=                a room's open invite
    tunnel:@ROOM:@TARGET~shs:TARGET                      through a room that the node knows
    net:HOST:PORT~shs:ROOM~tunnel:@ROOM:@TARGET~shs:TARGET     the same, with the room's address

The last is ebt-node's own form. A room may be at a WebSocket address too.
"""

from base64 import b64decode
from dataclasses import dataclass, field, replace

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.ssb.address import feed_id, format_key, parse_key_and_seed, parse_key_or_id
from ebt_node.netproto.ssb.ws_address import DirectAddress, parse_direct

# Every open invite ends in these words, which also pass for the seed of a pub's invite.
_OPEN_INVITE = "SSB+Room+PSK3TLYC2T86EHQCUHBUHASCASE18JBV24="
_OPEN_SEED = b64decode(_OPEN_INVITE)
_PUBLIC = "public:"
_TUNNEL = "tunnel:"
NO_NESTING = "a tunnel cannot run through another tunnel"
_CURE = "write it as tunnel:@ROOM.ed25519:@TARGET.ed25519~shs:KEY"


@dataclass(frozen=True, slots=True)
class RoomAddress:
    """Where a room is. A peer that has no other kind of address is dialled only for tunnels."""

    place: DirectAddress
    # A stranger named the host, so no later lookup of it may lead to a private network either.
    must_be_public: bool = False

    @property
    def id(self) -> str:
        return self.place.id

    @property
    def prefix(self) -> str:
        return f"{_PUBLIC * self.must_be_public}{self.place}"

    def __str__(self) -> str:
        return f"{self.prefix}:{_OPEN_INVITE}"


@dataclass(frozen=True, slots=True)
class TunnelAddress:
    """A peer that attends a room."""

    room_key: bytes
    key: bytes
    # Where the room is. None if the node must know that already.
    room: RoomAddress | None = None
    # These two are as in a TCP address. The room is dialled on the same network, with our own key.
    seed: bytes | None = field(default=None, repr=False)
    caps: bytes | None = field(default=None, repr=False)

    @property
    def id(self) -> str:
        return feed_id(self.key)

    @property
    def room_id(self) -> str:
        return feed_id(self.room_key)

    def __str__(self) -> str:
        start = "" if self.room is None else f"{self.room.prefix}~"
        return f"{start}{_TUNNEL}{self.room_id}:{self.id}{format_key(self.key)}"


# A way to a peer that may take an invite, and any address at all.
PubAddress = DirectAddress | TunnelAddress
SsbAddress = PubAddress | RoomAddress


def parse_ssb_alternative(text: str) -> SsbAddress | None:
    """One alternative of an address, in any of SSB's forms. None if it is in none."""
    if text.startswith(_TUNNEL):
        return _parse_tunnel(text.removeprefix(_TUNNEL), None)
    outer, is_tunnel, inner = text.partition(f"~{_TUNNEL}")
    if (place := parse_direct(outer.removeprefix(_PUBLIC))) is None:
        return None
    if place.seed != _OPEN_SEED and not (is_tunnel and place.seed is None):
        return place
    room = RoomAddress(replace(place, seed=None), outer.startswith(_PUBLIC))
    return _parse_tunnel(inner, room) if is_tunnel else room


def _parse_tunnel(text: str, room: RoomAddress | None) -> TunnelAddress:
    if _TUNNEL in text:
        raise InvalidInputError(NO_NESTING)
    names, found, secrets = text.partition("~shs:")
    names = names.removesuffix(":0")  # ssb-tunnel numbers the devices that share a key.
    if not found or names.count(":") != 1:
        raise InvalidInputError(f"the tunnel's address is not whole; {_CURE}")
    room_key, target = (parse_key_or_id(name, "an id in the address") for name in names.split(":"))
    key, seed = parse_key_and_seed(secrets)
    if key != target:
        raise InvalidInputError("the key after ~shs: is not that of the tunnel's target")
    if key == room_key:
        raise InvalidInputError("a tunnel cannot lead to its own room; give the room's address")
    if room is not None and room.place.key != room_key:
        raise InvalidInputError("the address before ~tunnel: is not that of the tunnel's room")
    return TunnelAddress(room_key, key, room, seed)
