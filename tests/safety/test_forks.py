"""Two histories by one author: found, proved, and never fetched in a loop."""

import copy
import io
import json
from dataclasses import asdict

import pytest

from ebt_node import Fork, InvalidInputError, PublishRefusedError
from ebt_node.node.node import services_of
from ebt_node.storage.archive import ndjson
from ebt_node.storage.feeds import forks
from ebt_node.storage.formats import logs
from tests.support.nodes import eventually, head, holds, post
from tests.support.signed import ANN, SENSOR, blocks, posts
from tests.support.ssb_peer import SsbPeer
from tests.support.twins import archive_of, keeper_of, twin_of, wipe


async def branches(nodes, common, ours, theirs, log=None):
    """Two devices of one author, whose histories part after `common` sequences."""

    async def write(device, text, count):
        for number in range(count if log else 0):
            await device.append(log, f"{text} {number}", force=True)
        if not log:
            await device.publish_many((post(f"{text} {n}") for n in range(count)), force=True)

    one = await nodes.start()
    await write(one, "common", common)
    other = await twin_of(nodes, one)
    await write(one, "x", ours - common)
    await write(other, "y", theirs - common)
    return one, other


def as_archive(feed, *runs):
    return io.BytesIO(b"".join(ndjson.archive_line(feed, body, 0) for run in runs for body in run))


def through_json(fork):
    return json.loads(json.dumps(asdict(fork)))


@pytest.mark.parametrize("log", [None, "sensor"])
@pytest.mark.parametrize(("ours", "theirs"), [(5, 40), (40, 5), (9, 9), (3, 3)])
async def test_both_ends_of_one_sync_prove_where_the_feed_split(nodes, ours, theirs, log):
    one, other = await branches(nodes, 2, ours, theirs, log)
    ann, bob = await keeper_of(nodes, one), await keeper_of(nodes, other)
    await bob.publish(post("other feeds go on"))
    await ann.request(bob.id)
    await ann.sync(bob.address)
    feed = one.id + (f"/{log}" if log else "")
    for node, length in ((ann, ours), (bob, theirs)):
        (fork,) = await node.forks()
        assert (fork.feed, fork.sequence, fork.exact) == (feed, 3, True)
        assert Fork.check(through_json(fork)) == fork
        assert (head(node, feed), (await node.status()).forks) == (length, 1)
    assert head(ann, bob.id) == 1
    assert (await ann.verify()).ok


async def test_equal_branches_are_found_though_both_peers_would_skip_the_feed(nodes):
    one, other = await branches(nodes, 2, 5, 5)
    ann, bob = await keeper_of(nodes, one), await keeper_of(nodes, one, name="bob")
    await ann.sync(bob.address)
    await nodes.stop(bob)
    # Bob's memory of Ann stays, as if his copy had changed while they were apart.
    bob = await nodes.start("bob")
    await bob.forget(one.id)
    await bob.import_archive(await archive_of(other))
    await services_of(bob).opened.store.write(
        lambda db: db.execute(
            "INSERT INTO peer_clocks SELECT peers.id, feeds.id, 5 FROM peers, feeds"
            " WHERE peers.key = ? AND feeds.key = ?",
            (ann.id, one.id),
        )
    )
    await ann.sync(bob.address)
    assert [fork.sequence for fork in await ann.forks() + await bob.forks()] == [3, 3]


async def test_a_forked_feed_is_not_fetched_again_and_again(nodes):
    one, other = await branches(nodes, 2, 5, 500)
    ann, bob = await keeper_of(nodes, one, name="ann"), await keeper_of(nodes, other)
    await ann.connect(bob.address)
    await ann.caught_up(bob.id)
    sent = (await bob.peers())[0].sent
    await other.publish(post("more"))
    await bob.sync(other.address)
    await ann.caught_up(bob.id)
    assert (await bob.peers())[0].sent == sent <= 495
    await ann.disconnect(bob.id)
    await nodes.stop(ann)
    ann = await nodes.start("ann")
    for turn in range(10):
        result = await (ann.sync(bob.address) if turn % 2 else bob.sync(ann.address))
        assert result.bytes_in + result.bytes_out < 4096
    await one.publish(post("our branch goes on"))
    await ann.sync(one.address)
    assert head(ann, one.id) == 6


async def test_many_forks_on_one_connection_are_all_proved(nodes):
    ann, bob = await nodes.several(2)
    for number in range(12):
        author = type(ANN).from_seed(bytes([number]) * 32)
        for node, text, count in ((ann, "x", 2 + number % 3), (bob, "y", 3)):
            bodies = [record.body for record in posts(count, author, text)]
            await node.import_archive(as_archive(author.id, bodies))
            await node.request(author.id)
    await ann.sync(bob.address)
    for node in (ann, bob):
        assert [(fork.sequence, fork.exact) for fork in await node.forks()] == [(1, True)] * 12


@pytest.mark.parametrize("log", [None, "sensor"])
@pytest.mark.parametrize("together", [False, True])
async def test_an_import_proves_a_fork_and_stays_on_one_branch(nodes, log, together):
    one, other = await branches(nodes, 2, 5, 8, log)
    files = [await archive_of(one), await archive_of(other)]
    ann, causes = await nodes.start(), []
    for file in [io.BytesIO(b"".join(map(io.BytesIO.read, files)))] if together else files:
        await ann.import_archive(file, on_rejected=lambda _, cause: causes.append(cause))
    (fork,) = await ann.forks()
    assert (Fork.check(fork).sequence, fork.exact, head(ann, fork.feed)) == (3, True, 5)
    assert ["another branch" in cause for cause in causes] == [True] * 6


