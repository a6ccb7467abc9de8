"""Who can read a private log, between real nodes."""

import asyncio

import pytest

from ebt_node import InvalidInputError, Node, PrivateLogError, PublishRefusedError
from ebt_node.node.node import services_of
from ebt_node.storage.formats import grants, logs
from ebt_node.storage.formats.values import UNDECODABLE
from ebt_node.storage.keys import box
from ebt_node.storage.keys.identity import Identity
from tests.support.nodes import collect, head, post
from tests.support.private_logs import opened_by, values
from tests.support.twins import archive_of, keeper_of


@pytest.fixture
async def ann(nodes):
    return await nodes.start("ann")


async def readers_of(node):
    return {info.log: info.readers for info in await node.logs("me")}


async def test_a_relay_carries_what_only_the_reader_can_read(nodes, ann):
    bob = await nodes.start("bob", logs="*")
    await ann.share("sensor", bob.id)
    await ann.append("sensor", "a secret reading")
    relay = await keeper_of(nodes, ann, name="relay")
    await bob.request(ann.id)
    await bob.sync(relay.address)
    assert await values(bob, ann) == await values(ann, ann) == ["a secret reading"]
    for options in ({}, {"reverse": True}):
        with pytest.raises(PrivateLogError) as refusal:
            await values(relay, ann, **options)
        assert ann.id in str(refusal.value) and f"share LOG {relay.id}" in str(refusal.value)
    assert "no key" in " ".join((await relay.explain(ann.id, log="sensor")).summary)
    assert "no key" not in " ".join((await bob.explain(ann.id, log="sensor")).summary)
    listed = [(await node.logs(ann.id))[0] for node in (ann, bob, relay)]
    assert [(one.private, one.readable, one.readers) for one in listed] == [
        (True, True, [bob.id]),
        (True, True, []),
        (True, False, []),
    ]
    # Without the secret beside it, no store gives away a value or a key.
    (key,) = opened_by(await collect(ann.read("me")), bob)
    for name in ("ann", "bob", "relay"):
        files = b"".join(path.read_bytes() for path in (nodes.folder / name).glob("store*"))
        assert b"sensor" in files and b"secret reading" not in files and key not in files
    assert bob.id not in str([message.value for message in await collect(relay.read(ann.id))])


async def test_a_log_is_public_or_private_for_good(nodes, ann):
    await ann.append("news", 1, public=True)
    await ann.append("news", 2)
    await ann.append("diary", 1)
    bob = await keeper_of(nodes, ann)
    assert await values(bob, ann, "news") == [1, 2]
    with pytest.raises(InvalidInputError, match="private for good"):
        await ann.append("diary", 2, public=True)
    for change in (ann.share, ann.unshare):
        with pytest.raises(InvalidInputError, match="public for good"):
            await change("news", bob.id)
    assert await ann.clock() == {ann.id: 2, f"{ann.id}/news": 2, f"{ann.id}/diary": 1}


async def test_a_copied_announcement_makes_no_log_public(nodes, ann):
    old = await nodes.start()
    await old.append("sensor", 1, public=True)
    await ann.publish_many([message.content async for message in old.read("me")])
    with pytest.raises(InvalidInputError, match="--public"):
        await ann.append("sensor", "a secret reading")
    await ann.append("sensor", "for all", public=True)


async def test_each_reader_gets_just_the_stretches_that_were_shared_with_it(nodes, ann):
    early, late, gone, back = readers = [await keeper_of(nodes, ann) for _ in range(4)]
    await ann.share("sensor", gone.id, back.id)
    await ann.append("sensor", 1)
    await ann.share("sensor", late.id, from_now=True)
    await ann.append("sensor", 2)
    await ann.unshare("sensor", gone.id, back.id)
    await ann.append("sensor", 3)
    await ann.share("sensor", back.id, from_now=True)
    await ann.share("sensor", early.id)
    await ann.append("sensor", 4)
    expected = [[1, 2, 3, 4], [2, 3, 4], [1, 2], [1, 2, 4]]
    for reader, its_values, warnings in zip(readers, expected, (0, 0, 1, 1), strict=True):
        await reader.sync(ann.address)
        told = []
        assert await values(reader, ann, on_closed=told.append) == its_values
        assert len(told) == warnings
        assert await values(reader, ann, reverse=True, on_closed=told.append) == its_values[::-1]
        assert [change.message.value async for change in reader.changes(log="*")] == its_values
    await ann.share("sensor", late.id)
    await late.sync(ann.address)
    assert await values(late, ann) == [1, 2, 3, 4]


