"""The pipeline's CPU time and memory, beside a plain process pool that only verifies.

Run it as `python -m benchmarks.pipeline`. With `--through`, the largest corpus goes on from the
lake into a node, which must pass `verify` and serve the JavaScript SSB peer.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from ebt_node import Node
from ebt_node.storage.archive.ndjson import parse_line
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from tests.support.commands import COMMAND
from tests.support.ssb_peer import SsbPeer

SMALL_FEEDS = 500
POOL_BYTES = 8 << 20
SAMPLE_SECONDS = 0.2
COLUMNS = (
    "job",
    "messages",
    "wall s",
    "CPU s",
    "CPU µs each",
    "against pool",
    "Python driver MiB",
    "JVM MiB",
)


def author(number):
    return Identity.from_seed(number.to_bytes(32))


def write_feed(folder, number, count):
    rng, identity, previous = random.Random(number), author(number), None
    words = [rng.randbytes(rng.randint(1, 4)).hex() for _ in range(2000)]
    with (folder / str(number)).open("wb") as file:
        for sequence in range(1, count + 1):
            if rng.random() < 0.03:
                contact = author(rng.randint(0, SMALL_FEEDS)).id
                content = {"type": "contact", "contact": contact, "following": True}
            else:
                content = {"type": "post", "text": " ".join(rng.choices(words, k=30))}
            time_ms = 1_600_000_000_000 + sequence * 10**11 // count
            record = classic.create(identity, previous, sequence, content, time_ms)
            previous, key = record.id, ids.message_id(record.id).encode()
            file.write(b'{"key":"%b","value":%b,"timestamp":0}\n' % (key, record.body))


def feed_lengths(size):
    """One feed holds half of the messages."""
    return [size // 2] + [size // 2 // SMALL_FEEDS] * SMALL_FEEDS


def make_archive(path, size):
    with tempfile.TemporaryDirectory(dir=path.parent) as name, multiprocessing.Pool() as pool:
        folder = Path(name)
        pool.starmap(write_feed, [(folder, *feed) for feed in enumerate(feed_lengths(size))], 1)
        lines = [line for file in folder.iterdir() for line in file.read_bytes().splitlines(True)]
    lines.sort()  # By id, which is as good as a shuffle.
    with path.open("wb") as file:
        file.writelines(lines)


def verify_range(path, start):
    """Parse the lines that start in this range, and check each signature and id."""
    good = 0
    with open(path, "rb") as file:
        file.seek(start)
        at = start + (len(file.readline()) if start else 0)
        while at <= start + POOL_BYTES and (line := file.readline()):
            at += len(line)
            found = parse_line(line)
            good += classic.check_one(found.body).id == found.claimed_id
    return good


def run_pool(path):
    with multiprocessing.Pool() as pool:
        ranges = [(path, start) for start in range(0, os.path.getsize(path), POOL_BYTES)]
        print(json.dumps({"good": sum(pool.starmap(verify_range, ranges, 1))}))


def family_of(process):
    with suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def measure(*command):
    """What a command prints, its wall and CPU seconds, and the peak MiB of it and of its JVM."""
    started, cpu, peaks = time.monotonic(), {}, Counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE) as child:
        top = psutil.Process(child.pid)
        while child.poll() is None:
            # Sampled, since nobody waits for Spark's workers, and so no total holds their time.
            for process in family_of(top):
                with suppress(psutil.Error):
                    cpu[process] = sum(process.cpu_times()[:2])
                    kind = "driver" if process == top else process.name()
                    peaks[kind] = max(peaks[kind], process.memory_info().rss >> 20)
            time.sleep(SAMPLE_SECONDS)
        if child.returncode:
            sys.exit(f"{command} failed")
        printed = json.loads(child.stdout.read())
    return printed, time.monotonic() - started, sum(cpu.values()), peaks["driver"], peaks["java"]


def show(job, size, pool_cpu, wall, cpu, driver, jvm):
    cells = job, f"{size:,}", f"{wall:.0f}", f"{cpu:.0f}", f"{cpu / size * 1e6:.0f}"
    memory = (f"{driver:,.0f}", f"{jvm:,.0f}") if jvm else ("", "")
    print("|", " | ".join([*cells, f"{cpu / pool_cpu:.2f}", *memory]), "|", flush=True)


async def serve_to_javascript(home, folder, size):
    feeds = [author(number).id for number in range(SMALL_FEEDS + 1)]
    async with Node(home, listen="127.0.0.1:0") as node, SsbPeer(folder / "peer") as peer:
        await peer.call("request_many", feeds=feeds)
        await peer.call("connect", address=node.address)
        await peer.call("wait_total", count=size, timeout_ms=3_600_000)
        clock = (await peer.call("clock"))["clock"]
    assert [clock[feed] for feed in feeds] == feed_lengths(size)
    print(f"The JavaScript peer fetched and checked all {size:,} messages.")


@dataclass
class Trial:
    size: int
    folder: Path
    flags: list[str]
    pool_cpu: float = 0

    @property
    def archive(self):
        return self.folder / f"{self.size}.ndjson"

    def into_the_lake(self, runs):
        if not self.archive.exists():
            make_archive(self.archive, self.size)
        # They take turns, so that a change in the machine's speed meets both.
        sides = zip(*[(self.pool(), self.ingest()) for _ in range(runs)], strict=True)
        pool, ingest = ([*map(median, zip(*side, strict=True))] for side in sides)
        self.pool_cpu = pool[1]
        show("pool", self.size, self.pool_cpu, *pool)
        show("ingest", self.size, self.pool_cpu, *ingest)

    def pool(self):
        printed, *costs = measure(sys.executable, "-m", __spec__.name, "--pool", self.archive)
        assert printed == {"good": self.size}
        return costs

    def ingest(self):
        shutil.rmtree(self.folder / "lake", ignore_errors=True)
        expected = {"added": self.size, "rejected": 0, "forks": 0, "gaps": 0}
        return self.job(expected, "ingest", self.archive)

    def into_a_node(self):
        home = self.folder / "home"
        for flags in (["--trust-lake"], []):
            shutil.rmtree(home, ignore_errors=True)
            costs = self.job({"messages": self.size}, "load", home, *flags)
            show(" ".join(["load", *flags]), self.size, self.pool_cpu, *costs)
        _, *costs = measure(COMMAND, "--home", home, "verify", "--json")
        show("verify", self.size, self.pool_cpu, *costs)
        shutil.rmtree(self.folder / "peer", ignore_errors=True)
        asyncio.run(serve_to_javascript(home, self.folder, self.size))

    def job(self, expected, name, path, *flags):
        common = "--lake", self.folder / "lake", "--json", *self.flags
        printed, *costs = measure(COMMAND, "pipeline", name, path, *flags, *common)
        assert expected.items() <= printed.items(), printed
        return costs


def main(sizes, runs, through, folder, flags):
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    trials = [Trial(size, folder, flags) for size in sorted(sizes)]
    for trial in trials:
        trial.into_the_lake(runs)
    if through:
        trials[-1].into_a_node()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--runs", type=int, default=3, help="of the pool and of ingest")
    parser.add_argument("--through", action="store_true", help="go on into a node")
    parser.add_argument("--folder", type=Path, help="keep the files here, and reuse the archives")
    parser.add_argument("--conf", action="append", default=[], help="a Spark setting")
    parser.add_argument("--pool", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if any(size <= 0 or size % (2 * SMALL_FEEDS) for size in given.sizes):
        parser.error(f"each size must be a multiple of {2 * SMALL_FEEDS}")
    if given.pool:
        run_pool(given.pool)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            folder = given.folder or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            flags = [f"--conf={one}" for one in given.conf]
            main(given.sizes, given.runs, given.through, folder, flags)
