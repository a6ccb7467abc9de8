from dataclasses import replace
from random import Random

import pytest

from ebt_node.broadcast import intake
from ebt_node.broadcast.floodsub import MAX_TOPICS_PER_PEER, FloodSettings, Floodsub, Randomsub
from ebt_node.broadcast.intake import Verdict
from ebt_node.broadcast.router import Send, Validate
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.pubsub import (
    MAX_DATA_BYTES,
    MAX_TOPIC_BYTES,
    Rpc,
    Subscription,
    TopicMessage,
    content_id,
    js_id,
    spec_id,
)
from tests.support.pubsub import TOPIC, Stage, message, names


def floodsub(peers=("ann", "bob", "cat"), **options):
    stage = Stage(Floodsub(**options))
    stage.do("subscribe", TOPIC)
    stage.add(*peers)
    stage.forget()
    return stage


def test_a_message_goes_once_to_every_subscriber_but_its_sender_and_its_author():
    stage = floodsub()
    stage.add("dan", topic="other")
    news = message(author=b"bob")
    stage.hear("ann", news)
    stage.hear("cat", news)
    assert stage.sent("messages") == {"cat": [news]}
    assert stage.delivered == [news]


def test_a_run_of_messages_leaves_as_one_frame():
    stage = floodsub()
    run = [message(author=bytes([number])) for number in range(50)]
    stage.hear("ann", *run)
    assert stage.of_kind(Send) == [Send(["bob", "cat"], Rpc(messages=run))]


def test_peers_hear_of_subscriptions_on_connecting_and_on_each_change():
    stage = floodsub(peers=())
    stage.add("ann", topic=None)
    stage.do("subscribe", "news")
    stage.do("subscribe", "news")
    stage.do("unsubscribe", TOPIC)
    changes = [change for frame in stage.frames("ann") for change in frame.subscriptions]
    assert changes == [Subscription(TOPIC), Subscription("news"), Subscription(TOPIC, False)]


def test_peers_that_unsubscribe_or_leave_get_no_more():
    stage = floodsub()
    stage.do("receive", "ann", Rpc([Subscription(TOPIC, False)]))
    stage.do("peer_down", "bob")
    stage.hear("bob", message())
    stage.do("publish", [own := message()])
    assert stage.sent("messages") == {"cat": [own]}
    assert list(stage.router.subscribers(TOPIC)) == ["cat"]


def test_a_topic_that_we_do_not_follow_is_published_to_but_never_relayed():
    stage = floodsub()
    stage.do("unsubscribe", TOPIC)
    stage.hear("ann", message())
    stage.do("publish", [own := message()])
    assert stage.sent("messages") == {"ann": [own], "bob": [own], "cat": [own]}
    assert stage.delivered == []


def test_our_own_messages_from_before_a_restart_are_not_taken_back():
    stage = floodsub(author=b"me")
    stage.hear("ann", message(author=b"me"))
    assert stage.effects == []


def test_seqnos_need_not_rise():
    stage = floodsub()
    run = [message() for _ in range(30)]
    Random(1).shuffle(run)
    for item in run:
        stage.hear("ann", item)
    assert stage.delivered == run


def test_ids_are_forgotten_after_their_time_and_then_no_timer_runs():
    stage = floodsub()
    stage.hear("ann", news := message())
    stage.wait(119)
    stage.hear("ann", news)
    assert stage.delivered == [news]
    stage.wait(2)
    assert stage.router.next_deadline() is None
    stage.hear("ann", news)
    assert stage.delivered == [news, news]


def test_the_oldest_id_makes_room_when_too_many_are_seen(monkeypatch):
    monkeypatch.setattr(intake, "MAX_SEEN_IDS", 3)
    stage = floodsub()
    run = [message() for _ in range(4)]
    stage.hear("ann", *run[:3], run[0], run[3], run[1], run[0])
    assert stage.delivered == [*run, run[0]]


def test_the_three_message_ids():
    key = bytes.fromhex("08011220") + bytes(32)
    signed = TopicMessage(TOPIC, b"hi", b"\x00\x24" + key, bytes(8))
    hashed = replace(signed, author=b"\x12\x20" + bytes(32), key=b"long key")
    unsigned = TopicMessage(TOPIC, b"hi")
    assert spec_id(signed) == b"\x00\x24" + key + bytes(8)
    assert js_id(signed) == key + bytes(8)
    assert js_id(hashed) == b"long key" + bytes(8)
    assert spec_id(unsigned) == js_id(unsigned) == content_id(signed)


def test_the_id_function_is_a_setting():
    stage = floodsub(settings=FloodSettings(message_id=content_id))
    stage.hear("ann", first := message(b"same"), message(b"same"))
    assert stage.delivered == [first]


