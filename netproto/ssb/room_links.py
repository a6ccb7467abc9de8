"""The links that rooms 2 give out: invites and aliases, as web links or as `ssb:` URIs.

An invite is a secret, so no error quotes any part of a link.
"""

import re
from base64 import urlsafe_b64decode
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl

from ebt_node import pasted
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.ssb.address import MAX_ADDRESS_CHARS, alternatives, feed_id, parse_key_or_id
from ebt_node.netproto.ssb.room_address import RoomAddress, parse_ssb_alternative
from ebt_node.netproto.ssb.ws_address import DirectAddress, parse_direct

MAX_ROOM_ADDRESSES = 4

_WEB_LINK = re.compile(r"https?://", re.IGNORECASE)
_URI = re.compile(r"ssb:(//)?experimental/?\?", re.IGNORECASE)
_ALIAS = re.compile(r"[a-z0-9]{1,63}")
_SIGNATURE = re.compile(r"([\w+/-]{86})(==)?(\.sig\.ed25519)?", re.ASCII)
_CLAIM, _CONSUME = "claim-http-invite", "consume-alias"


class Link(NamedTuple):
    """A web link, which gives its fields when it is fetched, or a URI, which holds them."""

    is_invite: bool
    url: str | None
    fields: dict[str, str]


class Alias(NamedTuple):
    """A name at a room. Nothing here is to be believed until its signature has been checked."""

    name: str
    user_key: bytes
    room: tuple[DirectAddress, ...]
    signature: bytes

    @property
    def signed_text(self) -> bytes:
        room, user = self.room[0].id, feed_id(self.user_key)
        return f"=room-alias-registration:{room}:{user}:{self.name}".encode()


def parse_link(text: object) -> Link | None:
    """None for text that is no such link."""
    if not isinstance(text, str) or len(text) > MAX_ADDRESS_CHARS:
        return None
    link = "".join(pasted.unwrap(text).split())
    # A + is base64's here, and never a space. A mail program may have escaped each &.
    query = link.partition("?")[2].partition("#")[0].replace("&amp;", "&").replace("+", "%2B")
    fields = dict(parse_qsl(query))
    if _WEB_LINK.match(link):
        return Link("token" in fields, link, {})
    if _URI.match(link) and fields.get("action") in (_CLAIM, _CONSUME):
        return Link(fields["action"] == _CLAIM, None, fields)
    return None


def parse_open_invite(text: str) -> tuple[RoomAddress, ...]:
    """The addresses in a room's open invite. Empty for any other text.

    JavaScript puts the invite's tail only after the last of a room's addresses.
    """
    try:
        found = list(filter(None, map(parse_ssb_alternative, alternatives(text))))
    except InvalidInputError:
        return ()
    if not found or not isinstance(room := found[-1], RoomAddress):
        return ()
    rooms = (RoomAddress(one) if isinstance(one, DirectAddress) else one for one in found)
    same = (one for one in rooms if isinstance(one, RoomAddress) and one.id == room.id)
    return tuple(one for one in same if one.place.seed is None)[:MAX_ROOM_ADDRESSES]


def refuse_as_address(text: object) -> None:
    if (link := parse_link(text)) is not None:
        raise InvalidInputError(
            pasted.IS_AN_INVITE
            if link.is_invite
            else "that is a link, not an address; if it is an alias, give it to `connect` or `sync`"
        )


def read_text(fields: Mapping[str, object], name: str) -> str:
    if not isinstance(value := fields.get(name), str) or not value:
        raise InvalidInputError(f"the room's link gives no {name}; copy all of it")
    return value


def read_room(fields: Mapping[str, object]) -> tuple[DirectAddress, ...]:
    """The addresses of one room. None has a seed, which would have us dial as someone else."""
    parts = alternatives(read_text(fields, "multiserverAddress"))
    found = [one for one in map(parse_direct, parts) if one is not None and one.seed is None]
    if not found:
        raise InvalidInputError("the room gives no TCP or WebSocket address of its own")
    return tuple(one for one in found if one.id == found[0].id)[:MAX_ROOM_ADDRESSES]


def read_alias(fields: Mapping[str, object]) -> Alias:
    room, name = read_room(fields), read_text(fields, "alias")
    signature = _SIGNATURE.fullmatch(read_text(fields, "signature"))
    if not _ALIAS.fullmatch(name) or signature is None:
        raise InvalidInputError("the alias or its signature is malformed; copy all of the link")
    if read_text(fields, "roomId") != room[0].id:
        raise InvalidInputError("the alias is for one room, and gives the address of another")
    user_key = parse_key_or_id(read_text(fields, "userId"), "the alias's userId")
    return Alias(name, user_key, room, urlsafe_b64decode(f"{signature[1]}=="))
