"""What only an attached node has to deal with: a socket, and a `serve` that may stop."""

import asyncio
import io
import os
import signal
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from unittest.mock import Mock

import aiohttp
import psutil
import pytest

from ebt_node import (
    EbtError,
    InvalidInputError,
    Node,
    NodeStoppedError,
    NotServingError,
    Progress,
    StorageError,
)
from ebt_node.storage.files.home import Home
from ebt_node.web.operations import every_operation
from ebt_node.web.server import serving
from tests.support.nodes import PATIENCE_SECONDS, collect, post


@asynccontextmanager
async def served(node, path):
    async with serving(node, Home.at(path), "127.0.0.1:0") as url:
        yield url


@pytest.fixture
async def ann(nodes):
    return await nodes.start("ann")


@pytest.fixture
async def attached(ann, tmp_path):
    async with served(ann, tmp_path / "ann"), Node.attach(tmp_path / "ann") as attached:
        yield attached


async def eventually(ready):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not await ready():
            await asyncio.sleep(0.005)


def unix_sockets():
    return {found.fd for found in psutil.Process().net_connections("unix")}


async def test_a_home_that_nothing_serves_is_named_and_left_alone(tmp_path):
    with pytest.raises(NotServingError, match=r"none runs in .*missing; start `ebt-node serve`"):
        await Node.attach(tmp_path / "missing").__aenter__()
    assert not (tmp_path / "missing").exists()
    with pytest.raises(StorageError, match="not open"):
        await Node.attach(tmp_path).status()
    with pytest.raises(InvalidInputError, match="folder"):
        Node.attach(None)


async def test_calls_in_a_row_share_one_connection_and_closing_frees_it(ann, tmp_path):
    async with served(ann, tmp_path / "ann"):
        before = unix_sockets()
        async with Node.attach(tmp_path / "ann") as attached:
            used = psutil.Process().net_connections("unix")
            inodes = {found.fd: os.fstat(found.fd).st_ino for found in used}
            for number in range(20):
                await attached.append("log", number)
                assert len(await collect(attached.read("me", log="log"))) == number + 1
            assert {fd: os.fstat(fd).st_ino for fd in unix_sockets()} == inodes

        async def is_freed():
            return unix_sockets() == before

        await eventually(is_freed)


async def test_calls_in_a_row_do_not_register_their_socket_again(attached, monkeypatch):
    loop = asyncio.get_running_loop()
    monkeypatch.setattr(loop, "add_reader", spy := Mock(wraps=loop.add_reader))
    for number in range(5):
        await attached.append("log", number)
    assert spy.call_count == 0


async def test_a_stream_that_is_not_read_stays_in_its_socket_and_then_goes_on(
    ann, attached, monkeypatch
):
    loop, is_unwatched = asyncio.get_running_loop(), asyncio.Event()
    remove_reader = loop.remove_reader
    monkeypatch.setattr(loop, "remove_reader", lambda fd: (remove_reader(fd), is_unwatched.set()))
    await ann.append("log", "first")
    live = attached.read("me", log="log", live=True)
    await anext(live)
    await ann.append("log", "second")
    await asyncio.wait_for(is_unwatched.wait(), PATIENCE_SECONDS)
    assert (await anext(live)).value == "second"


async def test_closing_frees_the_sockets_of_iterators_that_are_still_held(ann, tmp_path):
    await ann.publish(post())
    async with served(ann, tmp_path / "ann"):
        before = unix_sockets()
        async with Node.attach(tmp_path / "ann") as attached:
            live = attached.read("me", live=True)
            await anext(live)

        async def is_freed():
            return unix_sockets() == before

        await eventually(is_freed)
        assert await collect(live) == []


async def test_a_subscription_ends_though_a_forked_process_has_its_socket(ann, attached):
    with ExitStack() as copies:
        async with attached.subscribe("chat"):
            for descriptor in unix_sockets():
                copies.callback(os.close, os.dup(descriptor))

        async def has_ended():
            return not await ann.topics()

        await eventually(has_ended)


async def test_a_subscription_that_fails_in_any_way_does_not_pass_for_an_empty_one(attached):
    with pytest.raises(ValueError):  # Python cannot even print this number.
        await attached.subscribe(10**5000).__aenter__()


@pytest.mark.slow
async def test_an_upload_is_not_blamed_when_serve_stops_during_it(ann, tmp_path):
    started, (source, sink) = asyncio.Event(), os.pipe()
    import_archive = ann.import_archive

    def watched(*arguments, **keywords):
        started.set()
        return import_archive(*arguments, **keywords)

    ann.import_archive = watched
    with open(source, "rb", buffering=0) as silent, open(sink, "wb"):
        async with AsyncExitStack() as stack:
            async with served(ann, tmp_path / "ann"):
                attached = await stack.enter_async_context(Node.attach(tmp_path / "ann"))
                importing = asyncio.create_task(attached.import_archive(silent))
                await started.wait()
            with pytest.raises(NodeStoppedError, match="stopped before it was done"):
                await importing


async def test_calls_that_wait_hold_up_no_others(ann, attached):
    message = await attached.publish(post())
    waiting = [asyncio.create_task(attached.held_by(message)) for _ in range(300)]
    entries = await asyncio.gather(*(attached.append("log", number) for number in range(300)))
    assert sorted(entry.sequence for entry in entries) == list(range(1, 301))
    await attached.__aexit__()
    failures = await asyncio.gather(*waiting, return_exceptions=True)
    assert {type(failure) for failure in failures} == {StorageError}


