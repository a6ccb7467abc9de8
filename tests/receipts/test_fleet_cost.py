"""Receipts of 1,000 devices leave a quiet reconnect under 4 KiB. Run with -s for the figures."""

import io

import pytest

from ebt_node.node.node import services_of
from ebt_node.storage.archive import ndjson
from ebt_node.storage.feeds import indexes
from ebt_node.storage.formats import classic, logs, receipts
from ebt_node.storage.keys.identity import Identity
from tests.support.receipts import LOG, info, start_holder, stored, via, write

DEVICES = 1000


def feeds_of(device, hq_id):
    """The archive of a device that has written one entry, and asks headquarters for a receipt."""
    content = {"type": indexes.LOG_ANNOUNCEMENT, "name": LOG}
    first = classic.create(device, None, 1, content, 1)
    content = {"type": indexes.RECEIPT_ASK, "name": LOG, "readers": {hq_id: True}}
    second = classic.create(device, first.id, 2, content, 2)
    block = logs.create_block(device, LOG, None, 1, [21.5], 3)
    return b"".join(ndjson.archive_line(one.feed, one.body, 1) for one in (first, second, block))


async def cost(caller, relay):
    result = await caller.sync(relay.address)
    assert (result.received, result.sent) == (0, 0)
    return result.bytes_in + result.bytes_out


@pytest.mark.slow
async def test_a_quiet_reconnect_stays_small_in_both_directions_and_after_restarts(nodes):
    options = {name: {"logs": "*", "hops": 1, "listen": None} for name in ("hq", "device")}
    options["relay"] = {"logs": "*", "hops": 1}
    fleet = {"hq": await nodes.start("hq", **options["hq"])}
    hq = fleet["hq"]
    relay = fleet["relay"] = await start_holder(nodes, hq, name="relay")
    device = fleet["device"] = await start_holder(nodes, hq, name="device", listen=None)
    others = [Identity.generate() for _ in range(DEVICES - 1)]
    everyone = [device.id, *(other.id for other in others)]
    archive = b"".join(feeds_of(other, hq.id) for other in others)
    for node in hq, relay:
        await node.request(*everyone)
        await node.import_archive(io.BytesIO(archive))
    await write(device, 1, public=True)
    await device.retain(LOG, until_held_by=hq.id, entries=1)
    await write(hq, 1, "commands", public=True)
    await hq.retain("commands", until_held_by=everyone, entries=1)
    await via(relay, hq, device)
    commands = f"{hq.id}/commands"
    block = services_of(hq).ebt.holdings.heads[commands].id
    handed_in = [receipts.create(other, commands, 1, 1, block) for other in others]
    await services_of(relay).known_receipts.store(lambda _: handed_in)
    await via(relay, hq, device, hq, device)
    assert len(await stored(relay)) == len(await stored(hq)) == 2 * DEVICES
    assert len((await info(hq, log="commands")).receipts) == DEVICES
    assert set(await stored(device)) == {(commands, device.id), (f"{device.id}/{LOG}", hq.id)}

    for restarted in None, "relay", "hq", "device":
        if restarted:
            await nodes.stop(fleet[restarted])
            fleet[restarted] = await nodes.start(restarted, **options[restarted])
        costs = {name: await cost(fleet[name], fleet["relay"]) for name in ("hq", "device")}
        print(f"restarted: {restarted}; bytes: {costs}")
        assert max(costs.values()) < 4096

    # One new receipt is found without sending the others.
    newer = receipts.create(others[0], commands, 1, 2, bytes(32))
    await services_of(fleet["relay"]).known_receipts.store(lambda _: [newer])
    print("with one new receipt:", with_one := await cost(fleet["hq"], fleet["relay"]))
    assert with_one < 8192
    assert (await stored(fleet["hq"]))[commands, others[0].id] == (1, 2)
