"""What the comparison with ssb-server cannot show: sizes, limits, endings and bad arguments."""

import asyncio
import io
import os
import time

import pytest

from ebt_node.errors import NetworkError, RemoteError
from ebt_node.muxrpc_api import sources
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.node.feeds import publisher
from ebt_node.node.maintenance import archive_import
from ebt_node.node.node import services_of
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.feeds import reading, stamps
from ebt_node.storage.keys import ids
from tests.support.counting import calls_to
from tests.support.nodes import eventually, post
from tests.support.pub import eventually_held, id_of, source, take
from tests.support.signed import ANN, BOB, posts, signed_anyway


async def values(script, method, *arguments):
    return [packet.json() for packet in await source(script, method, *arguments)]


def texts(messages):
    return [message["value"]["content"]["text"] for message in messages]


@pytest.fixture
def pages(monkeypatch):
    """The spans that are read from the store, in pages and stretches that a test can fill."""
    monkeypatch.setattr(sources, "STRETCH", 16)
    monkeypatch.setattr(sources, "PAGE_MESSAGES", 5)
    spans, read = [], reading.page_of_messages
    monkeypatch.setattr(
        reading, "page_of_messages", lambda db, *rest: spans.append(rest[0]) or read(db, *rest)
    )
    return spans


async def test_messages_keep_their_bytes(pubs):
    pub, content = await pubs.start(), {"type": "post", "z": [1e21, 1e-7, "\ud800"], "a": "é"}
    body = signed_anyway(content=content, timestamp=1.5)
    await pub.import_archive(io.BytesIO(body))
    script = await pubs.script(pub)
    for method, options in [
        ("createHistoryStream", {"id": ANN.id}),
        ("createUserStream", {"id": ANN.id}),
        ("createLogStream", {}),
        ("messagesByType", {"type": "post"}),
    ]:
        (bare,) = await source(script, method, options | {"keys": False})
        (whole,) = await source(script, method, options)
        assert bare.body == body and body in whole.body
    assert await values(script, "latest") == [{"id": ANN.id, "sequence": 1, "ts": 1.5}]


async def test_a_log_shows_neither_its_entries_nor_its_keys(pubs):
    pub = await pubs.start()
    await pub.append("diary", "secret")
    await pub.share("diary", BOB.id)
    script = await pubs.script(pub)
    shown = await values(script, "createLogStream", {"private": True, "keys": False})
    assert shown == [message.value async for message in pub.read("me")]
    assert shown[-1]["content"].endswith(".box")
    assert [head["id"] for head in await values(script, "latest")] == [pub.id]


@pytest.mark.parametrize("method", ["createLogStream", "messagesByType"])
async def test_paging_by_time_skips_nothing_of_a_commit(pubs, pages, method):
    pub = await pubs.start()
    await pub.publish(post(0))
    await pub.publish_many(map(post, range(1, 60)))
    script, options = await pubs.script(pub), {"type": "post"} if "Type" in method else {}
    for bound, step in (("gt", 1), ("lt", -1)):
        seen, asked = [], options | {"limit": 7, "reverse": step < 0}
        while page := await values(script, method, asked):
            seen, asked[bound] = seen + page, page[-1]["timestamp"]
        assert texts(seen) == list(map(str, range(60)))[::step]
    assert await script.call("get", {"id": seen[9]["key"], "meta": True}) == seen[9]
    feed = {"id": pub.id, "reverse": True}
    assert await values(script, "createUserStream", feed) == seen
    assert await values(script, "createUserStream", feed | {"gt": 2.5, "lt": 60}) == seen[1:-2]


async def test_paging_skips_nothing_after_the_clock_has_stepped_back(pubs, pages, monkeypatch):
    monkeypatch.setattr(stamps, "ROWS_A_COMMIT", 7)
    pub, now = await pubs.start(), int(time.time() * 1000)
    for name, at in (("early", now), ("reset", 1000), ("late", now + 50)):
        monkeypatch.setattr(publisher, "now_ms", lambda at=at: at)
        await pub.publish_many([post(name)] * 32)
    script, seen, asked = await pubs.script(pub), [], {"limit": 9}
    assert texts(await values(script, "createLogStream", {"gte": now + 50})) == ["late"] * 32
    assert min(span[0] for span in pages) == 65
    while page := await values(script, "createLogStream", asked):
        seen, asked["gt"] = seen + page, page[-1]["timestamp"]
    assert texts(seen) == ["early"] * 32 + ["reset"] * 32 + ["late"] * 32
    assert (seen[0]["timestamp"], seen[64]["timestamp"]) == (now, now + 50)


