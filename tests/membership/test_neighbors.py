"""One node and scripted peers: how links are made, refused and dropped."""

import pytest

from ebt_node.membership.effects import Dial, NeighborDown, NeighborUp, Release
from ebt_node.netproto.episub.frames import (
    Disconnect,
    ForwardJoin,
    GetNodes,
    Intent,
    Join,
    Leave,
    Neighbor,
    Nodes,
    Ping,
)
from tests.support.episub import TOPIC, WELL_LINKED, ScriptedMember, at

SEVEN = "abcdefg"


def full(**settings):
    """Three near neighbours, a to c, and four far ones."""
    me = ScriptedMember(**settings)
    me.befriend(*"abc", rtt=0.1)
    me.befriend(*"defg", rtt=0.3)
    me.wait(1.5)
    me.clear()
    return me


def request(me, peer, rtt, peers=WELL_LINKED):
    me.connect(peer, rtt=rtt)
    me.hear(peer, Neighbor(TOPIC, Intent.REQUEST, peers))
    me.wait(rtt)


def with_intent(me, intent):
    return [peer for peer, frame in me.sent(Neighbor) if frame.intent is intent]


def test_a_joiner_asks_its_seed_for_nodes_and_sends_join_to_four():
    me = ScriptedMember(topic=None)
    me.join(seeds=[at("seed")])
    assert me.effects(Dial) == [Dial(*at("seed"))]
    me.connect("seed", topics=())
    assert ("seed", GetNodes(TOPIC, ("me",), 6, at("me").address)) in me.sent(GetNodes)
    me.hear("seed", Nodes(TOPIC, tuple(map(at, SEVEN))))
    dialled = [dial.peer for dial in me.effects(Dial)]
    assert len(set(dialled)) == 4
    for peer in dialled:
        me.connect(peer)
    assert me.sent(Join) == [(peer, Join(TOPIC, at("me"), 6)) for peer in dialled]


@pytest.mark.parametrize(("nat", "ttls"), [(False, [6, 0]), (True, [0, 0])])
def test_an_unanswered_join_is_tried_again_until_it_needs_no_dial(nat, ttls):
    me = ScriptedMember(nat=nat)
    me.connect("a")
    me.wait(11)
    assert [join.ttl for _, join in me.sent(Join)][:2] == ttls


def test_a_join_is_accepted_once_the_joiner_has_been_dialled():
    me = ScriptedMember()
    me.befriend("a")
    me.hear("a", Join(TOPIC, at("new"), 3))
    assert me.effects(Dial) == [Dial(*at("new"))]
    assert me.active == {"a"}
    me.connect("new")
    assert me.effects(NeighborUp) == [NeighborUp(TOPIC, "new")]
    assert with_intent(me, Intent.ACCEPT) == ["new"]
    assert me.sent(ForwardJoin) == [("a", ForwardJoin(TOPIC, at("new"), 3))]


def test_a_full_node_passes_a_join_on_with_its_ttl_capped_and_lowered():
    me = full()
    me.hear("a", Join(TOPIC, at("new"), 30))
    [(peer, join)] = me.sent(Join)
    assert peer in "bcdefg" and join == Join(TOPIC, at("new"), 5)
    assert not me.effects(Dial)


def test_a_join_at_its_last_hop_is_accepted_even_by_a_full_node():
    me = full()
    me.connect("new", nat=True)
    me.hear("new", Join(TOPIC, at("new"), 0))
    assert me.active == {*SEVEN, "new"}
    assert not me.sent(ForwardJoin), "nobody else could dial it"


@pytest.mark.parametrize(("ttl", "passed_on"), [(2, [1]), (0, [])])
def test_the_join_of_a_node_that_cannot_be_dialled_walks_on_while_it_may(ttl, passed_on):
    me = ScriptedMember()
    me.befriend("a", "b")
    me.hear("a", Join(TOPIC, at("hidden"), ttl))
    me.lose("hidden")
    assert [join.ttl for _, join in me.sent(Join)] == passed_on


def test_a_joiner_that_died_on_the_way_becomes_no_neighbour_and_evicts_none():
    me = full()
    me.hear("a", Join(TOPIC, at("dead"), 0))
    me.hear("b", ForwardJoin(TOPIC, at("dead"), 0))
    me.wait(60)
    assert me.active == set(SEVEN)
    assert not me.effects(NeighborUp | NeighborDown)
    assert "dead" not in me.passive


@pytest.mark.parametrize(("ttl", "passed_on"), [(2, [("b", 1)]), (0, [])])
def test_forward_join_fills_passive_views_along_its_walk(ttl, passed_on):
    me = ScriptedMember()
    me.befriend("a", "b")
    me.hear("a", ForwardJoin(TOPIC, at("new"), ttl))
    assert me.passive == {"new"}
    assert [(peer, frame.ttl) for peer, frame in me.sent(ForwardJoin)] == passed_on


def test_only_a_neighbour_may_speak_for_other_nodes():
    me = ScriptedMember()
    me.befriend("a")
    me.hear("a", ForwardJoin(TOPIC, at("known"), 0))
    me.connect("stranger", topics=())
    me.clear()
    me.hear("stranger", Join(TOPIC, at("x"), 0))
    me.hear("stranger", ForwardJoin(TOPIC, at("y"), 3))
    me.hear("stranger", Leave(TOPIC, "known", 1))
    assert (me.log, me.frames, me.passive) == ([], [], {"known"})


