"""The same story, told to a `Node`, an attached node, and the blocking form of each."""

import asyncio
import gzip
import inspect
import io
import math
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

import ebt_node
from ebt_node import (
    BlockingNode,
    Entry,
    GapError,
    InvalidInputError,
    InvalidMessageError,
    NetworkError,
    Node,
    NotFoundError,
    PublishRefusedError,
    StorageError,
    TopicEvent,
)
from tests.support.nodes import PATIENCE_SECONDS, collect, post
from tests.support.ssb_folders import dot_ssb

pytestmark = pytest.mark.slow


class Awaitable:
    """Lets async code drive a `BlockingNode`, by doing each step in a thread."""

    def __init__(self, node):
        self.node = node

    def __getattr__(self, name):
        member = getattr(self.node, name)
        if inspect.iscoroutinefunction(getattr(Node, name)):
            return lambda *args, **kwargs: asyncio.to_thread(member, *args, **kwargs)
        if name in ("read", "read_blob", "changes", "private_messages"):
            return lambda *args, **kwargs: self.iterate(member(*args, **kwargs))
        return member

    @asynccontextmanager
    async def subscribe(self, *args, **kwargs):
        with self.node.subscribe(*args, **kwargs) as events:
            yield self.iterate(events)

    async def iterate(self, items):
        while (item := await asyncio.to_thread(next, items, None)) is not None:
            yield item


@pytest.mark.parametrize("way", ["Node", "Node.attach", "BlockingNode", "BlockingNode.attach"])
async def test_every_way_to_hold_a_node_behaves_alike(way, nodes, homes, tmp_path, monkeypatch):
    home, places = homes("ann"), {"listen": "127.0.0.1:0", "libp2p": "127.0.0.1:0"}
    if way.endswith("attach"):
        home.serve("--libp2p", "127.0.0.1:0")
    monkeypatch.chdir(tmp_path)  # After `serve` has started elsewhere.
    async with asyncio.timeout(PATIENCE_SECONDS), AsyncExitStack() as stack:
        if way == "Node":
            ann = await stack.enter_async_context(Node("ann", **places))
        elif way == "Node.attach":
            ann = await stack.enter_async_context(Node.attach("ann"))
        elif way == "BlockingNode":
            ann = Awaitable(stack.enter_context(BlockingNode("ann", **places)))
        else:
            ann = Awaitable(stack.enter_context(BlockingNode.attach("ann")))
        bob = await nodes.start()
        for chapter in (write, odd_arguments, refusals, replicate, gaps, topics, pub, files):
            await chapter(ann, bob)
        waiting = asyncio.create_task(collect(ann.read("me", log="none", live=True)))
        await ann.status()
    assert await waiting == []
    with pytest.raises(StorageError):
        await ann.publish(post())


async def write(ann, bob):
    assert ann.address.endswith(ann.id[1:45]) and "/p2p/" in ann.libp2p_address
    first = await ann.publish({"type": "about", "about": ann.id, "name": "Ann", "n": (1.5, "é")})
    assert (first.author, first.sequence, first.content["n"]) == (ann.id, 1, [1.5, "é"])
    many = await ann.publish_many((post(number) for number in range(100)), expect=2)
    assert await collect(ann.read("me")) == [first, *many]
    assert await collect(ann.read(ann.id, start=3, end=9, limit=2, reverse=True)) == many[7:5:-1]
    assert (await ann.get(first.id)).to_json() == first.to_json()
    assert await ann.names() == {ann.id: "Ann"}

    values = [b"\xff", {1: (b"a",)}, {"$bytes": "text"}, math.inf, 2**64 - 1, 1.0, None, b"last"]
    last = await ann.append("log", *values)
    assert last == Entry(ann.id, "log", len(values), last.timestamp, b"last")
    values[1] = {1: [b"a"]}
    entries = await collect(ann.read("me", log="log"))
    assert (repr([entry.value for entry in entries]), entries[-1]) == (repr(values), last)

    changes = await collect(ann.changes())
    assert changes[0].message == first and changes[-1] == (changes[-1].cursor, last)
    live = ann.changes(changes[-1].cursor, live=True)
    appended = await asyncio.gather(*(ann.append("log", number) for number in range(150)))
    assert {(await anext(live)).message for _ in appended} == set(appended)
    await live.aclose()

    secret = await ann.publish_private(post("hush"), bob.id)
    assert (ann.decrypt(secret)["text"], ann.decrypt(first)) == ("hush", None)
    assert [found.message for found in await collect(ann.private_messages())] == [secret]


