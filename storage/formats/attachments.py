"""The table of the files attached to a block's last entry. See docs/internals/formats.md.

A file is cut into pieces, and each piece is a blob. The table follows the block's last entry, so it
is as private as the entries are.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

from nacl.exceptions import CryptoError
from nacl.secret import Aead

from ebt_node.storage.formats import values
from ebt_node.storage.formats.messages import Attachment
from ebt_node.storage.keys.ids import to_base64

# Of one block.
MAX_FILES = 1_000
MAX_PIECES = 2_000
# What fits in the default `pub.blob_budget` of a relay.
MAX_BYTES = 1_000_000_000
MAX_NAME_BYTES = 255
KEY_BYTES = Aead.KEY_SIZE
# What encryption adds to a piece.
OVERHEAD_BYTES = Aead.MACBYTES
# A table ends with this, so a block that has none is known by its last bytes.
MARK = b"\xc1attach1"

_HASH_BYTES = 32
_UNSAFE_IN_A_NAME = re.compile(r"[/\\:\x00-\x1f\x7f-\x9f]|\A\.\.?\Z|\A\Z")


@dataclass(frozen=True, slots=True)
class AttachedFile:
    """One row of a table."""

    name: str
    # The length and the SHA-256 of the plain file.
    size: int
    digest: bytes = field(repr=False)
    # None in a public log. No other file has this key.
    key: bytes | None = field(repr=False)
    # The hashes of its blobs, in order. There is at least one.
    pieces: Sequence[bytes]

    @property
    def id(self) -> str:
        """It names this content and no other, and holds no secret."""
        first = f"&{to_base64(self.pieces[0])}.sha256"
        if self.key is None and len(self.pieces) == 1:
            return first
        tag = sha256(values.pack([self.size, self.digest, self.key, self.pieces])).hexdigest()
        return f"{first}?file={tag[:32]}"

    def describe(self) -> Attachment:
        return Attachment(self.id, self.name, self.size)


def encode(files: Sequence[AttachedFile]) -> bytes:
    """What follows the last entry: nothing, if there are no files."""
    rows = [[one.name, one.size, one.digest, one.key, one.pieces] for one in files]
    return values.pack(rows) + MARK if rows else b""


def decode(payload: bytes, count: int) -> list[AttachedFile]:
    """The table after `count` entries. One that is malformed has no files."""
    if not payload.endswith(MARK):
        return []
    # The entries are stepped over, since a value may end in what looks like a table.
    parts = values.split(payload, count + 1)
    rows = values.unpack(parts[-1])
    if sum(map(len, parts)) + len(MARK) != len(payload) or type(rows) is not list:
        return []
    files = [file for row in rows[:MAX_FILES] if (file := _file_in(row))]
    if len(files) < len(rows) or len(pieces_of(files)) > MAX_PIECES:
        return []
    return files if sum(file.size for file in files) <= MAX_BYTES else []


def pieces_of(files: Iterable[AttachedFile]) -> list[bytes]:
    return [piece for file in files for piece in file.pieces]


def safe_name(name: str) -> str:
    """A name that leads out of no folder, whatever an app does with it."""
    return _UNSAFE_IN_A_NAME.sub(
        "_", name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
    )


def encrypt(key: bytes | None, index: int, piece: bytes) -> bytes:
    """The blob of a file's piece, counted from 0."""
    return piece if key is None else Aead(key).encrypt(piece, nonce=_nonce(index)).ciphertext


def decrypt(key: bytes | None, index: int, blob: bytes) -> bytes | None:
    """None if the blob is not that piece."""
    try:
        return blob if key is None else Aead(key).decrypt(blob, nonce=_nonce(index))
    except (CryptoError, ValueError):
        return None


def _nonce(index: int) -> bytes:
    return index.to_bytes(Aead.NONCE_SIZE)


def _file_in(row: Any) -> AttachedFile | None:
    match row:
        case [str(name), size, digest, key, [_, *_] as pieces] if type(size) is int and size >= 0:
            fields = [digest, *pieces] if key is None else [digest, key, *pieces]
            if all(type(one) is bytes and len(one) == _HASH_BYTES for one in fields):
                return AttachedFile(safe_name(name), size, digest, key, pieces)
    return None
