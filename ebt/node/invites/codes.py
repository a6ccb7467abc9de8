"""Invite codes. SSB's classic form will do unless the newcomer must be told more than it holds.

The longer form is `ebt-invite1-` and, in base32, a length, that many bytes of msgpack and their
CRC-32. It has no character that a shell or a chat program treats specially. A code is a secret,
so no error quotes any part of it.
"""

import re
import struct
import zlib
from base64 import b32decode, b32encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgpack

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.interfaces import limited_reach
from ebt_node.netproto.ssb import invites as classic
from ebt_node.netproto.ssb.address import MAIN_NETWORK, MAX_ADDRESS_CHARS, Address
from ebt_node.netproto.ssb.room_address import PubAddress, TunnelAddress, parse_ssb_alternative
from ebt_node.storage.keys import ids

MAX_LOGS = 16
MAX_RELAYS = 8
MAX_ADDRESSES = 6
MAX_PASTED_CHARACTERS = 20_000

_PREFIX = "ebt-invite1-"
# Stands for the inviter's key in an address, which never has this character itself.
_KEY_MARK = "^"
_LENGTH, _CHECKSUM = struct.Struct(">H"), struct.Struct(">I")
# What a mail or a terminal puts between the lines of a long word, and invisible characters.
_BREAKS = re.compile(r"[\s>\\\u00ad\u200b\ufeff]")
_LONG_FORM = re.compile(r"ebt-?invite([0-9]*)-?([a-z2-7-]*)(.?)", re.IGNORECASE | re.ASCII)
_CUT_SHORT = "the invite is cut short; copy all of it"
_ALTERED = "the invite has been altered on its way; copy it again, exactly as it was printed"


@dataclass(frozen=True, slots=True)
class Terms:
    """What an invite tells a newcomer, besides where the inviter is."""

    caps: bytes = field(default=MAIN_NETWORK, repr=False)
    # Only the inviter and those it follows may connect.
    has_members: bool = False
    # If the inviter has an allow list instead, the relays on it. Otherwise None.
    relays: tuple[str, ...] | None = None
    # The inviter's logs that the newcomer may read.
    logs: tuple[str, ...] = ()

    @property
    def is_private(self) -> bool:
        return self.caps != MAIN_NETWORK or self.has_members


@dataclass(frozen=True, slots=True)
class Code:
    """An invite, as its holder reads it."""

    addresses: tuple[PubAddress, ...]
    seed: bytes = field(repr=False)
    # None in a classic code, which is used on whatever network its holder is on.
    terms: Terms | None


class InviteCode(str):
    """An invite's code, which is a secret. `classic` is the same invite for other SSB programs."""

    __slots__ = ()

    @property
    def classic(self) -> str:
        code = parse(self)
        if not isinstance(first := code.addresses[0], Address):
            raise InvalidInputError("other SSB programs need an invite of a node that takes TCP")
        return classic.format_code(first, code.seed)


def format_code(addresses: Sequence[PubAddress], seed: bytes, terms: Terms) -> InviteCode:
    """A classic code holds only the first address, so it is not used if that may be behind NAT."""
    first = addresses[0]
    if isinstance(first, Address) and not (terms.is_private or terms.logs):
        has_tunnel = any(isinstance(one, TunnelAddress) for one in addresses)
        if not (has_tunnel and limited_reach(first.host)):
            return InviteCode(classic.format_code(first, seed))
    relays = None if terms.relays is None else list(map(ids.public_key, terms.relays))
    ways = [_shorten(str(one), first.id) for one in addresses[:MAX_ADDRESSES]]
    # The secrets come last, where a message that quotes the start of its input does not reach.
    public = ids.public_key(first.id), ways, terms.has_members, relays, terms.logs
    body = msgpack.packb([*public, terms.caps, seed])
    data = _LENGTH.pack(len(body)) + body + _CHECKSUM.pack(zlib.crc32(body))
    return InviteCode(_PREFIX + b32encode(data).decode().rstrip("=").lower())


def parse(text: str) -> Code:
    """Either form, as people paste it: wrapped, quoted, or with other words around it."""
    if not isinstance(text, str) or len(text) > MAX_PASTED_CHARACTERS:
        return Code(*classic.parse_code(text), None)  # It says what is wrong.
    # A classic code has a ~, and its host may be called anything.
    found = None if "~" in text else _LONG_FORM.search(_BREAKS.sub("", text))
    if found is None:
        return Code(*classic.parse_code(text), None)
    if found[1] != "1":
        newer = "the invite is of a newer kind; upgrade ebt-node"
        raise InvalidInputError(newer if found[1] else _CUT_SHORT)
    return read_body(_checked_body(found[2].replace("-", ""), has_stray=found[3].isalnum()))


def read_body(body: bytes) -> Code:
    try:
        fields = msgpack.unpackb(body)
    except (ValueError, msgpack.UnpackException):
        raise InvalidInputError(_ALTERED) from None
    match fields:
        case [
            bytes(key),
            list(ways),
            bool(has_members),
            list() | None as relays,
            list(logs),
            bytes(caps),
            bytes(seed),
        ] if _are_sound([key, caps, seed, *(relays or ())], logs):
            named = None if relays is None else tuple(map(ids.feed_id, relays))
            terms = Terms(caps, has_members, named, tuple(logs))
            return Code(_read_addresses(ways, ids.feed_id(key)), seed, terms)
    raise InvalidInputError(_ALTERED)


def _checked_body(digits: str, *, has_stray: bool) -> bytes:
    """The length says where the code ends, so words that follow it do no harm."""
    held = len(digits) * 5 // 8
    data = b32decode(digits + "a" * (-len(digits) % 8), casefold=True)[:held]
    end = _LENGTH.size + int.from_bytes(data[: _LENGTH.size])
    if held < end + _CHECKSUM.size:
        raise InvalidInputError(_ALTERED if has_stray else _CUT_SHORT)
    body = data[_LENGTH.size : end]
    if _CHECKSUM.unpack_from(data, end) != (zlib.crc32(body),):
        raise InvalidInputError(_ALTERED)
    return body


def _shorten(address: str, inviter: str) -> str:
    return address.replace(ids.to_base64(ids.public_key(inviter)), _KEY_MARK)


def _read_addresses(ways: list[object], inviter: str) -> tuple[PubAddress, ...]:
    key, found = ids.to_base64(ids.public_key(inviter)), list[PubAddress]()
    for way in ways[:MAX_ADDRESSES]:
        if isinstance(way, str) and len(way) < MAX_ADDRESS_CHARS:
            with suppress(InvalidInputError):
                one = parse_ssb_alternative(way.replace(_KEY_MARK, key))
                if isinstance(one, PubAddress) and one.id == inviter and one.seed is None:
                    found.append(one)
    if not found or len(found) != len(ways):
        raise InvalidInputError(_ALTERED)
    return tuple(found)


def _are_sound(keys: list[object], logs: list[str]) -> bool:
    if len(logs) > MAX_LOGS or len(keys) > 3 + MAX_RELAYS:
        return False
    if not all(isinstance(key, bytes) and len(key) == 32 for key in keys):
        return False
    try:
        for name in logs:
            ids.log_key(ids.feed_id(bytes(32)), name)
    except InvalidInputError:
        return False
    return True
