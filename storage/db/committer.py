"""The one way to the disk. All that has arrived shares a transaction, and its fsync."""

import asyncio
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ebt_node.errors import EbtError, StorageError
from ebt_node.storage.db import database
from ebt_node.storage.db.connection_thread import settle
from ebt_node.storage.db.store import Store

# The write-ahead log is rewound in the first lull of this length after so many commits.
LULL_SECONDS = 0.004
COMMITS_A_REWIND = 32
# The results of one commit are reported in one turn of the loop, which more would hold up.
MAX_JOBS = 500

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
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Job] = []
        # The halves of transactions that one job's fault undid. The last is tried first.
        self._retries: list[list[_Job]] = []
        self._is_busy = self._is_reporting = self._closed = False
        self._lull: asyncio.TimerHandle | None = None
        self._idle = asyncio.Event()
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
        job = _Job(change, then, self._loop.create_future())
        # A change queued by a commit's own callback, such as a publish lock, is stored even so.
        if self._closed and not self._is_reporting:
            job.outcome.set_exception(StorageError("the node is closed"))
            return job.outcome
        self._waiting.append(job)
        if not self._is_busy:
            self._is_busy = True
            self._loop.call_soon(self._commit_next)  # The rest of this turn may queue more.
        return job.outcome

    def submit_quietly(
        self,
        change: Callable[[sqlite3.Connection], Result],
        then: Callable[[Result], object] | None = None,
    ) -> None:
        """For a change that nobody waits for, and whose loss does no harm."""
        self.submit(change, then).add_done_callback(asyncio.Future.exception)

    def is_last_in_queue(self, outcome: asyncio.Future[Any]) -> bool:
        """If so, its change has not begun, and more work can join it in good order."""
        return bool(self._waiting) and self._waiting[-1].outcome is outcome

    async def flush(self) -> None:
        """Wait for what is queued now."""
        if self._is_busy:
            await self.submit(lambda _: None)

    async def close(self) -> None:
        """Finish what is queued, and refuse all that comes from now on."""
        self._closed = True
        if self._lull is not None:
            self._lull.cancel()
        if self._is_busy:
            await self._idle.wait()

    def _commit_next(self) -> None:
        if self._retries:
            self._commit(self._retries.pop())
        elif self._waiting:
            jobs = self._waiting[:MAX_JOBS]
            del self._waiting[:MAX_JOBS]
            self._commit(jobs)
        else:
            self._is_busy = False
            if self._closed:
                self._idle.set()
            elif self._lull is None and self.commits - self._rewound_at >= COMMITS_A_REWIND:
                self._await_lull()

    def _commit(self, jobs: list[_Job]) -> None:
        try:
            self._store.start(partial(_apply, jobs), partial(self._ended, jobs))
        except StorageError as error:
            self._report(jobs, [error] * len(jobs))

    def _ended(self, jobs: list[_Job], results: list[Any], error: BaseException | None) -> None:
        if error is None:
            self.commits += 1
            self._report(jobs, results)
        elif len(jobs) > 1 and not isinstance(error.__cause__, sqlite3.Error):
            # Not the disk, so one job is at fault. All were undone; halving spares the rest.
            self._retries += jobs[len(jobs) // 2 :], jobs[: len(jobs) // 2]
            self._commit_next()
        else:
            self._report(jobs, [error] * len(jobs))

    def _report(self, jobs: list[_Job], results: list[Any]) -> None:
        self._is_reporting = True
        try:
            for job, result in zip(jobs, results, strict=True):
                _finish(job, result)
            self._on_commit()
        finally:
            self._is_reporting = False
            self._commit_next()

    def _await_lull(self) -> None:
        self._lull = self._loop.call_later(LULL_SECONDS, self._rewind, self.commits)

    def _rewind(self, commits_before: int) -> None:
        self._lull = None
        if self._is_busy:
            return
        if self.commits != commits_before:
            self._await_lull()
        else:
            self._rewound_at = self.commits
            # If it fails, what was committed simply stays in the write-ahead log.
            self._store.start(database.rewind_wal, lambda *_: None)


def _apply(jobs: list[_Job], db: sqlite3.Connection) -> list[Any]:
    results = []
    with database.transaction(db):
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
    if isinstance(result, BaseException):
        settle(job.outcome, None, result)
        return
    try:
        if job.then is not None:
            job.then(result)
    except Exception as error:
        settle(job.outcome, None, error)
    else:
        settle(job.outcome, result, None)
