"""Brings an archive in: read it all, then check and store it feed by feed, in order."""

import asyncio
import sqlite3
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from ebt_node.node.arguments import OnProgress
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Stored
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.runtime import now_ms
from ebt_node.storage.archive import ndjson, sorting
from ebt_node.storage.archive.ndjson import Found, Unreadable
from ebt_node.storage.archive.ssb_logs import Skipped
from ebt_node.storage.db import database
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import receiving
from ebt_node.storage.feeds.publish_locks import HoldReason
from ebt_node.storage.feeds.signed_trims import Honours
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.files.streams import Source
from ebt_node.storage.formats.records import Record
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.verifiers import Verifiers

READ_RECORDS = 1000


@dataclass(frozen=True, slots=True)
class ImportResult:
    """What became of the records of an archive."""

    # Messages and log entries.
    imported: int
    duplicates: int
    # Records of the file.
    rejected: int
    # Damage hid a part of the file. It counts as one rejected record, whatever it held.
    uncounted: bool = False


class Import:
    """One import of one archive."""

    def __init__(
        self,
        own_id: str,
        committer: Committer,
        verifiers: Verifiers,
        guard: ForkGuard,
        honours: Honours,
        settle_trims: Callable[[], Awaitable[None]],
        emit: Emit,
        on_rejected: Callable[[int, str], object] | None,
        on_progress: OnProgress,
    ) -> None:
        self._own_id = own_id
        self._committer = committer
        self._verifiers = verifiers
        self._guard = guard
        self._honours = honours
        self._settle_trims = settle_trims
        self._emit = emit
        self._on_rejected = on_rejected or (lambda *_: None)
        self._on_progress = on_progress or (lambda *_: None)
        self._imported = self._duplicates = self._rejected = 0
        self._done = self._total = 0
        self._uncounted = False

    async def run(self, source: Source, skipped: Skipped | None = None) -> ImportResult:
        sorter, records = sorting.Sorter(), ndjson.read_archive(source, skipped)
        # One thread, so that the sorter is closed after its last step even if we are cancelled.
        reader = ThreadPoolExecutor(1, "ebt-node-import")
        try:
            with database.storage_errors("in the temporary folder"):
                await self._read_all(records, sorter, reader)
                await self._store_all(sorter.batches(), reader)
            await self._settle_trims()
        finally:
            reader.submit(records.close)
            reader.submit(sorter.close)
            reader.shutdown(wait=False)
        return ImportResult(self._imported, self._duplicates, self._rejected, self._uncounted)

    async def _read_all(
        self, records: Iterator[Found | Unreadable], sorter: sorting.Sorter, on: ThreadPoolExecutor
    ) -> None:
        def read_some() -> tuple[int, list[Unreadable]]:
            unreadable: list[Unreadable] = []

            def found() -> Iterator[Found]:
                for record in islice(records, READ_RECORDS):
                    if isinstance(record, Found):
                        yield record
                    else:
                        unreadable.append(record)

            return sorter.add(found()) + len(unreadable), unreadable

        while (step := await asyncio.wrap_future(on.submit(read_some)))[0]:
            self._total += step[0]
            for record in step[1]:
                self._reject(record.line, record.cause)
                self._uncounted |= record.uncounted
            self._on_progress(self._done, self._total)

    async def _store_all(
        self, batches: Iterator[list[sorting.Candidate]], on: ThreadPoolExecutor
    ) -> None:
        checking: deque[asyncio.Future[sorting.Verdicts]] = deque()
        while batch := await asyncio.wrap_future(on.submit(next, batches, [])):
            checking.append(asyncio.wrap_future(self._verifiers.submit(sorting.check, batch)))
            if len(checking) > 2 * self._verifiers.threads:
                await self._store(checking.popleft())
        while checking:
            await self._store(checking.popleft())

    async def _store(self, checked: asyncio.Future[sorting.Verdicts]) -> None:
        verdicts = await checked
        runs = [[record for record, _ in run] for run in verdicts.runs]

        def is_own(run: list[Record]) -> bool:
            return ids.author_of(run[0].feed) == self._own_id

        def store(db: sqlite3.Connection) -> list[Appended]:
            own_id, honours = self._own_id, self._honours
            return [receiving.import_run(db, run, now_ms(), own_id, honours) for run in runs]

        def stored(outcomes: list[Appended]) -> None:
            for run, appended in zip(runs, outcomes, strict=True):
                if is_own(run) and appended.fork is None and run[-1].last > appended.head.sequence:
                    self._guard.found_behind(appended.feed, HoldReason.BEHIND, run[-1].last)
            self._emit(Stored(outcomes))

        outcomes = await self._committer.submit(store, stored)
        for line, cause in verdicts.rejected:
            self._reject(line, cause)
        for run, appended in zip(verdicts.runs, outcomes, strict=True):
            for position, (record, lines) in enumerate(run):
                self._count(record, lines, position, appended)
        self._on_progress(self._done, self._total)

    def _count(self, record: Record, lines: list[int], position: int, appended: Appended) -> None:
        is_beyond = position >= appended.duplicates + len(appended.added)
        if is_beyond or record.last in appended.missing_past:
            for line in lines:
                self._reject(line, _misfit(record, appended))
            return
        entries, is_new = record.last - record.first + 1, position >= appended.duplicates
        self._imported += entries * is_new
        self._duplicates += entries * (len(lines) - is_new)
        self._done += len(lines)

    def _reject(self, line: int, cause: str) -> None:
        self._rejected += 1
        self._done += 1
        self._on_rejected(line, cause)


# `Import`, with the node's services given.
NewImport = Callable[[Callable[[int, str], object] | None, OnProgress], Import]


def _misfit(record: Record, appended: Appended) -> str:
    what = f"sequence {record.first} of {record.feed}"
    if appended.fork is not None:
        return f"{what} is on another branch than the one held; see `ebt-node forks`"
    if appended.diverges:
        return f"{what} is on another branch than the one held"
    if record.last in appended.missing_past:
        return f"{what} lies before what is held; `export` and `forget` the log, and import both"
    return f"{what} cannot follow, since {appended.head.sequence + 1} is missing"
