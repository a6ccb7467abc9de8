from dataclasses import replace

import pytest

from ebt_node.broadcast.gossipsub import backoff, score
from ebt_node.broadcast.gossipsub.settings import Scoring, TopicScoring
from ebt_node.broadcast.intake import Verdict
from ebt_node.netproto.pubsub import Graft, IHave, IWant, Prune, spec_id
from tests.support.pubsub import TOPIC, gossipsub, message, names


def scored(peers=("ann",), validate=False, **topic):
    """Only the terms that a test names count."""
    topic = TopicScoring(**{"mesh_time_weight": 0, "first_weight": 0} | topic)
    return gossipsub(peers, validate=validate, scoring=Scoring(topics={TOPIC: topic}))


def test_p1_grows_with_time_in_the_mesh_up_to_its_cap():
    stage = scored(mesh_time_weight=0.5, mesh_time_cap=20)
    stage.beat(10)
    assert stage.router.score("ann") == pytest.approx(stage.now / 2)
    stage.beat(30)
    assert stage.router.score("ann") == 10


def test_p2_rewards_first_deliveries_up_to_its_cap_and_decays():
    stage = scored(["ann", "bob"], first_weight=2, first_cap=8, first_half_life=10)
    run = [message() for _ in range(20)]
    stage.hear("ann", *run)
    stage.hear("bob", *run)
    stage.beat(10)
    assert stage.router.score("ann") == pytest.approx(16 * 0.5 ** (stage.now / 10))
    assert stage.router.score("bob") == 0


def test_rewards_are_capped_over_all_topics():
    stage = scored(first_weight=100)
    stage.hear("ann", message())
    stage.beat()
    assert stage.router.score("ann") == 50


def test_p3_drops_the_silent_and_the_late_after_the_grace_and_p3b_keeps_them_out():
    stage = scored(["first", "prompt", "late", "silent"], quota=3, quota_grace=5)
    for second in range(8):
        assert len(stage.mesh) == 4 or second >= 5
        stage.hear("first", news := message())
        stage.wait(0.04)
        stage.hear("prompt", news)
        stage.wait(0.04)
        stage.hear("late", news)
        stage.wait(0.92)
    assert stage.mesh == {"first", "prompt"}
    assert stage.router.score("silent") == pytest.approx(-9, rel=0.05)


def test_p3_counts_one_message_once_however_often_it_is_sent():
    stage = scored(quota=3, quota_grace=1)
    stage.hear("ann", news := message())
    stage.hear("ann", *[news] * 50)
    stage.beat()
    assert stage.mesh == set()


@pytest.mark.parametrize(
    ("verdict", "penalty"), [(Verdict.REJECT, -40), (Verdict.FORGED, -40), (Verdict.IGNORE, 0)]
)
def test_p4_is_the_square_of_the_invalid_messages_for_all_who_sent_them(verdict, penalty):
    stage = scored(["ann", "bob"], validate=True)
    run = [message(), message()]
    stage.hear("ann", *run)
    stage.hear("bob", *map(replace, run))
    stage.judge(verdict)
    assert stage.router.score("ann") == stage.router.score("bob") == penalty


@pytest.mark.parametrize("leaves_before_the_verdict", [False, True])
def test_reconnecting_does_not_clear_a_name_but_time_does(leaves_before_the_verdict):
    stage = scored(validate=True)
    stage.hear("ann", message())
    if leaves_before_the_verdict:
        stage.do("peer_down", "ann")
    stage.judge(Verdict.FORGED)
    stage.add("ann")
    assert stage.router.score("ann") == -10
    stage.wait(900)
    assert (stage.router.score("ann"), stage.mesh) == (0, {"ann"})


@pytest.mark.parametrize(
    ("host", "penalty"),
    [
        ("203.0.113.7", -20),
        ("::ffff:203.0.113.7", -20),
        ("2001:db8::{}", -20),
        ("2001:db8:{}::1", 0),
        ("203.0.113.{}", 0),
        ("127.0.0.1", 0),
        ("192.168.1.2", 0),
    ],
)
def test_p6_suspects_a_crowd_on_one_public_address(host, penalty):
    stage = scored(())
    for number, peer in enumerate(names(12)):
        stage.add(peer, host=host.format(number))
    stage.beat()
    assert stage.router.score("peer0") == penalty
    stage.do("peer_down", "peer10")
    stage.do("peer_down", "peer11")
    stage.beat()
    assert stage.router.score("peer0") == 0


def test_p7_forgives_a_few_broken_promises_and_silences_a_habitual_liar():
    stage = scored(["unlucky", "liar"])
    for second in range(30):
        stage.hear("liar", ihave=[IHave(TOPIC, [b"lie %d" % second])])
        if second % 10 == 0:
            stage.hear("unlucky", ihave=[IHave(TOPIC, [b"%d.%d" % (second, n) for n in range(99)])])
        stage.beat()
    assert stage.router.score("unlucky") == 0
    assert stage.mesh == {"unlucky"}
    assert len(stage.sent("iwant")["liar"]) < 15


def test_a_quiet_peer_is_never_penalised_by_default():
    stage = gossipsub(["listener"])
    for _ in range(400):
        stage.do("publish", [message()])
        stage.beat()
    assert stage.router.score("listener") > 0
    assert stage.sent("prune") == {}


@pytest.mark.parametrize(
    ("value", "left"),
    [
        (0, {"mesh", "gossip", "publish", "heard"}),
        (-10, {"gossip", "publish", "heard"}),
        (-50, {"publish", "heard"}),
        (-80, {"heard"}),
        (-81, set()),
    ],
)
def test_each_threshold_takes_one_more_right_away(value, left):
    stage = scored()
    stage.router.set_app_score("ann", value)
    stage.beat()
    stage.do("publish", [own := message()])
    published = own in stage.sent("messages").get("ann", ())
    stage.forget()
    stage.hear("ann", theirs := message(), graft=[Graft(TOPIC)])
    stage.hear("ann", iwant=[IWant([spec_id(own)])], ihave=[IHave(TOPIC, [b"id"])])
    stage.beat()
    gossip = [bool(stage.sent(kind)) for kind in ("messages", "iwant")]
    assert gossip[0] == gossip[1] >= bool(stage.sent("ihave"))
    rights = {"mesh": stage.mesh, "gossip": gossip[0], "publish": published}
    rights["heard"] = theirs in stage.delivered
    assert {name for name, held in rights.items() if held} == left


def test_version_1_0_scores_nobody():
    stage = gossipsub(["ann"], validate=True, version="1.0")
    stage.hear("ann", *[message() for _ in range(20)])
    stage.judge(Verdict.FORGED)
    stage.beat()
    assert (stage.router.score("ann"), stage.mesh) == (0, {"ann"})


def test_the_oldest_retained_score_makes_room_when_too_many_peers_have_come_and_gone(monkeypatch):
    monkeypatch.setattr(score, "MAX_RETAINED_SCORES", 2)
    monkeypatch.setattr(backoff, "MAX_BACKOFFS", 2)
    stage = scored(names(3))
    for peer in names(3):
        stage.router.set_app_score(peer, 1)
        stage.hear(peer, prune=[Prune(TOPIC)])
        stage.do("peer_down", peer)
    stage.add(*names(3))
    assert [stage.router.score(peer) for peer in names(3)] == [0, 1, 1]
    assert stage.mesh == {"peer0"}
