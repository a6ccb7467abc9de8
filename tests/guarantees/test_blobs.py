"""A sync succeeds only once the blobs have crossed, and no peer can fill the disk with them."""

import asyncio
import contextlib
import errno
import os
import shutil
from pathlib import Path

import pytest

from ebt_node import EbtError, NetworkError, Node, StorageError
from tests.support.nodes import eventually, post
from tests.support.pub import eventually_held, holds_blob, id_of, visiting
from tests.support.ssb_wire import Server, pass_time, raw_server

MB = 1_000_000


async def share(node, size):
    data = os.urandom(size)
    await node.publish(post(await node.add_blob(data)))
    return data


async def author_and_follower(nodes, size, **settings):
    author, follower = await nodes.start("author"), await nodes.start("follower", settings=settings)
    await follower.follow(author.id)
    return author, follower, await share(author, size)


@contextlib.asynccontextmanager
async def cut_after(size, node):
    """An address of the node, by way of a link that drops once so many bytes have crossed it."""
    port, crossed = node.address.split(":")[2].partition("~")[0], 0

    async def carry(reader, writer):
        nonlocal crossed
        with contextlib.suppress(ConnectionError):
            while crossed < size and (data := await reader.read(1 << 16)):
                crossed += len(data)
                writer.write(data)
                await writer.drain()
        writer.transport.abort()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async with raw_server(relay) as near:
        yield node.address.replace(f":{port}~", f":{near.port}~")


@pytest.fixture
def disk(monkeypatch):
    """`disk[name] = size` puts that home's blobs on a disk with room for so many bytes."""
    sizes, real = {}, shutil.disk_usage

    def usage(path):
        if (size := sizes.get(Path(path).name)) is None:
            return real(path)
        used = 0
        for file in Path(path).glob("blobs/sha256/*/[!.]*"):
            with contextlib.suppress(FileNotFoundError):  # The node may be deleting it.
                used += file.stat().st_size
        return real(path)._replace(total=size, used=used, free=size - used)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return sizes


def ends(direction, author, follower):
    return (follower, author) if direction == "pull" else (author, follower)


both_ways = pytest.mark.parametrize("direction", ["pull", "push"])


@both_ways
async def test_a_sync_fails_if_the_link_drops_in_a_blob_and_the_next_brings_it(nodes, direction):
    author, follower, data = await author_and_follower(nodes, 4 * MB)
    caller, other = ends(direction, author, follower)
    async with cut_after(2 * MB, other) as address:
        with pytest.raises(NetworkError, match=r"blob|cut short"):
            await caller.sync(address)
    await caller.sync(other.address)
    assert await holds_blob(follower, data)


@both_ways
async def test_a_sync_fails_while_a_blob_would_go_into_the_disks_reserve(nodes, disk, direction):
    disk["follower"] = 13 * MB
    author, follower, data = await author_and_follower(nodes, 4 * MB, disk_reserve="10 MB")
    caller, other = ends(direction, author, follower)
    cause = "make room, or lower disk_reserve" if direction == "pull" else "no room for it"
    for _ in range(2):
        with pytest.raises(EbtError, match=cause):
            await caller.sync(other.address)
    assert "disk_reserve" in str((await follower.status()).warnings)
    disk["follower"] = 20 * MB
    await caller.sync(other.address)
    assert await holds_blob(follower, data)