async def odd_arguments(ann, bob):
    message = await ann.publish({"type": "post", "nanoseconds": 1.7e18}, force=0)
    (read,) = await collect(ann.read("me", start=message.sequence, reverse=1, live=None))
    for found in (message, read, await ann.get(message.id)):
        assert repr(found.content["nanoseconds"]) == "1.7e+18"
    assert await ann.held_by(message, 0, timeout=10**30) == []
    assert await ann.get_blob(await ann.add_blob(memoryview(b"abcdef")[::2])) == b"ace"


async def refusals(ann, bob):
    for error, words, call in [
        (PublishRefusedError, "", lambda: ann.publish(post("other"), expect=1)),
        (InvalidMessageError, "type", lambda: ann.publish({"text": "no type"})),
        (InvalidInputError, "key must be text", lambda: ann.publish({"type": "post", 1: 2})),
        (InvalidInputError, "type bytes", lambda: ann.publish({"type": "post", "a": b""})),
        (InvalidInputError, "NaN", lambda: ann.publish({"type": "post", "a": math.nan})),
        (InvalidInputError, "use publish for one", lambda: ann.publish_many(post())),
        (InvalidMessageError, "must be an object", lambda: ann.publish(None)),
        (InvalidMessageError, "item 2: the content", lambda: ann.publish_many([post(), 3])),
        (InvalidInputError, "item 2: JSON", lambda: ann.publish_many([post(), {"type": b""}])),
        (InvalidInputError, "lone surrogate", lambda: ann.explain("me", log="a\udcff")),
        (InvalidInputError, "timeout", lambda: ann.caught_up(bob.id, timeout=None)),
        (InvalidInputError, "msgpack cannot", lambda: ann.append("log", object())),
        (InvalidInputError, "", lambda: ann.append("log")),
        (InvalidInputError, "not a feed id", lambda: ann.follow("nobody")),
        (InvalidInputError, "not a cursor", lambda: collect(ann.changes("nonsense"))),
        (InvalidInputError, "days", lambda: ann.create_invite(days=0)),
        (InvalidInputError, "cannot read missing", lambda: ann.import_archive("missing")),
        (InvalidInputError, "own files", lambda: ann.export_archive("ann/secret")),
        (NotFoundError, "not held", lambda: ann.get(f"%{'A' * 43}=.sha256")),
        (NotFoundError, "neither connected", lambda: ann.disconnect(bob.id)),
        (StorageError, "restore", lambda: ann.restore("backup")),
    ]:
        with pytest.raises(error, match=words or None) as raised:
            await call()
        assert type(raised.value) is error
    with pytest.raises(NotFoundError, match="no gossipsub link"):
        ann.rate_peer(bob.id, 1)


async def replicate(ann, bob):
    await bob.publish_many([post()] * 5)
    await bob.follow(ann.id)
    assert (await ann.follow(bob.id)).content["following"] is True
    synced = await ann.sync(bob.address)
    assert (type(synced), synced.received) == (ebt_node.SyncResult, 6)

    peer = await ann.connect(bob.address)
    assert (type(peer), peer.id, peer.connected) == (ebt_node.PeerInfo, bob.id, True)
    await bob.request(ann.id, log="log")
    for item in (await ann.publish(post()), await ann.append("log", (b"held",))):
        assert await ann.held_by(item, timeout=math.inf) == [bob.id]
    await ann.caught_up(bob.id, timeout=math.inf)
    assert await ann.clock() == await bob.clock()
    with pytest.raises(NetworkError):
        await ann.held_by(item, 2, timeout=0.01)
    await ann.share("log", bob.id)
    assert await ann.held_by(item, by=bob.id, timeout=math.inf) == [bob.id]
    retained = await ann.retain("log", until_held_by=[bob.id], entries=10**6, days=1)
    assert retained == ebt_node.Retained("log", ebt_node.Rule([bob.id], 10**6, 1), 1, [])
    status = await ann.status()
    assert (status.peers, status.progress) == (1, ann.progress())
    assert type(status.progress) is ebt_node.Progress
    assert [type(one) for one in (await ann.explain(bob.id)).peers] == [ebt_node.PeerExplanation]
    assert await ann.forks() == []
    await ann.disconnect(bob.id)
    assert await ann.peers() == []