async def test_a_time_stays_when_the_start_of_its_commit_is_forgotten(pubs, monkeypatch):
    monkeypatch.setattr(archive_import, "now_ms", lambda: 1_700_000_000_000)
    pub = await pubs.start()
    for author in (ANN, BOB):
        await pub.import_archive(io.BytesIO(b"\n".join(one.body for one in posts(10, author))))
    script = await pubs.script(pub)
    whole = await values(script, "createLogStream", {})
    await pub.forget(ANN.id)
    assert await values(script, "createLogStream", {"gt": whole[11]["timestamp"]}) == whole[12:]


async def test_a_feed_that_is_forgotten_in_mid_stream_ends_it_with_an_error(pubs, monkeypatch):
    pub, page = await pubs.start(), sources.FeedSource.page
    await pub.import_archive(io.BytesIO(b"\n".join(one.body for one in posts(10, ANN))))

    async def forget_first(self, span):
        await pub.forget(ANN.id)
        return await page(self, span)

    monkeypatch.setattr(sources.FeedSource, "page", forget_first)
    with pytest.raises(RemoteError, match="cut short while it was being read"):
        await values(await pubs.script(pub), "createUserStream", {"id": ANN.id, "live": True})


async def test_to_want_a_blob_that_is_held_reads_none_of_it(pubs, monkeypatch):
    pub = await pubs.start()
    id, reads = await pub.add_blob(b"picture"), calls_to(monkeypatch, BlobStore, "read_whole")
    assert await (await pubs.script(pub)).call("blobs.want", id) is True and not reads


async def test_scripts_and_peers_do_not_take_each_others_places(pubs, nodes):
    pub = await pubs.start(settings={"limits": {"max_connections": 1}})
    first, (ann, bob) = await pubs.script(pub), await nodes.several(2)
    await ann.connect(pub.address)
    for script in (first, await pubs.script(pub)):
        assert await script.call("whoami") == {"id": pub.id}
    with pytest.raises(NetworkError, match="or it is full"):
        await bob.connect(pub.address)


async def test_a_search_reads_no_more_than_it_must(pubs, pages):
    pub = await pubs.start()
    await pub.publish_many([{"type": "rare", "text": "one"}, *map(post, range(159))])
    script = await pubs.script(pub)
    last = await values(script, "createLogStream", {"reverse": True, "limit": 2})
    assert texts(last) == ["158", "157"] and len(pages) == 1
    assert texts(await values(script, "messagesByType", "rare")) == ["one"]
    await pub.publish({"type": "rare", "text": "two"})
    pages.clear()
    assert texts(await values(script, "messagesByType", "rare")) == ["one", "two"]
    assert [span[0] for span in pages] == [1, 2, 161]


async def test_a_private_message_for_others_is_tried_once(pubs, nodes, monkeypatch):
    pub, ann = await pubs.start(), await nodes.start()
    await ann.publish_private(post("for bob"), BOB.id)
    await ann.publish_private(post("for the pub"), pub.id)
    await pub.follow(ann.id)
    await pub.sync(ann.address)
    script = await pubs.script(pub)
    assert await values(script, "messagesByType", "vote") == []
    tried, type_of = [], sources.type_of
    monkeypatch.setattr(sources, "type_of", lambda *given: tried.append(1) or type_of(*given))
    found = await values(script, "messagesByType", {"type": "post", "private": True})
    assert texts(found) == ["for the pub"] and len(tried) == 1


async def test_streams_wait_for_a_script_that_does_not_read_and_stop_when_it_ends_them(pubs):
    pub = await pubs.start()
    await pub.publish_many([post("x" * 7000)] * 100)
    script, tasks = await pubs.script(pub), asyncio.all_tasks
    await script.call("whoami")
    idle = len(tasks())
    (link,) = services_of(pub).tcp._listener._connections.values()
    streams = [script.open("createLogStream", {"live": True}, kind="source") for _ in range(200)]
    await eventually(lambda: script.paused and link.queued_bytes > 256 << 10)
    assert await pub.publish(post()) and link.queued_bytes < 1 << 20
    for stream in streams:
        stream.end()
    await eventually(lambda: len(tasks()) <= idle)
    assert link.bytes_out < 30 << 20  # Of 140 MB.


async def test_many_calls_at_once_are_published_in_order(pubs):
    script = await pubs.script(await pubs.start())
    live = script.open("createLogStream", {"old": False}, kind="source")
    published = await asyncio.gather(*(script.call("publish", post(n)) for n in range(300)))
    assert [one["value"]["sequence"] for one in published] == list(range(1, 301))
    assert [packet.json() for packet in await take(live, 300)] == published


