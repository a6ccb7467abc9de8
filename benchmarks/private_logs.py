"""What privacy costs: `python -m benchmarks.private_logs`.

A private and a public log take turns, and each figure is the median of the runs. The receiver is
the private log's reader.
"""

import argparse
import asyncio
import tempfile
import time
from functools import partial

from benchmarks.contenders import Arena, medians
from benchmarks.report import heading, machine, row
from ebt_node import Node
from ebt_node.storage.keys.identity import Identity

READERS = 1000
WORKS = (("telemetry", 1000, 500_000), ("random", 1000, 200_000), ("telemetry", 1, 100_000))


async def many_readers(arena):
    """A revocation is whole only once the next append has granted a new key."""
    feeds = [Identity.generate().id for _ in range(READERS)]
    async with Node(arena.fresh()) as node:
        await node.append("log", 0)
        start = time.monotonic()
        await node.share("log", *feeds)
        shared = time.monotonic()
        await node.unshare("log", feeds[0])
        await node.append("log", 1)
        return {"share": shared - start, "revoke": time.monotonic() - shared}


async def main(folder, runs):
    arena = Arena(folder)
    print(machine())
    heading("entries", "log", "synced a second", "read a second", "wire bytes an entry")
    for kind, batch, count in WORKS:
        work = partial(arena.ebt_node_shared, count, batch, kind, read=count)
        sides = await medians(runs, partial(work, private=False), partial(work, private=True))
        names = f"{count:,} {kind}, in batches of {batch:,}", ""
        for name, access, side in zip(names, ("public", "private"), sides, strict=True):
            row(name, access, side["rate"], side["read"], side["wire"])
    (seconds,) = await medians(runs, partial(many_readers, arena))
    heading(f"share with {READERS:,} readers, s", "revoke one and append, s")
    row(*seconds.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(scratch, parser.parse_args().runs))
