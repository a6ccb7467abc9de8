"""How ebt-node grows with its load: `python -m benchmarks.scale [PART…]`."""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from statistics import median

from benchmarks.contenders import (
    Arena,
    authors_in,
    disk_bytes,
    ebt_node,
    live_delays,
    medians,
    percentile,
)
from benchmarks.report import heading, machine, row
from ebt_node import Node

IDLE_SECONDS = 65  # Longer than every periodic task's interval.


async def messages(arena):
    await _sizes(arena, (100, 1000), (100, 10_000))


async def feeds(arena):
    await _sizes(arena, (10_000, 1), (100_000, 1))


async def _sizes(arena, *shapes):
    heading("feeds × messages", "µs a message", "receiver peak, MiB", "start-up, ms")
    results = await medians(3, *(partial(arena.ebt_node_classic, *shape) for shape in shapes))
    for (feeds, each), figures in zip(shapes, results, strict=True):
        home, _ = await arena.classic_feeds(feeds, each)
        start_up = median([await _start_up_ms(home) for _ in range(5)])
        row(f"{feeds:,} × {each:,}", 1e6 / figures["rate"], figures["memory"], start_up)


async def _start_up_ms(home):
    started = time.monotonic()
    async with ebt_node(home):
        return (time.monotonic() - started) * 1000


async def reconnect(arena):
    """Bytes both ways, handshake included, over 10,000 unchanged feeds."""
    home, feeds = await arena.classic_feeds(10_000, 1)
    heading("10,000 feeds", "bytes")
    async with ebt_node(home) as hub, Node(arena.fresh()) as client:
        await client.request(*feeds)
        for step in ("first sync", "first reconnect", "second reconnect"):
            result = await client.sync(hub.address)
            row(step, result.bytes_in + result.bytes_out)


async def tail(arena):
    """A peer that keeps the last 100 entries of a log which starts at a million, and grows."""
    heading("log length", "entries fetched", "seconds", "bytes on disk")
    home = arena.fresh()
    async with ebt_node(arena.fresh()) as author:
        length = 0
        for growth in (1_000_000, 100_000, 100_000):
            await author.call("create", count=1, blocks=growth, batch=100)
            length += growth
            async with Node(home) as reader:
                await reader.request(author.id, log="log-0", keep=100)
                result = await reader.sync(author.address)
                held = [entry.sequence async for entry in reader.read(author.id, log="log-0")]
            assert held == list(range(length - 99, length + 1))
            row(length, result.received, result.seconds, disk_bytes(home))


async def hub(arena, peers=200, newcomers=3):
    """One node with 200 connected peers, each of which replicates all its 10,000 feeds."""
    source, _ = await arena.classic_feeds(10_000, 1)
    bulk = arena.corpus(100, 1000, seed="bulk")
    home = shutil.copytree(source, arena.fresh())
    heading(f"{peers} peers over 10,000 feeds", "")
    async with (
        ebt_node(home) as server,
        ebt_node(arena.fresh()) as watcher,
        AsyncExitStack() as stack,
    ):
        crowd = await stack.enter_async_context(ebt_node(arena.fresh()))
        await crowd.call("crowd", address=server.address, source=str(source), count=peers)
        await watcher.call("request_many", feeds=[server.id])
        await watcher.call("connect", address=server.address)
        delays = await live_delays(server, watcher, 100)
        await asyncio.sleep(IDLE_SECONDS / 2)  # The peers' clocks are saved meanwhile.
        before = await server.call("stats")
        await asyncio.sleep(IDLE_SECONDS)
        after = await server.call("stats")
        assert after["peers"] == peers + 1
        row("idle, % of a core", (after["cpu_s"] - before["cpu_s"]) / IDLE_SECONDS * 100)
        row("peak memory, MiB", after["peak_rss_mb"])
        _latency_row("live post, quiet", delays)

        await server.call("load", file=str(bulk))
        late = [await stack.enter_async_context(ebt_node(arena.fresh())) for _ in range(newcomers)]
        for peer in late:
            await peer.call("request_many", feeds=authors_in(bulk))
        syncs = asyncio.gather(*(peer.call("sync", address=server.address) for peer in late))
        delays = []
        while not syncs.done():
            delays += await live_delays(server, watcher, 1, first=101 + len(delays))
        await syncs
        _latency_row(f"live post, during {newcomers} first syncs", delays)


def _latency_row(name, delays):
    row(f"{name}: p50, p99 in ms", f"{percentile(delays, 0.5):.1f}, {percentile(delays, 0.99):.1f}")


PARTS = {part.__name__: part for part in (messages, feeds, reconnect, tail, hub)}


async def main(names):
    print(machine())
    with tempfile.TemporaryDirectory(prefix="ebt-node-bench-") as folder:
        arena = Arena(folder)
        for name in names:
            await PARTS[name](arena)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    chosen = parser.parse_args().parts or list(PARTS)
    sys.exit(asyncio.run(main(chosen)) if set(chosen) <= set(PARTS) else parser.format_help())
