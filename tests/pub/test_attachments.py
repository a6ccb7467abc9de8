"""Files attached to entries: what readers get, how they travel, and when they go."""

import asyncio
import io
import os
import sqlite3
from contextlib import closing

import pytest

from ebt_node import (
    InvalidInputError,
    NetworkError,
    Node,
    NotFoundError,
    PublishRefusedError,
)
from ebt_node.node.blobs import attached_wants
from ebt_node.node.node import services_of
from ebt_node.storage.blobs.blob_files import BlobFolder
from ebt_node.storage.feeds import trimming
from ebt_node.storage.formats import attachments
from tests.support.nodes import collect, eventually, post
from tests.support.pub import id_of

LOG = "camera"
PHOTO = os.urandom(2500)
SMALL_PIECES = {"pub": {"max_blob_bytes": 1000}}


def files_of(home):
    return [path for path in home.rglob("*") if path.is_file()]


def blob_files(nodes, name):
    """Marks included."""
    return files_of(nodes.folder / name / "blobs")


async def entries(node, author):
    return await collect(node.read(author.id if isinstance(author, Node) else author, log=LOG))


async def holder_of(nodes, author, name=None, keep=None, **options):
    node = await nodes.start(name, **options)
    await node.request(author.id, log=LOG, keep=keep)
    return node


async def has_blobs(node, count):
    async def check():
        return len(await node.blobs()) == count

    await eventually(check)


@pytest.mark.parametrize("public", [False, True])
async def test_each_kind_of_file_comes_back_as_it_was(nodes, tmp_path, public):
    ann = await nodes.start(settings=SMALL_PIECES)
    (tmp_path / "photo.jpg").write_bytes(PHOTO)
    whole_pieces = PHOTO[: 2000 if public else 1968]
    files = [tmp_path / "photo.jpg", b"", ("../up", whole_pieces), io.BytesIO(b"short")]
    last = await ann.append(LOG, "first", {"door": 3}, attach=files, public=public)

    first, second = await entries(ann, ann)
    assert second == last and second.value == {"door": 3}
    assert "attachments" not in first.to_json()
    assert [one.name for one in last.attachments] == [
        "photo.jpg",
        "attachment",
        ".._up",
        "attachment",
    ]
    for one, data in zip(last.attachments, [PHOTO, b"", whole_pieces, b"short"], strict=True):
        assert (one.size, await ann.get_blob(one.id)) == (len(data), data)
    assert (last.attachments[3].id == id_of(b"short")) == public
    assert {blob.reason for blob in await ann.blobs()} == {"attached"}


@pytest.mark.slow
async def test_a_large_file_crosses_a_relay_that_restarts_and_cannot_read_it(nodes):
    firmware = os.urandom(6 << 20)
    device, hq_id = await nodes.start("device"), (hq := await nodes.start("hq")).id
    relay = await holder_of(nodes, device, "relay", settings={"pub": {"blob_hops": 0}})
    await hq.request(device.id, log=LOG)
    await device.share(LOG, hq_id)
    entry = await device.append(LOG, 1, attach=[("secret-name.bin", firmware)])
    await device.sync(relay.address)
    await nodes.stop(device)
    await nodes.stop(relay)
    relay = await nodes.start("relay")
    await hq.sync(relay.address)

    assert await entries(hq, entry.author) == [entry]
    assert await hq.get_blob(entry.attachments[0].id, timeout=0) == firmware
    with pytest.raises(NotFoundError, match="share"):
        await relay.get_blob(entry.attachments[0].id)
    await nodes.stop_all()
    for path in files_of(nodes.folder):
        stored = path.read_bytes()
        assert not any(text in stored for text in (firmware[:32], firmware[-32:], b"secret-name"))


async def test_a_reader_that_stays_connected_gets_what_the_relay_gets_later(nodes):
    device = await nodes.start()
    entry = await device.append(LOG, 1, attach=[PHOTO], public=True)
    relay, hq = [await holder_of(nodes, device) for _ in range(2)]
    await hq.connect(relay.address)
    await device.sync(relay.address)
    await has_blobs(hq, 1)
    assert await hq.get_blob(entry.attachments[0].id, timeout=0) == PHOTO


