"""The entries field of a private log's block. docs/internals/formats.md is the specification."""

import re
import struct
import threading
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

import zstandard
from nacl.bindings import crypto_aead_xchacha20poly1305_ietf_decrypt as aead_decrypt
from nacl.bindings import crypto_aead_xchacha20poly1305_ietf_encrypt as aead_encrypt
from nacl.exceptions import CryptoError
from nacl.utils import random

from ebt_node.storage.keys.identity import Identity

EPOCH_BYTES = 16
KEY_BYTES = 32
NONCE_BYTES = 24
# What a block's entries may expand to, which is no more than a public block could hold.
MAX_PLAIN_BYTES = 4 * 1024 * 1024

# msgpack never uses this byte, so no public block's entries start with it.
_MARKER = 0xC1
_START = struct.Struct(f">B{EPOCH_BYTES}s{NONCE_BYTES}sH")  # Marker, epoch, nonce, count of blobs.
# Matches the start of such a field if that count is zero.
NAMES_NO_BLOB = re.compile(rb"%c.{%d}\0\0" % (_MARKER, EPOCH_BYTES + NONCE_BYTES), re.DOTALL)
_HASH_BYTES = 32
_TAG_BYTES = 16
_AS_IS, _ZSTD = b"\x00", b"\x01"
_ZSTD_LEVEL = 1
# Below this, zstd's own header costs about what it saves.
_MIN_COMPRESSED_BYTES = 128


class _Zstd(threading.local):
    """A context costs more to make than a small entry does to compress, and suits one thread."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(_ZSTD_LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Zstd()


class Epoch(NamedTuple):
    """A stretch of a private log that has one key, and so one set of readers."""

    id: bytes
    key: bytes

    def __repr__(self) -> str:
        return f"Epoch({self.id.hex()})"


class Envelope(NamedTuple):
    """What a private block says in the clear."""

    epoch: bytes
    nonce: bytes
    # The hashes of the blobs that its entries attach, which relays carry with it.
    blobs: list[bytes]
    # Where in the block the ciphertext starts.
    ciphertext_at: int


def new_epoch_id() -> bytes:
    """It is random, since a counter that is rolled back would give out an old key again."""
    return random(EPOCH_BYTES)


def own_epoch(identity: Identity, name: str, id: bytes) -> Epoch:
    """An author derives its keys, so its secret alone reads all that it ever wrote."""
    keyed = blake2b(
        name.encode(), digest_size=KEY_BYTES, key=identity.seed, salt=id, person=b"ebt-node log key"
    )
    return Epoch(id, keyed.digest())


def encrypt(header: bytes, plain: bytes, count: int, epoch: Epoch, blobs: Sequence[bytes]) -> bytes:
    """The entries field for `count` entries, in a block that starts with `header`."""
    # The nonce is random, since a restored node may write one sequence twice.
    nonce = random(NONCE_BYTES)
    clear = _START.pack(_MARKER, epoch.id, nonce, len(blobs)) + b"".join(blobs)
    # A block is well formed only if it has a byte for each entry.
    padded = _compress(plain).ljust(count - len(clear) - _TAG_BYTES, b"\0")
    return clear + aead_encrypt(padded, header + clear, nonce, epoch.key)


def read_envelope(block: bytes, start: int, end: int) -> Envelope | None:
    """None unless the entries field, which is `block[start:end]`, has the private form."""
    if block[start] != _MARKER or end - start < _START.size:
        return None
    _, epoch, nonce, count = _START.unpack_from(block, start)
    blobs_at = start + _START.size
    ciphertext_at = blobs_at + count * _HASH_BYTES
    if end - ciphertext_at <= _TAG_BYTES:
        return None
    places = range(blobs_at, ciphertext_at, _HASH_BYTES)
    blobs = [block[at : at + _HASH_BYTES] for at in places] if count else []
    return Envelope(epoch, nonce, blobs, ciphertext_at)


def decrypt(block: bytes, envelope: Envelope, end: int, key: bytes) -> bytes | None:
    """None if the key does not fit, or the entries expand past their limit."""
    at = envelope.ciphertext_at
    try:
        return _expand(aead_decrypt(block[at:end], block[:at], envelope.nonce, key))
    except (CryptoError, zstandard.ZstdError):
        return None


def _compress(plain: bytes) -> bytes:
    if len(plain) >= _MIN_COMPRESSED_BYTES:
        compressed = _zstd.compressor.compress(plain)
        if len(compressed) < len(plain):
            return _ZSTD + compressed
    return _AS_IS + plain


def _expand(data: bytes) -> bytes | None:
    method, rest = data[:1], data[1:]
    if method == _AS_IS:
        return rest
    # zstd sets aside as much memory as the frame claims to need, so the claim is checked first.
    if method == _ZSTD and 0 < zstandard.frame_content_size(rest) <= MAX_PLAIN_BYTES:
        return _zstd.decompressor.decompress(rest)
    return None
