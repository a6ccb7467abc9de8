"""The same work for ebt-node, ssb-db2 and Hypercore: a sender and a receiver on loopback.

Each sender is restarted after it is filled, which keeps that cost out of its figures.
"""

import asyncio
import json
import math
import shutil
import sys
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path
from statistics import median

from tests.support.npm import peer_folder
from tests.support.ssb_peer import Child, SsbPeer, make_corpus

LONG_MS = 30 * 60_000
WARM_UP = 5
POST = {"type": "post", "text": "x" * 170}


def ebt_node(folder):
    return Child(sys.executable, Path(__file__).with_name("worker.py"), folder)


def watched(folder, **options):
    return Child(sys.executable, "-m", "benchmarks.watched", folder, json.dumps(options))


def hypercore(folder):
    script = peer_folder("ssb") / "bench-hypercore.js"
    return Child("node", "--no-deprecation", script, "--worker", folder)


def disk_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def authors_in(corpus):
    with corpus.open("rb") as lines:
        return list(dict.fromkeys(line.partition(b'"author":"')[2][:53].decode() for line in lines))


def percentile(samples, share):
    return sorted(samples)[math.ceil(share * len(samples)) - 1]


def percentiles(delays):
    """Of those after the warm-up."""
    return {"p50": percentile(delays[WARM_UP:], 0.5), "p99": percentile(delays[WARM_UP:], 0.99)}


async def pause(number):
    """Uneven gaps, so that no timer can fall in step with the posts."""
    await asyncio.sleep((5 + number * 37 % 50) / 1000)


def sync_figures(messages, seconds, before, after):
    """`before` and `after` hold the sender's `usage`, and then the receiver's."""
    sender, receiver = (
        end["cpu_s"] - start["cpu_s"] for start, end in zip(before, after, strict=True)
    )
    return {
        "rate": messages / seconds,
        "receiver_cpu": receiver / messages * 1e6,
        "sender_cpu": sender / messages * 1e6,
        "memory": after[1]["peak_rss_mb"],
    }


async def medians(runs, *sides):
    """The sides take turns, so that a change in the machine's speed meets them all."""
    results = [[await side() for side in sides] for _ in range(runs)]
    return [
        {key: median(run[key] for run in side) for key in side[0]}
        for side in zip(*results, strict=True)
    ]


