"""A home keeps what was acknowledged, is made only on purpose, and opens and closes cleanly."""

import asyncio
import itertools
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from ebt_node import EbtError, Node, StorageError
from tests.support import generations
from tests.support.disks import small_disk

slow = pytest.mark.slow
POST = {"type": "post", "text": "hello"}
STRANGER = "@" + "A" * 43 + "=.ed25519"

_PUBLISHER = """
import asyncio, contextlib, os, shutil, subprocess, sys
from ebt_node import EbtError, Node
VISIT = "import sqlite3; sqlite3.connect('h/store.sqlite').execute('PRAGMA schema_version')"
async def main():
    async with Node("h") as node:
        await node.publish({{"type": "post"}})
        os.link("h/store.sqlite", "linked")
        for path in ("h/store.sqlite", "h/store.sqlite-shm", "linked"):
            for use in ({uses}):
                with contextlib.suppress(EbtError):
                    await use(path)
        subprocess.run([sys.executable, "-c", VISIT + ".connection.close()"], check=True)
        for _ in range(5):
            await node.publish({{"type": "post"}})
        os.kill(os.getpid(), 9)
asyncio.run(main())
"""
_BY_PATH = (
    "node.import_archive, node.export_archive, node.backup, Node('other').restore,"
    " lambda path: Node(None, secret=path).__aenter__()"
)
_BY_THE_APP = "lambda path: asyncio.to_thread(shutil.copy, path, 'copy'),"


@slow
@pytest.mark.parametrize("uses", [_BY_PATH, _BY_THE_APP], ids=["a method", "the app"])
async def test_opening_the_stores_files_loses_no_acknowledged_message(tmp_path, uses):
    if uses == _BY_THE_APP and sys.platform != "linux":
        pytest.skip("only Linux has locks that no close drops")
    killed = subprocess.run([sys.executable, "-c", _PUBLISHER.format(uses=uses)], cwd=tmp_path)
    assert killed.returncode == -9
    async with Node(tmp_path / "h") as node:
        assert await node.clock() == {node.id: 6}


