"""Backups of a live node, restores that lose nothing, and stores of other versions."""

import asyncio
import shutil
from pathlib import Path

import pytest

from ebt_node import (
    EbtError,
    HomeBusyError,
    InvalidInputError,
    Node,
    PublishRefusedError,
    StorageError,
)
from ebt_node.node.node import services_of
from ebt_node.storage.db import copies, schema
from ebt_node.storage.keys import ids
from tests.support import damage
from tests.support.nodes import post
from tests.support.twins import keeper_of, secret_of


@pytest.fixture
async def ann(nodes):
    ann = await nodes.start("ann")
    await ann.publish_many(map(post, range(50)))
    await ann.append("sensor", 1)
    await ann.backup(nodes.folder / "backup")
    return ann


def files_in(home):
    return {path.name: path.read_bytes() for path in home.iterdir() if "lock" not in path.name}


async def test_a_backup_made_under_writes_is_one_sound_private_file(nodes, ann, monkeypatch):
    monkeypatch.setattr(copies, "STEP_PAGES", 1)
    (folder := nodes.folder / "copies").mkdir()
    copying = asyncio.create_task(ann.backup(folder / "live"))
    while not copying.done():
        await ann.publish(post())
    restored = await Node(nodes.folder / "new").restore(folder / "live")
    assert restored.messages == copying.result().messages >= 52
    (file,) = folder.iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    seed, identity = services_of(ann).opened.identity.seed, services_of(ann).opened.identity
    for secret in (seed, ids.to_base64(seed + identity.public_key).encode()):
        assert secret not in file.read_bytes()


async def test_a_node_in_memory_can_be_backed_up(nodes):
    ann = await nodes.start()
    await ann.publish(post())
    await ann.backup(nodes.folder / "backup")
    await Node(nodes.folder / "new", secret=secret_of(nodes, ann)).restore(nodes.folder / "backup")
    assert await (await nodes.start("new")).clock() == {ann.id: 1}


@pytest.mark.parametrize("name", ["ann/store.sqlite", "ann/secret", "ann", "no/folder"])
async def test_a_backup_to_a_bad_place_is_refused(nodes, ann, name):
    with pytest.raises(EbtError, match=name):
        await ann.backup(nodes.folder / name)
    assert (await ann.verify()).ok


async def test_a_restore_holds_publishing_until_all_that_was_signed_is_back(nodes, ann):
    stale, cursor = await keeper_of(nodes, ann), (await anext(ann.changes())).cursor
    await ann.publish(post())
    await ann.append("sensor", 2)
    await ann.append("later", 1)
    bob = await keeper_of(nodes, ann)
    await nodes.stop(ann)
    await Node(nodes.folder / "ann").restore(nodes.folder / "backup")
    ann = await nodes.start("ann")
    assert sorted((await ann.clock()).values()) == [1, 51]
    with pytest.raises(InvalidInputError, match="before a restore"):
        await anext(ann.changes(cursor))
    await ann.sync(stale.address)
    for sign in (ann.publish(post()), ann.append("sensor", 3), ann.append("later", 2)):
        with pytest.raises(PublishRefusedError):
            await sign
    await ann.sync(bob.address)
    assert (await ann.publish(post())).sequence == 54
    assert (await ann.append("sensor", 3)).sequence == 3


async def test_the_store_that_a_restore_replaces_can_be_put_back_whole(nodes, ann):
    await ann.publish(post("only in the write-ahead log"))
    home = shutil.copytree(nodes.folder / "ann", nodes.folder / "killed")
    former = (await Node(home).restore(nodes.folder / "backup")).set_aside
    again = await Node(home).restore(former)
    assert (again.messages, again.set_aside != former, Path(former).exists()) == (53, True, True)


