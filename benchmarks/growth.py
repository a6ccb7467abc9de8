"""Whether work follows what changed: `python -m benchmarks.growth [PART…]`.

Each job runs at a tenth of its size and then at its size. A row gives the CPU time for each item at
both, their ratio, and the longest turn of the event loop at the full size. That turn is timed by
the loop thread's CPU time, and by the wall clock, which other programs on the machine add to.
"""

import argparse
import asyncio
import gc
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing
from itertools import count
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

from benchmarks.report import heading, machine, row
from benchmarks.watched import Turns
from ebt_node import Node
from ebt_node.node.node import services_of
from ebt_node.storage.db import database
from ebt_node.storage.feeds import indexes, writing
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

LOOPBACK = "127.0.0.1:0"
FOLLOWS_EACH = 150
TOPIC_NODES = 4
# By then, a topic's rounds of upkeep have slowed down to one in `max_interval`.
CALM_SECONDS = 80
IDLE_SECONDS = 30


class Cost(NamedTuple):
    items: int
    cpu_seconds: float
    # The longest turn by CPU time and by the wall clock. None for a job in another process.
    stall: tuple[float, float] | None = None

    @property
    def microseconds_each(self):
        return self.cpu_seconds / self.items * 1e6


class Trial:
    """One part at one size: its homes, and the cost of each of its jobs."""

    def __init__(self, folder, turns, tenths):
        self.costs = {}
        self._folder = folder
        self._turns = turns
        self._tenths = tenths
        self._serial = count()

    def scaled(self, size):
        return size * self._tenths // 10

    def fresh(self):
        return self._folder / f"{self._tenths}-{next(self._serial)}"

    @asynccontextmanager
    async def job(self, name, items):
        gc.collect()
        await asyncio.sleep(0)
        self._turns.longest, began = (0.0, 0.0), time.process_time()
        yield
        await asyncio.sleep(0)
        self.costs[name] = Cost(items, time.process_time() - began, self._turns.longest)

    def command(self, name, home, *words):
        command = [sys.executable, "-m", "ebt_node.cli", "--home", home, *words]
        self.costs[name] = Cost(1, median(_cpu_seconds(command) for _ in range(5)))


