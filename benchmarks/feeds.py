"""First sync and live latency, beside ssb-db2 and Hypercore: `python -m benchmarks.feeds`.

The contenders take turns, and each figure is the median of the runs. Each side verifies and
commits as it does by default.
"""

import argparse
import asyncio
import tempfile
from functools import partial

from benchmarks.contenders import Arena, ebt_node, medians
from benchmarks.report import heading, machine, plot_bars, row
from tests.support.ssb_peer import SsbPeer

COLUMNS = {
    "rate": "messages a second",
    "receiver_cpu": "receiver CPU, µs",
    "sender_cpu": "sender CPU, µs",
    "memory": "receiver peak, MiB",
    "wire": "wire bytes",
    "disk": "disk bytes",
}
LIVE_POSTS = 200


def races(arena, scale):
    """Each work, with the peer's name and a way to run either side."""
    for feeds, each in ((100, int(1000 * scale)), (1, int(50_000 * scale))):
        sides = (partial(side, feeds, each) for side in (arena.ebt_node_classic, arena.ssb_db2))
        yield f"classic, {feeds} × {each:,}", "ssb-db2", *sides
    each = int(1000 * scale)
    for name, batch in (("appended in batches", 1000), ("appended one at a time", 1)):
        sides = (partial(side, 100, each, batch) for side in (arena.ebt_node_logs, arena.hypercore))
        yield f"logs, 100 × {each:,}, {name}", "Hypercore", *sides


def print_sides(work, peer, ours, theirs, keys):
    row(work, "ebt-node", *(ours[key] for key in keys))
    row("", peer, *(theirs[key] for key in keys))
    row("", "ratio", *(f"**{ours[key] / theirs[key]:.2f} ×**" for key in keys))


async def measure(options):
    print(machine())
    rates = []
    with tempfile.TemporaryDirectory(prefix="ebt-node-bench-") as folder:
        arena = Arena(folder)
        heading("work (CPU and bytes are for one message)", "", *COLUMNS.values())
        for work, peer, *sides in races(arena, options.scale):
            ours, theirs = await medians(options.runs, *sides)
            print_sides(work, peer, ours, theirs, COLUMNS)
            rates.append((work, {"ebt-node": ours["rate"], peer: theirs["rate"]}, peer))
        heading("work", "", "p50, ms", "p99, ms")
        kinds = ebt_node, lambda folder: SsbPeer(folder, "--throttle", 1)
        sides = (partial(arena.live, kind, LIVE_POSTS) for kind in kinds)
        ours, theirs = await medians(options.runs, *sides)
        print_sides("one live post", "ssb-db2, batch timer off", ours, theirs, ("p50", "p99"))
    return rates


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the message counts")
    parser.add_argument("--plot", metavar="FILE", help="draw the rates")
    options = parser.parse_args(arguments)
    rates = asyncio.run(measure(options))
    if options.plot:
        plot_bars("First sync, messages a second", rates, options.plot)


if __name__ == "__main__":
    main()