@slow
@pytest.mark.parametrize(
    "words",
    [
        ["backup", "out"],
        ["export", "-o", "out"],
        ["status"],
        ["verify"],
        ["forget", STRANGER],
        ["invite", "revoke", STRANGER],
        ["blob", "remove", "&" + "A" * 43 + "=.sha256"],
    ],
    ids=" ".join,
)
def test_a_command_that_needs_a_node_makes_none(homes, tmp_path, words):
    assert "there is no node in" in homes("misspelt/home").fails(*words, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


@slow
def test_a_command_that_fails_on_its_arguments_makes_no_home(homes, tmp_path):
    ann = homes("ann")
    assert "not a feed id" in ann.fails("follow", "nobody")
    assert not ann.path.exists()
    assert "Made a new identity" in ann.run("whoami").stderr
    ann.fails("follow", "nobody")
    assert (ann.path / "secret").exists()


async def test_the_library_makes_no_home_to_read_verify_or_fail_in(tmp_path):
    home = tmp_path / "misspelt"
    (tmp_path / "junk").write_bytes(b"SQLite format 3\0" + bytes(2000))
    for attempt in (
        Node(home, readonly=True).__aenter__,
        Node(home).verify,
        lambda: Node(home).restore(tmp_path / "junk"),
        Node(home, connect="nowhere").__aenter__,
    ):
        with pytest.raises(EbtError):
            await attempt()
        assert not home.exists()


@slow
def test_an_empty_variable_does_not_select_the_default_home(tmp_path):
    places = {"EBT_NODE_HOME": "", "HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path)}
    command = [sys.executable, "-m", "ebt_node.cli", "publish", "for good"]
    done = subprocess.run(command, env=os.environ | places, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "EBT_NODE_HOME is empty" in done.stderr


@slow
@pytest.mark.parametrize("fault", ["make_read_only", "fill"])
@pytest.mark.parametrize("state", ["closed", "crashed", "crashed and copied", "older"])
async def test_a_home_that_cannot_be_written_is_read_whole(homes, tmp_path, fault, state):
    with small_disk(tmp_path / "disk") as disk:
        if state == "older":
            records = generations.unpack("0.1.0", tmp_path)["records"][generations.OWNER.id]
            shutil.copytree(tmp_path / "home", disk.outside / "ann")
        else:
            async with Node(tmp_path / "home") as node:
                records = await node.publish_many([POST] * 20)
                if state != "closed":
                    index = shutil.ignore_patterns("*-shm") if "copied" in state else None
                    shutil.copytree(tmp_path / "home", disk.outside / "ann", ignore=index)
            if state == "closed":
                shutil.copytree(tmp_path / "home", disk.outside / "ann")
        getattr(disk, fault)()
        ann = homes("disk/ann")
        ann.prefix = disk.prefix
        assert len(ann.json("read", "me")) == len(records)
        exported = ann.one("export", "me", "-o", tmp_path / "exported")["exported"]
        messages = ann.one("backup", tmp_path / "copy")["messages"]
    assert (await Node(tmp_path / "new").restore(tmp_path / "copy")).messages == messages
    assert messages >= exported >= len(records)


@slow
def test_a_node_needs_nothing_that_windows_lacks(tmp_path):
    program = """
import asyncio, filelock, os, signal, sys
del os.O_DIRECTORY, os.fork, os.setpgid, signal.SIGHUP
sys.modules["fcntl"] = sys.modules["termios"] = None
sys.platform = "neither Linux nor macOS"
posix_open = os.open
def windows_open(path, flags, *rest, **more):
    if os.path.isdir(path) and sys._getframe(1).f_globals["__name__"].startswith("ebt_node"):
        raise PermissionError(13, "Permission denied")
    return posix_open(path, flags, *rest, **more)
os.open = windows_open
from ebt_node import Node
async def main():
    async with Node("h") as node:
        await node.add_blob(b"blob")
        await node.publish({"type": "post"})
        await node.backup("backup")
        await node.export_archive("archive")
    print((await Node("h").restore("backup")).messages)
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"1\n", done.stderr.decode()


def leftovers(folder):
    loops = "asyncio", "uvloop"  # Their default executors stay.
    ours = (thread for thread in threading.enumerate() if not thread.name.startswith(loops))
    files = [file.path for file in psutil.Process().open_files() if str(folder) in file.path]
    return set(ours), asyncio.all_tasks(), files


@slow
async def test_a_node_that_is_cancelled_at_any_point_leaves_nothing_behind(tmp_path):
    async def live():
        async with Node(tmp_path / "ann", listen="127.0.0.1:0") as node:
            await node.publish(POST)

    await live()
    before = leftovers(tmp_path)
    for pause in (0.0002 * 1.2**step for step in itertools.count()):
        living = asyncio.create_task(live())
        await asyncio.wait([living], timeout=pause)
        while living.cancel():
            await asyncio.sleep(0)
        assert leftovers(tmp_path) == before
        if not living.cancelled():
            break
    living.result()


@pytest.mark.parametrize("job", ["backup", "export_archive", "verify"])
@pytest.mark.parametrize("end", ["close", "cancel"])
async def test_long_work_ends_with_its_node_or_its_task(tmp_path, job, end):
    (folder := tmp_path / "out").mkdir()
    before = leftovers(tmp_path)
    async with Node(tmp_path / "ann") as node:
        await node.publish_many([POST] * 50)
        arguments = [] if job == "verify" else [folder / "file"]
        working = asyncio.create_task(getattr(node, job)(*arguments))
        await asyncio.sleep(0)
        if end == "cancel":
            working.cancel()
            with suppress(asyncio.CancelledError):
                await working
    assert working.done()
    assert working.cancelled() if end == "cancel" else type(working.exception()) is StorageError
    assert (leftovers(tmp_path), list(folder.iterdir())) == (before, [])
