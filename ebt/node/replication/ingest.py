"""From the socket to the disk: runs are checked on threads, then committed in their order."""

import asyncio
import sqlite3
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from ebt_node.errors import StorageError
from ebt_node.netproto.ebt.frames import Frame, Notes, Run
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Stored
from ebt_node.node.peers.ssb import SsbPeer
from ebt_node.node.replication.disk_space import NO_SPACE, DiskSpace
from ebt_node.node.replication.driver import EbtDriver
from ebt_node.node.replication.fork_detection import ForkDetector
from ebt_node.node.replication.in_flight import InFlight
from ebt_node.node.replication.scheduler_driver import SchedulerDriver
from ebt_node.node.runtime import Tasks, log, now, now_ms
from ebt_node.replication.link import Link
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import receiving
from ebt_node.storage.feeds.signed_trims import Honours
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.formats.records import Checked
from ebt_node.storage.formats.registry import check_runs
from ebt_node.storage.keys.verifiers import Verifiers

BATCH_BYTES = 128 << 10
# What a run costs in objects on its way to the disk, besides its bodies.
RUN_BYTES = 2048
# The waits before each look at a disk that has failed. The last repeats.
RETRY_SECONDS = (1, 2, 4, 8, 15)


@dataclass(slots=True)
class _Batch:
    """Runs from one peer that are verified and committed together."""

    sender: SsbPeer
    runs: list[Run] = field(default_factory=list)
    size: int = 0
    # One for each run, once they are checked.
    verdicts: Sequence[Checked] = ()
    # The logs whose runs may take the place of what is held.
    restarts: Container[str] = ()

    @property
    def peer(self) -> str:
        return self.sender.id


_Outcomes = list[tuple[_Batch, Appended]]


