"""Neighbours that take places and relay nothing, and the outsiders that show them up."""

import pytest

from ebt_node.broadcast.episub.outsiders import MAX_IDS_TOLD
from ebt_node.broadcast.router import ConnectionInfo
from ebt_node.membership.settings import MembershipSettings
from ebt_node.netproto.episub.frames import (
    Disconnect,
    Gossip,
    Graft,
    IHave,
    Intent,
    Join,
    Neighbor,
    Topics,
)
from ebt_node.netproto.pubsub import Protocol
from tests.support.episub import TOPIC, WELL_LINKED, ScriptedRouter, at, id_of, message
from tests.support.pubsub import names

IDLE = names(10, "idle")


def crowded_out():
    """Peers that claim to be starved fill the view to its limit."""
    me = ScriptedRouter(membership=MembershipSettings(max_active=len(IDLE)))
    me.befriend(*IDLE, their_peers=())
    return me


def dial(me, peer):
    me.node.peer_up(peer, ConnectionInfo(Protocol.EPISUB, outbound=True), me.now)
    me.rtts[peer] = 0.1
    me.hear(peer, Topics(at(peer).address, (TOPIC,)))


def offer(me, peer, number):
    me.hear(peer, IHave(TOPIC, [(id_of(number), 1)]))


def bring(me, peer, number):
    me.hear(peer, Gossip(TOPIC, [message(number)], 1))


def told(me):
    return {peer: [id for id, _ in frame.summaries] for peer, frame in me.sent(IHave)}


def test_an_outsider_is_told_once_of_the_newest_messages_since_it_subscribed():
    me = crowded_out()
    me.connect("early")
    me.connect("elsewhere", topics=("other",))
    me.wait(0.1)
    me.publish(*map(message, range(100)))
    me.wait(0.1)
    me.connect("late")
    me.wait(1)
    assert told(me) == {"early": list(map(id_of, range(100 - MAX_IDS_TOLD, 100)))}
    me.publish(message(100))
    me.wait(1)
    assert told(me) == {"early": [id_of(100)], "late": [id_of(100)]}
    me.wait(600)
    assert told(me) == {}


def test_outsiders_take_turns_and_a_crowd_cannot_take_those_of_the_dialled():
    me, crowd, heard = crowded_out(), names(90, "crowd"), set()
    for peer in crowd:
        me.connect(peer)
    dial(me, "dialled")
    me.wait(0.1)
    for number in range(3):
        me.publish(message(number))
        me.wait(1.01)
        audience = told(me)
        assert len(audience) == 32 and "dialled" in audience
        heard.update(audience)
    assert heard == {*crowd, "dialled"}


def test_an_outsider_that_had_what_no_neighbour_sent_displaces_the_oldest_idle_one():
    me = crowded_out()
    bring(me, IDLE[0], 0)
    me.connect("good")
    offer(me, "good", 1)
    me.wait(1)
    assert me.sent(Graft) == [("good", Graft(TOPIC, [id_of(1)]))]
    bring(me, "good", 1)
    assert me.sent(Join) == [("good", Join(TOPIC, at("me"), 0))]
    assert not me.sent(Disconnect)
    me.hear("good", Neighbor(TOPIC, Intent.ACCEPT, WELL_LINKED))
    me.wait(120)
    assert me.eager == {*IDLE, "good"} - {IDLE[1]}


def test_a_message_that_nobody_asked_for_wins_no_place():
    me = crowded_out()
    me.connect("pushy")
    bring(me, "pushy", 1)
    me.hear("pushy", Neighbor(TOPIC, Intent.ACCEPT, ()))
    assert me.eager == set(IDLE)


@pytest.mark.parametrize("dialled", [True, False])
def test_at_the_limit_only_a_peer_that_we_dialled_can_join_and_it_is_not_shed(dialled):
    me = crowded_out()
    dial(me, "new") if dialled else me.connect("new")
    me.hear("new", Join(TOPIC, at("new"), 0))
    me.hear("new", Neighbor(TOPIC, Intent.UPDATE, WELL_LINKED))
    me.wait(120)
    assert me.eager == ({*IDLE[1:], "new"} if dialled else set(IDLE))


def test_relaying_keeps_no_more_than_random_links_in_a_crowded_view():
    me, busy = ScriptedRouter(), names(6, "busy")
    me.befriend(*IDLE, their_peers=(), rtt=0.09)
    me.wait(0.2)
    me.befriend(*busy)
    for number, peer in enumerate(busy):
        me.wait(0.01)
        bring(me, peer, number)
    me.wait(120)
    assert me.eager == {*IDLE, *busy[2:]}


def test_an_outsider_does_not_delay_a_repair_by_a_neighbour():
    me = crowded_out()
    me.connect("outsider")
    offer(me, "outsider", 1)
    me.hear(IDLE[0], IHave(TOPIC, [(id_of(1), 9)]))
    me.wait(0.2)
    assert [peer for peer, _ in me.sent(Graft)] == [IDLE[0]]
