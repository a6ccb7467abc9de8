"""An ed25519 identity, and SSB's `secret` file that holds one."""

import os
import re
import tempfile
from binascii import a2b_base64
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from nacl.signing import SigningKey

from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.storage import canonical, ids
from ebt_node.storage.drafts import sync_folder
from ebt_node.storage.textfiles import read_text

SEED_BYTES = 32

_WARNING = """\
# This is a secret key. Whoever reads it can write as you, so show it to nobody.
# Keep a copy somewhere safe, but publish from one place at a time, or your feed will fork.
"""


@dataclass(frozen=True, slots=True)
class Identity:
    id: str
    public_key: bytes = field(repr=False)
    seed: bytes = field(repr=False, compare=False)
    signing_key: SigningKey = field(repr=False, compare=False)

    @classmethod
    def generate(cls) -> Self:
        return cls.from_seed(bytes(SigningKey.generate()))

    @classmethod
    def from_seed(cls, seed: bytes) -> Self:
        if len(seed) != SEED_BYTES:
            raise InvalidInputError(f"a seed has {SEED_BYTES} bytes, and this has {len(seed)}")
        signing_key = SigningKey(seed)
        public_key = bytes(signing_key.verify_key)
        return cls(ids.feed_id(public_key), public_key, seed, signing_key)

    def sign(self, data: bytes) -> bytes:
        """The 64-byte signature of `data`."""
        return self.signing_key.sign(data).signature


def read_secret(path: str | os.PathLike[str]) -> Identity:
    text = read_text(path)
    try:
        return _parse_secret(text)
    except InvalidInputError as error:
        raise InvalidInputError(
            f"{path} is not a usable secret file: {error}; use an unedited copy"
        ) from None


def write_secret(path: str | os.PathLike[str], identity: Identity) -> None:
    """Create the file whole or not at all, durably, for its owner alone. Never overwrites."""
    fields = {
        "curve": "ed25519",
        "public": identity.id[1:],
        "private": ids.to_base64(identity.seed + identity.public_key) + ".ed25519",
        "id": identity.id,
    }
    try:
        _create_durably(Path(path), _WARNING.encode() + canonical.pretty(fields) + b"\n")
    except FileExistsError:
        raise StorageError(f"{path} already holds an identity; use another home") from None
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}; use another home") from None


def _parse_secret(text: str) -> Identity:
    # No error here may quote the text, since errors reach logs.
    fields = canonical.loads(re.sub(r"#[^\r\n]*", "", text).replace("\u00a0", " "))
    if not isinstance(fields, dict) or not isinstance(fields.get("private"), str):
        raise InvalidInputError('it has no "private" key')
    if fields.get("curve", "ed25519") != "ed25519":
        raise InvalidInputError("its curve is not ed25519")
    digits = fields["private"].strip().removesuffix(".ed25519")
    if not re.fullmatch(r"[A-Za-z0-9+/]{86}==", digits):
        raise InvalidInputError("its private key is not 64 bytes of base64")
    private = a2b_base64(digits)
    identity = Identity.from_seed(private[:SEED_BYTES])
    if private[SEED_BYTES:] != identity.public_key:
        raise InvalidInputError("the two halves of its private key do not agree")
    for name in ("public", "id"):
        if str(fields.get(name, identity.id)).strip().removeprefix("@") != identity.id[1:]:
            raise InvalidInputError(f'its "{name}" does not belong to its private key')
    return identity


def _create_durably(path: Path, data: bytes) -> None:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}-") as draft:
        draft.write(data)
        draft.flush()
        os.fchmod(draft.fileno(), 0o400)
        os.fsync(draft.fileno())
        os.link(draft.name, path)  # Unlike a rename, a link fails if the name is taken.
    sync_folder(path.parent)
