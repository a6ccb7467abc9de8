"""Invite codes. SSB's classic form will do unless the newcomer must be told more than it holds.

The longer form is `ebt-invite1-` and, in base32, a length, that many bytes of msgpack and their
CRC-32. It has no character that a shell or a chat program treats specially. A code is a secret,
so no error quotes any part of it.
"""

import re
import struct
import zlib
from base64 import b32decode, b32encode
from dataclasses import dataclass, field

import msgpack

from ebt_node.errors import InvalidInputError
from ebt_node.netproto.ssb import invites as classic
from ebt_node.netproto.ssb.address import MAIN_NETWORK, Address, parse_address
from ebt_node.storage.keys import ids

MAX_LOGS = 16
MAX_RELAYS = 8
MAX_PASTED_CHARACTERS = 20_000

_PREFIX = "ebt-invite1-"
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

    addresses: tuple[Address, ...]
    seed: bytes = field(repr=False)
    # None in a classic code, which is used on whatever network its holder is on.
    terms: Terms | None


class InviteCode(str):
    """An invite's code, which is a secret. `classic` is the same invite for other SSB programs."""

    __slots__ = ()

    @property
    def classic(self) -> str:
        code = parse(self)
        return classic.format_code(code.addresses[0], code.seed)


def format_code(inviter: Address, seed: bytes, terms: Terms) -> InviteCode:
    if not (terms.is_private or terms.logs):
        return InviteCode(classic.format_code(inviter, seed))
    relays = None if terms.relays is None else list(map(ids.public_key, terms.relays))
    # The secrets come last, where a message that quotes the start of its input does not reach.
    public = inviter.host, inviter.port, inviter.key, terms.has_members, relays, terms.logs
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
            str(host),
            int(port),
            bytes(key),
            bool(has_members),
            list() | None as relays,
            list(logs),
            bytes(caps),
            bytes(seed),
        ] if _are_sound(Address(host, port, key), [caps, seed, *(relays or ())], logs):
            named = None if relays is None else tuple(map(ids.feed_id, relays))
            terms = Terms(caps, has_members, named, tuple(logs))
            return Code((Address(host, port, key),), seed, terms)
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


def _are_sound(inviter: Address, keys: list[object], logs: list[str]) -> bool:
    if len(logs) > MAX_LOGS or len(keys) > 2 + MAX_RELAYS:
        return False
    try:
        for name in logs:
            ids.log_key(inviter.id, name)
        is_dialable = parse_address(str(inviter)) == inviter
    except InvalidInputError:
        return False
    return is_dialable and all(isinstance(key, bytes) and len(key) == 32 for key in keys)
