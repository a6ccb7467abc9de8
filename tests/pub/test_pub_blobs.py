"""Blobs: stored, served, wanted and fetched."""

import asyncio
import os
from itertools import pairwise

import pytest

from ebt_node import InvalidInputError, NotFoundError
from ebt_node.errors import RemoteError
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.node.blobs import fetching, service, wants
from ebt_node.storage.blobs.blob_files import BlobsInMemory
from ebt_node.storage.blobs.blob_store import BlobStore, digest_of
from tests.support.nodes import holds, post
from tests.support.pub import eventually_held, holds_blob, id_of, source, take, visiting
from tests.support.signed import ANN


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(service, "GRACE_SECONDS", 0.01)


def limited(**settings):
    return {"settings": {"pub": settings}}


async def share(node, data):
    await node.publish(post(f"![picture]({await node.add_blob(data)})"))
    return data


def offering(send):
    """The handlers of a peer that claims to hold whatever it hears wanted."""
    heard = asyncio.Queue()

    async def offer(stream, _):
        while True:
            stream.send_json(dict.fromkeys(await heard.get(), 5))

    async def listen(connection):
        stream = connection.open("blobs.createWants", kind="source")
        while packets := await stream.receive():
            for packet in packets:
                heard.put_nowait(packet.json())

    return {"blobs.createWants": offer, "blobs.get": send}, listen


async def test_a_blob_survives_a_restart_and_damage_is_never_returned(nodes):
    ann = await nodes.start("ann")
    blob = await ann.add_blob(b"hello")
    assert blob == "&LPJNul+wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ=.sha256"
    await nodes.stop(ann)
    ann, reader = await nodes.start("ann"), await nodes.start("ann", listen=None, readonly=True)
    uri = "ssb:blob/classic/LPJNul-wow4m6DsqxbninhsWHlwfp0JecwQzYpOLmCQ="
    assert await ann.get_blob(f" '{blob}'\n") == await reader.get_blob(uri) == b"hello"
    assert await ann.get_blob(id_of(b"")) == b""

    (path,) = (nodes.folder / "ann" / "blobs" / "sha256" / "2c").iterdir()
    path.write_bytes(b"jello")
    with pytest.raises(NotFoundError):
        await reader.get_blob(blob)
    bob = await nodes.start()
    await bob.add_blob(b"hello")
    await ann.connect(bob.address)
    assert await ann.get_blob(blob) == path.read_bytes() == b"hello"
    await ann.remove_blob(blob)
    assert not path.exists()


async def test_looking_for_a_blob_as_it_arrives_does_not_lose_it():
    blobs_held = BlobStore(BlobsInMemory(), 1 << 20, 1 << 20)
    digest, read = await digest_of(b"new"), blobs_held.read

    async def overtaken(*arguments):
        found = await read(*arguments)
        await blobs_held.put(digest, b"new")
        return found

    blobs_held.read = overtaken
    assert await blobs_held.read_whole(digest, remove_if_damaged=True) is None
    assert await read(digest, 0, -1) == b"new"


async def test_bad_input_is_refused(nodes):
    ann = await nodes.start(**limited(max_blob_bytes=4))
    for call in (
        ann.add_blob("text"),
        ann.add_blob(b"12345"),
        ann.get_blob("&../../secret.sha256"),
    ):
        with pytest.raises(InvalidInputError):
            await call
    with pytest.raises(NotFoundError, match="no peer supplied it"):
        await ann.get_blob(id_of(b"none"), timeout=0.01)
    with pytest.raises(InvalidInputError, match=r"pub\.blob_budgets.*did you mean blob_budget"):
        await nodes.start(**limited(blob_budgets=1))


