"""`createHistoryStream`, served and used."""

import asyncio

import pytest

from ebt_node import NetworkError, PublishRefusedError, StorageError
from ebt_node.errors import RemoteError
from ebt_node.netproto.ssb.history import METHOD
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.node.node import services_of
from ebt_node.node.replication import history, ingest, level_check
from ebt_node.storage.feeds import writing
from ebt_node.storage.formats import classic
from ebt_node.storage.keys.identity import Identity, write_secret
from tests.support.nodes import collect, eventually, head, holds, post
from tests.support.pub import history_of, source, take, visiting
from tests.support.signed import ANN, BOB, posts
from tests.support.ssb_wire import Server, settle


@pytest.fixture(autouse=True)
def short_quiet(monkeypatch):
    """A scripted peer answers at once."""
    monkeypatch.setattr(level_check, "QUIET_SECONDS", 0.01)


def sequences(packets):
    return [packet.json()["sequence"] for packet in packets]


def live(connection, feed, **options):
    options = {"id": feed, "live": True, "keys": False, **options}
    return connection.open(METHOD, options, kind="source")


async def test_each_option_selects_what_it_says(nodes):
    ann = await nodes.start()
    published = await ann.publish_many(map(post, range(300)))
    cases = [
        ({}, range(1, 301)),
        ({"seq": 0, "limit": 2}, [1, 2]),
        ({"seq": 299}, [299, 300]),
        ({"sequence": 300.0, "seq": 1, "limit": -1}, [300]),
        ({"seq": 10, "limit": 260, "live": True}, range(10, 270)),
        ({"seq": 301}, []),
        ({"seq": 1e300}, []),
        ({"limit": 0}, []),
        ({"old": False}, []),
        ({"id": BOB.id}, []),
    ]
    async with visiting(ann.address) as peer:
        for options, expected in cases:
            packets = await source(peer, METHOD, {"id": ann.id, "keys": False} | options)
            assert sequences(packets) == list(expected), options
        (whole,) = await source(peer, METHOD, {"id": ann.id, "limit": 1})
        assert whole.json() == published[0].to_json()
        (key,) = await source(peer, METHOD, {"id": ann.id, "limit": 1, "values": False})
        assert (key.kind, key.body.decode()) == (BodyKind.TEXT, published[0].id)


async def test_a_malformed_request_fails_alone(nodes):
    ann = await nodes.start()
    await ann.append("diary", 1)
    malformed = [None, {}, {"id": 5}, {"id": f"{ann.id}/diary"}]
    malformed += [{"id": ann.id, name: value} for name in ("seq", "limit") for value in ("1", 1.5)]
    async with visiting(ann.address) as peer:
        for options in malformed:
            with pytest.raises(RemoteError, match=r"expected|not a feed id|whole number"):
                await source(peer, METHOD, options)
        assert len(await source(peer, METHOD, {"id": ann.id})) == 1


async def test_a_live_stream_carries_own_and_relayed_messages(nodes):
    ann, bob = await nodes.several(2)
    await ann.follow(bob.id)
    async with visiting(ann.address) as peer:
        own, new, relayed = live(peer, ann.id), live(peer, ann.id, old=False), live(peer, bob.id)
        assert sequences(await take(own, 1)) == [1]
        await ann.publish(post())
        await bob.publish(post())
        await bob.connect(ann.address)
        assert [sequences(await take(one, 1)) for one in (own, new, relayed)] == [[2], [2], [1]]


async def test_a_block_stops_a_live_stream_and_an_unblock_resumes_it(nodes):
    ann, pub = await nodes.several(2)
    await pub.follow(ann.id)
    await ann.publish(post())
    await ann.connect(pub.address)
    async with visiting(pub.address, BOB) as bob:
        stream = live(bob, ann.id)
        assert sequences(await take(stream, 1)) == [1]
        await ann.block(BOB.id)
        await ann.publish(post("not for Bob"))
        await holds(pub, ann.id, 3)
        assert await source(bob, METHOD, {"id": ann.id}) == []
        assert services_of(pub).manager.peers[BOB.id].sent == 1
        await ann.unblock(BOB.id)
        assert sequences(await take(stream, 3)) == [2, 3, 4]


