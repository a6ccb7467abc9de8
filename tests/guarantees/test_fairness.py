"""No peer can hold a feed back by sending it slowly, or take the others' share of the CPU."""

import asyncio
import itertools
import json
import time
from contextlib import asynccontextmanager

import pytest
from nacl.signing import SigningKey

from ebt_node.broadcast.gossipsub.router import Gossipsub
from ebt_node.netproto import cpu
from ebt_node.netproto.ebt import classic
from ebt_node.netproto.libp2p.channel import MAX_BATCH_FRAMES
from ebt_node.netproto.pubsub import Subscription
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_address
from ebt_node.netproto.ssb.muxrpc import BodyKind
from ebt_node.netproto.ssb.transport import dial
from tests.support.nodes import PATIENCE_SECONDS
from tests.support.signed import ANN, posts
from tests.support.strict_peer import strict_peer


@asynccontextmanager
async def stranger(node):
    connection = await dial(parse_address(node.address), SigningKey.generate(), MAIN_NETWORK)
    connection.start({}, {})
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            yield connection
    finally:
        connection.close()
        await connection.wait_closed()


@pytest.mark.slow
async def test_a_fast_peer_takes_a_feed_over_from_one_that_trickles_it(nodes, tmp_path):
    timeout, bodies = 0.5, [record.body for record in posts(1000)]
    (archive := tmp_path / "ann.ndjson").write_bytes(b"\n".join(bodies))
    (tmp_path / "bob").mkdir()
    (tmp_path / "bob" / "config.toml").write_text(f"[replication]\ntimeout = {timeout}\n")
    bob, cat = await nodes.start("bob"), await nodes.start()
    await cat.import_archive(archive)
    await bob.request(ANN.id)
    async with stranger(bob) as eve:
        stream = eve.open(classic.METHOD, classic.ARGUMENTS)
        stream.send_json({ANN.id: 2 * len(bodies) + 1})

        async def until_note(eager):
            while True:
                for packet in await stream.receive():
                    note = json.loads(packet.body).get(ANN.id)
                    if note is not None and (note % 2 == 0) == eager:
                        return

        await until_note(eager=True)
        await cat.connect(bob.address)
        dismissed, trickled = asyncio.create_task(until_note(eager=False)), 0
        while not dismissed.done():
            stream.send([bodies[trickled]], BodyKind.JSON)
            trickled += 1
            await asyncio.wait([dismissed], timeout=timeout / 4)
        await anext(bob.read(ANN.id, start=len(bodies), live=True))
    assert trickled < 100


@pytest.fixture
def costly_steps(monkeypatch):
    """Whatever a connection is charged for takes a millisecond."""
    readings = itertools.count()
    monkeypatch.setattr(time, "perf_counter", lambda: next(readings) / 1000)


async def test_a_call_overtakes_another_peers_flood_of_calls(nodes, costly_steps):
    node = await nodes.start()
    async with stranger(node) as eve, stranger(node) as ann:
        flood = [asyncio.create_task(eve.call("ebt.clock")) for _ in range(200)]
        await flood[0]
        assert await ann.call("whoami") == {"id": node.id}
        assert sum(call.done() for call in flood) < 100
        assert await asyncio.gather(*flood) == [{}] * 200


async def test_a_libp2p_peer_pays_for_the_routers_work_while_another_is_served(nodes, monkeypatch):
    """Each of its frames costs the router a second, and nothing else costs anything."""
    receive, handled, began = Gossipsub.receive, [], asyncio.Event()

    def costly_receive(router, peer, frame, now):
        handled.append(frame)
        began.set()
        receive(router, peer, frame, now)

    monkeypatch.setattr(Gossipsub, "receive", costly_receive)
    monkeypatch.setattr(time, "perf_counter", lambda: len(handled))
    monkeypatch.setattr(cpu, "ACTIVE_SECONDS", PATIENCE_SECONDS)
    node = await nodes.start(libp2p="127.0.0.1:0")
    async with stranger(node) as ann, strict_peer(node) as eve:
        await ann.call("whoami")
        for _ in range(10 * MAX_BATCH_FRAMES):
            eve.send(subscriptions=[Subscription("chat")])
        await began.wait()
        for _ in range(50):
            await ann.call("whoami")
        assert len(handled) <= MAX_BATCH_FRAMES
