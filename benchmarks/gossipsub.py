"""The full tables and the picture of gossipsub in docs/internals/simulator.md, as Markdown.

Run it as `python -m benchmarks.gossipsub`, which takes about twelve minutes, or name some tables.
`published`, `large` and `sybil` run five seeds, and the others seed 1. It exits with 1 if a result
is outside its bound. Only times and memory depend on the machine.
"""

import time
from functools import partial
from itertools import pairwise
from operator import eq, ge
from pathlib import Path
from random import Random
from statistics import fmean

from benchmarks.report import heading, row
from benchmarks.simulated import (
    delays,
    delivered,
    expect,
    expect_each,
    forked,
    print_tables,
    seeds,
    spread,
    table_parser,
)
from ebt_node.broadcast.floodsub import Floodsub
from ebt_node.broadcast.gossipsub.router import Gossipsub
from ebt_node.broadcast.intake import Verdict
from ebt_node.broadcast.router import ConnectionInfo
from ebt_node.netproto.pubsub import Rpc, Subscription, TopicMessage
from ebt_node.sim.scenarios import run

IMAGES = Path(__file__).parent.parent / "docs" / "images"
KINDS = ("publish", "graft", "ihave", "prune", "iwant")
# The runs of vyzo/gerbil-simsub's README: nodes, messages, delay, and its counts of KINDS.
PUBLISHED = [
    (100, 10, 1, (6473, 380, 4402, 7, 31)),
    (100, 100, 0.1, (63351, 374, 4844, 8, 163)),
    (100, 1000, 0.01, (646973, 376, 8413, 0, 1037)),
    (1000, 10, 1, (61957, 3651, 45456, 15, 155)),
    (1000, 100, 0.5, (621559, 3661, 198372, 21, 1146)),
    (1000, 100, 0.1, (653634, 3740, 84297, 53, 20749)),
]
BOUNDS = {"publish": 0.1, "graft": 0.1, "ihave": 0.15}
LAGGED_RUNS = (3, 6)  # The original ran on a real clock, and seems to have fallen behind in these.
LARGE = {"nodes": 200, "sources": 1, "warmup": 5, "messages": 5, "delay": 5}
# Each message's size, and the bytes a second of each line.
LARGE_LOADS = [(16 << 10, 1_250_000), (128 << 10, 1_250_000), (1 << 20, 12_500_000)]
# From the most bytes to the fewest.
LARGE_ROUTERS = {
    **{f"gossipsub {number}": {"set": f"version={number}"} for number in ("1.0", "1.1", "1.2")},
    "episub": {"router": "episub"},
}


def published():
    heading("Run", "Nodes", "Messages", "Delay", "Source", "Delivered", *KINDS)
    for number, (nodes, messages, delay, counts) in enumerate(PUBLISHED, 1):
        runs = seeds.run(run, "broadcast", nodes=nodes, messages=messages, delay=delay)
        deliveries = [results["delivered"] for results in runs]
        expect_each(deliveries, partial(eq, nodes * messages), f"run {number}: deliveries")
        cells = []
        for kind, theirs in zip(KINDS, counts, strict=True):
            ours = [results["sent"][kind] for results in runs]
            if kind not in BOUNDS:
                cells.append(spread(ours))
                continue
            errors = [count / theirs - 1 for count in ours]
            cells.append(spread(errors, "+.1%"))
            if not (kind == "ihave" and number in LAGGED_RUNS):
                expect_each(map(abs, errors), partial(ge, BOUNDS[kind]), f"run {number}: {kind}")
        row(number, nodes, messages, delay, "published", nodes * messages, *counts)
        row("", "", "", "", "measured", spread(deliveries), *cells)


def large():
    """Each cell has the bytes sent for each byte delivered, and the p99 delay."""
    heading("Message and line", *LARGE_ROUTERS)
    for size, bandwidth in LARGE_LOADS:
        label = f"{size >> 10:,} KiB, {bandwidth * 8 // 10**6} Mbit/s"
        costs, cells = [], []
        for name, router in LARGE_ROUTERS.items():
            runs = seeds.run(run, "broadcast", size=size, bandwidth=bandwidth, **LARGE, **router)
            expect_each(runs, lambda one: one["reliability"] == 1, f"{label}: {name}")
            costs.append([results["bytes"] / size / results["delivered"] for results in runs])
            p99 = fmean(results["latency_ms"]["p99"] for results in runs) / 1000
            cells.append(f"{fmean(costs[-1]):.1f}×, {p99:.2f} s")
        row(label, *cells)
        expect_each(zip(*costs, strict=True), _is_falling, f"{label}: the order of the costs")