async def test_a_peer_without_the_log_does_not_carry_its_attachments(nodes):
    author = await nodes.start()
    await author.append(LOG, 1, attach=[PHOTO])
    await author.export_archive(archive := io.BytesIO())
    relay, bystander = await nodes.start(), await nodes.start()
    await relay.import_archive(io.BytesIO(archive.getvalue()))
    await bystander.follow(relay.id)
    await bystander.connect(author.address)
    await relay.connect(bystander.address)
    await relay.sync(bystander.address)
    await bystander.sync(author.address)
    assert await bystander.blobs() == []
    await relay.sync(author.address)
    assert len(await relay.blobs()) == 1


@pytest.mark.slow
async def test_more_attachments_than_are_wanted_at_once_cross_in_one_sync(nodes, monkeypatch):
    monkeypatch.setattr(attached_wants, "MAX_OF_AN_AUTHOR", 4)
    monkeypatch.setattr(attached_wants, "MAX_WANTED", 6)
    relay, hq = await nodes.several(2)
    for device in await nodes.several(2):
        await device.append(LOG, 1, attach=[b"%d" % number for number in range(15)])
        for node in (relay, hq):
            await node.request(device.id, log=LOG)
        await device.sync(relay.address)
    await hq.sync(relay.address)
    assert len(await hq.blobs()) == 30


async def test_an_author_gets_only_its_share_of_the_wants(nodes, monkeypatch):
    monkeypatch.setattr(attached_wants, "MAX_OF_AN_AUTHOR", 4)
    author = await nodes.start()
    await author.append(LOG, 1, attach=[b"%d" % number for number in range(9)])
    relay = await holder_of(nodes, author)
    for blob in await author.blobs():
        await author.remove_blob(blob.id)
    await relay.sync(author.address)
    services = services_of(relay)
    holdings, store = services.ebt.holdings, services.opened.store
    wants = attached_wants.AttachedWants(services.blob_store, store, holdings)
    assert len(await wants.draw()) == len(wants) == 4
    await relay.block(author.id)
    wants.review_blocks([author.id])
    assert len(wants) == 0


async def test_sync_fails_while_an_attachment_does_not_fit(nodes):
    device = await nodes.start()
    await device.append(LOG, 1, attach=[PHOTO])
    relay = await holder_of(nodes, device, settings={"pub": {"blob_budget": 100}})
    with pytest.raises(NetworkError, match="no room"):
        await device.sync(relay.address)


@pytest.mark.parametrize("public", [False, True])
async def test_a_retry_adds_nothing_and_other_files_are_refused(nodes, public):
    ann = await nodes.start("ann")
    entry = await ann.append(LOG, 1, attach=[PHOTO], expect=1, public=public)
    stored = blob_files(nodes, "ann")
    assert await ann.append(LOG, 1, attach=[PHOTO], expect=1) == entry
    for others in ([b"other"], [], [("renamed", PHOTO)]):
        with pytest.raises(PublishRefusedError, match="other attachments"):
            await ann.append(LOG, 1, attach=others, expect=1)
    assert sorted(blob_files(nodes, "ann")) == sorted(stored)
    assert await entries(ann, ann) == [entry]


class Breaks(io.RawIOBase):
    def readinto(self, buffer):
        raise OSError(5, "Input/output error")


