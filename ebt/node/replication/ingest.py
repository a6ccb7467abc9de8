"""From the socket to the disk: runs are checked on threads, then committed in their order."""

import asyncio
import sqlite3
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from ebt_node.errors import StorageError
from ebt_node.netproto.ebt.frames import Run
from ebt_node.node.feeds.ledger import Ledger, now_ms
from ebt_node.node.peers.peer import Peer
from ebt_node.node.replication.fork_detection import OTHER_BRANCH
from ebt_node.node.waiting import Signal, Tasks, log
from ebt_node.storage.db import writing
from ebt_node.storage.db.writing import Appended
from ebt_node.storage.formats.records import Checked
from ebt_node.storage.formats.registry import check_runs

# Between sockets and the disk, for all peers together. Above it, sockets are not read.
MAX_BYTES_IN_FLIGHT = 3 << 20
# This much from each peer always passes, and at once: a live message overtakes a first sync.
LIVE_BYTES = 8 << 10
BATCH_BYTES = 128 << 10
RETRY_SECONDS = (1, 2, 4, 8, 15)
# The disk's free space is looked at again after this much has been stored.
ALLOWANCE_BYTES = 256 << 10
NO_ROOM = (
    "cannot store more without using the disk's reserve; free some space, or lower disk_reserve"
)


@dataclass(slots=True)
class _Batch:
    sender: Peer
    runs: list[Run] = field(default_factory=list)
    size: int = 0

    @property
    def peer(self) -> str:
        return self.sender.id


