"""The worker of `worker.py` as a member of a fleet, which keeps to the simulator's timetable.

Times are readings of the system-wide monotonic clock, in seconds.
"""

import asyncio
import json
import sys
import time
from itertools import count

from benchmarks import worker
from ebt_node.sim.fleet.records import LOG, value_of


async def sleep_until(moment):
    await asyncio.sleep(moment - time.monotonic())


class Commands(worker.Commands):
    async def enrol(self, reader):
        await self.node.share(LOG, reader)
        await self.node.retain(LOG, until_held_by=reader)

    async def caught_up(self, peer):
        await self.node.caught_up(peer)

    async def read_entries(self, entries):
        """The author and sequence of each, and when it came."""
        changes = self.node.changes(log=LOG, live=True)
        read = [((await anext(changes)).message, time.monotonic()) for _ in range(entries)]
        return {"read": [(entry.author, entry.sequence, at) for entry, at in read]}

    async def work(self, relay, reader, size, writes, first_dial, period):
        """Append at the times `writes`. With no `period` it stays online."""
        node, syncs = self.node, []

        async def write(moment):
            await sleep_until(moment)
            await node.held_by(await node.append(LOG, value_of(size)), by=reader)
            return time.monotonic() - moment

        writing = asyncio.gather(*map(write, writes))
        await sleep_until(first_dial)
        if period is None:
            await node.connect(relay)
        for number in count(1) if period else ():
            syncs.append(-time.monotonic())
            await node.sync(relay)
            syncs[-1] += time.monotonic()
            (log,) = await node.logs(node.id)
            if log.first > len(writes):
                break
            await sleep_until(first_dial + number * period)
        return {"receipts": await writing, "syncs": syncs}


if __name__ == "__main__":
    worker.run(worker.main(sys.argv[1], Commands, **json.loads(sys.argv[2])))
