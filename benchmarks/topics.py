"""Signed topic messages between two processes, beside js-libp2p: a table of the measurements.

Run it as `python -m benchmarks.topics`. Each run has the three phases of bench-gossipsub.mjs: a
warm-up, paced messages for the latency, and a burst for the rate. The stacks take turns, and the
table holds medians. It exits with 1 if a message is lost, or if ebt-node on libp2p has under 1.5
times js-libp2p's rate or a worse median latency.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from math import ceil
from statistics import median

import psutil

from ebt_node import Node
from tests.support.npm import peer_folder

TOPIC = "bench"
WARM_UP, PACED, PACED_RATE = 200, 300, 100
PATIENCE_SECONDS = 60
REQUIRED_RATIO = 1.5
JS, LIBP2P = "js-libp2p gossipsub", "ebt-node gossipsub, libp2p"
# The transport and the router of each.
STACKS = {
    LIBP2P: ("libp2p", "gossipsub"),
    "ebt-node gossipsub, SSB": ("listen", "gossipsub"),
    "ebt-node episub, SSB": ("listen", "episub"),
}


def say(value):
    print(json.dumps(value), flush=True)


async def receive(transport, router, *phases):
    async with (
        Node(None, router=router, **{transport: "127.0.0.1:0"}) as node,
        node.subscribe(TOPIC) as events,
    ):
        say(node.libp2p_address if transport == "libp2p" else node.address)
        for expected in map(int, phases):
            say(await measure(events, expected))


async def measure(events, expected):
    times, cpu = [], time.process_time()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for event in events:
                times.append((int.from_bytes(event.data[:8]), time.monotonic_ns()))
                if len(times) == expected:
                    break
    except TimeoutError:
        pass
    latencies = sorted((arrived - sent) / 1e6 for sent, arrived in times)
    return {
        "delivered": len(times),
        "seconds": (times[-1][1] - times[0][0]) / 1e9,
        "cpu": time.process_time() - cpu,
        "p50": latencies[ceil(0.5 * len(times)) - 1],
        "p99": latencies[ceil(0.99 * len(times)) - 1],
        "rss": psutil.Process().memory_info().rss,
    }


async def send(transport, router, count, size):
    arguments = ["--receive", transport, router, *map(str, (WARM_UP, PACED, count))]
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __spec__.name, *arguments, stdout=subprocess.PIPE
    )

    async def reply():
        return json.loads(await child.stdout.readline())

    async def phase(messages, gap):
        cpu = time.process_time()
        for _ in range(messages):
            data = time.monotonic_ns().to_bytes(8).ljust(size, b"\0")
            await node.broadcast(TOPIC, data, min_peers=1)
            if gap:
                await asyncio.sleep(gap)
        return await reply() | {"sender_cpu": time.process_time() - cpu}

    try:
        # It subscribes and does not read, as the JS sender does.
        async with Node(None, router=router) as node, node.subscribe(TOPIC, buffer=1):
            await node.connect(await reply())
            await phase(WARM_UP, 0)
            slow = await phase(PACED, 1 / PACED_RATE)
            burst = await phase(count, 0)
    except BaseException:
        child.kill()
        raise
    finally:
        await child.wait()
    return {
        "delivered": burst["delivered"],
        "paced_delivered": slow["delivered"],
        "msg_per_s": burst["delivered"] / burst["seconds"],
        "receiver_cpu_s": burst["cpu"],
        "sender_cpu_s": burst["sender_cpu"],
        "receiver_rss_mb": burst["rss"] / 2**20,
        "latency_p50_ms": slow["p50"],
        "latency_p99_ms": slow["p99"],
    }


def run_js(count, size):
    flags = [f"--count={count}", f"--size={size}", f"--paced={PACED}", f"--rate={PACED_RATE}"]
    script = peer_folder("libp2p") / "bench-gossipsub.mjs"
    return json.loads(subprocess.run(["node", script, *flags], stdout=subprocess.PIPE).stdout)


def compare(count, size, rounds):
    runs = {name: [] for name in (JS, *STACKS)}
    for _ in range(rounds):
        runs[JS].append(run_js(count, size))
        for name, stack in STACKS.items():
            runs[name].append(asyncio.run(send(*stack, count, size)))

    def mid(name, key):
        return median(run[key] for run in runs[name])

    def lost(name):
        return sum(count + PACED - run["delivered"] - run["paced_delivered"] for run in runs[name])

    def ratio(name):
        return mid(name, "msg_per_s") / mid(JS, "msg_per_s")

    print("| Stack | Messages a second | × js | Lost | p50, ms | p99, ms", end="")
    print(" | Sender, µs | Receiver, µs | Receiver, MiB |\n" + "|---" * 9 + "|")
    for name in runs:
        cells = [name, f"{mid(name, 'msg_per_s'):,.0f}", f"{ratio(name):.1f}", str(lost(name))]
        cells += [f"{mid(name, key):.2f}" for key in ("latency_p50_ms", "latency_p99_ms")]
        cells += [
            f"{mid(name, key) / count * 1e6:.0f}" for key in ("sender_cpu_s", "receiver_cpu_s")
        ]
        print(f"| {' | '.join(cells)} | {mid(name, 'receiver_rss_mb'):.0f} |")
    is_prompt = mid(LIBP2P, "latency_p50_ms") <= mid(JS, "latency_p50_ms")
    return is_prompt and ratio(LIBP2P) >= REQUIRED_RATIO and not any(map(lost, STACKS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3000, help="messages in the burst")
    parser.add_argument("--size", type=int, default=256, help="bytes in a message, from 8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--receive", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.receive:
        asyncio.run(receive(*options.receive))
    elif not compare(options.count, options.size, options.rounds):
        sys.exit("ebt-node lost a message, or fell short of its bounds beside js-libp2p")


if __name__ == "__main__":
    main()
