"""The kinds of key that peers may have besides ed25519.

Each loader returns a function of a signature and the data, which raises BadSignatureError.
"""

from collections.abc import Callable
from functools import partial

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import load_der_public_key
from nacl.exceptions import BadSignatureError

from ebt_node.errors import ProtocolError

MIN_RSA_BITS = 2048
MAX_RSA_BITS = 8192
MAX_RSA_EXPONENT = 2**32 - 1
"""A huge exponent would make each verification as slow as signing."""


def load_secp256k1(data: bytes) -> Callable[[bytes, bytes], None]:
    key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256K1(), data)
    return partial(_check, partial(key.verify, signature_algorithm=ec.ECDSA(SHA256())))


def load_ecdsa(data: bytes) -> Callable[[bytes, bytes], None]:
    key = _load_der(data)
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError
    return partial(_check, partial(key.verify, signature_algorithm=ec.ECDSA(SHA256())))


def load_rsa(data: bytes) -> Callable[[bytes, bytes], None]:
    key = _load_der(data)
    if not isinstance(key, rsa.RSAPublicKey) or key.public_numbers().e > MAX_RSA_EXPONENT:
        raise ValueError
    if not MIN_RSA_BITS <= key.key_size <= MAX_RSA_BITS:
        raise ProtocolError(
            f"an RSA key of {key.key_size} bits is outside {MIN_RSA_BITS} to {MAX_RSA_BITS}"
        )
    return partial(_check, partial(key.verify, padding=padding.PKCS1v15(), algorithm=SHA256()))


def _load_der(data: bytes) -> object:
    try:
        return load_der_public_key(data)
    except UnsupportedAlgorithm:
        raise ValueError from None


def _check(verify: Callable[[bytes, bytes], None], signature: bytes, data: bytes) -> None:
    try:
        verify(signature, data)
    except InvalidSignature:
        raise BadSignatureError from None
