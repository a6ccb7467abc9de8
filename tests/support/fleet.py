"""What the devices and the headquarters of a test fleet do. Each job takes an open node."""

import os
import random
import signal
import sqlite3
from contextlib import closing

from ebt_node.node.node import services_of

BATCH = 4
READING_BYTES = 8_000


def reading(device, sequence):
    """It does not compress, so only encryption can keep its bytes off a relay's disk."""
    return random.Random(f"{device} {sequence}").randbytes(READING_BYTES)


async def measure_and_sync(node, batches, relay):
    """Each batch names its place, so this can be repeated after a kill."""
    for first in batches:
        values = [reading(node.id, first + offset) for offset in range(BATCH)]
        await node.append("sensor", *values, expect=first)
    if relay is not None:
        await node.sync(relay)


async def collect_readings(node, relays, index, die_after=None):
    """Nothing in the index is unique, so a change that came twice would be there twice."""
    for relay in relays:
        await node.sync(relay)
    with closing(sqlite3.connect(index)) as db:
        db.execute("PRAGMA synchronous = OFF")  # A kill does not empty the system's cache.
        db.execute("CREATE TABLE IF NOT EXISTS seen (device, sequence, is_right, cursor)")
        (after,) = db.execute("SELECT cursor FROM seen ORDER BY rowid DESC").fetchone() or (None,)
        count = 0
        async for cursor, entry in node.changes(after, log="sensor"):
            is_right = entry.value == reading(entry.author, entry.sequence)
            row = entry.author, entry.sequence, is_right, cursor
            db.execute("INSERT INTO seen VALUES (?, ?, ?, ?)", row)
            if (count := count + 1) == die_after:
                _die()
            if count % 7 == 0:
                db.commit()
        db.commit()


async def die_at_commit(node, commits):
    """From now on, SIGKILL this process once so many more commits are on disk, and unreported."""
    committer = services_of(node).committer
    fatal, store = committer.commits + commits, services_of(node).opened.store
    start = store.start

    def start_then_die(work, done):
        start(work, lambda *outcome: _die() if committer.commits + 1 >= fatal else done(*outcome))

    store.start = start_then_die


def _die():
    os.kill(os.getpid(), signal.SIGKILL)
