"""Which silences end a connection. The peer is scripted, packet by packet."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.node.peers import liveness
from ebt_node.node.peers.ssb import SsbPeer
from tests.support.ssb_wire import BYTES, CALL, END, ScriptedPeer, error, pass_time, settle

SILENT_SECONDS = 25


@asynccontextmanager
async def watched(*, answer=True, is_classic=False, **limits):
    script = ScriptedPeer(start=False, **limits)
    peer = script.peer = SsbPeer(script.connection, None, "@us")
    peer.start(lambda _: None)
    if is_classic:
        peer.try_first_call()
    watching = asyncio.create_task(liveness.drop_silent_peers({peer.id: peer}, SILENT_SECONDS))
    assert await probes_of(script, answer) == is_classic
    try:
        yield script
    finally:
        watching.cancel()
        await peer.tasks.close()


async def probes_of(script, answer):
    """How many probes have come since the last look. A refusal answers each."""
    probes = [number for number, _, value in await script.heard() if "whoami" in str(value)]
    for number in probes if answer else ():
        script.say(-number, END | CALL, error("method:whoami is not in list of allowed methods"))
    return len(probes)


async def test_a_peer_that_refuses_every_probe_is_alive():
    async with watched() as script:
        for _ in range(30):
            await pass_time(5, 2.5)
            await probes_of(script, answer=True)
        assert not (script.connection.closed or script.peer.is_unresponsive)


@pytest.mark.parametrize("is_classic", [True, False])
async def test_a_probe_with_no_answer_ends_the_connection(is_classic):
    async with watched(is_classic=is_classic) as script:
        script.say(0, CALL, "its last words")
        await pass_time(10, 2.5)
        assert not script.peer.is_unresponsive
        await pass_time(15, 2.5)
        assert script.peer.is_unresponsive
        assert (await probes_of(script, answer=False), script.connection.closed) == (1, False)
        await pass_time(2.5, 2.5)
        assert str(script.connection.error) == "the peer was silent for 25 s"


async def test_a_classic_peer_that_ignores_probes_is_left_to_tcp():
    async with watched(answer=False, is_classic=True) as script:
        limits = []
        script.connection.require_acks_within = limits.append
        await pass_time(100, 2.5)
        assert not script.connection.closed
        assert await probes_of(script, answer=False) >= 7
        assert set(limits) == {10}


async def test_a_peer_that_only_sends_still_hears_from_us():
    async with watched() as script:
        for _ in range(12):
            script.say(0, CALL, "busy")
            await pass_time(2.5, 2.5)
        assert await probes_of(script, answer=False) == 2


async def test_silence_is_not_held_against_a_peer_that_we_do_not_read():
    async with watched(inbox_bytes=1000) as script:
        stream = script.connection.open("s")
        script.say(-1, BYTES, bytes(2000))
        await pass_time(60, 2.5)
        assert not script.connection.closed
        await stream.receive()
        await pass_time(27.5, 2.5)
        assert script.connection.closed


@pytest.mark.parametrize("is_reading", [True, False])
async def test_a_backlog_excuses_a_peer_only_while_it_is_being_read(is_reading):
    async with watched() as script:
        script.reads = False
        script.connection.open("s").send([bytes(100_000)], BodyKind.BINARY)
        for _ in range(24):
            await pass_time(2.5, 2.5)
            if is_reading:
                script.read(1000)
        assert script.connection.closed != is_reading


async def test_a_relay_that_takes_all_and_answers_nothing_excuses_nothing():
    async with watched() as script:
        script.reads, stream = False, script.connection.open("s")
        for _ in range(20):
            stream.send([bytes(1000)], BodyKind.BINARY)
            await pass_time(2.5, 2.5)
            script.read(script.get_write_buffer_size() - 500)
        assert script.connection.closed


@pytest.mark.parametrize("is_reading", [True, False])
async def test_a_check_takes_the_reading_of_a_backlog_for_life(is_reading):
    script = ScriptedPeer()
    script.reads, peer = False, SsbPeer(script.connection, None, "@us")
    script.connection.open("s").send([bytes(100_000)], BodyKind.BINARY)
    await settle()
    checking = asyncio.create_task(liveness.shows_life_within(peer, 2))
    await settle()
    script.read(1000 * is_reading)
    await pass_time(3)
    assert await checking == is_reading
    await peer.tasks.close()


async def test_time_in_which_this_process_did_not_run_does_not_count():
    async with watched() as script:
        await pass_time(300, 300)
        assert not script.connection.closed
