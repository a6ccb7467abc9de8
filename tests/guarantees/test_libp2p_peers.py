"""Go and Rust peers can read what we send, and a private node is private on its libp2p port."""

import asyncio
import base64
import signal
from contextlib import AsyncExitStack

import pytest

from ebt_node import NetworkError
from ebt_node.netproto.pubsub import Control, IWant, Prune, Subscription
from tests.support.commands import eventually
from tests.support.nodes import PATIENCE_SECONDS
from tests.support.strict_peer import GO, RUST, strict_peer
from tests.support.topics import LOOPBACK, heard, topics

CHAT = [Subscription("chat")]
CAPS = base64.b64encode(b"p" * 32).decode()
NO_MESH = {"d": 0, "d_low": 0, "d_high": 0, "d_score": 0, "d_out": 0}


def peer_id(address):
    return address.rpartition("/")[2]


async def gather(peer, count, found_in):
    """The first `count` things that `found_in` finds in the RPCs that the peer hears."""
    found = {}
    while len(found) < count:
        rpc = await peer.hear(lambda rpc: peer.refused_frames or found_in(rpc))
        assert not peer.refused_frames
        found |= dict.fromkeys(found_in(rpc))
    return list(found)


def announced(rpc):
    return [id for note in rpc.control.ihave for id in note.ids] if rpc.control else []


@pytest.mark.parametrize(
    ("signing", "size"), [("StrictSign", 200), ("StrictNoSign", 2)], ids=["large", "many"]
)
async def test_announcements_and_batches_fit_a_rust_peer(nodes, signing, size):
    gossipsub = NO_MESH | {"flood_publish": False, "heartbeat": 0.2, "cache_windows": 500}
    settings = topics(signing=signing, gossipsub=gossipsub | {"gossip_windows": 500})
    node = await nodes.start(libp2p=LOOPBACK, settings=settings)
    sent = [number.to_bytes(size) for number in range(600)]
    async with node.subscribe("chat"), strict_peer(node) as rust:
        for data in sent:
            await node.broadcast("chat", data)
        rust.send(subscriptions=CHAT, control=Control(prune=[Prune("chat")]))
        rust.send(control=Control(iwant=[IWant(await gather(rust, len(sent), announced))]))
        got = await gather(rust, len(sent), lambda rpc: [one.data for one in rpc.messages])
    assert sorted(got) == sent


async def test_a_long_list_of_subscriptions_fits_a_rust_peer(nodes):
    names = [f"{number:0200}" for number in range(200)]
    node = await nodes.start(libp2p=LOOPBACK, settings=topics(relay=names))
    async with strict_peer(node) as rust:
        assert await gather(rust, 200, lambda rpc: [s.topic for s in rpc.subscriptions]) == names


async def test_a_message_that_go_cannot_read_is_neither_sent_nor_counted(nodes):
    node, other = await nodes.several(2, libp2p=LOOPBACK)
    async with strict_peer(node, GO) as go, other.subscribe("chat") as chat:
        go.send(subscriptions=CHAT)
        await other.connect(node.libp2p_address)
        sending = node.broadcast("chat", bytes(1_000_000), min_peers=2)
        assert (await asyncio.gather(sending, go.hear(lambda rpc: rpc.messages)))[0] == 2
        await heard(chat)
        assert await node.broadcast("chat", bytes(1 << 20)) == 1
        assert await heard(chat) == [bytes(1 << 20)]


async def test_a_peer_that_chokes_on_a_large_message_gets_the_small_ones_after_it(nodes):
    node = await nodes.start(libp2p=LOOPBACK)
    async with node.subscribe("chat"), strict_peer(node, RUST) as rust:
        rust.send(subscriptions=CHAT)
        await node.broadcast("chat", bytes(100_000), min_peers=1)
        await rust.hear(lambda rpc: rust.refused_frames)
        assert await node.broadcast("chat", bytes(100_000)) == 0
        assert await node.broadcast("chat", "small") == 1
        assert (await rust.hear(lambda rpc: rpc.messages)).messages[0].data == b"small"


