import gc
from dataclasses import replace

import pytest

from ebt_node.broadcast.gossipsub import cache, gossip
from ebt_node.broadcast.gossipsub.gossip import MAX_ANNOUNCED_IDS, MAX_DECLINED_IDS
from ebt_node.broadcast.gossipsub.settings import Scoring
from ebt_node.broadcast.intake import Verdict
from ebt_node.broadcast.router import Send
from ebt_node.netproto.libp2p.signing import rust_id
from ebt_node.netproto.pubsub import (
    MAX_MESSAGE_ID_BYTES,
    IDontWant,
    IHave,
    IWant,
    Protocol,
    js_id,
    spec_id,
)
from tests.support.pubsub import NO_MESH, TOPIC, gossipsub, message, names

STRICT = Scoring(behaviour_allowance=0)


def ids_in(notes):
    return [id for note in notes for id in note.ids]


def announce(stage, peer, *ids):
    stage.hear(peer, ihave=[IHave(TOPIC, ids)])


@pytest.mark.parametrize("version", ["1.0", "1.2"])
def test_a_message_is_announced_for_three_heartbeats_and_served_for_five(version):
    stage = gossipsub(["ann", *names(2)], version=version, **NO_MESH)
    stage.hear("ann", news := message())
    stage.beat(4)
    stage.hear("peer0", iwant=[IWant([spec_id(news)])])
    stage.beat()
    stage.hear("peer1", iwant=[IWant([spec_id(news)])])
    assert stage.sent("ihave")["peer0"] == [IHave(TOPIC, [spec_id(news)])] * 3
    assert stage.sent("messages") == {"peer0": [news]}


def test_version_1_0_draws_from_all_subscribers_and_then_skips_the_mesh():
    stage = gossipsub(names(12), version="1.0")
    for _ in range(200):
        stage.do("publish", [message()])
        stage.beat()
    sent = stage.sent("ihave")
    assert set(sent) == stage.lazy
    assert sum(map(len, sent.values())) == pytest.approx(200 * 3, rel=0.1)


def test_adaptive_gossip_tells_every_lazy_peer_of_every_message_once():
    stage = gossipsub(names(96))
    stage.hear("peer0", message())
    stage.beat(5)
    assert {peer: len(notes) for peer, notes in stage.sent("ihave").items()} == dict.fromkeys(
        stage.lazy, 1
    )
    assert len([send for send in stage.of_kind(Send) if send.frame.control]) == 3


def test_a_peer_grafted_just_after_a_message_still_hears_of_it():
    stage = gossipsub(["ann"], version="1.0")
    stage.add("bob")
    stage.hear("ann", news := message())
    stage.beat()
    assert "bob" in stage.mesh
    assert ids_in(stage.sent("ihave")["bob"]) == [spec_id(news)]


def test_only_unseen_ids_of_our_topics_are_asked_for():
    stage = gossipsub(["ann"])
    stage.hear("ann", old := message())
    longest = bytes(MAX_MESSAGE_ID_BYTES)
    announce(stage, "ann", spec_id(old), b"new", b"new", longest, longest + b"!")
    stage.hear("ann", ihave=[IHave("other", [b"elsewhere"])])
    assert stage.sent("iwant") == {"ann": [IWant([b"new", longest])]}


def test_one_peer_gets_a_message_three_times_at_most():
    stage = gossipsub(["ann", "bob"], **NO_MESH)
    stage.hear("ann", news := message())
    for _ in range(5):
        stage.hear("bob", iwant=[IWant([spec_id(news)] * 9)])
    assert stage.sent("messages") == {"bob": [news] * 3}


def test_when_those_asked_stay_silent_the_next_announcer_is_asked_and_they_are_blamed():
    stage = gossipsub([*names(3, "liar"), "honest"], scoring=STRICT, **NO_MESH)
    news = message()
    for peer in (*names(3, "liar"), "honest"):
        announce(stage, peer, spec_id(news))
    assert set(stage.sent("iwant")) == set(names(3, "liar"))
    stage.wait(4)
    assert ids_in(stage.sent("iwant")["honest"]) == [spec_id(news)]
    stage.hear("honest", news)
    stage.wait(10)
    assert stage.delivered == [news]
    assert stage.router.score("liar0") < 0 < stage.router.score("honest")


def test_an_id_that_was_given_up_on_is_asked_for_when_announced_again():
    stage = gossipsub(["ann", "bob"])
    announce(stage, "ann", b"id")
    stage.wait(30)
    announce(stage, "bob", b"id")
    assert stage.sent("iwant") == {"ann": [IWant([b"id"])], "bob": [IWant([b"id"])]}


@pytest.mark.parametrize("their_id", [js_id, rust_id])
def test_a_peer_that_names_messages_otherwise_keeps_its_promise(their_id):
    stage = gossipsub(["ann"], scoring=STRICT)
    for _ in range(20):
        news = message(author=bytes.fromhex("002408011220") + bytes(32))
        announce(stage, "ann", their_id(news))
        stage.hear("ann", news)
        stage.beat()
    assert len(stage.sent("iwant")["ann"]) == 20
    assert stage.router.score("ann") > 15