@pytest.mark.parametrize("way", ["public", "private", "by hand"])
async def test_a_block_unshares_every_log_and_an_unblock_does_not_undo_that(nodes, ann, way):
    bob = await keeper_of(nodes, ann)
    for log in ("sensor", "other"):
        await ann.share(log, bob.id)
        await ann.append(log, 1)
    if way == "by hand":
        await ann.publish({"type": "contact", "contact": bob.id, "blocking": True})
    else:
        await ann.block(bob.id, private=way == "private")
    assert await readers_of(ann) == {"other": [], "sensor": []}
    with pytest.raises(InvalidInputError, match="unblock it"):
        await ann.share("sensor", bob.id)
    await ann.unblock(bob.id)
    for log in ("sensor", "other"):
        await ann.append(log, 2)
    await bob.sync(ann.address)
    assert head(bob, f"{ann.id}/sensor") == 2
    assert await values(bob, ann) == await values(bob, ann, "other") == [1]


async def test_the_setting_shares_new_logs_only_and_yields_to_a_block_or_an_unshare(nodes):
    bob, cat, dan = (Identity.generate().id for _ in range(3))
    ann = await nodes.start("ann")
    await ann.append("old", 1)
    await ann.block(dan)
    await nodes.stop(ann)
    ann = await nodes.start("ann", readers=[bob, cat, dan, ann.id])
    await ann.unshare("fewer", cat)
    for log in ("old", "new", "fewer"):
        await ann.append(log, 2)
    await ann.append("open", 1, public=True)
    assert await readers_of(ann) == {
        "fewer": [bob],
        "new": sorted([bob, cat]),
        "old": [],
        "open": [],
    }


async def test_revocations_between_two_appends_cost_one_round_of_grants(ann):
    feeds = [Identity.generate().id for _ in range(62)]
    await ann.share("sensor", *feeds)
    await ann.append("sensor", 1)
    await ann.share("sensor", *feeds)
    assert head(ann, ann.id) == 11 + 1
    for feed in feeds[:2]:
        await ann.unshare("sensor", feed)
    await ann.append("sensor", 2)
    await ann.append("sensor", 3)
    assert head(ann, ann.id) == 12 + 2 + 10
    assert await readers_of(ann) == {"sensor": sorted(feeds[2:])}


@pytest.mark.slow
async def test_the_longest_name_and_more_epochs_than_one_grant_holds(nodes, ann):
    name, others = '"' * 128, [Identity.generate().id for _ in range(grants.READERS_A_REVOCATION)]
    count = grants.EPOCHS_A_GRANT + 20
    for value in range(count):
        await ann.share(name, others[0], from_now=True)
        await ann.append(name, value)
        await ann.unshare(name, others[0])
    bob = await nodes.start("bob", logs="*")
    await ann.share(name, bob.id, *others)
    await ann.unshare(name, *others)
    await bob.request(ann.id)
    await bob.sync(ann.address)
    assert await values(bob, ann, name) == list(range(count))
    # A new process finds the grants by their index.
    async with Node(nodes.folder / "bob", readonly=True) as reader:
        assert await values(reader, ann, name) == list(range(count))