@pytest.mark.slow
async def test_a_peer_that_does_not_read_is_not_buffered_for_and_a_block_cuts_its_backlog(nodes):
    ann, pub = await nodes.several(2)
    await ann.publish_many(post("x" * 7000) for _ in range(300))
    await pub.follow(ann.id)
    await ann.connect(pub.address)
    await holds(pub, ann.id, 300)
    async with visiting(pub.address, BOB) as bob:
        streams = [bob.open(METHOD, {"id": ann.id}, kind="source") for _ in range(200)]
        await eventually(lambda: BOB.id in services_of(pub).manager.peers)
        served = services_of(pub).manager.peers[BOB.id]
        await eventually(lambda: bob.paused and served.connection.queued_bytes > 256 << 10)
        await ann.block(BOB.id)
        await holds(pub, ann.id, 301)
        sent = served.sent
        assert served.connection.queued_bytes < 1 << 20
        received = await asyncio.gather(*map(take, streams))
        assert sum(map(len, received)) == sent < 200 * 300 / 10


async def test_sync_falls_back_when_ebt_is_refused_and_follows_the_graph(nodes):
    cat = await nodes.start()
    await cat.follow(BOB.id)
    follow = {"type": "contact", "contact": ANN.id, "following": True}
    held = [classic.create(BOB, None, 1, follow, 1), *posts(600), *posts(3, Identity.generate())]
    async with Server(streams={METHOD: history_of(held)}) as old:
        result = await cat.sync(str(old.address))
    assert result.received == 601
    assert await cat.clock() == {cat.id: 1, BOB.id: 1, ANN.id: 600}


async def test_a_peer_that_refuses_both_ways_fails_a_sync_by_name(nodes):
    ann = await nodes.start()
    async with Server() as mute:
        with pytest.raises(NetworkError, match=r"refuses both ebt\.replicate and createHistory"):
            await ann.sync(str(mute.address))


async def test_a_peer_that_ends_ebt_to_block_us_is_not_asked_for_history(nodes):
    async def end_at_once(*_):
        return

    ann = await nodes.start()
    await ann.request(ANN.id)
    async with Server(streams={"ebt.replicate": end_at_once, METHOD: history_of(posts(1))}) as js:
        with pytest.raises(NetworkError, match="blocks you"):
            await ann.sync(str(js.address))
    assert await ann.clock() == {}


async def test_a_forged_message_stops_its_feed_alone(nodes):
    records = posts(5)
    records[2] = records[2]._replace(body=records[2].body.replace(b"hello", b"jello"))
    ann = await nodes.start()
    await ann.request(ANN.id, BOB.id)
    async with Server(streams={METHOD: history_of(records + posts(4, BOB))}) as old:
        await ann.sync(str(old.address))
    assert await ann.clock() == {ANN.id: 2, BOB.id: 4}


@pytest.mark.parametrize("asks_first", [True, False])
async def test_a_peer_that_dials_without_ebt_is_fetched_from(nodes, monkeypatch, asks_first):
    monkeypatch.setattr(history, "SILENCE_SECONDS", 1000 if asks_first else 0.01)
    pub = await nodes.start()
    await pub.follow(ANN.id)
    async with visiting(pub.address, ANN, streams={METHOD: history_of(posts(7))}) as ann:
        if asks_first:
            live(ann, ANN.id, seq=8)
        await holds(pub, ANN.id, 7)
        assert [peer.protocol for peer in await pub.peers()] == ["ssb"]


async def test_half_of_the_own_feed_lifts_no_hold(nodes, tmp_path):
    records, rest = posts(6), asyncio.Event()

    async def slowly(stream, arguments):
        stream.send([one.body for one in records[:3]], BodyKind.JSON)
        await rest.wait()
        stream.send([one.body for one in records[3:]], BodyKind.JSON)

    write_secret(tmp_path / "secret", ANN)
    ann = await nodes.start("ann", secret=tmp_path / "secret")
    async with Server(streams={METHOD: slowly}) as old:
        await ann.connect(str(old.address))
        await holds(ann, ANN.id, 3)
        await settle()
        with pytest.raises(PublishRefusedError):
            await ann.publish(post())
        rest.set()
        await eventually(lambda: not services_of(ann).guard.warnings())
        assert head(ann, ANN.id) == 6
    assert (await ann.publish(post())).sequence == 7
    assert len(await collect(ann.read("me"))) == 7


