from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import ProtocolError
from ebt_node.netproto.libp2p.multistream import (
    MAX_LINE_BYTES,
    MAX_PROPOSALS,
    Negotiation,
    NoCommonProtocolError,
)
from ebt_node.netproto.libp2p.noise import MAX_PLAINTEXT_BYTES, Handshake, Records
from ebt_node.netproto.libp2p.upgrade import Upgrade
from tests.support.libp2p_wire import ANN, ANN_ID, ANN_TEXT, BOB, BOB_ID, piece_sizes, pieces


def converse(one, other, sizes=(4096,)):
    to_other, to_one = one.greeting(), other.greeting()
    while to_other or to_one:
        to_one, to_other = (
            b"".join(map(other.receive, pieces(to_other, sizes))),
            b"".join(map(one.receive, pieces(to_one, sizes))),
        )
    return one, other


def negotiate(proposed, known, sizes=(4096,)):
    ends = converse(Negotiation(proposed, opener=True), Negotiation(known, opener=False), sizes)
    return {end.agreed for end in ends}


@given(piece_sizes)
def test_the_openers_first_known_protocol_wins(sizes):
    assert negotiate(["/c", "/b", "/a"], ["/a", "/b"], sizes) == {"/b"}


def test_data_right_behind_a_proposal_is_kept():
    listener = Negotiation(["/a"], opener=False)
    assert listener.receive(b"\x13/multistream/1.0.0\n\x03/a\n\xffearly") == b"\x03/a\n"
    assert listener.rest() == b"\xffearly"


def test_no_common_protocol_names_those_proposed():
    with pytest.raises(NoCommonProtocolError, match="none of /a, /b"):
        negotiate(["/a", "/b"], ["/c"])


def test_the_limits_on_negotiation():
    longest = "/" * (MAX_LINE_BYTES - 1)
    assert negotiate(["/x"] * (MAX_PROPOSALS - 1) + [longest], [longest]) == {longest}
    with pytest.raises(ProtocolError, match="over the limit"):
        negotiate([longest + "/"], ["/a"])
    with pytest.raises(ProtocolError, match="proposed more than"):
        negotiate(["/x"] * MAX_PROPOSALS + ["/a"], ["/a"])


@given(piece_sizes)
def test_an_upgrade_survives_any_split(sizes):
    ann, bob = Upgrade(ANN, dialled=True, expected=BOB_ID), Upgrade(BOB, dialled=False)
    converse(ann, bob, sizes)
    assert (ann.peer_id, bob.peer_id) == (BOB_ID, ANN_ID)
    assert (
        b"".join(map(bob.records.open, pieces(ann.records.seal(b"hi" * 99), sizes))) == b"hi" * 99
    )


def test_a_dialler_does_not_name_itself_to_the_wrong_peer():
    listener = Handshake(ANN, dialled=False)
    with pytest.raises(ProtocolError, match=f"another id, {ANN_TEXT}"):
        converse(Handshake(BOB, dialled=True, expected=BOB_ID), listener)
    assert listener.peer_id == b""


@pytest.mark.parametrize("dialled", [True, False])
def test_claiming_anothers_key_fails(dialled):
    impostor = SimpleNamespace(verify_key=ANN.verify_key, sign=BOB.sign)
    with pytest.raises(ProtocolError, match="bad signature"):
        converse(Handshake(impostor, dialled=dialled), Handshake(BOB, dialled=not dialled))


@given(st.lists(st.binary(max_size=200) | st.just(bytes(32)), max_size=3), st.booleans())
def test_garbage_handshakes_raise_only_protocol_errors(messages, dialled):
    end = Handshake(ANN, dialled=dialled)
    end.greeting()
    with suppress(ProtocolError):
        end.receive(b"".join(len(message).to_bytes(2) + message for message in messages))
    assert end.records is None


@pytest.mark.parametrize(("extra", "records"), [(0, 1), (1, 2)])
def test_long_data_is_cut_into_records(extra, records):
    data, loop = bytes(MAX_PLAINTEXT_BYTES + extra), Records(bytes(32), bytes(32))
    sealed = loop.seal(data)
    assert len(sealed) == len(data) + 18 * records
    assert loop.open(sealed) == data


def test_a_replayed_record_is_refused():
    loop = Records(bytes(32), bytes(32))
    with pytest.raises(ProtocolError, match="damaged or forged"):
        loop.open(loop.seal(b"once") * 2)
