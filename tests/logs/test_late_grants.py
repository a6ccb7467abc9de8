"""A grant may come after its blocks. Each entry is still given once, and no cursor misses one."""

import asyncio
import io
import random

import pytest

from ebt_node import Entry, GapError, InvalidInputError, Node
from tests.support.nodes import collect, eventually, post
from tests.support.private_logs import values
from tests.support.twins import archive_of, keeper_of


def quiet(_):
    pass


def names(changes):
    return [(getattr(one.message, "log", None), one.message.sequence) for one in changes]


@pytest.fixture
async def ann(nodes):
    return await nodes.start()


@pytest.mark.parametrize("seed", range(6))
async def test_in_any_order_of_arrival_and_from_any_cursor(nodes, ann, seed, monkeypatch):
    dice, bob = random.Random(seed), await nodes.start()
    monkeypatch.setattr("ebt_node.storage.feeds.changes.PAGE_RECORDS", dice.choice([1, 2, 500]))
    monkeypatch.setattr("ebt_node.storage.feeds.changes.PAGE_PASSED", dice.choice([1, 3, 500]))
    for _ in range(14):
        log = dice.choice("ab")
        await ann.append(log, *range(dice.randint(1, 3)))
        if dice.random() < 0.5:
            await ann.share(log, bob.id, from_now=dice.random() < 0.7)
        elif dice.random() < 0.5:
            await ann.unshare(log, bob.id)
    for log in "ab":
        await ann.share(log, bob.id)
    queues = {}
    for line in await archive_of(ann):
        queues.setdefault(line.split(b",")[0] if b'"block"' in line else b"", []).append(line)

    seen, filtered = [], []
    while any(queues.values()):
        line = dice.choice([queue for queue in queues.values() if queue]).pop(0)
        await bob.import_archive(io.BytesIO(line))
        for so_far, log in ((seen, None), (filtered, "b")):
            more = bob.changes(so_far[-1].cursor if so_far else None, log=log, on_closed=quiet)
            so_far += (await collect(more))[: dice.choice([0, 1, 2, 99])]
    seen += await collect(bob.changes(seen[-1].cursor))
    filtered += await collect(bob.changes(filtered[-1].cursor if filtered else None, log="b"))

    assert sorted(names(seen), key=str) == sorted(names(await collect(ann.changes())), key=str)
    assert seen == await collect(bob.changes(on_closed=quiet))
    assert filtered == [one for one in seen if getattr(one.message, "log", None) == "b"]
    for at in range(0, len(seen), 5):
        assert await collect(bob.changes(seen[at].cursor)) == seen[at + 1 :]


@pytest.mark.parametrize("readonly", [False, True])
async def test_a_live_reader_is_warned_at_once_and_goes_on_when_it_is_let_in(nodes, ann, readonly):
    await ann.append("sensor", 1, 2)
    bob = await keeper_of(nodes, ann, name="bob")
    await bob.connect(ann.address)
    reader = await nodes.start("bob", readonly=True, listen=None) if readonly else bob
    told = []
    entries = reader.read(ann.id, log="sensor", live=True, on_closed=told.append)
    changes = reader.changes(log="sensor", live=True, on_closed=told.append)
    first = asyncio.gather(anext(entries), anext(changes))
    await eventually(lambda: len(told) == 2)
    assert all(f"share LOG {bob.id}" in str(warning) for warning in told)
    await ann.append("sensor", 3)
    await ann.share("sensor", bob.id)
    entry, change = await first
    assert entry == change.message and entry.value == 1

    await ann.unshare("sensor", bob.id)
    await ann.append("sensor", 4)
    assert [(await anext(entries)).value for _ in range(2)] == [2, 3]
    after_revocation = asyncio.ensure_future(anext(entries))
    await eventually(lambda: len(told) == 3)
    assert "entry 4 " in str(told[-1])
    await ann.share("sensor", bob.id, from_now=True)
    await ann.append("sensor", 5)
    assert (await after_revocation).value == 5
    assert [(await anext(changes)).message.value for _ in range(3)] == [2, 3, 5]