async def test_a_block_signed_only_through_a_later_one_is_proved_with_it(nodes):
    ann = await nodes.start()
    await ann.import_archive(as_archive(SENSOR, blocks("abc")))
    await ann.import_archive(as_archive(SENSOR, blocks("axy", badly_signed=[1])))
    form = through_json((await ann.forks())[0])
    assert Fork.check(form).sequence == 2
    del form["proof"][1]["blocks"][1:]
    with pytest.raises(InvalidInputError, match="no valid signature"):
        Fork.check(form)


async def test_no_altered_or_invented_proof_passes(nodes):
    ann = await nodes.start()
    for text in "xy":
        await ann.import_archive(as_archive(ANN.id, [r.body for r in posts(2, text=text)]))
    form = through_json((await ann.forks())[0])
    ours, theirs = form["proof"]
    forged = copy.deepcopy(theirs["value"])
    forged["content"]["text"] = "words that Ann never signed"
    honest_next = {"value": json.loads(posts(2, text="x")[1].body)}
    for bad in (
        None,
        {},
        form | {"sequence": 2},
        form | {"feed": ann.id},
        form | {"feed": SENSOR},
        form | {"proof": [ours]},
        form | {"proof": [ours, ours]},
        form | {"proof": [ours, 7]},
        form | {"proof": [ours, honest_next]},
        form | {"proof": [ours, {"value": forged}]},
        form | {"proof": [ours, theirs | {"key": ours["key"]}]},
    ):
        with pytest.raises(InvalidInputError):
            Fork.check(bad)


def test_blocks_of_one_chain_never_conflict_whatever_their_sizes():
    chain = []
    for size in (3, 1, 4, 2):
        previous, first = (chain[-1].id, chain[-1].last + 1) if chain else (None, 1)
        chain.append(logs.create_block(ANN, "sensor", previous, first, [0] * size, 1))
    assert {forks.conflict(one, other) for one in chain for other in chain} == {None}
    rival = logs.create_block(ANN, "sensor", None, 1, [0] * 6, 1)
    assert [forks.conflict(ours, rival) for ours in chain[:3]] == [
        (1, True),
        (4, False),
        (5, False),
    ]


async def test_the_author_is_stopped_once_and_can_start_over_on_the_peers_branch(nodes):
    ann = await nodes.start("ann")
    await ann.publish(post("common"))
    twin = await twin_of(nodes, ann)
    await twin.publish_many(map(post, "ab"), force=True)
    await ann.publish(post("the mistake"))
    bob, cat = await keeper_of(nodes, twin), await keeper_of(nodes, twin)
    await ann.sync(bob.address)
    with pytest.raises(PublishRefusedError, match="has forked"):
        await ann.publish(post())
    await ann.publish(post(), force=True)
    await ann.sync(cat.address)
    await ann.publish(post("the same fork does not stop her twice"))
    await wipe(nodes, ann, "ann")
    ann = await nodes.start("ann")
    await ann.sync(bob.address)
    assert (await ann.publish(post())).sequence == 4
    await ann.sync(bob.address)
    assert head(bob, ann.id) == 4


async def test_a_peer_on_the_other_branch_is_asked_again_after_a_day(nodes, monkeypatch):
    one, other = await branches(nodes, 2, 5, 8)
    ann, bob = await keeper_of(nodes, one), await keeper_of(nodes, other)
    await ann.sync(bob.address)
    await bob.forget(one.id)
    await one.publish(post())
    await bob.import_archive(await archive_of(one))
    await ann.sync(bob.address)
    assert head(ann, one.id) == 5
    monkeypatch.setattr(forks, "RECHECK_SECONDS", 0)
    await ann.connect(bob.address)
    await holds(ann, one.id, 6)


@pytest.mark.interop
@pytest.mark.parametrize(("ours", "theirs"), [(5, 300), (300, 5)])
async def test_a_fork_is_proved_against_a_javascript_peer(nodes, tmp_path, ours, theirs):
    one, other = await branches(nodes, 2, ours, theirs)
    ann = await keeper_of(nodes, one)
    await other.export_archive(tmp_path / "other.ndjson")
    async with SsbPeer(tmp_path / "js") as js:
        await js.call("load", file=str(tmp_path / "other.ndjson"))
        await js.call("publish", content=post("other feeds go on"))
        await ann.request(js.id)
        await ann.sync(js.address)
        (fork,) = await ann.forks()
        assert (Fork.check(fork).sequence, fork.exact) == (3, True)
        assert (head(ann, one.id), head(ann, js.id)) == (ours, 1)
        again, idle = await ann.sync(js.address), await (await nodes.start()).sync(js.address)
        assert (again.sent, again.bytes_in < idle.bytes_in + 1024) == (0, True)
        await js.call("connect", address=ann.address)
        await eventually(lambda: js.id in services_of(ann).ebt.links)
        await ann.caught_up(js.id)
        assert (await ann.peers())[0].bytes_in < idle.bytes_in + 1024
