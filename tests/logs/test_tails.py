"""Relays carry a trimmed log, readers are told what they lack, and the past is fetched again."""

import asyncio
import io

import pytest

from ebt_node import GapError, NetworkError, Node
from ebt_node.node.node import services_of
from ebt_node.node.replication import backfill
from ebt_node.storage.archive.ndjson import archive_line
from tests.support.nodes import collect, eventually
from tests.support.signed import ANN, SENSOR, blocks
from tests.support.trims import LOG, changed, fetching, grow, key, numbers, promise, span, values


@pytest.fixture
async def ann(nodes):
    ann = await nodes.start("ann")
    await grow(ann, 3)
    return ann


async def moves_on(author, first, last):
    await grow(author, last)
    await author.trim(LOG, before=first, force=True)


async def test_new_relays_carry_a_trimmed_log_to_a_reader(nodes, ann):
    hq = await fetching(nodes, ann, reads=True)
    await hq.sync(ann.address)
    await moves_on(ann, 4, 6)
    near, far = await fetching(nodes, ann), await fetching(nodes, ann)
    assert (await ann.sync(near.address)).missing == []
    await near.sync(far.address)
    assert await span(far, ann) == (4, 6)
    assert (await far.status()).warnings == []
    await hq.sync(far.address)
    assert (await changed(hq))[0] == numbers(1, 6)


@pytest.mark.parametrize("first", [7, 9], ids=["tail", "emptied"])
@pytest.mark.parametrize("connected", [False, True])
async def test_a_relay_that_is_far_behind_starts_again_where_the_author_does(
    nodes, ann, first, connected
):
    relay = await fetching(nodes, ann)
    await ann.sync(relay.address)
    await moves_on(ann, first, 8)
    if connected:
        await relay.connect(ann.address)
    await ann.sync(relay.address)
    assert await span(relay, ann) == (first, 8)
    await grow(ann, 9)
    await ann.sync(relay.address)
    assert (await span(relay, ann), (await relay.verify()).damage) == ((first, 9), [])


async def test_a_relay_starts_again_for_a_peer_that_it_chose_and_for_no_stranger(nodes, ann):
    relay = await fetching(nodes, ann)
    await ann.sync(relay.address)
    await moves_on(ann, 7, 8)
    other, window = await fetching(nodes, ann), await fetching(nodes, ann, keep=1)
    await asyncio.gather(ann.sync(other.address), ann.sync(window.address))
    assert "cannot go on" in (await other.sync(relay.address)).missing[0]
    with pytest.raises(NetworkError, match="there is a gap"):
        await relay.sync(window.address)
    assert await span(relay, ann) == (1, 3)
    await relay.sync(other.address)
    assert await span(relay, ann) == (7, 8)


@pytest.mark.parametrize("public", [False, True])
async def test_a_receipt_lets_a_relay_start_again_for_any_peer(nodes, public):
    ann, (behind, hq) = await nodes.start(), await nodes.several(2, logs="*")
    await asyncio.gather(behind.request(ann.id), hq.request(ann.id))
    await grow(ann, 3, public=public)
    if not public:
        await ann.share(LOG, hq.id)
    await ann.retain(LOG, until_held_by=[hq.id], entries=2)
    await ann.sync(behind.address)
    await grow(ann, 8)
    await ann.sync(hq.address)
    other = await nodes.start(logs="*")
    await other.request(ann.id)
    await ann.sync(other.address)
    await other.sync(behind.address)
    assert await span(behind, ann) == (7, 8)


async def test_a_past_is_taken_that_only_a_held_signature_covers(nodes):
    lines = [archive_line(SENSOR, body, 0) for body in blocks([1, 2, 3], badly_signed=[0, 1])]
    whole, tail = await nodes.several(2)
    for node, held in ((whole, lines), (tail, lines[2:])):
        await node.request(ANN.id, log="sensor")
        await node.import_archive(io.BytesIO(b"".join(held)))
    assert (await tail.sync(whole.address)).received == 2
    assert (await tail.verify()).damage == []


