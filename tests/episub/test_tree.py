"""One router and scripted neighbours: each broadcast frame by itself."""

import gc
from types import FunctionType, ModuleType

import pytest

from ebt_node.broadcast.episub import cache, tree
from ebt_node.broadcast.episub.router import DialAddress
from ebt_node.broadcast.episub.settings import EpisubSettings
from ebt_node.broadcast.intake import Verdict
from ebt_node.broadcast.router import Hangup, Validate
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.episub.codec import decode_frame, encode_frame
from ebt_node.netproto.episub.frames import MAX_HOPS, CatchUp, Gossip, Graft, IHave, Prune
from tests.support.episub import TOPIC, ScriptedRouter, at, id_of, message


def router(eager="ab", lazy="cd", **settings):
    me = ScriptedRouter(**settings)
    me.befriend(*eager, *lazy)
    for peer in lazy:
        me.hear(peer, Prune(TOPIC))
    return me


def gossip(*numbers, hops=1):
    return Gossip(TOPIC, [message(number) for number in numbers], hops)


def ihave(*numbers, hops=1):
    return IHave(TOPIC, [(id_of(number), hops) for number in numbers])


def graft(*numbers):
    return Graft(TOPIC, [id_of(number) for number in numbers])


def judge(me, verdict):
    arrivals = [one for effect in me.effects(Validate) for one in effect.arrivals]
    me.node.validated([(arrival, verdict) for arrival in arrivals], me.now)
    me.collect()


def test_a_new_neighbour_is_eager_until_it_prunes():
    me = router()
    assert (me.eager, me.lazy) == ({"a", "b"}, {"c", "d"})


def test_own_messages_are_pushed_at_once_and_announced_in_one_batch():
    me = router()
    me.publish(message(1))
    me.publish(message(2))
    assert me.sent(Gossip) == [(peer, gossip(n)) for n in (1, 2) for peer in "ab"]
    assert me.delivered() == [message(1), message(2)]
    assert not me.sent(IHave)
    me.wait(0.1)
    assert me.sent(IHave) == [("c", ihave(1, 2)), ("d", ihave(1, 2))]


def test_gossip_goes_on_with_one_more_hop_and_makes_its_link_eager():
    me = router()
    me.hear("c", gossip(1, 2, hops=3))
    me.wait(0.1)
    assert me.sent(Gossip) == [("a", gossip(1, 2, hops=4)), ("b", gossip(1, 2, hops=4))]
    assert me.sent(IHave) == [("d", ihave(1, 2, hops=4))]
    assert "c" in me.eager


def test_hops_stop_at_their_limit():
    me = router()
    me.hear("a", gossip(1, hops=MAX_HOPS))
    assert me.sent(Gossip) == [("b", gossip(1, hops=MAX_HOPS))]


def test_a_duplicate_prunes_its_link_and_is_not_delivered():
    me = router()
    me.hear("a", gossip(1))
    me.hear("b", gossip(1))
    assert me.sent(Prune) == [("b", Prune(TOPIC))]
    assert (me.eager, me.delivered()) == ({"a"}, [message(1)])


def test_a_link_that_turns_eager_before_the_tick_still_hears_of_the_message():
    me = router()
    me.publish(message(1))
    me.hear("c", graft())
    me.wait(0.1)
    assert ("c", ihave(1)) in me.sent(IHave)


def test_missing_messages_are_grafted_together_on_the_second_tick():
    me = router()
    me.hear("c", ihave(1, 2))
    me.hear("c", ihave(3))
    me.wait(0.1)
    assert not me.sent(Graft)
    me.wait(0.1)
    assert me.sent(Graft) == [("c", graft(1, 2, 3))]
    assert "c" in me.eager


def test_a_message_that_comes_in_time_needs_no_graft():
    me = router()
    me.hear("c", ihave(1))
    me.hear("a", gossip(1))
    me.wait(5)
    assert not me.sent(Graft)


def test_announcers_are_asked_in_turn_nearest_first_until_the_message_counts_as_lost():
    me = router()
    me.hear("c", ihave(1, hops=5))
    me.hear("d", ihave(1, hops=2))
    me.wait(0.3)
    me.hear("d", ihave(1, hops=0))
    me.wait(10)
    assert "".join(peer for peer, _ in me.sent(Graft)) == "dcdcdc"


