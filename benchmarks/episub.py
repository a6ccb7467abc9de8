"""The full tables of episub in docs/internals/simulator.md, as Markdown.

Run it as `python -m benchmarks.episub`, or name some tables: `tree failure churn` are those beside
Plumtree and HyParView. A cell has the mean and the range of five seeds. That takes about an hour of
CPU, and `--nodes 500` leaves out the long runs. It exits with 1 if any seed is outside a bound.
"""

import time
from dataclasses import replace
from functools import cache, partial
from operator import gt
from statistics import fmean

from benchmarks.report import heading, row
from benchmarks.simulated import expect_each, forked, print_tables, seeds, spread, table_parser
from ebt_node.sim.broadcast import BroadcastSettings, Script
from ebt_node.sim.cluster import Cluster
from ebt_node.sim.progress import run_with_progress
from ebt_node.sim.routers import ROUTERS
from ebt_node.sim.scenarios import run

ONE_SENDER = {"router": "episub", "sources": 1, "warmup": 5, "messages": 30}
RANDOM_LINKS_ONLY = ["membership.near_links=0", "membership.random_links=7"]
# The limits that iroh-gossip's tests/sim.rs asserts: redundancy, and last hop.
IROH = {
    "One sender": ("broadcast", {"messages": 30, "sources": 1}, 0.2, 15),
    "A random sender each time": ("broadcast", {"messages": 30, "fanout": 1}, 1, 18),
    "All at once": ("burst", {"rounds": 5}, 3, 30),
}
# HyParView's mean reliability after each share of 10,000 nodes has failed.
HYPARVIEW = {0.5: "≈100%", 0.7: "≈100%", 0.8: "≈100%", 0.9: "no figure", 0.95: "≈90%"}
CHURN = {"churn": 0.3}
# The flags of each fault, and the reliability that it must leave.
FAULTS = [
    ({"nat": 0.7}, 1),
    ({"loss": 0.05}, 0.99),
    ({"partition": 0.4}, 1),
]
FAULT_COLUMNS = ("Fault", "Nodes", "Delivered", "Redundancy", "p50 ms", "p99 ms")
# The faults that can follow a shared warm-up, and the table that needs each.
SHARED = {
    "tree": [{}],
    "failure": [{"fail": fail} for fail in HYPARVIEW],
    "churn": [CHURN],
}


class WarmUp:
    """The run with one sender, stopped just before its faults. Most of the work lies there."""

    def __init__(self, nodes, seed=1):
        began = time.process_time()
        self._settings = settings = BroadcastSettings(nodes=nodes, seed=seed, **ONE_SENDER)
        self._cluster = Cluster(settings.network(), ROUTERS["episub"], (), settings.connect)
        self._script = Script(settings, self._cluster)
        self._end = self._script.schedule()
        self._run_to(self._script.faults_begin - 0.001)
        self.seconds = time.process_time() - began

    def finish(self, **fault):
        """Works once, so call it in a fork."""
        self._script.cast(replace(self._settings, **fault))
        self._run_to(self._end)
        return self._cluster.tally.results()

    def _run_to(self, end):
        clock = self._cluster.network.clock
        run_with_progress(clock, end - clock.now, lambda share: None)


warm_up = cache(WarmUp)


def _finish(nodes, seed, **fault):
    return warm_up(nodes, seed).finish(**fault)


def one_sender(nodes, seed=1, **fault):
    """What `sim broadcast` gives with `fail` or `churn`, from a warm-up that such runs share."""
    shared_seconds = warm_up(nodes, seed).seconds
    results = forked(_finish, nodes, seed, **fault)
    return results | {"seconds": shared_seconds + results["seconds"]}


def _after_one_warm_up(nodes, faults, seed):
    return {flags(fault): one_sender(nodes, seed, **fault) for fault in faults}


class Runs:
    """The runs with one sender that the chosen tables need. Each seed and size warms up once."""

    def __init__(self, options):
        self.sizes = sorted(set(options.nodes))
        tables = [table.__name__ for table in options.tables]
        self._faults = [fault for name in SHARED if name in tables for fault in SHARED[name]]
        self._by_size = {}

    def of(self, nodes, fault):
        """The results with each seed."""
        if nodes not in self._by_size:
            self._by_size[nodes] = seeds.run(_after_one_warm_up, nodes, self._faults)
        return [of_seed[flags(fault)] for of_seed in self._by_size[nodes]]


def flags(fault):
    return " ".join(f"`--{name} {value}`" for name, value in fault.items())


def figure(runs, name, form):
    return spread((results[name] for results in runs), form)


def share(runs):
    return figure(runs, "reliability", ".2%")


def delay(runs, name):
    return spread(results["latency_ms"][name] for results in runs)


