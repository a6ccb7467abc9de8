"""A sensor log, and an index derived from it that survives restarts.

    python examples/sensor.py FOLDER

Each run takes one more day of readings, replicates them, and indexes only what is new.
"""

import asyncio
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from ebt_node import Node

SCHEMA = """
CREATE TABLE IF NOT EXISTS days (day PRIMARY KEY, readings, warmest);
CREATE TABLE IF NOT EXISTS place (only PRIMARY KEY, cursor);
"""
COUNT = """
INSERT INTO days VALUES (:day, 1, :celsius)
ON CONFLICT DO UPDATE SET readings = readings + 1, warmest = max(warmest, :celsius)
"""


async def measure(sensor):
    day = (await sensor.clock()).get(f"{sensor.id}/celsius", 0) // 24 + 1
    readings = [{"day": day, "celsius": 20 + day - abs(hour - 14) / 2} for hour in range(24)]
    return await sensor.append("celsius", *readings)


async def update_index(station, index):
    """The cursor is saved in the same transaction as the rows, so no reading counts twice."""
    (cursor,) = index.execute("SELECT max(cursor) FROM place").fetchone()
    with index:
        async for change in station.changes(after=cursor, log="celsius"):
            index.execute(COUNT, change.message.value)
            index.execute("REPLACE INTO place VALUES (1, ?)", (change.cursor,))


async def main(folder):
    sensor, station = Node(folder / "sensor", listen="127.0.0.1:0"), Node(folder / "station")
    async with sensor, station:
        await sensor.share("celsius", station.id)
        last = await measure(sensor)
        await station.request(sensor.id, log="celsius")
        await station.sync(sensor.address)
        await sensor.held_by(last, peers=1)

        with closing(sqlite3.connect(folder / "index.sqlite")) as index:
            index.executescript(SCHEMA)
            await update_index(station, index)
            for day, readings, warmest in index.execute("SELECT * FROM days"):
                print(f"day {day}: {readings} readings, warmest {warmest} C")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]))) if sys.argv[1:] else sys.exit(__doc__)
