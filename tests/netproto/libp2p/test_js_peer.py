import asyncio
import time
from contextlib import asynccontextmanager

import pytest

from ebt_node.netproto.libp2p.keys import format_peer_id
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.rpc import decode_rpc, encode_rpc
from ebt_node.netproto.libp2p.signing import Policy, Signer, Verifier, message_id_function
from ebt_node.netproto.pubsub import Control, IWant, Protocol, Rpc, Subscription
from tests.support.libp2p_peer import libp2p_peer
from tests.support.libp2p_wire import ANN, ANN_TEXT, dialling, listening

pytestmark = [pytest.mark.interop, pytest.mark.slow, pytest.mark.timeout(120)]


@asynccontextmanager
async def connected(js, dialler="us"):
    if dialler == "us":
        async with dialling(Multiaddr.parse(js.address)) as connection:
            yield connection
    else:
        async with listening(ANN) as (address, accepted):
            assert await js.call("connect", address=str(address)) == {"peer": ANN_TEXT}
            yield await accepted.get()


async def join(js, connection):
    await js.call("subscribe", topic="chat")
    channel = await connection.open_pubsub()
    channel.send([encode_rpc(Rpc([Subscription("chat")]))])
    assert (await js.call("subscribers", topic="chat", count=1, timeout_ms=30_000))["peers"]
    while not any(decode_rpc(frame).subscriptions for frame in await channel.receive()):
        pass
    return channel


async def messages_from(channel, count):
    messages = []
    while len(messages) < count:
        messages += [m for frame in await channel.receive() for m in decode_rpc(frame).messages]
    return messages


async def exchange(js, channel, count, size, policy=Policy.STRICT_SIGN):
    """Send messages both ways, and return those that we got."""
    signer = Signer(ANN, time.time_ns(), policy)
    texts = [f"ours {n}".ljust(size, ".") for n in range(count)]
    channel.send(encode_rpc(Rpc(messages=[signer.sign("chat", text.encode())])) for text in texts)
    await channel.drain()
    got = await js.call("wait", topic="chat", count=count, timeout_ms=60_000)
    assert sorted(got["texts"]) == sorted(texts)
    assert set(got["senders"]) == {ANN_TEXT if policy is Policy.STRICT_SIGN else None}

    publishing = js.call("publish_many", topic="chat", count=count, size=size)
    messages, _ = await asyncio.gather(messages_from(channel, count), publishing)
    assert [m.data for m in messages] == [str(n).ljust(size, ".").encode() for n in range(count)]
    for message in messages:
        Verifier(policy).verify(message)
    return messages


@pytest.mark.parametrize(
    ("dialler", "key"), [("us", "Ed25519"), ("js", "Ed25519"), ("us", "RSA"), ("js", "secp256k1")]
)
async def test_identify_ping_and_several_windows_of_signed_messages(dialler, key):
    async with libp2p_peer(key=key) as js, connected(js, dialler) as connection:
        assert (connection.remote_id, connection.dialled) == (js.id, dialler == "us")

        told = await connection.identify()
        assert Protocol.MESHSUB_1_2 in told.protocols
        assert told.record.addresses == told.addresses == (Multiaddr.parse(js.address),)
        assert await connection.ping() > 0

        channel = await join(js, connection)
        assert channel.protocol is Protocol.MESHSUB_1_2
        messages = await exchange(js, channel, count=30, size=100_000)
        assert {format_peer_id(message.author) for message in messages} == {js.id}

        assert (await js.call("ping", peer=ANN_TEXT))["ms"] >= 0
        heard = await js.call("identify", peer=ANN_TEXT)
        assert heard["agent"] == "ebt-node"
        assert heard["signed_addresses"] == heard["addresses"]
        assert len(heard["addresses"]) == (dialler == "js")


@pytest.mark.parametrize("dialler", ["us", "js"])
async def test_floodsub(dialler):
    async with libp2p_peer(router="floodsub") as js, connected(js, dialler) as connection:
        channel = await join(js, connection)
        assert channel.protocol is Protocol.FLOODSUB
        await exchange(js, channel, count=20, size=256)


@pytest.mark.parametrize(
    ("flags", "id_name"),
    [({}, "js"), ({"key": "RSA"}, "js"), ({"policy": "StrictNoSign"}, "content")],
)
async def test_js_knows_a_message_by_the_id_that_we_give_it(flags, id_name):
    async with libp2p_peer(**flags) as js, connected(js) as connection:
        channel = await join(js, connection)
        [message] = await exchange(js, channel, 1, 10, Policy(flags.get("policy", "StrictSign")))
        wanted = IWant([message_id_function(id_name)(message)])
        channel.send([encode_rpc(Rpc(control=Control(iwant=[wanted])))])
        assert await messages_from(channel, 1) == [message]

        await js.call("stop")
        await connection.wait_closed()
