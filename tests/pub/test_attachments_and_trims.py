"""Attachments with receipts, retention and trims."""

import os

import pytest

from ebt_node import NetworkError, Node, NotFoundError
from tests.pub.test_attachments import LOG, PHOTO, blob_files, entries, has_blobs, holder_of
from tests.support.nodes import eventually


async def fleet(nodes, public=False, **relay_options):
    device = await nodes.start("device")
    relay = await holder_of(nodes, device, "relay", **relay_options)
    hq = await holder_of(nodes, device, "hq")
    await device.append(LOG, "start", public=public)
    if not public:
        await device.share(LOG, hq.id)
    await device.retain(LOG, until_held_by=[hq.id])
    return device, relay, hq


async def signed(device, hq):
    (log,) = await device.logs("me")
    return log.receipts.get(hq.id, 0)


async def test_no_receipt_covers_a_missing_attachment_and_one_follows_the_blob(nodes):
    device, relay, hq = await fleet(nodes)
    entry = await device.append(LOG, "photo", attach=[PHOTO])
    await device.append(LOG, "later")
    (blob,) = await device.blobs()
    stored = await device.get_blob(blob.id)
    await device.remove_blob(entry.attachments[0].id)
    for node in (device, hq, device):
        await node.sync(relay.address)
    assert len(await entries(hq, device)) == 3
    assert await signed(device, hq) == 1

    await hq.connect(relay.address)
    await device.connect(relay.address)
    await device.add_blob(stored)

    async def is_signed():
        return await signed(device, hq) == 3

    await eventually(is_signed)
    assert await hq.get_blob(entry.attachments[0].id, timeout=0) == PHOTO


@pytest.mark.slow
async def test_a_device_and_a_blind_relay_stay_flat_while_headquarters_gets_every_file(nodes):
    device, relay, hq = await fleet(nodes, settings={"pub": {"blob_budget": 6000}})
    photos = [os.urandom(2500) for _ in range(5)]
    for photo in photos:
        await device.append(LOG, "photo", attach=[photo])
        for node in (device, hq, device):
            await node.sync(relay.address)
        assert blob_files(nodes, "device") == []
    assert sum(blob.size for blob in await relay.blobs()) <= 6000
    files = [file for entry in await entries(hq, device) for file in entry.attachments]
    assert [await hq.get_blob(file.id, timeout=0) for file in files] == photos


@pytest.mark.parametrize("public", [False, True])
@pytest.mark.slow
async def test_a_full_relay_drops_nothing_that_is_unsigned_or_that_it_can_read(nodes, public):
    device, relay, hq = await fleet(nodes, public, settings={"pub": {"blob_budget": 3000}})
    await device.append(LOG, "photo", attach=[PHOTO])
    for node in (device, hq) if public else (device,):
        await node.sync(relay.address)
    held = await relay.blobs()
    await device.append(LOG, "photo", attach=[PHOTO[::-1]])
    with pytest.raises(NetworkError, match="no room"):
        await device.sync(relay.address)
    assert len(held) == 1 and await relay.blobs() == held


async def test_a_trim_takes_attachments_here_and_then_everywhere(nodes):
    ann = await nodes.start("ann")
    first, second = [await ann.append(LOG, number, attach=[PHOTO]) for number in range(2)]
    relay = await holder_of(nodes, ann)
    await ann.sync(relay.address)
    await ann.trim(LOG, before=2)
    assert len(await ann.blobs()) == 1 and len(await relay.blobs()) == 2
    with pytest.raises(NotFoundError):
        await ann.get_blob(first.attachments[0].id, timeout=0)

    await ann.trim(LOG, before=2, everywhere=True)
    await ann.sync(relay.address)
    await has_blobs(relay, 1)
    assert await relay.blobs() == await ann.blobs()
    assert await ann.get_blob(second.attachments[0].id) == PHOTO
    assert (await ann.verify()).ok and (await relay.verify()).ok


async def test_a_wider_window_fetches_the_attachments_of_the_past(nodes):
    ann = await nodes.start()
    for number in range(4):
        await ann.append(LOG, number, attach=[PHOTO])
    bob = await holder_of(nodes, ann, keep=1)
    await bob.sync(ann.address)
    assert len(await bob.blobs()) == 1
    await bob.request(ann.id, log=LOG)
    await bob.sync(ann.address)
    assert await bob.blobs() == await ann.blobs()


async def test_a_restored_author_attaches_to_a_public_log_that_holds_no_entry(nodes):
    device = await nodes.start("device")
    await device.append(LOG, 1, public=True)
    await device.trim(LOG, before=2, force=True)
    await device.backup(nodes.folder / "backup")
    await nodes.stop(device)
    await Node(nodes.folder / "device").restore(nodes.folder / "backup")
    device = await nodes.start("device")
    entry = await device.append(LOG, 2, attach=[b"ajar"], force=True)
    assert entry.attachments[0].id == await device.add_blob(b"ajar")