def _expect_reliability(runs, least, what):
    expect_each(runs, lambda results: results["reliability"] >= least, what)


def tree(shared):
    shape = ("Delivered", "Redundancy", "Last hop", "p50 ms", "p99 ms")
    heading("Nodes", "Messages", *shape, "CPU seconds", "Peak MiB")
    row("10,000 in Plumtree's paper", "", "100%", 0, "about 8 to 10", *[""] * 4)
    _tree_row(1000, 100, seeds.run(run, "broadcast", nodes=1000, **ONE_SENDER | {"messages": 100}))
    for nodes in shared.sizes:
        _tree_row(nodes, ONE_SENDER["messages"], shared.of(nodes, {}))


def _tree_row(nodes, messages, runs):
    shape = (figure(runs, "redundancy", ".3f"), figure(runs, "last_hop", ".1f"))
    spent = (round(fmean(one[name] for one in runs)) for name in ("seconds", "mebibytes"))
    row(nodes, messages, share(runs), *shape, delay(runs, "p50"), delay(runs, "p99"), *spent)
    _expect_reliability(runs, 1, f"deliveries among {nodes}")
    expect_each(runs, lambda one: one["mebibytes"] <= 4096, f"the memory of {nodes}")
    expect_each(runs, lambda one: one["redundancy"] <= 0.05, f"the redundancy of {nodes}")
    expect_each(runs, lambda one: one["last_hop"] < 15, f"the last hop of {nodes}")


def iroh(shared):
    heading("Senders", "Missed", "Redundancy", "Its limit", "Last hop", "Its limit")
    for name, (scenario, load, most_redundancy, most_hops) in IROH.items():
        runs = seeds.run(run, scenario, router="episub", nodes=100, max_latency=0.1, **load)
        missed = spread(results["expected"] - results["delivered"] for results in runs)
        costs = [results["redundancy"] for results in runs]
        hops = [results.get("last_hop_of_round", results["last_hop"]) for results in runs]
        row(name, missed, spread(costs, ".2f"), most_redundancy, spread(hops, ".1f"), most_hops)
        _expect_reliability(runs, 1, f"{name}: deliveries")
        expect_each(costs, partial(gt, most_redundancy), f"{name}: redundancy")
        expect_each(hops, partial(gt, most_hops), f"{name}: last hop")


def failure(shared):
    sizes = shared.sizes
    heading("Failed", "HyParView", *(f"{nodes:,} nodes" for nodes in sizes), "p99 ms, largest")
    for fail, published in HYPARVIEW.items():
        by_size = [shared.of(nodes, {"fail": fail}) for nodes in sizes]
        row(f"{fail:.0%}", published, *map(share, by_size), delay(by_size[-1], "p99"))
        for nodes, runs in zip(sizes, by_size, strict=True) if fail <= 0.5 else ():
            _expect_reliability(runs, 0.995, f"{fail:.0%} of {nodes} failed")


def churn(shared):
    heading(*FAULT_COLUMNS)
    row("Plumtree's paper: 50 nodes fail a cycle", 10_000, "100%", "just over 0", "", "")
    for nodes in shared.sizes:
        _fault_row(CHURN, nodes, shared.of(nodes, CHURN), 0.99)


def faults(shared):
    heading(*FAULT_COLUMNS)
    nodes = shared.sizes[0]
    for fault, least in FAULTS:
        runs = seeds.run(run, "broadcast", nodes=nodes, **ONE_SENDER, **fault)
        _fault_row(fault, nodes, runs, least)


def _fault_row(fault, nodes, runs, least):
    cost = (figure(runs, "redundancy", ".2f"), delay(runs, "p50"), delay(runs, "p99"))
    row(flags(fault), nodes, share(runs), *cost)
    _expect_reliability(runs, least, f"{flags(fault)} with {nodes} nodes")


def proximity(shared):
    heading("7 random, p50 ms", "4 random and 3 near, p50 ms", "Cut")
    load = ONE_SENDER | {"nodes": shared.sizes[0], "messages": 10, "latency": "place"}
    far, near = (
        [one["latency_ms"]["p50"] for one in seeds.run(run, "broadcast", set=links, **load)]
        for links in (RANDOM_LINKS_ONLY, [])
    )
    cuts = [1 - short / long for short, long in zip(near, far, strict=True)]
    row(spread(far), spread(near), spread(cuts, ".0%"))
    expect_each(cuts, lambda cut: cut >= 0.25, "near neighbours")


def main():
    parser = table_parser(__doc__, [tree, iroh, failure, churn, faults, proximity])
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 10_000])
    options = parser.parse_args()
    print_tables(options, Runs(options))


if __name__ == "__main__":
    main()
