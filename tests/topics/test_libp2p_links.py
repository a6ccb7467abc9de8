"""A node's libp2p connections, with other nodes and with scripted peers."""

import asyncio
import logging
from dataclasses import replace

import pytest
from nacl.signing import SigningKey

from ebt_node import InvalidInputError, NetworkError, Node, NotFoundError
from ebt_node.netproto.libp2p.keys import format_peer_id, peer_id_from_ed25519
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.pubsub import (
    MAX_DATA_BYTES,
    Control,
    IHave,
    IWant,
    Subscription,
    TopicMessage,
    js_id,
    spec_id,
)
from ebt_node.node.node import services_of
from ebt_node.node.pubsub import wires
from tests.support.nodes import eventually, sockets_to
from tests.support.topics import (
    LOOPBACK,
    NO_MESH,
    heard,
    links,
    meshed,
    peer_id,
    pubsub_of,
    scripted_peer,
    take,
    topics,
    until_topics,
)

CHAT = [Subscription("chat")]
GOSSIP_ONLY = NO_MESH | {"heartbeat": 0.02}


def connected(node):
    return set(services_of(node).manager.peers)


async def test_a_multiaddr_is_connected_listed_and_disconnected(nodes):
    ann, bob = await nodes.several(2, libp2p=LOOPBACK)
    for name in (peer_id(ann), ann.id, ann.libp2p_address):
        peer = await bob.connect(f' "{ann.libp2p_address}"\n')
        assert (peer.id, peer.protocol, peer.connected) == (peer_id(ann), "libp2p", True)
        assert [peer.address for peer in await bob.peers()] == [ann.libp2p_address]
        assert (await bob.status()).peers == 1
        assert (await bob.explain(ann.id)).peers == []
        async with ann.subscribe("chat") as chat:
            await bob.broadcast("chat", "hi", min_peers=1)
            assert [event.sender for event in await take(chat)] == [bob.id]
        await bob.disconnect(name)
        await eventually(lambda: not connected(ann))
        assert await bob.peers() == []
    with pytest.raises(NotFoundError, match="neither connected"):
        await bob.disconnect(peer_id(ann))


async def test_a_peer_on_both_transports_delivers_once(nodes):
    ann, bob = await nodes.several(2, libp2p=LOOPBACK)
    await bob.connect(ann.address)
    await bob.connect(ann.libp2p_address)
    async with ann.subscribe("chat") as chat:
        for text in ("one", "two"):
            await bob.broadcast("chat", text, min_peers=2)
        assert await heard(chat, 2) == [b"one", b"two"]
    await bob.disconnect(ann.id)
    assert await bob.peers() == []


async def test_a_libp2p_peer_is_dialled_again_after_either_restarts(nodes):
    ann = await nodes.start("ann", libp2p=LOOPBACK)
    address, place = ann.libp2p_address, f"127.0.0.1:{Multiaddr.parse(ann.libp2p_address).port}"
    bob = await nodes.start("bob", connect=address)
    await eventually(lambda: connected(ann))
    await nodes.stop(ann)
    await eventually(lambda: services_of(bob).dial_scheduler.errors)
    (peer,) = await bob.peers()
    assert (peer.address, peer.connected, "refused" in peer.error) == (address, False, True)
    ann = await nodes.start("ann", libp2p=place)
    await eventually(lambda: connected(bob))
    await nodes.stop(bob)
    async with Node(nodes.folder / "bob", readonly=True) as reader:
        assert [peer.address for peer in await reader.peers()] == [address]
    bob = await nodes.start("bob")
    await eventually(lambda: connected(bob) == {peer_id(ann)})


async def test_dials_that_cross_leave_one_connection(nodes):
    ann, bob = await nodes.several(2, libp2p=LOOPBACK)
    await asyncio.gather(ann.connect(bob.libp2p_address), bob.connect(ann.libp2p_address))
    await eventually(lambda: len(sockets_to(ann.libp2p_address, bob.libp2p_address)) == 1)
    async with ann.subscribe("chat") as chat:
        await bob.broadcast("chat", "hi", min_peers=1)
        assert await heard(chat) == [b"hi"]


