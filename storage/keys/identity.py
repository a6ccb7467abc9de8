"""An ed25519 identity, and SSB's `secret` file that holds one."""

import os
import re
import tomllib
from binascii import a2b_base64
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from nacl.bindings import crypto_sign
from nacl.signing import SigningKey

from ebt_node.errors import InvalidInputError, StorageError
from ebt_node.storage.encoding import canonical
from ebt_node.storage.files.atomic_write import put_in_place, temp_file_beside
from ebt_node.storage.files.streams import Source, name_of
from ebt_node.storage.files.text_files import read_text
from ebt_node.storage.keys import ids

SEED_BYTES = 32
SIGNATURE_BYTES = 64
MAX_SECRET_CHARACTERS = 64 * 1024
PHRASE_WORDS = 24

_WARNING = """\
# This is a secret key. Whoever reads it can write as you, so show it to nobody.
# Keep a copy somewhere safe, but publish from one place at a time, or your feed will fork.
"""


@dataclass(frozen=True, slots=True)
class Identity:
    """A key pair, which signs feeds and names its node."""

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
        return crypto_sign(data, self.seed + self.public_key)[:SIGNATURE_BYTES]


def read_secret(path: Source) -> Identity:
    """From SSB's `secret`, solar's `secret.toml`, or a file with Manyverse's recovery phrase."""
    if len(name_of(path).split()) >= PHRASE_WORDS:
        raise InvalidInputError("the secret is given as words; save them in a file, and name that")
    text = read_text(path, MAX_SECRET_CHARACTERS)
    try:
        return _parse_secret(text)
    except InvalidInputError as error:
        raise InvalidInputError(
            f"{name_of(path)} is not a usable secret file: {error}; use an unedited copy"
        ) from None


def write_secret(path: str | os.PathLike[str], identity: Identity) -> None:
    """Create the file whole or not at all, durably, for its owner alone. Never overwrites.

    The caller holds the home's lock.
    """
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
    text = re.sub(r"#.*", "", text).replace("\u00a0", " ").strip()
    if re.fullmatch(r"[A-Za-z][A-Za-z\s,]*|1[.)]?\s*[A-Za-z][A-Za-z\s,.)0-9]*", text):
        return _from_phrase(re.findall("[a-z]+", text.lower()))
    is_toml = text.startswith(("public_key", "private_key"))
    return _from_fields(_solar_fields(text) if is_toml else canonical.loads(text))


def _from_phrase(words: list[str]) -> Identity:
    """The seed in BIP 39's English words. As in ssb-keys-mnemonic, up to 24 more are ignored."""
    from mnemonic import Mnemonic

    if not PHRASE_WORDS <= len(words) <= 2 * PHRASE_WORDS:
        raise InvalidInputError(
            f"it is not JSON, and a recovery phrase has {PHRASE_WORDS} words, not {len(words)}"
        )
    english, words = Mnemonic("english"), words[:PHRASE_WORDS]
    for number, word in enumerate(words, 1):
        if word not in english.wordlist:
            raise InvalidInputError(f"word {number} of the recovery phrase is misspelt")
    try:
        return Identity.from_seed(bytes(english.to_entropy(words)))
    except ValueError:
        raise InvalidInputError("a word of the recovery phrase is wrong or out of place") from None


def _solar_fields(text: str) -> dict[str, Any]:
    try:
        stored = tomllib.loads(text)
    except (ValueError, RecursionError):
        raise InvalidInputError("it is not valid TOML") from None
    return {name.removesuffix("_key"): value for name, value in stored.items()}


def _from_fields(fields: object) -> Identity:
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
    if os.path.lexists(path):
        raise FileExistsError
    with temp_file_beside(path) as temporary:
        temporary.write_bytes(data)
        put_in_place(temporary, path)
    with suppress(PermissionError):  # Some disks have no modes.
        path.chmod(0o400)
