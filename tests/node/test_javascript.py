"""Replication with the real JavaScript stack: secret-stack, ssb-db2 and ssb-ebt."""

import json
import os

import pytest

from ebt_node import NetworkError
from tests.support.nodes import head, holds, post
from tests.support.ssb_peer import SsbPeer, SsbPeerError, make_corpus

pytestmark = [pytest.mark.interop, pytest.mark.slow]

# The full size takes about two minutes: EBT_NODE_LONG=1 pytest tests/node/test_javascript.py
FEEDS, MESSAGES = (100, 1000) if os.environ.get("EBT_NODE_LONG") else (10, 100)
PATIENT = {"timeout_ms": 280_000}
either_dials = pytest.mark.parametrize("dialler", ["ebt-node", "javascript"])


@pytest.fixture
async def js(tmp_path):
    async with SsbPeer(tmp_path / "js", "--throttle", 10) as peer:
        yield peer


async def join(node, js, dialler):
    if dialler == "ebt-node":
        await node.connect(js.address)
    else:
        await js.call("connect", address=node.address)


def last_keys(corpus):
    records = map(json.loads, corpus.read_bytes().rstrip().split(b"\n"))
    return {record["value"]["author"]: record["key"] for record in records}


@either_dials
async def test_feeds_and_live_posts_cross_both_ways(nodes, js, tmp_path, dialler):
    ours = make_corpus(tmp_path / "ours", FEEDS, MESSAGES, seed="ours")
    theirs = make_corpus(tmp_path / "theirs", FEEDS, MESSAGES, seed="theirs")
    node = await nodes.start("node")
    await node.import_archive(ours)
    await node.append("sensor", "classic peers never see this")
    await js.call("load", file=str(theirs))
    await node.request(js.id, *last_keys(theirs))
    await js.call("request_many", feeds=[node.id, *last_keys(ours)])
    await join(node, js, dialler)

    await js.call("wait_total", count=2 * FEEDS * MESSAGES + 1, **PATIENT)
    for feed, key in last_keys(ours).items():
        assert (await js.call("get", feed=feed, seq=MESSAGES))["key"] == key
    for feed, key in last_keys(theirs).items():
        await holds(node, feed, MESSAGES)
        assert (await anext(node.read(feed, reverse=True))).id == key

    sent = await node.publish(post("from Python: é 😀 \u2028"))
    await js.call("wait", feed=node.id, seq=2, **PATIENT)
    assert (await js.call("get", feed=node.id, seq=2))["key"] == sent.id
    assert await node.held_by(sent) == [js.id]
    theirs_live = await js.call("publish", content=post("from JavaScript: é 😀"))
    assert (await anext(node.read(js.id, live=True))).id == theirs_live["key"]


async def test_sync_ends_once_both_sides_hold_everything(nodes, js):
    node = await nodes.start()
    await node.publish_many(map(post, range(200)))
    await js.call("publish_many", count=100)
    await js.call("request", feed=node.id)
    await node.request(js.id)
    result = await node.sync(js.address)
    assert (result.received, result.sent) == (100, 200)
    assert (await js.call("clock"))["clock"] == await node.clock()
    await js.call("publish_many", count=1)
    again = await node.sync(js.address)
    assert (again.received, again.sent) == (1, 0)


async def test_a_chain_of_javascript_ebt_node_and_javascript(nodes, js, tmp_path):
    corpus = make_corpus(tmp_path / "corpus", FEEDS, MESSAGES)
    feeds = [js.id, *(await js.call("load", file=str(corpus)))["feeds"]]
    relay = await nodes.start("relay")
    await relay.request(*feeds)
    async with SsbPeer(tmp_path / "far", "--throttle", 10) as far:
        await far.call("request_many", feeds=feeds)
        await far.call("connect", address=relay.address)
        await relay.connect(js.address)
        await far.call("wait_total", count=FEEDS * MESSAGES, **PATIENT)
        live = await js.call("publish", content=post())
        await far.call("wait", feed=js.id, seq=1, **PATIENT)
        assert (await far.call("get", feed=js.id, seq=1))["key"] == live["key"]

        await js.call("publish", content={"type": "contact", "contact": far.id, "blocking": True})
        await js.call("publish", content=post("not for the far peer"))
        await holds(relay, js.id, 3)
        await passes_all_that_was_sent(relay, far)
        assert (await far.call("clock"))["clock"][js.id] == 1


async def passes_all_that_was_sent(node, js):
    """A later message on the same connection arrives after any earlier one."""
    await js.call("request", feed=node.id)
    marker = await node.publish(post("marker"))
    await js.call("wait", feed=node.id, seq=marker.sequence, **PATIENT)


@either_dials
async def test_blocks_hold_in_both_directions(nodes, js, dialler):
    ann, node = await nodes.several(2)
    await ann.block(js.id)
    await node.request(ann.id, js.id)
    await node.sync(ann.address)
    await js.call("request", feed=ann.id)
    await js.call("publish", content=post("not for ebt-node"))
    await js.call("block", origin=js.id, target=ann.id)
    await join(node, js, dialler)
    await passes_all_that_was_sent(node, js)
    await holds(node, js.id, 1)
    assert ann.id not in (await js.call("clock"))["clock"]

    with pytest.raises(SsbPeerError):
        await js.call("connect", address=ann.address)
    await ann.unblock(js.id)
    await ann.request(js.id)
    with pytest.raises(NetworkError):
        await ann.sync(js.address)
    assert head(ann, js.id) == 0
