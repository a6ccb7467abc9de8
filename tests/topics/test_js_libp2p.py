"""A live node with the real js-libp2p peer, and with the JavaScript SSB peer."""

import asyncio

import pytest

from ebt_node.netproto.libp2p.keys import key_name, parse_peer_id
from ebt_node.node.pubsub.wires import Wire
from tests.support.libp2p_peer import libp2p_peer
from tests.support.nodes import PATIENCE_SECONDS, holds, post
from tests.support.ssb_peer import SsbPeer
from tests.support.topics import (
    LOOPBACK,
    NO_MESH,
    heard,
    links,
    meshed,
    peer_id,
    pubsub_of,
    sender_name,
    take,
    topics,
    until_topics,
)

pytestmark = pytest.mark.interop

PATIENT = {"topic": "chat", "timeout_ms": PATIENCE_SECONDS * 1000}


async def link(node, js, dialler="node"):
    await js.call("subscribe", topic="chat")
    if dialler == "node":
        await node.connect(js.address)
    else:
        await js.call("connect", address=node.libp2p_address)


async def js_knows(js, count=1):
    assert not (await js.call("subscribers", count=count, **PATIENT))["timed_out"]


async def js_hears(js, count=1):
    answer = await js.call("wait", count=count, **PATIENT)
    return list(zip(answer["senders"], answer["texts"], strict=True))


@pytest.mark.parametrize(
    ("ours", "theirs", "dialler"),
    [
        ("gossipsub", "gossipsub", "node"),
        ("gossipsub", "gossipsub", "js"),
        ("floodsub", "floodsub", "node"),
        ("floodsub", "floodsub", "js"),
        ("gossipsub", "floodsub", "js"),
        ("floodsub", "gossipsub", "node"),
        ("episub", "gossipsub", "js"),
    ],
)
async def test_messages_cross_both_ways_and_are_relayed(nodes, ours, theirs, dialler):
    node = await nodes.start(libp2p=LOOPBACK, router=ours)
    async with (
        node.subscribe("chat") as chat,
        libp2p_peer(router=theirs) as left,
        libp2p_peer(router=theirs) as right,
    ):
        for js in (left, right):
            await link(node, js, dialler)
            await js_knows(js)
        await meshed(node, 2)
        await node.broadcast("chat", "from python")
        assert await js_hears(left) == await js_hears(right) == [(peer_id(node), "from python")]
        await take(chat)
        for source, sink in ((left, right), (right, left)):
            await source.call("publish", topic="chat", text="from js")
            assert [(e.sender, e.data) for e in await take(chat)] == [
                (sender_name(source), b"from js")
            ]
            assert await js_hears(sink) == [(source.id, "from js")]
        listed = {peer.id: (peer.protocol, peer.received) for peer in await node.peers()}
        assert listed == dict.fromkeys((left.id, right.id), ("libp2p", 1))


@pytest.mark.parametrize("version", ["1.0", "1.1"])
async def test_older_versions_of_gossipsub_are_agreed(nodes, version):
    node = await nodes.start(libp2p=LOOPBACK, settings=topics(gossipsub={"version": version}))
    async with node.subscribe("chat") as chat, libp2p_peer() as js:
        await link(node, js)
        assert pubsub_of(node).rpc.wires[js.id].channel.protocol == f"/meshsub/{version}.0"
        await meshed(node)
        await node.broadcast("chat", "old")
        assert await js_hears(js) == [(peer_id(node), "old")]
        await js.call("publish", topic="chat", text="too")
        assert await heard(chat, 2) == [b"old", b"too"]


async def test_unsigned_messages_cross_under_strict_no_sign(nodes):
    node = await nodes.start(settings=topics(signing="StrictNoSign"))
    async with node.subscribe("chat") as chat, libp2p_peer(policy="StrictNoSign") as js:
        await link(node, js)
        await js_knows(js)
        await meshed(node)  # Until its own stream is open, js-libp2p drops what it publishes.
        await js.call("publish", topic="chat", text="nobody's")
        assert [(e.sender, e.data) for e in await take(chat)] == [(None, b"nobody's")]
        await node.broadcast("chat", "anonymous", min_peers=1)
        assert await js_hears(js) == [(None, "anonymous")]


