"""A reader's receipt reaches the author through relays, and says only what is true."""

import asyncio
import io
import shutil

import pytest

from ebt_node import InvalidInputError, NetworkError
from ebt_node.node.node import services_of
from ebt_node.node.replication.receipt_role import FEW_READERS
from ebt_node.storage.archive import ndjson
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats import logs, receipts
from ebt_node.storage.formats.encryption import Epoch
from ebt_node.storage.keys.identity import Identity
from tests.support.nodes import collect, eventually, head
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

# With this, a rule asks for receipts and trims nothing.
MANY = 10**6


async def ask(author, *readers, log=LOG):
    await author.retain(log, until_held_by=[reader.id for reader in readers], entries=MANY)


@pytest.fixture
async def three(nodes):
    """A device whose private log headquarters may read and is asked for, and a relay."""
    device = await start_device(nodes, "device")
    relay = await start_holder(nodes, device, name="relay")
    hq = await start_holder(nodes, device, name="hq", listen=None)
    await device.share(LOG, hq.id)
    await ask(device, hq)
    return device, relay, hq


async def test_a_receipt_crosses_a_relay_that_restarts(nodes, three):
    device, relay, hq = three
    entry = await write(device, 3)
    await via(relay, device, hq)
    await nodes.stop(relay)
    relay = await nodes.start("relay", logs="*")
    assert (await info(device)).receipts == {}
    await via(relay, device)
    assert (await info(device)).receipts == {hq.id: 3}
    assert await device.held_by(entry, by=hq.id) == [hq.id]


async def test_a_receipt_crosses_a_relay_that_was_replaced_by_an_empty_one(nodes, three):
    device, relay, hq = three
    await write(device, 3)
    await via(relay, device, hq)
    await via(await start_holder(nodes, device), hq, device)
    assert (await info(device)).receipts == {hq.id: 3}


async def test_only_the_highest_is_kept_and_no_main_feed_grows(three):
    device, relay, hq = three
    await write(device, 1)
    before = head(device, device.id), head(hq, hq.id)
    for _ in range(3):
        entry = await write(device, 1)
        await via(relay, device, hq, device)
        await device.held_by(entry, by=hq.id)
        await ask(device, hq)
    assert (head(device, device.id), head(hq, hq.id)) == before
    assert await stored(relay) == {(f"{device.id}/{LOG}", hq.id): (1, 4)}


@pytest.mark.parametrize("public", [False, True])
async def test_held_by_asks_and_waits_for_each_reader_across_live_relays(nodes, public):
    device = await start_device(nodes)
    near, far, *readers = [await start_holder(nodes, device) for _ in range(4)]
    feeds = [reader.id for reader in readers]
    entry = await write(device, 2, public=public)
    if not public:
        await device.share(LOG, *feeds)
    for dialler, other in (device, near), (far, near), (readers[0], far):
        await dialler.connect(other.address)
    assert await device.held_by(entry, by=feeds[0], timeout=60) == feeds[:1]
    both = asyncio.create_task(device.held_by(await write(device, 1), by=feeds, timeout=60))
    await device.held_by(entry, by=feeds[0])
    assert not both.done()
    await readers[1].connect(far.address)
    assert await both == feeds


@pytest.mark.parametrize("dials", ["both", "neither", "author", "reader"])
async def test_a_reader_that_stands_between_carries_receipts_too(nodes, dials):
    author = await nodes.start()
    middle, last = [await start_holder(nodes, author) for _ in range(2)]
    await write(author, 2, public=True)
    await ask(author, middle, last)
    inward = (middle, author) if dials in ("both", "author") else (author, middle)
    outward = (middle, last) if dials in ("both", "reader") else (last, middle)
    for dialler, other in inward, outward, inward:
        await dialler.sync(other.address)
    assert (await info(author)).receipts == {middle.id: 2, last.id: 2}


