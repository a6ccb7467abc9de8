"""What `demo --stay` adds for the dashboard: weather stations that mesh, and their instruments."""

import asyncio
import io
import itertools
import random
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from ebt_node.cli.demo.peer import TOPIC, Peer
from ebt_node.node.node import Node
from ebt_node.storage.formats import classic
from ebt_node.storage.formats.records import Record
from ebt_node.storage.keys.identity import Identity

TURN_SECONDS = 0.6
# Every so many turns, an instrument that was out of reach hands in many readings at once.
BURST_TURNS = 17

STATIONS = ("Harbour", "Lighthouse", "Orchard", "Summit", "Ferry", "Airfield")
# What each instrument reports, and the range of its readings.
INSTRUMENTS = {
    "mast": ("Wind {:.0f} knots", 4, 31),
    "barometer": ("Pressure {:.1f} hPa", 1004, 1021),
    "rain gauge": ("{:.1f} mm of rain in the last hour", 0, 4),
    "thermometer": ("Air at {:.1f} °C", 6, 14),
    "battery": ("Charged to {:.0f}%", 55, 100),
    "hygrometer": ("Humidity {:.0f}%", 60, 95),
    "solar panel": ("Making {:.0f} W", 20, 180),
    "camera": ("Visibility {:.0f} km", 2, 30),
}
REPORTS = (
    "Fog is lifting. We can see the far shore again.",
    "The uplink was out for an hour; the readings are all in now.",
    "A squall is coming in from the west.",
    "New battery fitted, and the mast is back up.",
    "Clear sky tonight, so expect frost by morning.",
    "Gusts are easing. The ferry runs on time.",
    "Cleaned the rain gauge. It was full of leaves.",
)


class Instrument:
    """It has a key and a feed but no network, so its station carries what it signs."""

    def __init__(self, station: Node, place: str, kind: str) -> None:
        self.station = station
        self.kind = kind
        self.identity = Identity.from_seed(random.randbytes(32))
        self.about = {"type": "about", "about": self.identity.id, "name": f"{place} {kind}"}
        self.last: Record | None = None

    def readings(self, count: int) -> list[dict[str, Any]]:
        text, low, high = INSTRUMENTS[self.kind]
        values = (random.uniform(low, high) for _ in range(count))
        return [{"type": "post", "text": text.format(value)} for value in values]

    async def sign(self, contents: list[dict[str, Any]], into: Node | None = None) -> None:
        lines = []
        for content in contents:
            previous, sequence = (self.last.id, self.last.last + 1) if self.last else (None, 1)
            now = int(time.time() * 1000)
            self.last = classic.create(self.identity, previous, sequence, content, now)
            lines.append(self.last.body)
        await (into or self.station).import_archive(io.BytesIO(b"\n".join(lines)))


async def bustle(relay: Peer, ready: Callable[[], object]) -> None:
    """Runs until it is cancelled."""
    async with AsyncExitStack() as stack:
        stations = [
            await stack.enter_async_context(Node(None, listen="127.0.0.1:0", caps=relay.caps))
            for _ in STATIONS
        ]
        instruments = []
        for place, (station, name) in enumerate(zip(stations, STATIONS, strict=True)):
            await stack.enter_async_context(station.subscribe(TOPIC))
            instruments += await _equip(station, name)
            await station.follow(relay.id)
            await station.follow(stations[place - 1].id)
            await asyncio.to_thread(relay.node.follow, station.id)
        await _fork(instruments.pop(), stations[0])
        for place, station in enumerate(stations):
            await station.connect(stations[place - 1].address)
            await station.connect(relay.address)
        ready()
        for turn in itertools.count(1):
            await asyncio.sleep(TURN_SECONDS)
            instrument = random.choice(instruments)
            count = 1 if turn % BURST_TURNS else random.randint(8, 20)
            await instrument.sign(instrument.readings(count))
            if turn % 2:
                report = REPORTS[turn // 2 % len(REPORTS)]
                await random.choice(stations).publish({"type": "post", "text": report})
                await instrument.station.broadcast(TOPIC, report)


async def _equip(station: Node, name: str) -> list[Instrument]:
    await station.publish({"type": "about", "about": station.id, "name": name})
    kinds = random.sample(list(INSTRUMENTS), random.randint(5, len(INSTRUMENTS)))
    instruments = [Instrument(station, name, kind) for kind in kinds]
    for instrument in instruments:
        await instrument.sign([instrument.about, *instrument.readings(random.randint(5, 120))])
        await station.follow(instrument.identity.id)
    return instruments


async def _fork(instrument: Instrument, elsewhere: Node) -> None:
    """It is reset, and starts its feed again at another station."""
    instrument.last = None
    await instrument.sign([instrument.about, *instrument.readings(1)], into=elsewhere)
