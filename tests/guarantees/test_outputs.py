"""No output destroys what cannot be made again, leaves a draft, or hides a failure."""

import json
import os
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from ebt_node import InvalidInputError, Node, StorageError
from tests.support import damage
from tests.support.commands import PATIENCE_SECONDS
from tests.support.disks import stalling

slow = pytest.mark.slow
POST = {"type": "post", "text": "hello"}
CAPS = "A" * 43 + "="


@pytest.fixture
async def ann(tmp_path):
    """A stopped node with three posts and a blob, and its backup, archive and secret beside it."""
    async with Node(tmp_path / "ann") as ann:
        await ann.publish_many([POST] * 3)
        ann.blob = await ann.add_blob(b"a picture")
        await ann.backup(tmp_path / "backup")
        await ann.export_archive(tmp_path / "archive.gz")
    shutil.copy(tmp_path / "ann" / "secret", tmp_path / "key")
    return ann


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def drafts(folder):
    return list(folder.rglob(".*.part"))


@pytest.mark.parametrize("write", ["backup", "export_archive"])
async def test_no_output_replaces_anothers_files(ann, tmp_path, write):
    (tmp_path / "link").symlink_to(tmp_path / "ann" / "store.sqlite")
    with closing(sqlite3.connect(tmp_path / "accounts.db")) as db:
        db.execute("CREATE TABLE accounts (name)")
    before = contents(tmp_path)
    async with Node(None) as bob:
        await bob.publish_many([POST] * 5)
        for path in [*before, tmp_path / "ann" / "config.toml"]:
            with pytest.raises(InvalidInputError, match="use another"):
                await getattr(bob, write)(path)
    assert contents(tmp_path) == before


async def test_a_nightly_job_replaces_its_own_older_files(ann, tmp_path):
    async with ann:
        await ann.publish(POST)
        await ann.remove_blob(ann.blob)
        assert (await ann.backup(tmp_path / "backup")).messages == 4
        assert await ann.export_archive(tmp_path / "archive.gz") == 4


@pytest.mark.parametrize("posts", [0, 4], ids=["behind", "forked"])
async def test_the_same_key_with_less_does_not_replace_a_backup(ann, tmp_path, posts):
    async with Node(tmp_path / "twin", secret=tmp_path / "key") as twin:
        for _ in range(posts):
            await twin.publish({"type": "post", "text": "another history"}, force=True)
        with pytest.raises(InvalidInputError, match=r"holds message 3 of .* lacks"):
            await twin.backup(tmp_path / "backup")


async def test_a_new_store_without_the_blobs_does_not_replace_a_backup(ann, tmp_path):
    async with Node(tmp_path / "twin", secret=tmp_path / "key") as twin:
        await twin.import_archive(tmp_path / "archive.gz")
        with pytest.raises(InvalidInputError, match="holds the blob"):
            await twin.backup(tmp_path / "backup")


@pytest.mark.parametrize("harm", ["record", "blob"])
async def test_a_damaged_node_does_not_replace_its_good_backup(ann, tmp_path, harm):
    if harm == "record":
        damage.spoil(tmp_path / "ann" / "store.sqlite", ann.id, 2)
    else:
        next((tmp_path / "ann" / "blobs").glob("*/*/*")).write_bytes(b"a pictur\0")
    good = (tmp_path / "backup").read_bytes()
    async with ann:
        with pytest.raises(StorageError, match="verify --repair"):
            await ann.backup(tmp_path / "backup")
        assert (tmp_path / "backup").read_bytes() == good
        assert not (await ann.verify()).ok
        await ann.verify(repair=True)
        assert (await ann.backup(tmp_path / "another")).blobs == (harm == "record")


@slow
def test_commands_refuse_such_paths_too(ann, homes, tmp_path):
    home, bob = homes("ann"), homes("bob")
    assert "is a backup" in home.fails("export", "-o", tmp_path / "backup")
    assert "secret" in home.fails("blob", "get", ann.blob, "-o", tmp_path / "key")
    bob.serve()
    assert "another identity" in bob.fails("backup", tmp_path / "backup")
    assert "this node lacks" in bob.fails("export", "-o", tmp_path / "archive.gz")


@slow
async def test_only_a_public_nodes_outputs_can_be_read_by_others(ann, homes, tmp_path):
    homes("ann").run("export", "-o", tmp_path / "public", umask=0o022)
    async with Node(tmp_path / "ann", caps=CAPS) as private:
        await private.export_archive(tmp_path / "archive.gz")
    homes("ann").run("export", "-o", tmp_path / "export", umask=0o022)
    homes("ann").run("blob", "get", ann.blob, "-o", tmp_path / "blob", umask=0o022)
    names = ("public", "archive.gz", "export", "blob")
    assert [(tmp_path / name).stat().st_mode & 0o77 for name in names] == [0o44, 0, 0, 0]


