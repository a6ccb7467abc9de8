"""Public keys and peer ids. In code a peer id is its binary multihash; text is for people."""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256

import base58
from nacl.bindings import crypto_sign_open
from nacl.exceptions import BadSignatureError

from ebt_node import pasted
from ebt_node.errors import InvalidInputError, ProtocolError
from ebt_node.netproto.libp2p.protobuf import Fields, bytes_field, varint_field
from ebt_node.netproto.ssb.address import feed_id

MAX_KEY_BYTES = 2048
MAX_INLINE_KEY_BYTES = 42
"""A key up to this size is its own peer id; a longer one is hashed."""
MAX_PEER_ID_CHARS = 128

RSA, ED25519, SECP256K1, ECDSA = range(4)
_IDENTITY_HASH = 0x00
_SHA256_PREFIX = b"\x12\x20"
_ED25519_KEY_PREFIX = b"\x08\x01\x12\x20"
_ED25519_ID_PREFIX = b"\x00\x24" + _ED25519_KEY_PREFIX
_CID_PREFIX = b"\x01\x72"  # Version 1, of a libp2p key.
_PEER_ID_START = re.compile(r"\s*(12D3|16U|Qm|bafz|k51|k2k|kzw)")

# Given a signature and the data. Raises BadSignatureError.
Check = Callable[[bytes, bytes], object]


@dataclass(frozen=True, slots=True)
class PublicKey:
    """A peer's key of any kind, which can check its signatures."""

    encoded: bytes
    peer_id: bytes
    _check: Check = field(compare=False, repr=False)

    def verifies(self, signature: bytes, data: bytes) -> bool:
        try:
            self._check(signature, data)
        except BadSignatureError:
            return False
        return True


def decode_public_key(encoded: bytes) -> PublicKey:
    if len(encoded) > MAX_KEY_BYTES:
        raise ProtocolError(f"a key of {len(encoded)} bytes is over the limit of {MAX_KEY_BYTES}")
    fields = Fields(encoded)
    kind, data = fields.integer(1), fields.last(2)
    if kind is None or kind not in (RSA, ED25519, SECP256K1, ECDSA):
        raise ProtocolError(f"a key has the unknown type {kind}")
    try:
        check = _load(kind, data)
    except ValueError:
        raise ProtocolError(f"a key of type {kind} is malformed") from None
    # Encoded afresh, so that padding cannot give one key many ids.
    canonical = varint_field(1, kind) + bytes_field(2, data)
    if len(canonical) <= MAX_INLINE_KEY_BYTES:
        return PublicKey(canonical, bytes([_IDENTITY_HASH, len(canonical)]) + canonical, check)
    return PublicKey(canonical, _SHA256_PREFIX + sha256(canonical).digest(), check)


def _load_ed25519(data: bytes) -> Check:
    if len(data) != 32:
        raise ValueError

    def check(signature: bytes, signed: bytes) -> None:
        # The two are joined, so any other length would move bytes between them.
        if len(signature) != 64:
            raise BadSignatureError
        crypto_sign_open(signature + signed, data)

    return check


def _load(kind: int, data: bytes) -> Check:
    if kind == ED25519:
        return _load_ed25519(data)
    # Loading `cryptography` would slow the start of every command.
    from ebt_node.netproto.libp2p import other_keys

    loaders = {
        RSA: other_keys.load_rsa,
        SECP256K1: other_keys.load_secp256k1,
        ECDSA: other_keys.load_ecdsa,
    }
    return loaders[kind](data)


def encode_ed25519_key(public_key: bytes) -> bytes:
    return _ED25519_KEY_PREFIX + public_key


def peer_id_from_ed25519(public_key: bytes) -> bytes:
    return _ED25519_ID_PREFIX + public_key


def ed25519_from_peer_id(peer_id: bytes) -> bytes | None:
    """The 32 bytes of the key, or None if the peer has another kind."""
    key = peer_id.removeprefix(_ED25519_ID_PREFIX)
    return key if len(key) == 32 and len(peer_id) > 32 else None


def inline_key(peer_id: bytes) -> bytes | None:
    """The encoded key that a peer id holds, or None if it holds only a hash."""
    return peer_id[2:] if is_peer_id(peer_id) and peer_id[0] == _IDENTITY_HASH else None


def is_peer_id(data: bytes) -> bool:
    if len(data) < 3 or data[1] != len(data) - 2:
        return False
    if data[0] == _IDENTITY_HASH:
        return data[1] <= MAX_INLINE_KEY_BYTES
    return data.startswith(_SHA256_PREFIX)


def format_peer_id(peer_id: bytes) -> str:
    return base58.b58encode(peer_id).decode()


def key_name(peer_id: bytes) -> str:
    """The feed id of an ed25519 key, which names it on every transport; else the peer id."""
    key = ed25519_from_peer_id(peer_id)
    return format_peer_id(peer_id) if key is None else feed_id(key)


def resembles_peer_id(text: object) -> bool:
    """Whether this is meant as a peer id. It may yet fail to parse."""
    return isinstance(text, str) and _PEER_ID_START.match(text) is not None


def parse_peer_id(text: str) -> bytes:
    """Read base58 (`12D3KooW…`, `16Uiu2…`, `Qm…`), or a CID in base32 or base36."""
    try:
        peer_id = _decode_peer_id(pasted.unwrap(text)) if len(text) <= MAX_PEER_ID_CHARS else b""
    except ValueError:
        peer_id = b""
    if not is_peer_id(peer_id):
        raise InvalidInputError(
            f"{text[:MAX_PEER_ID_CHARS]!r} is not a peer id; copy all of one, such as 12D3KooW…"
        )
    return peer_id


def _decode_peer_id(text: str) -> bytes:
    base, digits = text[:1], text[1:]
    if base == "b":
        cid = base64.b32decode(digits + "=" * (-len(digits) % 8), casefold=True)
    elif base == "k":
        number = abs(int(digits, 36))
        cid = number.to_bytes((number.bit_length() + 7) // 8)
    else:
        return base58.b58decode(text)
    return cid.removeprefix(_CID_PREFIX) if cid.startswith(_CID_PREFIX) else b""
