"""What an SSB peer sends on the streams for topics and swarms can harm no other part of a node."""

from dataclasses import fields, replace
from random import Random
from typing import get_args

import pytest

from ebt_node.membership.protocol import SWARM
from ebt_node.netproto.episub import frames
from ebt_node.netproto.episub.codec import encode_frame
from ebt_node.netproto.libp2p.rpc import encode_rpc
from ebt_node.netproto.libp2p.signing import Signer
from ebt_node.netproto.pubsub import Rpc, TopicMessage
from ebt_node.node.node import services_of
from tests.support.nodes import eventually
from tests.support.topics import heard, meshed, pubsub_of


def random_frame(random, group):
    """Well formed and senseless. Every address in it is of a node of this test."""

    def some(make):
        return tuple(make() for _ in range(random.randrange(4)))

    def peer():
        return random.choice([*(node.id for node in group), "nobody"])

    def address():
        return random.choice([*(node.address for node in group), None, "net:"])

    def topic():
        return random.choice([SWARM, "noise", "other"])

    def contact():
        return frames.Contact(peer(), address())

    makers = {
        "topic": topic,
        "address": address,
        "source": peer,
        "intent": lambda: random.choice(list(frames.Intent)),
        "messages": lambda: some(lambda: TopicMessage(topic(), b"", random.randbytes(3))),
        "summaries": lambda: some(lambda: (random.randbytes(1), 1)),
        "ids": lambda: some(lambda: random.randbytes(1)),
        "contacts": lambda: some(contact),
        **dict.fromkeys(("joined", "left"), lambda: some(topic)),
        **dict.fromkeys(("path", "peers"), lambda: some(peer)),
        **dict.fromkeys(("joiner", "origin"), contact),
    }
    kind = random.choice(get_args(frames.Frame))
    return kind(*(makers.get(f.name, lambda: random.randrange(4))() for f in fields(kind)))


@pytest.mark.parametrize("seed", range(3))
async def test_senseless_and_damaged_frames_leave_the_node_working(nodes, seed):
    random = Random(seed)
    ann = await nodes.start(router="episub")
    unruly, bystander = await nodes.several(2, router="episub", join=ann.address)
    async with ann.subscribe("noise"), ann.subscribe("chat") as chat:
        await eventually(lambda: ann.id in pubsub_of(unruly).swarm.neighbours())
        await unruly.broadcast("chat", "before", min_peers=1)
        wires = pubsub_of(unruly).swarm.wires[ann.id], pubsub_of(unruly).drivers[-1].wires[ann.id]
        for _ in range(1000):
            (packet,) = encode_frame(random_frame(random, (ann, unruly, bystander)))
            # Cut short, and never altered, so that no address leads anywhere else.
            random.choice(wires).send([packet[: random.choice([None, None, 1, -1])]])
        await unruly.broadcast("chat", "after", min_peers=1)
        assert await heard(chat, 2) == [b"before", b"after"]


@pytest.mark.parametrize("router", ["gossipsub", "floodsub", "randomsub", "episub"])
async def test_a_forgery_is_not_passed_on_and_does_not_shut_out_the_original(nodes, router):
    bob = await nodes.start(router=router)
    liar, cat = await nodes.several(2, router=router, listen=None, connect=bob.address)
    async with bob.subscribe("chat"), cat.subscribe("chat") as chat:
        await meshed(bob)
        await liar.broadcast("chat", "before", min_peers=1)
        original = Signer(services_of(liar).opened.identity.signing_key, 1 << 62).sign(
            "chat", b"original"
        )
        forged = replace(original, data=b"forged", raw=None)
        for number, message in enumerate((TopicMessage("chat", b"unsigned"), forged, original)):
            await eventually(lambda number=number: pubsub_of(bob).counters.refused == number)
            gossip, rpc = frames.Gossip("chat", [message], 1), Rpc(messages=[message])
            packets = encode_frame(gossip) if router == "episub" else [encode_rpc(rpc)]
            pubsub_of(liar).drivers[-1].wires[bob.id].send(packets)
        assert await heard(chat, 2) == [b"before", b"original"]
        assert pubsub_of(cat).counters.refused == 0
