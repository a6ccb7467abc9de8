"""The two datagrams by which SSB peers find each other on a local network."""

import json
from collections.abc import Iterator

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox
from nacl.signing import SigningKey, VerifyKey

from ebt_node.netproto.ssb.address import MAIN_NETWORK, Address, parse_address

# The bare address goes to the first. To the second it goes signed, boxed with the network's key.
PLAIN_PORT = 8008
SIGNED_PORT = 26830
MAX_DATAGRAM_BYTES = 1024
_SIGNATURE_BYTES = 64


def ports(caps: bytes) -> tuple[int, ...]:
    """A private network does without the bare address, which anyone could read."""
    return (PLAIN_PORT, SIGNED_PORT) if caps == MAIN_NETWORK else (SIGNED_PORT,)


def encode(address: Address, key: SigningKey, caps: bytes) -> Iterator[tuple[int, bytes]]:
    """Each port, with the datagram for it."""
    text = str(address)
    compact = json.dumps({"address": text}, separators=(",", ":")).encode()
    boxed = SecretBox(caps).encrypt(compact, caps[: SecretBox.NONCE_SIZE]).ciphertext
    if PLAIN_PORT in ports(caps):
        yield PLAIN_PORT, text.encode()
    yield SIGNED_PORT, boxed + key.sign(_signed_form(text)).signature


def decode(port: int, datagram: bytes, caps: bytes) -> Address | None:
    """The address announced, or None unless the datagram is a sound one of this network."""
    if len(datagram) > MAX_DATAGRAM_BYTES:
        return None
    try:
        address = parse_address(datagram.decode()) if port == PLAIN_PORT else _open(datagram, caps)
    except (CryptoError, ValueError, RecursionError):
        return None
    return address if address is not None and address.seed is None else None


def _open(datagram: bytes, caps: bytes) -> Address | None:
    boxed, signature = datagram[:-_SIGNATURE_BYTES], datagram[-_SIGNATURE_BYTES:]
    match json.loads(SecretBox(caps).decrypt(boxed, caps[: SecretBox.NONCE_SIZE])):
        case {"address": str(text)}:
            address = parse_address(text)
            VerifyKey(address.key).verify(_signed_form(text), signature)
            return address
    return None


def _signed_form(address: str) -> bytes:
    return json.dumps({"address": address}, indent=2, ensure_ascii=False).encode()
