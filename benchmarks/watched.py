"""The worker of `worker.py`, with any options of `Node`, and with each turn of its loop timed."""

import asyncio
import json
import os
import selectors
import sys
import time

from benchmarks import worker
from ebt_node.node.node import services_of


class Turns(selectors.DefaultSelector):
    """The loop's selector. What lies between two of its calls is one turn."""

    def __init__(self):
        super().__init__()
        self.longest, self._began = (0.0, 0.0), (time.thread_time(), time.monotonic())

    def select(self, timeout=None):
        spent = time.thread_time() - self._began[0], time.monotonic() - self._began[1]
        self.longest = tuple(map(max, self.longest, spent))
        try:
            return super().select(timeout)
        finally:
            self._began = time.thread_time(), time.monotonic()


class Commands(worker.Commands):
    turns = None

    async def cost(self):
        """What has been used in all, and the longest turn since the last call."""
        await asyncio.sleep(0)
        (cpu, wall), self.turns.longest = self.turns.longest, (0.0, 0.0)
        return worker.usage() | {"stall_cpu_ms": cpu * 1000, "stall_ms": wall * 1000}

    async def enrol(self, relay, devices, archive):
        """As headquarters, admit these, and take in what they have written so far."""
        await self.admit([relay, *devices])
        await self.node.share("commands", *devices)
        await self.node.append("commands", "carry on")
        await self.node.import_archive(archive)
        holdings = services_of(self.node).ebt.holdings
        heads = {feed: holdings.head(feed) for feed in holdings.feeds_of(self.node.id)}
        return {"heads": {feed: [head.sequence, head.id.hex()] for feed, head in heads.items()}}

    async def ways(self):
        tunnels = (room.tunnel for room in await self.node.rooms())
        return {"ws": self.node.ws_address, "tunnel": next(tunnels, None)}

    async def disconnect(self, peer):
        await self.node.disconnect(peer)

    async def start_reading(self, log):
        """Note when each new entry of the logs with this name is read, less when it was due."""

        async def read(cursor):
            async for change in self.node.changes(cursor, log=log, live=True):
                self._delays.append(worker.now_ms() - change.message.value["due_ms"])

        self._delays = []
        cursor = await services_of(self.node).change_reader.latest_cursor()
        self._reading = asyncio.create_task(read(cursor))

    async def delays(self):
        """In milliseconds, since the last call."""
        if self._reading.done():
            self._reading.result()
        delays, self._delays = self._delays, []
        return {"delays": delays}


def main(home, options):
    work = worker.main(home, Commands, **json.loads(options))
    if os.environ.get(worker.ON_UVLOOP):  # It has no selector, so no turn is timed.
        worker.run(work)
        return
    Commands.turns = turns = Turns()
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(turns)) as runner:
        runner.run(work)


if __name__ == "__main__":
    main(*sys.argv[1:])
