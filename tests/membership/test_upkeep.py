"""One node and scripted peers: shuffles, searches, connections and limits."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebt_node.errors import InvalidInputError
from ebt_node.membership.connection_pool import MAX_DIALS_PER_SECOND
from ebt_node.membership.effects import Dial, Release
from ebt_node.membership.protocol import MAX_SEEDS, MAX_TOPICS, Membership
from ebt_node.membership.settings import MembershipSettings
from ebt_node.membership.timers import Timers
from ebt_node.netproto.episub.frames import (
    Contact,
    ForwardJoin,
    GetNodes,
    GetTopics,
    Join,
    Nodes,
    Shuffle,
    ShuffleReply,
    Topics,
)
from tests.support.episub import TOPIC, ScriptedMember, at


def knowing(passive, **settings):
    """A node with the neighbours a to g, which neither probes nor lacks links."""
    me = ScriptedMember(random_links=7, near_links=0, probes=0, **settings)
    me.befriend(*"abcdefg")
    for peer in passive:
        me.hear("a", ForwardJoin(TOPIC, at(peer), 0))
    me.clear()
    return me


def peers_of(contacts):
    return {contact.peer for contact in contacts}


def test_a_shuffle_offers_both_views_and_its_reply_replaces_what_was_offered():
    me = knowing("pqrstu", passive_size=6)
    me.wait(1.3)
    [(_, shuffle)] = me.sent(Shuffle)
    offered = peers_of(shuffle.contacts)
    assert (shuffle.origin, shuffle.ttl) == (at("me"), 3)
    assert (len(offered & me.active), len(offered & me.passive)) == (3, 4)
    me.hear("a", ShuffleReply(TOPIC, tuple(map(at, "1234"))))
    assert me.passive == {*"pqrstu1234"} - offered
    me.hear("a", ShuffleReply(TOPIC, (at("unasked"),)))
    assert "unasked" not in me.passive


def test_a_shuffle_walks_on_and_its_last_node_answers_the_origin():
    me = knowing("pqr")
    me.hear("a", Shuffle(TOPIC, at("origin"), (at("x"),), 1))
    [(peer, onward)] = me.sent(Shuffle)
    assert peer != "a" and onward.ttl == 0 and me.passive == set("pqr")
    me.hear("a", onward)
    me.connect("origin")
    [(peer, reply)] = me.sent(ShuffleReply)
    assert peer == "origin" and len(peers_of(reply.contacts) & set("pqr")) == 2
    assert me.passive == {*"pqr", "origin", "x"}


def test_a_shuffle_whose_origin_is_out_of_reach_changes_nothing():
    me = knowing("pqr")
    me.hear("a", Shuffle(TOPIC, Contact("hidden", None), (at("x"),), 0))
    assert me.passive == set("pqr")


def test_unanswered_shuffles_shorten_their_walk_until_a_neighbour_answers():
    me = knowing("")
    me.wait(7)
    assert [shuffle.ttl for _, shuffle in me.sent(Shuffle)][:3] == [3, 1, 0]


def test_no_one_frame_can_flush_the_passive_view():
    known = [f"known{number}" for number in range(42)]
    flood = tuple(at(f"sybil{number}") for number in range(200))
    me = knowing(known)
    me.hear("a", Nodes(TOPIC, flood))
    assert me.passive == set(known)
    me.hear("a", Shuffle(TOPIC, at("a"), flood, 0))
    assert len(me.passive - set(known)) == 7


def test_probes_clear_out_the_dead_and_those_that_left():
    me = ScriptedMember()
    me.befriend(*"abcdefg")
    for peer in ("dead", "left", "alive"):
        me.hear("a", ForwardJoin(TOPIC, at(peer), 0))
    me.wait(1.3)
    me.lose("dead")
    me.connect("left", topics=())
    me.connect("alive")
    me.wait(0.2)
    assert me.passive == {"alive"}


def test_get_topics_and_get_nodes_are_answered():
    me = knowing("pq")
    me.connect("asker", topics=())
    me.clear()
    me.hear("asker", GetTopics())
    me.hear("asker", GetNodes(TOPIC, ("asker",), 6))
    assert me.sent(Topics) == [("asker", Topics(at("me").address, (TOPIC,)))]
    [(peer, nodes)] = me.sent(Nodes)
    assert peer == "asker" and peers_of(nodes.contacts) == {"me", *"abcdefgpq"}


def test_a_node_outside_a_topic_introduces_seekers_to_each_other_for_a_while():
    me = ScriptedMember(topic=None)
    for peer in "ab":
        me.connect(peer, topics=())
    me.hear("a", GetNodes(TOPIC, ("first", "a"), 2, at("first").address))
    assert me.sent(GetNodes) == [("b", GetNodes(TOPIC, ("first", "a", "me"), 1, at("first")[1]))]
    second = GetNodes(TOPIC, ("second", "b"), 0)
    me.hear("b", second)
    assert me.sent(Nodes) == [("b", Nodes(TOPIC, (at("first"),), ("second",)))]
    me.wait(91)
    me.hear("b", second)
    assert not me.sent(Nodes) and me.node.next_deadline() is None


@pytest.mark.parametrize("path", [(), ("someone else",), ("me", "a")])
def test_a_search_with_a_false_path_is_dropped(path):
    me = knowing("")
    me.hear("a", GetNodes(TOPIC, path, 6))
    assert not me.frames


def test_a_connection_is_released_only_if_it_was_dialled_or_claimed():
    me = knowing("")
    for peer in ("claimed", "theirs"):
        me.connect(peer, topics=())
    assert me.node.claim("claimed", me.now) and me.node.claim("a", me.now)
    me.hear("a", Shuffle(TOPIC, at("dialled"), (), 0))
    me.connect("dialled")
    me.wait(120)
    assert {release.peer for release in me.effects(Release)} == {"claimed", "dialled"}
    assert not me.node.claim("unknown", me.now)


def test_a_dial_that_is_never_answered_is_given_up():
    me = knowing("")
    me.hear("a", Shuffle(TOPIC, at("slow"), (), 0))
    me.wait(10)
    assert me.effects(Release) == [Release("slow")] and not me.passive


def test_a_neighbour_can_cause_only_so_many_dials_a_second():
    me = knowing("")
    for _ in range(2):
        for number in range(500):
            me.hear("a", Join(TOPIC, at(f"victim{number}"), 0))
            me.lose(f"victim{number}")
        assert len(me.effects(Dial)) == MAX_DIALS_PER_SECOND
        me.wait(1)


def test_a_peer_counts_in_only_so_many_topics():
    me = ScriptedMember(topic=None)
    me.connect("a", topics=tuple(map(str, range(MAX_TOPICS + 1))))
    assert me.node.subscribers(str(MAX_TOPICS - 1)) == ["a"]
    assert me.node.subscribers(str(MAX_TOPICS)) == []


def test_too_many_topics_or_seeds_and_a_long_address_are_refused():
    me = ScriptedMember(topic=None)
    with pytest.raises(InvalidInputError, match=str(MAX_SEEDS)):
        me.join(seeds=[at(f"seed{number}") for number in range(MAX_SEEDS + 1)])
    for number in range(MAX_TOPICS):
        me.join(str(number))
    with pytest.raises(InvalidInputError, match=f"{MAX_TOPICS} topics"):
        me.join("one more")
    with pytest.raises(InvalidInputError, match="address has 385 bytes"):
        Membership(Contact("me", "a" * 385), Random(1))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"random_links": 0}, "random_links"),
        ({"max_active": 6}, "near_links.*max_active"),
        ({"probes": 0}, "near_links.*probes"),
        ({"passive_size": 3}, "shuffle_passive.*passive_size"),
        ({"min_interval": 31}, "min_interval.*max_interval"),
        ({"visit_ttl": 29}, "max_interval.*visit_ttl"),
        ({"near_factor": 0.5}, "near_factor"),
        ({"timeout": float("nan")}, "timeout"),
        ({"join_ttl": 33}, "join_ttl"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, named):
    with pytest.raises(InvalidInputError, match=named):
        MembershipSettings(**settings)


@given(st.lists(st.tuples(st.sampled_from("scd"), st.integers(0, 4), st.integers(0, 9))))
def test_timers_agree_with_a_plain_table(steps):
    timers, table = Timers(), {}
    for action, key, time in steps:
        if action == "s":
            timers.wake_by(key, time)
            table[key] = min(time, table.get(key, time))
        elif action == "c":
            timers.cancel(key)
            table.pop(key, None)
        else:
            assert sorted(timers.due(time)) == sorted(k for k in table if table[k] <= time)
            table = {key: deadline for key, deadline in table.items() if deadline > time}
        assert timers.earliest == min(table.values(), default=float("inf"))
