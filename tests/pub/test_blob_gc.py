"""`blob list`, `blob gc`, and the blobs that go with `forget`."""

import asyncio
import hashlib
import os

import pytest

from ebt_node import Collected, Node
from ebt_node.storage.blobs.blob_files import BlobFolder, Hold
from tests.support.nodes import post
from tests.support.pub import holds_blob, id_of


async def reasons(node):
    return {blob.id: blob.reason for blob in await node.blobs()}


async def fetched(nodes, name, *blobs):
    """A node that has asked a peer for these blobs, and that peer."""
    ann, bob = await nodes.start(), await nodes.start(name)
    await bob.connect(ann.address)
    for data in blobs:
        await bob.get_blob(await ann.add_blob(data))
    await bob.disconnect(ann.id)
    return ann, bob


@pytest.mark.slow
async def test_gc_takes_only_what_nothing_names_and_nobody_added(nodes):
    ann, bob = await fetched(nodes, "bob", b"public", b"secret", b"value", b"stray", b"adopted")
    await bob.add_blob(b"mine")
    await bob.add_blob(b"adopted")
    await bob.publish(post(id_of(b"public")))
    await bob.publish_private(post(id_of(b"secret")), ann.id)
    await bob.append("notes", {"see": id_of(b"value")})
    await nodes.stop(bob)
    bob = await nodes.start("bob")

    kept = {
        **dict.fromkeys(map(id_of, [b"public", b"secret", b"value"]), "named"),
        **dict.fromkeys(map(id_of, [b"mine", b"adopted"]), "added"),
    }
    assert await bob.gc_blobs(dry_run=True) == Collected(1, 5)
    assert await reasons(bob) == kept | {id_of(b"stray"): "unused"}
    assert await bob.gc_blobs() == Collected(1, 5)
    assert await reasons(bob) == kept
    assert not await holds_blob(bob, b"stray")
    async with Node(nodes.folder / "bob", readonly=True) as reader:
        assert await reasons(reader) == kept
        late = await bob.add_blob(b"late")
        assert await reasons(reader) == kept | {late: "added"}


async def test_a_blob_with_no_mark_is_never_collected_and_a_carried_one_is(nodes):
    await nodes.stop(await nodes.start("ann"))
    folder = BlobFolder(nodes.folder / "ann" / "blobs")
    folder.write(hashlib.sha256(b"old").digest(), b"old")
    folder.write(hashlib.sha256(b"carried").digest(), b"carried", Hold.CARRIED)
    ann = await nodes.start("ann")
    assert await reasons(ann) == {id_of(b"old"): "added", id_of(b"carried"): "carried"}
    await ann.gc_blobs()
    assert await reasons(ann) == {id_of(b"old"): "added"}


async def test_a_blob_that_is_added_while_gc_runs_stays(nodes):
    blobs = [os.urandom(10) for _ in range(8)]
    _, bob = await fetched(nodes, None, *blobs)

    async def add_each():
        for data in blobs:
            await bob.add_blob(data)

    await asyncio.gather(bob.gc_blobs(), add_each(), bob.gc_blobs())
    assert await reasons(bob) == dict.fromkeys(map(id_of, blobs), "added")
    assert all([await holds_blob(bob, data) for data in blobs])


async def test_forget_takes_the_blobs_that_only_that_feed_named(nodes):
    ann, bob = await fetched(nodes, "bob", b"to bob", b"stray")
    public = [b"hers", b"shared", b"whispered", b"by hand"]
    await ann.publish(post([await ann.add_blob(data) for data in public]))
    await ann.publish_private(post(id_of(b"to bob")), bob.id)
    await bob.follow(ann.id)
    await bob.sync(ann.address)
    assert await bob.get_blob(id_of(b"hers"), timeout=0) == b"hers"
    await bob.publish(post(id_of(b"shared")))
    await bob.publish_private(post(id_of(b"whispered")), "me")
    await bob.add_blob(b"by hand")

    gone = await bob.forget(ann.id)
    assert (gone.blobs, gone.blob_bytes) == (2, len(b"hers" + b"to bob"))
    assert set(await reasons(bob)) == set(map(id_of, [*public[1:], b"stray"]))


async def test_a_backup_keeps_why_each_blob_is_held(nodes, tmp_path):
    _, bob = await fetched(nodes, "bob", b"stray")
    await bob.add_blob(b"mine")
    await bob.backup(tmp_path / "backup")
    await Node(nodes.folder / "new", secret=nodes.folder / "bob" / "secret").restore(
        tmp_path / "backup"
    )
    assert await reasons(await nodes.start("new")) == await reasons(bob)

    await bob.gc_blobs()
    assert (await bob.backup(tmp_path / "backup")).blobs == 1
