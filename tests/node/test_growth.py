"""Work follows what has changed, and what is long is spread over turns of the loop."""

import asyncio
import json
import re
from contextlib import closing
from random import Random

import pytest

from ebt_node import Node, PublishRefusedError
from ebt_node.node.feeds import fork_guard
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.node import services_of
from ebt_node.replication import scheduler
from ebt_node.replication.core import Ebt
from ebt_node.storage.db import database, meta
from ebt_node.storage.feeds import eviction, private_contacts, publish_locks, readers, reading
from ebt_node.storage.feeds.publish_locks import HoldReason, PublishLock
from ebt_node.storage.keys.identity import Identity
from tests.support.counting import calls_to
from tests.support.nodes import eventually, head, post

LOGS = [f"log-{number}" for number in range(30)]


def strangers(count):
    random = Random(count)
    return [Identity.from_seed(random.randbytes(32)).id for _ in range(count)]


def follows(feeds):
    return [{"type": "contact", "contact": feed, "following": True} for feed in feeds]


def wanted(node):
    return services_of(node).ebt.holdings.wanted


async def author_of_logs(nodes, name=None):
    ann = await nodes.start(name)
    await asyncio.gather(*(ann.append(log, 1) for log in LOGS))
    return ann


async def restored(nodes, ann):
    await ann.backup(nodes.folder / "backup")
    await nodes.stop(ann)
    await type(ann)(nodes.folder / "ann").restore(nodes.folder / "backup")
    return await nodes.start("ann")


async def test_a_request_for_one_log_looks_at_no_other(nodes, monkeypatch):
    ann, bob = await author_of_logs(nodes), await nodes.start()
    await bob.request(ann.id)
    await bob.sync(ann.address)
    looks = [calls_to(monkeypatch, Ebt, name) for name in ("want", "unwant")]
    await bob.request(ann.id, log=LOGS[0])
    await bob.request(ann.id, log=LOGS[0], stop=True)
    assert [[call[1] for call in calls] for calls in looks] == [[f"{ann.id}/{LOGS[0]}"]] * 2


async def test_another_pattern_of_logs_looks_at_no_main_feed(nodes, monkeypatch):
    ann = await nodes.start()
    await ann.publish_many(follows(strangers(30)))
    await ann.append("sensor", 1)
    looks = calls_to(monkeypatch, Ebt, "want")
    with services_of(ann).scheduling.widened(0, ["x"]):
        assert [call[1] for call in looks] == [f"{ann.id}/sensor"]


async def test_many_follows_take_effect_over_several_turns(nodes, monkeypatch):
    monkeypatch.setattr(scheduler, "FEEDS_A_SLICE", 4)
    ann, feeds = await nodes.start(), strangers(100)
    await ann.publish_many(follows(feeds))
    assert len(wanted(ann)) < 50
    await ann.block(feeds[-1])
    assert feeds[-1] not in wanted(ann)
    await eventually(lambda: not services_of(ann).ebt.is_choosing)
    assert set(wanted(ann)) == {ann.id, *feeds[:-1]}


@pytest.mark.parametrize("dials", [True, False])
async def test_a_sync_waits_for_the_feeds_that_are_still_being_chosen(nodes, monkeypatch, dials):
    ann, bob, cat = await nodes.several(3)
    await cat.publish(post())
    await bob.publish_many(follows([cat.id, *strangers(300)]))
    await bob.sync(cat.address)
    await ann.follow(bob.id)
    monkeypatch.setattr(scheduler, "FEEDS_A_SLICE", 1)
    await (ann.sync(bob.address) if dials else bob.sync(ann.address))
    assert head(ann, cat.id) == 1 and len(wanted(ann)) == 303


async def test_an_append_beside_many_holds_looks_at_none_of_them(nodes, monkeypatch):
    ann, bob = await restored(nodes, await author_of_logs(nodes, "ann")), await nodes.start()
    await bob.connect(ann.address)
    await bob.caught_up(ann.id)
    looks = calls_to(monkeypatch, ForkGuard, "_release_if_confirmed")
    saves = calls_to(monkeypatch, publish_locks, "update")
    await ann.append(LOGS[0], 2, force=True)
    await services_of(ann).committer.flush()
    assert len(saves) == 1
    for value in range(5):
        await ann.append(LOGS[0], value)
    assert len(saves) == 1 and {call[1] for call in looks} <= {ann.id}
    with pytest.raises(PublishRefusedError):
        await ann.append(LOGS[1], 2)


async def test_status_sums_up_the_holds_and_names_those_that_need_the_owner(nodes):
    ann = await restored(nodes, await author_of_logs(nodes, "ann"))
    services_of(ann).guard.place(f"{ann.id}/{LOGS[-1]}", HoldReason.FORKED)
    main, forked, *_, rest = warnings = (await ann.status()).warnings
    assert "your feed may be longer" in main and f"{LOGS[-1]!r} has forked" in forked
    assert len(warnings) == 6 and "for 26 more of your logs" in rest


async def test_a_sync_ends_with_all_holds_lifted_however_many_turns_that_takes(nodes, monkeypatch):
    ann, relay = await author_of_logs(nodes, "ann"), await nodes.start(logs="*")
    await relay.request(ann.id)
    await ann.sync(relay.address)
    ann = await restored(nodes, ann)
    monkeypatch.setattr(fork_guard, "HOLDS_A_TURN", 1)
    await ann.sync(relay.address)
    assert (await ann.status()).warnings == []
    await nodes.stop(ann)
    assert (await (await nodes.start("ann")).status()).warnings == []