def _cpu_seconds(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


async def add_logs(node, logs):
    for start in range(0, logs, 100):
        await asyncio.gather(*(node.append(f"log-{n}", n) for n in range(start, start + 100)))


async def crowded_home(trial):
    """A home with many authors, of whom it follows one. Returns it, and their first messages.

    Each has one signed message. Its follows go straight into the index, since signing one and a
    half million messages would take minutes, and no job here reads them.
    """
    home, random = trial.fresh(), Random(1)
    authors = [Identity.from_seed(random.randbytes(32)) for _ in range(trial.scaled(10_000))]
    feeds = [author.id for author in authors]
    firsts = [
        classic.create(one, None, 1, {"type": "about", "about": one.id, "name": "Ann"}, 1)
        for one in authors
    ]
    async with Node(home) as node:
        await node.follow(feeds[0])
    insert = "INSERT INTO contacts SELECT id, ?, ? FROM feeds WHERE key = ?"
    with closing(database.open_writer(home / "store.sqlite")) as db, database.transaction(db):
        for first in firsts:
            writing.append(db, [first], 1)
            followed = random.sample(feeds, FOLLOWS_EACH)
            db.executemany(insert, [(feed, indexes.FOLLOW, first.feed) for feed in followed])
    return home, firsts


async def settled(node):
    """Wait until the node has worked out which feeds to fetch."""
    await services_of(node).scheduling.settle()


async def requests(trial):
    """2,000 requests, each for one of an author's 10,000 logs."""
    logs, calls = trial.scaled(10_000), trial.scaled(2_000)
    async with Node(trial.fresh(), listen=LOOPBACK) as author, Node(trial.fresh()) as reader:
        await add_logs(author, logs)
        await reader.request(author.id)
        await reader.sync(author.address)
        async with trial.job("a request, all at once", calls):
            await asyncio.gather(*(reader.request(author.id, log=f"log-{n}") for n in range(calls)))
        async with trial.job("a request, one by one", calls):
            for n in range(calls, 2 * calls):
                await reader.request(author.id, log=f"log-{n}")


async def holds(trial):
    """10,000 own logs, which are all held after a restore until a relay confirms them."""
    logs, home, backup = trial.scaled(10_000), trial.fresh(), trial.fresh()
    async with Node(trial.fresh(), listen=LOOPBACK, logs="*") as relay, Node(None) as stranger:
        async with Node(home) as author:
            async with trial.job("a new log", logs):
                await add_logs(author, logs)
            await relay.request(author.id)
            await author.sync(relay.address)
            await author.backup(backup)
        async with trial.job("restore, for each log", logs):
            await Node(home).restore(backup)
        async with Node(home, listen=LOOPBACK) as author:
            await stranger.connect(author.address)
            await stranger.caught_up(author.id)
            await author.append("log-0", 0, force=True)
            async with trial.job("an append beside the holds", 100):
                for n in range(100):
                    await author.append("log-0", n)
            async with trial.job("a forced append to a held log", 100):
                for n in range(100):
                    await author.append(f"log-{n + 1}", n, force=True)
            async with trial.job("status, for each log", logs):
                warnings = (await author.status()).warnings
            async with trial.job("the sync that lifts them, for each log", logs):
                await author.sync(relay.address)
            assert warnings and not (await author.status()).warnings


async def follows(trial):
    """10,000 authors who follow 150 each, with `hops = 3`."""
    home, firsts = await crowded_home(trial)
    feeds = [first.feed for first in firsts[1:FOLLOWS_EACH]]
    edges, copy = len(firsts) * FOLLOWS_EACH, shutil.copytree(home, trial.fresh())
    async with Node(copy, hops=3) as node, trial.job("149 follows one by one, an edge", edges):
        for feed in feeds:
            await node.follow(feed)
        await settled(node)
    async with Node(home, hops=3) as node, trial.job("149 follows at once, an edge", edges):
        await node.publish_many({"type": "contact", "contact": f, "following": True} for f in feeds)
        await settled(node)
    async with AsyncExitStack() as stack:
        async with trial.job("start, an edge", edges):
            node = await stack.enter_async_context(Node(home, hops=3))
        async with trial.job("what `sync --logs x` adds, a call", 100):
            for _ in range(100):
                with services_of(node).scheduling.widened(0, ["x"]):
                    await settled(node)
                await asyncio.sleep(0)
        async with trial.job("149 unfollows at once, an edge", edges):
            await node.publish_many({"type": "contact", "contact": feed} for feed in feeds)
            await settled(node)


async def commands(trial):
    """Each command in a process of its own, on the home of `follows`."""
    home, firsts = await crowded_home(trial)
    (home / "config.toml").write_text("hops = 3\n")
    async with Node(home) as node:
        followed = [first.feed for first in firsts[1:FOLLOWS_EACH]]
        await node.publish_many(
            {"type": "contact", "contact": feed, "following": True} for feed in followed
        )
    feed = firsts[-1].feed
    for words in (
        ["whoami"],
        ["read", feed],
        ["get", ids.message_id(firsts[-1].id)],
        ["publish", "hello"],
        ["append", "sensor", "21.5"],
        ["share", "sensor", feed],
        ["follow", feed],
    ):
        trial.command(f"`{words[0]}`", home, *words)


async def topics(trial):
    """Four connected episub nodes, each in 1,000 topics on which nothing is sent."""
    names = [f"topic-{n}" for n in range(trial.scaled(1_000))]
    each = len(names) * TOPIC_NODES
    async with AsyncExitStack() as stack:
        nodes = []
        for _ in range(TOPIC_NODES):
            node = await stack.enter_async_context(Node(None, listen=LOOPBACK, router="episub"))
            for other in nodes:
                await node.connect(other.address)
            nodes.append(node)
        async with trial.job("a second of a new topic", each * CALM_SECONDS):
            for name in names:
                for node in nodes:
                    await stack.enter_async_context(node.subscribe(name))
                await asyncio.sleep(0)
            await asyncio.sleep(CALM_SECONDS)
        async with trial.job("a second of an idle topic", each * IDLE_SECONDS):
            await asyncio.sleep(IDLE_SECONDS)
        for topic in await nodes[0].topics():
            assert len(topic.eager + topic.lazy) == TOPIC_NODES - 1


async def readers(trial):
    """One log with 100,000 readers."""
    random = Random(1)
    feeds = [Identity.from_seed(random.randbytes(32)).id for _ in range(trial.scaled(100_000))]
    async with Node(trial.fresh()) as node:
        await node.append("news", 0)
        async with trial.job("share, for each reader", len(feeds) - 100):
            await node.share("news", *feeds[100:])
        await services_of(node).committer.flush()
        async with trial.job("share with one more", 100):
            for feed in feeds[:100]:
                await node.share("news", feed)
        async with trial.job("an append", 100):
            for n in range(100):
                await node.append("news", n)
        async with trial.job("unshare one and append, for each reader", len(feeds)):
            await node.unshare("news", feeds[0])
            await node.append("news", 0)


PARTS = {part.__name__: part for part in (requests, holds, follows, commands, topics, readers)}


async def main(names, turns):
    print(machine())
    for name in names:
        with tempfile.TemporaryDirectory(prefix="ebt-node-bench-") as folder:
            small, full = (Trial(Path(folder), turns, tenths) for tenths in (1, 10))
            for trial in (small, full):
                await PARTS[name](trial)
        heading(name, "µs at a tenth", "µs", "ratio", "longest turn, CPU ms", "wall ms")
        for job, cost in full.costs.items():
            before, after = small.costs[job].microseconds_each, cost.microseconds_each
            stall = [seconds * 1000 for seconds in cost.stall] if cost.stall else ["", ""]
            row(job, before, after, after / before, *stall)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    chosen = parser.parse_args().parts or list(PARTS)
    if not set(chosen) <= set(PARTS):
        sys.exit(parser.format_help())
    selector = Turns()
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        runner.run(main(chosen, selector))