def test_a_late_announcement_starts_the_graft_timer_again():
    me = router()
    me.hear("c", ihave(1))
    me.wait(60)
    me.clear()
    me.hear("d", ihave(1))
    me.wait(0.2)
    assert me.sent(Graft) == [("d", graft(1))]
    me.hear("d", gossip(1))
    assert me.delivered() == [message(1)]


def test_an_announcer_that_has_gone_is_not_asked():
    me = router()
    me.hear("c", ihave(1))
    me.hear("d", ihave(1))
    me.lose("c")
    me.wait(0.2)
    assert me.sent(Graft) == [("d", graft(1))]


def test_a_graft_makes_the_link_eager_and_is_answered_a_few_times_only():
    me = router()
    me.hear("a", gossip(1, hops=2))
    me.clear()
    for _ in range(10):
        me.hear("c", graft(1, 99))
    assert me.sent(Gossip) == [("c", gossip(1, hops=3))] * 3
    assert "c" in me.eager


@pytest.mark.parametrize("announced_first", [True, False])
def test_a_shorter_path_swaps_the_links_on_our_side_too(announced_first):
    me = router(eager="b", lazy="a")
    events = [("a", ihave(1, hops=1)), ("b", gossip(1, hops=10))]
    for peer, frame in events if announced_first else reversed(events):
        me.hear(peer, frame)
    me.wait(1)
    assert (me.sent(Graft), me.sent(Prune)) == ([("a", Graft(TOPIC))], [("b", Prune(TOPIC))])
    assert (me.eager, me.lazy) == ({"a"}, {"b"})
    me.publish(message(2))
    assert me.sent(Gossip) == [("a", gossip(2))]


def test_a_shorter_path_that_is_slower_is_left_alone():
    me = router(eager="b", lazy="a")
    me.hear("b", gossip(1, hops=10))
    me.wait(0.11)
    me.hear("a", ihave(1, hops=1))
    assert me.eager == {"b"}


@pytest.mark.parametrize(("hops", "eager"), [(4, {"b"}), (5, {"a"})])
def test_a_path_must_be_shorter_by_more_than_the_threshold(hops, eager):
    me = router(eager="b", lazy="a", hop_threshold=3)
    me.hear("a", ihave(1, hops=1))
    me.hear("b", gossip(1, hops=hops))
    assert me.eager == eager


@pytest.mark.parametrize(
    ("eager_repair", "lost", "grafted"), [(True, "a", "cd"), (True, "c", ""), (False, "a", "")]
)
def test_eager_repair_grafts_the_lazy_links_when_an_eager_one_is_lost(eager_repair, lost, grafted):
    me = router(eager_repair=eager_repair)
    me.lose(lost)
    assert me.sent(Graft) == [(peer, Graft(TOPIC)) for peer in grafted]
    assert me.eager == {"a", "b", *grafted} - {lost}


def test_a_new_neighbour_may_ask_once_what_it_missed():
    me = router()
    for number in (1, 2, 3):
        me.publish(message(number))
        me.wait(1)
    me.befriend("new")
    me.hear("new", CatchUp(TOPIC, 2500))
    me.hear("new", CatchUp(TOPIC, 9000))
    assert me.sent(IHave) == [("new", ihave(2, 3))]


def test_a_stranger_can_send_but_never_enters_the_tree():
    me = router()
    me.connect("stranger", topics=())
    for frame in (gossip(1), gossip(1), graft(), Prune(TOPIC), ihave(2)):
        me.hear("stranger", frame)
    me.wait(1.1)
    assert me.delivered() == [message(1)]
    assert me.sent(Graft) == [("stranger", graft(2))]
    assert "stranger" not in me.eager | me.lazy


def test_frames_that_make_no_sense_are_ignored():
    me = router(max_data_bytes=10)
    me.hear("unconnected", gossip(1))
    me.hear("a", Gossip("other", [message(2, "other")], 1))
    me.hear("a", Gossip(TOPIC, [message(3, "other"), message(4, data=bytes(11))], 1))
    for frame in (IHave("other", [(b"id", 1)]), Graft("other", [b"id"]), CatchUp("other", 9)):
        me.hear("a", frame)
    me.wait(0.5)
    assert not me.delivered()
    assert not me.sent(Gossip | IHave | Graft | Prune)


def test_an_oversized_message_of_our_own_refuses_the_whole_batch():
    me = router(max_data_bytes=10)
    with pytest.raises(InvalidInputError, match="limit is 10"):
        me.publish(message(1), message(2, data=bytes(11)))
    me.publish(message(1, data=bytes(10)))
    assert me.delivered() == [message(1, data=bytes(10))]