async def test_a_blob_that_the_disk_refused_comes_by_itself_once_there_is_room(nodes, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    author, follower, data = await author_and_follower(nodes, 1000)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        await follower.connect(author.address)
        with pytest.raises(StorageError, match="No space left"):
            await follower.caught_up(author.id)
    await eventually_held(follower, data)


@both_ways
@pytest.mark.parametrize("kind", ["too large", "not held", "damaged", "no budget"])
async def test_a_blob_that_is_not_to_be_had_fails_no_sync(nodes, direction, kind):
    limits = {
        "too large": {"max_blob_bytes": 99, "blob_budget": 1},
        "no budget": {"blob_budget": 0},
    }
    author, follower, data = await author_and_follower(nodes, 100, pub=limits.get(kind, {}))
    if kind == "not held":
        await author.remove_blob(id_of(data))
    if kind == "damaged":
        next((nodes.folder / "author").glob("blobs/sha256/*/*")).write_bytes(bytes(100))
    caller, other = ends(direction, author, follower)
    await caller.sync(other.address)
    assert author.id in await follower.clock()
    assert not await holds_blob(follower, data)


async def test_a_sync_on_a_standing_connection_brings_a_blob_that_was_added_since(nodes):
    author, follower = await nodes.several(2)
    await author.publish(post(id_of(b"late")))
    await follower.follow(author.id)
    await follower.sync(author.address)
    await follower.connect(author.address)
    await follower.caught_up(author.id)
    await author.add_blob(b"late")
    await follower.sync(author.address)
    assert await holds_blob(follower, b"late")


async def test_a_sync_fails_if_another_program_wants_a_blob_and_does_not_take_it(nodes):
    async def replicate(stream, _):
        stream.send_json({})
        while await stream.receive():
            pass

    async def want(stream, _):
        stream.send_json({blob: -1})
        await stream.wait_ended()

    async def has(_):
        return False

    ann = await nodes.start()
    blob = await ann.add_blob(b"wanted")
    async with Server(
        {"blobs.has": has}, {"ebt.replicate": replicate, "blobs.createWants": want}
    ) as peer:
        await pass_time(0)  # On a loop with a fixed clock, this skips before there is a task.
        syncing = asyncio.create_task(ann.sync(str(peer.address), timeout=1000))
        while not syncing.done():
            await pass_time(0.2, step=0.2)
    with pytest.raises(NetworkError, match=r"wants the blob .* and did not get it"):
        await syncing


async def carry_for(greedy, pub, source, data):
    """Have the pub fetch a blob that only `greedy` wants."""
    await pub.request(greedy.id)
    await pub.connect(source.address)
    await greedy.connect(pub.address)
    await greedy.get_blob(await source.add_blob(data))


@pytest.mark.parametrize("bound", ["budget", "disk", "budget, after a restore"])
async def test_others_wants_give_way_to_the_nodes_own_also_after_a_restart(nodes, disk, bound):
    settings = {"pub": {"blob_budget": 5 * MB}} if bound != "disk" else {"disk_reserve": 10 * MB}
    disk["pub"] = 15 * MB if bound == "disk" else None
    pub = await nodes.start("pub", settings=settings)
    greedy, source, friend = await nodes.several(3)
    added, named, *carried = [os.urandom(MB) for _ in range(4)]
    for data in (added, named, *carried):
        await carry_for(greedy, pub, source, data)
    await pub.add_blob(added)
    await pub.follow(friend.id)
    await friend.publish(post(id_of(named)))
    await pub.backup(nodes.folder / "backup")
    await nodes.stop(pub)
    if bound == "budget, after a restore":
        shutil.rmtree(nodes.folder / "pub" / "blobs")
        await Node(nodes.folder / "pub").restore(nodes.folder / "backup")

    pub = await nodes.start("pub", settings=settings, redial=False)
    new = await share(friend, 3 * MB - 100_000)
    await pub.sync(friend.address)
    held = [await holds_blob(pub, data) for data in (added, named, new, *carried)]
    assert held == [True, True, True, False, False]


async def test_a_peer_that_wants_without_end_is_served_up_to_the_disks_reserve(nodes, disk):
    disk["pub"] = 12 * MB + MB // 2
    pub = await nodes.start("pub", settings={"disk_reserve": 10 * MB})
    greedy, source = await nodes.several(2)
    for _ in range(2):
        await carry_for(greedy, pub, source, os.urandom(MB))
    refused = os.urandom(MB)
    asking = asyncio.create_task(carry_for(greedy, pub, source, refused))

    async def has_declined():
        return "disk_reserve" in str((await pub.status()).warnings) or asking.done()

    await eventually(has_declined)
    asking.cancel()
    await pub.sync(source.address)
    assert not await holds_blob(pub, refused)


async def test_a_blob_that_only_a_blocked_author_names_is_not_fetched(nodes):
    author, follower, relay = await nodes.several(3)
    await author.publish(post(id_of(b"unwanted")))
    await relay.add_blob(b"unwanted")
    await follower.follow(author.id)
    await follower.sync(author.address)
    await follower.block(author.id)
    await follower.sync(relay.address)
    assert not await holds_blob(follower, b"unwanted")


async def test_get_blob_ends_when_the_node_closes(nodes):
    ann = await nodes.start()
    async with visiting(ann.address) as peer:
        wants = peer.open("blobs.createWants", kind="source")
        getting = asyncio.create_task(ann.get_blob(id_of(b"nowhere"), timeout=1000))
        while not any(packet.json() for packet in await wants.receive()):
            pass
        await nodes.stop(ann)
    with pytest.raises(StorageError, match="the node is closed"):
        await asyncio.wait_for(getting, 30)


@pytest.mark.slow
def test_blob_add_reads_no_more_of_a_huge_file_than_a_blob_may_hold(homes, tmp_path):
    with (tmp_path / "huge").open("w+b", buffering=0) as file:
        file.truncate(8 << 30)
        process = homes("ann").start("blob", "add", "-", stdin=file)
        assert (process.wait(), file.tell()) == (1, 5 << 20)
    assert b"larger than 5242879 bytes" in process.stderr.read()