@pytest.mark.parametrize("held_there", [0, 2, 6])
async def test_only_a_peer_that_holds_the_own_feed_lifts_the_hold(nodes, tmp_path, held_there):
    write_secret(tmp_path / "secret", ANN)
    ann = await nodes.start("ann", secret=tmp_path / "secret")
    (tmp_path / "own").write_bytes(b"\n".join(one.body for one in posts(6)))
    await ann.import_archive(tmp_path / "own")
    async with Server(streams={METHOD: history_of(posts(held_there))}) as old:
        await ann.sync(str(old.address))
    assert bool(services_of(ann).guard.warnings()) == (held_there == 0)


async def test_the_manifest_lists_what_is_served(nodes):
    ann = await nodes.start()
    async with visiting(ann.address) as peer:
        assert await peer.call("whoami") == {"id": ann.id}
        manifest = await peer.call("manifest")
    assert manifest[METHOD] == "source"
    assert manifest["ebt"] == {"clock": "async", "replicate": "duplex"}
    assert manifest["blobs"] == {"has": "async", "size": "async"} | dict.fromkeys(
        ("get", "getSlice", "createWants"), "source"
    )
    assert "invite" not in manifest


async def test_a_feed_is_asked_for_when_followed_and_dropped_when_not(nodes):
    ann, open_streams = await nodes.start(), set()

    async def serve(stream, arguments):
        open_streams.add(asked := (arguments[0]["id"], arguments[0]["live"]))
        await history_of(posts(3))(stream, arguments)
        open_streams.discard(asked)

    async def is_live():
        return (ANN.id, True) in open_streams

    async def is_dropped():
        return not await is_live()

    async with Server(streams={METHOD: serve}) as old:
        await ann.connect(str(old.address))
        await ann.follow(ANN.id)
        await eventually(is_live)
        await holds(ann, ANN.id, 3)
        await ann.unfollow(ANN.id)
        await eventually(is_dropped)
        assert (ann.id, True) in open_streams, "the other feeds' streams stay open"


async def test_what_came_while_the_disk_was_full_is_asked_for_again(nodes, monkeypatch):
    monkeypatch.setattr(ingest, "RETRY_SECONDS", (0.01,))
    ann, append = await nodes.start(), writing.append

    def fail_once(*_, **__):
        monkeypatch.setattr(writing, "append", append)
        raise StorageError("the disk is full")

    await ann.request(ANN.id)
    monkeypatch.setattr(writing, "append", fail_once)
    async with Server(streams={METHOD: history_of(posts(5))}) as old:
        await ann.connect(str(old.address))
        await holds(ann, ANN.id, 5)
    assert writing.append is append


@pytest.mark.slow
async def test_a_peer_that_starts_late_in_a_feed_leaves_no_gap_and_stops_no_other(nodes, tmp_path):
    ann, honest = await nodes.several(2)
    (tmp_path / "feed").write_bytes(b"\n".join(one.body for one in posts(20)))
    await honest.import_archive(tmp_path / "feed")
    await ann.request(ANN.id, BOB.id)
    async with Server(streams={METHOD: history_of(posts(20)[15:] + posts(1, BOB))}) as old:
        await ann.connect(str(old.address))
        await holds(ann, BOB.id, 1)
        assert head(ann, ANN.id) == 0
        await ann.connect(honest.address)
        await holds(ann, ANN.id, 20)


async def test_an_ebt_stream_takes_over_from_history_streams(nodes):
    pub = await nodes.start()
    await pub.follow(ANN.id)
    async with visiting(pub.address, ANN, streams={METHOD: history_of(posts(2))}) as ann:
        live(ann, ANN.id)
        await holds(pub, ANN.id, 2)
        ebt = ann.open("ebt.replicate", {"version": 3})
        assert (await take(ebt, 1))[0].json()[ANN.id] // 2 == 2
        ebt.send_json({ANN.id: 7})
        ebt.send([posts(3)[2].body], BodyKind.JSON)
        await holds(pub, ANN.id, 3)
