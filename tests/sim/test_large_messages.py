"""Topics on lines of limited bandwidth."""

import pytest

from ebt_node.netproto.episub.frames import Gossip, Graft, IHave, Prune
from ebt_node.node.pubsub import wires
from ebt_node.sim import routing
from ebt_node.sim.scenarios import run
from tests.support.episub import TOPIC, ScriptedRouter, id_of, message

MIB = 1 << 20
PAIR = {"router": "floodsub", "nodes": 2, "sources": 1, "min_latency": 0.1, "max_latency": 0.1}


def test_a_message_takes_its_bytes_and_its_time_and_the_warm_up_is_left_out():
    results = run("broadcast", size=500_000, bandwidth=100_000, warmup=2, delay=6, **PAIR)
    assert results["bytes"] == pytest.approx(10 * 500_000, rel=0.001)
    assert results["latency_ms"]["p50"] == pytest.approx(5100, abs=25)


def test_idontwant_saves_bytes_and_a_tree_saves_more():
    load = {"nodes": 30, "size": 65_536, "bandwidth": 1_250_000, "sources": 1, "warmup": 3}
    routers = [{"set": f"version={version}"} for version in ("1.0", "1.1", "1.2")]
    runs = [
        run("broadcast", messages=3, delay=2, linger=3, **load, **router)
        for router in [*routers, {"router": "episub"}]
    ]
    assert [results["reliability"] for results in runs] == [1] * 4
    first, hardened, idontwant, episub = (results["bytes"] for results in runs)
    assert episub < 0.6 * idontwant and idontwant < 0.85 * min(first, hardened)


def test_a_full_queue_drops_messages_where_the_live_node_would():
    assert routing.MAX_QUEUED_BYTES == wires.MAX_QUEUED_BYTES
    results = run("broadcast", size=MIB, bandwidth=100 * MIB, messages=20, delay=0, **PAIR)
    assert results["sent"]["publish"] == results["delivered"] - 20 == 16


@pytest.mark.parametrize(
    ("scenario", "load"),
    [
        ("burst", {"rounds": 1, "size": 2000}),
        ("sybil", {"versions": "1.1", "sybils": 1, "messages": 2, "linger": 3, "size": 2000}),
    ],
)
def test_narrow_lines_slow_the_other_scenarios_too(scenario, load):
    runs = [run(scenario, nodes=5, bandwidth=rate, **load) for rate in (None, 20_000)]
    wide, narrow = (one.get("versions", {}).get("1.1", one)["latency_ms"]["p50"] for one in runs)
    assert narrow > wide + 1000 * 2000 / 20_000


def test_a_swarm_forms_only_as_fast_as_its_lines_allow():
    runs = [run("membership", nodes=8, settle=0, seconds=0, bandwidth=rate) for rate in (None, 20)]
    assert [results["after"]["components"] for results in runs] == [1, 8]


@pytest.mark.parametrize(
    ("size", "announcers", "seconds"), [(50_000, "ab", 0.4), (480_000, "ab", 3), (MIB, "abcde", 3)]
)
def test_episub_gives_a_large_answer_time_before_it_asks_for_another(size, announcers, seconds):
    me = ScriptedRouter()
    me.befriend("parent", *announcers)
    me.hear("parent", Gossip(TOPIC, [message(1, data=bytes(size))], 1))
    me.wait(45)  # It has left the cache.
    for peer in announcers:
        me.hear(peer, Prune(TOPIC))
        me.hear(peer, IHave(TOPIC, [(id_of(2), 1)]))
    me.wait(0.2)
    assert len(me.sent(Graft)) == 1
    me.wait(seconds - 0.1)
    assert not me.sent(Graft)
    me.wait(0.1)
    assert len(me.sent(Graft)) == 1
