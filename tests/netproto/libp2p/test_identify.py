from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given

from ebt_node.errors import ProtocolError
from ebt_node.netproto.libp2p.identify import (
    MAX_RECORD_BYTES,
    decode_identify,
    encode_identify,
    open_record,
    seal_record,
)
from ebt_node.netproto.libp2p.keys import encode_ed25519_key
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.protobuf import Fields, bytes_field, prefixed
from tests.support.libp2p_wire import ANN, ANN_ID, BOB, BOB_ID, mutations

HERE, THERE = Multiaddr.of("127.0.0.1", 1, ANN_ID), Multiaddr.of("::1", 2)
RECORD = seal_record(ANN, [HERE], 5)
TOLD = encode_identify(ANN, ["/a"], [HERE], THERE, 5)


def test_identify_round_trip():
    told = decode_identify(TOLD, ANN_ID)
    assert (told.protocols, told.addresses, told.observed) == (("/a",), (HERE,), THERE)
    assert (told.record.seq, told.record.addresses, told.record.envelope) == (5, (HERE,), RECORD)


@pytest.mark.parametrize("data", [TOLD, bytes_field(8, RECORD)], ids=["key", "record"])
def test_a_peer_cannot_identify_as_another(data):
    with pytest.raises(ProtocolError, match="another peer's"):
        decode_identify(data, BOB_ID)


def test_a_record_with_a_changed_address_is_refused():
    old, new = (Multiaddr.of("127.0.0.1", port).encode() for port in (1, 2))
    with pytest.raises(ProtocolError, match="bad signature"):
        open_record(RECORD.replace(old, new))


def test_a_record_signed_for_another_peer_is_refused():
    signed = b"".join(map(prefixed, [b"libp2p-peer-record", b"\x03\x01", Fields(RECORD).last(3)]))
    key, signature = encode_ed25519_key(bytes(BOB.verify_key)), BOB.sign(signed).signature
    with pytest.raises(ProtocolError, match="signed by another"):
        open_record(RECORD + bytes_field(1, key) + bytes_field(5, signature))


def test_the_limit_on_a_record():
    room = MAX_RECORD_BYTES - len(RECORD) - 3
    assert open_record(RECORD + bytes_field(9, bytes(room))).peer_id == ANN_ID
    with pytest.raises(ProtocolError, match="over the limit"):
        open_record(RECORD + bytes_field(9, bytes(room + 1)))


@given(mutations(TOLD))
def test_damage_never_yields_another_record(data):
    with suppress(ProtocolError):
        record = decode_identify(data, ANN_ID).record
        assert record is None or replace(record, envelope=RECORD) == open_record(RECORD)
