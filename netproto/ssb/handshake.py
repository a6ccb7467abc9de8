"""The secret handshake, version 1, with no I/O.

Each side is given exactly `expected` bytes at a time and returns its reply. When `session` is
set, the handshake is over. After a HandshakeError, close the socket without a word.
"""

import hashlib
import hmac
from collections.abc import Callable
from dataclasses import dataclass

from nacl import bindings
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

from ebt_node.errors import ProtocolError

HELLO_BYTES = 64
CLIENT_PROOF_BYTES = 112
SERVER_PROOF_BYTES = 80
_NONCE_BYTES = 24
_SIGNATURE_BYTES = 64
_ZERO_NONCE = bytes(_NONCE_BYTES)


class HandshakeError(ProtocolError):
    """The peer is on another network, is not who it should be, or is not admitted."""


@dataclass(frozen=True, slots=True, repr=False)
class Session:
    """The peer's proven identity, and the secrets of the two box streams."""

    remote_key: bytes
    send_key: bytes
    send_nonce: bytes
    receive_key: bytes
    receive_nonce: bytes


class Handshake:
    """What the two sides share. `ephemeral` is 32 random bytes, never used again."""

    def __init__(self, signing_key: SigningKey, caps: bytes, ephemeral: bytes) -> None:
        self.expected = HELLO_BYTES
        self.session: Session | None = None
        self._signing_key = signing_key
        self._public_key = bytes(signing_key.verify_key)
        self._caps = caps
        self._ephemeral = ephemeral
        self._hello = self._remote_hello = self._remote_ephemeral = b""
        self._shared = b""  # Of the two ephemeral keys.
        self._secrets = b""  # The network key and each shared secret so far, joined.

    def start(self) -> bytes:
        """What to send before anything has arrived."""
        return b""

    def receive(self, message: bytes) -> bytes:
        try:
            if self._remote_hello:
                return self._on_proof(message)
            self._check_hello(message)
            return self._on_hello()
        except CryptoError:
            raise HandshakeError("the peer could not prove its key") from None

    def _on_hello(self) -> bytes:
        raise NotImplementedError

    def _on_proof(self, message: bytes) -> bytes:
        raise NotImplementedError

    def _make_hello(self) -> bytes:
        public = bindings.crypto_scalarmult_base(self._ephemeral)
        self._hello = self._mac(public) + public
        return self._hello

    def _check_hello(self, message: bytes) -> None:
        mac, public = message[:32], message[32:]
        if not hmac.compare_digest(mac, self._mac(public)):
            raise HandshakeError("the peer is not an SSB peer of this network")
        self._remote_hello, self._remote_ephemeral = message, public
        self._shared = bindings.crypto_scalarmult(self._ephemeral, public)
        self._secrets = self._caps + self._shared

    def _mix_own_key(self) -> None:
        secret = bytes(self._signing_key.to_curve25519_private_key())
        self._secrets += bindings.crypto_scalarmult(secret, self._remote_ephemeral)

    def _mix_remote_key(self, key: bytes) -> None:
        public = bindings.crypto_sign_ed25519_pk_to_curve25519(key)
        self._secrets += bindings.crypto_scalarmult(self._ephemeral, public)

    def _mac(self, data: bytes) -> bytes:
        return hmac.digest(self._caps, data, "sha512")[:32]

    def _statement(self, subject: bytes) -> bytes:
        """What a side signs: the subject, tied to this network and this handshake."""
        return self._caps + subject + _hash(self._shared)

    def _box(self, plain: bytes) -> bytes:
        return bindings.crypto_secretbox_easy(plain, _ZERO_NONCE, _hash(self._secrets))

    def _unbox(self, boxed: bytes) -> bytes:
        return bindings.crypto_secretbox_open_easy(boxed, _ZERO_NONCE, _hash(self._secrets))

    def _finish(self, remote_key: bytes) -> None:
        secret = _hash(_hash(self._secrets))
        self.expected = 0
        self.session = Session(
            remote_key,
            send_key=_hash(secret + remote_key),
            send_nonce=self._remote_hello[:_NONCE_BYTES],
            receive_key=_hash(secret + self._public_key),
            receive_nonce=self._hello[:_NONCE_BYTES],
        )


class ClientHandshake(Handshake):
    """The side that dials, which must know the server's key."""

    def __init__(
        self, signing_key: SigningKey, caps: bytes, ephemeral: bytes, server_key: bytes
    ) -> None:
        super().__init__(signing_key, caps, ephemeral)
        try:
            bindings.crypto_sign_ed25519_pk_to_curve25519(server_key)
        except CryptoError:
            raise HandshakeError("the key in the address is not an ed25519 key") from None
        self._server_key = server_key
        self._proof = b""

    def start(self) -> bytes:
        return self._make_hello()

    def _on_hello(self) -> bytes:
        self._mix_remote_key(self._server_key)
        signature = self._signing_key.sign(self._statement(self._server_key)).signature
        self._proof = signature + self._public_key
        self.expected = SERVER_PROOF_BYTES
        return self._box(self._proof)

    def _on_proof(self, message: bytes) -> bytes:
        self._mix_own_key()
        VerifyKey(self._server_key).verify(self._statement(self._proof), self._unbox(message))
        self._finish(self._server_key)
        return b""


class ServerHandshake(Handshake):
    """`admit` is asked about the client's key only once the client has proved it."""

    def __init__(
        self, signing_key: SigningKey, caps: bytes, ephemeral: bytes, admit: Callable[[bytes], bool]
    ) -> None:
        super().__init__(signing_key, caps, ephemeral)
        self._admit = admit

    def _on_hello(self) -> bytes:
        self.expected = CLIENT_PROOF_BYTES
        return self._make_hello()

    def _on_proof(self, message: bytes) -> bytes:
        self._mix_own_key()
        proof = self._unbox(message)
        signature, client_key = proof[:_SIGNATURE_BYTES], proof[_SIGNATURE_BYTES:]
        VerifyKey(client_key).verify(self._statement(self._public_key), signature)
        self._mix_remote_key(client_key)
        if not self._admit(client_key):
            raise HandshakeError("the peer is not admitted")
        self._finish(client_key)
        return self._box(self._signing_key.sign(self._statement(proof)).signature)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
