"""Homes that hold the feeds of others, each of which has given itself a name."""

import asyncio
import io

from ebt_node import Node


async def hold_named(node, name, *logs):
    """Returns the id of the new feed. Each of its public logs has one entry: the log's name."""
    async with Node(None) as other:
        await other.publish({"type": "about", "about": other.id, "name": name})
        for log in logs:
            await other.append(log, log, public=True)
        await other.export_archive(archive := io.BytesIO())
        archive.seek(0)
        await node.import_archive(archive)
        return other.id


def fill(home, names, logs=()):
    """As `hold_named` for each name, on a home whether or not it is served."""

    async def run():
        async with Node.attach(home) if (home / "socket").exists() else Node(home) as node:
            return [await hold_named(node, name, *logs) for name in names]

    return asyncio.run(run())
