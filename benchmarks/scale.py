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
    watched,
)
from benchmarks.report import heading, machine, row
from ebt_node import Node

IDLE_SECONDS = 65  # Longer than every periodic task's interval.
# So that the receiver's peak is the node's, and not that of one long line of JSON.
REQUESTS_A_CALL = 1000
STAGES = ("first sync", "start", "reconnect")


async def messages(arena):
    shapes = (100, 1000), (100, 10_000)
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


async def feeds(arena, sizes=(10_000, 100_000), runs=3):
    """A first sync of feeds with one message each. Then both nodes start again, and reconnect."""
    results = await medians(runs, *(partial(_many_feeds, arena, size) for size in sizes))
    heading("feeds", *sizes, "ratio")
    for name in results[0]:
        figures = [figures[name] for figures in results]
        row(name, *figures, figures[-1] / figures[0] if name.startswith("µs") else "")


async def _many_feeds(arena, size):
    source, authors = await arena.classic_feeds(size, 1)
    homes = shutil.copytree(source, arena.fresh()), arena.fresh()
    async with watched(homes[0]) as sender, watched(homes[1]) as receiver:
        for start in range(0, size, REQUESTS_A_CALL):
            await receiver.call("request_many", feeds=authors[start : start + REQUESTS_A_CALL])
        before = [await node.call("cost") for node in (sender, receiver)]
        result = await receiver.call("sync", address=sender.address)
        synced = [await node.call("cost") for node in (sender, receiver)]
        assert result["received"] == size
    async with watched(homes[0]) as sender, watched(homes[1]) as receiver:
        started = [await node.call("cost") for node in (sender, receiver)]
        again = await receiver.call("sync", address=sender.address)
        reconnected = [await node.call("cost") for node in (sender, receiver)]
    for home in homes:
        shutil.rmtree(home)
    figures = {
        "µs a message": result["seconds"] / size * 1e6,
        "µs of the sender's CPU": (synced[0]["cpu_s"] - before[0]["cpu_s"]) / size * 1e6,
        "µs of the receiver's CPU": (synced[1]["cpu_s"] - before[1]["cpu_s"]) / size * 1e6,
        "receiver's peak, MiB": synced[1]["peak_rss_mb"],
        "sender's peak, MiB": synced[0]["peak_rss_mb"],
        "reconnect, ms": again["seconds"] * 1000,
    }
    for stage, costs in zip(STAGES, (synced, started, reconnected), strict=True):
        for key, clock in ("stall_cpu_ms", "CPU"), ("stall_ms", "wall time"):
            figures[f"{stage}: longest turn, ms of {clock}"] = max(cost[key] for cost in costs)
    return figures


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
        async with Node(home) as reader:
            reader_id, length = reader.id, 0
        for growth in (1_000_000, 100_000, 100_000):
            await author.call(
                "create_shared", count=growth, batch=100, values="random", reader=reader_id
            )
            length += growth
            async with Node(home) as reader:
                await reader.request(author.id, log="log", keep=100)
                result = await reader.sync(author.address)
                held = [entry.sequence async for entry in reader.read(author.id, log="log")]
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