def test_a_request_is_granted_while_there_is_room():
    me = ScriptedMember()
    request(me, "a", rtt=0.5)
    assert me.active == {"a"}


def test_a_full_node_grants_the_request_of_a_peer_with_too_few_links():
    me = full()
    request(me, "lonely", rtt=0.5, peers=("x", "y", "z"))
    assert me.active == {*SEVEN, "lonely"}


@pytest.mark.parametrize(("rtt", "granted"), [(0.049, True), (0.051, False)])
def test_a_peer_twice_as_close_displaces_a_near_neighbour(rtt, granted):
    me = full()
    request(me, "new", rtt)
    [(dropped, _)] = me.sent(Disconnect)
    assert dropped in ("abc" if granted else ["new"])
    assert me.active == {*SEVEN, "new"} - {dropped}


def test_a_near_neighbour_that_needs_its_link_is_not_displaced():
    me = full()
    for peer in "abc":
        me.hear(peer, Neighbor(TOPIC, Intent.UPDATE, ("me", "x", "y", "z")))
    request(me, "new", rtt=0.01)
    assert me.active == set(SEVEN)


def test_a_probe_that_finds_a_closer_peer_swaps_it_in():
    me = full()
    me.connect("close", rtt=0.02)
    me.connect("far", rtt=0.2)
    me.wait(3)
    assert with_intent(me, Intent.REQUEST) == ["close"]
    me.hear("close", Neighbor(TOPIC, Intent.ACCEPT, WELL_LINKED))
    assert len(me.active) == 7 and me.active >= {"close", *"defg"}


def test_an_oversized_view_drops_a_far_neighbour_that_another_one_is_linked_to():
    me = full()
    me.befriend("h", rtt=0.3)
    me.hear("e", Neighbor(TOPIC, Intent.UPDATE, (*WELL_LINKED[:-1], "a")))
    me.wait(3)
    assert me.sent(Disconnect) == [("e", Disconnect(TOPIC))]
    assert "e" in me.passive


def test_an_oversized_view_stays_so_if_every_neighbour_needs_its_link():
    me = ScriptedMember()
    me.befriend(*"abcdefghi", their_peers=("me", "x", "y", "z"))
    me.wait(60)
    assert len(me.active) == 9


def test_the_active_view_never_passes_its_limit():
    me = full(max_active=8)
    for peer in "hij":
        request(me, peer, rtt=0.01, peers=())
        me.hear(peer, Join(TOPIC, at(peer), 0))
        me.hear(peer, Neighbor(TOPIC, Intent.ACCEPT, ()))
    assert me.active == {*SEVEN, "h"}


def test_a_lost_neighbour_is_replaced_at_once_and_past_dead_candidates():
    me = full()
    for peer in "xy":
        me.hear("a", ForwardJoin(TOPIC, at(peer), 0))
    me.lose("g")
    [first] = me.effects(Dial)
    me.lose(first.peer)
    [second] = me.effects(Dial)
    me.connect(second.peer)
    assert with_intent(me, Intent.REQUEST) == [second.peer]
    assert me.passive == {"x", "y"} - {first.peer}


def test_a_link_that_only_the_peer_believes_in_is_denied():
    me = full()
    me.connect("confused")
    me.hear("confused", Neighbor(TOPIC, Intent.UPDATE, WELL_LINKED))
    assert me.sent(Disconnect) == [("confused", Disconnect(TOPIC))]


def test_a_neighbour_that_reconnects_starts_afresh():
    me = full()
    me.connect("a")
    assert me.effects(NeighborDown) == [NeighborDown(TOPIC, "a")]


def test_a_silent_neighbour_is_dropped_and_counts_again_once_it_speaks():
    me = full()
    del me.rtts["g"]
    me.wait(70)
    assert me.active == set("abcdef")
    assert "g" not in me.node.subscribers(TOPIC)
    me.clear()
    me.hear("g", Ping(1))
    assert [(peer, type(frame).__name__) for peer, frame in me.frames] == [
        ("g", "GetTopics"),
        ("g", "Pong"),
    ]


def test_leaving_tells_the_neighbours_and_leaves_nothing_running():
    me = full()
    me.node.leave(TOPIC, me.now)
    me.wait(10)
    me.collect()
    assert me.sent(Leave) == [(peer, Leave(TOPIC, "me", 1)) for peer in SEVEN]
    assert len(me.effects(NeighborDown)) == 7
    assert not me.effects(Release), "the peers opened these connections"
    assert me.node.next_deadline() is None


def test_a_leave_spreads_while_it_finds_the_leaver_in_a_view():
    me = ScriptedMember()
    me.befriend("a", "b", "c")
    me.hear("a", ForwardJoin(TOPIC, at("x"), 0))
    me.hear("a", Leave(TOPIC, "x", 0))
    me.hear("b", Leave(TOPIC, "x", 0))
    assert me.sent(Leave) == [(peer, Leave(TOPIC, "x", 0)) for peer in "bc"]
    me.hear("a", Leave(TOPIC, "b", 0))
    me.hear("c", Leave(TOPIC, "c", 0))
    assert (me.active, me.passive) == ({"a", "b"}, set())


def test_a_node_outside_a_topic_answers_its_frames_with_leave():
    me = ScriptedMember(topic=None)
    me.connect("a")
    for frame in (Join(TOPIC, at("a"), 0), Leave(TOPIC, "a", 0), Disconnect(TOPIC)):
        me.hear("a", frame)
    assert me.sent(Leave) == [("a", Leave(TOPIC, "me", 0))]