JOBS = {
    "backup": ["backup", "out"],
    "export": ["export", "-o", "out"],
    "restore": ["restore", "backup"],
}


def stalled(homes, tmp_path, job):
    home = homes("ann")
    home.prefix = stalling()
    process = home.start(*JOBS[job], cwd=tmp_path)
    assert process.stdout.readline() == b"stalled\n"
    assert drafts(tmp_path)
    return process


@slow
@pytest.mark.parametrize(
    ("job", "number"),
    [("backup", signal.SIGTERM), ("export", signal.SIGHUP), ("restore", signal.SIGTERM)],
)
def test_a_signal_leaves_no_draft(ann, homes, tmp_path, job, number):
    process = stalled(homes, tmp_path, job)
    process.send_signal(number)
    _, errors = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, errors, drafts(tmp_path)) == (-number, b"", [])


@slow
@pytest.mark.parametrize("job", ["backup", "export", "restore"])
async def test_the_draft_of_a_killed_command_is_swept_and_no_other(ann, homes, tmp_path, job):
    process = stalled(homes, tmp_path, job)
    live = drafts(tmp_path)
    async with Node(None) as other:
        await other.export_archive(live[0].with_name("beside"))
    assert drafts(tmp_path) == live
    process.kill()
    process.wait()
    async with ann:
        await ann.backup(tmp_path / "next")
    assert drafts(tmp_path) == []


@slow
def test_a_signal_ends_a_command_that_waits_on_a_pipe(ann, homes):
    home = homes("ann")
    home.run("publish", "--file", "-", input=f"{json.dumps(POST)}\n" * 500)
    process = home.start("export")
    process.stdout.read(1)
    process.terminate()
    assert process.wait(PATIENCE_SECONDS) == -signal.SIGTERM


@slow
def test_a_closed_pipe_hides_no_failure(ann, homes, tmp_path):
    reader, closed = os.pipe()
    os.close(reader)
    home, bob = homes("ann"), homes("bob")
    lines = b"junk\n" + home.run("export").stdout.encode()
    (tmp_path / "mixed").write_bytes(lines)
    assert bob.start("import", tmp_path / "mixed", stderr=closed).wait() == 1
    assert bob.one("clock") == {ann.id: 3}
    assert bob.start("import", tmp_path / "mixed", stdout=closed).wait() == 1
    damage.spoil(home.path / "store.sqlite", ann.id, 2)
    assert home.start("verify", stdout=closed).wait() == 1
    os.close(closed)


@pytest.mark.parametrize("fate", ["damaged", "missing", "removed"])
async def test_a_backup_keeps_a_blob_that_the_node_has_lost_but_not_one_that_it_removed(
    ann, tmp_path, fate
):
    (file,) = (tmp_path / "ann" / "blobs" / "sha256").glob("*/*")
    async with Node(tmp_path / "ann") as node:
        if fate == "damaged":
            file.write_bytes(b"rot")
            await node.verify(repair=True)
        elif fate == "missing":
            shutil.rmtree(tmp_path / "ann" / "blobs")
        else:
            await node.remove_blob(ann.blob)
        await node.backup(tmp_path / "backup")
    restored = await Node(tmp_path / "new", secret=tmp_path / "key").restore(tmp_path / "backup")
    assert (restored.blobs, restored.damage) == (int(fate != "removed"), [])


async def test_a_backup_may_have_the_name_of_a_store(ann, tmp_path):
    (tmp_path / "backups").mkdir()
    async with Node(tmp_path / "ann") as node:
        for messages in (4, 5):
            await node.publish(POST)
            assert (await node.backup(tmp_path / "backups" / "store.sqlite")).messages == messages


async def test_an_export_does_not_replace_another_branch(ann, tmp_path):
    async with Node(tmp_path / "twin", secret=tmp_path / "key") as twin:
        await twin.publish_many([POST | {"text": "another"}] * 4, force=True)
        with pytest.raises(InvalidInputError, match="holds message 3 of"):
            await twin.export_archive(tmp_path / "archive.gz")


@slow
def test_an_export_to_the_name_of_standard_output_appends_as_the_shell_was_told(
    ann, homes, tmp_path
):
    (tmp_path / "all").write_text("earlier\n")
    with (tmp_path / "all").open("ab") as file:
        export = homes("ann").start("export", "-o", "/dev/stdout", stdout=file)
        assert export.wait(PATIENCE_SECONDS) == 0
    assert (tmp_path / "all").read_text() == "earlier\n" + homes("ann").run("export").stdout


@slow
def test_ctrl_c_ends_blob_add_on_an_idle_pipe(ann, homes):
    adding = homes("ann").start("blob", "add", "-")
    adding.stdin.write(bytes(1 << 20))  # More than a pipe holds, so the command is reading.
    adding.stdin.flush()
    adding.send_signal(signal.SIGINT)
    assert adding.wait(PATIENCE_SECONDS) == -signal.SIGINT
