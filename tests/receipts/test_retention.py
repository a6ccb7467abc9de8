"""`retain` trims an own log once all the conditions of its rule allow it, and no sooner."""

import sqlite3
from contextlib import closing

import pytest

from ebt_node import InvalidInputError, Node, Rule
from ebt_node.node.logs import retention
from ebt_node.node.node import services_of
from ebt_node.node.runtime import now_ms
from ebt_node.storage.feeds.retention import DAY_MS
from ebt_node.storage.keys.identity import Identity
from tests.support.nodes import collect, eventually
from tests.support.receipts import (
    LOG,
    extent,
    info,
    start_device,
    start_holder,
    stored,
    via,
    warnings,
    write,
)


def days_later(monkeypatch, days):
    monkeypatch.setattr(retention, "now_ms", lambda: now_ms() + days * DAY_MS)


async def test_a_sync_ends_with_what_the_reader_holds_trimmed(nodes):
    device = await start_device(nodes)
    hq = await start_holder(nodes, device)
    await device.share(LOG, hq.id)
    assert (await device.retain(LOG, until_held_by=[hq.id])).warnings == []
    for last in 3, 6:
        await write(device, 3)
        assert await extent(device) == (last - 2, last)
        await device.sync(hq.address)
        assert await extent(device) == (last + 1, last)
    assert [entry.sequence for entry in await collect(hq.read(device.id, log=LOG))] == [
        *range(1, 7)
    ]


async def test_the_rule_runs_on_the_side_that_was_dialled_too(nodes):
    device = await nodes.start()
    hq = await start_holder(nodes, device)
    await write(device, 3, public=True)
    await device.retain(LOG, until_held_by=hq.id)
    await hq.sync(device.address)
    assert await extent(device) == (4, 3)


async def test_every_condition_must_allow_it(nodes, monkeypatch):
    device = await start_device(nodes)
    quick, slow = [await start_holder(nodes, device) for _ in range(2)]
    await device.retain(LOG, until_held_by=[quick.id, slow.id], entries=2, days=1)
    await write(device, 3, public=True)
    await via(slow, device)
    await write(device, 3)
    await via(quick, device)
    assert await extent(device) == (1, 6)
    days_later(monkeypatch, 2)
    await write(device, 1)
    await via(quick, device)
    assert await extent(device) == (4, 7)
    await via(slow, device)
    assert await extent(device) == (6, 7)


async def test_only_whole_blocks_go(nodes):
    device = await start_device(nodes)
    for _ in range(3):
        await device.append(LOG, *range(10))
    retained = await device.retain(LOG, entries=11)
    assert retained.first == 11
    assert "even if no other node has them" in retained.warnings[0]


async def test_a_rule_survives_a_restart_and_runs_at_the_start(nodes, monkeypatch):
    device = await start_device(nodes, "device")
    await device.retain(LOG, days=1.5)
    await write(device, 2)
    await nodes.stop(device)
    days_later(monkeypatch, 2)
    found = await info(await start_device(nodes, "device"))
    assert (found.first, found.rule) == (3, Rule([], None, 1.5))


@pytest.mark.slow
async def test_entries_go_as_they_grow_old(nodes):
    device = await start_device(nodes)
    await write(device, 2)
    await device.retain(LOG, days=300 / DAY_MS)

    async def is_empty():
        return await extent(device) == (3, 2)

    await eventually(is_empty)


async def test_appends_share_their_trims_and_the_last_runs_as_the_node_closes(nodes, tmp_path):
    device = await start_device(nodes, "device")
    await device.retain(LOG, entries=5)
    before = services_of(device).committer.commits
    await write(device, 100)
    assert services_of(device).committer.commits - before < 130
    await nodes.stop(device)
    async with Node(tmp_path / "device", readonly=True) as closed:
        assert await extent(closed) == (96, 100)


async def test_the_disk_stays_flat(nodes, tmp_path):
    device = await start_device(nodes, "device")
    hq = await start_holder(nodes, device)
    await device.retain(LOG, until_held_by=hq.id)
    sizes = []
    for _ in range(4):
        await write(device, 4, size=200_000, public=True)
        await device.sync(hq.address)
        sizes.append(sum(file.stat().st_size for file in (tmp_path / "device").glob("store*")))
    assert max(sizes) < 600_000