def test_a_message_is_not_announced_or_served_until_it_is_accepted():
    me = router(validate=True)
    me.hear("a", gossip(1))
    me.wait(3)
    me.hear("c", graft(1))
    judge(me, Verdict.REJECT)
    me.hear("d", graft(1))
    me.wait(3)
    assert not me.delivered() and not me.sent(Gossip | IHave)


def test_a_copy_that_came_during_validation_prunes_its_link_afterwards():
    me = router(validate=True)
    me.hear("a", gossip(1))
    me.hear("b", gossip(1))
    assert not me.sent(Prune)
    judge(me, Verdict.ACCEPT)
    assert (me.delivered(), me.eager) == ([message(1)], {"a"})


def test_a_forgery_does_not_shut_out_the_announced_original():
    me = router(validate=True)
    me.hear("a", Gossip(TOPIC, [message(1, data=b"forged")], 1))
    me.hear("c", ihave(1))
    me.wait(3)
    assert not me.sent(Graft)
    judge(me, Verdict.FORGED)
    me.wait(0.4)
    assert me.sent(Graft) == [("c", graft(1))]
    me.hear("c", gossip(1))
    judge(me, Verdict.ACCEPT)
    assert me.delivered() == [message(1)]


def test_a_burst_is_announced_in_frames_within_the_limit():
    me = router(lazy="c")
    for number in range(500):
        me.publish(message(number))
    me.wait(0.1)
    parts = [part for _, frame in me.sent(IHave) for part in encode_frame(frame, 1024)]
    assert max(map(len, parts)) <= 1024
    heard = [id for part in parts for id, _ in decode_frame(part).summaries]
    assert heard == [id_of(number) for number in range(500)]


def bytes_held(root):
    """Every bytes object that can be reached from an object."""
    seen, pending = {}, [root]
    while pending:
        one = pending.pop()
        if id(one) not in seen and not isinstance(one, type | FunctionType | ModuleType):
            seen[id(one)] = one
            pending += gc.get_referents(one)
    return {one for one in seen.values() if isinstance(one, bytes)}


def test_every_table_of_messages_empties_with_time():
    me = router()
    for number in range(0, 10_000, 100):
        me.hear("c", ihave(number, -number % 7 + 20_000))
        me.hear("a", gossip(*range(number, number + 100)))
        me.hear("d", graft(number))
        me.wait(0.05)
    assert len(me.delivered()) == 10_000
    ids = {id_of(number) for number in range(30_000)}
    assert len(ids & bytes_held(me.node)) > 10_000
    me.wait(126)
    assert not ids & bytes_held(me.node)


def test_one_peer_cannot_fill_the_table_of_missing_messages(monkeypatch):
    monkeypatch.setattr(tree, "MAX_MISSING_PER_PEER", 5)
    me = router()
    me.hear("c", ihave(*range(100)))
    me.hear("d", ihave(200))
    me.wait(0.2)
    assert me.sent(Graft) == [("c", graft(*range(5))), ("d", graft(200))]


def test_the_cache_drops_its_oldest_messages_past_its_size(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHED_BYTES", 2 * message(1).size)
    me = router()
    me.publish(message(1), message(2), message(3))
    me.clear()
    me.hear("c", graft(1, 2, 3))
    assert me.sent(Gossip) == [("c", gossip(2, 3))]


def test_a_dial_names_its_address_and_an_unused_connection_is_hung_up():
    me = ScriptedRouter(subscribe=False)
    me.node.subscribe(TOPIC, 0, [at("seed")])
    me.collect()
    assert me.effects(DialAddress) == [DialAddress(*at("seed"))]
    me.connect("seed", topics=())
    me.node.unsubscribe(TOPIC, 0)
    me.wait(10)
    assert me.effects(Hangup) == [Hangup("seed")]
    assert me.node.next_deadline() is None


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"cache_ttl": 200}, "cache_ttl.*seen_ttl"),
        ({"tick": 10}, "cache_ttl.*tick"),
        ({"tick": 0}, "tick"),
        ({"tick": float("nan")}, "tick"),
        ({"graft_ticks": 0}, "graft_ticks"),
        ({"retry_ticks": 0}, "retry_ticks"),
        ({"max_data_bytes": 2**30}, "max_data_bytes"),
    ],
)
def test_bad_settings_are_refused_by_name(settings, named):
    with pytest.raises(InvalidInputError, match=named):
        EpisubSettings(**settings)
