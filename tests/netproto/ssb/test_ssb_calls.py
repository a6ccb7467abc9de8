"""Calls, streams and goodbyes, against a scripted peer."""

import asyncio

import pytest

from ebt_node.errors import NetworkError, NotFoundError, ProtocolError, RemoteError
from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.calls import MAX_REORDERED_CALLS, CallNumbers
from ebt_node.netproto.ssb.stream import BodyKind
from tests.support.ssb_wire import (
    CALL,
    CALL_ERROR,
    DATA,
    END,
    ScriptedPeer,
    echo_call,
    echo_stream,
    error,
    hold_stream,
    pass_time,
    settle,
)


async def values(stream):
    return [packet.json() for packet in await stream.receive()]


@pytest.mark.parametrize(
    ("result", "flags", "sent"),
    [({"a": 1}, 2, {"a": 1}), ("hi", 1, "hi"), ("", 2, ""), (b"\0", 0, b"\0"), (None, 2, False)],
)
async def test_a_result_is_sent_as_javascript_would(result, flags, sent):
    async def answer(args):
        return result

    peer = ScriptedPeer({"a.b": answer})
    peer.call(1, "a.b")
    assert await peer.heard() == [(-1, flags, sent)]


async def test_a_call_may_have_a_bare_name_and_no_args():
    async def count(args):
        return len(args)

    peer = ScriptedPeer({"count": count})
    peer.say(1, CALL, {"name": "count", "type": "sync"})
    assert await peer.heard() == [(-1, CALL, 0)]


@pytest.mark.parametrize("call", [[], b"7", {"name": [1]}, {"name": "echo", "args": 1}, {}])
async def test_a_malformed_call_fails_alone(call):
    peer = ScriptedPeer({"echo": echo_call})
    peer.say(1, CALL, call)
    peer.call(2, "echo", 5)
    refusal = error("a call needs a name and a list of args")
    assert await peer.heard() == [(-1, CALL_ERROR, refusal), (-2, CALL, 5)]


async def test_an_unknown_method_gets_javascripts_words_once():
    peer = ScriptedPeer()
    peer.call(1, "ebt.clock")
    peer.open(2, "ebt.replicate")
    peer.say(2, DATA, {})
    peer.say(2, END, True)
    assert await peer.heard() == [
        (-1, CALL_ERROR, error("method:ebt,clock is not in list of allowed methods")),
        (-2, END, error("method:ebt,replicate is not in list of allowed methods")),
    ]


@pytest.mark.parametrize(
    ("failure", "told"),
    [(NotFoundError("no such feed"), "no such feed"), (KeyError("secret"), "internal error")],
)
async def test_only_our_own_errors_reach_the_peer(failure, told, caplog):
    async def fail(*_):
        raise failure

    peer = ScriptedPeer({"f": fail}, {"f": fail})
    peer.call(1, "f")
    peer.open(2, "f")
    assert await peer.heard() == [(-1, CALL_ERROR, error(told)), (-2, END, error(told))]
    assert ("secret" in caplog.text) == (told == "internal error")


async def test_nothing_is_dispatched_before_start():
    peer = ScriptedPeer(start=False)
    peer.call(1, "echo", 1)
    peer.call(2, "echo", 2)
    assert (await peer.heard(), peer.being_read) == ([], False)
    peer.connection.start({"echo": echo_call}, {})
    assert (await peer.heard(), peer.being_read) == ([(-1, CALL, 1), (-2, CALL, 2)], True)


async def test_answers_find_their_calls_and_strays_are_ignored():
    peer = ScriptedPeer()
    first, second, third = (asyncio.create_task(peer.connection.call(name)) for name in "abc")
    await settle()
    third.cancel()
    for number in (-3, -9, 0):
        peer.say(number, CALL, "stray")
    peer.say(-2, CALL_ERROR, {"message": "no", "stack": "at x"})
    peer.say(-1, CALL, [1])
    peer.say(-1, CALL, [2])
    assert await first == [1]
    with pytest.raises(RemoteError, match=r"^the peer answered b with an error: no$"):
        await second


async def test_a_stream_ends_when_its_handler_returns_and_late_packets_are_ignored():
    async def once(stream, args):
        stream.send_json(args[0])

    peer = ScriptedPeer(streams={"once": once})
    peer.open(1, "once", 7)
    assert await peer.heard() == [(-1, DATA, 7), (-1, END, True)]
    peer.open(1, "once", 8)  # Late data, though it looks like a call.
    peer.say(1, END, True)
    peer.say(1, DATA, 9)
    assert await peer.heard() == []


async def test_data_that_comes_with_the_opening_packet_is_delivered():
    peer = ScriptedPeer(streams={"echo": echo_stream})
    peer.say(1, DATA, {"name": ["echo"], "args": [], "type": "duplex"}, 1, 2)
    assert await peer.heard() == [(-1, DATA, 1), (-1, DATA, 2)]