async def test_cancelling_a_call_cancels_it_in_the_node(nodes, ann, attached, monkeypatch):
    started, cancelled = asyncio.Event(), asyncio.Event()
    broadcast = ann.broadcast

    async def watched(*arguments, **keywords):
        started.set()
        try:
            return await broadcast(*arguments, **keywords)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    monkeypatch.setattr(ann, "broadcast", watched)
    call = asyncio.create_task(attached.broadcast("chat", "hi", min_peers=1))
    await started.wait()
    call.cancel()
    await cancelled.wait()
    assert (await attached.publish(post())).sequence == 1


async def test_a_subscription_outlives_a_timeout_and_ends_in_the_node_with_its_block(ann, attached):
    async with attached.subscribe("chat") as chat:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(chat), 0.01)
        await ann.broadcast("chat", "hi")
        assert (await anext(chat)).data == b"hi"

    async def has_ended():
        return not await ann.topics()

    await eventually(has_ended)
    with pytest.raises(InvalidInputError, match="topic"):
        await attached.subscribe("").__aenter__()


async def test_what_the_node_drops_for_a_slow_subscriber_is_counted_as_missed(ann, attached):
    async with attached.subscribe("chat", buffer=3) as chat:
        for number in range(500):
            await ann.broadcast("chat", str(number))
        events = [await anext(chat)]
        while events[-1].data != b"499":
            events.append(await anext(chat))
    assert len(events) < 500 == sum(1 + event.missed for event in events)


async def test_a_validator_that_fails_or_leaves_holds_up_nobody(ann, attached, caplog):
    asked = asyncio.Event()

    async def validator(event):
        if event.data == b"stall":
            asked.set()
            await asyncio.Future()
        return 1 / len(event.data) > 0

    async with attached.subscribe("chat", validator=validator):
        await ann.broadcast("chat", "sound")
        with pytest.raises(EbtError, match="did not accept"):
            await ann.broadcast("chat", "")
        stalled = asyncio.create_task(ann.broadcast("chat", "stall"))
        await asked.wait()
    with pytest.raises(EbtError, match="did not accept"):
        await stalled
    (complaint,) = [message for message in caplog.messages if "validator" in message]
    assert "ZeroDivisionError" in complaint


async def test_sync_reports_its_progress_as_node_does(nodes, ann, attached, monkeypatch):
    sync, seen = ann.sync, []

    async def slow_enough_to_report(address, *, timeout, on_progress):
        on_progress(Progress(0, 1, 2))
        return await sync(address, timeout=timeout)

    monkeypatch.setattr(ann, "sync", slow_enough_to_report)
    await attached.sync((await nodes.start()).address, on_progress=seen.append)
    assert [(type(progress), progress.total) for progress in seen] == [(Progress, 2)]


async def test_an_upload_that_fails_midway_is_not_taken_for_whole(nodes, attached):
    bob, archive = await nodes.start(), io.BytesIO()
    await bob.publish(post())
    await bob.export_archive(archive)

    class Failing(io.BytesIO):
        def read1(self, size):
            if data := self.read(size):
                return data
            raise OSError(5, "Input/output error")

    with pytest.raises(InvalidInputError, match="cannot read the input: Input/output error"):
        await attached.import_archive(Failing(archive.getvalue()))
    assert await attached.clock() == {}


async def test_what_is_only_for_the_socket_has_no_route_over_tcp(ann, tmp_path):
    hidden = {found.name: found.path for found in every_operation().values() if not found.is_public}
    assert {"backup", "move_in", "check_archive_target", "sign_in_link"} <= hidden.keys()
    async with served(ann, tmp_path / "ann") as url:
        token = (tmp_path / "ann" / "token").read_text()
        headers = {"Authorization": f"Bearer {token}", "Ebt-Callbacks": "notice"}
        async with aiohttp.ClientSession(url, headers=headers) as session:
            for path in hidden.values():
                async with session.post(path, json={}) as response:
                    assert response.status == 404
            async with session.get("/api/message", params={"id": "none"}) as response:
                assert (await response.json())["error"].keys() == {"code", "message"}
            async with session.post("/api/verify", json={"on_progress": 1}) as response:
                assert response.status == 400


@pytest.mark.slow
async def test_a_serve_that_dies_fails_each_call_clearly_and_the_next_one_is_found(homes):
    home = homes("deep/" * 30 + "ann")
    process = home.serve().process
    async with Node.attach(home.path) as ann, ann.subscribe("chat") as chat:
        message = await ann.publish(post())
        live = ann.read("me", live=True)
        assert await anext(live) == message
        await asyncio.gather(ann.status(), ann.status())  # This leaves idle connections.
        waiting = asyncio.create_task(ann.held_by(message))
        await ann.status()
        process.send_signal(signal.SIGKILL)
        process.wait()
        for call in (waiting, anext(live), anext(chat)):
            with pytest.raises(NodeStoppedError, match="stopped before it was done"):
                await call
        with pytest.raises(NotServingError):
            await ann.status()
        await asyncio.to_thread(home.serve)
        assert (await ann.publish(post())).sequence == 2
