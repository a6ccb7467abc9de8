"""Beside NATS JetStream and Valkey: `python -m benchmarks.native [PART…]`.

The sides take turns on the same work, with entries of 500 random bytes, and each figure is the
median of the runs. A peer needs `nats-server` (2.10 or later) or `valkey-server` on PATH, and its
own asyncio client. It is left out, with a notice, if either is missing.

The parts:
  appends   One append is awaited at a time, with no replica. CPU is the client's and the server's.
  live      From the call to append until a reader that waits at a replica has the value.
  batches   A new replica fetches 200,000 entries that were appended 1,000 at a time.
  singles   The same, but each was appended alone, and so for ebt-node is a signed block.

The sides:
  ebt-node  Its defaults: a private log that is shared with the reader, every append signed, every
            commit synced, and an encrypted connection. The writer is the library in this process,
            and the replica with its reader is the library in another. `appends` also calls a real
            `ebt-node serve`, by aiohttp on a kept-alive connection and by `Node.attach`.
  NATS      A JetStream stream on file, and its mirror on a leaf node. By default it syncs every
            two minutes, and with `sync_interval: always` after each write, on both servers.
  Valkey    XADD and XREAD, with `appendfsync always` on the primary and on its replica. A replica
            catches up by a snapshot, and is done when that is on its disk.
  floor     One signature and one synced `sqlite3` insert on one thread, and nothing else.
  HTTP with no append is `GET /healthz`: what aiohttp's client and server cost by themselves.

The peers neither sign nor encrypt. Their writer and their reader are clients in this process.
"""

import argparse
import asyncio
import base64
import os
import sqlite3
import tempfile
import time
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import NamedTuple

import aiohttp

from benchmarks.brokers import Nats, Valkey
from benchmarks.contenders import WARM_UP, Arena, ebt_node, medians, pause, percentiles
from benchmarks.report import heading, machine, plot_bars, row
from benchmarks.worker import ENTRY_BYTES, ON_UVLOOP, now_ms, run, usage
from ebt_node import Node
from ebt_node.storage.keys.identity import Identity
from tests.support.commands import Homes

APPENDS, WARM_UP_APPENDS, LIVE_ENTRIES, CATCH_UP_ENTRIES = 2000, 500, 200, 200_000
LIVE_PATIENCE_SECONDS = 30
SYNCED, DEFAULTS = "NATS, sync always", "NATS, defaults"
TITLES = {
    "appends": "appends a second",
    "cpu": "CPU, µs",
    "p50": "p50, ms",
    "p99": "p99, ms",
    "rate": "entries a second",
    "receiver_cpu": "receiver CPU, µs",
    "sender_cpu": "sender CPU, µs",
    "memory": "receiver peak, MiB",
}

# A side has a name, and some of these methods:
#   writer(arena)      gives `append(value)`, and the process id of its server, if it has one;
#   replicated(arena)  gives `append(value)`, and `watch(count)`, as `worker.arrivals` at a replica;
#   catch_up(arena, count, batch)  returns the figures of a first sync.


class Library:
    name = "ebt-node"

    @asynccontextmanager
    async def writer(self, arena):
        async with Node(arena.fresh()) as node:
            await node.share("log", Identity.generate().id)
            yield partial(node.append, "log"), None

    @asynccontextmanager
    async def replicated(self, arena):
        async with ebt_node(arena.fresh()) as replica, Node(arena.fresh()) as node:

            async def watch(count):
                return await replica.call("watch", feed=node.id, count=count)

            await node.share("log", replica.id)
            await replica.call("request_many", feeds=[node.id], log="log")
            await node.connect(replica.address)
            await node.caught_up(replica.id)
            yield partial(node.append, "log"), watch

    async def catch_up(self, arena, count, batch):
        return await arena.ebt_node_shared(count, batch, "random", private=True, read=1)


class Served:
    """`ebt-node serve` in another process. A subclass is a way to call it."""

    @asynccontextmanager
    async def writer(self, arena):
        with Homes(arena.fresh()) as homes:
            served = homes("served").serve()
            async with Node.attach(served.home.path) as node:
                await node.share("log", Identity.generate().id)
                async with self.appender(served, node) as append:
                    yield append, served.process.pid


class Http(Served):
    name = "ebt-node, by HTTP"

    @asynccontextmanager
    async def appender(self, served, node):
        headers = {"Authorization": f"Bearer {await node.create_token()}"}
        async with aiohttp.ClientSession(served.http, headers=headers) as session:

            async def append(value):
                body = {"log": "log", "values": [{"$bytes": base64.b64encode(value).decode()}]}
                async with session.post("/api/append", json=body) as response:
                    response.raise_for_status()
                    return await response.json()

            yield append


class RoundTrip(Served):
    name = "HTTP with no append"

    @asynccontextmanager
    async def appender(self, served, node):
        async with aiohttp.ClientSession(served.http, raise_for_status=True) as session:

            async def ask(value):
                async with session.get("/healthz") as response:
                    return await response.json()

            yield ask


class Attached(Served):
    name = "ebt-node, attached"

    @asynccontextmanager
    async def appender(self, served, node):
        yield partial(node.append, "log")


