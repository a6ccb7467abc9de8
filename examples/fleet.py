"""Devices send readings to headquarters through a relay that cannot read them.

    python examples/fleet.py FOLDER

Only the relay stays online. Each run is one more day. docs/guides/fleet.md explains the steps.
"""

import asyncio
import sys
from pathlib import Path

from ebt_node import Node

DEVICES = ("pump", "mill", "silo")


def headquarters(folder):
    return Node(folder / "hq", members_of="me", logs="sensor")


async def enrol(hq, device):
    await device.share("sensor", hq.id)
    await device.retain("sensor", until_held_by=[hq.id])
    await device.request(hq.id, log="commands")
    await hq.follow(device.id)
    await hq.share("commands", device.id)


async def measure(home, relay):
    async with Node(home) as device:
        await device.append("sensor", *({"hour": hour, "celsius": 20.5} for hour in range(24)))
        await device.sync(relay)


async def collect(folder, relay):
    """An app with a database saves the cursor in the transaction that saves the readings."""
    saved = folder / "cursor"
    async with headquarters(folder) as hq:
        await hq.append("commands", "carry on")
        await hq.sync(relay)
        after = saved.read_text() if saved.exists() else None
        new = [change async for change in hq.changes(after, log="sensor")]
    saved.write_text(new[-1].cursor)
    print(f"headquarters got {len(new)} new readings")


async def check_in(home, relay, hq_id):
    async with Node(home) as device:
        await device.sync(relay)
        (log,) = await device.logs("me")
        command = await anext(device.read(hq_id, log="commands", reverse=True))
        print(
            f"{home.name} has a receipt for {log.receipts[hq_id]}, still holds"
            f" {log.last - log.first + 1}, and was told to {command.value}"
        )


async def main(folder):
    async with headquarters(folder) as hq:
        hq_id = hq.id
    relay = Node(folder / "relay", listen="127.0.0.1:0", members_of=hq_id, logs="*")
    async with relay:
        async with headquarters(folder) as hq:
            for name in DEVICES:
                if not (folder / name).exists():
                    async with Node(folder / name) as device:
                        await enrol(hq, device)
            await hq.sync(relay.address)

        for name in DEVICES:
            await measure(folder / name, relay.address)
        await collect(folder, relay.address)
        for name in DEVICES:
            await check_in(folder / name, relay.address, hq_id)
        carried = await relay.logs()
        readable = sum(log.readable for log in carried)
        print(f"the relay holds {len(carried)} logs, and can read {readable}")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]))) if sys.argv[1:] else sys.exit(__doc__)
