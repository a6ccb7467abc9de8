"""A live node with kubo, which is built on go-libp2p, in a namespace with loopback alone."""

import random

import pytest

from ebt_node.netproto.pubsub import GO_FRAME_BYTES
from ebt_node.node.node import services_of
from ebt_node.node.pubsub.wires import Wire
from tests.support.kubo import kubo_program, loopback_alone, running_kubo
from tests.support.nodes import eventually
from tests.support.topics import (
    LOOPBACK,
    NO_MESH,
    meshed,
    peer_id,
    pubsub_of,
    sender_name,
    take,
    topics,
)

pytestmark = pytest.mark.interop

SIZES = (1, 256, 70_000, GO_FRAME_BYTES - 1024)


@pytest.fixture
def start_kubo(tmp_path):
    program = kubo_program()  # Any download must come before the namespace.
    with loopback_alone():
        yield lambda **options: running_kubo(program, tmp_path / "kubo", **options)


async def link(node, kubo, dialler="node"):
    if dialler == "node":
        await node.connect(kubo.address)
    else:
        await kubo.call("swarm/connect", arg=node.libp2p_address)


async def kubo_knows(kubo, *subscribers):
    async def agrees():
        return await kubo.subscribers("chat") == set(subscribers)

    await eventually(agrees)


async def next_message(subscription):
    (event,) = await take(subscription)
    return event.sender, event.data


@pytest.mark.parametrize(("dialler", "key"), [("node", "ed25519"), ("kubo", "rsa")])
async def test_signed_messages_cross_both_ways_on_one_connection(start_kubo, nodes, dialler, key):
    node, dice = await nodes.start(libp2p=LOOPBACK), random.Random(1)
    async with start_kubo(key=key) as kubo, kubo.subscribe("chat") as kubo_hears:
        async with node.subscribe("chat") as chat:
            await link(node, kubo, dialler)
            await kubo_knows(kubo, peer_id(node))
            await meshed(node)
            wire = pubsub_of(node).rpc.wires[kubo.id]
            assert wire.channel.protocol == "/meshsub/1.2.0"
            # One at a time, since kubo drops most of a burst.
            for size in SIZES:
                ours, theirs = dice.randbytes(size), dice.randbytes(size)
                assert await node.broadcast("chat", ours) == 1
                assert await kubo_hears() == (peer_id(node), ours)
                assert await next_message(chat) == (node.id, ours)
                await kubo.publish("chat", theirs)
                assert await next_message(chat) == (sender_name(kubo), theirs)
                assert await kubo_hears() == (kubo.id, theirs)

            # Go would end the stream on this one.
            assert await node.broadcast("chat", bytes(GO_FRAME_BYTES)) == 0
            await node.broadcast("chat", "after")
            assert await kubo_hears() == (peer_id(node), b"after")
        await kubo_knows(kubo)

        (seen,) = await kubo.call("id", arg=peer_id(node))
        assert seen["AgentVersion"] == "ebt-node" and "/meshsub/1.2.0" in seen["Protocols"]
        assert node.libp2p_address in seen["Addresses"]
        _, pong, _ = await kubo.call("ping", arg=peer_id(node), count=1)
        assert pong["Success"] and pong["Time"] > 0

        connection = services_of(node).manager.peers[kubo.id].connection
        said = await connection.identify()
        assert said.agent.startswith("kubo/")
        assert list(map(str, said.record.addresses)) == [kubo.address]
        assert await connection.ping() > 0
        assert pubsub_of(node).rpc.wires[kubo.id] is wire


async def test_gossip_alone_carries_messages_both_ways_through_kubo(start_kubo, nodes, monkeypatch):
    grafted, decode = set(), Wire.decode

    def watch(wire, decoder, packets):
        rpcs = decode(wire, decoder, packets)
        grafted.update(wire for rpc in rpcs if rpc.control and rpc.control.graft)
        return rpcs

    monkeypatch.setattr(Wire, "decode", watch)
    node = await nodes.start(libp2p=LOOPBACK, settings=topics(gossipsub=NO_MESH))
    beyond = await nodes.start(libp2p=LOOPBACK)
    async with (
        start_kubo() as kubo,
        kubo.subscribe("chat"),
        node.subscribe("chat") as near,
        beyond.subscribe("chat") as far,
    ):
        for one in (node, beyond):
            await link(one, kubo, "kubo")  # A full mesh refuses only peers that dialled us.
        await kubo_knows(kubo, peer_id(node), peer_id(beyond))
        await meshed(beyond)
        await eventually(lambda: pubsub_of(node).rpc.wires[kubo.id] in grafted)
        # This follows our PRUNE, so once it has arrived, kubo pushes us nothing either.
        assert await node.broadcast("chat", "outwards") == 0
        assert await next_message(far) == await next_message(near) == (node.id, b"outwards")
        await beyond.broadcast("chat", "inwards")
        assert await next_message(near) == (beyond.id, b"inwards")
