"""What a node keeps for a stream, and what it tells one. The stream's side is in tests/pipeline."""

import io
import os
import shutil
from contextlib import closing

import pytest

from ebt_node import InvalidInputError
from ebt_node.node.node import services_of
from ebt_node.storage.archive.ndjson import archive_line
from ebt_node.storage.db import database
from ebt_node.storage.feeds import record_pages, retention, stream_holds
from ebt_node.storage.files.home import Home
from tests.support.nodes import eventually, post
from tests.support.signed import ANN, SENSOR, blocks


async def add(node, bodies):
    await node.import_archive(io.BytesIO(b"".join(archive_line(SENSOR, one, 0) for one in bodies)))


async def first_held(node):
    return (await node.logs())[0].first


def page_of(home, after=None, limit=100):
    with closing(database.open_reader(home.store)) as db:
        return record_pages.page(db, *record_pages.resume(db, after), limit)


@pytest.fixture
async def node(nodes):
    started = await nodes.start("node")
    await started.request(ANN.id, log="sensor", keep=2)
    return started


@pytest.fixture
def home(node):
    return services_of(node).opened.home


async def test_a_window_waits_for_the_slowest_stream(node, home):
    log = blocks(range(8))
    stream_holds.place(home, "slow", 2)
    stream_holds.place(home, "fast", 5)
    (home.stream_holds / "notes").write_text("not a hold")
    await add(node, log[:7])
    assert await first_held(node) == 3
    stream_holds.place(home, "slow", 7)
    await add(node, log[7:])
    assert await first_held(node) == 6


@pytest.mark.parametrize("bound", ["time", "size"])
async def test_past_a_bound_the_node_drops_and_says_what_was_lost(node, home, bound, monkeypatch):
    log, start = blocks(range(6)), page_of(home).cursor
    stream_holds.place(home, "stream", 0)
    if bound == "time":
        os.utime(home.stream_holds / "stream", (0, 0))
    else:
        monkeypatch.setattr(stream_holds, "MAX_LOG_BYTES", sum(map(len, log)) - 1)
    await add(node, log)
    page = page_of(home, start)
    assert ([one.sequence for one in page.records], page.lost) == ([5, 6], [(SENSOR, 4)])
    # Nothing is lost to a reader that has been told, or to one that begins now.
    assert page_of(home, page.cursor).lost == page_of(home).lost == []


async def test_a_rule_waits_for_a_stream_and_then_runs_by_itself(node, home, monkeypatch):
    monkeypatch.setattr(retention, "STREAM_WAIT_MS", 1)
    stream_holds.place(home, "stream", 0)
    for value in range(3):
        await node.append("own", value)
    assert (await node.retain("own", entries=1)).first == 1
    stream_holds.place(home, "stream", 100)

    async def is_trimmed():
        return await first_held(node) == 3

    await eventually(is_trimmed)


def test_holds_are_limited_and_their_names_are_no_paths(tmp_path):
    home = Home(tmp_path)
    for number in range(stream_holds.MAX_HOLDS):
        stream_holds.place(home, str(number), 0)
    with pytest.raises(InvalidInputError, match="letters, digits"):
        stream_holds.place(home, "../secret", 0)
    assert not stream_holds.place(home, "one-more", 0)
    os.utime(home.stream_holds / "0", (0, 0))
    assert stream_holds.place(home, "one-more", 0)
    assert len(os.listdir(home.stream_holds)) == stream_holds.MAX_HOLDS


async def test_a_page_never_parts_a_block_from_its_seal(nodes):
    node, log = await nodes.start("whole"), blocks(range(4), badly_signed={0, 1})
    await add(node, log[:3])
    await add(node, log[3:])
    page = page_of(services_of(node).opened.home, limit=1)
    assert (len(page.records), page.more) == (3, True)


async def test_an_older_copy_is_noticed_though_the_cursors_record_has_gone(nodes, tmp_path):
    async def run(*steps):
        node = await nodes.start("node")
        for step in steps:
            await step(node)
        await nodes.stop(node)

    home, publish = Home(tmp_path / "node"), lambda node: node.publish(post(), force=True)
    await run(publish)
    shutil.copy(home.store, tmp_path / "copy")
    await run(publish, publish, publish)
    cursor = page_of(home).cursor
    assert not page_of(home, cursor).restarted
    shutil.copy(tmp_path / "copy", home.store)
    await run(
        publish,
        lambda node: node.request(ANN.id, log="sensor", keep=1),
        lambda node: add(node, blocks(range(3))),
    )
    assert page_of(home, cursor).restarted
