import asyncio

import pytest

from ebt_node.netproto.ssb.ping import PING, answer_pings, keep_alive
from ebt_node.netproto.ssb.stream import BodyKind
from tests.support.ssb_wire import BYTES, CALL, DATA, END, ScriptedPeer, Server, error, pass_time


async def pinged(**limits):
    peer = ScriptedPeer(**limits)
    peer.pinger = asyncio.create_task(keep_alive(peer.connection, 10))
    opening, ping = await peer.heard()
    assert opening[2] == {
        "name": ["gossip", "ping"],
        "args": [{"timeout": 10000}],
        "type": "duplex",
    }
    assert type(ping[2]) is int
    return peer


async def pinged_again(**limits):
    """It answered the first ping, and the second has just come."""
    peer = await pinged(**limits)
    peer.say(-1, DATA, 1)
    assert await pings_within(peer, 20) == 1
    return peer


async def pings_within(peer, seconds):
    await pass_time(seconds)
    return len(await peer.heard())


async def test_whoever_answered_starts_the_next_exchange():
    peer = ScriptedPeer(streams={PING: answer_pings})
    peer.open(1, PING, {"timeout": 10_000})
    for _ in range(2):
        peer.say(1, DATA, 1)
        assert await pings_within(peer, 0) == 1
        assert await pings_within(peer, 9) == 0
        assert await pings_within(peer, 1) == 1
        peer.say(1, DATA, 2)
        assert await pings_within(peer, 30) == 0


@pytest.mark.parametrize("args", [[], [None], [{"timeout": "soon"}], [{"timeout": 10**400}]])
async def test_odd_arguments_and_a_flood_get_one_answer(args):
    peer = ScriptedPeer(streams={PING: answer_pings})
    peer.open(1, PING, *args)
    for _ in range(5):
        peer.say(1, DATA, 1)
        await pass_time(1)
    assert [flags for _, flags, _ in await peer.heard()] == [DATA]


async def test_a_peer_that_only_ever_answers_is_still_pinged():
    peer = await pinged()
    for _ in range(3):
        peer.say(-1, DATA, 1)
        assert await pings_within(peer, 20) == 1
    assert not peer.connection.closed


async def test_a_refusal_ends_the_pings_quietly():
    peer = await pinged()
    peer.say(-1, END, error("method:gossip,ping is not in list of allowed methods"))
    await peer.pinger
    await pass_time(60)
    assert not peer.connection.closed


async def test_a_peer_that_ignores_pings_is_kept_and_pinged():
    peer = await pinged()
    assert await pings_within(peer, 60) == 6
    assert not peer.connection.closed


async def test_a_half_open_connection_is_closed():
    peer = await pinged_again()
    await pass_time(19)
    assert not peer.connection.closed
    await pass_time(1)
    assert str(peer.connection.error) == "the peer answered no ping for 20 s"
    await peer.pinger


@pytest.mark.parametrize("excuse", ["it is sending", "we have paused", "a backlog is ahead"])
async def test_a_late_answer_is_excused_when(excuse):
    peer = await pinged_again(inbox_bytes=1000)
    stream = peer.connection.open("s")
    if excuse == "we have paused":
        peer.say(-2, BYTES, bytes(2000))
    if excuse == "a backlog is ahead":
        peer.reads = False
        stream.send([b"x"], BodyKind.BINARY)
    for _ in range(6):
        if excuse == "it is sending":
            peer.say(0, CALL, "busy")
        await pass_time(10)
    assert not peer.connection.closed


async def test_pings_keep_two_real_ends_from_going_idle():
    async with Server(streams={PING: answer_pings}, idle_seconds=30) as server:
        connection = await server.dial()
        pinger = asyncio.create_task(keep_alive(connection, 10))
        await pass_time(200)
        assert not connection.closed
        assert connection.bytes_in < 25 * 56 + 144  # About one 56-byte packet an interval.
    await pinger
