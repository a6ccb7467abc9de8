from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import ProtocolError
from ebt_node.netproto.libp2p.protobuf import bytes_field, varint_field
from ebt_node.netproto.libp2p.rpc import (
    MAX_MESSAGE_FIELDS,
    MAX_RPC_BYTES,
    MAX_RPC_FIELDS,
    decode_message,
    decode_rpc,
    encode_message,
    encode_rpc,
)
from ebt_node.netproto.pubsub import (
    MAX_MESSAGE_ID_BYTES,
    MAX_TOPIC_BYTES,
    Control,
    Graft,
    IDontWant,
    IHave,
    IWant,
    PeerInfo,
    Prune,
    Rpc,
    Subscription,
    TopicMessage,
)
from tests.support.libp2p_wire import ANN_ID, BOB_ID, mutations

MESSAGE = TopicMessage("té", b"data", ANN_ID, b"12345678", b"signature", b"key")
MESSAGE.raw = encode_message(MESSAGE)
EVERYTHING = Rpc(
    (Subscription("a"), Subscription("b", subscribe=False)),
    (MESSAGE, MESSAGE),
    Control(
        (IHave("a", (b"\xff", b"2")),),
        (IWant((b"3",)),),
        (Graft("a"),),
        (Prune("b", (PeerInfo(ANN_ID, b"record"), PeerInfo(BOB_ID)), 60), Prune("c")),
        (IDontWant((b"4",)),),
    ),
)


@pytest.mark.parametrize("rpc", [Rpc(), Rpc(messages=(MESSAGE,)), EVERYTHING])
def test_round_trip(rpc):
    assert decode_rpc(encode_rpc(rpc)) == rpc


@pytest.mark.parametrize(
    ("control", "encoded"),
    [
        (Control(ihave=[IHave("t", [b"i"])]), "1a08 0a06 0a0174 120169"),
        (Control(iwant=[IWant([b"i"])]), "1a05 1203 0a0169"),
        (Control(graft=[Graft("t")]), "1a05 1a03 0a0174"),
        (Control(prune=[Prune("t", [PeerInfo(b"p")], 60)]), "1a0c 220a 0a0174 12030a0170 183c"),
        (Control(idontwant=[IDontWant([b"i"])]), "1a05 2a03 0a0169"),
    ],
)
def test_control_vectors(control, encoded):
    assert encode_rpc(Rpc(control=control)) == bytes.fromhex(encoded)


optional = st.none() | st.binary(max_size=200)


@given(st.builds(TopicMessage, st.text(), st.binary(), optional, optional, optional, optional))
def test_an_absent_field_stays_apart_from_an_empty_one(message):
    message.raw = encode_message(message)
    assert decode_message(message.raw) == message


def test_unknown_fields_are_skipped_but_relayed_within_a_message():
    unknown = bytes_field(99, b"later") + varint_field(98, 1)
    frame = bytes_field(2, unknown + MESSAGE.raw)
    rpc = decode_rpc(frame + unknown)
    assert rpc.messages[0].data == b"data"
    assert encode_rpc(rpc) == frame


def test_an_entry_over_its_limit_is_left_out_and_the_rest_is_kept():
    topic, message_id = "t" * MAX_TOPIC_BYTES, b"i" * MAX_MESSAGE_ID_BYTES
    sent = Rpc(
        [Subscription(topic + "t"), Subscription(topic)],
        control=Control(iwant=[IWant([message_id + b"i", message_id])]),
    )
    kept = Rpc((Subscription(topic),), control=Control(iwant=(IWant((message_id,)),)))
    assert decode_rpc(encode_rpc(sent)) == kept


@pytest.mark.parametrize(
    ("build", "most"),
    [
        (lambda n: bytes_field(9, bytes(n)), MAX_RPC_BYTES - 5),
        (lambda n: bytes_field(2, b"\x48\x00" * n), MAX_MESSAGE_FIELDS),
        (lambda n: bytes_field(3, bytes_field(2, b"\x0a\x00" * n)), MAX_RPC_FIELDS - 2),
    ],
    ids=["bytes", "message fields", "nested fields"],
)
def test_the_limits(build, most):
    assert isinstance(decode_rpc(build(most)), Rpc)
    with pytest.raises(ProtocolError, match=r"limit|fields"):
        decode_rpc(build(most + 1))


@given(st.binary() | mutations(encode_rpc(EVERYTHING)) | mutations(bytes_field(2, MESSAGE.raw)))
def test_garbage_raises_only_protocol_errors(frame):
    rpc = Rpc()
    with suppress(ProtocolError):
        rpc = decode_rpc(frame)
    assert decode_rpc(encode_rpc(rpc)).messages == rpc.messages