async def test_a_failed_append_leaves_nothing(nodes, tmp_path, monkeypatch):
    ann = await nodes.start("ann")
    monkeypatch.setattr(attachments, "MAX_BYTES", 3000)
    for value, files, cause in [
        (object(), [PHOTO], "msgpack"),
        (1, [PHOTO, Breaks()], "Input/output"),
        (1, [PHOTO, io.BytesIO(PHOTO)], "over the limit"),
        (1, [PHOTO, io.StringIO("text")], "'rb'"),
        (1, [tmp_path / "missing"], "No such file"),
        (1, [tmp_path], "folder"),
        (1, [nodes.folder / "ann" / "store.sqlite"], "store"),
        (1, [b""] * 1001, "at most 1,000"),
        (1, [7], "cannot attach int"),
        (1, "photo.jpg", "a list"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            await ann.append(LOG, value, attach=files)
    assert (await ann.clock(), blob_files(nodes, "ann")) == ({}, [])


async def test_gc_spares_the_files_of_an_append_under_way_and_a_cancel_takes_them(nodes):
    ann = await nodes.start()
    for is_cancelled in (True, False):
        source, sink = os.pipe()
        with open(source, "rb", 0) as pipe:
            appending = asyncio.create_task(ann.append(LOG, 1, attach=[PHOTO, pipe]))
            await has_blobs(ann, 1)
            assert (await ann.gc_blobs()).blobs == 0
            if is_cancelled:
                appending.cancel()
                await has_blobs(ann, 0)
            os.close(sink)
            await asyncio.wait([appending])
    assert await ann.get_blob(appending.result().attachments[0].id) == PHOTO


@pytest.mark.slow
async def test_a_window_the_budget_and_forget_take_attachments(nodes):
    ann = await nodes.start()
    for number in range(3):
        await ann.append(LOG, number, attach=[PHOTO])
    bob = await holder_of(nodes, ann, "bob")
    await bob.sync(ann.address)
    assert len(await bob.blobs()) == 3
    await bob.request(ann.id, log=LOG, keep=2)
    await has_blobs(bob, 2)
    await ann.append(LOG, 3, attach=[PHOTO])
    await bob.sync(ann.address)
    await has_blobs(bob, 2)
    assert (await bob.forget(ann.id, log=LOG)).blobs == 2
    assert blob_files(nodes, "bob") == []

    await bob.request(ann.id, log=LOG)
    await bob.sync(ann.address)
    await nodes.stop(bob)
    await has_blobs(await nodes.start("bob", settings={"disk_budget": 1}), 0)


async def test_a_crash_after_a_trims_commit_leaves_only_what_something_else_names(nodes):
    ann = await nodes.start("ann")
    kept = [b"twice", b"by hand", b"posted"]
    await ann.add_blob(b"by hand")
    await ann.append(LOG, 1, attach=[PHOTO, *kept], public=True)
    await ann.append(LOG, 2, attach=[b"twice"])
    await ann.publish(post(id_of(b"posted")))
    log = f"{ann.id}/{LOG}"
    await nodes.stop(ann)
    with closing(sqlite3.connect(nodes.folder / "ann" / "store.sqlite")) as db, db:
        trimming.drop_front(db, log, 2)

    ann = await nodes.start("ann")
    await has_blobs(ann, 3)
    assert {blob.id for blob in await ann.blobs()} == set(map(id_of, kept))


@pytest.mark.slow
async def test_a_backup_carries_attachments_and_a_repair_rebuilds_their_index(nodes, tmp_path):
    ann = await nodes.start("ann")
    (photo,) = (await ann.append(LOG, 1, attach=[PHOTO])).attachments
    await ann.backup(tmp_path / "backup")
    home = nodes.folder / "new"
    await Node(home, secret=nodes.folder / "ann" / "secret").restore(tmp_path / "backup")
    with closing(sqlite3.connect(home / "store.sqlite")) as db, db:
        db.execute("DELETE FROM attached_blobs")

    assert "attachments" in str((await Node(home).verify(repair=True)).damage[0])
    assert (await Node(home).verify()).ok
    async with Node(home, readonly=True) as restored:
        assert await restored.get_blob(photo.id) == PHOTO
        assert [blob.reason for blob in await restored.blobs()] == ["attached"]


async def test_blocks_that_an_older_version_stored_are_indexed_at_the_start(nodes):
    ann = await nodes.start()
    await ann.append(LOG, 1, attach=[PHOTO])
    relay = await holder_of(nodes, ann, "relay", settings={"pub": {"blob_budget": 0}})
    await relay.sync(ann.address)
    await nodes.stop(relay)
    with closing(sqlite3.connect(nodes.folder / "relay" / "store.sqlite")) as db, db:
        db.execute("DELETE FROM attached_blobs")
        db.execute("INSERT INTO meta VALUES ('attachments_unindexed', 1)")
    assert (await Node(nodes.folder / "relay").verify()).ok

    await (await nodes.start("relay")).sync(ann.address)
    assert len(BlobFolder(nodes.folder / "relay" / "blobs").sizes()) == 1
