"""What an app does with one node: publish, read, look up, and follow the changes."""

import asyncio
import stat

import pytest

import ebt_node
from ebt_node import (
    HomeBusyError,
    InvalidInputError,
    NetworkError,
    Node,
    NotFoundError,
    PublishRefusedError,
    StorageError,
)
from ebt_node.node.node import services_of
from ebt_node.storage.db import meta
from ebt_node.storage.feeds import message_ids, reading
from ebt_node.storage.keys.identity import write_secret
from tests.support.nodes import collect, post
from tests.support.signed import BOB


async def sequences(items):
    return [item.sequence async for item in items]


async def take_sequences(changes, count):
    return [(await anext(changes)).message.sequence for _ in range(count)]


async def test_a_home_keeps_its_identity_and_feed_for_its_owner_alone(tmp_path):
    async with Node(tmp_path / "ann") as ann:
        message = await ann.publish(post())
    async with Node(str(tmp_path / "ann")) as again:
        assert again.id == ann.id
        assert await collect(again.read("me")) == [message]
        assert (await again.publish(post())).value["previous"] == message.id
    for name in (".", "secret", "store.sqlite"):
        assert stat.S_IMODE((tmp_path / "ann" / name).stat().st_mode) & 0o077 == 0


@pytest.mark.parametrize("log", [None, "sensor"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, range(1, 10)),
        ({"start": 0}, range(1, 10)),
        ({"start": 2, "end": 7}, range(2, 8)),
        ({"start": 5, "limit": 3}, range(5, 8)),
        ({"start": 10}, []),
        ({"start": 10**30}, []),
        ({"limit": 0}, []),
        ({"start": 7, "end": 2}, []),
        ({"reverse": True}, range(9, 0, -1)),
        ({"reverse": True, "limit": 4}, range(9, 5, -1)),
        ({"reverse": True, "start": 2, "end": 5}, range(5, 1, -1)),
        ({"live": True, "end": 9}, range(1, 10)),
        ({"live": True, "limit": 9}, range(1, 10)),
    ],
)
async def test_reads_by_range(nodes, monkeypatch, log, options, expected):
    monkeypatch.setattr("ebt_node.node.feeds.pages.MAX_RECORDS", 2)
    ann = await nodes.start()
    for _ in range(3):
        await (ann.append(log, 1, 2, 3) if log else ann.publish_many(map(post, range(3))))
    assert await sequences(ann.read(ann.id, log=log, **options)) == list(expected)


async def test_a_live_read_has_no_gap_and_no_repeat_and_ends_with_the_node(nodes):
    ann = await nodes.start("ann")
    await ann.publish_many(map(post, range(600)))
    reading = asyncio.create_task(sequences(ann.read("me", live=True, end=700)))
    endless = asyncio.create_task(sequences(ann.read(BOB.id, live=True)))
    changes = ann.changes(live=True)
    following = asyncio.create_task(take_sequences(changes, 700))
    for number in range(100):
        await ann.publish(post(number))
    assert await reading == await following == list(range(1, 701))
    rest = asyncio.create_task(collect(changes))
    await nodes.stop(ann)
    assert await endless == await rest == []


async def test_a_readonly_node_follows_a_running_one_and_writes_nothing(nodes):
    ann = await nodes.start("ann")
    reader = await nodes.start("ann", readonly=True)
    live, changes = reader.read("me", live=True), reader.changes(live=True)
    waiting = asyncio.gather(anext(live), anext(changes))
    message = await ann.publish(post())
    read, change = await waiting
    assert read == change.message == await reader.get(message.id) == message
    with pytest.raises(StorageError, match="read-only"):
        await reader.publish(post())


async def test_changes_resume_from_any_cursor_after_a_restart(nodes):
    ann = await nodes.start("ann")
    await ann.publish(post())
    await ann.append("sensor", 1, 2, 3)
    await ann.publish(post())
    changes = await collect(ann.changes())
    assert [change.message.sequence for change in changes] == [1, 2, 1, 2, 3, 3]
    await nodes.stop(ann)
    ann = await nodes.start("ann")
    for done, change in enumerate(changes, start=1):
        assert await collect(ann.changes(after=change.cursor)) == changes[done:]
    with pytest.raises(InvalidInputError, match="another store"):
        await collect((await nodes.start()).changes(after=changes[0].cursor))
    with pytest.raises(InvalidInputError, match="not a cursor"):
        await collect(ann.changes(after="7"))


async def test_get_finds_a_message_before_and_after_it_is_indexed(nodes, monkeypatch):
    monkeypatch.setattr(message_ids, "MAX_UNINDEXED", 3)
    ann = await nodes.start()
    early = await ann.publish_many(map(post, range(5)))
    assert await ann.get(early[2].id) == early[2]
    late = await ann.publish(post())
    assert [await ann.get(f' "{m.id}" ') for m in (*early, late)] == [*early, late]
    with pytest.raises(NotFoundError):
        await (await nodes.start()).get(late.id)


