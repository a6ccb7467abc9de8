"""What a device's sync costs in a fleet of some size: `python -m benchmarks.relay_syncs N [N …]`.

The relay is `ebt-node serve`, and headquarters is an app on the library that stays connected.
Both hold the enrolment and one receipted entry of each of N devices. Some of the devices are real
nodes, and take turns to append entries of 100 bytes, one at a time, and to sync.
"""

import argparse
import os
import sqlite3
import tempfile
from contextlib import AsyncExitStack, closing
from pathlib import Path

from benchmarks.contenders import watched
from benchmarks.report import heading, machine, row
from benchmarks.worker import ON_UVLOOP, run, usage
from ebt_node import Node
from ebt_node.node.runtime import now_ms
from ebt_node.sim.fleet.records import LOG, enrolment, value_of
from ebt_node.storage.archive import ndjson
from ebt_node.storage.formats import encryption, logs
from ebt_node.storage.keys.identity import Identity
from tests.support.commands import Homes

VALUE = value_of(100)
FEW, MANY = 1, 41


def write_archive(path, reader, count):
    """Of devices that have each written one entry. Returns their ids."""
    devices = [Identity.generate() for _ in range(count)]
    with path.open("wb") as file:
        for device in devices:
            epoch = encryption.own_epoch(device, LOG, encryption.new_epoch_id())
            block = logs.create_block(device, LOG, None, 1, [VALUE], now_ms(), epoch)
            for record in (*enrolment(device, reader, epoch, now_ms()), block):
                file.write(ndjson.archive_line(record.feed, record.body, 1))
    return [device.id for device in devices]


def stored_bytes(home):
    """The pages of the store that are in use, wherever they are just now."""
    with closing(sqlite3.connect(f"file:{home / 'store.sqlite'}?mode=ro", uri=True)) as db:
        pages, free, size = (
            db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
    return (pages - free) * size


async def measure(folder, count, real, rounds):
    async with AsyncExitStack() as stack:
        hq = await stack.enter_async_context(watched(folder / "hq", members_of="me", logs="*"))
        home = stack.enter_context(Homes(folder))("relay")
        relay = home.serve("--members-of", hq.id, "--logs", "*")
        devices = [
            await stack.enter_async_context(Node(folder / f"device-{n}")) for n in range(real)
        ]
        others = write_archive(archive := folder / "enrolled.ndjson", hq.id, count - real)
        await hq.call("admit", members=[relay.id, *others, *(device.id for device in devices)])
        await hq.call("load", file=str(archive))
        await hq.call("connect", address=relay.address)
        await hq.call("sync", address=relay.address)
        for device in devices:
            await device.share(LOG, hq.id)
            await device.retain(LOG, until_held_by=hq.id)

        def totals():
            cpu = (usage(pid)["cpu_s"] for pid in (relay.process.pid, hq.pid))
            return *cpu, stored_bytes(home.path)

        async def cost_of_a_sync(entries, rounds):
            before = totals()
            for device in devices * rounds:
                for _ in range(entries):
                    await device.append(LOG, VALUE)
                await device.sync(relay.address)
            pairs = zip(before, totals(), strict=True)
            return [(end - start) / (real * rounds) for start, end in pairs]

        await cost_of_a_sync(FEW, 1)
        enrolled_bytes = stored_bytes(home.path)
        few, many = await cost_of_a_sync(FEW, rounds), await cost_of_a_sync(MANY, rounds // 4 + 1)
        entry = [(more - less) / (MANY - FEW) for less, more in zip(few, many, strict=True)]
        return {
            "relay: ms of CPU for a sync with one entry": few[0] * 1000,
            "relay: µs for each further entry": entry[0] * 1e6,
            "headquarters: ms of CPU for that sync": few[1] * 1000,
            "headquarters: µs for each further entry": entry[1] * 1e6,
            "relay: peak MiB": usage(relay.process.pid)["peak_rss_mb"],
            "headquarters: peak MiB": usage(hq.pid)["peak_rss_mb"],
            "relay: bytes on disk for each device": enrolled_bytes / count,
            "relay: bytes on disk for each entry": entry[2],
        }


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="+", metavar="N")
    parser.add_argument("--real", type=int, default=50, metavar="N", help="how many are nodes")
    parser.add_argument("--rounds", type=int, default=30, metavar="N")
    chosen = parser.parse_args(words)
    if not 0 < chosen.real <= min(chosen.sizes) or chosen.rounds < 1:
        parser.error("there must be a round, and a real device, and no more of those than devices")
    os.environ[ON_UVLOOP] = "1"
    print(machine())
    columns = []
    for size in chosen.sizes:
        with tempfile.TemporaryDirectory(prefix="ebt-node-bench-") as folder:
            columns.append(run(measure(Path(folder), size, chosen.real, chosen.rounds)))
    heading("Devices", *chosen.sizes)
    for name in columns[0]:
        row(name, *(column[name] for column in columns))


if __name__ == "__main__":
    main()