async def test_a_grant_that_is_copied_or_forged_changes_nothing(nodes, ann):
    bob, mal = await nodes.start(logs="*"), await nodes.start()
    await ann.share("sensor", mal.id, bob.id)
    await ann.append("sensor", 1)
    genuine = (await collect(ann.read("me")))[0].content
    await ann.unshare("sensor", mal.id)
    await ann.publish(genuine)
    await ann.append("sensor", 2)
    assert await readers_of(ann) == {"sensor": [bob.id]}

    content = box.unseal(services_of(mal).opened.identity, genuine)
    wrong_keys = [[id, "A" * 43 + "=", start] for id, _, start in content["keys"]]
    await mal.publish(box.seal(content | {"keys": wrong_keys}, [bob.id]))
    await mal.publish(genuine)
    await mal.append("sensor", "mine")
    for author in (mal, ann):
        await bob.import_archive(await archive_of(author))
    assert await values(bob, ann) == [1, 2]
    with pytest.raises(PrivateLogError):
        await values(bob, mal)
    with pytest.raises(InvalidInputError, match="use `share`"):
        await ann.publish(content | {"sequence": head(ann, ann.id) + 1})


async def test_grants_are_not_in_the_inbox(nodes, ann):
    bob = await keeper_of(nodes, ann)
    await ann.share("sensor", bob.id)
    await ann.unshare("sensor", bob.id)
    await ann.publish_private(post(), bob.id)
    await bob.sync(ann.address)
    for node in (ann, bob):
        assert [one.content["type"] async for one in node.private_messages()] == ["post"]


async def test_a_block_that_does_not_decrypt_stops_nothing_else(nodes, ann, monkeypatch):
    bob = await keeper_of(nodes, ann)
    await ann.share("sensor", bob.id)
    await ann.append("sensor", 1)
    with monkeypatch.context() as faulty:
        faulty.setattr(logs.encryption, "aead_encrypt", lambda *_: bytes(40))
        await ann.append("sensor", 2, 3)
    await ann.append("sensor", 4)
    await bob.sync(ann.address)
    assert await values(bob, ann) == [1, UNDECODABLE, UNDECODABLE, 4]


async def test_a_share_that_is_refused_signs_nothing(ann):
    no_point = "@" + "A" * 43 + "=.ed25519"
    with pytest.raises(InvalidInputError, match="not a real key"):
        await ann.share("sensor", *(Identity.generate().id for _ in range(7)), no_point)
    with pytest.raises(InvalidInputError, match="no log 'snesor'"):
        await ann.unshare("snesor", no_point)
    with pytest.raises(InvalidInputError, match="at least one"):
        await ann.share("sensor")
    assert (await ann.clock(), await ann.logs()) == ({}, [])


@pytest.mark.parametrize("public", [False, True])
async def test_an_append_with_expect_is_safe_to_retry(ann, public):
    first = await ann.append("sensor", 1, 2, expect=1, public=public)
    assert await ann.append("sensor", 1, 2, expect=1, public=public) == first
    racing = await asyncio.gather(*(ann.append("sensor", 3, expect=3) for _ in range(3)))
    assert len(set(racing)) == 1
    assert (await ann.append("sensor", 2, 3, 4, expect=2)).sequence == 4
    assert (await ann.append("sensor", 1, expect=1)).sequence == 1
    for expect, other in ((1, [9]), (4, [4.0]), (3, [3, 9]), (6, [6])):
        with pytest.raises(PublishRefusedError, match="the next is 5"):
            await ann.append("sensor", *other, expect=expect)
    with pytest.raises(InvalidInputError, match="expect"):
        await ann.append("sensor", 5, expect=0)
    assert await values(ann, ann) == [1, 2, 3, 4]


async def test_the_latest_append_is_safe_to_retry_after_it_has_been_trimmed(ann):
    await ann.append("sensor", 1, expect=1)
    last = await ann.append("sensor", 2, 3, expect=2)
    await ann.trim("sensor", before=4, force=True)
    assert await ann.append("sensor", 2, 3, expect=2) == last
    for expect, other in ((2, [2, 9]), (2, [2]), (1, [2, 3]), (1, [1])):
        with pytest.raises(PublishRefusedError, match="the next is 4"):
            await ann.append("sensor", *other, expect=expect)
    with pytest.raises(PublishRefusedError, match="the next is 4"):
        await ann.append("sensor", 2, 3, expect=2, attach=[b"a file"])
    assert head(ann, f"{ann.id}/sensor") == 3
