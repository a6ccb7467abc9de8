from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import ProtocolError
from ebt_node.netproto.libp2p.protobuf import (
    MAX_FIELDS,
    Fields,
    FrameReader,
    bytes_field,
    decode_varint,
    encode_varint,
    prefixed,
    varint_field,
)
from tests.support.libp2p_wire import piece_sizes, pieces


@pytest.mark.parametrize(
    ("value", "encoded"),
    [(0, "00"), (127, "7f"), (128, "8001"), (16384, "808001"), (2**64 - 1, "ff" * 9 + "01")],
)
def test_varint_vectors(value, encoded):
    assert encode_varint(value).hex() == encoded
    assert decode_varint(bytes.fromhex(encoded)) == (value, len(encoded) // 2)


@pytest.mark.parametrize("encoded", [encode_varint(2**64), b"\x80" * 10])
def test_a_varint_over_64_bits_is_refused(encoded):
    with pytest.raises(ProtocolError, match="64 bits"):
        decode_varint(encoded)


def test_fields_of_other_wire_types_are_skipped():
    fixed = b"\x09" + bytes(8) + b"\x0d" + bytes(4)
    fields = Fields(bytes_field(1, b"a") + fixed + varint_field(1, 7) + bytes_field(300, b"b"))
    assert (fields.repeated(1), fields.integer(1), fields.last(300)) == ([b"a"], 7, b"b")


@pytest.mark.parametrize("data", [b"\x0a", b"\x0a\x02a", b"\x08\x80", b"\x09abc", b"\x80"])
def test_a_cut_field_is_refused(data):
    with pytest.raises(ProtocolError, match="cut short"):
        Fields(data)


def test_the_limit_on_fields():
    assert Fields(b"\x08\x00" * MAX_FIELDS).count == MAX_FIELDS
    with pytest.raises(ProtocolError, match="too many"):
        Fields(b"\x08\x00" * (MAX_FIELDS + 1))


@given(st.binary())
def test_garbage_raises_only_protocol_errors(data):
    with suppress(ProtocolError):
        assert Fields(data).count <= len(data) // 2


@given(st.lists(st.binary(max_size=300)), piece_sizes)
def test_frames_survive_any_split(frames, sizes):
    reader, got = FrameReader("a frame", 300), []
    for piece in pieces(b"".join(map(prefixed, frames)), sizes):
        reader.feed(piece)
        got += iter(reader.next_frame, None)
    assert got == frames


def test_an_oversized_frame_is_refused_by_its_prefix():
    reader = FrameReader("a frame", 300)
    reader.feed(prefixed(bytes(300)) + encode_varint(301))
    assert reader.next_frame() == bytes(300)
    with pytest.raises(ProtocolError, match="301 bytes is over the limit of 300"):
        reader.next_frame()