class Arena:
    """Makes each sender's data once, and measures a first sync from it as often as asked."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._serial = count()
        self._filled = {}

    def fresh(self):
        return self.folder / str(next(self._serial))

    def corpus(self, feeds, messages, seed="corpus"):
        path = self.folder / f"{seed}-{feeds}x{messages}.ndjson"
        return path if path.exists() else make_corpus(path, feeds, messages, seed)

    async def filled(self, kind, command, **fields):
        """The folder of a peer of this kind after one command, and that command's answer."""
        key = (kind, command, *fields.values())
        if key not in self._filled:
            folder = self.fresh()
            async with kind(folder) as peer:
                self._filled[key] = folder, await peer.call(command, **fields)
                await peer.call("stop")
        return self._filled[key]

    async def classic_feeds(self, feeds, messages):
        """An ebt-node's home that holds the corpus, and the ids of its feeds."""
        file = self.corpus(feeds, messages)
        folder, _ = await self.filled(ebt_node, "load", file=str(file))
        return folder, authors_in(file)

    async def ebt_node_classic(self, feeds, messages):
        folder, authors = await self.classic_feeds(feeds, messages)
        async with self._timed(ebt_node, folder, feeds * messages) as (sender, receiver, race):
            await receiver.call("request_many", feeds=authors)
            await race.run(receiver.call("sync", address=sender.address))
            assert race.result["received"] == feeds * messages
        return race.figures

    async def ebt_node_logs(self, logs, entries, batch):
        folder, _ = await self.filled(ebt_node, "create", count=logs, blocks=entries, batch=batch)
        async with self._timed(ebt_node, folder, logs * entries) as (sender, receiver, race):
            for log in range(logs):
                await receiver.call("request_many", feeds=[sender.id], log=f"log-{log}")
            await race.run(receiver.call("sync", address=sender.address))
            assert race.result["received"] == logs * entries + logs  # Each log is announced.
        return race.figures

    async def ebt_node_shared(self, entries, batch, values, *, private, read):
        """One log, whose reader is the receiver. That then reads the last `read` entries."""
        blank, reader = await self.filled(ebt_node, "whoami")
        fields = {"count": entries, "batch": batch, "values": values}
        reader = reader["id"] if private else None
        folder, _ = await self.filled(ebt_node, "create_shared", **fields, reader=reader)
        async with self._timed(ebt_node, folder, entries, blank) as (sender, receiver, race):
            await receiver.call("request_many", feeds=[sender.id], log="log")
            await race.run(receiver.call("sync", address=sender.address))
            assert race.result["received"] >= entries
            done = await receiver.call("read_log", feed=sender.id, start=entries - read + 1)
            assert done["count"] == read
        return race.figures | {"read": read / done["seconds"]}

    async def ssb_db2(self, feeds, messages):
        folder, loaded = await self.filled(SsbPeer, "load", file=str(self.corpus(feeds, messages)))
        async with self._timed(SsbPeer, folder, feeds * messages) as (sender, receiver, race):

            async def sync():
                dial = await receiver.call("connect", address=sender.address)
                done = await receiver.call("wait_total", count=feeds * messages, timeout_ms=LONG_MS)
                return {"seconds": (done["flushed_ms"] - dial["started_ms"]) / 1000}

            for peer in (sender, receiver):
                await peer.call("request_many", feeds=loaded["feeds"])
            await race.run(sync())
        return race.figures

    async def hypercore(self, cores, blocks, batch):
        folder, made = await self.filled(
            hypercore, "create", count=cores, blocks=blocks, batch=batch
        )
        async with self._timed(hypercore, folder, cores * blocks) as (sender, receiver, race):
            for peer in (sender, receiver):
                await peer.call("open", keys=made["keys"])
            await race.run(receiver.call("sync", port=sender.port, blocks=blocks))
        return race.figures

    async def live(self, kind, samples):
        """From the call to publish until the other process has checked and stored the post."""
        async with kind(self.fresh()) as sender, kind(self.fresh()) as receiver:
            await receiver.call("request_many", feeds=[sender.id])
            await receiver.call("connect", address=sender.address)
            return percentiles(await live_delays(sender, receiver, WARM_UP + samples))

    @asynccontextmanager
    async def _timed(self, kind, source, messages, blank=None):
        """The receiver starts from a copy of the folder `blank`, if there is one."""
        target = shutil.copytree(blank, self.fresh()) if blank else self.fresh()
        async with kind(source) as sender, kind(target) as receiver:
            yield sender, receiver, (race := _Race(sender, receiver, messages))
            for peer in (sender, receiver):
                await peer.call("stop")
        race.figures["disk"] = disk_bytes(target) / messages
        shutil.rmtree(target)


async def live_delays(sender, receiver, posts, first=1):
    delays = []
    for seq in range(first, first + posts):
        waiting = asyncio.create_task(receiver.call("wait", feed=sender.id, seq=seq))
        await pause(seq)
        sent = await sender.call("publish", content=POST)
        delays.append((await waiting)["at_ms"] - sent["started_ms"])
    return delays


class _Race:
    def __init__(self, sender, receiver, messages):
        self._peers = sender, receiver
        self._messages = messages

    async def run(self, sync):
        before = [await peer.call("stats") for peer in self._peers]
        self.result = await sync
        after = [await peer.call("stats") for peer in self._peers]
        wire = after[1] | self.result
        self.figures = sync_figures(self._messages, self.result["seconds"], before, after)
        self.figures["wire"] = (wire["bytes_in"] + wire["bytes_out"]) / self._messages
