"""Each limit of a connection, just below and just above, on a clock that the test moves."""

import asyncio

import pytest

from ebt_node.errors import InvalidInputError, NetworkError
from ebt_node.netproto.ssb.stream import PACKET_OVERHEAD_BYTES, BodyKind
from ebt_node.netproto.ssb.transport import TransportLimits
from tests.support.ssb_wire import (
    BYTES,
    CALL,
    CALL_ERROR,
    END,
    ScriptedPeer,
    echo_call,
    error,
    hold_stream,
    pass_time,
    settle,
)

BUSY = error("too many calls at once; try again when some have ended")


async def clogged(peer, size):
    """An open stream, with exactly `size` bytes waiting for a peer that has stopped reading."""
    stream = peer.connection.open("s")
    await peer.heard()
    peer.reads = False
    stream.send([bytes(size - 34 - 9)], BodyKind.BINARY)
    await settle()
    assert peer.connection.queued_bytes == size
    return stream


@pytest.mark.parametrize("value", [0, -1, 1.5, "3", True, None])
def test_a_limit_must_be_a_positive_number(value):
    with pytest.raises(InvalidInputError, match="max_calls must be a whole number above 0"):
        TransportLimits(max_calls=value)


async def test_packet_size():
    peer = ScriptedPeer(max_packet_bytes=50)
    stream = peer.connection.open("s")
    stream.send([bytes(50)], BodyKind.BINARY)
    with pytest.raises(InvalidInputError, match="this one has 51"):
        stream.send([bytes(51)], BodyKind.BINARY)
    peer.say(-1, BYTES, bytes(50))
    peer.call(1, "unknown")
    assert [flags for _, flags, _ in await peer.heard()][1:] == [BYTES, CALL_ERROR]
    peer.say(-1, BYTES, bytes(51))
    assert str(peer.connection.error) == "the peer sent a packet of 51 bytes; the limit is 50"


async def test_streams():
    peer = ScriptedPeer(streams={"hold": hold_stream}, max_streams=2)
    for number in (1, 2, 3):
        peer.open(number, "hold")
    assert await peer.heard() == [(-3, END, BUSY)]
    peer.say(1, END, True)
    await settle()
    peer.open(4, "hold")
    assert await peer.heard() == [(-1, END, True)]


async def test_calls_in_flight():
    peer = ScriptedPeer({"echo": echo_call}, max_calls=2)
    for number in (1, 2, 3):
        peer.call(number, "echo", number)
    assert await peer.heard() == [(-3, CALL_ERROR, BUSY), (-1, CALL, 1), (-2, CALL, 2)]
    peer.call(4, "echo", 4)
    assert await peer.heard() == [(-4, CALL, 4)]


async def test_arguments_held():
    request = b'{"name":"echo","args":[1]}'
    peer = ScriptedPeer({"echo": echo_call}, max_request_bytes=2 * len(request))
    for number, body in enumerate([request, request + b" ", request], start=1):
        peer.say(number, CALL, body)
    refusal = error("the arguments of calls under way exceed 52 bytes")
    assert await peer.heard() == [(-2, CALL_ERROR, refusal), (-1, CALL, 1), (-3, CALL, 1)]
    peer.say(4, CALL, request.ljust(52))
    assert await peer.heard() == [(-4, CALL, 1)]


@pytest.mark.parametrize("release", ["receive", "end", "ended by the peer"])
async def test_a_full_inbox_stops_the_reading_until_it_is_emptied(release):
    peer = ScriptedPeer(inbox_bytes=1000)
    first, second = peer.connection.open("a"), peer.connection.open("b")
    peer.say(-1, BYTES, bytes(1000 - PACKET_OVERHEAD_BYTES))
    assert peer.being_read
    peer.say(-2, BYTES, b"x")
    assert not peer.being_read
    if release == "receive":
        await first.receive()
    elif release == "end":
        first.end()
    else:
        peer.say(-1, END, True)
    assert peer.being_read
    assert len(await second.receive()) == 1


async def test_data_sent_the_wrong_way_is_dropped():
    peer = ScriptedPeer(streams={"hold": hold_stream}, inbox_bytes=1000)
    peer.open(1, "hold", kind="source")
    peer.connection.open("s", kind="sink")
    peer.say(1, BYTES, bytes(5000))
    peer.say(-1, BYTES, bytes(5000))
    assert peer.being_read


async def test_a_stream_whose_handler_never_reads_is_ended_once_it_holds_up_the_rest():
    peer = ScriptedPeer(streams={"hold": hold_stream}, inbox_bytes=1000)
    peer.open(1, "hold", kind="duplex")
    peer.say(1, BYTES, bytes(5000))
    await pass_time(110, step=10)
    assert not peer.being_read
    await pass_time(50, step=10)
    assert peer.being_read
    assert await peer.heard() == [(-1, END, error("hold was sent data that it does not read"))]


