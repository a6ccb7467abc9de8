"""Real nodes on loopback, for tests."""

import asyncio
import inspect
from contextlib import AsyncExitStack, contextmanager

import psutil

from ebt_node import Node
from ebt_node.netproto.addresses import parse_addresses
from ebt_node.node.node import services_of

PATIENCE_SECONDS = 60


class Nodes:
    """`ann = await nodes.start("ann")` listens on loopback, and keeps its home between starts."""

    def __init__(self, folder):
        self.folder = folder
        self._running = []

    async def start(self, name=None, **options):
        """With no name, the node is in memory."""
        options.setdefault("listen", "127.0.0.1:0")
        node = await Node(name and self.folder / name, **options).__aenter__()
        self._running.append(node)
        return node

    async def several(self, count, **options):
        return [await self.start(**options) for _ in range(count)]

    async def stop(self, node):
        self._running.remove(node)
        await node.__aexit__()

    async def stop_all(self):
        # pytest's own timeout no longer runs once a test has failed.
        async with asyncio.timeout(PATIENCE_SECONDS), AsyncExitStack() as stack:
            for node in self._running:
                stack.push_async_callback(self.stop, node)


def post(text="hello"):
    return {"type": "post", "text": str(text)}


async def eventually(check):
    """Poll a plain or async function until it gives something true, and return that."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (found := await _called(check)):
            await asyncio.sleep(0.002)
    return found


async def _called(check):
    return await found if inspect.isawaitable(found := check()) else found


def head(node, feed):
    held = services_of(node).ebt.holdings.heads.get(feed)
    return held.sequence if held else 0


async def holds(node, feed, sequence):
    await eventually(lambda: head(node, feed) >= sequence)


@contextmanager
def stalled_disk(node, when=lambda: True):
    """Meanwhile a commit that starts while `when` holds does not reach the disk."""
    store, stalled = services_of(node).opened.store, []
    start = store.start
    store.start = lambda *commit: stalled.append(commit) if when() else start(*commit)
    try:
        yield
    finally:
        del store.start
        for commit in stalled:
            start(*commit)


def is_connected(node, other):
    return other.id in services_of(node).manager.peers


async def parted(node, *others):
    """Wait until both ends know. A node that has not heard yet would use the dead connection."""
    await eventually(
        lambda: not any(is_connected(node, other) or is_connected(other, node) for other in others)
    )


async def collect(items):
    return [item async for item in items]


def sockets_to(*addresses):
    """The TCP connections that this process has open to any of these addresses."""
    ports = {parse_addresses(address)[0].port for address in addresses}
    return [
        one for one in psutil.Process().net_connections() if one.raddr and one.raddr[1] in ports
    ]
