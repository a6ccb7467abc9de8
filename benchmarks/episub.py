"""The tables of docs/episub.md, as Markdown.

Run it as `python -m benchmarks.episub`, which takes about twelve minutes, or name some tables.
`--nodes 500` leaves out the long runs. It exits with 1 if a result is outside its bound.
"""

import time
from dataclasses import replace
from functools import cache

from benchmarks.report import heading, row
from benchmarks.simulated import delays, delivered, expect, forked, print_tables, table_parser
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
# The flags of each fault, and the reliability that it must leave.
FAULTS = [
    ({"churn": 0.3}, 0.99),
    ({"nat": 0.7}, 1),
    ({"loss": 0.05}, 0.99),
    ({"partition": 0.4}, 1),
]


class WarmUp:
    """The run with one sender, stopped just before its faults. Most of the work lies there."""

    def __init__(self, nodes):
        began = time.process_time()
        self._settings = settings = BroadcastSettings(nodes=nodes, **ONE_SENDER)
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


def _finish(nodes, **fault):
    return warm_up(nodes).finish(**fault)


def one_sender(nodes, **fault):
    """What `sim broadcast` gives, from a warm-up that all runs of this size share."""
    if not fault.keys() <= {"fail", "churn"}:
        return forked(run, "broadcast", nodes=nodes, **ONE_SENDER, **fault)
    shared_seconds = warm_up(nodes).seconds
    results = forked(_finish, nodes, **fault)
    return results | {"seconds": shared_seconds + results["seconds"]}


def share(results):
    return f"{results['reliability']:.2%}"


def tree(sizes):
    shape = ("Delivered", "Redundancy", "Last hop", "p50 ms", "p99 ms", "Max ms")
    heading("Nodes", "Messages", *shape, "CPU seconds", "Peak MiB")
    row("10,000 in Plumtree's paper", "", "100%", 0, "about 8 to 10", *[""] * 5)
    for nodes, messages in [(1000, 100), *((nodes, ONE_SENDER["messages"]) for nodes in sizes)]:
        if messages == ONE_SENDER["messages"]:
            results = one_sender(nodes)
        else:
            results = forked(run, "broadcast", nodes=nodes, **ONE_SENDER | {"messages": messages})
        cost = (f"{results['redundancy']:.3f}", f"{results['last_hop']:.1f}", *delays(results))
        spent = (round(results["seconds"]), results["mebibytes"])
        row(nodes, messages, delivered(results), *cost, *spent)
        expect(results["reliability"] == 1 and results["mebibytes"] <= 4096, f"{nodes} nodes")
        expect(results["redundancy"] <= 0.05 and results["last_hop"] < 15, f"the tree of {nodes}")


def iroh(sizes):
    heading("Senders", "Missed", "Redundancy", "Its limit", "Last hop", "Its limit")
    for name, (scenario, load, most_redundancy, most_hops) in IROH.items():
        results = forked(run, scenario, router="episub", nodes=100, max_latency=0.1, **load)
        missed, redundancy = results["expected"] - results["delivered"], results["redundancy"]
        hops = results.get("last_hop_of_round", results["last_hop"])
        row(name, missed, f"{redundancy:.2f}", most_redundancy, f"{hops:.1f}", most_hops)
        expect(not missed and redundancy < most_redundancy and hops < most_hops, name)


def failure(sizes):
    heading("Failed", "HyParView", *(f"{nodes:,} nodes" for nodes in sizes), "p99 ms, largest")
    for fail, published in HYPARVIEW.items():
        runs = [one_sender(nodes, fail=fail) for nodes in sizes]
        row(f"{fail:.0%}", published, *map(share, runs), delays(runs[-1])[1])
        expect(fail > 0.5 or all(r["reliability"] >= 0.995 for r in runs), f"{fail:.0%} failed")


def faults(sizes):
    heading("Fault", "Nodes", "Delivered", "Redundancy", "p50 ms", "p99 ms", "Max ms")
    row("Plumtree's paper: 50 nodes fail a cycle", 10_000, "100%", "just over 0", *[""] * 3)
    for fault, least in FAULTS:
        [flag] = (f"`--{name} {value}`" for name, value in fault.items())
        for nodes in sizes if "churn" in fault else sizes[:1]:
            results = one_sender(nodes, **fault)
            row(flag, nodes, delivered(results), f"{results['redundancy']:.2f}", *delays(results))
            expect(results["reliability"] >= least, f"{flag} with {nodes} nodes")


def proximity(sizes):
    heading("Seed", "7 random, p50 ms", "4 random and 3 near, p50 ms", "Cut")
    for seed in (1, 2, 3):
        load = ONE_SENDER | {"nodes": sizes[0], "messages": 10, "latency": "place", "seed": seed}
        runs = [forked(run, "broadcast", set=links, **load) for links in (RANDOM_LINKS_ONLY, [])]
        far, near = (delays(results)[0] for results in runs)
        row(seed, far, near, f"{1 - near / far:.0%}")
        expect(near <= 0.75 * far, f"near neighbours with seed {seed}")


def main():
    parser = table_parser(__doc__, [tree, iroh, failure, faults, proximity])
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 10_000])
    arguments = parser.parse_args()
    print_tables(arguments.tables, sorted(arguments.nodes))


if __name__ == "__main__":
    main()