def test_the_size_limit_refuses_our_messages_by_name_and_drops_those_of_peers():
    stage = floodsub()
    largest, over = message(bytes(MAX_DATA_BYTES)), message(bytes(MAX_DATA_BYTES + 1))
    with pytest.raises(InvalidInputError, match="1,048,577 bytes and the limit is 1,048,576"):
        stage.do("publish", [message(), over])
    stage.hear("ann", over, replace(message(), raw=bytes(2 * MAX_DATA_BYTES)))
    assert stage.effects == []
    stage.do("publish", [largest])
    assert stage.sent("messages")["ann"] == [largest]


@pytest.mark.parametrize("topic", ["", "é" * (MAX_TOPIC_BYTES // 2) + "x", "\ud800"])
def test_a_bad_topic_is_refused_here_and_ignored_from_peers(topic):
    stage = floodsub()
    stage.do("subscribe", "é" * (MAX_TOPIC_BYTES // 2))
    with pytest.raises(InvalidInputError, match="topic"):
        stage.do("subscribe", topic)
    stage.do("receive", "ann", Rpc([Subscription(topic)]))
    assert not stage.router.subscribers(topic)


def test_topics_are_limited_for_each_peer_and_for_us():
    stage = floodsub()
    *allowed, extra = names(MAX_TOPICS_PER_PEER, "topic")
    stage.do("receive", "ann", Rpc([Subscription(topic) for topic in (*allowed, extra)]))
    assert stage.router.subscribers(allowed[-1])
    assert not stage.router.subscribers(extra)
    for topic in allowed:
        stage.do("subscribe", topic)
    with pytest.raises(InvalidInputError, match="1,024 topics"):
        stage.do("subscribe", extra)


def test_randomsub_picks_its_peers_afresh_for_each_message():
    stage = Stage(Randomsub(Random(1), d=3))
    stage.do("subscribe", TOPIC)
    stage.add(*names(10))
    for _ in range(30):
        stage.hear("peer0", message())
    sent = stage.sent("messages")
    assert set(sent) == set(names(10)[1:])
    assert sum(map(len, sent.values())) == 90


def test_a_message_is_checked_once_and_not_sent_to_those_who_sent_it_meanwhile():
    stage = floodsub(validate=True)
    news = message()
    stage.hear("ann", news)
    stage.hear("bob", replace(news))
    assert [type(effect) for effect in stage.effects] == [Validate]
    stage.judge(Verdict.ACCEPT)
    stage.hear("cat", news)
    assert stage.sent("messages") == {"cat": [news]}
    assert stage.delivered == [news]
    assert not stage.of_kind(Validate)


@pytest.mark.parametrize("judged_first", [False, True])
def test_a_forgery_does_not_shut_out_the_original(judged_first):
    stage = floodsub(validate=True)
    original = message()
    stage.hear("ann", replace(original, data=b"lie"))
    verdicts = [(stage.effects.pop().arrivals[0], Verdict.FORGED)]
    if judged_first:
        stage.do("validated", [verdicts.pop()])
    stage.hear("bob", original)
    stage.do("validated", verdicts)
    stage.judge(Verdict.ACCEPT)
    assert stage.delivered == [original]


def test_two_valid_messages_under_one_id_are_delivered_as_one():
    stage = floodsub(validate=True)
    stage.hear("ann", first := message())
    stage.hear("bob", replace(first, data=b"signed too"))
    stage.judge(Verdict.ACCEPT)
    assert stage.delivered == [first]


@pytest.mark.parametrize("verdict", [Verdict.REJECT, Verdict.IGNORE])
def test_a_message_that_the_application_turns_down_is_not_judged_again(verdict):
    stage = floodsub(validate=True)
    stage.hear("ann", news := message())
    stage.judge(verdict)
    stage.hear("bob", news)
    assert stage.effects == []


def test_a_verdict_after_unsubscribing_delivers_nothing():
    stage = floodsub(validate=True)
    stage.hear("ann", message())
    stage.do("unsubscribe", TOPIC)
    stage.judge(Verdict.ACCEPT)
    assert (stage.delivered, stage.sent("messages")) == ([], {})


def test_one_peer_cannot_fill_the_wait_for_verdicts_and_what_is_dropped_may_come_again():
    stage = floodsub(validate=True)
    data = bytes(MAX_DATA_BYTES - 1024)
    flood = [message(data) for _ in range(17)]
    stage.hear("ann", *flood)
    assert 15 << 20 < stage.router.backlog("ann") <= intake.MAX_BACKLOG_BYTES_PER_PEER
    stage.hear("bob", honest := message())
    stage.judge(Verdict.ACCEPT)
    assert stage.router.backlog("ann") == 0
    stage.hear("ann", flood[16])
    stage.judge(Verdict.ACCEPT)
    assert stage.delivered == [*flood[:16], honest, flood[16]]
