"""Keys and byte streams for the tests of the libp2p wire."""

import asyncio
from contextlib import asynccontextmanager
from itertools import cycle

from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from hypothesis import strategies as st
from nacl.signing import SigningKey

from ebt_node.netproto.libp2p import keys
from ebt_node.netproto.libp2p.connection import PUBSUB_PROTOCOLS
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.protobuf import bytes_field, varint_field
from ebt_node.netproto.libp2p.transport import TransportLimits, dial, listen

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


@asynccontextmanager
async def listening(key=BOB, *, admit=lambda _: True, protocols=PUBSUB_PROTOCOLS, **limits):
    """Yield the address of a listener, and a queue of its started connections."""
    accepted = asyncio.Queue()

    def on_connection(connection):
        connection.start(protocols, [address])
        accepted.put_nowait(connection)

    listener = await listen(
        "127.0.0.1",
        0,
        key,
        admit=admit,
        on_connection=on_connection,
        limits=TransportLimits(**limits),
    )
    peer_id = keys.peer_id_from_ed25519(bytes(key.verify_key))
    address = Multiaddr.of("127.0.0.1", listener.port, peer_id)
    try:
        yield address, accepted
    finally:
        await listener.close()


@asynccontextmanager
async def dialling(address, key=ANN, *, protocols=PUBSUB_PROTOCOLS, **limits):
    connection = await dial(address, key, TransportLimits(**limits))
    try:
        connection.start(protocols)
        yield connection
    finally:
        connection.close()
        await connection.wait_closed()
