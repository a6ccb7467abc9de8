"""We sign only what the Go, Rust and JavaScript programs all accept, and work with their peers."""

import asyncio
import json
import time
from itertools import pairwise

import pytest

from ebt_node import InvalidInputError
from tests.support.nodes import collect, post
from tests.support.other_programs import Scuttlego, Solar
from tests.support.signed import ANN, BOB, in_node, posts
from tests.support.ssb_wire import Server


def nested(levels):
    return {"type": "post", "a": json.loads("[" * (levels - 1) + "1" + "]" * (levels - 1))}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"type": "é" * 27}, "52 bytes"),
        ({"type": "éé"}, "3 to 52"),
        ({"type": "post", "Type": 5}, '"Type"'),
        ({"type": "post", "TYPE": "x"}, '"TYPE"'),
        (nested(20), "nested more than 19"),
    ],
)
async def test_content_that_would_stop_the_feed_elsewhere_is_not_signed(nodes, content, cause):
    ann = await nodes.start()
    with pytest.raises(InvalidInputError, match=cause):
        await ann.publish(content)
    assert await ann.clock() == {}


async def test_content_at_those_limits_is_signed(nodes):
    ann = await nodes.start()
    contents = [{"type": "é" * 26}, {"type": "post", "Type": "note"}, nested(19)]
    assert [message.content for message in await ann.publish_many(contents)] == contents


def test_the_timestamps_of_a_file_rise(homes):
    lines = "".join(json.dumps(post(number)) + "\n" for number in range(50))
    times = [
        m["value"]["timestamp"] for m in homes("ann").json("publish", "--file", "-", input=lines)
    ]
    assert [later > earlier for earlier, later in pairwise(times)] == [True] * 49


async def test_timestamps_rise_when_the_clock_steps_back(nodes, monkeypatch):
    ann, real = await nodes.start("ann"), time.time_ns
    first = await ann.publish(post())
    await nodes.stop(ann)
    monkeypatch.setattr(time, "time_ns", lambda: real() - 3600 * 10**9)
    ann = await nodes.start("ann")
    assert (await ann.publish(post())).timestamp == first.timestamp + 1


@pytest.mark.interop
async def test_a_private_message_with_our_key_in_the_eighth_slot_is_read(nodes):
    ann, bob = await nodes.several(2)
    (boxed,) = in_node(
        """ids => require('private-box').multibox(
            Buffer.from('{"type": "post", "text": "eighth"}'),
            ids.map(id => require('chloride').crypto_sign_ed25519_pk_to_curve25519(
                Buffer.from(id.slice(1, 45), 'base64'))),
            8).toString('base64') + '.box'""",
        [[BOB.id] * 7 + [bob.id]],
    )
    await ann.publish(boxed)
    await bob.request(ann.id)
    await bob.sync(ann.address)
    assert [one.content["text"] for one in await collect(bob.private_messages())] == ["eighth"]


@pytest.mark.slow
@pytest.mark.parametrize("program", [Solar, Scuttlego])
async def test_a_sync_with_a_peer_that_answers_no_other_call_works(nodes, program):
    bob = await nodes.start()
    await bob.follow(ANN.id)
    await bob.publish(post())
    peer = program(ANN, posts(5), wants=[bob.id])
    async with peer.listening() as address:
        done = await bob.sync(address)
    assert (done.received, done.sent, done.unconfirmed) == (5, 2, 2)
    assert await bob.clock() == {ANN.id: 5, bob.id: 2}
    assert [message["sequence"] for message in peer.received] == [1, 2]
    assert {"whoami", "ebt.clock"} <= set(peer.calls)


async def test_a_pub_that_says_nothing_of_our_feed_is_heard_once_a_sync_ends(nodes, tmp_path):
    ann, bob = await nodes.start("ann"), await nodes.start()
    await ann.publish({"type": "pub", "address": {"host": "pub.example", "port": 1, "key": BOB.id}})
    await bob.request(ann.id)
    await bob.sync(ann.address)
    ann = await nodes.start(secret=tmp_path / "ann" / "secret")
    await ann.sync(bob.address)
    assert BOB.id in (await ann.status()).warnings[0]
    async with Scuttlego(BOB, [], wants=[]).listening() as address:
        await ann.sync(address)
    assert (await ann.publish(post())).sequence == 2


@pytest.mark.slow
async def test_a_peer_that_once_answered_late_is_still_asked_what_it_holds(nodes):
    ann, may_answer = await nodes.start(), asyncio.Event()
    message = await ann.publish(post())

    async def replicate(stream, _):
        stream.send_json({ann.id: 0})
        while await stream.receive():
            pass

    async def clock(_):
        await may_answer.wait()
        return {ann.id: 1}

    async with Server({"ebt.clock": clock}, {"ebt.replicate": replicate}) as peer:
        await ann.connect(str(peer.address))
        assert (await ann.sync(str(peer.address))).unconfirmed == 1
        may_answer.set()
        assert await ann.held_by(message, timeout=60) == [peer.address.id]