@pytest.mark.parametrize("how", ["close", "reset"])
async def test_a_stream_that_the_peer_ends_is_opened_again_four_times(nodes, how):
    node = await nodes.start(libp2p=LOOPBACK)
    async with node.subscribe("chat") as chat, strict_peer(node) as peer:
        peer.send(subscriptions=CHAT)
        for _ in range(5):
            assert (await peer.hear(lambda rpc: True)).subscriptions == tuple(CHAT)
            await peer.hear(lambda rpc: rpc.control and rpc.control.graft)
            assert await node.broadcast("chat", "out") == 1
            await peer.hear(lambda rpc: rpc.messages)
            peer.send(peer.signer.sign("chat", b"in"))
            assert await heard(chat, 2) == [b"out", b"in"]
            peer.end_stream(how)
        await asyncio.wait_for(peer.socket.released.wait(), PATIENCE_SECONDS)


async def test_a_private_node_refuses_strangers_on_libp2p_and_says_why(nodes, caplog):
    private = await nodes.start(caps=CAPS, libp2p=LOOPBACK)
    stranger = await nodes.start(libp2p=LOOPBACK)
    with pytest.raises(NetworkError, match="refuses us"):
        await stranger.connect(private.libp2p_address)
    assert await private.peers() == []
    (line,) = [line for line in caplog.messages if "private network" in line]
    assert peer_id(stranger.libp2p_address) in line and "`allow`" in line
    assert any("no libp2p peer can dial in" in text for text in (await private.status()).warnings)


async def test_a_private_node_admits_its_allow_list_on_libp2p(nodes):
    friend, stranger = await nodes.several(2)
    private = await nodes.start(caps=CAPS, libp2p=LOOPBACK, allow=[friend.id])
    assert (await friend.connect(private.libp2p_address)).connected
    with pytest.raises(NetworkError):
        await stranger.connect(private.libp2p_address)
    assert (await private.status()).warnings == []


async def test_a_private_node_dials_its_owners_address_and_none_that_a_peer_suggests(nodes):
    full = await nodes.start(libp2p=LOOPBACK, settings=topics(gossipsub=NO_MESH, relay="chat"))
    suggested = await nodes.start(libp2p=LOOPBACK)
    private, public = await nodes.start(caps=CAPS), await nodes.start()
    async with AsyncExitStack() as stack, asyncio.timeout(PATIENCE_SECONDS):
        # The public node comes last. Once it has followed its suggestion, the other had its chance.
        for count, node in enumerate((suggested, private, public), 1):
            await node.connect(full.libp2p_address)
            node.rate_peer(full.id, 20 * (node is not suggested))
            await stack.enter_async_context(node.subscribe("chat"))
            await full.broadcast("chat", "hi", min_peers=count)
        await public.broadcast("chat", "hi", min_peers=2)
        assert [peer.id for peer in await private.peers()] == [peer_id(full.libp2p_address)]


@pytest.mark.slow
@pytest.mark.parametrize("left", ["allow = []", ""], ids=["empty list", "no list"])
def test_a_libp2p_peer_that_is_taken_off_the_allow_list_is_hung_up_on(homes, left):
    ann, bob = homes("ann"), homes("bob")
    ann.run("whoami")
    config = ann.path / "config.toml"
    config.write_text(f'caps = "{CAPS}"\nallow = ["{bob.id}"]')
    served = ann.serve("--libp2p", LOOPBACK)
    bob.serve("--connect", served.ready["libp2p"])
    eventually(lambda: ann.json("peers"))
    config.write_text(f'caps = "{CAPS}"\n{left}')
    served.process.send_signal(signal.SIGHUP)
    eventually(lambda: "refused the libp2p peer" in served.log)
    assert ann.json("peers") == []
