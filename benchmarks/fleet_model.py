"""The simulator's fleet beside real nodes on shaped links: `python -m benchmarks.fleet_model`.

Each node is a process in a network namespace of its own, behind a wirefilter that delays its
packets and limits their rate. Both fleets keep the same timetable. The real bytes are the TCP
payload that the kernel counts at each interface. It needs root, and fails if the model's bytes are
more than 10% off, or a median delay more than 25%.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

from benchmarks.report import heading, machine, row
from ebt_node.sim.fleet.device import TRIMMING_PAUSE_SECONDS
from ebt_node.sim.fleet.fleet import Fleet, relay_dialled_by
from ebt_node.sim.fleet.scenario import run_fleet
from ebt_node.sim.fleet.settings import FleetSettings
from tests.support.faults import PORT, FaultyLan
from tests.support.ssb_peer import Child

LATENCY = 0.05
SHARED = {"devices": 12, "relays": 2, "delay": 2, "period": 8, "cut": 0}
SHARED |= {"min_latency": LATENCY, "max_latency": LATENCY, "relay_bandwidth": 1_000_000}
CASES = {
    "online, 100 B, 16 kB/s": {"online": 1, "size": 100, "bandwidth": 16_000},
    "online, 10 kB, 16 kB/s": {"online": 1, "size": 10_000, "bandwidth": 16_000},
    "syncing, 100 B, 16 kB/s": {"size": 100, "bandwidth": 16_000},
    "syncing, 10 kB, 64 kB/s": {"size": 10_000, "bandwidth": 64_000},
}
BOUNDS = {"bytes": 0.1, "delivery_ms": 0.25, "receipt_ms": 0.25, "sync_ms": 0.25}


def timetable(plan):
    """The model's devices, with their times counted from when the first may start."""
    fleet = Fleet(plan.network(), plan)
    fleet.start_devices()
    return fleet.devices


async def real_fleet(plan, folder, lan, stack):
    hosts = []

    async def start(bandwidth, listens=False, **options):
        hosts.append(host := f"10.9.0.{len(hosts) + 1}")
        command = [*lan.host(host), sys.executable, "-m", "benchmarks.fleet_member"]
        lan.delay(host, LATENCY / 2 * 1000, 0, bandwidth)
        options["listen"] = f"{host}:{PORT}" if listens else None
        return await stack.enter_async_context(Child(*command, folder / host, json.dumps(options)))

    hq = await start(plan.relay_bandwidth, members_of="me", logs="*")
    servers = [hq]
    for _ in range(plan.relays):
        servers.append(await start(plan.relay_bandwidth, True, members_of=hq.id, logs="*"))
    devices = [await start(plan.bandwidth) for _ in range(plan.devices)]
    lan.know_neighbours()
    await hq.call("admit", members=[one.id for one in servers[1:] + devices])
    for device in devices:
        await device.call("enrol", reader=hq.id)
    for node in (0, *range(2, len(servers))):
        relay = servers[relay_dialled_by(node)]
        await servers[node].call("connect", address=relay.address)
        await servers[node].call("caught_up", peer=relay.id)

    before, began, jobs, writes = sum(map(lan.payload_sent, hosts)), time.monotonic() + 1, [], {}
    for device, model in zip(devices, timetable(plan), strict=True):
        writes[device.id] = [began + model.start + n * plan.delay for n in range(plan.entries)]
        job = {"relay": servers[model.relay].address, "reader": hq.id, "size": plan.size}
        job |= {"writes": writes[device.id], "first_dial": began + model.first_dial}
        jobs.append(device.call("work", **job, period=None if model.is_online else plan.period))
    reading = hq.call("read_entries", entries=plan.devices * plan.entries)
    read, *done = await asyncio.gather(reading, *jobs)
    await asyncio.sleep(TRIMMING_PAUSE_SECONDS + 1)  # The last trims are yet to be announced.
    seconds = {
        "delivery_ms": [at - writes[author][number - 1] for author, number, at in read["read"]],
        "receipt_ms": [one for device in done for one in device["receipts"]],
        "sync_ms": [one for device in done for one in device["syncs"]],
    }
    medians = {name: 1000 * median(some) for name, some in seconds.items() if some}
    return {"bytes": sum(map(lan.payload_sent, hosts)) - before} | medians


async def measure(plan):
    with tempfile.TemporaryDirectory(prefix="ebt-node-bench-") as folder, FaultyLan() as lan:
        async with AsyncExitStack() as stack:
            return await real_fleet(plan, Path(folder), lan, stack)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1, metavar="N")
    seed, misses = parser.parse_args().seed, 0
    print(machine())
    heading("Devices", "Figure", "Real", "Model", "Off by")
    for case, settings in CASES.items():
        plan = FleetSettings(seed=seed, **SHARED, **settings)
        model = run_fleet(plan, lambda share: None)
        for name, real in asyncio.run(measure(plan)).items():
            modelled = model[name] if name == "bytes" else model[name]["p50"]
            row(case, name, real, modelled, f"{modelled / real - 1:+.1%}")
            misses += abs(modelled / real - 1) > BOUNDS[name]
    sys.exit(f"{misses} figures are outside their bounds" if misses else 0)


if __name__ == "__main__":
    main()