async def test_a_new_home_gets_its_secret_before_or_after_the_restore(nodes, ann):
    restored = await Node(nodes.folder / "new").restore(nodes.folder / "backup")
    assert (restored.id, restored.has_secret, restored.set_aside) == (ann.id, False, None)
    with pytest.raises(StorageError, match="init --secret"):
        await nodes.start("new")
    twin = await nodes.start("new", secret=secret_of(nodes, ann))
    assert await twin.clock() == await ann.clock()
    with pytest.raises(PublishRefusedError):
        await twin.publish(post())


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path, _: path.unlink(), "cannot read"),
        (lambda path, _: path.write_bytes(b""), "not a backup"),
        (lambda path, _: path.write_text('{"key": 1}\n'), "ebt-node import"),
        (lambda path, _: path.write_bytes(path.read_bytes()[:-9000]), "is damaged"),
        (lambda path, feed: damage.spoil(path, feed, 7, mend_checksum=True), "signature"),
        (lambda path, _: damage.run_sql(path, "PRAGMA user_version = 99"), "upgrade ebt-node"),
        (lambda path, _: damage.run_sql(path, "PRAGMA application_id = 1"), "not an ebt-node"),
    ],
)
async def test_a_bad_backup_leaves_the_home_untouched(nodes, ann, harm, cause):
    await nodes.stop(ann)
    before = files_in(nodes.folder / "ann")
    harm(nodes.folder / "backup", ann.id)
    with pytest.raises(EbtError, match=cause):
        await Node(nodes.folder / "ann").restore(nodes.folder / "backup")
    assert files_in(nodes.folder / "ann") == before


async def test_the_sound_part_of_a_damaged_backup_is_taken_on_request(nodes, ann):
    path = nodes.folder / "backup"
    whole = path.read_bytes()
    path.write_bytes(whole[: whole.rindex(b'"sequence":50,')])
    node = Node(nodes.folder / "new", secret=secret_of(nodes, ann))
    restored = await node.restore(path, repair=True)
    assert restored.damage
    assert 0 < restored.messages < 52
    assert (await node.verify()).damage == []


async def test_a_restore_refuses_anothers_home_and_a_running_one(nodes, ann):
    await nodes.stop(bob := await nodes.start("bob"))
    before = files_in(nodes.folder / "bob")
    with pytest.raises(InvalidInputError, match="into a new home"):
        await Node(nodes.folder / "bob").restore(nodes.folder / "backup")
    assert files_in(nodes.folder / "bob") == before
    with pytest.raises(InvalidInputError, match="that identity's secret"):
        await Node(nodes.folder / "new", secret=secret_of(nodes, bob)).restore(
            nodes.folder / "backup"
        )
    with pytest.raises(HomeBusyError):
        await Node(nodes.folder / "ann").restore(nodes.folder / "backup")
    with pytest.raises(StorageError, match="not open"):
        await ann.restore(nodes.folder / "backup")


async def test_a_store_from_a_newer_version_is_refused_untouched(nodes, ann):
    await nodes.stop(ann)
    home = nodes.folder / "ann"
    damage.run_sql(home / "store.sqlite", f"PRAGMA user_version = {len(schema.MIGRATIONS) + 1}")
    before = files_in(home)
    for attempt in (
        nodes.start("ann"),
        nodes.start("ann", readonly=True),
        Node(home).verify(),
        Node(home).verify(repair=True),
    ):
        with pytest.raises(StorageError, match="upgrade ebt-node"):
            await attempt
    assert files_in(home) == before


@pytest.mark.parametrize("way", ["writer", "reader", "verify", "restore"])
async def test_an_older_store_is_migrated_with_all_that_it_holds(nodes, ann, monkeypatch, way):
    clock, home = await ann.clock(), nodes.folder / "ann"
    await nodes.stop(ann)
    step = "CREATE TABLE added AS SELECT count(*) FROM records"
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, step))
    if way == "verify":
        assert (await Node(home).verify()).ok
    elif way == "restore":
        await Node(home).restore(nodes.folder / "backup")
    assert await (await nodes.start("ann", readonly=way != "writer")).clock() == clock
    assert damage.run_sql(home / "store.sqlite", "SELECT * FROM added") == [(52,)]


async def test_a_migration_that_fails_leaves_the_older_version_whole(nodes, ann, monkeypatch):
    await nodes.stop(ann)
    step = (
        "DELETE FROM records; PRAGMA max_page_count = 1; CREATE TABLE big AS SELECT zeroblob(1e6)"
    )
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, step))
        with pytest.raises(StorageError, match="disk is full"):
            await nodes.start("ann")
    result = await (await nodes.start("ann")).verify()
    assert (result.ok, result.messages) == (True, 52)
