"""One topic's upkeep does not go through the others."""

from random import Random

from ebt_node.broadcast.episub.cache import Cache, Cached
from ebt_node.broadcast.gossipsub.mesh import Mesh
from ebt_node.broadcast.gossipsub.router import Gossipsub
from ebt_node.membership.neighbors import Neighbors
from ebt_node.membership.overlay import Overlay
from ebt_node.netproto.episub.frames import GetTopics, Intent, Neighbor
from tests.support.counting import calls_to
from tests.support.episub import WELL_LINKED, ScriptedMember, id_of, message

TOPICS = tuple(f"topic-{number}" for number in range(40))


def member_of_all():
    """In each topic "ann" is a neighbour, and "bob" is in the passive view."""
    me = ScriptedMember()
    for topic in TOPICS:
        me.node.join(topic, me.now)
    for peer in ("ann", "bob"):
        me.connect(peer, TOPICS)
    for topic in TOPICS:
        me.hear("ann", Neighbor(topic, Intent.ACCEPT, WELL_LINKED))
    me.wait(120)
    me.clear()
    return me


def test_a_round_trip_goes_only_to_the_topics_that_asked_for_it(monkeypatch):
    me = member_of_all()
    rounds = calls_to(monkeypatch, Overlay, "round")
    samples = calls_to(monkeypatch, Neighbors, "measured")
    me.wait(120)
    assert len(TOPICS) < len(rounds) <= len(samples) <= 3 * len(rounds)


def test_one_list_of_a_peers_topics_serves_the_probes_of_all():
    me = member_of_all()
    me.wait(120)
    assert 3 <= len(me.sent(GetTopics)) <= 8


def test_the_rounds_of_many_topics_share_wake_ups_and_keep_their_pace(monkeypatch):
    me = member_of_all()
    rounds, times = calls_to(monkeypatch, Overlay, "round"), set()
    while me.now < 420:
        before = len(rounds)
        me.wait(me.node.next_deadline() - me.now)
        times.update([me.now] * (len(rounds) - before))
    assert 9 * len(TOPICS) <= len(rounds) <= 12 * len(TOPICS)
    assert len(times) <= 300 / 2 + 1


def test_the_cache_keeps_each_topics_messages_apart():
    cache = Cache(ttl=10)
    for number in range(6):
        cache.add(Cached(id_of(number), message(number, TOPICS[number % 2]), 0, None, number))
    cache.expire(11)
    assert [entry.time for entry in cache.since(TOPICS[0], 0, 9)] == [2, 4]
    cache.expire(20)
    assert not cache._by_topic


def test_a_heartbeat_passes_over_the_topics_that_have_no_link(monkeypatch):
    router, upkeep = Gossipsub(Random(1)), calls_to(monkeypatch, Mesh, "_maintain")
    for topic in TOPICS:
        router.subscribe(topic, 0)
    for _ in range(10):
        router.handle_timer(router.next_deadline())
    assert upkeep == []
