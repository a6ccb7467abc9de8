import asyncio
import logging
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from ebt_node.errors import InvalidInputError, NetworkError, ProtocolError
from ebt_node.netproto.libp2p import identify, yamux
from ebt_node.netproto.libp2p.channel import MAX_BATCH_FRAMES
from ebt_node.netproto.libp2p.limits import MAX_LOGGED_FAULTS
from ebt_node.netproto.libp2p.multistream import NoCommonProtocolError
from ebt_node.netproto.libp2p.protobuf import bytes_field, prefixed
from ebt_node.netproto.libp2p.transport import TransportLimits, dial
from ebt_node.netproto.pubsub import Protocol
from tests.support.libp2p_wire import ANN, ANN_ID, ANN_TEXT, BOB_ID, dialling, listening
from tests.support.raw_libp2p import raw_peer

pytestmark = pytest.mark.timeout(30)
KIB = 1024


@pytest.fixture(autouse=True)
def log_causes(caplog):
    caplog.set_level(logging.INFO, "ebt_node")


@asynccontextmanager
async def pair(ann=None, bob=None):
    """Ann's and Bob's ends of one connection, each with its own options."""
    async with (
        listening(**bob or {}) as (address, accepted),
        dialling(address, **ann or {}) as connection,
    ):
        yield connection, await accepted.get()


async def channels(*connections):
    return await asyncio.gather(*(connection.open_pubsub() for connection in connections))


async def take(channel, count):
    frames = []
    while len(frames) < count:
        batch = await channel.receive()
        assert batch
        frames += batch
    return frames


async def test_both_ends_know_each_other_and_count_the_same_bytes():
    async with pair() as (ann, bob):
        assert (ann.remote_peer, ann.remote_host, ann.dialled) == (BOB_ID, "127.0.0.1", True)
        assert (bob.remote_id, bob.dialled) == (ANN_TEXT, False)
        told = await ann.identify()
        assert told.record.addresses[0].peer_id == BOB_ID
        assert told.observed.host == "127.0.0.1"
        assert await bob.ping() > 0
    assert (ann.error, bob.error) == (None, None)
    assert ann.bytes_out == bob.bytes_in > 0


async def test_the_best_shared_protocol_is_agreed():
    old = {"protocols": [Protocol.MESHSUB_1_0, Protocol.FLOODSUB]}
    async with pair(bob=old) as ends:
        assert {channel.protocol for channel in await channels(*ends)} == {Protocol.MESHSUB_1_0}


async def test_a_failed_negotiation_costs_only_its_stream(caplog):
    async with pair(bob={"protocols": []}) as (ann, _):
        for _ in range(MAX_LOGGED_FAULTS + 1):
            with pytest.raises(NoCommonProtocolError):
                await ann.open_pubsub()
        assert await ann.ping() > 0
    assert caplog.text.count("speaks none of /meshsub/1.2.0") == MAX_LOGGED_FAULTS


async def test_finished_streams_do_not_count_against_the_limit():
    async with pair(bob={"max_streams": 2}) as (ann, _):
        for _ in range(3):
            await ann.identify()
            await ann.ping()
        outcomes = await asyncio.gather(*(ann.ping() for _ in range(3)), return_exceptions=True)
        assert isinstance(outcomes[0], float)
        assert isinstance(outcomes[2], NetworkError)
        assert not ann.closed


async def test_large_transfers_cross_both_ways_at_once():
    frames = [bytes([n]) * 700 * KIB for n in range(12)]
    async with pair() as ends:
        both = await channels(*ends)
        for channel in both:
            channel.send(frames)
        assert await asyncio.gather(*(take(channel, 12) for channel in both)) == [frames] * 2


async def test_a_reader_that_takes_nothing_holds_the_sender_back():
    async with pair() as (ann, bob):
        sending, reading = await channels(ann, bob)
        sending.send([bytes(KIB)] * 3 * KIB)
        drained = asyncio.create_task(sending.drain())
        await ann.ping()
        assert sending.queued_bytes > 2 * KIB * KIB
        assert not drained.done()
        await take(reading, 3 * KIB)
        await drained


async def test_close_first_sends_what_is_queued():
    async with pair() as (ann, bob):
        sending, reading = await channels(ann, bob)
        sending.send([bytes(KIB)] * 3 * KIB)
        ann.close()
        assert len(await take(reading, 3 * KIB)) == 3 * KIB
        assert await reading.receive() == await sending.receive() == []


async def test_tiny_frames_come_in_bounded_batches():
    async with pair() as (ann, bob):
        sending, reading = await channels(ann, bob)
        sending.send([b""] * (MAX_BATCH_FRAMES + 1))
        await ann.ping()
        assert [len(await reading.receive()) for _ in range(2)] == [MAX_BATCH_FRAMES, 1]


async def test_an_oversized_frame_is_skipped_and_the_stream_goes_on(caplog):
    async with pair(bob={"max_rpc_bytes": 1000}) as ends:
        sending, reading = await channels(*ends)
        sending.send([bytes(1000), bytes(1001), bytes(2000 * KIB), b"after"])
        assert await take(reading, 2) == [bytes(1000), b"after"]
        reading.send([bytes(1000)])
        with pytest.raises(InvalidInputError, match="limit of 1000"):
            reading.send([bytes(1001)])
    assert "an RPC of 1001 bytes is over the limit of 1000" in caplog.text


