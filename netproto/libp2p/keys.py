"""Public keys and peer ids. In code a peer id is its binary multihash; text is for people."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256

import base58
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_der_public_key
from nacl.bindings import crypto_sign_open
from nacl.exceptions import BadSignatureError

from ebt_node.errors import InvalidInputError, ProtocolError
from ebt_node.netproto.libp2p.protobuf import Fields, bytes_field, varint_field

MAX_KEY_BYTES = 2048
MIN_RSA_BITS = 2048
MAX_RSA_BITS = 8192
MAX_RSA_EXPONENT = 2**32 - 1
"""A huge exponent would make each verification as slow as signing."""
MAX_INLINE_KEY_BYTES = 42
"""A key up to this size is its own peer id; a longer one is hashed."""
MAX_PEER_ID_CHARS = 128

RSA, ED25519, SECP256K1, ECDSA = range(4)
_IDENTITY_HASH = 0x00
_SHA256_PREFIX = b"\x12\x20"
_ED25519_KEY_PREFIX = b"\x08\x01\x12\x20"
_ED25519_ID_PREFIX = b"\x00\x24" + _ED25519_KEY_PREFIX
_CID_PREFIX = b"\x01\x72"  # Version 1, of a libp2p key.

_Check = Callable[[bytes, bytes], object]


@dataclass(frozen=True, slots=True)
class PublicKey:
    encoded: bytes
    peer_id: bytes
    _check: _Check = field(compare=False, repr=False)

    def verifies(self, signature: bytes, data: bytes) -> bool:
        try:
            self._check(signature, data)
        except (BadSignatureError, InvalidSignature):
            return False
        return True


def decode_public_key(encoded: bytes) -> PublicKey:
    if len(encoded) > MAX_KEY_BYTES:
        raise ProtocolError(f"a key of {len(encoded)} bytes is over the limit of {MAX_KEY_BYTES}")
    fields = Fields(encoded)
    kind, data = fields.integer(1), fields.last(2)
    if kind is None or kind not in _LOADERS:
        raise ProtocolError(f"a key has the unknown type {kind}")
    try:
        check = _LOADERS[kind](data)
    except (ValueError, UnsupportedAlgorithm):
        raise ProtocolError(f"a key of type {kind} is malformed") from None
    # Encoded afresh, so that padding cannot give one key many ids.
    canonical = varint_field(1, kind) + bytes_field(2, data)
    if len(canonical) <= MAX_INLINE_KEY_BYTES:
        return PublicKey(canonical, bytes([_IDENTITY_HASH, len(canonical)]) + canonical, check)
    return PublicKey(canonical, _SHA256_PREFIX + sha256(canonical).digest(), check)


def _load_ed25519(data: bytes) -> _Check:
    if len(data) != 32:
        raise ValueError

    def check(signature: bytes, signed: bytes) -> None:
        # The two are joined, so any other length would move bytes between them.
        if len(signature) != 64:
            raise InvalidSignature
        crypto_sign_open(signature + signed, data)

    return check


def _load_secp256k1(data: bytes) -> _Check:
    key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256K1(), data)
    return partial(key.verify, signature_algorithm=ec.ECDSA(SHA256()))


def _load_ecdsa(data: bytes) -> _Check:
    key = load_der_public_key(data)
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError
    return partial(key.verify, signature_algorithm=ec.ECDSA(SHA256()))


def _load_rsa(data: bytes) -> _Check:
    key = load_der_public_key(data)
    if not isinstance(key, rsa.RSAPublicKey) or key.public_numbers().e > MAX_RSA_EXPONENT:
        raise ValueError
    if not MIN_RSA_BITS <= key.key_size <= MAX_RSA_BITS:
        raise ProtocolError(
            f"an RSA key of {key.key_size} bits is outside {MIN_RSA_BITS} to {MAX_RSA_BITS}"
        )
    return partial(key.verify, padding=padding.PKCS1v15(), algorithm=SHA256())


_LOADERS = {RSA: _load_rsa, ED25519: _load_ed25519, SECP256K1: _load_secp256k1, ECDSA: _load_ecdsa}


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


def parse_peer_id(text: str) -> bytes:
    """Read base58 (`12D3KooW…`, `16Uiu2…`, `Qm…`), or a CID in base32 or base36."""
    try:
        peer_id = _decode_peer_id(text.strip()) if len(text) <= MAX_PEER_ID_CHARS else b""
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
