"""Each feature of a pub, both ways, against the real JavaScript packages."""

import os
from base64 import b64decode, b64encode

import pytest

from ebt_node import NetworkError
from ebt_node.node.node import services_of
from tests.support.nodes import collect, eventually, holds, post
from tests.support.pub import LegacyPeer, eventually_held, id_of, source, visiting
from tests.support.ssb_peer import SsbPeerError

pytestmark = pytest.mark.interop


@pytest.fixture
async def js(tmp_path):
    async with LegacyPeer(tmp_path / "dot-ssb") as peer:
        yield peer


async def ids_in_js(js, feed):
    return [message["key"] for message in (await js.call("history", feed=feed))["messages"]]


async def ids_in(node, feed):
    return [message.id async for message in node.read(feed)]


async def test_sync_with_a_peer_without_ebt_ends_once_both_have_stored_all(nodes, js):
    ann = await nodes.start()
    await ann.follow(js.id)
    await ann.publish_many(post(f"naïve 🐌 {n}") for n in range(399))
    await js.call("publish_many", count=300)
    await js.call("request", feed=ann.id)
    result = await ann.sync(js.address)
    assert (result.received, result.sent) == (300, 400)
    assert await ids_in_js(js, ann.id) == await ids_in(ann, ann.id)
    assert await ids_in_js(js, js.id) == await ids_in(ann, js.id)
    again = await ann.sync(js.address)
    assert (again.received, again.sent) == (0, 0)


async def test_a_peer_without_ebt_that_dials_replicates_live_both_ways(nodes, js):
    ann = await nodes.start()
    await ann.follow(js.id)
    await js.call("request", feed=ann.id)
    await js.call("connect", address=ann.address)
    for sequence in (1, 2, 3):
        await js.call("publish", content=post())
        await holds(ann, js.id, sequence)
        await ann.publish(post())
        await js.call("wait", feed=ann.id, seq=sequence + 1)

    for options in ({}, {"seq": 2, "limit": 1}, {"keys": False}, {"values": False}):
        method, arguments = "createHistoryStream", [{"id": js.id, **options}]
        served = await js.call("remote_source", peer=ann.id, method=method, args=arguments)
        messages = await collect(
            ann.read(js.id, start=options.get("seq"), limit=options.get("limit"))
        )
        form = "value" if "keys" in options else "key" if "values" in options else None
        assert served["items"] == [m.to_json()[form] if form else m.to_json() for m in messages]


async def test_ssb_invite_redeems_our_invite(nodes, js, tmp_path):
    pub = await nodes.start()
    code = await pub.create_invite()
    await js.call("invite_accept", invite=code)
    (welcome,) = await collect(pub.read("me"))
    assert welcome.content == {"type": "contact", "contact": js.id, "following": True, "pub": True}
    await js.call("invite_accept", invite=code)  # "already following" is a success.
    await js.call("connect", address=pub.address)
    await holds(pub, js.id, 2)
    async with LegacyPeer(tmp_path / "late") as late:
        with pytest.raises(SsbPeerError, match="invite has expired"):
            await late.call("invite_accept", invite=code)
    assert (await pub.clock())[pub.id] == 1


async def test_we_redeem_an_invite_of_ssb_invite(nodes, js):
    ann, late = await nodes.several(2)
    code = (await js.call("invite_create", uses=1))["invite"]
    await js.call("request", feed=ann.id)
    joined = await ann.use_invite(code)
    assert (joined.id, joined.address, joined.following) == (js.id, js.address, True)
    await holds(ann, js.id, 1)
    assert (await collect(ann.read(js.id)))[0].content["contact"] == ann.id
    await js.call("wait", feed=ann.id, seq=2)
    with pytest.raises(NetworkError, match="expired, is used up"):
        await late.use_invite(code)
    assert await late.clock() == {}


async def test_blobs_cross_to_and_from_ssb_blobs(nodes, js):
    ann = await nodes.start()
    ours, theirs, named, pushed = (os.urandom(size) for size in (300_000, 200_000, 1000, 10))
    for data in (theirs, named, pushed):
        await js.call("blob_add", data=b64encode(data).decode())
    await js.call("publish", content=post(f"![a snail]({id_of(named)})"))
    await ann.add_blob(ours)
    await ann.follow(js.id)

    # One connection throughout: ssb-blobs can stop answering a peer that reconnects at once.
    await js.call("connect", address=ann.address)
    await ann.sync(js.address)
    assert await ann.get_blob(id_of(named), timeout=0) == named
    assert await ann.get_blob(id_of(theirs)) == theirs
    assert b64decode((await js.call("blob_want", id=id_of(ours)))["data"]) == ours
    await js.call("blob_push", id=id_of(pushed))
    await eventually_held(ann, pushed)

    async def ask(method, *arguments):
        return (await js.call("remote_call", peer=ann.id, method=method, args=arguments))["result"]

    assert await ask("blobs.has", [id_of(ours), id_of(b"other")]) == [True, False]
    assert await ask("blobs.size", id_of(ours)) == len(ours)
    piece = {"key": id_of(theirs), "start": 70_000, "end": 150_000}
    got = await js.call("remote_source", peer=ann.id, method="blobs.getSlice", args=[piece])
    async with visiting(js.address) as peer:
        its_own = b"".join(packet.body for packet in await source(peer, "blobs.getSlice", piece))
    assert b"".join(map(b64decode, got["items"])) == its_own == theirs[70_000:150_000]


async def test_private_messages_cross_to_and_from_ssb_keys(nodes, js):
    ann, eve = await nodes.several(2)
    sent = await ann.publish_private(post("for your eyes, 🐌"), js.id)
    opened = (await js.call("unbox", boxed=sent.content))["content"]
    assert opened == post("for your eyes, 🐌") | {"recps": [js.id, ann.id]}

    await js.call("publish_private", content=post("naïve"), to=[js.id, ann.id])
    for node in (ann, eve):
        await node.request(js.id)
        await node.connect(js.address)
        await holds(node, js.id, 1)
    assert [one.content["text"] async for one in ann.private_messages()] == [
        opened["text"],
        "naïve",
    ]
    assert await collect(eve.private_messages()) == []


async def test_a_real_pub_moves_in_and_carries_on_once_a_member_confirms_its_feed(nodes, tmp_path):
    member, folder = await nodes.start(), tmp_path / "dot-ssb"
    async with LegacyPeer(folder) as js:
        await js.call("request", feed=member.id)
        await js.call("blob_add", data=b64encode(b"avatar").decode())
        await member.use_invite((await js.call("invite_create", uses=1))["invite"])
        await member.caught_up(js.id)
    await member.disconnect(js.id)

    pub = await nodes.start("pub", secret=folder / "secret")
    moved = await pub.move_in(folder)
    assert (moved.id, moved.imported, moved.blobs, moved.held) == (js.id, 3, 1, True)
    await member.connect(pub.address)
    await eventually(lambda: not services_of(pub).guard.warnings())
    assert (await pub.publish(post("same pub, new house"))).sequence == 2
    await holds(member, pub.id, 2)
    assert await member.get_blob(id_of(b"avatar")) == b"avatar"
