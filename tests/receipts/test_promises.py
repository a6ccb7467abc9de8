"""A reader keeps what it has signed for, and signs for nothing that it could not keep."""

import os
import shutil
from types import SimpleNamespace

from ebt_node import Node, Rule
from ebt_node.node.node import services_of
from ebt_node.node.replication.disk_space import ALLOWANCE_BYTES
from ebt_node.storage.feeds import eviction
from tests.support.nodes import collect, head, post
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

BUDGET = 100_000
WITH_BUDGET = {"settings": {"disk_budget": BUDGET}}


async def used(node):
    await services_of(node).eviction.settle()
    return await services_of(node).opened.store.read(eviction.used)


async def test_a_reader_with_a_window_signs_nothing_until_it_holds_the_whole(nodes):
    device, hq = await start_device(nodes), await nodes.start()
    await hq.request(device.id, log=LOG, keep=100)
    await write(device, 3, public=True)
    await device.retain(LOG, until_held_by=hq.id)
    await via(hq, device)
    assert (await stored(hq), await extent(device)) == ({}, (1, 3))
    assert "`keep` would drop the entries" in await warnings(hq)
    await hq.request(device.id, log=LOG)
    await via(hq, device)
    assert (await extent(device), await warnings(hq)) == ((4, 3), "")


async def test_a_later_window_drops_nothing_that_was_promised_and_forget_does(nodes):
    device, hq = await start_device(nodes), await nodes.start("hq")
    await hq.request(device.id, log=LOG)
    await device.retain(LOG, until_held_by=hq.id)
    await write(device, 5, public=True)
    await via(hq, device)
    await hq.request(device.id, log=LOG, keep=1)
    for restart in False, True:
        if restart:
            await nodes.stop(hq)
            hq = await nodes.start("hq")
        last = (await write(device, 5)).sequence
        await via(hq, device)
        assert await extent(hq, device) == (1, last)
        assert "`keep` is not applied" in await warnings(hq)
    await hq.forget(device.id, log=LOG)
    assert (await hq.logs(), await stored(hq), await warnings(hq)) == ([], {}, "")


async def test_the_budget_spares_promised_entries_and_the_keys_to_them(nodes):
    device, chatty = await start_device(nodes), await start_device(nodes)
    hq = await start_holder(nodes, device, chatty, **WITH_BUDGET)
    await device.share(LOG, hq.id)
    await device.retain(LOG, until_held_by=hq.id)
    await write(device, 3)
    await via(hq, device)
    await hq.unfollow(device.id)  # What nobody wants would be the first to go.
    await chatty.publish_many([post("x" * 7000)] * 20)
    await via(hq, chatty)
    assert await used(hq) <= BUDGET
    assert head(hq, chatty.id) == 0
    assert len(await collect(hq.read(device.id, log=LOG))) == 3


async def test_an_ask_does_not_defeat_the_budget(nodes):
    stranger = await start_device(nodes)
    hq = await start_holder(nodes, stranger, **WITH_BUDGET)
    await stranger.retain(LOG, until_held_by=hq.id)
    for _ in range(4):
        await write(stranger, 1, size=30_000, public=True)
        await via(hq, stranger)
        assert await used(hq) <= BUDGET
        if (await info(stranger)).last == 3:
            assert "the disk budget has no room" in await warnings(hq)
    assert (await extent(hq, stranger), await extent(stranger)) == ((1, 2), (3, 4))
    await stranger.publish_many([post("x" * 7000)] * 20)
    await via(hq, stranger)
    assert await used(hq) <= BUDGET
    assert len(await collect(hq.read(stranger.id, log=LOG))) == 2
    assert (await hq.verify()).ok


async def test_a_relay_short_of_room_drops_receipted_entries_first_and_for_good(nodes):
    device, other = await start_device(nodes), await start_device(nodes)
    relay = await start_holder(nodes, device, other, name="relay", **WITH_BUDGET)
    hq = await start_holder(nodes, device, listen=None)
    await device.retain(LOG, until_held_by=hq.id, entries=100)
    await write(device, 2, size=20_000, public=True)
    await via(relay, device, hq)
    await write(device, 1, size=20_000)
    await write(other, 1, size=50_000, public=True)
    await via(relay, device, other)
    assert await used(relay) <= BUDGET
    assert (await extent(relay, device), await extent(relay, other)) == ((3, 3), (1, 1))
    await nodes.stop(relay)
    relay = await nodes.start("relay", logs="*", **WITH_BUDGET)
    assert (await device.sync(relay.address)).sent == 0
    await via(relay, hq, device)
    assert (await info(device)).receipts == {hq.id: 3}


async def test_a_restore_keeps_the_later_rule_and_the_later_promises(nodes, tmp_path):
    device, hq = await nodes.start("device"), await nodes.start("hq")
    await hq.request(device.id, log=LOG, keep=1)
    await device.retain("notes", entries=1)
    for name, node in ("device", device), ("hq", hq):
        await node.backup(tmp_path / f"{name}.backup")
    await device.retain("notes", all=True)
    await device.retain(LOG, until_held_by=hq.id)
    await hq.request(device.id, log=LOG)
    await write(device, 2, public=True)
    await via(hq, device)
    for name, node in ("device", device), ("hq", hq):
        await nodes.stop(node)
        await Node(tmp_path / name).restore(tmp_path / f"{name}.backup")
    device, hq = await nodes.start("device"), await nodes.start("hq")
    assert {one.log: one.rule for one in await device.logs()} == {LOG: Rule([hq.id], None, None)}
    assert services_of(hq).ebt.holdings.windows == {}


async def test_a_relay_near_its_disks_reserve_drops_only_what_it_carries_and_is_signed_for(
    nodes, monkeypatch
):
    device = await start_device(nodes)
    relay, hq = [await start_holder(nodes, device, name=name) for name in ("relay", None)]
    await device.share(LOG, hq.id)
    await device.share("shared", hq.id, relay.id)
    for log in LOG, "shared", "public":
        await write(device, 2, log, public=log == "public")
        await device.retain(log, until_held_by=hq.id)
    await via(relay, device, hq)
    nearly_full = SimpleNamespace(total=100 << 30, free=(1 << 30) + 1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    for _ in range(2):
        await device.append(LOG, os.urandom(ALLOWANCE_BYTES))
        await via(relay, device)
    held = {one.log: (one.first, one.last) for one in await relay.logs()}
    assert held == {LOG: (3, 4), "shared": (1, 2), "public": (1, 2)}