@pytest.mark.parametrize(
    ("ours", "theirs"), [("auto", "stock"), ("auto", "spec"), ("js", "stock"), ("spec", "spec")]
)
async def test_gossip_alone_carries_messages_both_ways_with_no_penalty(
    nodes, monkeypatch, ours, theirs
):
    asked, decode = [], Wire.decode

    def watch(wire, decoder, packets):
        rpcs = decode(wire, decoder, packets)
        asked.extend(note for rpc in rpcs if rpc.control for note in rpc.control.iwant)
        return rpcs

    monkeypatch.setattr(Wire, "decode", watch)
    node = await nodes.start(libp2p=LOOPBACK, settings=topics(gossipsub=NO_MESH, message_id=ours))
    # js-libp2p pushes its own messages to everyone, so the ones for us come from behind it.
    author = await nodes.start()
    async with node.subscribe("chat") as chat, libp2p_peer(message_id=theirs) as js:
        await link(node, js, "js")
        await author.connect(js.address)
        await js_knows(js)
        await until_topics(node, lambda: links(node) == (set(), {js.id}))
        await node.broadcast("chat", "first")
        assert await js_hears(js) == [(peer_id(node), "first")]
        while peer_id(node) in (await js.call("mesh", topic="chat"))["peers"]:
            await asyncio.sleep(0.05)
        await author.broadcast("chat", "to python", min_peers=1)
        assert await heard(chat, 2) == [b"first", b"to python"]
        asked.clear()
        assert await node.broadcast("chat", "to js") == 0
        assert [text for _, text in await js_hears(js, 2)] == ["to python", "to js"]
        assert asked
        # A broken promise would show only after 3 s and a heartbeat.
        assert (await js.call("wait", topic="chat", timeout_ms=4500))["timed_out"]
        assert (await js.call("score", peer=peer_id(node)))["score"] >= 0
        assert pubsub_of(node).rpc.router.score(js.id) >= 0


async def test_a_burst_each_way_loses_nothing_and_leaves_us_in_the_mesh(nodes):
    node = await nodes.start(libp2p=LOOPBACK)
    async with node.subscribe("chat") as chat, libp2p_peer() as js:
        await link(node, js)
        await js.call("mesh", count=1, **PATIENT)
        await js.call("publish_many", topic="chat", count=1000, size=2000)
        assert len(set(await heard(chat, 1000))) == 1000
        for number in range(1000):
            await node.broadcast("chat", f"{number:2000}")
        assert len(set(await js_hears(js, 1000))) == 1000
        assert (await js.call("mesh", topic="chat"))["peers"] == [peer_id(node)]
        assert (await js.call("score", peer=peer_id(node)))["score"] >= 0


@pytest.mark.parametrize(
    ("router", "key"), [("gossipsub", "Ed25519"), ("gossipsub", "RSA"), ("episub", "secp256k1")]
)
async def test_a_bridge_carries_signed_messages_between_libp2p_and_ssb(nodes, router, key):
    bridge = await nodes.start(libp2p=LOOPBACK, router=router, settings=topics(relay=["chat"]))
    inland = await nodes.start(router=router, connect=bridge.address)
    async with inland.subscribe("chat") as chat, libp2p_peer(key=key) as js:
        await link(bridge, js, "js")
        await js_knows(js)
        await asyncio.gather(meshed(bridge, 2), meshed(inland))
        await js.call("publish", topic="chat", text="inwards")
        assert [(e.sender, e.data) for e in await take(chat)] == [(sender_name(js), b"inwards")]
        await inland.broadcast("chat", "outwards")
        ((author, text),) = await js_hears(js)
        assert (key_name(parse_peer_id(author)), text) == (inland.id, "outwards")
        assert [peer.id for peer in await inland.peers()] == [bridge.id]


@pytest.mark.parametrize("dialler", ["node", "js"])
async def test_a_javascript_ssb_peer_replicates_on_undisturbed(nodes, tmp_path, capfd, dialler):
    async with SsbPeer(tmp_path / "js") as js:
        node = await nodes.start(router="episub", join=js.address if dialler == "node" else None)
        await node.request(js.id)
        await js.call("request", feed=js.id)
        await js.call("publish", content=post())
        async with node.subscribe("chat"):
            if dialler == "node":
                await node.connect(js.address)
            else:
                await js.call("connect", address=node.address)
            await holds(node, js.id, 1)
            assert await node.broadcast("chat", "for nobody") == 0
            await js.call("publish", content=post())
            await holds(node, js.id, 2)
    assert "ebtNode.topics" not in capfd.readouterr().err
