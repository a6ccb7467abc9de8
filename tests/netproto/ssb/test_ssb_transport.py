"""Dialling and listening, on real loopback sockets."""

import asyncio
import errno
import socket
import sys
from dataclasses import replace

import pytest
from nacl.signing import SigningKey

from ebt_node.errors import NetworkError
from ebt_node.netproto import sockets
from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.address import MAIN_NETWORK, Address
from ebt_node.netproto.ssb.boxstream import Boxer, Unboxer
from ebt_node.netproto.ssb.handshake import ClientHandshake, ServerHandshake
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.netproto.ssb.transport import dial, listen
from tests.support.ssb_wire import (
    CALL,
    CLIENT_KEY,
    SERVER_KEY,
    Server,
    echo_call,
    hold_stream,
    pass_time,
    raw_server,
    settle,
)

OTHER_KEY = SigningKey(b"o" * 32)


async def refusal(address, caps=MAIN_NETWORK):
    with pytest.raises(NetworkError) as failure:
        await dial(address, CLIENT_KEY, caps)
    start = f"cannot connect to {address.host}:{address.port}: "
    assert str(failure.value).startswith(start) and str(failure.value).isprintable()
    return str(failure.value).removeprefix(start)


async def listen_on(host, port):
    return await listen(host, port, SERVER_KEY, MAIN_NETWORK, admit=bool, on_connection=print)


async def silent_socket(server, source="127.0.0.1"):
    ends = await asyncio.open_connection("127.0.0.1", server.address.port, local_addr=(source, 0))
    await settle()
    return ends


@pytest.fixture
def no_names(monkeypatch):
    """No test asks a real name server."""
    numeric = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, port, *args, **options: numeric(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST
        ),
    )


async def test_both_ends_know_each_other_call_each_other_and_count_the_same_bytes():
    async with Server({"echo": echo_call}) as server:
        client = await server.dial({"echo": echo_call})
        accepted = await server.accepted.get()
        assert (client.bytes_out, client.bytes_in) == (176, 144)
        assert (client.remote_id, client.dialled) == (server.address.id, True)
        assert (accepted.remote_key, accepted.dialled) == (bytes(CLIENT_KEY.verify_key), False)
        assert accepted.remote_host == client.remote_host == "127.0.0.1"
        assert (await client.call("echo", "a"), await accepted.call("echo", [1])) == ("a", [1])
    assert client.error is accepted.error is None
    assert (client.bytes_out, client.bytes_in) == (accepted.bytes_in, accepted.bytes_out)


async def test_an_address_with_a_seed_dials_as_that_identity():
    async with Server() as server:
        server.address = replace(server.address, seed=bytes(OTHER_KEY))
        await server.dial()
        assert (await server.accepted.get()).remote_key == bytes(OTHER_KEY.verify_key)


async def test_two_ends_that_flood_each_other_both_finish_in_order():
    count = 3000

    async def exchange(stream, args=None):
        async def send():
            for index in range(count):
                stream.send([index.to_bytes(4) * 1000], BodyKind.BINARY)
                await stream.drain()

        sender, seen = asyncio.create_task(send()), []
        while len(seen) < count:
            seen += [int.from_bytes(packet.body[:4]) for packet in await stream.receive()]
        await sender
        return seen

    async def serve(stream, args):
        served.put_nowait(await exchange(stream))

    served = asyncio.Queue()
    async with Server(streams={"flood": serve}) as server:
        stream = (await server.dial()).open("flood")
        assert await exchange(stream) == await served.get() == list(range(count))


async def test_what_was_sent_before_a_close_arrives_even_if_the_closer_has_unread_input():
    async with Server(streams={"hold": hold_stream}, inbox_bytes=1000) as server:
        received = asyncio.Queue()

        async def collect(stream, args):
            received.put_nowait(await stream.receive())

        client = await server.dial(streams={"collect": collect})
        accepted = await server.accepted.get()
        last = accepted.open("collect")
        client.open("hold").send([bytes(1000)] * 2000, BodyKind.BINARY)
        while not accepted.paused:
            await settle()
        last.send([bytes(2_000_000)], BodyKind.BINARY)
        accepted.close()
        assert [len(packet.body) for packet in await received.get()] == [2_000_000]
    assert client.error is None


