"""Keys and byte streams for the tests of the libp2p wire."""

from itertools import cycle

from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from hypothesis import strategies as st
from nacl.signing import SigningKey

from ebt_node.netproto.libp2p import keys
from ebt_node.netproto.libp2p.protobuf import bytes_field, varint_field

ANN, BOB = SigningKey(bytes(range(32))), SigningKey(bytes(range(1, 33)))
ANN_ID, BOB_ID = (keys.peer_id_from_ed25519(bytes(key.verify_key)) for key in (ANN, BOB))
ANN_TEXT = "12D3KooWA4Xop1JaT3MHxwYMkCepYsv4iPVopMXwCz5iHYdBfeSB"

piece_sizes = st.lists(st.integers(1, 300), min_size=1, max_size=8)


def pieces(data, sizes):
    at = 0
    for size in cycle(sizes):
        if at >= len(data):
            return
        yield data[at : at + size]
        at += size


def mutations(data):
    """The data with a short stretch of it replaced."""
    return st.builds(
        lambda at, cut, patch: data[:at] + patch + data[at + cut :],
        st.integers(0, len(data)),
        st.integers(0, 4),
        st.binary(max_size=4),
    )


def encoded_key(kind, public_key):
    if kind == keys.SECP256K1:
        data = public_key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
    else:
        data = public_key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return varint_field(1, kind) + bytes_field(2, data)


def foreign_key(kind):
    """An encoded key that is not ed25519, and the function that signs with it."""
    if kind == keys.RSA:
        key, scheme = rsa.generate_private_key(65537, 2048), (padding.PKCS1v15(), SHA256())
    else:
        curve = ec.SECP256K1() if kind == keys.SECP256K1 else ec.SECP256R1()
        key, scheme = ec.derive_private_key(12345, curve), (ec.ECDSA(SHA256()),)
    return encoded_key(kind, key.public_key()), lambda data: key.sign(data, *scheme)
