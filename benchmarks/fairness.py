"""How an honest peer fares while another floods the same node: python -m benchmarks.fairness

The node, the honest peer and the flooder are three processes on loopback. Each flood is measured
twice, the first time with a time slice that never ends, which turns the sharing of the CPU off.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path

import orjson
from nacl.signing import SigningKey

from benchmarks import report
from benchmarks.contenders import POST, percentile
from ebt_node import NetworkError, Node
from ebt_node.netproto import cpu
from ebt_node.netproto.ebt import classic
from ebt_node.netproto.libp2p import transport as libp2p
from ebt_node.netproto.libp2p.keys import peer_id_from_ed25519
from ebt_node.netproto.libp2p.multiaddr import Multiaddr
from ebt_node.netproto.libp2p.rpc import encode_rpc
from ebt_node.netproto.pubsub import Rpc, Subscription, TopicMessage
from ebt_node.netproto.ssb import transport as ssb
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_address
from ebt_node.netproto.ssb.muxrpc import BodyKind
from ebt_node.storage.formats.classic import create
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

FEEDS = 5000
SYNC_MESSAGES = 5000
LIVE_SECONDS = 3
TOPIC = "flood"
PROCESSES = multiprocessing.get_context("spawn")


async def nothing(connection):
    await connection.wait_closed()


async def clock_calls(connection):
    async def ask():
        while True:
            await connection.call("ebt.clock")

    await asyncio.gather(*(ask() for _ in range(100)))


async def _replicate(connection, bodies):
    async def discard():
        while await stream.receive():
            pass

    stream = connection.open(classic.METHOD, classic.ARGUMENTS)
    reading = asyncio.create_task(discard())
    while not stream.ended:
        stream.send(bodies, BodyKind.JSON)
        await stream.drain()
        await asyncio.sleep(0)
    await reading


async def tiny_packets(connection):
    await _replicate(connection, [b"1"] * 5000)


async def notes(connection):
    clock = {ids.feed_id(os.urandom(32)): 2 for _ in range(4000)}
    await _replicate(connection, [orjson.dumps(clock)])


async def big_json(connection):
    await _replicate(connection, [orjson.dumps({str(number): [1.5] for number in range(60_000)})])


async def unwanted_messages(connection):
    await _replicate(connection, [create(Identity.generate(), None, 1, POST, 1).body] * 500)


async def _publish(connection, frames):
    channel = await connection.open_pubsub()
    while not channel.ended:
        channel.send(frames())
        await channel.drain()
        await asyncio.sleep(0)


async def pubsub_frames(connection):
    frames = [encode_rpc(Rpc([Subscription(TOPIC, on)])) for on in (True, False)] * 2000
    await _publish(connection, lambda: frames)


async def pubsub_forgeries(connection):
    key, seqnos = SigningKey.generate(), itertools.count()
    author, signature = peer_id_from_ed25519(bytes(key.verify_key)), key.sign(b"").signature

    def forged():
        return TopicMessage(TOPIC, b"x", author, next(seqnos).to_bytes(8), signature)

    await _publish(connection, lambda: [encode_rpc(Rpc(messages=[forged() for _ in range(500)]))])


async def yamux_streams(connection):
    async def ping():
        while True:
            await connection.ping()

    await asyncio.gather(*(ping() for _ in range(24)))


SSB_FLOODS = (nothing, clock_calls, tiny_packets, notes, big_json, unwanted_messages)
LIBP2P_FLOODS = (pubsub_frames, pubsub_forgeries, yamux_streams)


async def flood(script, address, libp2p_address, started):
    """It comes back under a new key whenever the node hangs up."""
    while True:
        key = SigningKey.generate()
        if script in SSB_FLOODS:
            connection = await ssb.dial(parse_address(address), key, MAIN_NETWORK)
            connection.start({}, {})
        else:
            connection = await libp2p.dial(Multiaddr.parse(libp2p_address), key)
            connection.start()
        started.set()
        with contextlib.suppress(NetworkError):
            await script(connection)
        connection.close()


async def serve(home, wanted, time_slice, addresses):
    cpu.TIME_SLICE = time_slice
    node = Node(home, listen="127.0.0.1:0", libp2p="127.0.0.1:0")
    async with node, node.subscribe(TOPIC):
        await node.request(wanted)
        addresses.put((node.address, node.libp2p_address))
        await asyncio.Future()


def _run(main, *arguments):
    asyncio.run(main(*arguments))


@contextlib.contextmanager
def process(main, *arguments):
    child = PROCESSES.Process(target=_run, args=(main, *arguments))
    child.start()
    try:
        yield
    finally:
        child.kill()
        child.join()


async def measure(script, home, time_slice):
    """Messages a second in a first sync, and the median and worst round trip of a live post."""
    addresses, started, waits = PROCESSES.Queue(), PROCESSES.Event(), []
    async with Node(None) as honest:
        backlog = await honest.publish_many([POST] * SYNC_MESSAGES)
        with process(serve, home, honest.id, time_slice, addresses):
            address, libp2p_address = addresses.get()
            with process(flood, script, address, libp2p_address, started):
                started.wait()
                await asyncio.sleep(0.5)
                start = time.monotonic()
                await honest.connect(address)
                await honest.held_by(backlog[-1])
                rate = SYNC_MESSAGES / (time.monotonic() - start)
                end = time.monotonic() + LIVE_SECONDS
                while (start := time.monotonic()) < end:
                    await honest.held_by(await honest.publish(POST))
                    waits.append(1000 * (time.monotonic() - start))
                    await asyncio.sleep(len(waits) * 37 % 50 / 1000)
    return rate, percentile(waits, 0.5), max(waits)


async def fill(home):
    archive = home.with_suffix(".ndjson")
    firsts = (create(Identity.generate(), None, 1, POST, 1).body for _ in range(FEEDS))
    archive.write_bytes(b"\n".join(firsts))
    async with Node(home) as node:
        await node.import_archive(archive)


async def main(folder, names):
    await fill(folder / "full")
    print(report.machine())
    report.heading("flood", "CPU", "first sync, messages a second", "live post, ms", "worst, ms")
    for script in (*SSB_FLOODS, *LIBP2P_FLOODS):
        if not names or script.__name__ in names:
            for label, time_slice in (("not shared", math.inf), ("shared", cpu.TIME_SLICE)):
                home = shutil.copytree(folder / "full", folder / f"{script.__name__} {label}")
                figures = await measure(script, home, time_slice)
                report.row(script.__name__.replace("_", " "), label, *figures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("floods", nargs="*", help="the names of the floods to run; all by default")
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary), parser.parse_args().floods))