async def test_expect_makes_a_retry_safe(nodes):
    ann = await nodes.start()
    first = await ann.publish(post(1), expect=1)
    assert await ann.publish(post(1), expect=1) == first
    batch = await ann.publish_many([post(1), post(2)], expect=1)
    assert [message.sequence for message in batch] == [1, 2]
    for expect in (1, 4):
        with pytest.raises(PublishRefusedError, match="the next is 3"):
            await ann.publish(post("other"), expect=expect)
    assert await ann.clock() == {ann.id: 2}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (post("x" * 8000), "over the limit of 8192"),
        ({"text": "no type"}, '"type"'),
        ("plain text", '"type"'),
        (None, '"type"'),
        ({"type": "post", "when": float("nan")}, "NaN"),
        ({"type": "post", "data": b"bytes"}, "bytes"),
    ],
)
async def test_a_bad_content_costs_its_batch_and_nobody_elses(nodes, content, cause):
    ann = await nodes.start()
    bad, good = await asyncio.gather(
        ann.publish_many([post(), content]), ann.publish(post()), return_exceptions=True
    )
    assert isinstance(bad, InvalidInputError)
    assert "item 2" in str(bad)
    assert cause in str(bad)
    assert await collect(ann.read("me")) == [good]


async def test_a_cancelled_publish_leaves_the_node_in_step_with_its_store(nodes):
    ann = await nodes.start("ann")
    publishing = asyncio.create_task(ann.publish(post()))
    await asyncio.sleep(0)
    publishing.cancel()
    last = await ann.publish(post())
    assert (await ann.status()).messages == last.sequence == len(await collect(ann.read("me")))


async def test_a_second_writer_is_told_who_holds_the_home_or_waits_its_turn(nodes):
    ann = await nodes.start("ann")
    with pytest.raises(HomeBusyError, match=r"held by process \d+"):
        await nodes.start("ann")
    waiting = asyncio.create_task(nodes.start("ann", wait=30))
    await nodes.stop(ann)
    assert (await waiting).id == ann.id


async def test_each_way_of_failing_to_connect_names_its_cause(nodes, tmp_path):
    ann, bob, gone = await nodes.several(3)
    foreign = await nodes.start(caps="A" * 43 + "=")
    place, closed = ann.address.partition("~")[0], gone.address
    await nodes.stop(gone)
    for address, error, cause in [
        (f"{place}~shs:{BOB.id[1:45]}", NetworkError, "key"),
        (foreign.address, NetworkError, "network"),
        (closed, NetworkError, "refused"),
        (place, InvalidInputError, "~shs:"),
        (bob.address, InvalidInputError, "own address"),
    ]:
        with pytest.raises(error, match=cause):
            await bob.connect(address)
    assert await bob.peers() == []
    with pytest.raises(NetworkError, match="in use"):
        await nodes.start("late", listen=place.removeprefix("net:"))
    await nodes.start("late")  # The failed start released its home.
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="cannot write to the home"):
        await nodes.start("file/home")


async def test_a_node_says_when_it_is_not_open_or_listens_nowhere():
    node = Node(None)
    with pytest.raises(StorageError, match="not open"):
        await node.publish(post())
    async with node:
        with pytest.raises(NetworkError, match="listens nowhere"):
            _ = node.address
    for call in (node.publish(post()), node.clock()):
        with pytest.raises(StorageError, match="closed"):
            await call


def test_every_public_name_loads_and_every_error_has_the_one_base():
    public = [getattr(ebt_node, name) for name in ebt_node.__all__]
    errors = [kind for kind in public if isinstance(kind, type) and issubclass(kind, Exception)]
    assert errors
    assert all(issubclass(error, ebt_node.EbtError) for error in errors)


async def test_a_change_that_fails_midway_costs_no_other_change_of_its_commit(nodes):
    ann = await nodes.start("ann")

    def fail_midway(db):
        meta.put(db, "half", 1)
        raise StorageError("it broke")

    before = asyncio.create_task(ann.publish(post(1)))
    after = asyncio.create_task(ann.publish(post(2)))
    with pytest.raises(StorageError, match="it broke"):
        await services_of(ann).committer.submit(fail_midway)
    assert [await before, await after] == await collect(ann.read("me"))
    assert await services_of(ann).opened.store.read(meta.get, "half") is None


async def test_force_lifts_a_hold_only_if_it_signs(nodes, tmp_path):
    write_secret(tmp_path / "secret", BOB)
    bob = await nodes.start("bob", secret=tmp_path / "secret")
    with pytest.raises(InvalidInputError):
        await bob.publish({"no": "type"}, force=True)
    with pytest.raises(PublishRefusedError):
        await bob.publish(post())
    await bob.publish(post(), force=True)
    await nodes.stop(bob)
    assert (await (await nodes.start("bob")).publish(post())).sequence == 2


async def test_a_live_reader_gets_from_memory_what_the_store_gives(nodes, monkeypatch):
    ann = await nodes.start()
    await ann.publish_many(map(post, range(3)))
    await ann.append("sensor", 1, 2, 3)
    stored = [await collect(ann.read("me", start=4)), await collect(ann.read("me", log="sensor"))]
    monkeypatch.setattr(reading, "page", lambda *_: pytest.fail("it read the store"))
    assert await collect(ann.read("me", start=4, limit=1, live=True)) == stored[0]
    assert await collect(ann.read("me", log="sensor", end=2, live=True)) == stored[1][:2]


@pytest.mark.parametrize("method", ["import_archive", "export_archive", "backup", "move_in"])
@pytest.mark.parametrize("path", [None, 7, "", "a\0b", "\ud800"])
async def test_what_is_no_path_is_refused_by_name(nodes, method, path):
    with pytest.raises(InvalidInputError, match="not a file's path"):
        await getattr(await nodes.start(), method)(path)


async def test_publish_many_refuses_what_is_no_list(nodes):
    with pytest.raises(InvalidInputError, match="takes a list"):
        await (await nodes.start()).publish_many(None)
