"""The simulator's scenarios with episub: the published bounds, at sizes that a test can afford.

Near neighbours among 500 nodes: EBT_NODE_LONG=1 pytest tests/episub/test_simulated.py
"""

import json
from functools import partial

import pytest

from benchmarks.episub import ONE_SENDER, one_sender, warm_up
from ebt_node.errors import InvalidInputError
from ebt_node.sim.census import take_census
from ebt_node.sim.scenarios import run
from tests.support.subject import LONG

IROH = {"nodes": 100, "max_latency": 0.1}


@pytest.fixture(scope="module")
def among_500():
    """Most of a run is its warm-up, which these share. tests/sim shows that it changes nothing."""
    yield partial(one_sender, 500)
    warm_up.cache_clear()


@pytest.mark.slow
@pytest.mark.xdist_group("500 nodes")
def test_one_sender_reaches_500_nodes_over_a_short_tree(among_500):
    results = among_500()
    assert (results["delivered"], results["delivered_twice"]) == (15_000, 0)
    assert results["redundancy"] <= 0.05 and results["last_hop"] < 15


@pytest.mark.slow
@pytest.mark.xdist_group("500 nodes")
def test_messages_arrive_though_half_of_500_nodes_fail(among_500):
    assert among_500(fail=0.5)["reliability"] >= 0.995


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "least"),
    [
        ({"nodes": 200, "fail": 0.9}, 0.9),
        ({"nodes": 100, "churn": 0.3}, 0.99),
        ({"nodes": 100, "nat": 0.7}, 1),
        ({"nodes": 100, "partition": 0.4, "partition_seconds": 10}, 1),
    ],
    ids=str,
)
def test_messages_arrive_despite_faults(faults, least):
    assert run("broadcast", **ONE_SENDER, **faults)["reliability"] >= least


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "load", "redundancy", "last_hop"),
    [
        ("broadcast", {"messages": 30, "sources": 1}, 0.2, 15),
        ("broadcast", {"messages": 30, "fanout": 1}, 1, 18),
        ("burst", {"rounds": 5}, 3, 30),
    ],
)
def test_the_limits_of_iroh_gossip_are_met(scenario, load, redundancy, last_hop):
    results = run(scenario, router="episub", **IROH, **load)
    assert results["reliability"] == 1 and results["redundancy"] < redundancy
    assert results.get("last_hop_of_round", results["last_hop"]) < last_hop


@pytest.mark.slow
def test_near_neighbours_cut_the_median_delay():
    # A smaller network has fewer near peers to choose from.
    nodes, cut = (500, 0.25) if LONG else (250, 0.2)
    load = ONE_SENDER | {"nodes": nodes, "latency": "place", "messages": 3, "linger": 2}
    near = run("broadcast", **load)
    far = run("broadcast", set=["membership.near_links=0", "membership.random_links=7"], **load)
    assert near["latency_ms"]["p50"] <= (1 - cut) * far["latency_ms"]["p50"]


def test_a_burst_counts_every_message_of_every_round():
    results = run("burst", router="floodsub", nodes=3, rounds=2, max_latency=0.01)
    assert (results["delivered"], results["expected"]) == (18, 18)
    assert (results["redundancy"], results["last_hop_of_round"]) == (1, 1)


def test_the_census_of_a_triangle_with_a_tail():
    census = take_census({0: [1, 2], 1: [0, 2], 2: [0, 1, 3], 3: [2]})
    assert census.clustering() == pytest.approx((1 + 1 + 1 / 3 + 0) / 4)
    assert census.mean_path([3]) == pytest.approx((1 + 2 + 2) / 3)


def test_a_swarm_heals_only_after_it_has_noticed_its_dead():
    results = run("membership", nodes=40, fail=0.5, detection=3, settle=10, seconds=10)
    assert 3 < results["healed_seconds"] < 6
    assert (results["before"]["nodes"], results["after"]["nodes"]) == (40, 20)
    assert results["after"]["components"] == 1 and results["after"]["degree"]["min"] >= 4


def test_a_swarm_that_is_still_split_has_not_healed():
    results = run("membership", nodes=20, partition=0.5, partition_seconds=60, seconds=10)
    assert (results["healed_seconds"], results["after"]["components"]) == (None, 2)


@pytest.mark.parametrize(
    "settings", [{"nodes": 2, "fail": 0.5}, {"nodes": 5, "nat": 1, "churn": 0.8, "seconds": 0}]
)
def test_the_smallest_swarms_give_plain_results(settings):
    results = run("membership", settle=0, **settings)
    assert json.loads(json.dumps(results, allow_nan=False)) == results


@pytest.mark.parametrize("scenario", ["broadcast", "membership"])
def test_a_run_with_every_fault_replays_exactly(scenario, tmp_path):
    faults = {"nodes": 20, "fail": 0.2, "churn": 0.2, "nat": 0.2, "loss": 0.02, "partition": 0.3}
    faults |= {"router": "episub"} if scenario == "broadcast" else {}
    traces = [tmp_path / "first.txt", tmp_path / "second.txt"]
    first, second = (run(scenario, trace=trace, settle=5, **faults) for trace in traces)
    assert first == second and traces[0].read_text() == traces[1].read_text()
    assert "0 <- 1 JOIN joiner=1 ttl=6" in traces[0].read_text()


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["membership", "burst"])
def test_a_plot_is_drawn(scenario, tmp_path):
    run(scenario, nodes=10, plot=tmp_path / "run.svg")
    assert "10 nodes" in (tmp_path / "run.svg").read_text()


@pytest.mark.parametrize(
    ("scenario", "settings", "named"),
    [
        ("membership", {"fail": 0.6, "churn": 0.4}, "leave no node"),
        ("membership", {"set": "probes=0"}, "near_links.*probes"),
        ("burst", {"nodes": 5000}, "limit is 20,000,000"),
        ("broadcast", {"router": "episub", "set": "membership.join_ttl=99"}, "join_ttl"),
    ],
)
def test_bad_settings_are_refused(scenario, settings, named):
    with pytest.raises(InvalidInputError, match=named):
        run(scenario, **settings)