@pytest.mark.parametrize(
    ("mule_is", "ends"), [("blind", "direct"), ("a reader", "relays"), ("asked", "relays")]
)
async def test_a_mule_that_only_dials_brings_the_receipt_back(nodes, mule_is, ends):
    device = await nodes.start()
    hq, mule = await start_holder(nodes, device), await start_holder(nodes, device, listen=None)
    near, far = device, hq
    if ends == "relays":
        near, far = [await start_holder(nodes, device) for _ in range(2)]
    await device.share(LOG, hq.id, *[mule.id] * (mule_is != "blind"))
    await write(device, 2)
    await ask(device, hq, *[mule] * (mule_is == "asked"))
    out = [(device, near), (mule, near), (mule, far), (hq, far)]
    for caller, called in out + out[-2::-1]:
        if caller is not called:
            await caller.sync(called.address)
    assert (await info(device)).receipts.get(hq.id) == 2


async def test_a_reader_that_stands_between_carries_a_receipt_that_is_asked_for_late(nodes):
    author = await nodes.start()
    middle, last = [await start_holder(nodes, author) for _ in range(2)]
    await author.share(LOG, middle.id, last.id)
    entry = await write(author, 1)
    for node in author, last:
        await node.connect(middle.address)
    await eventually(lambda: head(last, f"{author.id}/{LOG}") == 1)
    assert await author.held_by(entry, by=last.id, timeout=60) == [last.id]


@pytest.mark.parametrize("hq_dials_them", [False, True])
async def test_a_device_of_a_fleet_gets_no_other_devices_receipts(nodes, hq_dials_them):
    hq = await nodes.start()
    relay = await start_holder(nodes, hq)
    *asked, unasked = devices = [await start_holder(nodes, hq) for _ in range(4)]
    await hq.share(LOG, *(device.id for device in devices))
    await write(hq, 2)
    await ask(hq, *asked, *(Identity.generate() for _ in range(FEW_READERS)))
    for device in devices * 2:
        await (hq.sync(device.address) if hq_dials_them else via(relay, hq, device))
    # Nor does refilling an empty relay make a device one.
    await write(hq, 1)
    await via(relay, hq, *devices)
    await via(await start_holder(nodes, hq), *devices, hq, *devices)
    assert (await info(hq)).receipts == {device.id: 3 for device in asked}
    for device in asked:
        assert [reader for _, reader in await stored(device)] == [device.id]
    assert await stored(unasked) == {}


async def test_a_device_that_becomes_a_reader_drops_what_it_carried(nodes, three):
    device, relay, hq = three
    late = await start_holder(nodes, device, listen=None)
    await write(device, 1)
    await via(relay, device, hq, late)
    assert len(await stored(late)) == 1
    await device.share(LOG, late.id)
    await via(relay, device, late)
    assert await stored(late) == {}


async def test_nothing_is_signed_until_it_can_be_decrypted(nodes, caplog):
    device = await start_device(nodes)
    hq = await start_holder(nodes, device)
    entry = await write(device, 2)
    with pytest.raises(NetworkError, match="cannot read the private log"):
        await device.held_by(entry, by=hq.id, timeout=0.05)
    assert f"{hq.id} cannot read" in caplog.text
    await via(hq, device)
    assert await stored(hq) == {}
    assert "cannot read its latest entries" in await warnings(hq)
    await device.share(LOG, hq.id)
    await via(hq, device)
    assert (await info(device)).receipts == {hq.id: 2}
    assert await warnings(hq) == ""


async def test_a_receipt_covers_only_what_was_shared(nodes):
    device = await start_device(nodes)
    hq = await start_holder(nodes, device)
    early = await write(device, 2)
    await device.share(LOG, hq.id, from_now=True)
    late = await write(device, 2)
    await device.retain(LOG, until_held_by=hq.id)
    await device.unshare(LOG, hq.id)
    await write(device, 1)
    await via(hq, device)
    assert list((await stored(device)).values()) == [(3, 4)]
    await device.held_by(late, by=hq.id)
    with pytest.raises(NetworkError, match="no receipt for entry 2"):
        await device.held_by(early, by=hq.id, timeout=0.05)
    assert await extent(device) == (1, 5)
    assert "leaves out its first entries" in await warnings(device)
    await device.share(LOG, hq.id)
    await via(hq, device)
    assert await extent(device) == (6, 5)


