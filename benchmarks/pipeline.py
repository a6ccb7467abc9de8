"""The pipeline's CPU time and memory, beside a plain process pool that only verifies.

Run it as `python -m benchmarks.pipeline`. With `--through`, the largest corpus goes on from the
lake into a node, which must pass `verify` and serve the JavaScript SSB peer. With `--growth`, it
measures instead what 1,000 more messages cost in a lake of each size.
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
from ebt_node.storage.archive.ndjson import archive_line, parse_line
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


def make_continuation(path, lake):
    """The next 1,000 messages: half of the longest feed, and one of each of the others."""
    from deltalake import DeltaTable  # Here, so that the pool does not pay for loading it.

    rows = DeltaTable(lake / "stretches").to_pyarrow_dataset().to_table().to_pylist()
    heads = {row["feed"]: (row["last_sequence"], ids.message_hash(row["id"])) for row in rows}
    with path.open("wb") as file:
        for number, count in enumerate(feed_lengths(1000)):
            last, previous = heads[author(number).id]
            for sequence in range(last + 1, last + count + 1):
                # Their times lie among those of the lake, which therefore rule out no file.
                content, time_ms = {"type": "post"}, 1_600_000_000_000 + number * 10**11 // 500
                record = classic.create(author(number), previous, sequence, content, time_ms)
                previous = record.id
                file.write(archive_line(record.feed, record.body, 0))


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


def run_warm(lakes, more):
    """The CPU seconds of the last of several ingests in one session, which has then started up."""
    from ebt_node import pipeline

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in family_of(psutil.Process()))

    with pipeline.spark_session() as spark:
        for lake in lakes:
            before = used()
            assert pipeline.ingest(spark, lake, more).counts["added"] == 1000
        print(json.dumps(used() - before))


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
        if not (path := self.folder / f"{self.size}.ndjson").exists():
            make_archive(path, self.size)
        return path

    def fill(self):
        self.ingest()
        make_continuation(self.folder / f"{self.size}-more", self.folder / "lake")
        shutil.rmtree(self.folder / f"{self.size}-lake", ignore_errors=True)
        (self.folder / "lake").rename(self.folder / f"{self.size}-lake")

    def add_more(self):
        """The wall and CPU seconds of the command, and the CPU seconds in a running session."""
        more = self.folder / f"{self.size}-more"
        lakes = [self.folder / name for name in ("lake", "lake-1", "lake-2", "lake-3")]
        for lake in lakes:
            shutil.rmtree(lake, ignore_errors=True)
            shutil.copytree(self.folder / f"{self.size}-lake", lake, copy_function=os.link)
        wall, cpu, *_ = self.job({"added": 1000, "forks": 0, "gaps": 0}, "ingest", more)
        return (
            wall,
            cpu,
            measure(sys.executable, "-m", __spec__.name, "--warm", more, *lakes[1:])[0],
        )

    def into_the_lake(self, runs):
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


def growth(sizes, runs, folder, flags):
    trials = [Trial(size, folder, flags) for size in sorted(sizes)]
    for trial in trials:
        trial.fill()
    rounds = [[trial.add_more() for trial in trials] for _ in range(runs)]
    print(
        "| messages in the lake | wall s | CPU s | CPU s in a running session |\n"
        + "|---" * 4
        + "|"
    )
    for trial, costs in zip(trials, zip(*rounds, strict=True), strict=True):
        cells = (f"{median(cost):.1f}" for cost in zip(*costs, strict=True))
        print(f"| {trial.size:,} |", " | ".join(cells), "|")


def main(sizes, runs, through, folder, flags):
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    trials = [Trial(size, folder, flags) for size in sorted(sizes)]
    for trial in trials:
        trial.into_the_lake(runs)
    if through:
        trials[-1].into_a_node()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+")
    parser.add_argument("--runs", type=int, default=3, help="of the pool and of ingest")
    parser.add_argument("--through", action="store_true", help="go on into a node")
    parser.add_argument("--growth", action="store_true", help="add to lakes of these sizes")
    parser.add_argument("--folder", type=Path, help="keep the files here, and reuse the archives")
    parser.add_argument("--conf", action="append", default=[], help="a Spark setting")
    parser.add_argument("--pool", help=argparse.SUPPRESS)
    parser.add_argument("--warm", nargs="+", help=argparse.SUPPRESS)
    given = parser.parse_args()
    given.sizes = given.sizes or ([300_000, 3_000_000] if given.growth else [100_000, 1_000_000])
    if any(size <= 0 or size % (2 * SMALL_FEEDS) for size in given.sizes):
        parser.error(f"each size must be a multiple of {2 * SMALL_FEEDS}")
    if given.pool:
        run_pool(given.pool)
    elif given.warm:
        run_warm(given.warm[1:], given.warm[0])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            folder = given.folder or Path(scratch)
            folder.mkdir(parents=True, exist_ok=True)
            flags = [f"--conf={one}" for one in given.conf]
            if given.growth:
                growth(given.sizes, given.runs, folder, flags)
            else:
                main(given.sizes, given.runs, given.through, folder, flags)
