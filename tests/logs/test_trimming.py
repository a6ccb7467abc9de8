"""An author frees its own disk, and its log stays right for everything that looks at it."""

import asyncio
import io
import os

import pytest

from ebt_node import (
    GapError,
    InvalidInputError,
    NetworkError,
    Node,
    NotFoundError,
    PublishRefusedError,
    Trimmed,
)
from ebt_node.node.node import services_of
from ebt_node.node.replication import copies
from ebt_node.node.replication.clocks import PeerClocks
from ebt_node.pipeline import store_reader
from ebt_node.storage.feeds import record_pages
from ebt_node.web.overview import feeds
from ebt_node.web.overview.paging import Query
from ebt_node.web.overview.search import Search
from tests.support import damage
from tests.support.nodes import collect
from tests.support.trims import LOG, changed, fetching, grow, key, numbers, span, values


@pytest.fixture
async def ann(nodes):
    ann = await nodes.start("ann")
    await grow(ann, 6)
    return ann


async def restored(nodes, name="ann"):
    return await nodes.start("again", secret=nodes.folder / name / "secret")


async def test_whole_blocks_go_and_replicas_keep_theirs(nodes, ann):
    await ann.append(LOG, 7, 8, 9)
    bob = await fetching(nodes, ann, reads=True)
    await bob.sync(ann.address)
    assert await ann.trim(LOG, before=8) == Trimmed(LOG, 7)
    assert await ann.trim(LOG, before=3) == Trimmed(LOG, 7)
    await ann.sync(bob.address)
    assert (await values(ann, ann), await values(bob, ann)) == ([7, 8, 9], numbers(1, 9))


async def test_an_emptied_log_keeps_its_head_and_goes_on(nodes, ann):
    bob = await fetching(nodes, ann, reads=True)
    await bob.sync(ann.address)
    clock, before = await ann.clock(), await ann.status()
    assert await ann.trim(LOG, before=7) == Trimmed(LOG, 7)
    await nodes.stop(ann)
    ann = await nodes.start("ann")
    status, checked = await ann.status(), await ann.verify()
    assert (await ann.clock(), await values(ann, ann), await span(ann, ann)) == (clock, [], (7, 6))
    assert (status.logs, status.messages, status.warnings) == (1, before.messages - 6, [])
    assert (checked.damage, checked.feeds, checked.messages) == ([], 2, status.messages)
    assert "This node holds none of it." in (await ann.explain("me", log=LOG)).summary
    await ann.sync((await fetching(nodes, ann)).address)
    assert (await ann.explain("me", log=LOG)).summary[0].endswith("known to hold all of it: 1.")
    await grow(ann, 8)
    await ann.sync(bob.address)
    assert (await values(ann, ann), await values(bob, ann)) == ([7, 8], numbers(1, 8))
    assert (await bob.forks(), (await ann.verify()).damage) == ([], [])


async def test_the_only_copy_goes_only_by_force(nodes, ann):
    window = await fetching(nodes, ann, keep=2)
    behind = await fetching(nodes, ann)
    await behind.sync(ann.address)
    await grow(ann, 10)
    await window.sync(ann.address)
    with pytest.raises(InvalidInputError, match=r"only copy of entry 1 .* --force"):
        await ann.trim(LOG, before=11)
    assert await span(ann, ann) == (1, 10)
    assert (await ann.trim(LOG, before=7)).first == 7
    with pytest.raises(InvalidInputError, match="only copy of entry 7"):
        await ann.trim(LOG, before=9)
    assert (await ann.trim(LOG, before=9, force=True)).first == 9
    assert (await ann.trim(LOG, before=11)).first == 11


async def test_a_receipt_counts_as_a_copy_though_its_reader_was_never_met(nodes, ann):
    hq, relay = await fetching(nodes, ann, reads=True), await fetching(nodes, ann)
    await ann.retain(LOG, until_held_by=[hq.id], entries=100)
    await ann.sync(relay.address)
    await hq.sync(relay.address)
    await relay.request(ann.id, log=LOG, keep=1)
    await grow(ann, 8)
    await ann.sync(relay.address)
    with pytest.raises(InvalidInputError, match="only copy of entry 7"):
        await ann.trim(LOG, before=8)
    assert (await ann.trim(LOG, before=7)).first == 7


async def test_the_dashboard_and_the_pipeline_see_an_emptied_log(nodes, ann):
    store, services = damage.store_of(nodes, "ann"), services_of(ann)
    with store_reader.opened(store) as db:
        cursor = record_pages.moved(db, record_pages.beginning(db), 4)
    await ann.trim(LOG, before=7, force=True)
    query = Query(Search.parse("/" + LOG), "name", False, 0, 10)
    listed = await feeds.page(services.opened.store, services.ebt, services.graph, query)
    (row,) = (row for row in listed.feeds if row.feed == key(ann))
    assert (row.sequence, row.messages, row.lag, row.bytes) == (6, 0, 0, 0) and row.received
    await grow(ann, 7)
    with store_reader.opened(store) as db:
        assert record_pages.fits(db, cursor)
        page = record_pages.page(db, cursor, False, 100)
    assert ([one.sequence for one in page.records], page.lost) == ([7], [(key(ann), 6)])