async def test_no_receipt_covers_an_attachment_that_is_missing(nodes):
    device = await nodes.start()
    hq = await start_holder(nodes, device)
    await device.share(LOG, hq.id)
    await device.retain(LOG, until_held_by=hq.id)
    await write(device, 1)
    await device.append(LOG, "a photo", attach=[("photo.jpg", b"pixels")])
    await write(device, 1)
    archive = io.BytesIO()
    await device.export_archive(archive)
    await hq.import_archive(io.BytesIO(archive.getvalue()))
    await services_of(hq).receipt_signer.settle()
    assert list((await stored(hq)).values()) == [(1, 1)]
    assert "an attachment has yet to arrive" in await warnings(hq)
    await via(device, hq)
    assert await extent(device) == (4, 3)


@pytest.mark.parametrize("relayed", [False, True])
async def test_one_sync_brings_the_receipt_for_an_attachment_that_it_sent(three, nodes, relayed):
    device, relay, hq = three
    await device.append(LOG, "a photo", attach=[("photo.jpg", bytes(300_000))])
    if relayed:
        await via(relay, device, hq, device)
    else:
        await nodes.stop(hq)
        await via(await nodes.start("hq", logs="*"), device)
    assert (await info(device)).receipts == {hq.id: 1}


async def test_a_block_that_fails_to_decrypt_is_left_out(nodes):
    hq = await nodes.start()
    author = await start_device(nodes)
    await hq.request(author.id, log=LOG)
    await author.share(LOG, hq.id)
    await ask(author, hq)
    await write(author, 1)
    log, services = f"{author.id}/{LOG}", services_of(author)
    good = await services.opened.store.read(reading.head_record, log)
    wrong = Epoch(logs.envelope_of(good.body).epoch, bytes(32))
    previous, me = services.ebt.holdings.heads[log].id, services.opened.identity
    bad = logs.create_block(me, LOG, previous, 2, ["lost"], 1, wrong)
    await via(hq, author)
    await hq.import_archive(io.BytesIO(ndjson.archive_line(log, bad.body, 1)))
    await services_of(hq).receipt_signer.settle()
    assert (await extent(hq, author), list((await stored(hq)).values())) == ((1, 2), [(1, 1)])


async def test_a_restored_author_counts_a_receipt_once_its_block_is_back(nodes, three, tmp_path):
    device, relay, hq = three
    await write(device, 1)
    await nodes.stop(device)
    shutil.copytree(tmp_path / "device", tmp_path / "older")
    device = await start_device(nodes, "device")
    await write(device, 2)
    await via(relay, device, hq)
    (receipt,) = services_of(hq).known_receipts.book.logs[f"{device.id}/{LOG}"].values()
    older = await start_device(nodes, "older")
    await services_of(older).known_receipts.store(lambda _: [receipt])
    assert (await info(older)).receipts == {}
    await via(relay, older)
    assert (await info(older)).receipts == {hq.id: 3}


async def test_an_author_restored_from_its_secret_gets_its_receipts_again(nodes, three, tmp_path):
    device, relay, hq = three
    await write(device, 3)
    await via(relay, device, hq)
    restored = await start_device(nodes, secret=tmp_path / "device" / "secret")
    await via(relay, restored)
    assert (await info(restored)).receipts == {hq.id: 3}


async def test_a_reader_that_forgot_the_log_signs_again_for_what_it_has(three):
    device, relay, hq = three
    await write(device, 2)
    await via(relay, device, hq, device)
    await hq.forget(device.id, log=LOG)
    await write(device, 1)
    await via(relay, device, hq, device)
    assert (await info(device)).receipts == {hq.id: 3}
    assert len(await collect(hq.read(device.id, log=LOG))) == 3


async def test_a_receipt_for_a_block_since_trimmed_frees_nothing_more(nodes, three):
    device, relay, hq = three
    await write(device, 2)
    await via(relay, device, hq)
    other = await start_holder(nodes, device)
    await write(device, 3)
    await via(other, device)
    await services_of(device).trimmer.drop(lambda _: {f"{device.id}/{LOG}": 4})
    await device.retain(LOG, until_held_by=hq.id)
    await via(relay, other)
    await via(other, device)
    assert list((await stored(device)).values()) == [(1, 2)]
    assert ((await info(device)).receipts, await extent(device)) == ({}, (4, 5))
    await via(relay, hq, device)
    assert await extent(device) == (6, 5), "the next receipt counts"


