#!/usr/bin/env python3
"""py-libp2p gossipsub between two processes on 127.0.0.1 (TCP, Noise, yamux, signed).

Needs `pip install libp2p==0.8.1`. The phases and the JSON it prints match
bench-gossipsub.mjs: a warm-up, a paced run for latency, a burst for throughput.

py-libp2p drops messages when a 32-slot queue is full and, by default, sends only
10 a second per topic. To measure speed and not loss, the queues are enlarged and
the rate limit is turned off, unless --stock is given. Exits 1 if anything was lost.
On /meshsub/1.2.0 it puts an IDONTWANT per message ahead of the data, so the first
message of a burst can take seconds to arrive.
"""

import argparse
import json
import logging
import math
import platform
import resource
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from importlib.metadata import version

import trio
from libp2p import new_host
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.pubsub import gossipsub, pubsub, rpc_queue
from libp2p.tools.anyio_service import background_trio_service
from multiaddr import Multiaddr

TOPIC = "bench"
WARM_UP = 200
LARGE_QUEUE = 1_000_000


@asynccontextmanager
async def start_node(stock):
    """Yield (host, pubsub). mDNS, UPnP and bootstrap are off, as they are by default."""
    logging.disable(logging.WARNING)  # one warning per dropped message otherwise
    if not stock:
        pubsub.SUBSCRIPTION_CHANNEL_SIZE = LARGE_QUEUE
        # The outbound queue's size has no setting; it is the first default argument.
        init = rpc_queue.RpcQueue.__init__
        init.__defaults__ = (LARGE_QUEUE, *init.__defaults__[1:])
    host = new_host(key_pair=create_new_key_pair(), enable_mDNS=False, enable_upnp=False)
    router = gossipsub.GossipSub(
        [gossipsub.PROTOCOL_ID_V12, gossipsub.PROTOCOL_ID_V11, gossipsub.PROTOCOL_ID],
        degree=6,
        degree_low=4,
        degree_high=12,
        heartbeat_interval=1,
        spam_protection_enabled=stock,
    )
    service = pubsub.Pubsub(host, router)
    async with (
        host.run([Multiaddr("/ip4/127.0.0.1/tcp/0")]),
        background_trio_service(service),
        background_trio_service(router),
    ):
        await service.wait_until_ready()
        yield host, service


def say(value):
    print(json.dumps(value), flush=True)


async def read_line(pipe):
    return await trio.to_thread.run_sync(pipe.readline, abandon_on_cancel=True)


async def measure(subscription, expected, patience):
    """Read until `expected` messages came, or none came for `patience` seconds."""
    cpu, latencies, first, last = time.process_time(), [], 0, 0
    while len(latencies) < expected:
        with trio.move_on_after(patience) as silence:
            message = await subscription.get()
        if silence.cancelled_caught:
            break
        sent, last = int.from_bytes(message.data[:8], "big"), time.monotonic_ns()
        first = first or sent
        latencies.append((last - sent) / 1e6)
    latencies.sort()

    def rank(share):
        return round(latencies[math.ceil(share * len(latencies)) - 1], 3) if latencies else None

    return {
        "delivered": len(latencies),
        "seconds": (last - first) / 1e9,
        "cpu": time.process_time() - cpu,
        "p50": rank(0.5),
        "p99": rank(0.99),
        "rss_kb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    }


async def receiver(flags):
    async with start_node(flags.stock) as (host, service):
        subscription = await service.subscribe(TOPIC)
        say(str(host.get_addrs()[0]))
        while line := await read_line(sys.stdin):
            say("ready")
            say(await measure(subscription, int(line), 3 if flags.stock else 30))


async def sender(flags, child):
    async def reply():
        return json.loads(await read_line(child.stdout))

    async def phase(messages, gap):
        print(messages, file=child.stdin, flush=True)
        await reply()
        cpu = time.process_time()
        for _ in range(messages):
            stamp = time.monotonic_ns().to_bytes(8, "big")
            await service.publish(TOPIC, stamp.ljust(flags.size, b"\0"))
            await trio.sleep(gap)
        return {**await reply(), "sender_cpu": time.process_time() - cpu}

    async with start_node(flags.stock) as (host, service):
        await service.subscribe(TOPIC)
        await host.connect(info_from_p2p_addr(Multiaddr(await reply())))
        with trio.fail_after(10):
            while not service.router.mesh.get(TOPIC):
                await trio.sleep(0.01)
        await phase(WARM_UP, 0)
        slow = await phase(flags.paced, 1 / flags.rate)
        burst = await phase(flags.count, 0)
    say(
        {
            "implementation": f"py-libp2p {version('libp2p')}" + (" stock" if flags.stock else ""),
            "runtime": f"python {platform.python_version()}",
            "size": flags.size,
            "sent": flags.count,
            "delivered": burst["delivered"],
            "msg_per_s": round(burst["delivered"] / burst["seconds"]) if burst["delivered"] else 0,
            "receiver_cpu_s": round(burst["cpu"], 3),
            "sender_cpu_s": round(burst["sender_cpu"], 3),
            "receiver_rss_mb": round(burst["rss_kb"] / 1024),
            "paced_sent": flags.paced,
            "paced_delivered": slow["delivered"],
            "latency_p50_ms": slow["p50"],
            "latency_p99_ms": slow["p99"],
            "burst_latency_p50_ms": burst["p50"],
            "burst_latency_p99_ms": burst["p99"],
        }
    )
    return burst["delivered"] == flags.count and slow["delivered"] == flags.paced


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--paced", type=int, default=300)
    parser.add_argument("--rate", type=float, default=100)
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--receiver", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.receiver:
        return trio.run(receiver, flags)
    command = [sys.executable, __file__, "--receiver", *sys.argv[1:]]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            return 0 if trio.run(sender, flags, child) else 1
        finally:
            child.kill()


if __name__ == "__main__":
    sys.exit(main())