def test_call_numbers_may_come_slightly_out_of_order_but_only_once():
    numbers = CallNumbers()
    assert [numbers.claim(n) for n in (2, 1, 2, 1, 3)] == [True, True, False, False, True]
    top = 2**31 - 1
    assert numbers.claim(top)
    assert numbers.claim(top - MAX_REORDERED_CALLS + 1)
    assert not numbers.claim(top - MAX_REORDERED_CALLS)


async def test_packets_before_a_clean_end_are_delivered_and_the_end_is_answered():
    peer = ScriptedPeer()
    stream = peer.connection.open("s", 1, kind="source")
    peer.say(-1, DATA, 1)
    peer.say(-1, DATA, 2)
    peer.say(-1, END, True)
    peer.say(-1, DATA, 3)
    stream.send_json("too late")
    stream.end()
    assert (await values(stream), await values(stream)) == ([1, 2], [])
    opening = {"name": ["s"], "args": [1], "type": "source"}
    assert await peer.heard() == [(1, DATA, opening), (1, END, True)]


@pytest.mark.parametrize(
    ("finish", "kind", "words"),
    [
        (lambda p: p.say(-1, END, error("no")), RemoteError, "with an error: no"),
        (lambda p: p.say(-1, END, 5), RemoteError, "no reason given"),
        (lambda p: p.say(-1, END, b"{"), ProtocolError, "not valid JSON"),
        (lambda p: p.say(1, CALL, b"{"), ProtocolError, "not valid JSON"),
        (lambda p: p.say(-1, 11, 1), ProtocolError, "unknown type"),
        (lambda p: p.protocol.data_received(bytes(34)), ProtocolError, "damaged"),
        (lambda p: p.protocol.eof_received(), NetworkError, "hung up without a goodbye"),
        (lambda p: p.protocol.connection_lost(OSError(104, "reset")), NetworkError, "broke: reset"),
        (lambda p: p.connection.close(NetworkError("ours")), NetworkError, "ours"),
    ],
)
async def test_packets_before_a_failure_are_delivered_first(finish, kind, words):
    peer = ScriptedPeer()
    stream = peer.connection.open("s")
    peer.say(-1, DATA, 1)
    finish(peer)
    assert await values(stream) == [1]
    with pytest.raises(kind, match=words) as failure:
        await stream.receive()
    assert peer.connection.error is (None if kind is RemoteError else failure.value)


async def test_good_frames_count_even_if_a_damaged_one_came_with_them():
    peer = ScriptedPeer()
    stream = peer.connection.open("s")
    peer.protocol.data_received(peer.boxer.seal(muxrpc.encode(-1, DATA, [b"1"])) + bytes(34))
    assert peer.connection.closed
    assert await values(stream) == [1]


async def test_a_waiting_handler_gets_the_last_packets_before_it_is_cancelled():
    seen = []

    async def record(stream, args):
        try:
            seen.extend(await values(stream))
            await asyncio.Event().wait()
        finally:
            await settle()
            seen.append("cleaned up")

    peer = ScriptedPeer(streams={"record": record})
    peer.open(1, "record")
    await settle()
    peer.say_plain(muxrpc.encode(1, DATA, [b"1"]) + muxrpc.GOODBYE)
    peer.protocol.connection_lost(None)
    await peer.connection.wait_closed()
    assert (seen, peer.connection.error) == ([1, "cleaned up"], None)


async def test_one_turns_writes_share_one_frame():
    peer = ScriptedPeer()
    stream = peer.connection.open("s")
    await peer.heard()
    writes, before = peer.writes, peer.connection.bytes_out
    for _ in range(100):
        stream.send([b"x"], BodyKind.TEXT)
    assert len(await peer.heard()) == 100
    assert (peer.writes - writes, peer.connection.bytes_out - before) == (1, 34 + 100 * 10)


async def test_close_flushes_says_both_goodbyes_and_fails_what_waits():
    peer = ScriptedPeer()
    call = asyncio.create_task(peer.connection.call("c"))
    await peer.heard()
    stream = peer.connection.open("s")
    stream.send_json("last")
    peer.connection.close()
    peer.connection.close(NetworkError("too late to matter"))
    assert (await peer.heard())[-1] == (2, DATA, "last")
    assert peer.decoder.ended and peer.unboxer.ended and peer.got_eof
    assert await stream.receive() == await peer.connection.open("later").receive() == []
    for unanswered in (call, peer.connection.call("c")):
        with pytest.raises(NetworkError, match="closed before c returned"):
            await unanswered


async def test_close_aborts_if_the_peer_does_not_follow():
    peer = ScriptedPeer(streams={"hold": hold_stream})
    peer.open(1, "hold")
    peer.reads = False
    peer.connection.close()
    await pass_time(2)
    assert not peer.aborted
    await pass_time(1)
    assert peer.aborted
    await peer.connection.wait_closed()


async def test_a_cancelled_receive_loses_nothing_and_a_second_reader_is_a_bug():
    peer = ScriptedPeer()
    stream = peer.connection.open("s")
    reader = asyncio.create_task(stream.receive())
    await settle()
    with pytest.raises(RuntimeError, match="two tasks"):
        await stream.receive()
    peer.say(-1, DATA, 1)
    reader.cancel()
    await settle()
    assert await values(stream) == [1]
