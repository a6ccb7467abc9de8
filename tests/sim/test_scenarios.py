import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ebt_node.cli.sim import sim
from ebt_node.errors import InvalidInputError
from ebt_node.sim.scenarios import SCENARIOS, run, settings_for
from ebt_node.sim.settings import MAX_NODES

SMALL = {"nodes": 30, "messages": 5, "connect": 5}
FAULTS = {"fail": 0.2, "churn": 0.2, "nat": 0.2, "loss": 0.05, "partition": 0.3}


@pytest.mark.parametrize(
    ("settings", "publish", "graft", "ihave"),
    [
        ({}, 6473, 380, 4402),
        pytest.param({"messages": 100, "delay": 0.1}, 63351, 374, 4844, marks=pytest.mark.slow),
        pytest.param({"nodes": 1000}, 61957, 3651, 45456, marks=pytest.mark.slow),
    ],
)
def test_gossipsub_matches_the_published_simulation(settings, publish, graft, ihave):
    results = run("broadcast", **settings)
    assert results["delivered"] == results["nodes"] * results["messages"]
    assert results["delivered_twice"] == 0
    assert results["sent"]["publish"] == pytest.approx(publish, rel=0.1)
    assert results["sent"]["graft"] == pytest.approx(graft, rel=0.1)
    assert results["sent"]["ihave"] == pytest.approx(ihave, rel=0.15)


def test_the_figures_of_a_triangle_are_those_worked_out_by_hand():
    triangle = {"nodes": 3, "min_latency": 0.1, "max_latency": 0.1, "fanout": 1}
    results = run("broadcast", router="floodsub", messages=2, warmup=3, **triangle)
    assert results["delivered"] == results["expected"] == 6
    assert results["sent"] == {"publish": 8, "graft": 0, "prune": 0, "ihave": 0, "iwant": 0}
    assert (results["redundancy"], results["last_hop"]) == (1, 1)
    assert results["latency_ms"] == {"p50": 100, "p99": 100, "max": 100}


def test_gossip_repairs_what_a_lossy_mesh_misses_and_costs_less_than_flooding():
    thin = ["meshsub.d=3", "meshsub.d_low=2", "gossipsub.d=3", "gossipsub.d_low=2"]
    lossy = {"loss": 0.3, "nodes": 60, "set": thin}
    routers = run("compare", routers="floodsub, meshsub,gossipsub", **lossy)["routers"]
    missed = {name: run["expected"] - run["delivered"] for name, run in routers.items()}
    assert missed["meshsub"] > 10 * missed["gossipsub"]
    assert routers["meshsub"]["sent"]["ihave"] == 0
    assert routers["gossipsub"]["redundancy"] < routers["floodsub"]["redundancy"] / 2


@pytest.mark.parametrize(
    ("settings", "counted"),
    [
        ({"fail": 0.5, "sources": 10}, 30),
        ({"churn": 0.3}, 35),
        ({"nat": 0.5}, 50),
        ({"nat": 1, "fanout": 1, "set": "version=1.2"}, 50),  # A hub with more leaves than d_high.
        ({"latency": "place", "loss": 0.2, "retransmit": True}, 50),
        ({"set": ["version=1.2", "scoring.default_topic.quota=1"]}, 50),
    ],
)
def test_everything_reaches_the_nodes_that_stay(settings, counted):
    results = run("broadcast", nodes=50, warmup=1, **settings)
    assert results["delivered"] == results["expected"] == 10 * counted


def test_a_partition_loses_messages_only_while_it_lasts():
    split = {"partition": 0.5, "partition_seconds": 3.5, "sources": 1}
    results = run("broadcast", router="floodsub", nodes=40, **split)
    assert results["delivered"] == 4 * 20 + 6 * 40


def test_fixed_sources_are_the_only_publishers(tmp_path):
    run("broadcast", nodes=30, messages=20, sources=2, fanout=1, trace=tmp_path / "trace")
    events = [line.split() for line in (tmp_path / "trace").read_text().splitlines()]
    assert len({event[1] for event in events if event[2] == "publishes"}) == 2
    assert sum(event[2] == "delivers" for event in events) == 600


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["cold-boot", "covert"])
def test_version_1_1_delivers_everything_among_sybils_where_1_0_is_late_or_loses(attack):
    small = {"nodes": 40, "connect": 5, "sybil_connect": 30, "messages": 10, "warmup": 10}
    versions = run("sybil", attack=attack, versions="1.0,1.1,1.1+quota", linger=10, **small)[
        "versions"
    ]
    assert versions["1.1"]["reliability"] == versions["1.1+quota"]["reliability"] == 1
    assert versions["1.0"]["reliability"] < 1
    assert all(result["sybil_share_of_meshes"]["first"] > 0.2 for result in versions.values())
    assert versions["1.1"]["latency_ms"]["p50"] < versions["1.0"]["latency_ms"]["p50"]