@pytest.mark.parametrize("answers", [True, False])
async def test_a_connected_peer_counts_by_what_it_holds_now(nodes, ann, monkeypatch, answers):
    bob = await fetching(nodes, ann)
    await bob.sync(ann.address)
    await bob.request(ann.id, log=LOG, keep=1)
    if not answers:
        monkeypatch.setattr(copies, "ANSWER_SECONDS", 0.01)
        monkeypatch.setattr(PeerClocks, "recall", lambda *_: asyncio.Event().wait())
    await ann.connect(bob.address)
    with pytest.raises(InvalidInputError, match="only copy"):
        await ann.trim(LOG, before=3)


@pytest.mark.parametrize(
    ("log", "before", "error", "text"),
    [
        ("other", 2, NotFoundError, "no log 'other'"),
        (LOG, 8, InvalidInputError, "trim before 7"),
        (LOG, 0, InvalidInputError, "before"),
        (LOG, "3", InvalidInputError, "before"),
    ],
)
async def test_bad_input_drops_nothing(ann, log, before, error, text):
    for options in ({"force": True}, {"everywhere": True}):
        with pytest.raises(error, match=text):
            await ann.trim(log, before=before, **options)
    assert await span(ann, ann) == (1, 6)


async def test_the_space_goes_back_to_the_file_system(nodes, ann):
    def size():
        return sum(path.stat().st_size for path in (nodes.folder / "ann").glob("store.sqlite*"))

    for _ in range(8):
        await ann.append(LOG, *(os.urandom(50_000) for _ in range(10)))
    full = size()
    await ann.trim(LOG, before=87, force=True)
    assert size() < full - 3_900_000


async def test_readers_are_told_of_what_went_before_they_read_it(ann):
    cursor = (await collect(ann.changes(log=LOG)))[1].cursor
    await ann.trim(LOG, before=7, force=True)
    for items in (ann.changes(cursor), ann.read("me", log=LOG, start=3, live=True)):
        with pytest.raises(GapError, match="up to sequence 6"):
            await anext(items)
    assert (await changed(ann))[0] == await values(ann, ann, reverse=True) == []
    waiting = asyncio.ensure_future(anext(ann.read("me", log=LOG, live=True)))
    await ann.clock()
    await grow(ann, 7)
    assert (await waiting).value == 7


async def test_what_was_trimmed_comes_back_from_no_peer_and_no_archive(nodes, ann):
    bob = await fetching(nodes, ann)
    await bob.sync(ann.address)
    await ann.export_archive(path := nodes.folder / "archive")
    await ann.trim(LOG, before=5)
    await nodes.stop(ann)
    ann = await nodes.start("ann")
    await ann.request("me", log=LOG)
    assert (await ann.sync(bob.address)).received == 0
    assert (await ann.import_archive(path)).imported == 0
    assert await span(ann, ann) == (5, 6)


@pytest.mark.parametrize("first", [1, 3])
async def test_an_archive_that_holds_trimmed_entries_is_not_overwritten(nodes, ann, first):
    await ann.trim(LOG, before=first, force=True)
    await ann.export_archive(path := nodes.folder / "archive")
    await ann.trim(LOG, before=5, force=True)
    with pytest.raises(InvalidInputError, match="which this node lacks"):
        await ann.export_archive(path)


@pytest.mark.parametrize("before", [4, 7])
async def test_a_backup_brings_a_trimmed_log_back_as_it_was(nodes, ann, before):
    bob = await fetching(nodes, ann, reads=True)
    await bob.sync(ann.address)
    await ann.trim(LOG, before=before)
    await ann.backup(nodes.folder / "backup")
    secret = nodes.folder / "ann" / "secret"
    await Node(nodes.folder / "again", secret=secret).restore(nodes.folder / "backup")
    again = await nodes.start("again")
    await again.sync(bob.address)
    await grow(again, 7)
    await again.sync(bob.address)
    assert (await span(again, ann), await values(bob, ann)) == ((before, 7), numbers(1, 7))


async def test_an_archive_restores_an_own_log_that_is_only_a_tail(nodes, ann):
    await ann.trim(LOG, before=4, force=True)
    await ann.export_archive(archive := io.BytesIO())
    again = await restored(nodes)
    assert (await again.import_archive(io.BytesIO(archive.getvalue()))).rejected == 0
    assert await values(again, ann) == [4, 5, 6]
    with pytest.raises(PublishRefusedError):
        await grow(again, 7)