async def test_a_block_cuts_a_libp2p_link_both_ways_until_it_is_lifted(nodes):
    ann, bob = await nodes.several(2, libp2p=LOOPBACK)
    await bob.connect(ann.libp2p_address)
    await ann.block(bob.id)
    await eventually(lambda: not connected(ann))
    await eventually(lambda: not connected(bob))
    with pytest.raises(NetworkError, match="you block it"):
        await ann.connect(bob.libp2p_address)
    with pytest.raises(NetworkError):
        await bob.connect(ann.libp2p_address)
    assert not connected(ann)
    await ann.unblock(bob.id)
    await eventually(lambda: connected(ann) == {peer_id(bob)})


async def test_the_allow_list_takes_feed_ids_and_peer_ids(nodes):
    by_feed, by_peer_id, stranger = await nodes.several(3, libp2p=LOOPBACK)
    ann = await nodes.start(libp2p=LOOPBACK, allow=[by_feed.id, peer_id(by_peer_id)])
    for friend in (by_feed, by_peer_id):
        await friend.connect(ann.libp2p_address)
    with pytest.raises(NetworkError):
        await stranger.connect(ann.libp2p_address)
    with pytest.raises(NetworkError, match="allow list"):
        await ann.connect(stranger.libp2p_address)
    assert connected(ann) == {peer_id(by_feed), peer_id(by_peer_id)}


async def test_a_bad_multiaddr_is_refused_with_its_cause_and_not_remembered(nodes):
    ann, bob = await nodes.several(2, libp2p=LOOPBACK)
    place = ann.libp2p_address.rpartition("/p2p/")[0]
    other = format_peer_id(peer_id_from_ed25519(bytes(SigningKey.generate().verify_key)))
    ssb_port = ann.address.split(":")[2].partition("~")[0]
    for address, error, cause in [
        (place, InvalidInputError, "add /p2p/ID"),
        (ann.libp2p_address[:-3], InvalidInputError, "mistyped or cut short"),
        (ann.libp2p_address.replace("tcp", "udp"), InvalidInputError, "only /tcp"),
        (bob.libp2p_address, InvalidInputError, "own address"),
        (f"{place}/p2p/{other}", NetworkError, peer_id(ann)),
    ]:
        with pytest.raises(error, match=cause):
            await bob.connect(address)
    hasty = await nodes.start(settings=topics(libp2p={"handshake_seconds": 0.1}))
    with pytest.raises(NetworkError, match="cannot connect"):
        await hasty.connect(f"/ip4/127.0.0.1/tcp/{ssb_port}/p2p/{peer_id(ann)}")
    with pytest.raises(InvalidInputError, match="only topics"):
        await bob.sync(ann.libp2p_address)
    with pytest.raises(NetworkError, match="libp2p="):
        _ = hasty.libp2p_address
    assert await bob.peers() == await hasty.peers() == []


async def test_bad_messages_and_frames_cost_only_themselves(nodes, caplog):
    caplog.set_level(logging.INFO, "ebt_node")
    lenient = {"default_topic": {"invalid_weight": 0}}
    node = await nodes.start(libp2p=LOOPBACK, settings=topics(scoring=lenient))
    async with (
        node.subscribe("chat") as chat,
        scripted_peer(node) as liar,
        scripted_peer(node) as witness,
    ):
        witness.send(subscriptions=CHAT)
        await meshed(node)
        good = liar.signer.sign("chat", b"good")
        forged = replace(good, data=b"forged", raw=None)
        liar.send(TopicMessage("chat", b"unsigned"), forged)
        liar.send(replace(good, data=bytes(MAX_DATA_BYTES + 1), raw=None))
        liar.channel.send([b"\xff\xff"])
        await eventually(lambda: "bad signature" in caplog.text and "is skipped" in caplog.text)
        liar.send(good)
        assert await heard(chat) == [b"good"]
        relayed = await witness.hear(lambda rpc: rpc.messages)
        assert [message.raw for message in relayed.messages] == [good.raw]
        assert "is unsigned" in caplog.text
        assert not liar.connection.closed


async def test_a_forger_is_pruned_and_then_ignored(nodes):
    node = await nodes.start(libp2p=LOOPBACK, settings=topics(gossipsub={"heartbeat": 0.02}))
    async with node.subscribe("chat"), scripted_peer(node) as liar:
        liar.send(subscriptions=CHAT)
        await meshed(node)
        liar.send(*(replace(liar.signer.sign("chat", b""), data=b"x", raw=None) for _ in range(99)))
        await liar.hear(lambda rpc: rpc.control and rpc.control.prune)
        assert await node.broadcast("chat", "not for it") == 0


