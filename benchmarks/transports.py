"""A first sync by TCP, by WebSocket and through a room: `python -m benchmarks.transports`.

The sender, the receiver and the room are processes on loopback. The ways take turns, and each
figure is the median of the runs. A time includes all dials, the room's too.
"""

import argparse
import asyncio
import os
import shutil
import tempfile
from contextlib import AsyncExitStack
from functools import partial

from benchmarks.contenders import Arena, ebt_node, medians, watched
from benchmarks.report import heading, machine, row
from benchmarks.worker import ON_UVLOOP, usage
from ebt_node.netproto.ssb.address import parse_address
from ebt_node.netproto.ssb.room_address import RoomAddress
from tests.support.ssb_peer import AppPeer

ROOMS = {"our room": partial(watched, room=True), "ssb-room": lambda at: AppPeer(at, "--room")}
WAYS = "TCP", "WebSocket", *ROOMS


async def first_sync(arena, source, request, way):
    async with AsyncExitStack() as stack:
        start, target = stack.enter_async_context, arena.fresh()
        stack.callback(shutil.rmtree, target)
        room = await start(ROOMS[way](arena.fresh())) if way in ROOMS else None
        sender = await start(watched(source, ws="127.0.0.1:0"))
        receiver = await start(watched(target))
        if room:
            await sender.call("connect", address=str(RoomAddress(parse_address(room.address))))
        ways = await sender.call("ways")
        address = ways["tunnel"] if room else sender.address if way == "TCP" else ways["ws"]
        await request(receiver, sender)
        before = room and usage(room.pid)
        done = await receiver.call("sync", address=address)
        relayed = room and usage(room.pid)["cpu_s"] - before["cpu_s"]
        if room:
            await sender.call("disconnect", peer=room.id)
        return {
            "rate": done["received"] / done["seconds"],
            "bytes": done["bytes_in"] / done["seconds"],
            "room_cpu": (relayed or 0) / done["bytes_in"],
        }


async def works(arena, scale):
    """Each work's name, the sender's home, and what the receiver asks for."""
    source, authors = await arena.classic_feeds(100, int(500 * scale))

    async def request_feeds(receiver, _):
        await receiver.call("request_many", feeds=authors)

    async def request_logs(receiver, sender):
        for log in range(100):
            await receiver.call("request_many", feeds=[sender.id], log=f"log-{log}")

    yield f"classic, 100 × {int(500 * scale):,}", source, request_feeds
    for name, each, batch in (("one at a time", 1000, 1), ("in batches", 4000, 1000)):
        fields = {"count": 100, "blocks": int(each * scale), "batch": batch}
        source, _ = await arena.filled(ebt_node, "create", **fields)
        yield f"logs, 100 × {fields['blocks']:,}, appended {name}", source, request_logs


async def measure(options):
    print(machine())
    with tempfile.TemporaryDirectory(prefix="ebt-node-bench-") as folder:
        arena = Arena(folder)
        heading("work", "way", "messages a second", "MB a second", "of TCP", "room's CPU, s a GB")
        async for work, source, request in works(arena, options.scale):
            sides = (partial(first_sync, arena, source, request, way) for way in WAYS)
            results = await medians(options.runs, *sides)
            for way, one in zip(WAYS, results, strict=True):
                ratio, cpu = f"{one['rate'] / results[0]['rate']:.2f} ×", one["room_cpu"] * 1e9
                row(work * (way == "TCP"), way, one["rate"], one["bytes"] / 1e6, ratio, cpu or "")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the message counts")
    os.environ[ON_UVLOOP] = "1"  # As `serve` runs.
    asyncio.run(measure(parser.parse_args(arguments)))


if __name__ == "__main__":
    main()