class Ingest:
    def __init__(
        self,
        ledger: Ledger,
        on_refused: Callable[[str, str, str, bool], object],
        spare_bytes: Callable[[], int],
    ) -> None:
        """`on_refused(peer, feed, cause, is_fork)` hears of each copy that we stop taking.

        `spare_bytes` says how much of the disk is free beyond its reserve.
        """
        self._spare_bytes = spare_bytes
        # What may still be stored before the disk is asked again.
        self._allowance = 0
        self._ledger = ledger
        self._on_refused = on_refused
        self._in_flight: Counter[str] = Counter()
        self._total = 0
        self._room = Signal()
        self._line: deque[object] = deque()
        self._checking: deque[tuple[_Batch, asyncio.Future[list[Checked]]]] = deque()
        self._tasks = Tasks()
        self._failures = 0
        # Why nothing is being fetched, while the store cannot be written.
        self.trouble: str | None = None

    async def room_for(self, peer: str, size: int) -> None:
        """Peers get room in the order that they asked, so one that always has more starves none."""

        def may_pass() -> bool:
            has_turn = self._line[0] is ticket and self._total < MAX_BYTES_IN_FLIGHT
            return has_turn or self._in_flight[peer] + size <= LIVE_BYTES

        self._line.append(ticket := object())
        try:
            await self._room.until(may_pass)
        finally:
            self._line.remove(ticket)
            self._room.notify()

    def submit(self, sender: Peer, runs: list[Run]) -> None:
        peer = sender.id
        for batch in _batches(sender, runs):
            self._in_flight[peer] += batch.size
            self._total += batch.size
            if self._in_flight[peer] <= LIVE_BYTES and not self._is_behind_another(batch):
                self._commit(batch, _check(batch))
                continue
            loop = asyncio.get_running_loop()
            checking = loop.run_in_executor(self._ledger.verifiers, _check, batch)
            self._checking.append((batch, checking))
            checking.add_done_callback(self._commit_checked)

    async def close(self) -> None:
        """Store what has been received."""
        await self._room.until(lambda: not self._in_flight)
        await self._tasks.close()

    def _is_behind_another(self, batch: _Batch) -> bool:
        feeds = {run.feed for run in batch.runs}
        return any(run.feed in feeds for earlier, _ in self._checking for run in earlier.runs)

    def _commit_checked(self, _: object) -> None:
        while self._checking and self._checking[0][1].done():
            batch, checking = self._checking.popleft()
            if error := checking.exception():
                self._settle(batch, error)
            else:
                self._commit(batch, checking.result())

    def _commit(self, batch: _Batch, verdicts: list[Checked]) -> None:
        if not self._take_room(batch.size):
            asyncio.get_running_loop().call_soon(self._settle, batch, StorageError(NO_ROOM))
            return

        def store(db: sqlite3.Connection) -> list[Appended]:
            now = now_ms()
            runs = (checked.records for checked in verdicts if checked.records)
            return [writing.append(db, records, now, peer=batch.peer) for records in runs]

        outcome = self._ledger.committer.submit(store, partial(self._stored, batch, verdicts))
        outcome.add_done_callback(lambda done: self._settle(batch, done.exception()))

    def _take_room(self, size: int) -> bool:
        if size > self._allowance:
            self._allowance = min(self._spare_bytes(), max(size, ALLOWANCE_BYTES))
        if size > self._allowance:
            return False
        self._allowance -= size
        return True

    def _stored(self, batch: _Batch, verdicts: list[Checked], outcomes: list[Appended]) -> None:
        self._failures = 0
        for appended in outcomes:
            if added := appended.added:
                batch.sender.received += added[-1].last - added[0].first + 1
            if appended.fork is not None:
                self._on_refused(batch.peer, appended.feed, OTHER_BRANCH, True)
        for run, (records, error) in zip(batch.runs, verdicts, strict=True):
            if error is not None:
                self._on_refused(batch.peer, run.feed, str(error), False)
            elif (records[0].first, records[-1].last) != (run.first, run.last):
                self._on_refused(batch.peer, run.feed, "a run is not what its label says", False)
        self._ledger.announce(outcomes)

    def _settle(self, batch: _Batch, error: BaseException | None) -> None:
        if error is not None:
            self._pause(batch, error)
        for run in batch.runs:
            self._ledger.ebt.fetching.settled(batch.peer, run, self._ledger.now())
        self._total -= batch.size
        self._in_flight[batch.peer] -= batch.size
        if not self._in_flight[batch.peer]:
            del self._in_flight[batch.peer]
        self._room.notify()
        self._ledger.react()

    def _pause(self, batch: _Batch, error: BaseException) -> None:
        """The fault is ours, so no peer is blamed, and none is asked for what we cannot keep."""
        if self.trouble is None:
            unexpected = None if isinstance(error, StorageError) else error
            log.error("fetching is paused: %s", error, exc_info=unexpected)
            self.trouble = str(error)
            behind = {*self._ledger.ebt.fetching.lacking(), *(run.feed for run in batch.runs)}
            self._ledger.ebt.fetching.pause()
            self._ledger.withholding.pause(behind)
            self._tasks.spawn(self._resume_when_writable())

    async def _resume_when_writable(self) -> None:
        while True:
            await asyncio.sleep(RETRY_SECONDS[min(self._failures, len(RETRY_SECONDS) - 1)])
            self._failures += 1
            if self._spare_bytes() < 2 * MAX_BYTES_IN_FLIGHT:
                continue
            try:
                await self._ledger.store.write(writing.prove_room, 2 * MAX_BYTES_IN_FLIGHT)
                break
            except StorageError:
                continue
        log.info("the store can be written again, and fetching goes on")
        self.trouble = None
        self._ledger.ebt.fetching.resume(self._ledger.now())
        self._ledger.withholding.resume()
        self._ledger.react()


def _batches(peer: Peer, runs: list[Run]) -> Iterator[_Batch]:
    batch = _Batch(peer)
    for run in runs:
        batch.runs.append(run)
        batch.size += sum(map(len, run.bodies)) + len(run.feed)
        if batch.size >= BATCH_BYTES:
            yield batch
            batch = _Batch(peer)
    if batch.runs:
        yield batch


def _check(batch: _Batch) -> list[Checked]:
    return check_runs([(run.feed, run.bodies) for run in batch.runs])
