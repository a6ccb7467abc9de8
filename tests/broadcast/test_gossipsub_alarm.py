"""A full mesh that brings nothing is rebuilt, and no other is touched."""

import pytest

from ebt_node.netproto.pubsub import Graft, IHave, IWant, Prune, spec_id
from tests.support.pubsub import TOPIC, gossipsub, message, names

GRAFT = [Graft(TOPIC)]
IDLE = names(12, "idle")
CROWD = names(12, "crowd")
GOOD = names(3, "good")


def full_mesh(crowd=CROWD, **settings):
    """Idle peers that dialled us fill the mesh, and a crowd of others has been refused."""
    stage = gossipsub(**settings)
    stage.add(*IDLE, *crowd, *GOOD)
    graft(stage, *IDLE, *crowd)
    assert stage.mesh == set(IDLE)
    stage.add("dialled", outbound=True)
    stage.forget()
    return stage


def graft(stage, *peers):
    for peer in peers:
        stage.hear(peer, graft=GRAFT)


def fetch(stage, *peers, count=1):
    for peer in peers:
        news = [message() for _ in range(count)]
        stage.hear(peer, ihave=[IHave(TOPIC, list(map(spec_id, news)))])
        stage.hear(peer, *news)


def alarmed(**settings):
    stage = full_mesh(**settings)
    fetch(stage, *GOOD, "dialled", "dialled")
    stage.beat(2)
    return stage


def test_peers_that_brought_messages_take_over_a_mesh_that_brought_none():
    stage = alarmed()
    assert stage.mesh == {*GOOD, "dialled"}
    assert all(stage.router.score(peer) >= 0 for peer in IDLE)


def test_with_no_crowd_only_the_oldest_give_way_and_only_to_make_room():
    assert alarmed(crowd=()).mesh == {*IDLE[4:], *GOOD, "dialled"}


def test_with_nobody_better_nobody_is_shut_out():
    stage = full_mesh(d_out=0)
    fetch(stage, "dialled", "dialled")
    stage.beat(5)
    stage.do("peer_down", IDLE[0])
    stage.add("new")
    graft(stage, "new")
    assert stage.mesh == {*IDLE[1:], "new"}


@pytest.mark.parametrize("settings", [{"alarm_misses": 0}, {"alarm_misses": 3}])
def test_the_alarm_can_be_put_off(settings):
    assert alarmed(d_out=0, **settings).mesh == set(IDLE)


def test_only_misses_in_a_row_count_and_a_batch_is_one():
    stage = full_mesh(d_out=0)
    fetch(stage, *GOOD)
    for _ in range(5):
        fetch(stage, "dialled", count=10)
        stage.hear(IDLE[0], message())
    stage.beat(5)
    assert stage.mesh == set(IDLE)


def test_a_publisher_that_outruns_the_mesh_is_no_miss():
    stage = full_mesh(d_out=0)
    fetch(stage, *GOOD, "dialled")
    for _ in range(5):
        stage.hear("dialled", message())
    stage.beat(5)
    assert stage.mesh == set(IDLE)


@pytest.mark.parametrize("dialled", ["in the mesh", "gone"])
def test_peers_that_dialled_us_cannot_raise_the_alarm_with_messages_of_their_own(dialled):
    stage = full_mesh()
    if dialled == "gone":
        stage.do("peer_down", "dialled")
    else:
        stage.do("peer_down", IDLE[0])
    stage.beat()
    mesh = stage.mesh
    assert len(mesh) == 12
    for _ in range(10):
        fetch(stage, *GOOD)
        stage.beat()
    assert stage.mesh == mesh


def test_a_peer_that_has_brought_a_message_keeps_its_place_and_can_take_one():
    stage = full_mesh()
    stage.hear(IDLE[0], message())
    fetch(stage, *GOOD, "dialled", "dialled")
    graft(stage, GOOD[0])
    assert GOOD[0] in stage.mesh
    stage.beat(2)
    assert stage.mesh == {IDLE[0], *GOOD, "dialled"}


def test_a_siege_lasts_while_the_crowd_returns_and_asks_for_nothing():
    stage = alarmed()
    for _ in range(20):
        stage.wait(61)
        graft(stage, *IDLE, *CROWD)
        assert stage.mesh == {*GOOD, "dialled"}
    stage.wait(125)
    graft(stage, IDLE[0])
    assert IDLE[0] in stage.mesh


def test_strangers_that_fetch_our_messages_get_a_few_places_beside_the_better_peers():
    stage = alarmed()
    stage.hear(GOOD[0], news := message())
    for peer in CROWD:
        stage.hear(peer, iwant=[IWant([spec_id(news)])])
    stage.wait(61)
    graft(stage, *IDLE, *CROWD)
    stage.beat(2)
    assert stage.mesh == {*GOOD, "dialled", *CROWD[:6]}


def test_a_siege_ends_when_the_better_peers_have_gone():
    stage = alarmed()
    for peer in (*GOOD, "dialled"):
        stage.do("peer_down", peer)
    stage.beat()
    stage.add("new")
    assert "new" in stage.mesh


def test_leaving_the_topic_ends_its_alarm():
    stage = alarmed()
    stage.do("unsubscribe", TOPIC)
    stage.do("subscribe", TOPIC)
    stage.add("new")
    assert "new" in stage.mesh


@pytest.mark.parametrize(("misses", "tried"), [(2, 12), (0, 21)])
def test_the_outbound_quota_leaves_about_half_of_the_dialled_peers_free_of_backoff(misses, tried):
    stage = full_mesh(alarm_misses=misses)
    stage.add(*names(20, "out"), outbound=True)
    for _ in range(20):
        stage.beat()
        for peer in stage.mesh - set(IDLE):
            stage.hear(peer, prune=[Prune(TOPIC)])
    assert len(stage.sent("graft")) == tried