async def test_thousands_of_streams_share_a_connection():
    async def history(stream, args):
        stream.send_json(args[0])
        await stream.wait_ended()

    async with Server(streams={"history": history}) as server:
        client = await server.dial()
        streams = [client.open("history", index, kind="source") for index in range(3000)]
        assert [(await stream.receive())[0].json() for stream in streams] == list(range(3000))


async def test_a_handshake_may_arrive_byte_by_byte():
    async with Server() as server:
        reader, writer = await silent_socket(server)
        handshake = ClientHandshake(CLIENT_KEY, MAIN_NETWORK, b"e" * 32, server.address.key)
        message = handshake.start()
        while message:
            for byte in message:
                writer.write(bytes([byte]))
                await settle()
            message = handshake.receive(await reader.readexactly(handshake.expected))
        assert (await server.accepted.get()).remote_key == bytes(CLIENT_KEY.verify_key)
        writer.close()


async def test_a_call_that_arrives_with_the_last_handshake_message_is_served():
    answers = asyncio.Queue()

    async def serve(reader, writer):
        handshake = ServerHandshake(SERVER_KEY, MAIN_NETWORK, b"e" * 32, bool)
        writer.write(handshake.receive(await reader.readexactly(64)))
        last, session = handshake.receive(await reader.readexactly(112)), handshake.session
        call = muxrpc.encode(1, CALL, [b'{"name":"echo","args":[7]}'])
        writer.write(last + Boxer(session.send_key, session.send_nonce).seal(call))
        unboxer = Unboxer(session.receive_key, session.receive_nonce)
        answers.put_nowait(list(unboxer.feed(await reader.readexactly(44))))
        writer.close()

    async with raw_server(serve) as address:
        client = await dial(address, CLIENT_KEY, MAIN_NETWORK)
        client.start({"echo": echo_call}, {})
        assert await answers.get() == [muxrpc.encode(-1, CALL, [b"7"])]
        await client.wait_closed()
        assert str(client.error) == "the peer hung up without a goodbye"


async def test_a_wrong_network_a_wrong_key_and_a_refusal_are_named():
    async with Server(admit=lambda key: False) as server:
        assert "on another network" in await refusal(server.address, caps=bytes(32))
        assert "it refuses us" in await refusal(server.address)
        wrong = replace(server.address, key=bytes(OTHER_KEY.verify_key))
        assert "another key than the address says" in await refusal(wrong)
        assert "not an ed25519 key" in await refusal(replace(server.address, key=bytes(32)))
        assert server.accepted.empty()


async def test_a_refused_port_is_named():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        address = Address(*bound.getsockname(), bytes(SERVER_KEY.verify_key))
        assert (await refusal(address)).startswith("the connection was refused")


@pytest.mark.parametrize("host", ["nowhere.invalid", "é" * 70])
async def test_an_unknown_host_is_named(host, no_names):
    address = Address(host, 8008, bytes(SERVER_KEY.verify_key))
    assert (await refusal(address)).startswith("the host is unknown")
    with pytest.raises(NetworkError, match=f"cannot listen on {host}:0: the host is unknown"):
        await listen_on(host, 0)


async def test_a_server_of_another_protocol_is_named():
    async def serve(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n".ljust(200))
        writer.close()

    async with raw_server(serve) as address:
        assert "not an SSB peer" in await refusal(address)


async def test_a_silent_server_times_out_and_the_socket_is_released():
    released = asyncio.Event()

    async def serve(reader, writer):
        await reader.read()
        writer.close()
        released.set()

    async with raw_server(serve) as address:
        attempt = asyncio.create_task(refusal(address))
        await pass_time(8)
        assert not attempt.done()
        await pass_time(2)
        assert (await attempt).startswith("no answer in 10 s")
        await released.wait()


async def test_a_port_in_use_is_named_and_is_free_after_close():
    async with Server() as server:
        await server.dial()
        with pytest.raises(NetworkError, match=r"listen on 127\.0\.0\.1:\d+: the port is in use"):
            await listen_on("127.0.0.1", server.address.port)
    await (await listen_on("127.0.0.1", server.address.port)).close()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (errno.EADDRNOTAVAIL, "no such address"),
        (errno.EACCES, "above 1023"),
        (errno.EMFILE, "files"),
    ],
)
async def test_other_failures_to_listen_are_named(code, words, monkeypatch):
    def fail(*args, **options):
        raise OSError(code, "")

    monkeypatch.setattr(socket, "create_server", fail)
    with pytest.raises(NetworkError, match=words):
        await listen_on("127.0.0.1", 0)


