"""Private messages in SSB's box1 form, which hides both the content and its recipients."""

from binascii import a2b_base64
from collections.abc import Sequence
from typing import Any

from nacl.bindings import crypto_scalarmult
from nacl.exceptions import CryptoError
from nacl.public import PrivateKey
from nacl.secret import SecretBox
from nacl.signing import VerifyKey
from nacl.utils import random

from ebt_node.errors import InvalidInputError
from ebt_node.storage.encoding import canonical
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

MAX_RECIPIENTS = 7
# private-box tries one slot more than it writes by default.
SLOTS_TRIED = MAX_RECIPIENTS + 1
# How such content ends in a stored message.
BOXED_END = b'.box"'

# A box is a nonce, a one-time public key, a slot for each recipient, then the body.
_NONCE_BYTES = SecretBox.NONCE_SIZE
_SLOTS_AT = _NONCE_BYTES + PrivateKey.SIZE
# A slot boxes the number of slots and the body's key.
_SLOT_BYTES = SecretBox.MACBYTES + 1 + SecretBox.KEY_SIZE


def seal(content: object, recipients: Sequence[str]) -> str:
    """Encrypt `content` for `recipients`. A sender who is not among them cannot read it back."""
    readers = list(dict.fromkeys(map(ids.parse_feed_id, recipients)))
    if not 1 <= len(readers) <= MAX_RECIPIENTS:
        raise InvalidInputError(
            f"a private message has 1 to {MAX_RECIPIENTS} recipients, and this has {len(readers)}"
        )
    nonce, body_key = random(_NONCE_BYTES), random(SecretBox.KEY_SIZE)
    one_time = PrivateKey.generate()
    slot = bytes([len(readers)]) + body_key
    slots = [_box_for(reader, one_time).encrypt(slot, nonce).ciphertext for reader in readers]
    body = SecretBox(body_key).encrypt(canonical.compact(content), nonce).ciphertext
    return ids.to_base64(b"".join([nonce, bytes(one_time.public_key), *slots, body])) + ".box"


def unseal(identity: Identity, boxed: str) -> Any | None:
    """The content, or None unless `boxed` is a sound box1 message for `identity`."""
    opened = unseal_with_key(identity, boxed)
    return None if opened is None else opened[0]


def unseal_with_key(identity: Identity, boxed: str) -> tuple[Any, bytes] | None:
    """As `unseal`, and with it the key by which other SSB programs open this one message."""
    if not isinstance(boxed, str) or not boxed.endswith(".box"):
        return None
    try:
        data = a2b_base64(boxed.removesuffix(".box"), strict_mode=True)
        slot = _own_slot(identity, data)
        if slot is None:
            return None
        body = data[_SLOTS_AT + slot[0] * _SLOT_BYTES :]
        return canonical.loads(SecretBox(slot[1:]).decrypt(body, data[:_NONCE_BYTES])), slot
    except (CryptoError, ValueError):
        return None


def _box_for(reader: str, one_time: PrivateKey) -> SecretBox:
    try:
        key = VerifyKey(ids.public_key(reader)).to_curve25519_public_key()
        return SecretBox(crypto_scalarmult(bytes(one_time), bytes(key)))
    except CryptoError:
        raise InvalidInputError(f"{reader} is not a real key; copy the id again") from None


def _own_slot(identity: Identity, data: bytes) -> bytes | None:
    if len(data) < _SLOTS_AT + _SLOT_BYTES:
        return None
    own_key = bytes(identity.signing_key.to_curve25519_private_key())
    box = SecretBox(crypto_scalarmult(own_key, data[_NONCE_BYTES:_SLOTS_AT]))
    for at in range(_SLOTS_AT, _SLOTS_AT + SLOTS_TRIED * _SLOT_BYTES, _SLOT_BYTES):
        try:
            return box.decrypt(data[at : at + _SLOT_BYTES], data[:_NONCE_BYTES])
        except CryptoError:
            continue
    return None