class Ingest:
    """Passes a peer's frames to the EBT machine, and verifies and stores the runs that it takes."""

    def __init__(
        self,
        driver: EbtDriver,
        scheduling: SchedulerDriver,
        forks: ForkDetector,
        verifiers: Verifiers,
        committer: Committer,
        space: DiskSpace,
        honours: Honours,
        emit: Emit,
    ) -> None:
        self._driver = driver
        self._scheduling = scheduling
        self._forks = forks
        self._verifiers = verifiers
        self._committer = committer
        self._space = space
        self._honours = honours
        self._emit = emit
        self._in_flight = InFlight()
        self._checking: deque[tuple[_Batch, asyncio.Future[list[Checked]]]] = deque()
        # The job that new batches join until its commit begins. They join no retry.
        self._job: tuple[asyncio.Future[_Outcomes], list[_Batch]] | None = None
        self._tasks = Tasks()
        # Since a batch was last stored, so that a disk which only seems well is tried ever less.
        self._retries = 0

    async def until_space_for(self, peer: SsbPeer, bodies: list[bytes]) -> None:
        if self._space.may_be_short and bodies:
            await self._space.keep_margin()
        await self._in_flight.until_space_for(peer.id, sum(map(len, bodies)))

    def take(self, peer: SsbPeer, link: Link, frames: Iterable[Frame]) -> None:
        """Call `until_space_for` first. If a frame is bad, the runs before it are still stored."""
        at, accepted = now(), []
        with self._driver.step() as ebt:
            try:
                for frame in frames:
                    if isinstance(frame, Run):
                        if ebt.on_run(link, frame, at):
                            accepted.append(frame)
                        continue
                    if link.refused and isinstance(frame, Notes):
                        self._forks.reconsider(link, frame)
                    for feed in ebt.on_control(link, frame, at):
                        self._forks.investigate(peer, feed)
                    if isinstance(frame, Notes):
                        dialled = peer.connection.dialled
                        with self._scheduling.step() as scheduler:
                            scheduler.withholding.hear(peer.id, frame.notes, at, dialled=dialled)
            finally:
                self._submit(peer, accepted)

    async def store(
        self, sender: SsbPeer, size: int, change: Callable[[sqlite3.Connection], Appended]
    ) -> Appended:
        """Commit checked records that came outside the EBT stream, under the same limits."""

        def stored(appended: Appended) -> None:
            sender.received += sum(record.last - record.first + 1 for record in appended.added)
            self._emit(Stored([appended]))

        self._in_flight.add(sender.id, size)
        try:
            if not self._space.take(size):
                raise StorageError(NO_SPACE)
            return await self._committer.submit(change, stored)
        except StorageError as error:
            if self._driver.state.pause_cause is None:
                self._pause([], error)
            raise
        finally:
            self._in_flight.remove(sender.id, size)

    async def flush(self) -> None:
        """Wait until the machine has heard of all that is on disk."""
        await self._committer.flush()

    def warnings(self) -> list[str]:
        cause = self._driver.state.pause_cause
        return [] if cause is None else [f"fetching is paused: {cause}"]

    async def close(self) -> None:
        """Store what has been received."""
        await self._in_flight.drained()
        await self._tasks.close()

    def _submit(self, sender: SsbPeer, runs: list[Run]) -> None:
        peer = sender.id
        for batch in _batches(sender, runs):
            self._in_flight.add(peer, batch.size)
            if self._in_flight.is_small(peer) and not self._is_behind_another(batch):
                self._commit(batch, _check(batch))
                continue
            loop = asyncio.get_running_loop()
            checking = loop.run_in_executor(self._verifiers, _check, batch)
            self._checking.append((batch, checking))
            checking.add_done_callback(self._commit_checked)

    def _is_behind_another(self, batch: _Batch) -> bool:
        if not self._checking:
            return False
        feeds = {run.feed for run in batch.runs}
        return any(run.feed in feeds for earlier, _ in self._checking for run in earlier.runs)

    def _commit_checked(self, _: object) -> None:
        while self._checking and self._checking[0][1].done():
            batch, checking = self._checking.popleft()
            if error := checking.exception():
                self._settle([batch], error)
            else:
                self._commit(batch, checking.result())

    def _commit(self, batch: _Batch, verdicts: list[Checked]) -> None:
        """Batches that wait for the same commit share one job, and so one `Stored`."""
        if not self._space.take(batch.size):
            asyncio.get_running_loop().call_soon(self._settle, [batch], StorageError(NO_SPACE))
            return
        batch.verdicts = verdicts
        if (link := self._driver.state.links.get(batch.peer)) and link.restarts:
            batch.restarts = {run.feed for run in batch.runs if run.feed in link.restarts}
        if self._job is not None and self._committer.is_last_in_queue(self._job[0]):
            self._job[1].append(batch)
        else:
            batches = [batch]
            self._job = self._start_job(batches), batches

    def _start_job(self, batches: list[_Batch]) -> asyncio.Future[_Outcomes]:
        outcome = self._committer.submit(
            partial(self._receive, batches), partial(self._stored, batches)
        )
        outcome.add_done_callback(partial(self._job_ended, batches))
        return outcome

    def _job_ended(self, batches: list[_Batch], outcome: asyncio.Future[_Outcomes]) -> None:
        if self._job is not None and self._job[0] is outcome:
            self._job = None
        if (error := outcome.exception()) is not None and len(batches) > 1:
            for batch in batches:  # One peer's batch may be at fault, and must cost no other.
                self._start_job([batch])
        else:
            self._settle(batches, error)

    def _receive(self, batches: list[_Batch], db: sqlite3.Connection) -> _Outcomes:
        at, honours, outcomes = now_ms(), self._honours, _Outcomes()
        for batch in batches:
            for run, _ in batch.verdicts:
                if run:
                    restart = run[0].feed in batch.restarts
                    appended = receiving.receive(
                        db, run, at, honours, peer=batch.peer, restart=restart
                    )
                    outcomes.append((batch, appended))
        return outcomes

    def _stored(self, batches: list[_Batch], outcomes: _Outcomes) -> None:
        self._retries = 0
        with self._driver.step():
            for batch, appended in outcomes:
                if added := appended.added:
                    batch.sender.received += added[-1].last - added[0].first + 1
                if appended.fork is not None or appended.diverges:
                    self._forks.on_other_branch(batch.sender, appended.feed)
            for batch in batches:
                self._refuse_unsound(batch)
            self._emit(Stored([appended for _, appended in outcomes]))

    def _refuse_unsound(self, batch: _Batch) -> None:
        for run, (records, error) in zip(batch.runs, batch.verdicts, strict=True):
            if error is not None or records[0].first != run.first or records[-1].last != run.last:
                cause = str(error or "a run is not what its label says")
                self._forks.refuse(batch.peer, run.feed, cause)

    def _settle(self, batches: list[_Batch], error: BaseException | None) -> None:
        with self._driver.step() as ebt:
            if error is not None and ebt.pause_cause is None:
                self._pause([run for batch in batches for run in batch.runs], error)
            at = now()
            for batch in batches:
                for run in batch.runs:
                    ebt.settled(batch.peer, run, at)
        for batch in batches:
            self._in_flight.remove(batch.peer, batch.size)

    def _pause(self, lost: list[Run], error: BaseException) -> None:
        """The fault is ours, so no peer is blamed, and none is asked for what we cannot keep."""
        unexpected = None if isinstance(error, StorageError) else error
        log.error("fetching is paused: %s", error, exc_info=unexpected)
        with self._driver.step() as ebt, self._scheduling.step() as scheduler:
            behind = {*ebt.fetching.lacking(), *(run.feed for run in lost)}
            ebt.pause(str(error))
            scheduler.withholding.pause(behind, now())
        self._tasks.spawn(self._resume_when_writable())

    async def _resume_when_writable(self) -> None:
        while True:
            await asyncio.sleep(RETRY_SECONDS[min(self._retries, len(RETRY_SECONDS) - 1)])
            self._retries += 1
            if await self._space.has_recovered():
                break
        log.info("the store can be written again, and fetching goes on")
        with self._driver.step() as ebt, self._scheduling.step() as scheduler:
            ebt.resume(now())
            scheduler.withholding.resume(now())


def _batches(peer: SsbPeer, runs: list[Run]) -> Iterator[_Batch]:
    batch = _Batch(peer)
    for run in runs:
        batch.runs.append(run)
        batch.size += sum(map(len, run.bodies)) + RUN_BYTES
        if batch.size >= BATCH_BYTES:
            yield batch
            batch = _Batch(peer)
    if batch.runs:
        yield batch


def _check(batch: _Batch) -> list[Checked]:
    return check_runs([(run.feed, run.bodies) for run in batch.runs])
