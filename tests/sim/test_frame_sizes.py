"""The model's size of each frame, beside what a real connection sends for the real one."""

import asyncio
from typing import get_args

import pytest

from ebt_node.netproto import pubsub
from ebt_node.netproto.episub import frames
from ebt_node.netproto.episub.codec import encode_frame
from ebt_node.netproto.episub.frames import Contact
from ebt_node.netproto.libp2p.identify import seal_record
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.rpc import encode_rpc
from ebt_node.netproto.libp2p.signing import Signer
from ebt_node.netproto.pubsub import Control, PeerInfo, Rpc, TopicMessage, spec_id
from ebt_node.netproto.ssb.address import Address
from ebt_node.node.pubsub.wires import SsbChannel
from ebt_node.sim.frame_sizes import frame_bytes
from ebt_node.sim.routing import peer_id_of
from ebt_node.sim.swarm import contact_of
from tests.support.libp2p_wire import ANN, BOB, BOB_ID, dialling, listening
from tests.support.ssb_wire import Server

pytestmark = pytest.mark.timeout(30)
# Past one box, and past several yamux frames, but within a stream's first window.
SIZES = (0, 256, 5000, 200_000)
NOW = 1_700_000_000 * 10**9


class Simulated:
    id, contact, info = b"m7", contact_of(7), PeerInfo(peer_id_of(7))

    @staticmethod
    def message(size):
        return TopicMessage("topic", bytes(size), seqno=b"m7")


class Real:
    signer = Signer(ANN, NOW)
    address = Address("198.51.100.7", 8008, bytes(BOB.verify_key))
    id, contact = spec_id(signer.sign("topic", b"")), Contact(address.id, str(address))
    info = PeerInfo(BOB_ID, seal_record(BOB, [Multiaddr.of(address.host, 4001)], NOW))

    @staticmethod
    def message(size):
        return Real.signer.sign("topic", bytes(size))


def rpcs(world):
    ids = [world.id] * 3
    return [
        *(Rpc(messages=[world.message(size)]) for size in SIZES),
        Rpc([pubsub.Subscription("topic")]),
        Rpc(control=Control(ihave=[pubsub.IHave("topic", ids)])),
        Rpc(control=Control(ihave=[pubsub.IHave("topic", ids * 100)])),
        Rpc(control=Control(idontwant=[pubsub.IDontWant(ids)])),
        Rpc(control=Control(prune=[pubsub.Prune("topic")])),
        Rpc(control=Control(prune=[pubsub.Prune("topic", [world.info] * 16, 60)])),
        Rpc((), [world.message(9)] * 2, Control((), [pubsub.IWant(ids)], [pubsub.Graft("topic")])),
    ]


def episub_frames(world):
    contact, (peer, address) = world.contact, world.contact
    return [
        *(frames.Gossip("topic", [world.message(size)], 3) for size in SIZES),
        frames.Gossip("topic", [world.message(600_000)] * 2, 200),  # Two packets.
        frames.Ping(3_000_000_000),
        frames.Pong(200),
        frames.GetTopics(),
        frames.Topics(address, ("topic",)),
        frames.Topics(None, (), ("topic",)),
        frames.GetNodes("topic", (peer,) * 2, 6, address),
        frames.Nodes("topic", (contact,) * 20, (peer,)),
        frames.Join("topic", contact, 6),
        frames.ForwardJoin("topic", Contact(peer, None), 0),
        frames.Neighbor("topic", frames.Intent.UPDATE, (peer,) * 7),
        frames.Disconnect("topic"),
        frames.Leave("topic", peer, 1),
        frames.Shuffle("topic", contact, (contact,) * 7, 3),
        frames.ShuffleReply("topic", (contact,) * 8),
        frames.IHave("topic", [(world.id, 4)] * 5),
        frames.Graft("topic", [world.id]),
        frames.Prune("topic"),
        frames.CatchUp("topic", 30_000),
    ]


async def bytes_sent(connection, channel, other_end, packets):
    before, received = connection.bytes_out, []
    channel.send(packets)
    while len(received) < len(packets):
        received += await other_end.receive()
    return connection.bytes_out - before


async def test_an_rpc_takes_the_bytes_that_yamux_and_noise_send():
    async with listening() as (address, accepted), dialling(address) as ann:
        bob = await accepted.get()
        ends = await asyncio.gather(ann.open_pubsub(), bob.open_pubsub())
        for sender, receiver in (ends[::-1], ends):  # The streams' set-up has ended after this.
            await bytes_sent(ann, sender, receiver, [b""])
        real = [await bytes_sent(ann, *ends, [encode_rpc(rpc)]) for rpc in rpcs(Real)]
    assert list(map(frame_bytes, rpcs(Simulated))) == real


async def test_an_episub_frame_takes_the_bytes_that_muxrpc_and_the_box_stream_send():
    streams = asyncio.Queue()

    async def answer(stream, arguments):
        streams.put_nowait(stream)
        await stream.wait_ended()

    async with Server(streams={"topics": answer}) as server:
        ann = await server.dial()
        ends = SsbChannel(ann, ann.open("topics")), await streams.get()
        real = [await bytes_sent(ann, *ends, encode_frame(one)) for one in episub_frames(Real)]
    assert list(map(frame_bytes, episub_frames(Simulated))) == real
    assert set(map(type, episub_frames(Real))) == set(get_args(frames.Frame))
