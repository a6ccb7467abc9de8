"""Long work on a store's file, on a thread of its own, so that the node goes on meanwhile."""

import asyncio
import sqlite3
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from ebt_node.storage import auditing
from ebt_node.storage.auditing import Findings, Tick
from ebt_node.storage.store import Store

REPORT_SECONDS = 0.05

Result = TypeVar("Result")


async def run(work: Callable[[Tick], Result], on_progress: Tick | None = None) -> Result:
    """If cancelled, the work stops at its next tick, and has stopped when this raises."""
    loop, cancelled, reported = asyncio.get_running_loop(), threading.Event(), 0.0

    def tick(done: int, total: int) -> None:
        nonlocal reported
        if cancelled.is_set():
            raise asyncio.CancelledError
        if on_progress and (done == total or time.monotonic() - reported >= REPORT_SECONDS):
            reported = time.monotonic()
            loop.call_soon_threadsafe(on_progress, done, total)

    thread = ThreadPoolExecutor(1, "ebt-node-chore")
    working = loop.run_in_executor(thread, work, tick)
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(working)
    finally:
        cancelled.set()
        await asyncio.gather(working, return_exceptions=True)


async def to_the_end(work: asyncio.Future[Result]) -> Result:
    """Even if cancelled, this raises only once the work is over."""
    try:
        return await asyncio.shield(work)
    finally:
        await asyncio.wait([work])


async def audit(store: Store, on_progress: Tick | None) -> Findings:
    if (path := store.path) is not None:
        return await run(lambda tick: auditing.audit_file(path, tick), on_progress)
    return await on_copy(store, auditing.audit, on_progress)


async def on_copy(
    store: Store, work: Callable[[sqlite3.Connection, Tick], Result], on_progress: Tick | None
) -> Result:
    """A store in memory has only one connection, which the node cannot spare."""
    image = await store.read(sqlite3.Connection.serialize)

    def on_image(tick: Tick) -> Result:
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            db.deserialize(image)
            return work(db, tick)

    return await run(on_image, on_progress)
