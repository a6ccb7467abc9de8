"""A chat that keeps its history: what you miss while away arrives when you connect again.

    python examples/chat.py ann             # prints its address
    python examples/chat.py bob ADDRESS     # in another terminal

Each line is an entry of its author's public log "chat". Type lines; Ctrl-D leaves.
"""

import asyncio
import sys

from ebt_node import Node


async def show(node):
    async for _, entry in node.changes(log="chat", live=True):
        # What others wrote may hold anything, so control characters are escaped.
        print(f"{entry.author[:8]}: {repr(str(entry.value))[1:-1]}", flush=True)


async def follow_visitors(node):
    """Whoever connects is followed, so everyone's friends find each other's logs."""
    followed = {message.content.get("contact") async for message in node.read("me")}
    while True:
        for peer in await node.peers():
            if peer.id not in followed:
                followed.add(peer.id)
                await node.follow(peer.id)
        await asyncio.sleep(0.2)


async def main(home, *addresses):
    async with Node(home, listen="127.0.0.1:0", logs="chat", connect=addresses) as node:
        print(node.address, flush=True)
        helpers = [asyncio.create_task(work) for work in (show(node), follow_visitors(node))]
        while line := await asyncio.to_thread(sys.stdin.readline):
            await node.append("chat", line.rstrip("\n"), public=True)
        for helper in helpers:
            helper.cancel()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:])) if sys.argv[1:] else sys.exit(__doc__)
