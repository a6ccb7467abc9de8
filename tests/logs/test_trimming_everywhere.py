"""A signed trim empties the replicas that should obey it, and nothing else does."""

import io

import pytest

from ebt_node.storage.formats import trims
from tests.support.nodes import collect
from tests.support.trims import LOG, fetching, grow, key, numbers, promise, span, values


@pytest.fixture
async def ann(nodes):
    ann = await nodes.start("ann")
    await grow(ann, 6, public=True)
    return ann


@pytest.fixture
async def bob(nodes, ann):
    bob = await fetching(nodes, ann, "bob")
    await bob.sync(ann.address)
    return bob


async def last_content(node):
    return (await collect(node.read("me")))[-1].content


@pytest.mark.parametrize("before", [4, 7])
async def test_replicas_drop_the_entries_and_pass_the_trim_on(nodes, ann, bob, before):
    cat = await fetching(nodes, ann)
    await cat.sync(ann.address)
    await ann.trim(LOG, before=before, everywhere=True)
    await bob.sync(ann.address)
    assert (await cat.sync(bob.address)).missing == []
    await grow(ann, 7)
    await bob.sync(ann.address)
    await cat.sync(bob.address)
    for node in (ann, bob, cat):
        assert await values(node, ann) == numbers(before, 7)
        assert ((await node.verify()).damage, (await node.status()).warnings) == ([], [])


async def test_entries_that_went_here_earlier_can_be_trimmed_everywhere(ann, bob):
    await ann.trim(LOG, before=6)
    assert (await ann.trim(LOG, before=3, everywhere=True)).first == 6
    await bob.sync(ann.address)
    assert await span(bob, ann) == (3, 6)


async def test_a_repeated_trim_signs_nothing(ann):
    await ann.trim(LOG, before=4, everywhere=True)
    clock = await ann.clock()
    for before in (1, 3, 4):
        await ann.trim(LOG, before=before, everywhere=True)
    assert await ann.clock() == clock


@pytest.mark.parametrize("source", ["peer", "archive"])
@pytest.mark.parametrize("held", [0, 6])
async def test_trimmed_entries_are_refused_though_the_trim_came_first(nodes, ann, source, held):
    cat, hq = await fetching(nodes, ann), await fetching(nodes, ann)
    if held:
        await cat.sync(ann.address)
    await grow(ann, 12)
    await hq.sync(ann.address)
    await promise(hq, ann, 1, 12)
    await hq.export_archive(archive := io.BytesIO())
    await ann.trim(LOG, before=10, everywhere=True)
    await cat.request(ann.id, log=LOG, stop=True)
    await cat.request(ann.id)
    await cat.sync(ann.address)
    assert await values(cat, ann) == []
    await cat.request(ann.id, log=LOG)
    if source == "peer":
        assert (await cat.sync(hq.address)).received == 3
    else:
        assert (await cat.import_archive(io.BytesIO(archive.getvalue()))).imported == 3
    assert (await cat.sync(hq.address)).received == 0
    assert (await values(cat, ann), await values(hq, ann)) == ([10, 11, 12], numbers(1, 12))


@pytest.mark.parametrize("before", [10, 13])
async def test_a_reader_that_is_behind_the_trim_goes_on_after_it(nodes, ann, bob, before):
    await grow(ann, 12)
    await ann.trim(LOG, before=before, everywhere=True)
    relay = await fetching(nodes, ann)
    await relay.sync(ann.address)
    assert (await relay.sync(bob.address)).missing == []
    assert await span(bob, ann) == (before, 12)


async def test_a_reader_that_gave_receipts_keeps_all_until_it_honours_trims(nodes, ann, bob):
    await promise(bob, ann, 1, 2)
    await ann.trim(LOG, before=6, everywhere=True)
    await bob.sync(ann.address)
    for settings, first in (({}, 1), ({"honour_trims": True}, 6)):
        await nodes.stop(bob)
        bob = await nodes.start("bob", settings=settings)
        assert await span(bob, ann) == (first, 6)


@pytest.mark.parametrize("blocker", ["itself", "members_of"])
async def test_the_trim_of_a_blocked_author_is_ignored(nodes, ann, blocker):
    hq = await nodes.start()
    await hq.follow(ann.id)
    bob = await nodes.start("bob", logs="*", settings={"members_of": hq.id})
    await hq.sync(bob.address)
    await ann.sync(bob.address)
    await (bob if blocker == "itself" else hq).block(ann.id)
    await hq.sync(bob.address)
    await ann.trim(LOG, before=7, everywhere=True)
    await ann.export_archive(archive := io.BytesIO(), "me")
    assert (await bob.import_archive(io.BytesIO(archive.getvalue()))).imported == 1
    assert await values(bob, ann) == numbers(1, 6)


async def test_a_foreign_or_replayed_trim_changes_nothing(nodes, ann, bob):
    await ann.trim(LOG, before=3, everywhere=True)
    early = await last_content(ann)
    await ann.trim(LOG, before=5, everywhere=True)
    eve = await nodes.start()
    await grow(eve, 6, public=True)
    await eve.publish_many([early, early | {"before": 7, "previous": None}])
    await ann.publish(early)
    await bob.request(eve.id, log=LOG)
    for peer in (ann, eve):
        await bob.sync(peer.address)
    assert (await span(bob, ann), await span(bob, eve)) == ((5, 6), (1, 6))


@pytest.mark.parametrize("meets", ["trim first", "both at once", "later"])
async def test_a_trim_beyond_what_was_written_does_not_stop_the_log(nodes, ann, bob, meets):
    signed = await ann.publish(trims.Trim(key(ann), 10**9, bytes(32)).content())
    if meets == "trim first":
        await bob.sync(ann.address)
    elif meets == "later":
        bob = await fetching(nodes, ann)
    while (entry := await ann.append(LOG, None)).timestamp < signed.timestamp:
        pass
    await bob.sync(ann.address)
    assert (await span(bob, ann))[0] <= entry.sequence == (await span(bob, ann))[1]
    assert await span(ann, ann) == (1, entry.sequence)
    await ann.trim(LOG, before=entry.sequence + 1, everywhere=True)
    await bob.sync(ann.address)
    assert await values(bob, ann) == []


@pytest.mark.parametrize(
    "change",
    [
        {"before": 1},
        {"before": True},
        {"before": 4.5},
        {"before": 2**53},
        {"previous": "x"},
        {"log": LOG},
        {"log": None},
        {"type": "post"},
    ],
)
async def test_a_malformed_trim_is_none(ann, change):
    trim = trims.Trim(key(ann), 4, bytes(32))
    assert trims.read(ann.id, trim.content()) == trim
    assert trims.read(ann.id, trim.content() | change) is None