def test_a_slow_validator_breaks_nobodys_promise():
    stage = gossipsub(["ann", "bob"], validate=True, scoring=STRICT)
    news = message()
    announce(stage, "ann", spec_id(news))
    stage.hear("bob", news)
    stage.wait(20)
    stage.judge(Verdict.IGNORE)
    stage.wait(20)
    assert min(stage.router.score("ann"), stage.router.score("bob")) >= 0


def test_a_forgery_does_not_end_the_search_for_the_original():
    stage = gossipsub(["forger", "honest"], validate=True)
    news = message()
    stage.hear("forger", replace(news, data=b"lie"))
    announce(stage, "honest", spec_id(news))
    stage.judge(Verdict.FORGED)
    stage.wait(4)
    assert stage.sent("iwant") == {"honest": [IWant([spec_id(news)])]}


@pytest.mark.parametrize("verdict", [Verdict.REJECT, Verdict.IGNORE, Verdict.FORGED])
def test_nothing_is_said_of_a_message_that_is_not_accepted(verdict):
    stage = gossipsub(names(20), validate=True)
    stage.hear("peer0", news := message(bytes(5000)))
    for _ in range(2):
        stage.beat(3)
        stage.hear("peer1", iwant=[IWant([spec_id(news)])])
        stage.judge(verdict)
    assert stage.sent("messages") == stage.sent("ihave") == stage.sent("idontwant") == {}
    assert stage.delivered == []


def test_a_peers_announcements_are_limited_for_each_heartbeat():
    stage = gossipsub(["ann"])
    ids = [b"%d" % number for number in range(MAX_ANNOUNCED_IDS + 1)]
    announce(stage, "ann", *ids)
    announce(stage, "ann", ids[-1])
    assert ids_in(stage.sent("iwant")["ann"]) == ids[:-1]
    stage.beat()
    announce(stage, "ann", ids[-1])
    assert ids_in(stage.sent("iwant")["ann"]) == ids


def test_liars_who_fill_the_table_of_missing_ids_do_not_stop_repair(monkeypatch):
    monkeypatch.setattr(gossip, "MAX_MISSING_IDS", 2)
    stage = gossipsub(["liar", "honest"])
    announce(stage, "liar", b"lie 1", b"lie 2", b"lie 3")
    announce(stage, "honest", b"truth")
    assert ids_in(stage.sent("iwant")["honest"]) == [b"truth"]
    assert reachable_bytes(stage.router) & {b"lie 2", b"lie 3"} == {b"lie 2"}


def test_cached_bytes_are_limited(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 25_000)
    stage = gossipsub(["ann", "bob"], **NO_MESH)
    run = [message(bytes(10_000)) for _ in range(3)]
    stage.hear("ann", *run)
    stage.beat()
    assert ids_in(stage.sent("ihave")["bob"]) == [spec_id(item) for item in run[:2]]
    assert stage.delivered == run


def test_control_rides_on_a_frame_of_messages():
    stage = gossipsub(["ann", "bob", "cat"])
    stage.router.publish([news := message()], 0)
    announce(stage, "ann", b"id")
    [frame] = stage.frames("ann")
    assert (frame.messages, frame.control.iwant) == ([news], [IWant([b"id"])])
    assert [frame.control for frame in stage.frames("bob")] == [None]


def test_a_large_message_is_declined_ahead_of_its_relay_to_peers_that_understand():
    stage = gossipsub(["sender", "new"])
    stage.add("old", protocol=Protocol.MESHSUB_1_1)
    stage.forget()
    stage.hear("sender", message(bytes(1023)), large := message(bytes(1024)))
    assert stage.sent("idontwant") == {"new": [IDontWant([spec_id(large)])]}
    assert [bool(frame.messages) for frame in stage.frames("new")] == [False, True]


@pytest.mark.parametrize(("version", "withheld"), [("1.1", 0), ("1.2", MAX_DECLINED_IDS)])
def test_a_declined_message_is_not_relayed_within_the_limit(version, withheld):
    stage = gossipsub(["ann", "bob", "cat"], version=version)
    run = [message() for _ in range(MAX_DECLINED_IDS + 1)]
    stage.hear("bob", idontwant=[IDontWant([spec_id(item) for item in run])])
    stage.hear("ann", *run)
    assert stage.sent("messages") == {"cat": run, "bob": run[withheld:]}


def reachable_bytes(root):
    """Every `bytes` object that the router still holds, in whatever table."""
    found, visited, queue = set(), set(), [root]
    while queue:
        item = queue.pop()
        if isinstance(item, bytes):
            found.add(item)
        elif id(item) not in visited and not callable(item):
            visited.add(id(item))
            queue += gc.get_referents(item)
    return found


def test_nothing_of_a_message_is_kept_past_the_longest_retention():
    stage = gossipsub(names(10), validate=True)
    run = [message() for _ in range(10_000)]
    ids = [spec_id(item) for item in run]
    announce(stage, "peer1", *ids[:100], b"never sent")
    stage.hear("peer2", idontwant=[IDontWant(ids)])
    stage.hear("peer0", *run)
    stage.judge(Verdict.ACCEPT)
    stage.hear("peer3", iwant=[IWant(ids)])
    assert reachable_bytes(stage.router) >= {*ids, b"never sent", b"hi"}
    stage.wait(122)
    assert not reachable_bytes(stage.router) & {*ids, b"never sent", b"hi"}
