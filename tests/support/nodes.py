"""Real nodes on loopback, for tests."""

import asyncio
from contextlib import AsyncExitStack

from ebt_node import Node
from ebt_node.node.api.base import parts_of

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


async def until(node, ready):
    """Wait for a condition that can change only when the node's feeds or peers do."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        await parts_of(node).ledger.changed.until(ready)


def head(node, feed):
    held = parts_of(node).ledger.ebt.holdings.heads.get(feed)
    return held.sequence if held else 0


async def holds(node, feed, sequence):
    await until(node, lambda: head(node, feed) >= sequence)


def is_connected(node, other):
    return other.id in parts_of(node).connections.peers


async def collect(items):
    return [item async for item in items]