async def gaps(ann, bob):
    await ann.request(bob.id, log="tail", keep=2)
    for value in range(6):
        await bob.append("tail", value, public=True)
    await ann.sync(bob.address)
    with pytest.raises(GapError, match="up to sequence 4") as raised:
        await collect(ann.read(bob.id, log="tail", start=2))
    told = []
    rest = await collect(ann.read(bob.id, log="tail", start=2, on_gap=told.append))
    assert [entry.sequence for entry in rest] == [5, 6]
    assert [(gap.feed, gap.last) for gap in (raised.value, *told)] == [(f"{bob.id}/tail", 4)] * 2
    assert (await ann.forget(bob.id, log="tail")).messages == 2


async def topics(ann, bob):
    await ann.connect(bob.address)
    async with ann.subscribe("chat", validator=lambda event: event.data != b"spam") as chat:
        assert [topic.subscriptions for topic in await ann.topics()] == [1]
        with pytest.raises(InvalidMessageError, match="validator"):
            await ann.broadcast("chat", "spam")
        await bob.broadcast("chat", b"spam", min_peers=1)
        await bob.broadcast("chat", b"\xff")
        assert await anext(chat) == TopicEvent("chat", bob.id, b"\xff")
        ann.rate_peer(bob.id, 1.5)
    async with bob.subscribe("news") as news:
        assert await ann.broadcast("news", b"\0\xff", min_peers=1) == 1
        assert (await anext(news)).data == b"\0\xff"
    async with ann.subscribe("busy", buffer=2) as busy:
        for number in range(30):
            await ann.broadcast("busy", str(number))
        events = [await anext(busy)]
        while events[-1].data != b"29":
            events.append(await anext(busy))
        assert events[0].missed
        assert sum(1 + event.missed for event in events) == 30


async def pub(ann, bob):
    data = bytes(range(256)) * 4000
    blob = await ann.add_blob(data)
    assert await ann.get_blob(blob) == await bob.get_blob(blob) == data
    assert await ann.get_blob(await ann.add_blob(b"")) == b""
    await ann.remove_blob(blob)
    with pytest.raises(NotFoundError):
        await ann.get_blob(blob, timeout=0)
    with pytest.raises(InvalidInputError, match="larger than"):
        await ann.add_blob(bytes(8 << 20))
    Path("photo.jpg").write_bytes(data)
    (photo,) = (await ann.append("camera", 1, attach=["photo.jpg"])).attachments
    assert b"".join(await collect(ann.read_blob(photo.id))) == data
    assert "attached" in [held.reason for held in await ann.blobs()]
    assert (await ann.gc_blobs(dry_run=True)).blobs == 0
    await ann.revoke_invite(await ann.create_invite(2, days=None, note="for Bob"))
    (invite,) = await ann.invites()
    assert (invite.note, invite.is_open(math.inf)) == ("for Bob", False)
    assert (await ann.use_invite(await bob.create_invite())).id == bob.id
    assert [known.id for known in await ann.pubs()] == [bob.id]
    assert (await ann.block(bob.id)).content["blocking"] is True
    assert (await ann.unfollow(bob.id)).content["following"] is False
    assert (await ann.unblock(bob.id)).content["blocking"] is False


async def files(ann, bob):
    archive, progress, rejected = io.BytesIO(), [], []
    count = await ann.export_archive(archive, "me", on_progress=lambda *at: progress.append(at))
    assert count > 250 and progress[-1] == (count, count)
    assert await ann.export_archive("archive.gz", ann.id) == count
    assert gzip.decompress(Path("archive.gz").read_bytes()) == archive.getvalue()
    assert await ann.import_archive("archive.gz") == ebt_node.ImportResult(0, count, 0)
    spoilt = io.BytesIO(archive.getvalue().replace(b'"Ann"', b'"Eve"'))
    done = await ann.import_archive(spoilt, on_rejected=lambda line, _: rejected.append(line))
    assert (done.rejected, rejected) == (1, [1])
    with pytest.raises(ZeroDivisionError):
        await ann.import_archive("archive.gz", on_progress=lambda *_: 1 / 0)

    backup = await ann.backup("backup")
    assert (backup.path, backup.bytes) == ("backup", Path("backup").stat().st_size)
    assert (await ann.verify()).ok
    folder = dot_ssb(Path(), blobs=[b"old"])
    (folder / "secret").write_bytes(Path("ann/secret").read_bytes())
    assert (await ann.move_in(folder)).blobs == 1
