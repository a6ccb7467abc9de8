from contextlib import suppress

import pytest
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicNumbers
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import InvalidInputError, ProtocolError
from ebt_node.netproto.libp2p import keys, other_keys
from ebt_node.netproto.libp2p.protobuf import bytes_field
from tests.support.libp2p_wire import ANN, ANN_ID, ANN_TEXT, encoded_key, foreign_key, mutations

ANN_KEY = keys.encode_ed25519_key(bytes(ANN.verify_key))


def rsa_key(bits, exponent=65537):
    return encoded_key(keys.RSA, RSAPublicNumbers(exponent, 2**bits - 1).public_key())


def test_the_ed25519_vector():
    assert keys.format_peer_id(ANN_ID) == ANN_TEXT
    assert keys.parse_peer_id(ANN_TEXT) == keys.decode_public_key(ANN_KEY).peer_id == ANN_ID
    assert keys.ed25519_from_peer_id(ANN_ID).hex().startswith("03a107bff3ce10be")


def test_a_cid_names_the_same_peer_as_base58():
    cid = keys.parse_peer_id("bafzbeie5745rpv2m6tjyuugywy4d5ewrqgqqhfnf445he3omzpjbx5xqxe")
    assert keys.format_peer_id(cid) == "QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"
    number, digits = int.from_bytes(b"\x01\x72" + ANN_ID), ""
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    assert keys.parse_peer_id("k" + digits) == ANN_ID


@pytest.mark.parametrize("text", ["", ANN_TEXT[:-1], ANN_TEXT + "1", "0OIl", "é", "b!", "1" * 999])
def test_a_mistyped_peer_id_is_refused(text):
    with pytest.raises(InvalidInputError, match="not a peer id"):
        keys.parse_peer_id(text)


@pytest.mark.parametrize(
    ("kind", "start"), [(keys.RSA, "Qm"), (keys.SECP256K1, "16Uiu2"), (keys.ECDSA, "Qm")]
)
def test_other_kinds_of_key_verify(kind, start):
    encoded, sign = foreign_key(kind)
    key = keys.decode_public_key(encoded)
    assert keys.format_peer_id(key.peer_id).startswith(start)
    assert keys.ed25519_from_peer_id(key.peer_id) is None
    assert key.verifies(sign(b"text"), b"text")
    assert not key.verifies(sign(b"text"), b"other")
    assert not key.verifies(b"", b"text")


def test_bytes_cannot_move_between_an_ed25519_signature_and_its_data():
    key, signature = keys.decode_public_key(ANN_KEY), ANN.sign(b"text").signature
    assert key.verifies(signature, b"text")
    assert not key.verifies(signature + b"t", b"ext")
    assert not key.verifies(signature[:-1], signature[-1:] + b"text")


def test_padding_up_to_the_size_limit_does_not_change_the_id():
    room = keys.MAX_KEY_BYTES - len(ANN_KEY) - 3
    assert keys.decode_public_key(ANN_KEY + bytes_field(9, bytes(room))).peer_id == ANN_ID
    with pytest.raises(ProtocolError, match="over the limit"):
        keys.decode_public_key(ANN_KEY + bytes_field(9, bytes(room + 1)))


@pytest.mark.parametrize(
    ("within", "beyond"),
    [
        (rsa_key(other_keys.MIN_RSA_BITS), rsa_key(other_keys.MIN_RSA_BITS - 1)),
        (rsa_key(other_keys.MAX_RSA_BITS), rsa_key(other_keys.MAX_RSA_BITS + 1)),
        (
            rsa_key(2048, other_keys.MAX_RSA_EXPONENT),
            rsa_key(2048, other_keys.MAX_RSA_EXPONENT + 2),
        ),
    ],
    ids=["smallest", "largest", "exponent"],
)
def test_the_limits_on_rsa_keys(within, beyond):
    assert keys.decode_public_key(within).encoded == within
    with pytest.raises(ProtocolError):
        keys.decode_public_key(beyond)


SAMPLES = [ANN_KEY, rsa_key(2048), foreign_key(keys.SECP256K1)[0], foreign_key(keys.ECDSA)[0]]


@given(st.binary() | st.one_of(map(mutations, SAMPLES)), st.binary())
def test_garbage_raises_only_protocol_errors(encoded, signature):
    with suppress(ProtocolError):
        assert not keys.decode_public_key(encoded).verifies(signature, b"text")