async def test_a_slow_reader_of_ours_loses_nothing_and_does_not_count_as_idle():
    peer = ScriptedPeer(inbox_bytes=1000)
    stream = peer.connection.open("s")
    peer.say(-1, BYTES, b"x")
    await stream.receive()
    peer.say(-1, BYTES, bytes(5000))
    await pass_time(2000, step=50)
    assert not peer.connection.closed
    assert [len(packet.body) for packet in await stream.receive()] == [5000]


@pytest.mark.parametrize(("size", "waits"), [(1000, False), (1001, True)])
@pytest.mark.parametrize("release", ["read", "end", "close"])
async def test_drain_waits_above_the_mark(size, waits, release):
    peer = ScriptedPeer(outbox_bytes=1000)
    stream = await clogged(peer, size)
    drain = asyncio.create_task(stream.drain())
    await settle()
    assert drain.done() != waits
    assert peer.being_read
    {"read": peer.read, "end": stream.end, "close": peer.connection.close}[release]()
    await settle()
    assert drain.done()


async def test_busy_streams_take_turns_and_do_not_all_fill_the_same_room():
    async def flood(stream, args):
        while not stream.ended:
            stream.send([bytes(2000)], BodyKind.BINARY)
            await stream.drain()

    peer = ScriptedPeer(streams={"flood": flood}, outbox_bytes=1000)
    peer.reads = False
    for number in (1, 2, 3):
        peer.open(number, "flood", kind="source")
    for _ in range(9):
        await settle()
        assert peer.connection.queued_bytes < 3000
        peer.read()
    numbers = [number for number, _, _ in await peer.heard()]
    assert numbers[-6:] == numbers[-3:] * 2
    assert set(numbers[-3:]) == {-1, -2, -3}


async def test_no_call_is_served_while_the_peer_does_not_read():
    peer = ScriptedPeer({"echo": echo_call}, outbox_bytes=1000)
    await clogged(peer, 1001)
    for number in (1, 2):
        peer.call(number, "echo", number)
    await settle()
    assert peer.connection.queued_bytes == 1001
    peer.reads = True
    peer.read()
    assert (await peer.heard())[1:] == [(-1, CALL, 1), (-2, CALL, 2)]


async def test_a_full_outbox_does_not_keep_a_handler_from_emptying_a_full_inbox():
    async def swallow(stream, args):
        while await stream.receive():
            pass

    peer = ScriptedPeer(streams={"swallow": swallow}, outbox_bytes=1000, inbox_bytes=1000)
    await clogged(peer, 1001)
    peer.open(1, "swallow")
    await settle()
    peer.say(1, BYTES, bytes(5000))
    await settle()
    assert peer.being_read


async def test_a_peer_that_provokes_replies_and_never_reads_is_no_longer_read():
    refusal = 9 + len('{"name":"Error","message":"method:x is not in list of allowed methods"}')
    peer = ScriptedPeer(outbox_bytes=1000, max_reply_bytes=10 * refusal)
    await clogged(peer, 1001)
    for number in range(1, 11):
        peer.call(number, "x")
    assert peer.being_read
    peer.call(11, "x")
    await settle()
    assert not peer.being_read
    peer.read()
    assert peer.being_read


async def test_the_outbox_has_a_ceiling_even_for_a_sender_that_never_drains():
    peer = ScriptedPeer(max_queued_bytes=2000)
    stream = await clogged(peer, 1990)
    stream.send([b"x"], BodyKind.BINARY)
    assert not peer.connection.closed
    stream.send([b"x"], BodyKind.BINARY)
    assert peer.aborted
    with pytest.raises(NetworkError, match="reads too slowly: over 2000 bytes"):
        await stream.receive()


async def test_a_slow_reader_stays_and_a_stalled_one_goes():
    peer = ScriptedPeer()
    await clogged(peer, 4000)
    for _ in range(3):
        await pass_time(110, step=10)
        peer.read(1)
    await pass_time(110, step=10)
    assert not peer.connection.closed
    await pass_time(50, step=10)
    assert str(peer.connection.error) == "the peer has read nothing for 120 s"
    assert peer.aborted


async def test_traffic_either_way_keeps_a_connection_from_being_idle():
    peer = ScriptedPeer()
    await pass_time(590, step=10)
    peer.say(0, CALL, "ignored")
    await pass_time(590, step=10)
    peer.connection.open("s")
    await pass_time(590, step=10)
    assert not peer.connection.closed
    await pass_time(70, step=10)
    assert str(peer.connection.error) == "the connection was idle for 600 s"