@pytest.mark.parametrize("first", [7, 9], ids=["tail", "emptied"])
@pytest.mark.parametrize("why", ["key", "late key", "receipt", "public", "public by pattern"])
async def test_a_reader_never_drops_what_it_holds_and_is_told_everywhere(nodes, why, first):
    ann, hq = await nodes.start(), await nodes.start("hq", logs="*")
    await grow(ann, 3, public="public" in why)
    await hq.request(ann.id, log=None if "pattern" in why else LOG)
    if why == "key":
        await ann.share(LOG, hq.id)
    await hq.sync(ann.address)
    if why == "receipt":
        await promise(hq, ann, 1, 3)
    waiting = asyncio.ensure_future(anext(hq.read(ann.id, log=LOG, start=4, live=True)))
    await moves_on(ann, first, 8)
    if why == "late key":
        await ann.share(LOG, hq.id)

    assert "cannot go on" in (await ann.sync(hq.address)).missing[0]
    with pytest.raises(GapError, match=f"up to sequence {first - 1}, are at no peer"):
        await waiting
    with pytest.raises(NetworkError, match=f"entries 4 to {first - 1} are missing.*`forget`"):
        await hq.sync(ann.address)
    assert await span(hq, ann) == (1, 3)
    assert f"entries 4 to {first - 1}" in (await hq.status()).warnings[0]
    assert f"Entries 4 to {first - 1}" in " ".join((await hq.explain(ann.id, log=LOG)).summary)
    async with Node(nodes.folder / "hq", readonly=True) as beside:
        with pytest.raises(GapError, match="at no peer"):
            await anext(beside.read(ann.id, log=LOG, start=4, live=True))

    await hq.forget(ann.id, log=LOG)
    await hq.request(ann.id, log=LOG)
    await hq.sync(ann.address)
    assert await span(hq, ann) == (first, 8)


async def test_a_live_read_that_was_told_goes_on_once_the_gap_is_filled(nodes, ann):
    hq, whole, told = await fetching(nodes, ann, reads=True), await fetching(nodes, ann), []
    await hq.sync(ann.address)
    await grow(ann, 8)
    await whole.sync(ann.address)
    await ann.trim(LOG, before=7)
    items = hq.read(ann.id, log=LOG, start=4, live=True, on_gap=told.append)
    waiting = asyncio.ensure_future(anext(items))
    await hq.connect(ann.address)
    await eventually(lambda: told)
    await hq.sync(whole.address)
    assert [(await waiting).value] + [(await anext(items)).value for _ in range(4)] == numbers(4, 8)
    assert [(gap.last, gap.unreachable) for gap in told] == [(6, True)]


@pytest.mark.parametrize("first", [7, 9], ids=["tail", "emptied"])
async def test_a_reader_that_starts_at_a_tail_is_told_and_fetches_the_past(nodes, ann, first):
    hq, whole = await fetching(nodes, ann, "hq", reads=True), await fetching(nodes, ann)
    await grow(ann, 8)
    await whole.sync(ann.address)
    await ann.trim(LOG, before=first)
    lacks, told = f"entries 1 to {first - 1} of {key(ann)} are missing", []
    live = asyncio.ensure_future(collect(hq.read(ann.id, log=LOG, live=True, on_gap=told.append)))
    assert lacks in (await hq.sync(ann.address)).missing[0]
    await eventually(lambda: told)
    await nodes.stop(hq)
    assert {entry.value for entry in await live} <= set(numbers(first, 8))
    assert [(gap.last, gap.unreachable) for gap in told] == [(first - 1, True)]
    hq = await nodes.start("hq")
    assert lacks in (await hq.status()).warnings[0]
    assert lacks in (await hq.explain(ann.id, log=LOG)).summary[-1]
    tail, cursor = await changed(hq)

    done = await hq.sync(whole.address)
    assert (done.received, done.missing, (await hq.status()).warnings) == (first - 1, [], [])
    assert (tail, (await changed(hq, cursor))[0]) == (numbers(first, 8), numbers(1, first - 1))
    assert (await values(hq, ann), (await hq.verify()).damage) == (numbers(1, 8), [])