@pytest.mark.parametrize("fault", ["first block", "head", "file"])
async def test_a_repair_holds_a_trimmed_log_until_a_peer_has_mended_it(nodes, ann, fault):
    bob = await fetching(nodes, ann, reads=True)
    await bob.sync(ann.address)
    log, first = key(ann), 4 if fault == "first block" else 7
    await ann.trim(LOG, before=first)
    await nodes.stop(ann)
    store = damage.store_of(nodes, "ann")
    if fault == "first block":
        damage.spoil(store, log, 4)
    elif fault == "head":
        damage.run_sql(store, "UPDATE feeds SET head = zeroblob(32) WHERE key = ?", log)
    else:
        damage.run_sql(store, "INSERT INTO shed VALUES ('x', 'y', 'z')")
    assert (await Node(nodes.folder / "ann").verify(repair=True)).damage
    ann = await nodes.start("ann")
    assert (await ann.verify()).damage == []
    with pytest.raises(PublishRefusedError):
        await ann.append(LOG, 7)
    await ann.sync(bob.address)
    await grow(ann, 7)
    await ann.sync(bob.address)
    assert await values(bob, ann) == numbers(1, 7)
    assert await span(ann, ann) == (1 if fault == "head" else first, 7)


@pytest.mark.parametrize("holder", ["whole", "tail", "bare head", "trimmed everywhere"])
async def test_a_device_restored_from_its_secret_goes_on_without_a_fork(nodes, ann, holder):
    hq = await fetching(nodes, ann, reads=True)
    await hq.sync(ann.address)
    first = {"whole": 1, "tail": 4}.get(holder, 7)
    await ann.trim(LOG, before=first, everywhere=holder == "trimmed everywhere")
    relay = await fetching(nodes, ann)
    await ann.sync(relay.address)
    again = await restored(nodes)
    await again.sync(relay.address)
    assert (await again.status()).warnings == []
    await grow(again, 7)
    assert await values(again, ann) == numbers(first, 7)
    await again.sync(relay.address)
    await hq.sync(relay.address)
    assert ((await values(hq, ann))[-1], await hq.forks()) == (7, [])


async def test_a_restored_device_takes_a_bare_head_from_no_stranger(nodes, ann):
    await ann.trim(LOG, before=7, force=True)
    relay = await fetching(nodes, ann)
    await ann.sync(relay.address)
    again = await restored(nodes)
    await relay.sync(again.address)
    assert key(ann) not in await again.clock()
    with pytest.raises(PublishRefusedError):
        await again.append(LOG, 7)


@pytest.mark.parametrize(("first", "cure"), [(9, 7), (11, 11)], ids=["tail", "bare head"])
async def test_a_device_whose_backup_ends_before_every_copy_is_told_the_way_on(
    nodes, ann, first, cure
):
    hq = await fetching(nodes, ann, reads=True)
    await ann.backup(nodes.folder / "backup")
    await grow(ann, 10)
    await hq.sync(ann.address)
    await ann.trim(LOG, before=first)
    relay = await fetching(nodes, ann)
    await ann.sync(relay.address)
    await nodes.stop(ann)
    await Node(nodes.folder / "ann").restore(nodes.folder / "backup")
    ann = await nodes.start("ann")
    with pytest.raises(NetworkError, match=f"7 to {first - 1} are missing.* 'log' before {cure} "):
        await ann.sync(relay.address)
    assert await span(ann, ann) == (1, 6)
    await ann.trim(LOG, before=cure, force=True)
    await ann.sync(relay.address)
    await grow(ann, 11)
    await ann.sync(hq.address)
    assert (await values(ann, ann), await values(hq, ann)) == (numbers(cure, 11), numbers(1, 11))


@pytest.mark.parametrize("twin_reaches", [6, 7])
async def test_another_history_is_found_though_no_block_is_left_to_prove_it(
    nodes, ann, twin_reaches
):
    await ann.export_archive(archive := io.BytesIO(), "me")
    lines = archive.getvalue().splitlines(keepends=True)
    twin = await restored(nodes)
    await twin.import_archive(io.BytesIO(b"".join(lines[:-1])))
    await grow(twin, twin_reaches, force=True)
    bob = await fetching(nodes, ann)
    await bob.sync(twin.address)
    await ann.trim(LOG, before=7, force=True)
    assert "another branch" in (await ann.sync(bob.address)).refused[0]
    with pytest.raises(PublishRefusedError, match="another device"):
        await ann.append(LOG, 7)


@pytest.mark.slow
def test_the_command_with_and_without_serve(homes):
    ann = homes("ann")
    for value in (1, 2, 3):
        ann.run("append", LOG, value)
    assert "--force" in ann.fails("trim", LOG, "--before", 2)
    assert ann.one("trim", LOG, "--before", 2, "--force") == {"log": LOG, "first": 2}
    ann.serve()
    assert ann.one("trim", LOG, "--before", 4, "--everywhere") == {"log": LOG, "first": 4}
    assert ann.one("append", LOG, 4)["sequence"] == 4
    assert [entry["value"] for entry in ann.json("read", "me", "--log", LOG)] == [4]