async def test_the_methods_answer_as_ssb_blobs_does(nodes):
    ann, data = await nodes.start(), os.urandom(200_000)
    blob, other = await ann.add_blob(data), id_of(b"other")
    async with visiting(ann.address) as peer:

        async def fetch(method, request):
            return b"".join(packet.body for packet in await source(peer, method, request))

        assert await peer.call("blobs.has", blob) is True
        assert await peer.call("blobs.has", [other, blob]) == [False, True]
        assert [await peer.call("blobs.size", one) for one in (blob, other)] == [len(data), False]
        for request in (blob, {"key": blob, "max": len(data)}, {"hash": blob, "size": len(data)}):
            assert await fetch("blobs.get", request) == data
        for start, end in [(0, 1), (65_000, 140_000), (199_999, 10**30), (9, 9), (10**18, 5)]:
            request = {"id": blob, "start": start, "end": min(end, 2**53)}
            assert await fetch("blobs.getSlice", request) == data[start:end]
        refused = [other, "&/etc/passwd", None, {"key": blob, "max": 5}, {"key": blob, "size": 5}]
        for request in [*refused, {"key": blob, "start": -1}, {"key": blob, "end": "9"}]:
            with pytest.raises(RemoteError, match=r"not held|expected|length|whole number"):
                await fetch("blobs.getSlice", request)
        with pytest.raises(RemoteError, match="at most"):
            await peer.call("blobs.has", [blob] * 10_001)


async def test_sync_brings_the_blobs_of_followed_feeds_both_ways_and_no_farther(nodes):
    ann, bob, cat = await nodes.several(3)
    anns, bobs, cats = [await share(node, os.urandom(99_999)) for node in (ann, bob, cat)]
    await bob.follow(cat.id)
    await bob.sync(cat.address)
    await ann.follow(bob.id)
    await bob.follow(ann.id)
    await ann.sync(bob.address)
    assert (await ann.clock())[cat.id] == 1
    assert [await holds_blob(ann, data) for data in (bobs, cats)] == [True, False]
    assert await holds_blob(bob, anns)

    await ann.follow(cat.id)
    await ann.sync(bob.address)
    assert await holds_blob(ann, cats)


async def test_a_peer_that_wants_nothing_itself_hands_over_its_blobs_in_a_sync(nodes):
    ann, pub = await nodes.start("ann"), await nodes.start("pub")
    await pub.follow(ann.id)
    for _ in range(3):
        data = await share(ann, os.urandom(500_000))
        await ann.sync(pub.address)
        assert await holds_blob(pub, data)


async def test_a_new_blob_reaches_a_follower_through_a_pub(nodes):
    ann, pub, bob = await nodes.several(3)
    for follower in (pub, bob):
        await follower.follow(ann.id)
    for member in (ann, bob):
        await member.connect(pub.address)
    await eventually_held(bob, await share(ann, b"picture"))
    assert await pub.get_blob(id_of(b"picture"), timeout=0) == b"picture"


async def test_a_want_is_passed_on_two_hops_and_never_for_a_stranger(nodes):
    line = await nodes.several(5)
    for asker, relay in pairwise(line):
        await relay.request(asker.id)
        await asker.connect(relay.address)
    near, far = await line[3].add_blob(b"near"), await line[4].add_blob(b"far")
    asking_far = asyncio.create_task(line[0].get_blob(far))
    async with visiting(line[3].address) as stranger:
        assert await stranger.call("blobs.has", far) is False
        assert await line[0].get_blob(near) == b"near"
        await line[3].caught_up(line[4].id)
    assert not await holds_blob(line[3], b"far")
    asking_far.cancel()


async def test_wants_that_nobody_can_meet_cost_a_reconnect_nothing_until_that_changes(nodes):
    ann, bob = await nodes.start("ann"), await nodes.start()
    await bob.publish_many(post(id_of(b"%d" % n)) for n in range(200))
    await ann.follow(bob.id)
    assert (await ann.sync(bob.address)).bytes_out > 200 * 50
    await nodes.stop(ann)
    ann = await nodes.start("ann")
    assert (await ann.sync(bob.address)).bytes_out < 2000
    await bob.add_blob(b"7")
    await ann.sync(bob.address)
    assert await holds_blob(ann, b"7")


