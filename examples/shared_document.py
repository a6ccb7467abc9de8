"""A document that several writers edit offline, through a relay that cannot read it.

    pip install pycrdt
    python examples/shared_document.py FOLDER

Each writer appends its changes to a private log of its own, and shares that with the others. The
document is all of those changes merged, and a CRDT gives the same result in any order.
"""

import asyncio
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from pycrdt import Doc, Text

from ebt_node import Node

LOG = "document"
EDITS = {"ann": "Bring a tent.\n", "bob": "Bring a stove.\n", "cat": "Bring a map.\n"}


async def load(writer):
    """The document, as far as this writer's node holds the logs."""
    document = Doc({"text": Text()})
    async for change in writer.changes(log=LOG):
        document.apply_update(change.message.value)
    return document


async def add_line(writer, line):
    """This needs no network, and the change is on disk when it returns."""
    document = await load(writer)
    before = document.get_state()
    document["text"] += line
    await writer.append(LOG, document.get_update(before))


async def main(folder):
    async with AsyncExitStack() as stack:
        relay = await stack.enter_async_context(Node(folder / "relay", listen="127.0.0.1:0"))
        writers = {name: await stack.enter_async_context(Node(folder / name)) for name in EDITS}
        await relay.request(*(writer.id for writer in writers.values()), log=LOG)

        for name, writer in writers.items():
            others = [other.id for other in writers.values() if other is not writer]
            await writer.share(LOG, *others)
            await writer.request(*others, log=LOG)
            await add_line(writer, EDITS[name])

        # Each meets only the relay: once to hand in its changes, and once to get the later ones.
        for writer in 2 * list(writers.values()):
            await writer.sync(relay.address)

        for name, writer in writers.items():
            print(f"{name} reads {str((await load(writer))['text'])!r}")
        held = await relay.logs()
        print(f"the relay holds {len(held)} logs, and can read {sum(log.readable for log in held)}")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]))) if sys.argv[1:] else sys.exit(__doc__)
