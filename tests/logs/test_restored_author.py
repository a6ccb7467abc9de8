"""An author that has lost data keeps its readers, and gives no old key to a new entry."""

import io
import shutil

import pytest

from ebt_node import Node, PublishRefusedError
from ebt_node.node.node import services_of
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats import logs
from tests.support import damage
from tests.support.private_logs import values
from tests.support.twins import archive_of, keeper_of, wipe


async def epochs_of(node):
    log, store = f"{node.id}/sensor", services_of(node).opened.store
    return [logs.envelope_of(one.body).epoch for one in await store.read(reading.page, log, 1, 99)]


@pytest.mark.parametrize("loss", ["all but the secret", "a backup", "a snapshot"])
async def test_readers_stay_in_and_a_revoked_one_stays_out(nodes, loss):
    ann, home = await nodes.start("ann"), nodes.folder / "ann"
    bob, mal = await keeper_of(nodes, ann), await keeper_of(nodes, ann)
    await ann.share("sensor", bob.id, mal.id)
    await ann.append("sensor", 1)
    await ann.backup(nodes.folder / "backup")
    await nodes.stop(ann)
    shutil.copytree(home, nodes.folder / "snapshot")
    ann = await nodes.start("ann")
    await ann.unshare("sensor", mal.id)
    relay = await keeper_of(nodes, ann)

    await wipe(nodes, ann, "ann")
    if loss == "a backup":
        await Node(home).restore(nodes.folder / "backup")
    elif loss == "a snapshot":
        shutil.rmtree(home)
        shutil.copytree(nodes.folder / "snapshot", home)
    ann = await nodes.start("ann")
    if loss != "a snapshot":
        for change in (ann.append("sensor", 2), ann.share("sensor", relay.id)):
            with pytest.raises(PublishRefusedError):
                await change
    await ann.sync(relay.address)
    await ann.append("sensor", 2)

    assert len(set(await epochs_of(ann))) == 2
    assert (await ann.logs())[0].readers == [bob.id]
    for reader, expected in ((ann, [1, 2]), (bob, [1, 2]), (mal, [1])):
        if reader is not ann:
            await reader.sync(ann.address)
        assert await values(reader, ann) == expected


async def test_a_restored_author_begins_a_new_epoch_though_no_reader_has_changed(nodes):
    ann = await nodes.start("ann")
    await ann.append("sensor", 1)
    await nodes.stop(ann)
    ann = await nodes.start("ann")
    await ann.append("sensor", 2)
    relay = await keeper_of(nodes, ann)
    await wipe(nodes, ann, "ann")
    ann = await nodes.start("ann")
    await ann.sync(relay.address)
    await ann.append("sensor", 3)
    first, after_restart, after_restore = await epochs_of(ann)
    assert first == after_restart != after_restore
    await ann.share("sensor", relay.id)
    await relay.sync(ann.address)
    assert await values(relay, ann) == [1, 2, 3]


async def test_a_log_that_comes_back_further_than_the_main_feed_waits_for_the_rest(nodes):
    ann, home = await nodes.start("ann"), nodes.folder / "ann"
    mal = await keeper_of(nodes, ann)
    await ann.share("sensor", mal.id)
    await ann.append("sensor", 1)
    await mal.sync(ann.address)
    await nodes.stop(ann)
    shutil.copytree(home, nodes.folder / "snapshot")
    ann = await nodes.start("ann")
    await ann.unshare("sensor", mal.id)
    await ann.append("sensor", 2)
    whole = (await archive_of(ann, "me")).readlines()
    await nodes.stop(ann)

    # The revoked reader offers the rolled-back author its log, and keeps back the revocation.
    await mal.import_archive(io.BytesIO(b"".join(line for line in whole if b'"block"' in line)))
    ann = await nodes.start("snapshot")
    await ann.sync(mal.address)
    with pytest.raises(PublishRefusedError, match="key that your feed does not mention"):
        await ann.append("sensor", 3)
    await ann.import_archive(io.BytesIO(b"".join(whole)))
    await ann.sync(mal.address)
    await ann.append("sensor", 3)
    await mal.sync(ann.address)
    assert await values(mal, ann) == [1]


@pytest.mark.parametrize("loss", ["a restore", "a repair"])
@pytest.mark.parametrize("removal", ["unshare", "block"])
async def test_a_reader_stays_out_when_the_message_that_removed_it_is_lost(nodes, loss, removal):
    ann, bob, mal = await nodes.start("ann"), await nodes.start(), await nodes.start()
    await ann.share("sensor", bob.id, mal.id)
    await ann.append("sensor", 1)
    await ann.backup(nodes.folder / "backup")
    await (ann.unshare("sensor", mal.id) if removal == "unshare" else ann.block(mal.id))
    if loss == "a repair":
        damage.spoil(damage.store_of(nodes, "ann"), ann.id, 3)
        await ann.verify(repair=True)
    else:
        await nodes.stop(ann)
        await Node(nodes.folder / "ann").restore(nodes.folder / "backup")
        ann = await nodes.start("ann")
    await ann.unblock(mal.id, force=True)
    assert (await ann.logs())[0].readers == [bob.id]
    await ann.append("sensor", 2, force=True)
    for reader, expected in ((bob, [1, 2]), (mal, [1])):
        await reader.import_archive(await archive_of(ann))
        assert await values(reader, ann) == expected
    await ann.share("sensor", mal.id)
    await mal.import_archive(await archive_of(ann))
    assert await values(mal, ann) == [1, 2]


async def test_a_share_from_now_opens_no_entry_that_a_repair_has_dropped(nodes):
    ann = await nodes.start("ann")
    await ann.append("sensor", 1)
    late = await keeper_of(nodes, ann)
    damage.spoil(damage.store_of(nodes, "ann"), f"{ann.id}/sensor", 1)
    await ann.verify(repair=True)
    await ann.share("sensor", late.id, from_now=True)
    await ann.sync(late.address)
    await ann.append("sensor", 2)
    await late.sync(ann.address)
    assert await values(late, ann) == [2]


async def test_entries_written_after_a_repair_come_with_a_late_grant(nodes):
    ann, bob = await nodes.start("ann"), await nodes.start()
    await ann.append("sensor", 1)
    await ann.append("sensor", "lost")
    await ann.share("sensor", (await nodes.start()).id, from_now=True)
    await ann.append("sensor", "lost too")
    damage.spoil(damage.store_of(nodes, "ann"), f"{ann.id}/sensor", 2)
    await ann.verify(repair=True)
    await ann.append("sensor", 2, force=True)
    await bob.import_archive(await archive_of(ann))
    await ann.share("sensor", bob.id)
    await bob.import_archive(await archive_of(ann))
    assert [change.message.value async for change in bob.changes(log="sensor")] == [1, 2]
