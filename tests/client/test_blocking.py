"""What only a `BlockingNode` has to deal with: threads, Ctrl-C, and callers that walk away."""

import gc
import io
import logging
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ebt_node import (
    BlockingNode,
    HomeBusyError,
    InvalidInputError,
    Node,
    NotServingError,
    StorageError,
)
from tests.support.nodes import PATIENCE_SECONDS, post


@pytest.fixture
def node():
    with BlockingNode(None) as opened:
        yield opened


def test_threads_share_one_node(node):
    def work(number):
        entry = node.append("log", number)
        return next(node.read("me", log="log", start=entry.sequence)).value

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(work, range(100))) == list(range(100))


def test_ctrl_c_cancels_the_call_and_the_node_goes_on(node, monkeypatch):
    held_by, cancelled = Node.held_by, threading.Event()

    async def interrupted(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        try:
            await held_by(*arguments)
        finally:
            cancelled.set()

    monkeypatch.setattr(Node, "held_by", interrupted)
    message = node.publish(post())
    with pytest.raises(KeyboardInterrupt):
        node.held_by(message)
    assert cancelled.wait(PATIENCE_SECONDS)
    assert node.publish(post()).sequence == 2


def test_an_iterator_reads_little_ahead_and_ends_when_it_is_dropped(node, monkeypatch):
    read, ended = [], threading.Event()

    async def endless(*_, **__):
        try:
            while True:
                read.append(len(read))
                yield read[-1]
        finally:
            ended.set()

    monkeypatch.setattr(Node, "changes", endless)
    items = node.changes(live=True)
    assert [next(items) for _ in range(200)] == list(range(200))
    del items
    gc.collect()
    assert ended.wait(PATIENCE_SECONDS)
    assert len(read) <= 200 + 64


def test_a_callback_runs_in_the_callers_thread_and_may_use_the_node(node):
    node.publish(post())
    seen = []

    def on_progress(done, total):
        seen.append((threading.current_thread(), node.append("progress", done).value))

    assert node.export_archive(io.BytesIO(), on_progress=on_progress) == 1
    assert seen == [(threading.current_thread(), 1)]
    copies = node.publish_many(post(entry.value) for entry in node.read("me", log="progress"))
    assert [message.content["text"] for message in copies] == ["1"]


def test_a_validator_may_use_the_node(node):
    def validator(event):
        return bool(node.append("seen", event.data))

    with node.subscribe("chat", validator=validator) as chat:
        node.broadcast("chat", b"hi")
        assert next(chat).data == b"hi"
    assert [entry.value for entry in node.read("me", log="seen")] == [b"hi"]


def test_a_call_from_the_nodes_own_thread_is_refused_and_does_not_hang(node, monkeypatch):
    refusals = []

    class Handler(logging.Handler):
        def emit(self, record):
            try:
                node.status()
            except InvalidInputError as error:
                refusals.append(str(error))

    monkeypatch.setattr(logging.getLogger("ebt_node"), "handlers", [Handler()])
    with node.subscribe("chat", validator=lambda _: None), pytest.raises(InvalidInputError):
        node.broadcast("chat", b"hi")
    assert len(refusals) == 1 and "its own thread" in refusals[0]


def test_closing_ends_what_other_threads_wait_for_and_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    with ThreadPoolExecutor(3) as threads:
        with BlockingNode(tmp_path) as node, node.subscribe("chat") as chat:
            message = node.publish(post())
            live = node.read("me", live=True)
            assert next(live) == message
            reading, hearing = threads.submit(list, live), threads.submit(list, chat)
            waiting = threads.submit(node.held_by, message)
        assert (reading.result(), hearing.result()) == ([], [])
        assert isinstance(waiting.exception(), StorageError)
    assert "ebt-node-loop" not in {thread.name for thread in set(threading.enumerate()) - before}
    with pytest.raises(StorageError, match="not open"):
        node.status()


def test_a_node_that_fails_to_open_says_why_and_one_that_is_not_open_can_be_restored(tmp_path):
    node = BlockingNode(tmp_path / "ann")
    with node:
        node.publish(post())
        node.backup(tmp_path / "backup")
        with pytest.raises(HomeBusyError), BlockingNode(tmp_path / "ann"):
            pass
        with pytest.raises(NotServingError), BlockingNode.attach(tmp_path / "ann"):
            pass
    assert node.restore(tmp_path / "backup").messages == node.verify().messages == 1
    with node:
        assert node.clock() == {node.id: 1}
