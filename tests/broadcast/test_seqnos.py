"""Kubo ignores a message unless its seqno is above its author's last."""

from ebt_node.netproto.pubsub import Subscription
from tests.support.topics import LOOPBACK, scripted_peer


async def test_seqnos_keep_rising_across_a_restart(nodes):
    seqnos = []
    for _ in range(2):
        ann = await nodes.start("ann", libp2p=LOOPBACK)
        async with scripted_peer(ann) as peer:
            peer.send(subscriptions=[Subscription("chat")])
            for _ in range(30):
                await ann.broadcast("chat", b"hi", min_peers=1)
                rpc = await peer.hear(lambda rpc: rpc.messages)
                seqnos += [int.from_bytes(message.seqno) for message in rpc.messages]
        await nodes.stop(ann)
    assert len(seqnos) == 60
    assert seqnos == sorted(set(seqnos))
