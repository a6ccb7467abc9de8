"""The `replication` and `schedules` scenarios.

With 300 schedules: EBT_NODE_LONG=1 pytest tests/sim/test_replication.py
"""

import json
from collections import Counter

import pytest
from click.testing import CliRunner

from ebt_node.cli.sim import sim
from ebt_node.errors import EbtError, InvalidInputError
from ebt_node.plumtree import Plumtree
from ebt_node.replication.holdings import Holdings
from ebt_node.replication.skipping import SkipCheck
from ebt_node.sim.replica import Replica
from ebt_node.sim.scenarios import run
from tests.support.subject import LONG

SMALL = {"nodes": 12, "feeds": 3, "messages": 9}
SCHEDULES = 300 if LONG else 150


@pytest.mark.slow
def test_a_hundred_nodes_and_twenty_feeds_converge_with_few_duplicates():
    results = run("replication", nodes=100, feeds=20, messages=100)
    assert (results["converged"], results["delivered"]) == (True, 100 * 99)
    assert results["duplicates"] <= 0.05 * results["delivered"]


def test_the_command_prints_json_and_leaves_the_warm_up_out():
    words = "replication --nodes 12 --feeds 3 --messages 9 --warmup 6 --json"
    results = json.loads(CliRunner().invoke(sim, words).output)
    assert (results["converged"], results["delivered"], results["missing"]) == (True, 9 * 11, 0)
    assert 0 < results["notes"] < run("replication", **SMALL)["notes"]


def test_bytes_follow_the_size_and_a_narrow_line_takes_its_time():
    pair = {"nodes": 2, "feeds": 1, "messages": 10, "warmup": 1, "delay": 2, "max_latency": 0.01}
    small, large = (run("replication", **pair, size=size) for size in (500, 10_500))
    # Each message now fills two more frames of the box stream.
    assert large["bytes"] - small["bytes"] == 10 * (10_000 + 2 * 34)
    narrow = run("replication", **pair, size=10_500, bandwidth=10_000)
    assert narrow["bytes"] == large["bytes"] and large["latency_ms"]["p50"] < 20
    assert 1050 < narrow["latency_ms"]["p50"] < 1300


def test_a_small_network_has_fewer_feeds_by_default():
    assert run("replication", nodes=2, messages=2)["feeds"] == 2


def test_the_living_converge_after_crashes_and_loss():
    results = run("replication", nodes=30, feeds=3, messages=30, connect=5, fail=0.3, loss=0.05)
    assert results["converged"] and results["delivered"] < 30 * 29


def test_a_run_that_is_cut_short_has_not_converged():
    results = run("replication", **SMALL, linger=0)
    assert not results["converged"]
    assert results["missing"] == 9 * 11 - results["delivered"]


def test_an_impatient_setting_shows_as_duplicates():
    assert run("replication", nodes=30, feeds=5, messages=20, set="grace=0.001")["duplicates"] > 0


def test_a_broken_graft_stops_replication(monkeypatch):
    monkeypatch.setattr(Plumtree, "graft", lambda *link: False)
    assert run("replication", **SMALL)["delivered"] == 0


@pytest.mark.slow
def test_the_trace_and_the_plot_are_written(tmp_path):
    run("replication", **SMALL, trace=tmp_path / "run.txt", plot=tmp_path / "run.svg")
    assert (tmp_path / "run.txt").read_text().count("MESSAGES") == 9 * 11
    assert "delivered: 99" in (tmp_path / "run.svg").read_text()


@pytest.mark.parametrize(
    ("scenario", "settings", "named"),
    [
        ("replication", {"nodes": 5, "feeds": 6}, "feeds"),
        ("replication", {"nodes": 100_000, "feeds": 100}, "limit"),
        ("replication", {"set": "timeout=0"}, "timeout"),
        ("replication", {"loss": 0.1, "retransmit": False}, "retransmit"),
        ("schedules", {"runs": 0}, "runs"),
        ("schedules", {"trace": "run.txt"}, "set runs to 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(scenario, settings, named):
    with pytest.raises(InvalidInputError, match=named):
        run(scenario, **settings)


@pytest.mark.slow
def test_seeded_schedules_converge_and_leak_nothing():
    results = run("schedules", runs=SCHEDULES)
    assert (results["passed"], results["leaks"], results["failed"]) == (SCHEDULES, 0, {})
    assert min(results["steps"].values()) > 100


@pytest.mark.slow
def test_the_running_counts_always_equal_counts_from_scratch(monkeypatch):
    react = Replica.react

    def check(replica):
        react(replica)
        fetching, feeds = replica.ebt.fetching, replica.ebt.holdings.feeds()
        _, current, total = fetching.progress()
        beyond_gaps = sum(fetching.beyond_gaps().values())
        assert total - current == sum(map(fetching.count_lacking, feeds)) + beyond_gaps
        sources = fetching.sources
        owed = [sources.of(feed) for feed in feeds if sources.of(feed) in sources.offers(feed)]
        assert Counter({peer: sources.feeds_owed(peer) for peer in replica.ebt.links}) == Counter(
            owed
        )

    monkeypatch.setattr(Replica, "react", check)
    assert run("schedules", runs=40)["passed"] == 40


def test_schedules_catch_a_leak(monkeypatch):
    monkeypatch.setattr(Holdings, "blocks", lambda *pair: False)
    results = run("schedules", runs=5)
    assert results["leaks"] > 0 and "leaks to" in str(results["failed"])


def test_the_command_prints_its_results_and_then_fails_if_a_schedule_did(monkeypatch):
    command = ["schedules", "--runs", "5", "--json"]
    assert CliRunner().invoke(sim, command).exit_code == 0
    monkeypatch.setattr(Holdings, "blocks", lambda *pair: False)
    result = CliRunner().invoke(sim, command)
    first = next(iter(json.loads(result.stdout)["failed"]))
    assert isinstance(result.exception, EbtError) and f"--{first} --runs 1" in str(result.exception)


@pytest.mark.slow
def test_schedules_catch_blind_skipping_and_a_failing_seed_replays(monkeypatch, tmp_path):
    compare = SkipCheck.compare
    monkeypatch.setattr(SkipCheck, "compare", lambda *digest: (compare(*digest)[0], []))
    batches = (run("schedules", seed=seed, runs=10)["failed"] for seed in range(1, 101, 10))
    label, fault = next(failure for failed in batches for failure in failed.items())
    traces = [tmp_path / "one.txt", tmp_path / "two.txt"]
    for trace in traces:
        replay = run("schedules", seed=label.split()[1], runs=1, trace=trace)
        assert replay["failed"] == {label: fault}
    assert traces[0].read_text() == traces[1].read_text()