def _is_falling(values):
    return all(earlier > later for earlier, later in pairwise(values))


def routers():
    IMAGES.mkdir(exist_ok=True)
    load = {"nodes": 1000, "messages": 30, "warmup": 10, "sources": 1, "fail": 0.5}
    compared = run("compare", plot=IMAGES / "routers.png", **load)["routers"]
    heading("Router", "Delivered", "Redundancy", "Last hop", "p50 ms", "p99 ms", "Max ms")
    for name, results in compared.items():
        shape = (f"{results['redundancy']:.2f}", f"{results['last_hop']:.1f}")
        row(name, delivered(results), *shape, *delays(results))


def sybil():
    columns = ("Delivered", "p99 ms", "p99 ms, last half", "Sybils in meshes at the end")
    heading("Attack", "Version", *columns)
    for attack in ("cold-boot", "covert"):
        by_seed = [results["versions"] for results in seeds.run(run, "sybil", attack=attack)]
        for version in by_seed[0]:
            runs = [versions[version] for versions in by_seed]
            row(
                attack,
                version,
                spread((results["reliability"] for results in runs), ".1%"),
                spread(results["latency_ms"]["p99"] for results in runs),
                spread(results["last_half_p99_ms"] for results in runs),
                spread((results["sybil_share_of_meshes"]["last"] for results in runs), ".0%"),
            )
            expect_each(runs, partial(_withstands, attack, version), f"{attack}: {version}")


def _withstands(attack, version, results):
    if version in ("1.0", "episub"):
        return version == "1.0" or results["reliability"] >= 0.999
    cleared = attack == "covert" or results["sybil_share_of_meshes"]["last"] < 0.2
    return cleared and results["reliability"] == 1 and results["last_half_p99_ms"] < 400


def scale():
    heading("Nodes", "Messages", "Delivered", "Payloads sent", "CPU seconds", "Peak MiB")
    for nodes, messages in ((1000, 100), (10_000, 10), (10_000, 100)):
        results = forked(run, "broadcast", nodes=nodes, messages=messages, delay=0.1)
        spent = (round(results["seconds"]), results["mebibytes"])
        row(nodes, messages, delivered(results), results["sent"]["publish"], *spent)
        expect(results["reliability"] == 1 and results["mebibytes"] <= 4096, f"{nodes} nodes")


def relay_cost(router, run_length, count=20_000):
    """µs to take a message in, hear its verdict, relay it, and drop one duplicate."""
    for peer in range(20):
        router.peer_up(peer, ConnectionInfo(router.protocols[0]), 0)
        router.receive(peer, Rpc([Subscription("chat")]), 0)
    router.subscribe("chat", 0)
    router.take_effects()
    data, author, raw = bytes(256), bytes(38), bytes(400)
    messages = [TopicMessage("chat", data, author, n.to_bytes(8), raw=raw) for n in range(count)]
    frames = [Rpc((), messages[at : at + run_length]) for at in range(0, count, run_length)]
    began = time.process_time()
    for frame in frames:
        router.receive(0, frame, 0)
        [question] = router.take_effects()
        router.validated([(arrival, Verdict.ACCEPT) for arrival in question.arrivals], 0)
        router.receive(1, frame, 0)
        router.take_effects()
    return (time.process_time() - began) / count * 1e6


def cost():
    heading("Router", "µs, one message a frame", "µs, 100 a frame")
    for name, make in (
        ("floodsub", lambda: Floodsub(validate=True)),
        ("gossipsub 1.2", lambda: Gossipsub(Random(1), validate=True)),
    ):
        costs = [min(relay_cost(make(), length) for _ in range(3)) for length in (1, 100)]
        row(name, *(f"{cost:.1f}" for cost in costs))


def main():
    # Scale goes first, since a child's peak memory starts from its parent's.
    tables = [scale, published, large, routers, sybil, cost]
    print_tables(table_parser(__doc__, tables).parse_args())


if __name__ == "__main__":
    main()
