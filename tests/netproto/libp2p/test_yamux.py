from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import ProtocolError
from ebt_node.netproto.libp2p.yamux import (
    ACK,
    DATA,
    HEADER,
    INITIAL_WINDOW,
    MAX_CONTROL_BYTES,
    PING,
    RST,
    SYN,
    WINDOW_UPDATE,
    Muxer,
)
from tests.support.libp2p_wire import piece_sizes, pieces


def muxer(dialled=False):
    return Muxer(dialled=dialled, max_streams=2, on_fault=lambda fault: None)


def carry(source, target, sizes=(50_000,)):
    """Deliver what is waiting, and return the streams that it opens."""
    output = source.take_output()
    return [stream for piece in pieces(output, sizes) for stream in target.receive(piece)]


def data_frame(stream_id, body, flags=0):
    return HEADER.pack(0, DATA, flags, stream_id, len(body)) + body


@given(st.binary(max_size=500), st.binary(max_size=500), piece_sizes)
def test_streams_survive_any_split(first, second, sizes):
    ann, bob = muxer(dialled=True), muxer()
    one, two = ann.open(), ann.open()
    one.write(first)
    two.write(second)
    two.close()
    got = [(stream.id, stream.read(), stream.ended) for stream in carry(ann, bob, sizes)]
    assert got == [(1, first, False), (3, second, True)]


def test_a_sender_stops_at_the_window_until_the_reader_reads():
    ann, bob = muxer(dialled=True), muxer()
    sending = ann.open()
    sending.write(bytes(INITIAL_WINDOW) + b"end")
    sending.close()
    [reading] = carry(ann, bob)
    carry(bob, ann)
    carry(ann, bob)
    assert (sending.queued_bytes, reading.ended) == (3, False)
    assert len(reading.read()) == INITIAL_WINDOW
    carry(bob, ann)
    carry(ann, bob)
    assert (reading.read(), reading.ended) == (b"end", True)


def test_a_window_overrun_resets_only_its_stream():
    bob = muxer()
    overrun = data_frame(1, bytes(INITIAL_WINDOW), SYN) + data_frame(1, b"x")
    greedy, polite = bob.receive(overrun + data_frame(3, bytes(INITIAL_WINDOW), SYN))
    assert "window by 1 bytes" in greedy.fault
    assert HEADER.pack(0, WINDOW_UPDATE, RST, 1, 0) in bob.take_output()
    assert (polite.fault, len(polite.read())) == (None, INITIAL_WINDOW)


def test_a_stream_over_the_limit_is_refused_until_another_ends():
    ann, bob = muxer(dialled=True), muxer()
    first, second, third = ann.open(), ann.open(), ann.open()
    first.close()
    accepted, _ = carry(ann, bob)
    accepted.close()
    carry(bob, ann)
    assert (first.fault, second.fault, third.fault) == (None, None, "the peer reset the stream")
    ann.open()
    assert len(carry(ann, bob)) == 1


def test_pings_are_answered_while_the_answers_are_read():
    bob, ping = muxer(), HEADER.pack(0, PING, SYN, 0, 7)
    most = MAX_CONTROL_BYTES // HEADER.size
    bob.receive(ping * most)
    assert bob.take_output() == HEADER.pack(0, PING, ACK, 0, 7) * most
    with pytest.raises(ProtocolError, match="without reading"):
        bob.receive(ping * (most + 1))


@pytest.mark.parametrize(
    "data",
    [
        HEADER.pack(1, DATA, 0, 1, 0),
        HEADER.pack(0, 4, 0, 1, 0),
        data_frame(2, b"", SYN),
        data_frame(1, b"", SYN) * 2,
    ],
)
def test_a_senseless_header_ends_the_connection(data):
    with pytest.raises(ProtocolError, match="yamux"):
        muxer().receive(data)


small = st.integers(0, 9)
headers = st.builds(HEADER.pack, st.just(0), st.integers(0, 3), st.integers(0, 15), small, small)


@given(st.lists(headers | st.binary(max_size=9)))
def test_garbage_raises_only_protocol_errors(parts):
    bob, opened = muxer(), []
    with suppress(ProtocolError):
        for part in parts:
            opened += bob.receive(part)
            assert sum(not stream.ended for stream in opened) <= 2
