"""Long work on a store's file, on a thread of its own, so that the node goes on meanwhile."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from ebt_node.storage.db import database
from ebt_node.storage.db.store import Store, to_the_end
from ebt_node.storage.progress import ReportProgress

REPORT_SECONDS = 0.05

Result = TypeVar("Result")


async def run(
    work: Callable[[ReportProgress], Result], on_progress: ReportProgress | None = None
) -> Result:
    """If cancelled, the work stops at its next tick, and has stopped when this raises."""
    loop, cancelled, reported = asyncio.get_running_loop(), threading.Event(), 0.0

    def tick(done: int, total: int) -> None:
        nonlocal reported
        if cancelled.is_set():
            raise asyncio.CancelledError
        if on_progress and (done == total or time.monotonic() - reported >= REPORT_SECONDS):
            reported = time.monotonic()
            loop.call_soon_threadsafe(on_progress, done, total)

    def start() -> Result:
        database.is_cancelled.set(cancelled.is_set)
        return work(tick)

    with ThreadPoolExecutor(1, "ebt-node-worker") as thread:
        working = loop.run_in_executor(thread, start)
        try:
            await asyncio.wait([working])
        finally:
            cancelled.set()
            await to_the_end(asyncio.gather(working, return_exceptions=True))
    return working.result()


async def on_store(
    store: Store,
    work: Callable[[sqlite3.Connection, ReportProgress], Result],
    on_progress: ReportProgress | None,
) -> Result:
    """With a connection of its own. A store in memory cannot spare its one, so it is copied."""
    path = store.path
    image = await store.read(sqlite3.Connection.serialize) if path is None else b""

    def connected(tick: ReportProgress) -> Result:
        db = store.open_reader(path) if path else sqlite3.connect(":memory:", isolation_level=None)
        with closing(db):
            if image:
                db.deserialize(image)
            return work(db, tick)

    return await run(connected, on_progress)