async def test_a_blob_is_stored_though_the_script_leaves_at_once(pubs):
    pub, data = await pubs.start(), os.urandom(200_000)
    script = await pubs.script(pub)
    sink = script.open("blobs.add", id_of(data), kind="sink")
    sink.send([data[:1000], data[1000:]], BodyKind.BINARY)
    sink.end()
    script.close()
    await eventually_held(pub, data)


async def test_a_blob_that_is_too_large_wrong_or_cut_short_is_not_stored(pubs, caplog):
    pub = await pubs.start(settings={"pub": {"max_blob_bytes": 1000}})
    script = await pubs.script(pub)
    large = script.open("blobs.add", kind="sink")
    large.send([bytes(1001)], BodyKind.BINARY)
    with pytest.raises(RemoteError, match="larger than 1000 bytes"):
        await take(large)
    for arguments, error in (([id_of(b"other")], None), ([], "the file broke")):
        sink = script.open("blobs.add", *arguments, kind="sink")
        sink.send([b"data"], BodyKind.BINARY)
        sink.end(error)
    assert await script.call("blobs.has", [id_of(b"data"), id_of(b"other")]) == [False, False]
    assert await pub.blobs() == []
    assert f"does not have the id {id_of(b'other')}" in caplog.text


async def test_a_wanted_blob_comes_from_a_peer_that_connects_later(pubs, nodes):
    pub, peer = await pubs.start(), await nodes.start()
    script, id = await pubs.script(pub), await peer.add_blob(b"picture")
    wanting = asyncio.create_task(script.call("blobs.want", id))
    assert await script.call("blobs.has", id) is False
    await peer.connect(pub.address)
    assert await wanting is True
    assert [packet.body for packet in await source(script, "blobs.get", id)] == [b"picture"]


@pytest.mark.parametrize("options", [1, {"modern": True}])
async def test_an_invite_can_be_redeemed(pubs, nodes, options):
    pub, guest = await pubs.start(ws="127.0.0.1:0"), await nodes.start()
    script = await pubs.script(pub)
    joined = await guest.use_invite(await script.call("invite.create", options))
    assert joined.address == (pub.address if options == 1 else pub.ws_address)
    assert await script.call("friends.isFollowing", {"source": pub.id, "dest": guest.id}) is True


REFUSED = [
    ("publish", [], "content must be an object"),
    ("publish", [post(), 1], "too many arguments"),
    ("publish", [{"type": "post", "recps": ["%group.cloaked"]}], "groups are not supported"),
    ("private.publish", [post()], "needs a list of recipients"),
    ("private.publish", [post(), [7]], "must be a feed id"),
    ("private.publish", ["text", [ANN.id]], "content must be an object"),
    ("get", [0], "id of get must be text"),
    ("get", [{"id": ids.message_id(bytes(32)), "unbox": "key"}], "the option 'unbox'"),
    ("get", [ids.message_id(bytes(32))], "is not held"),
    ("latestSequence", ["me"], "must be a feed id"),
    ("friends.isFollowing", [{"source": ANN.id}], "dest of friends.isFollowing must be"),
    ("friends.hops", [{"max": -1}], "whole number from 0"),
    ("blobs.want", [{}], "expected a blob id"),
    ("invite.create", [{"modern": True}], "serve with --ws"),
    ("invite.create", [{"external": "no host"}], "host"),
    ("invite.create", [10**9], "at most"),
    ("createLogStream", [{"raw": True}], "the option 'raw'"),
    ("createLogStream", [{"gt": "yesterday"}], "gt of createLogStream must be a number"),
    ("createLogStream", [{"gt": 10**400}], "must be a number"),
    ("createLogStream", [{"limit": 1.5}], "whole number"),
    ("createLogStream", [{"live": "false"}], "true or false"),
    ("createUserStream", [ANN.id], "takes an object"),
    ("createUserStream", [{"id": ANN.id, "seq": 3}], "the option 'seq'"),
    ("messagesByType", [], "type of messagesByType must be text"),
    ("latest", [{"limit": 1}], "the option 'limit'"),
]


async def test_bad_arguments_get_a_reason_and_change_nothing(pubs):
    pub = await pubs.start()
    script = await pubs.script(pub)
    manifest = await script.call("manifest")
    for method, arguments, reason in REFUSED:
        with pytest.raises(RemoteError, match=reason):
            if manifest.get(method) == "source":
                await source(script, method, *arguments)
            else:
                await script.call(method, *arguments)
    assert (await pub.clock(), await pub.invites()) == ({}, [])