async def test_a_peer_with_no_pubsub_stays_connected_and_is_listed_with_the_cause(nodes):
    node = await nodes.start(libp2p=LOOPBACK)
    async with scripted_peer(node, pubsub=False) as mute:
        await eventually(
            lambda: any(peer.error for peer in services_of(node).manager.peers.values())
        )
        (peer,) = await node.peers()
        assert (peer.connected, peer.error.startswith("no topics")) == (True, True)
        await mute.connection.ping()


async def test_a_peer_that_reads_nothing_holds_up_no_sender_and_little_memory(nodes, monkeypatch):
    monkeypatch.setattr(wires, "PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(wires, "MAX_QUEUED_BYTES", 1 << 20)
    node = await nodes.start(libp2p=LOOPBACK)
    async with scripted_peer(node) as deaf:
        deaf.send(subscriptions=CHAT)
        counts = [await node.broadcast("chat", bytes(100_000), min_peers=1) for _ in range(60)]
        assert (counts[0], counts[-1]) == (1, 0)
        assert pubsub_of(node).counters.unsent == counts.count(0)
        assert pubsub_of(node).rpc.wires[deaf.id].channel.queued_bytes < 2 << 20


@pytest.mark.parametrize("message_id", [spec_id, js_id])
async def test_a_peer_is_answered_in_the_ids_that_it_uses(nodes, message_id):
    node = await nodes.start(libp2p=LOOPBACK, settings=topics(gossipsub=GOSSIP_ONLY))
    async with node.subscribe("chat") as chat, scripted_peer(node) as peer:
        theirs = peer.signer.sign("chat", b"theirs")
        peer.send(subscriptions=CHAT, control=Control([IHave("chat", [message_id(theirs)])]))
        asked = await peer.hear(lambda rpc: rpc.control and rpc.control.iwant)
        assert asked.control.iwant == (IWant((message_id(theirs),)),)
        peer.send(theirs)
        assert await heard(chat) == [b"theirs"]
        await node.broadcast("chat", "ours")

        def news(rpc):
            notes = rpc.control.ihave if rpc.control else ()
            return [id for note in notes for id in note.ids if id != message_id(theirs)]

        ids = news(await peer.hear(news))
        peer.send(control=Control(iwant=[IWant(ids)]))
        (ours,) = (await peer.hear(lambda rpc: rpc.messages)).messages
        assert (ours.data, [message_id(ours)]) == (b"ours", ids)


@pytest.mark.parametrize("place", ["address", "libp2p_address"])
async def test_direct_peers_are_dialled_and_get_everything_outside_the_mesh(nodes, place):
    ann = await nodes.start(libp2p=LOOPBACK, settings=topics(gossipsub=GOSSIP_ONLY))
    table = topics(gossipsub=GOSSIP_ONLY | {"d_lazy": 0}, direct=[getattr(ann, place)])
    bob = await nodes.start(settings=table)
    async with ann.subscribe("chat") as chat:
        assert await bob.broadcast("chat", "direct", min_peers=1) == 1
        assert await heard(chat) == [b"direct"]


@pytest.mark.parametrize("place", ["address", "libp2p_address"])
async def test_a_trusted_peer_with_a_full_mesh_leads_us_to_others(nodes, place):
    full = await nodes.start(libp2p=LOOPBACK, settings=topics(gossipsub=GOSSIP_ONLY, relay="chat"))
    known, trusting, wary = await nodes.several(3, libp2p=LOOPBACK)
    for node in (known, trusting, wary):
        await node.connect(getattr(full, place))
        await until_topics(node, lambda node=node: pubsub_of(node).rpc.wires)
    trusting.rate_peer(full.id, 20)
    async with known.subscribe("chat"):
        await until_topics(full, lambda: links(full)[1])
        await until_topics(known, lambda: links(known)[1])
        async with wary.subscribe("chat"):
            await until_topics(wary, lambda: links(wary)[1])
            assert len(await wary.peers()) == 1
        async with trusting.subscribe("chat"):
            name = known.id if place == "address" else peer_id(known)
            await until_topics(trusting, lambda: name in links(trusting)[0])


async def test_peers_learn_a_real_address_from_a_node_that_gives_out_a_wildcard(nodes):
    node = await nodes.start(libp2p=LOOPBACK, external="0.0.0.0")
    port = Multiaddr.parse(node.libp2p_address).port
    async with scripted_peer(node) as peer:
        told = await peer.connection.identify()
        assert [(address.host, address.port) for address in told.record.addresses] == [
            ("127.0.0.1", port)
        ]
