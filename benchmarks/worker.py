"""An ebt-node in a process of its own, driven by JSON lines as the JavaScript peers are.

Fields named *_ms are readings of the system-wide monotonic clock.
"""

import asyncio
import json
import os
import random
import re
import shutil
import sys
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import uvloop

from ebt_node import Node
from ebt_node.storage.keys.identity import Identity, write_secret

ENTRY_BYTES = 500
# A variable of the environment, so that it reaches every process of a benchmark.
ON_UVLOOP = "BENCHMARK_ON_UVLOOP"


def run(work):
    return uvloop.run(work) if os.environ.get(ON_UVLOOP) else asyncio.run(work)


def reading(number):
    """Telemetry: a few fields that repeat, and three that are noisy."""
    dice = random.Random(number)
    return {
        "device": "pump-0017",
        "time": 1_700_000_000_000 + 1000 * number + dice.randrange(20),
        "celsius": round(dice.gauss(21, 2), 1),
        "pressure": round(dice.gauss(1013, 5), 1),
        "rpm": dice.randrange(1400, 1500),
        "status": "running",
    }


ENTRIES = {"random": lambda _: os.urandom(ENTRY_BYTES), "telemetry": reading}


def now_ms():
    return time.monotonic() * 1000


def usage(pid="self"):
    """Of a process and its children. Not getrusage, whose peak includes the parent's."""
    children = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    cpu, peak = 0, 0
    for process in (Path(f"/proc/{name}") for name in (pid, *chain(*children))):
        with suppress(FileNotFoundError, ProcessLookupError):  # A child may end at any time.
            # Its own time, and that of the children that have ended.
            ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:15]
            cpu += sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
            status = (process / "status").read_text()
            peak += sum(map(int, re.findall(r"VmHWM:\s*(\d+)", status))) / 1024
    return {"cpu_s": cpu, "peak_rss_mb": peak}


async def arrivals(values, count):
    """When each of the first `count` values of a live reader came, and what it was."""
    seen = [(await anext(values), now_ms()) for _ in range(count)]
    return {"values": [value.hex() for value, _ in seen], "at_ms": [at for _, at in seen]}


class Commands:
    def __init__(self, node, home, stack):
        self.node = node
        self.home = Path(home)
        self.stack = stack

    async def load(self, file):
        return asdict(await self.node.import_archive(file))

    async def create(self, count, blocks, batch):
        for log in range(count):
            for start in range(0, blocks, max(batch, 1000)):
                size = min(max(batch, 1000), blocks - start)
                entries = [os.urandom(ENTRY_BYTES) for _ in range(size)]
                batches = (entries[at : at + batch] for at in range(0, size, batch))
                await asyncio.gather(*(self.node.append(f"log-{log}", *each) for each in batches))

    async def create_shared(self, count, batch, values, reader):
        """The log `log`, which is public if it has no reader."""
        if reader is not None:
            await self.node.share("log", reader)
        for start in range(0, count, 1000):
            entries = [ENTRIES[values](at) for at in range(start, min(start + 1000, count))]
            batches = (entries[at : at + batch] for at in range(0, len(entries), batch))
            public = reader is None
            await asyncio.gather(*(self.node.append("log", *one, public=public) for one in batches))

    async def read_log(self, feed, start):
        began = time.monotonic()
        count = sum([1 async for _ in self.node.read(feed, log="log", start=start)])
        return {"count": count, "seconds": time.monotonic() - began}

    async def watch(self, feed, count):
        entries = self.node.read(feed, log="log", live=True)
        return await arrivals((entry.value async for entry in entries), count)

    async def whoami(self):
        return {"id": self.node.id}

    async def admit(self, members):
        for start in range(0, len(members), 1000):
            await asyncio.gather(*map(self.node.follow, members[start : start + 1000]))

    async def request_many(self, feeds, log=None, keep=None):
        await self.node.request(*feeds, log=log, keep=keep)

    async def sync(self, address):
        return asdict(await self.node.sync(address, timeout=600))

    async def connect(self, address):
        await self.node.connect(address)

    async def crowd(self, address, source, count):
        """Connect many more nodes, each with a key of its own and a copy of the store `source`."""
        for number in range(count):
            home = self.home / f"peer-{number}"
            home.mkdir()
            shutil.copy(Path(source) / "store.sqlite", home)
            write_secret(home / "secret", Identity.generate())
            peer = await self.stack.enter_async_context(Node(home))
            server = await peer.connect(address)
            await peer.request(server.id, *await peer.clock())
            await peer.caught_up(server.id)

    async def publish(self, content):
        started_ms = now_ms()
        await self.node.publish(content)
        return {"started_ms": started_ms}

    async def wait(self, feed, seq):
        await anext(self.node.read(feed, start=seq, live=True))
        return {"at_ms": now_ms()}

    async def stats(self):
        peers = (await self.node.status()).peers
        return usage() | {"peers": peers}

    async def stop(self):
        pass


async def main(home, kind=Commands, **options):
    requests = asyncio.StreamReader(limit=1 << 30)
    protocol = asyncio.StreamReaderProtocol(requests)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    options.setdefault("listen", "127.0.0.1:0")
    async with Node(home, **options) as node, AsyncExitStack() as stack:
        commands = kind(node, home, stack)
        address = node.address if options["listen"] else None
        print(json.dumps({"id": node.id, "address": address}), flush=True)
        async for line in requests:
            fields = json.loads(line)
            answer = await getattr(commands, fields.pop("cmd"))(**fields)
            print(json.dumps({"ok": True, **(answer or {})}), flush=True)


if __name__ == "__main__":
    run(main(sys.argv[1]))
