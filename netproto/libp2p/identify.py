"""What a peer says about itself: the identify message, and the signed record of its addresses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from nacl.signing import SigningKey

from ebt_node.errors import ProtocolError
from ebt_node.netproto.libp2p.keys import (
    decode_public_key,
    encode_ed25519_key,
    peer_id_from_ed25519,
)
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.protobuf import Fields, bytes_field, prefixed, varint_field

PROTOCOL = "/ipfs/id/1.0.0"
MAX_IDENTIFY_BYTES = 16 * 1024
MAX_RECORD_BYTES = 8 * 1024

_AGENT = b"ebt-node"
_PROTOCOL_VERSION = b"ipfs/0.1.0"
_RECORD_DOMAIN = b"libp2p-peer-record"
_RECORD_TYPE = b"\x03\x01"


@dataclass(frozen=True, slots=True)
class PeerRecord:
    """A peer's addresses, as it signed them."""

    peer_id: bytes
    seq: int
    """A record with a higher one replaces this."""
    addresses: tuple[Multiaddr, ...]
    """Those that this node can dial, each with the peer id."""
    envelope: bytes
    """The signed bytes, to pass on in peer exchange."""


@dataclass(frozen=True, slots=True)
class Identify:
    """A peer's answer to the identify protocol."""

    protocols: tuple[str, ...]
    addresses: tuple[Multiaddr, ...]
    observed: Multiaddr | None
    """Where the peer sees us."""
    agent: str
    record: PeerRecord | None


def seal_record(key: SigningKey, addresses: Iterable[Multiaddr], seq: int) -> bytes:
    public_key = bytes(key.verify_key)
    payload = bytes_field(1, peer_id_from_ed25519(public_key)) + varint_field(2, seq)
    payload += b"".join(bytes_field(3, bytes_field(1, _bare(address))) for address in addresses)
    return (
        bytes_field(1, encode_ed25519_key(public_key))
        + bytes_field(2, _RECORD_TYPE)
        + bytes_field(3, payload)
        + bytes_field(5, key.sign(_signed_part(payload)).signature)
    )


def open_record(envelope: bytes) -> PeerRecord:
    """Read a record, which must be signed by the peer that it describes."""
    if len(envelope) > MAX_RECORD_BYTES:
        raise ProtocolError(f"a peer record is over the limit of {MAX_RECORD_BYTES} bytes")
    fields = Fields(envelope)
    key, payload = decode_public_key(fields.last(1)), fields.last(3)
    if fields.last(2) != _RECORD_TYPE:
        raise ProtocolError("a signed envelope does not hold a peer record")
    if not key.verifies(fields.last(5), _signed_part(payload)):
        raise ProtocolError("a peer record has a bad signature")
    record = Fields(payload)
    if record.last(1) != key.peer_id:
        raise ProtocolError("a peer record is signed by another peer than the one it describes")
    addresses = _dialable((Fields(entry).last(1) for entry in record.repeated(3)), key.peer_id)
    return PeerRecord(key.peer_id, record.integer(2) or 0, addresses, envelope)


def encode_identify(
    key: SigningKey,
    protocols: Iterable[str],
    addresses: Sequence[Multiaddr],
    observed: Multiaddr,
    seq: int,
) -> bytes:
    return b"".join(
        [
            bytes_field(1, encode_ed25519_key(bytes(key.verify_key))),
            *(bytes_field(2, _bare(address)) for address in addresses),
            *(bytes_field(3, protocol.encode()) for protocol in protocols),
            bytes_field(4, _bare(observed)),
            bytes_field(5, _PROTOCOL_VERSION),
            bytes_field(6, _AGENT),
            bytes_field(8, seal_record(key, addresses, seq)),
        ]
    )


def decode_identify(data: bytes, peer_id: bytes) -> Identify:
    """Read what the peer with this id sent."""
    fields = Fields(data)
    if fields.last(1) and decode_public_key(fields.last(1)).peer_id != peer_id:
        raise ProtocolError("the peer identified itself with another peer's key")
    record = open_record(fields.last(8)) if fields.last(8) else None
    if record and record.peer_id != peer_id:
        raise ProtocolError("the peer identified itself with another peer's record")
    return Identify(
        protocols=tuple(name.decode(errors="replace") for name in fields.repeated(3)),
        addresses=_dialable(fields.repeated(2), peer_id),
        observed=Multiaddr.decode(fields.last(4)),
        agent=fields.last(6).decode(errors="replace"),
        record=record,
    )


def _signed_part(payload: bytes) -> bytes:
    return prefixed(_RECORD_DOMAIN) + prefixed(_RECORD_TYPE) + prefixed(payload)


def _bare(address: Multiaddr) -> bytes:
    return replace(address, peer_id=None).encode()


def _dialable(encoded: Iterable[bytes], peer_id: bytes) -> tuple[Multiaddr, ...]:
    addresses = filter(None, map(Multiaddr.decode, encoded))
    return tuple(replace(address, peer_id=peer_id) for address in addresses)