def forgeries(device, hq, block):
    log, reader, stranger = (
        f"{device.id}/{LOG}",
        services_of(hq).opened.identity,
        Identity.generate(),
    )
    true = receipts.create(reader, log, 1, 3, block)
    return {
        "signature": receipts.parse(true.body[:-1] + bytes([true.body[-1] ^ 1])),
        "unasked": receipts.create(stranger, log, 1, 3, block),
        "other block": receipts.create(reader, log, 1, 3, bytes(32)),
        "block at another place": receipts.create(reader, log, 1, 2, block),
        "beyond the head": receipts.create(reader, log, 1, 99, block),
        "other log": receipts.create(reader, f"{device.id}/other", 1, 3, block),
        "other author": receipts.create(reader, f"{stranger.id}/{LOG}", 1, 3, block),
        "replayed": services_of(hq).known_receipts.book.get(log, hq.id),
    }


async def test_a_forged_replayed_or_foreign_receipt_changes_nothing(three):
    device, relay, hq = three
    await device.retain(LOG, until_held_by=hq.id)
    await write(device, 1)
    await via(relay, device, hq)
    await write(device, 2)
    await via(relay, device)
    log = f"{device.id}/{LOG}"
    lies = forgeries(device, hq, services_of(device).ebt.holdings.heads[log].id)
    for kind, receipt in lies.items():
        # The relay lies: it offers this as the receipt of headquarters.
        services_of(relay).known_receipts.book.logs[log][hq.id] = receipt
        await via(relay, device)
        found = await info(device)
        assert (found.receipts, found.first) == ({hq.id: 1}, 2), kind
    assert list(await stored(device)) == [(log, hq.id)]


@pytest.mark.parametrize("blocker", ["device", "relay"])
async def test_a_blocked_feeds_receipt_is_not_taken(nodes, three, blocker):
    device, relay, hq = three
    await write(device, 2)
    await via(relay, device, hq)
    second = await start_holder(nodes, device)
    await (device if blocker == "device" else second).block(hq.id)
    await via(relay, second)
    await via(second, device)
    assert await stored(device) == {}
    assert blocker == "device" or await stored(second) == {}


async def test_a_peer_that_may_not_have_the_log_gets_none_of_its_receipts(nodes, three):
    device, relay, hq = three
    shut_out = await start_holder(nodes, device)
    await write(device, 1)
    await via(relay, device, shut_out)
    await device.block(shut_out.id)
    await via(relay, device, hq, shut_out)
    assert len(await stored(relay)) == 1
    assert await stored(shut_out) == {}


async def test_many_blocks_share_a_receipts_commit(three):
    device, relay, hq = three
    await write(device, 50)
    await via(relay, device)
    before = services_of(hq).committer.commits
    await via(relay, hq)
    assert list((await stored(hq)).values()) == [(1, 50)]
    assert services_of(hq).committer.commits - before < 15


async def test_a_log_with_no_ask_costs_no_stream_and_no_receipt(nodes):
    device = await nodes.start()
    hq = await start_holder(nodes, device)
    await device.share(LOG, hq.id)
    await write(device, 2)
    await hq.connect(device.address)
    await eventually(lambda: head(hq, f"{device.id}/{LOG}") == 2)
    await hq.caught_up(device.id)
    assert await stored(hq) == {}
    assert services_of(hq).receipt_exchange.links == {}


async def test_held_by_refuses_what_no_receipt_can_answer(three):
    device, relay, hq = three
    entry, message = await write(device, 1), await device.publish({"type": "post"})
    for node, what, options, cause in [
        (device, message, {"by": hq.id}, "entries of your own logs"),
        (relay, entry, {"by": hq.id}, "entries of your own logs"),
        (device, entry, {"by": "me"}, "another node"),
        (device, entry, {"by": []}, "names no feed"),
        (device, entry, {"by": 7}, "must be a feed id"),
        (device, entry, {"by": "hq"}, "not a feed id"),
        (device, entry, {"by": hq.id, "peers": 2}, "not both"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            await node.held_by(what, **options)
