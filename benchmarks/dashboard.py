"""What the dashboard's requests cost a node with many feeds or members.

Run it as `python -m benchmarks.dashboard [--fleet]`.
"""

import argparse
import asyncio
import io
import statistics
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp

from benchmarks.report import heading, machine, row
from ebt_node import Node
from ebt_node.node.node import services_of
from ebt_node.storage.archive import ndjson
from ebt_node.storage.feeds.indexes import LOG_ANNOUNCEMENT
from ebt_node.storage.formats import classic, logs
from ebt_node.storage.keys.identity import Identity
from ebt_node.web.server import serving

FRIENDS = 100
ROUNDS = 15
# Each request, and the seconds between two of them in an open page.
REQUESTS = {
    "status": 1,
    "peers": 1,
    "rooms": 1,
    "traffic": 1,
    "recent": 1,
    "topics": 2,
    "links": 2,
    "feeds?limit=50": 3,
    "members?limit=50": 5,
    "graph": 5,
    "feeds?limit=50&search=feed 12&sort=name": None,
    "explain?feed=me": None,
    "../metrics": None,
}


def follow(author):
    return {"type": "contact", "contact": author.id, "following": True}


def archive(authors):
    """Each author has a name, and the first few follow the rest between them."""
    lines = []
    for number, author in enumerate(authors):
        followed = authors[FRIENDS + number :: FRIENDS] if number < FRIENDS else []
        contents = [{"type": "about", "about": author.id, "name": f"feed {number}"}]
        contents += map(follow, followed)
        previous = None
        for sequence, content in enumerate(contents, 1):
            record = classic.create(author, previous, sequence, content, 1)
            previous = record.id
            lines.append(record.body)
    return b"\n".join(lines)


@asynccontextmanager
async def network(folder, feeds, peers):
    """A node that holds the feeds, and peers that have fetched them from it."""
    authors = [Identity.from_seed(number.to_bytes(32)) for number in range(feeds)]
    follows = list(map(follow, authors[:FRIENDS]))
    async with AsyncExitStack() as stack:
        node = await stack.enter_async_context(Node(folder / "node", listen="127.0.0.1:0"))
        await node.import_archive(io.BytesIO(archive(authors)))
        await node.publish_many(follows)
        for _ in range(peers):
            peer = await stack.enter_async_context(Node(None))
            await peer.publish_many(follows)
            await peer.connect(node.address)
            await peer.caught_up(node.id, timeout=120)
        yield node


def readings(author):
    """A device's name, and a log with one entry."""
    about = {"type": "about", "about": author.id, "name": author.id[1:9]}
    named = classic.create(author, None, 1, about, 1)
    announced = classic.create(author, named.id, 2, {"type": LOG_ANNOUNCEMENT, "name": "sensor"}, 2)
    block = logs.create_block(author, "sensor", None, 1, [21.5], 3)
    return b"".join(ndjson.archive_line(one.feed, one.body, 0) for one in (named, announced, block))


@asynccontextmanager
async def fleet(folder, members):
    devices = [Identity.from_seed(number.to_bytes(32)) for number in range(members)]
    async with Node(folder / "node", members_of="me", logs="*") as node:
        await node.publish_many(map(follow, devices))
        await node.import_archive(io.BytesIO(b"".join(map(readings, devices))))
        yield node


async def cost(client, request):
    """In CPU milliseconds: the whole request, and the longest wait of any other task."""
    longest = 0.0

    async def watch():
        nonlocal longest
        while True:
            before = time.process_time()
            await asyncio.sleep(0.001)
            longest = max(longest, time.process_time() - before)

    watcher, started = asyncio.create_task(watch()), time.process_time()
    await asyncio.sleep(0)
    async with client.get(f"/api/{request}", raise_for_status=True) as response:
        size = len(await response.read())
    spent = time.process_time() - started
    await asyncio.sleep(0.002)
    watcher.cancel()
    return spent * 1000, longest * 1000, size


async def main(feeds, peers, is_fleet):
    with tempfile.TemporaryDirectory() as folder:
        place = Path(folder)
        async with fleet(place, feeds) if is_fleet else network(place, feeds, peers) as node:
            home = services_of(node).opened.home
            async with serving(node, home, "127.0.0.1:0") as url:
                headers = {"Authorization": f"Bearer {home.token.read_text()}"}
                kind = "members with a log each" if is_fleet else f"feeds, {peers} peers"
                print(f"{feeds:,} {kind}; {machine()}; medians, client included")
                heading("request", "CPU ms", "longest stall, CPU ms", "bytes")
                busy = 0
                async with aiohttp.ClientSession(url, headers=headers) as client:
                    for request, seconds in REQUESTS.items():
                        costs = [await cost(client, request) for _ in range(ROUNDS)]
                        spent, stall, size = map(statistics.median, zip(*costs, strict=True))
                        row(f"`{request}`", spent, stall, size)
                        busy += spent / seconds if seconds else 0
                print(f"\nAn open page takes {busy / 10:.1f}% of one core.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--feeds", type=int, default=10_000)
    parser.add_argument("--peers", type=int, default=3)
    parser.add_argument("--fleet", dest="is_fleet", action="store_true")
    asyncio.run(main(**vars(parser.parse_args())))