class Floor:
    name = "floor"

    @asynccontextmanager
    async def writer(self, arena):
        sign = Identity.generate().sign
        with closing(sqlite3.connect(arena.fresh(), isolation_level=None)) as db:
            db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE log (entry)"
            )

            async def append(value):
                db.execute("INSERT INTO log VALUES (?)", [value + sign(value)])

            yield append, None


def random_entries(count):
    return [os.urandom(ENTRY_BYTES) for _ in range(count)]


def scaled(count, scale):
    return max(1, round(count * scale))


async def appends(side, arena, scale):
    values = random_entries(scaled(APPENDS, scale))
    async with side.writer(arena) as (append, server):

        def cpu_seconds():
            return time.process_time() + (usage(server)["cpu_s"] if server else 0)

        for value in random_entries(scaled(WARM_UP_APPENDS, scale)):
            await append(value)
        cpu, start = cpu_seconds(), time.monotonic()
        for value in values:
            await append(value)
        seconds, cpu = time.monotonic() - start, cpu_seconds() - cpu
    return {"appends": len(values) / seconds, "cpu": cpu / len(values) * 1e6}


async def live(side, arena, scale):
    values, started = random_entries(WARM_UP + scaled(LIVE_ENTRIES, scale)), []
    async with side.replicated(arena) as (append, watch):
        watching = asyncio.create_task(watch(len(values)))
        for number, value in enumerate(values):
            await pause(number)
            started.append(now_ms())
            await append(value)
        seen = await asyncio.wait_for(watching, LIVE_PATIENCE_SECONDS)
    assert seen["values"] == [value.hex() for value in values]
    return percentiles([end - start for start, end in zip(started, seen["at_ms"], strict=True)])


async def catch_up(batch, side, arena, scale):
    return await side.catch_up(arena, scaled(CATCH_UP_ENTRIES, scale), batch)


class Part(NamedTuple):
    title: str
    measure: object
    # The sides that are not peers.
    ours: tuple
    columns: tuple
    # The peer that the ratios are to, and the columns that have one. Those are also drawn.
    beside: str
    compared: tuple


def _catch_up_part(title, batch):
    columns = "rate", "receiver_cpu", "sender_cpu", "memory"
    return Part(title, partial(catch_up, batch), (Library(),), columns, DEFAULTS, ("rate",))


_WRITERS = Library(), Attached(), Http(), Floor(), RoundTrip()
PARTS = {
    "appends": Part("single appends", appends, _WRITERS, ("appends", "cpu"), SYNCED, ("appends",)),
    "live": Part("append to replica", live, (Library(),), ("p50", "p99"), SYNCED, ("p50", "p99")),
    "batches": _catch_up_part("catch-up of batches", 1000),
    "singles": _catch_up_part("catch-up of single appends", 1),
}


def installed_peers(wanted):
    peers = []
    for peer in (Nats(is_synced=True), Nats(is_synced=False), Valkey()):
        if wanted.lower() not in peer.name.lower():
            continue
        if lack := peer.lacks():
            print(f"Left out: {peer.name}, since {lack}.")
        else:
            peers.append(peer)
    return peers


def print_table(part, figures):
    theirs = figures.get(part.beside)
    compared = part.compared if theirs else ()
    ratios = [f"{key} ÷ {part.beside}" for key in compared]
    heading(part.title, *(TITLES[key] for key in part.columns), *ratios)
    for name, side in figures.items():
        mark = "**" if name.startswith(Library.name) else ""
        ratios = [f"{mark}{side[key] / theirs[key]:.2f} ×{mark}" for key in compared]
        row(name, *(side[key] for key in part.columns), *ratios)


def panels(part, figures):
    for key in part.compared:
        better = "less" if TITLES[key].endswith("ms") else "more"
        bars = {name: side[key] for name, side in figures.items()}
        yield f"{part.title}: {TITLES[key]} ({better} is better)", bars, part.beside


async def measure(options):
    print(machine())
    peers, drawn = installed_peers(options.peers), []
    with tempfile.TemporaryDirectory(prefix="ebt-node-bench-") as folder:
        arena = Arena(folder)
        for part in (PARTS[name] for name in options.parts or PARTS):
            sides = *part.ours, *peers
            turns = (partial(part.measure, side, arena, options.scale) for side in sides)
            results = await medians(options.runs, *turns)
            figures = {side.name: result for side, result in zip(sides, results, strict=True)}
            print_table(part, figures)
            drawn += panels(part, figures)
    return drawn


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="all by default")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the entry counts")
    parser.add_argument("--peers", default="", metavar="TEXT", help="only those so named")
    parser.add_argument("--uvloop", action="store_true", help="for the library and every client")
    parser.add_argument("--plot", metavar="FILE", help="draw the figures that have a ratio")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{unknown.pop()!r} is none of {', '.join(PARTS)}")
    if options.uvloop:
        os.environ[ON_UVLOOP] = "1"
    drawn = run(measure(options))
    if options.plot:
        plot_bars(
            "Beside NATS JetStream and Valkey; ratios are to the dark bar", drawn, options.plot
        )


if __name__ == "__main__":
    main()
