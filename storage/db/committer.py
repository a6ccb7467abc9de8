"""The one way to the disk. All that has arrived shares a transaction, and its fsync."""

import asyncio
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from ebt_node.errors import EbtError, StorageError
from ebt_node.storage.db import database
from ebt_node.storage.db.store import Store

# The write-ahead log is rewound at the first idle moment after this many commits.
COMMITS_A_REWIND = 8

Result = TypeVar("Result")


@dataclass(slots=True)
class _Job:
    change: Callable[[sqlite3.Connection], Any]
    then: Callable[[Any], object] | None
    outcome: asyncio.Future[Any]


class Committer:
    """Queues changes to the store, and commits all that are waiting in one transaction."""

    def __init__(self, store: Store, on_commit: Callable[[], object] = lambda: None) -> None:
        self._store = store
        self._on_commit = on_commit
        self._waiting: list[_Job] = []
        self._worker: asyncio.Task[None] | None = None
        self._closed = False
        self.commits = self._rewound_at = 0

    def submit(
        self,
        change: Callable[[sqlite3.Connection], Result],
        then: Callable[[Result], object] | None = None,
    ) -> asyncio.Future[Result]:
        """Queue a change. It runs on SQLite's thread, and again if another's failure undid it.

        Once it is on disk, `then` is called with its result, in the order of submission, and
        before any other task runs. That happens even if nobody waits for the future any more.
        """
        job = _Job(change, then, asyncio.get_running_loop().create_future())
        # A change queued by a commit's own callback, such as a publish lock, is stored even so.
        if self._closed and (self._worker is None or asyncio.current_task() is not self._worker):
            job.outcome.set_exception(StorageError("the node is closed"))
            return job.outcome
        self._waiting.append(job)
        if self._worker is None:
            self._worker = asyncio.create_task(self._work())
        return job.outcome

    def submit_quietly(
        self,
        change: Callable[[sqlite3.Connection], Result],
        then: Callable[[Result], object] | None = None,
    ) -> None:
        """For a change that nobody waits for, and whose loss does no harm."""
        self.submit(change, then).add_done_callback(asyncio.Future.exception)

    async def flush(self) -> None:
        """Wait for what is queued now."""
        if self._worker is not None:
            await self.submit(lambda _: None)

    async def close(self) -> None:
        """Finish what is queued, and refuse all that comes from now on."""
        self._closed = True
        while self._worker is not None:
            await asyncio.wait([self._worker])

    async def _work(self) -> None:
        try:
            while self._waiting:
                jobs, self._waiting = self._waiting, []
                await self._commit(jobs)
                if self.commits - self._rewound_at >= COMMITS_A_REWIND:
                    await self._rewind_if_idle()
        finally:
            self._worker = None

    async def _rewind_if_idle(self) -> None:
        await asyncio.sleep(0)  # Whoever waited for that commit may have the next one ready.
        if not self._waiting:
            self._rewound_at = self.commits
            # If it fails, what was committed simply stays in the write-ahead log.
            with suppress(StorageError, sqlite3.Error):
                await self._store.maintain(database.rewind_wal)

    async def _commit(self, jobs: list[_Job]) -> None:
        try:
            results = await self._store.write(_apply, jobs)
            self.commits += 1
        except Exception as error:
            if len(jobs) > 1 and not isinstance(error.__cause__, sqlite3.Error):
                # Not the disk, so one job is at fault. All were undone; halving spares the rest.
                await self._commit(jobs[: len(jobs) // 2])
                await self._commit(jobs[len(jobs) // 2 :])
                return
            results = [error] * len(jobs)
        for job, result in zip(jobs, results, strict=True):
            _finish(job, result)
        self._on_commit()


def _apply(db: sqlite3.Connection, jobs: list[_Job]) -> list[Any]:
    results = []
    for job in jobs:
        changes = db.total_changes
        try:
            results.append(job.change(db))
        except EbtError as error:
            if db.total_changes != changes:
                raise
            results.append(error)
    return results


def _finish(job: _Job, result: Any) -> None:
    if job.then is not None and not isinstance(result, Exception):
        try:
            job.then(result)
        except Exception as error:
            result = error
    if job.outcome.done():
        return
    if isinstance(result, Exception):
        job.outcome.set_exception(result)
    else:
        job.outcome.set_result(result)