async def test_connections_are_limited_and_a_place_is_freed_by_a_close():
    async with Server(max_connections=2) as server:
        first, _ = await server.dial(), await server.dial()
        assert "is full" in await refusal(server.address)
        first.close()
        await (await server.accepted.get()).wait_closed()
        await settle()
        assert not (await server.dial()).closed


async def test_a_silent_client_is_dropped_in_time():
    async with Server() as server:
        reader, writer = await silent_socket(server)
        await pass_time(8)
        assert not reader.at_eof()
        await pass_time(2)
        assert reader.at_eof()
        writer.close()


async def test_silent_handshakes_give_way_to_an_honest_dialler_oldest_first():
    async with Server({"echo": echo_call}, max_handshakes=3) as server:
        flood = [await silent_socket(server) for _ in range(3)]
        assert [reader.at_eof() for reader, _ in flood] == [False, False, False]
        assert await (await server.dial()).call("echo", 1) == 1
        assert [reader.at_eof() for reader, _ in flood] == [True, False, False]
    for reader, writer in flood:
        assert await reader.read() == b""
        writer.close()


async def test_a_flood_does_not_push_out_a_slow_handshake_that_is_under_way():
    async with Server(max_handshakes=3) as server:
        reader, writer = await silent_socket(server)
        handshake = ClientHandshake(CLIENT_KEY, MAIN_NETWORK, b"e" * 32, server.address.key)
        writer.write(handshake.start())
        proof = handshake.receive(await reader.readexactly(64))
        flood = [await silent_socket(server) for _ in range(10)]
        writer.write(proof)
        handshake.receive(await reader.readexactly(80))
        assert handshake.session.remote_key == server.address.key
        for _, other in [(reader, writer), *flood]:
            other.close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has all of 127/8 on loopback")
async def test_a_flood_from_one_host_pushes_out_only_its_own_handshakes():
    async with Server(max_handshakes=3) as server:
        ends = [await silent_socket(server)]
        ends += [await silent_socket(server, source="127.0.0.2") for _ in range(4)]
        assert [reader.at_eof() for reader, _ in ends] == [False, True, True, False, False]
        for _, writer in ends:
            writer.close()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has all of 127/8 on loopback")
async def test_one_host_cannot_keep_every_place():
    async def enters(source):
        reader, writer = await silent_socket(server, source)
        writers.append(writer)
        handshake = ClientHandshake(CLIENT_KEY, MAIN_NETWORK, b"e" * 32, server.address.key)
        writer.write(handshake.start())
        writer.write(handshake.receive(await reader.readexactly(64)))
        return bool(await reader.read(80))

    async with Server(max_connections=3) as server:
        writers = []
        assert [await enters("127.0.0.2") for _ in range(4)] == [True, True, True, False]
        assert [await enters("127.0.0.1") for _ in range(2)] == [True, False]
        accepted = [server.accepted.get_nowait() for _ in range(4)]
        assert [connection.closed for connection in accepted] == [False, False, True, False]
        for writer in writers:
            writer.close()


def test_an_ipv6_network_counts_as_one_host():
    one, same, other = map(
        sockets.origin_of, ["2001:db8::1", "2001:db8::2:3%eth0", "2001:db8:1::1"]
    )
    assert one == same != other


async def test_failed_handshakes_cannot_fill_the_log(caplog, monkeypatch):
    caplog.set_level("INFO", "ebt_node")
    monkeypatch.setattr("ebt_node.netproto.listener.MAX_LOGGED_FAILURES_A_MINUTE", 2)
    async with Server() as server:
        for _ in range(5):
            await refusal(server.address, caps=bytes(32))
    assert caplog.text.count("no connection with") in (2, 3, 4)  # A minute may have turned.