async def test_a_hold_that_waits_its_turn_is_not_confirmed_by_an_echo(nodes, monkeypatch):
    ann = await restored(nodes, await author_of_logs(nodes, "ann"))
    empty = await nodes.start(logs="*")
    await empty.request(ann.id)
    with monkeypatch.context() as patch:
        patch.setattr(ForkGuard, "_review_due", lambda guard: None)
        await empty.sync(ann.address)
    assert head(empty, f"{ann.id}/{LOGS[0]}") == 1
    await ann.sync(empty.address)
    assert "for 26 more" in (await ann.status()).warnings[-1]


def test_holds_that_were_stored_in_one_row_outlive_a_change(tmp_path):
    first, second = strangers(2)
    with closing(database.open_writer(tmp_path / "store")) as db, database.transaction(db):
        meta.put(db, "holds", json.dumps({first: ["forked", 3, []], second: ["behind", 0, []]}))
        publish_locks.update(db, {second: None})
        assert publish_locks.load(db) == {first: PublishLock(HoldReason.FORKED, 3)}


async def test_the_grants_of_a_share_are_not_searched_for_private_contacts(nodes, monkeypatch):
    ann, (foe, *feeds) = await nodes.start(), strangers(61)
    await ann.block(foe, private=True)
    await services_of(ann).committer.flush()
    opened, contents = [], private_contacts.contents

    def counted(identity, bodies):
        opened.extend(bodies := list(bodies))
        return contents(identity, bodies)

    monkeypatch.setattr(private_contacts, "contents", counted)
    await ann.share("news", *feeds[1:])
    await ann.share("news", feeds[0])
    assert opened == [] and len((await ann.logs())[0].readers) == 60
    assert await services_of(ann).opened.store.read(private_contacts.blocked) == [foe]


async def test_the_readers_of_a_log_are_counted_as_they_change(nodes):
    ann, feeds = await nodes.start(), strangers(20)
    store, log, statements = services_of(ann).opened.store, f"{ann.id}/news", []
    await ann.share("news", *feeds[:10], from_now=True)
    await store.maintain(lambda db: db.set_trace_callback(statements.append))
    await ann.share("news", *feeds[5:])
    await ann.unshare("news", *feeds[:3])
    await ann.block(feeds[-1])
    await ann.append("news", 1)
    assert await store.read(readers.count, log) == len((await ann.logs())[0].readers) == 16
    assert not [text for text in statements if "count(*) FROM log_readers" in text]
    await store.write(readers.reset)
    assert await store.read(readers.count, log) == 0


async def test_forgetting_or_exporting_one_feed_reads_no_others_head(nodes, monkeypatch, tmp_path):
    ann, bob = await author_of_logs(nodes), await nodes.start(logs="*")
    await bob.request(ann.id)
    await bob.sync(ann.address)
    scans = calls_to(monkeypatch, reading, "heads")
    assert await bob.export_archive(tmp_path / "new", ann.id) == 2 * len(LOGS)
    assert (await bob.forget(ann.id, log="log-1")).feeds == [f"{ann.id}/log-1"]
    assert len((await bob.forget(ann.id)).feeds) == len(LOGS)
    assert scans == []


async def test_a_hold_waits_for_a_witness_whom_the_fetched_messages_unblock(nodes):
    ann, (pub, witness) = await nodes.start("ann"), await nodes.several(2)
    await ann.block(witness.id)
    await ann.backup(nodes.folder / "backup")
    await ann.unblock(witness.id)
    await pub.follow(ann.id)
    await ann.sync(pub.address)
    await nodes.stop(ann)
    home = nodes.folder / "restored"
    await Node(home, secret=nodes.folder / "ann" / "secret").restore(nodes.folder / "backup")
    async with Node(home, connect=[witness.address], redial=False) as ann:
        await ann.sync(pub.address)
        with pytest.raises(PublishRefusedError, match=re.escape(witness.id)):
            await ann.publish(post())


async def test_a_confirmed_hold_ends_once_its_last_witness_is_no_longer_dialled(nodes):
    ann, (pub, gone) = await nodes.start("ann"), await nodes.several(2)
    await ann.publish(post())
    await pub.follow(ann.id)
    await ann.sync(pub.address)
    home, secret = nodes.folder / "restored", nodes.folder / "ann" / "secret"
    async with Node(home, secret=secret, connect=[gone.address], redial=False) as again:
        await again.sync(pub.address)
        with pytest.raises(PublishRefusedError):
            await again.publish(post())
    async with Node(home) as again:
        assert (await again.status()).warnings == []
        assert (await again.publish(post())).sequence == 2


async def test_the_disk_budget_drops_nothing_until_the_wanted_feeds_are_known(nodes, monkeypatch):
    ann, feeds = await nodes.start(settings={"disk_budget": 10_000}), strangers(100)
    monkeypatch.setattr(scheduler, "FEEDS_A_SLICE", 1)
    seen, evict = [], eviction.evict

    def noting(db, *, wanted, **options):
        seen.append(len(wanted))
        return evict(db, wanted=wanted, **options)

    monkeypatch.setattr(eviction, "evict", noting)
    await ann.publish_many(follows(feeds))
    await services_of(ann).eviction.settle()
    assert seen == [1 + len(feeds)]