async def test_all_ends_the_rule_and_its_ask(nodes):
    device = await start_device(nodes)
    hq = await start_holder(nodes, device)
    await write(device, 1, public=True)
    await device.retain(LOG, until_held_by=hq.id)
    await via(hq, device)
    assert (await device.retain(LOG, all=True)).rule is None
    await write(device, 2)
    await via(hq, device)
    found = await info(device)
    assert (found.first, found.rule, found.receipts, await stored(hq)) == (2, None, {}, {})
    assert (await hq.verify()).ok


async def test_a_feed_whose_receipt_cannot_come_is_named_at_once_and_by_status(nodes):
    device, stranger = await start_device(nodes), Identity.generate().id
    await write(device, 1)
    (warning,) = (await device.retain(LOG, until_held_by=stranger)).warnings
    assert f"{stranger} cannot read the private log 'sensor'" in warning
    assert await warnings(device) == warning
    summary = " ".join((await device.explain("me", log=LOG)).summary)
    assert f"waits for a receipt from {stranger}. But {warning}." in summary
    await device.share(LOG, stranger)
    assert await warnings(device) == ""
    await device.block(stranger)
    assert f"you block {stranger}" in await warnings(device)


@pytest.mark.parametrize("damage", ["receipt", "block"])
async def test_damage_frees_nothing_and_stops_nothing(nodes, tmp_path, damage):
    device = await start_device(nodes, "device")
    hq = await start_holder(nodes, device)
    await write(device, 3, public=True)
    await device.retain(LOG, until_held_by=hq.id, entries=3)
    await via(hq, device)
    await nodes.stop(device)
    with closing(sqlite3.connect(tmp_path / "device" / "store.sqlite")) as db, db:
        table = "counted_receipts" if damage == "receipt" else "records"
        db.execute(f"UPDATE {table} SET checksum = 0 WHERE hex(body) LIKE '01%'")
        db.execute("UPDATE retention SET entries = 1")
    device = await start_device(nodes, "device")
    assert services_of(device).ebt.holdings.heads[f"{device.id}/{LOG}"].first == 1
    assert ("damaged" in await warnings(device)) == (damage == "block")


async def test_a_default_reader_of_a_new_log_is_not_warned_of(nodes):
    reader = Identity.generate().id
    device = await start_device(nodes, settings={"readers": [reader]})
    assert (await device.retain(LOG, until_held_by=reader)).warnings == []


@pytest.mark.slow
def test_the_command(homes):
    device, hq = homes("device"), homes("hq")
    hq.run("request", device.id, "--log", LOG)
    address = hq.serve().address
    assert "cannot read" in device.run("retain", LOG, "--until-held-by", hq.id).stderr
    device.serve()
    device.run("share", LOG, hq.id)
    device.run("append", LOG, 1)
    device.run("sync", address)
    found = device.one("logs")
    assert (found["first"], found["receipts"]) == (2, {hq.id: 1})
    assert found["rule"] == {"until_held_by": [hq.id], "entries": None, "days": None}
    assert "is held whole" in hq.run("request", device.id, "--log", LOG, "--keep", 1).stderr
    assert "no other node has them" in device.run("retain", LOG, "--days", 7).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"entries": -1}, "entries must be"),
        ({"entries": True}, "entries must be"),
        ({"days": float("nan")}, "days must be"),
        ({"days": "1"}, "days must be"),
        ({"until_held_by": "me"}, "another node"),
        ({"until_held_by": ["hq"]}, "not a feed id"),
        ({"until_held_by": None}, "must be a feed id"),
        ({}, "no condition"),
        ({"until_held_by": []}, "no condition"),
        ({"all": True, "entries": 1}, "takes no condition"),
    ],
)
async def test_a_bad_rule_is_refused(nodes, options, cause):
    device = await start_device(nodes)
    with pytest.raises(InvalidInputError, match=cause):
        await device.retain(LOG, **options)
    assert await device.logs() == []
