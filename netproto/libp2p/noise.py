"""Noise XX as libp2p uses it: a handshake that proves both peer ids, then encrypted records."""

from struct import Struct

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from nacl.signing import SigningKey
from noise.connection import Keypair, NoiseConnection
from noise.exceptions import NoiseValueError

from ebt_node.errors import ProtocolError
from ebt_node.netproto.libp2p.keys import (
    PublicKey,
    decode_public_key,
    encode_ed25519_key,
    format_peer_id,
)
from ebt_node.netproto.libp2p.protobuf import Fields, bytes_field

PROTOCOL = "/noise"
MAX_PLAINTEXT_BYTES = 65535 - 16

_SUITE = b"Noise_XX_25519_ChaChaPoly_SHA256"
_SIGNED_PREFIX = b"noise-libp2p-static-key:"
_nonce = Struct("<4xQ").pack


def _take_record(buffer: bytearray) -> bytearray | None:
    end = 2 + int.from_bytes(buffer[:2])
    if len(buffer) < end:
        return None
    record = buffer[2:end]
    del buffer[:end]
    return record


def encode_proof(key: SigningKey, static_key: bytes) -> bytes:
    """The handshake's payload, which ties our libp2p identity to our static Noise key."""
    signature = key.sign(_SIGNED_PREFIX + static_key).signature
    return bytes_field(1, encode_ed25519_key(bytes(key.verify_key))) + bytes_field(2, signature)


def check_proof(payload: bytes, static_key: bytes) -> PublicKey:
    """The identity that has signed this static key."""
    fields = Fields(payload)
    key = decode_public_key(fields.last(1))
    if not key.verifies(fields.last(2), _SIGNED_PREFIX + static_key):
        raise ProtocolError("the peer's Noise handshake has a bad signature")
    return key


class Records:
    """The encrypted byte stream that follows the handshake."""

    def __init__(self, send_key: bytes, receive_key: bytes) -> None:
        self._encrypt = ChaCha20Poly1305(send_key).encrypt
        self._decrypt = ChaCha20Poly1305(receive_key).decrypt
        self._sent = self._received = 0
        self._buffer = bytearray()

    def seal(self, data: bytes) -> bytes:
        parts = []
        for at in range(0, len(data), MAX_PLAINTEXT_BYTES):
            record = self._encrypt(_nonce(self._sent), data[at : at + MAX_PLAINTEXT_BYTES], None)
            self._sent += 1
            parts += [len(record).to_bytes(2), record]
        return b"".join(parts)

    def open(self, data: bytes) -> bytes:
        self._buffer += data
        parts = []
        while (record := _take_record(self._buffer)) is not None:
            try:
                parts.append(self._decrypt(_nonce(self._received), record, None))
            except InvalidTag:
                raise ProtocolError("a Noise record was damaged or forged on its way") from None
            self._received += 1
        return b"".join(parts)


class Handshake:
    """Runs Noise XX. Send `greeting()`, then what `receive` returns, until `records` is set."""

    def __init__(self, key: SigningKey, *, dialled: bool, expected: bytes | None = None) -> None:
        self.records: Records | None = None
        self.peer_id = b""
        """The other end's, once it is proven."""
        self._dialled = dialled
        self._expected = expected
        self._buffer = bytearray()

        static = X25519PrivateKey.generate()
        self._payload = encode_proof(key, static.public_key().public_bytes_raw())

        self._noise = NoiseConnection.from_name(_SUITE)
        if dialled:
            self._noise.set_as_initiator()
        else:
            self._noise.set_as_responder()
        self._noise.set_keypair_from_private_bytes(Keypair.STATIC, static.private_bytes_raw())
        self._noise.start_handshake()
        # The library drops this at the last message, and with it the peer's static key.
        self._state = self._noise.noise_protocol.handshake_state
        self._awaits_proof = dialled

    def greeting(self) -> bytes:
        return self._write(b"") if self._dialled else b""

    def receive(self, data: bytes) -> bytes:
        self._buffer += data
        reply = b""
        while self.records is None and (message := _take_record(self._buffer)) is not None:
            try:
                reply += self._on_message(bytes(message))
            except (InvalidTag, NoiseValueError, ValueError):
                raise ProtocolError("the peer's Noise handshake is malformed") from None
        return reply

    def rest(self) -> bytes:
        """The first encrypted bytes, which may arrive with the last message."""
        return bytes(self._buffer)

    def _on_message(self, message: bytes) -> bytes:
        payload = self._noise.read_message(message)
        if self._awaits_proof:
            self.peer_id = self._proven_id(bytes(payload))
        self._awaits_proof = True
        reply = b"" if self._noise.handshake_finished else self._write(self._payload)
        if self._noise.handshake_finished:
            keys = self._noise.noise_protocol
            self.records = Records(keys.cipher_state_encrypt.k, keys.cipher_state_decrypt.k)
        return reply

    def _proven_id(self, payload: bytes) -> bytes:
        key = check_proof(payload, self._state.rs.public_bytes)
        if self._expected not in (None, key.peer_id):
            raise ProtocolError(
                f"the peer there has another id, {format_peer_id(key.peer_id)}; check the address"
            )
        return key.peer_id

    def _write(self, payload: bytes) -> bytes:
        message = bytes(self._noise.write_message(payload))
        return len(message).to_bytes(2) + message
