from contextlib import suppress
from dataclasses import replace
from hashlib import sha256

import pytest
from hypothesis import given

from ebt_node.errors import InvalidInputError, InvalidMessageError, ProtocolError
from ebt_node.netproto.libp2p import keys
from ebt_node.netproto.libp2p.protobuf import bytes_field
from ebt_node.netproto.libp2p.rpc import decode_message, encode_signed_fields
from ebt_node.netproto.libp2p.signing import Policy, Signer, Verifier, message_id_function
from ebt_node.netproto.pubsub import MAX_DATA_BYTES, MAX_FRAME_BYTES, MAX_TOPIC_BYTES, TopicMessage
from tests.support.libp2p_wire import ANN, ANN_ID, ANN_TEXT, BOB_ID, foreign_key, mutations

HI = Signer(ANN, 1).sign("t", b"hi")
SEQNO = (1).to_bytes(8)
verify = Verifier().verify


def signed_by_ann(fields):
    return decode_message(fields + bytes_field(5, ANN.sign(b"libp2p-pubsub:" + fields).signature))


def test_the_signature_vector():
    assert HI.signature.hex() == (
        "a38077cfa665c3daea54d63df03f1e7b406f479eb1f3370f7815799c21e002d6"
        "97af249e3008a553a389c6721161288ee89e030897db857e7a8e504daddc060f"
    )
    assert decode_message(HI.raw) == HI
    verify(HI)


def test_seqnos_rise_from_the_one_given():
    signer = Signer(ANN, 10**18)
    assert [int.from_bytes(signer.sign("t", b"").seqno) for _ in range(2)] == [10**18, 10**18 + 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": b"ho"}, "bad signature"),
        ({"topic": "u"}, "bad signature"),
        ({"author": BOB_ID}, "bad signature"),
        ({"signature": None}, "unsigned"),
        ({"seqno": bytes(9)}, "seqno"),
        ({"author": b"\x12\x20" + bytes(32)}, "without its author's key"),
        ({"key": keys.inline_key(BOB_ID)}, "not its author's"),
        ({"key": keys.inline_key(ANN_ID) + bytes_field(9, b"padding")}, "not its author's"),
        ({"key": b"\x08\x07"}, "unknown type"),
        ({"raw": bytes_field(2, b"padding") + HI.raw}, "repeats a field"),
        ({"raw": HI.raw + bytes_field(9, b"added")}, "bad signature"),
        ({"raw": bytes(MAX_FRAME_BYTES)}, "over the limit"),
    ],
)
def test_a_changed_message_is_refused_with_the_cause(change, cause):
    with pytest.raises(InvalidMessageError, match=cause):
        verify(replace(HI, **{"raw": None, **change}))


def test_unknown_fields_absent_data_and_a_short_seqno_verify_as_signed():
    author, topic = bytes_field(1, ANN_ID), bytes_field(4, b"t")
    verify(signed_by_ann(author + bytes_field(3, b"\x01") + topic + bytes_field(9, b"new")))
    with pytest.raises(InvalidMessageError, match="bad signature"):
        verify(signed_by_ann(topic + author + bytes_field(3, SEQNO)))


@pytest.mark.parametrize("kind", [keys.RSA, keys.SECP256K1, keys.ECDSA])
def test_authors_with_other_kinds_of_key(kind):
    encoded, sign = foreign_key(kind)
    message = TopicMessage("t", b"hi", keys.decode_public_key(encoded).peer_id, SEQNO, key=encoded)
    message.signature = sign(b"libp2p-pubsub:" + encode_signed_fields(message))
    verify(message)
    with pytest.raises(InvalidMessageError, match="bad signature"):
        verify(replace(message, data=b"ho"))


@pytest.mark.parametrize("field", ["author", "seqno", "signature", "key"])
def test_strict_no_sign_refuses_even_an_empty_field(field):
    message = Signer(ANN, 1, Policy.STRICT_NO_SIGN).sign("t", b"hi")
    verifier = Verifier(Policy.STRICT_NO_SIGN)
    verifier.verify(decode_message(message.raw))
    with pytest.raises(InvalidMessageError, match="StrictNoSign"):
        verifier.verify(replace(message, **{field: b""}))


def test_the_limits_hold_for_own_messages_and_for_others():
    signer, topic, data = Signer(ANN, 1), "t" * MAX_TOPIC_BYTES, bytes(MAX_DATA_BYTES)
    verify(signer.sign(topic, data))
    for over, limit in [
        ((topic + "t", b""), MAX_TOPIC_BYTES),
        (("t", data + b"x"), MAX_DATA_BYTES),
    ]:
        with pytest.raises(InvalidInputError, match=str(limit)):
            signer.sign(*over)
        with pytest.raises(InvalidMessageError, match=str(limit)):
            verify(signed_by_ann(encode_signed_fields(TopicMessage(*over, ANN_ID, SEQNO))))


@given(mutations(HI.raw))
def test_damage_never_verifies_as_something_else(raw):
    with suppress(ProtocolError, InvalidMessageError):
        message = decode_message(raw)
        verify(message)
        assert replace(message, raw=HI.raw) == HI


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("spec", ANN_ID + SEQNO),
        ("js", ANN_ID[2:] + SEQNO),
        ("rust", ANN_TEXT.encode() + b"1"),
        ("content", sha256(b"hi").digest()),
    ],
)
def test_message_ids_by_name(name, expected):
    assert message_id_function(name)(HI) == expected


def test_an_unknown_id_name_lists_the_choices():
    with pytest.raises(InvalidInputError, match="spec, js, content, rust"):
        message_id_function("go")
