"""The tables of docs/episub.md, as Markdown.

Run it as `python -m benchmarks.episub`, which takes about half an hour, or name some tables.
`--nodes 500` leaves out the long runs. It exits with 1 if a result is outside its bound.
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.gossipsub import delays, delivered, expect, failures, header, row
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
HYPARVIEW = {0.5: "≈100%", 0.7: "≈100%", 0.8: "≈100%", 0.9: "", 0.95: "≈90%"}
# The flags of each fault, and the reliability that it must leave.
FAULTS = [
    ({"churn": 0.3}, 0.99),
    ({"nat": 0.7}, 1),
    ({"loss": 0.05}, 0.99),
    ({"partition": 0.4}, 1),
]


def _timed(scenario, settings):
    results = run(scenario, **settings)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    mebibytes = peak >> (20 if sys.platform == "darwin" else 10)
    return results | {"seconds": round(time.process_time()), "mebibytes": mebibytes}


def simulate(scenario="broadcast", **settings):
    """Each run has a process to itself, so that its time and memory are its own."""
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh_process:
        return fresh_process.submit(_timed, scenario, settings).result()


def share(results):
    return f"{results['reliability']:.2%}"


def tree(sizes):
    shape = ("Delivered", "Redundancy", "Last hop", "p50 ms", "p99 ms", "Max ms")
    header("Nodes", "Messages", *shape, "CPU seconds", "Peak MiB")
    for nodes, messages in sorted([(1000, 100), *((nodes, 30) for nodes in sizes)]):
        results = simulate(**ONE_SENDER | {"nodes": nodes, "messages": messages})
        cost = (f"{results['redundancy']:.3f}", f"{results['last_hop']:.1f}", *delays(results))
        row(nodes, messages, delivered(results), *cost, results["seconds"], results["mebibytes"])
        expect(results["reliability"] == 1 and results["mebibytes"] <= 4096, f"{nodes} nodes")
        expect(results["redundancy"] <= 0.05 and results["last_hop"] < 15, f"the tree of {nodes}")


def iroh(sizes):
    header("Senders", "Missed", "Redundancy", "Its limit", "Last hop", "Its limit")
    for name, (scenario, load, most_redundancy, most_hops) in IROH.items():
        results = simulate(scenario, router="episub", nodes=100, max_latency=0.1, **load)
        missed, redundancy = results["expected"] - results["delivered"], results["redundancy"]
        hops = results.get("last_hop_of_round", results["last_hop"])
        row(name, missed, f"{redundancy:.2f}", most_redundancy, f"{hops:.1f}", most_hops)
        expect(not missed and redundancy < most_redundancy and hops < most_hops, name)


def failure(sizes):
    header("Failed", "HyParView", *(f"{nodes:,} nodes" for nodes in sizes), "p99 ms, largest")
    for fail, published in HYPARVIEW.items():
        runs = [simulate(nodes=nodes, fail=fail, **ONE_SENDER) for nodes in sizes]
        row(f"{fail:.0%}", published, *map(share, runs), delays(runs[-1])[1])
        expect(fail > 0.5 or all(r["reliability"] >= 0.995 for r in runs), f"{fail:.0%} failed")


def faults(sizes):
    header("Fault", "Nodes", "Delivered", "Redundancy", "p50 ms", "p99 ms", "Max ms")
    for fault, least in FAULTS:
        [flag] = (f"`--{name} {value}`" for name, value in fault.items())
        for nodes in sizes if "churn" in fault else sizes[:1]:
            results = simulate(nodes=nodes, **ONE_SENDER, **fault)
            row(flag, nodes, delivered(results), f"{results['redundancy']:.2f}", *delays(results))
            expect(results["reliability"] >= least, f"{flag} with {nodes} nodes")


def proximity(sizes):
    header("Seed", "7 random, p50 ms", "4 random and 3 near, p50 ms", "Cut")
    for seed in (1, 2, 3):
        load = ONE_SENDER | {"nodes": sizes[0], "messages": 10, "latency": "place", "seed": seed}
        far, near = (delays(simulate(set=links, **load))[0] for links in (RANDOM_LINKS_ONLY, []))
        row(seed, far, near, f"{1 - near / far:.0%}")
        expect(near <= 0.75 * far, f"near neighbours with seed {seed}")


def main():
    tables = {table.__name__: table for table in (tree, iroh, failure, faults, proximity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}")
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 10_000])
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(tables):
        parser.error(f"there is no table {min(unknown)!r}; choose from {', '.join(tables)}")
    for name in arguments.tables or tables:
        print(f"\n### {name}\n")
        tables[name](sorted(arguments.nodes))
    if failures:
        sys.exit(f"outside their bounds: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