@pytest.mark.parametrize("connected", [False, True])
async def test_a_wider_window_fetches_only_what_it_lacks(nodes, ann, monkeypatch, connected):
    monkeypatch.setattr(backfill, "PAGE_RECORDS", 3)
    await grow(ann, 20)
    bob = await fetching(nodes, ann, keep=2, reads=True)
    if connected:
        await bob.connect(ann.address)
    await bob.sync(ann.address)
    seen, cursor = await changed(bob)
    for keep, first in ((10, 11), (None, 1)):
        await bob.request(ann.id, log=LOG, keep=keep)
        await ann.sync(bob.address)
        more, cursor = await changed(bob, cursor)
        seen += more
        assert sorted(seen) == await values(bob, ann) == numbers(first, 20)


async def test_a_reader_that_saw_a_backfill_meets_no_gap_when_it_is_dropped_again(nodes, ann):
    await grow(ann, 10)
    bob = await fetching(nodes, ann, keep=4, reads=True)
    await bob.sync(ann.address)
    _, early = await changed(bob)
    await bob.request(ann.id, log=LOG)
    await bob.sync(ann.address)
    _, late = await changed(bob, early)
    await bob.request(ann.id, log=LOG, keep=2)
    assert (await changed(bob, late))[0] == []
    with pytest.raises(GapError, match="up to sequence 8"):
        await changed(bob, early)


async def test_a_past_that_a_peer_gains_later_is_found_on_reconnecting(nodes, ann):
    whole = await fetching(nodes, ann)
    await grow(ann, 8)
    await whole.sync(ann.address)
    await ann.trim(LOG, before=7)
    relay, hq = await fetching(nodes, ann), await fetching(nodes, ann, reads=True)
    await relay.sync(ann.address)
    await hq.sync(relay.address)
    await relay.sync(whole.address)
    await hq.sync(relay.address)
    assert await values(hq, ann) == numbers(1, 8)


async def test_the_past_of_another_branch_is_refused(nodes, ann):
    twin = await nodes.start("twin", secret=nodes.folder / "ann" / "secret")
    await grow(twin, 3, force=True)
    other = await fetching(nodes, ann)
    await other.sync(twin.address)
    await moves_on(ann, 4, 5)
    relay = await fetching(nodes, ann)
    await relay.sync(ann.address)
    assert any(key(ann) in text for text in (await relay.sync(other.address)).refused)
    assert await span(relay, ann) == (4, 5)


async def test_the_past_is_kept_from_a_peer_that_its_author_blocks(nodes, ann):
    eve, relay = await fetching(nodes, ann, keep=1), await fetching(nodes, ann)
    await eve.sync(ann.address)
    await ann.block(eve.id)
    await relay.sync(ann.address)
    await eve.connect(relay.address)
    connection = services_of(eve).manager.peers[relay.id].connection
    assert await connection.call(backfill.FETCH_BEFORE, key(ann), 1, 3) == b"\x90"


async def test_a_relay_does_not_fetch_again_what_it_dropped_for_room(nodes, ann):
    relay = await fetching(nodes, ann, "relay")
    await relay.sync(ann.address)
    await services_of(relay).trimmer.drop(lambda _: {key(ann): 3})
    assert (await relay.sync(ann.address)).received == 0
    await nodes.stop(relay)
    relay = await nodes.start("relay")
    for stop in (False, True):
        await relay.request(ann.id, log=LOG, stop=stop)
        assert (await relay.sync(ann.address)).received == 0
    await relay.request(ann.id, log=LOG)
    assert (await relay.sync(ann.address)).received == 2


@pytest.mark.slow
async def test_a_reconnect_is_as_quiet_with_trimmed_logs(nodes):
    ann, (early, late) = await nodes.start(), await nodes.several(2, logs="*")
    names = [f"log-{number}" for number in range(1000)]
    await asyncio.gather(early.request(ann.id), late.request(ann.id))
    for value in (1, 2):
        await asyncio.gather(*(ann.append(name, value, public=True) for name in names))
    await ann.sync(early.address)
    before = await ann.sync(early.address)
    await services_of(ann).trimmer.drop(
        lambda _: {f"{ann.id}/{name}": 2 + number % 2 for number, name in enumerate(names)}
    )
    await ann.sync(late.address)
    assert await late.clock() == await ann.clock()
    for peer in (early, late):
        after = await ann.sync(peer.address)
        assert after.bytes_in + after.bytes_out < before.bytes_in + before.bytes_out + 100