@asynccontextmanager
async def raw_pair():
    """Ann writes what the test likes, and Bob is the real thing."""
    async with listening() as (address, accepted), raw_peer(address, ANN) as ann:
        yield ann, await accepted.get()


def overrun_the_window(ann, pipe):
    size = 2000 * KIB
    frame = yamux.HEADER.pack(0, yamux.DATA, 0, pipe.stream.id, size) + bytes(size)
    ann.transport.write(ann.records.seal(frame))


def break_the_framing(ann, pipe):
    pipe.write(b"\xff" * 11)


@pytest.mark.parametrize(
    ("misbehave", "cause"), [(overrun_the_window, "overran"), (break_the_framing, "varint")]
)
async def test_a_broken_pubsub_stream_is_reset_and_may_be_opened_again(misbehave, cause, caplog):
    async with raw_pair() as (ann, bob):
        sending, reading = await ann.open(), await bob.open_pubsub()
        misbehave(ann, sending)
        arrival = asyncio.create_task(reading.receive())
        with pytest.raises(NetworkError, match="reset the stream"):
            await sending.read()
        (await ann.open()).write(prefixed(b"again"))
        assert await arrival == [b"again"]
    assert cause in caplog.text


async def test_a_second_pubsub_stream_replaces_the_first_and_nothing_is_lost():
    async with pair() as (ann, bob):
        first, reading = await channels(ann, bob)
        first.send([b"one"])
        (await ann.open_pubsub()).send([b"two"])
        assert await take(reading, 2) == [b"one", b"two"]
        assert first.ended


async def test_the_limit_on_an_identify_answer():
    async with raw_pair() as (ann, bob):
        honest = ann.identity
        room = identify.MAX_IDENTIFY_BYTES - len(honest) - 5
        ann.identity = honest + bytes_field(9, bytes(room))
        assert (await bob.identify()).agent == "ebt-node"
        ann.identity = honest + bytes_field(9, bytes(room + 1))
        with pytest.raises(ProtocolError, match="over the limit"):
            await bob.identify()


async def test_a_damaged_record_ends_the_connection_with_the_cause(caplog):
    async with raw_pair() as (ann, bob):
        reading = await bob.open_pubsub()
        ann.transport.write(b"\x00\x20" + bytes(32))
        with pytest.raises(ProtocolError, match="damaged or forged"):
            await reading.receive()
    assert "damaged or forged" in caplog.text


async def test_an_outbox_over_the_limit_ends_the_connection():
    async with pair(ann={"max_queued_bytes": 100}) as (ann, _):
        channel = await ann.open_pubsub()
        channel.send([bytes(99)])
        assert not ann.closed
        channel.send([b""])
        assert "reads too slowly" in str(ann.error)


async def test_a_peer_that_reads_nothing_is_dropped():
    async with pair(ann={"stalled_seconds": 0.05}) as (ann, _):
        channel = await ann.open_pubsub()
        channel.send([bytes(2000 * KIB)])
        await channel.drain()
        assert "read nothing" in str(ann.error)


async def test_a_silent_peer_is_pinged_and_then_dropped():
    async with listening(idle_seconds=0.1) as (address, accepted):
        unstarted, bob = await dial(address, ANN), await accepted.get()
        after_handshake = bob.bytes_out
        await bob.wait_closed()
        assert "silent for 0.1 s" in str(bob.error)
        assert bob.bytes_out > after_handshake
        unstarted.close()
        await unstarted.wait_closed()


async def test_an_unanswered_stream_times_out():
    async with listening(stream_seconds=0.05) as (address, accepted):
        unstarted, bob = await dial(address, ANN), await accepted.get()
        with pytest.raises(NetworkError, match="did not answer"):
            await bob.open_pubsub()
        unstarted.close()
        await unstarted.wait_closed()


async def test_a_wrong_or_missing_peer_id_fails_the_dial():
    async with listening() as (address, accepted):
        with pytest.raises(NetworkError, match=r"cannot connect to .* another id"):
            await dial(replace(address, peer_id=ANN_ID), ANN)
        with pytest.raises(InvalidInputError, match="add /p2p/ID"):
            await dial(replace(address, peer_id=None), ANN)
        assert accepted.empty()


async def test_a_refused_peer_fails_to_dial(caplog):
    async with listening(admit=lambda peer_id: peer_id != ANN_ID) as (address, _):
        with pytest.raises(NetworkError, match="refuses us"):
            await dial(address, ANN)
    assert f"{ANN_TEXT} is refused" in caplog.text


async def test_the_limit_on_connections():
    async with listening(max_connections=1) as (address, _), dialling(address):
        with pytest.raises(NetworkError, match="is full"):
            await dial(address, ANN)


async def test_a_stranger_is_dropped_and_the_listener_goes_on(caplog):
    async with listening() as (address, _):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(b"GET / HTTP/1.1\r\n" + b"Header: value\r\n" * 9)
        assert await reader.read() == b"\x13/multistream/1.0.0\n"
        writer.close()
        async with dialling(address) as connection:
            assert await connection.ping() > 0
    assert "does not speak libp2p" in caplog.text


def test_a_senseless_limit_is_refused_by_name():
    with pytest.raises(InvalidInputError, match="max_streams"):
        TransportLimits(max_streams=0)


async def test_a_host_name_is_looked_up():
    async with listening() as (address, _):
        named = replace(address, kind="dns4", host="localhost")
        async with dialling(named) as connection:
            assert connection.remote_host == "127.0.0.1"