async def test_a_live_read_does_not_pass_a_block_whose_grant_is_only_late(nodes, ann):
    bob, cat = await nodes.several(2)
    await ann.share("sensor", bob.id, cat.id)
    await ann.append("sensor", 1)
    early = (await archive_of(ann)).read()
    await ann.unshare("sensor", cat.id)
    await ann.append("sensor", 2)
    blocks = b"".join(line for line in await archive_of(ann) if b'"block"' in line)
    await bob.import_archive(io.BytesIO(early + blocks))
    told = []
    reading = asyncio.create_task(values(bob, ann, live=True, limit=3, on_closed=told.append))
    await eventually(lambda: told)
    await ann.unshare("sensor", bob.id)
    await ann.share("sensor", bob.id, from_now=True)
    await ann.append("sensor", 3)
    await bob.import_archive(await archive_of(ann))
    assert await reading == [1, 2, 3]


async def test_a_live_read_that_waits_for_its_key_starts_at_what_is_then_held(nodes, ann):
    bob, told = await nodes.start(), []
    await ann.append("sensor", 1)
    await bob.request(ann.id, log="sensor", keep=1)
    await bob.sync(ann.address)
    reading = asyncio.create_task(values(bob, ann, live=True, limit=1, on_closed=told.append))
    await eventually(lambda: told)
    for value in (2, 3):
        await ann.append("sensor", value)
    await bob.sync(ann.address)
    await ann.share("sensor", bob.id, from_now=True)
    await ann.append("sensor", 4)
    await bob.sync(ann.address)
    assert await reading == [4]


async def test_entries_dropped_between_a_grant_and_its_reader_are_a_gap(nodes, ann):
    for value in (1, 2, 3):
        await ann.append("sensor", value)
    bob = await keeper_of(nodes, ann)
    await ann.publish(post())
    await bob.sync(ann.address)
    cursor = (await collect(bob.changes(on_closed=quiet)))[-1].cursor
    await ann.share("sensor", bob.id)
    await bob.sync(ann.address)
    await bob.request(ann.id, log="sensor", keep=1)
    with pytest.raises(GapError) as gap:
        await collect(bob.changes(cursor))
    assert gap.value.last == 2
    assert names(await collect(bob.changes(gap.value.cursor))) == [("sensor", 3)]


async def test_a_forgotten_author_takes_its_keys_along(nodes, ann):
    bob = await keeper_of(nodes, ann, name="bob")
    await ann.share("sensor", bob.id)
    await ann.append("sensor", 1)
    await bob.sync(ann.address)
    async with Node(nodes.folder / "bob", readonly=True) as reader:
        assert names(await collect(reader.changes(log="*"))) == [("sensor", 1)]
        await bob.forget(ann.id)
        blocks = b"".join(line for line in await archive_of(ann) if b'"block"' in line)
        await bob.import_archive(io.BytesIO(blocks))
        assert await collect(reader.changes(on_closed=quiet)) == []
        await bob.import_archive(await archive_of(ann))
        assert names(await collect(reader.changes(log="*"))) == [("sensor", 1)]


async def test_changes_of_one_author_or_of_some_logs(nodes, ann):
    bob = await nodes.start()
    for node in (ann, bob):
        for log in ("pump-1", "pump-2", "[odd]"):
            await node.append(log, 0, public=True)
    await bob.import_archive(await archive_of(ann))

    async def chosen(**filters):
        found = [change.message async for change in bob.changes(**filters)]
        return sorted(
            (one.author == ann.id, one.log if isinstance(one, Entry) else "") for one in found
        )

    assert await chosen(feed=ann.id, log="pump-*") == [(True, "pump-1"), (True, "pump-2")]
    assert await chosen(log="[odd]") == [(False, "[odd]"), (True, "[odd]")]
    assert [log for _, log in await chosen(feed="me")] == ["", "", "", "[odd]", "pump-1", "pump-2"]
    for bad in ({"log": ""}, {"log": 5}, {"feed": "ann"}):
        with pytest.raises(InvalidInputError):
            bob.changes(**bad)