async def test_the_size_limit_and_the_budget_stop_a_fetch_and_say_so(nodes):
    ann, bob = (
        await nodes.start(**limited(max_blob_bytes=100, blob_budget=150)),
        await nodes.start(),
    )
    large, first, second = [await bob.add_blob(os.urandom(size)) for size in (101, 100, 51)]
    await ann.connect(bob.address)
    await ann.get_blob(first)
    for blob, cure in ((large, "max_blob_bytes"), (second, "blob_budget")):
        with pytest.raises(NotFoundError, match=f"raise pub.{cure}"):
            await ann.get_blob(blob)
    assert "raise pub.blob_budget" in (await ann.status()).warnings[0]
    await ann.remove_blob(first)
    assert (await ann.status()).warnings == []
    await ann.get_blob(second)


@pytest.mark.parametrize("fault", ["wrong hash", "larger than", "too slow"])
async def test_what_a_faulty_peer_sends_is_not_kept_and_a_sound_one_is_used(
    nodes, monkeypatch, fault
):
    async def send(stream, _):
        stream.send([b"jello"], BodyKind.BINARY)
        while fault == "larger than" and not stream.ended:
            stream.send([bytes(100)], BodyKind.BINARY)
            await asyncio.sleep(0)
        if fault == "too slow":
            await stream.wait_ended()

    ann, bob = await nodes.start("ann", **limited(max_blob_bytes=1000)), await nodes.start()
    blob, (handlers, listen) = await bob.add_blob(b"hello"), offering(send)
    async with visiting(ann.address, streams=handlers) as faulty:
        listening = asyncio.create_task(listen(faulty))
        with monkeypatch.context() as patch, pytest.raises(NotFoundError, match=fault):
            patch.setattr(fetching, "STALL_SECONDS", 0.01 if fault == "too slow" else 60)
            await ann.get_blob(blob)
        assert not (nodes.folder / "ann" / "blobs").exists()
        await ann.connect(bob.address)
        await ann.follow(bob.id)
        await bob.publish(post(blob))
        monkeypatch.setattr(fetching, "STALL_SECONDS", 0.5)
        await eventually_held(ann, b"hello")
        listening.cancel()


async def test_a_classic_peer_hears_our_wants_up_to_the_limit_and_answers_to_its_own(
    nodes, monkeypatch
):
    monkeypatch.setattr(wants, "MAX_NAMED", 10)
    ann, bob = await nodes.several(2, **limited(relay_wants=False))
    named = {id_of(b"%d" % n) for n in range(30)}
    await bob.publish(post(" ".join(named)))
    await ann.follow(bob.id)
    await ann.connect(bob.address)
    await holds(ann, bob.id, 1)
    held = await ann.add_blob(b"held")

    async def want(stream, _):
        for item in ([], {"x": -1, held: "-1"}, {held: -2, id_of(b"later"): -1}):
            stream.send_json(item)
        await stream.wait_ended()

    async with visiting(ann.address, ANN, streams={"blobs.createWants": want}) as peer:
        stream, heard = peer.open("blobs.createWants", kind="source"), {}
        for awaited in (held, id_of(b"later")):
            while awaited not in heard:
                for packet in await take(stream, 1):
                    heard |= packet.json()
            await ann.add_blob(b"later")
    assert (heard.pop(held), heard.pop(id_of(b"later"))) == (4, 5)
    assert (len(heard), set(heard.values())) == (10, {-1})
    assert heard.keys() < named


async def test_strangers_that_stall_leave_room_for_a_followed_peer(nodes, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_DOWNLOADS", 2)
    monkeypatch.setattr(fetching, "STALL_SECONDS", 1000)
    stalled = asyncio.Event()

    async def stall(stream, _):
        stalled.set()
        await stream.wait_ended()

    ann, bob = await nodes.several(2)
    await ann.publish(post([id_of(b"%d" % n) for n in range(5)]))
    await ann.follow(bob.id)
    handlers, listen = offering(stall)
    async with visiting(ann.address, streams=handlers) as stranger:
        listening = asyncio.create_task(listen(stranger))
        await stalled.wait()
        listening.cancel()
        data = await share(bob, b"picture")
        await ann.connect(bob.address)
        await eventually_held(ann, data)
        assert not stranger.closed, "its download was still stalled"