@pytest.mark.slow
def test_meshes_that_sybils_have_taken_regain_honest_peers_with_no_quota_and_no_alarm():
    small = {"nodes": 12, "connect": 3, "messages": 80, "delay": 1, "linger": 3}
    results = run("sybil", versions="1.1", set="alarm_misses=0", **small)
    shares = results["versions"]["1.1"]["sybil_share_of_meshes"]
    assert shares["first"] > 0.95 > 0.8 > shares["last"]


def test_one_seed_gives_one_trace_whatever_the_hash_seed(tmp_path):
    def trace(seed, hash_seed):
        path = tmp_path / f"{seed}-{hash_seed}"
        settings = SMALL | FAULTS | {"seed": seed, "trace": str(path), "set": ["version=1.2"]}
        code = f"from ebt_node.sim.scenarios import run; run('broadcast', **{settings})"
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)
        return path.read_text()

    assert trace(1, "1") == trace(1, "2") != trace(2, "1")


@pytest.mark.parametrize(
    ("scenario", "settings", "named"),
    [
        ("nonsense", {}, "no scenario 'nonsense'"),
        ("broadcast", {"nodez": 5}, "no setting 'nodez'"),
        ("broadcast", {"nodes": 1}, "nodes is 1"),
        ("broadcast", {"nodes": 2.5}, "whole number"),
        ("broadcast", {"nodes": MAX_NODES + 1}, "at most 100,000"),
        ("broadcast", {"nodes": MAX_NODES, "messages": 201}, "nodes × messages"),
        ("broadcast", {"size": 2**20 + 1}, "size.*1,048,576"),
        ("burst", {"size": -1}, "size is -1"),
        ("broadcast", {"fanout": 101}, "fanout.*nodes"),
        ("broadcast", {"sources": 101}, "sources.*nodes"),
        ("broadcast", {"fail": 1}, "fail.*churn"),
        ("broadcast", {"fail": 0.6, "churn": 0.6, "sources": 50}, "fail.*churn"),
        ("broadcast", {"delay": "nan"}, "delay"),
        ("broadcast", {"min_latency": 1}, "min_latency.*max_latency"),
        ("broadcast", {"router": "pigeon"}, "router is 'pigeon'"),
        ("broadcast", {"set": "d=20"}, r"d \(20\) is above d_high"),
        ("broadcast", {"set": "d"}, "NAME=VALUE"),
        ("broadcast", {"set": "scoring=1"}, "scoring.NAME=VALUE"),
        ("broadcast", {"set": "d=3", "router": "floodsub"}, "no setting 'd'"),
        ("broadcast", {"plot": "run.doc"}, ".png"),
        ("broadcast", {"plot": "no/such/folder/run.png"}, "no folder"),
        ("broadcast", {"trace": "no/such/folder/trace"}, "cannot write the trace"),
        ("compare", {"set": "d=3"}, "ROUTER.NAME=VALUE"),
        ("compare", {"routers": "gossipsub,pigeon"}, "pigeon"),
        ("sybil", {"sybils": 10_000}, "nodes × sybils"),
    ],
)
def test_bad_settings_are_refused_by_name(scenario, settings, named):
    with pytest.raises(InvalidInputError, match=named):
        run(scenario, **settings)


def test_the_largest_sizes_are_allowed():
    assert settings_for("broadcast", nodes=str(MAX_NODES), messages=200).nodes == MAX_NODES


def command(*arguments):
    result = CliRunner().invoke(sim, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_command_prints_what_the_function_returns():
    printed = command("broadcast", "--nodes", 30, "--set", "d=5", "--retransmit", "--json")
    results = run("broadcast", nodes=30, set="d=5", retransmit=True)
    keys = ("delivered", "expected", "sent", "bytes", "redundancy", "last_hop", "latency_ms")
    assert json.loads(printed) == {key: results[key] for key in keys}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_scenario_is_a_command(scenario):
    assert scenario in command("--help")
    assert "--seed" in command(scenario, "--help")


@pytest.mark.slow
def test_a_comparison_gives_a_column_a_curve_and_a_trace_for_each_router(tmp_path):
    files = ("--plot", tmp_path / "run.svg", "--trace", tmp_path / "run.txt")
    table = command("compare", "--nodes", 20, "--routers", "floodsub,gossipsub", *files)
    rows = [line.split() for line in table.splitlines()]
    assert ["floodsub", "gossipsub"] in rows
    assert ["delivered", "200", "200"] in rows
    for router in ("floodsub", "gossipsub"):
        assert router in (tmp_path / "run.svg").read_text()
        assert "PUBLISH m10" in (tmp_path / f"run.{router}.txt").read_text()
