"""Copies a node's messages into the lake as they arrive.

The driver reads each batch, and executors verify it as they do an ingest. Spark's own streams
would need a jar to keep their checkpoint on S3, and Spark 4 for a source in Python.
"""

import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256

from pyspark.sql import DataFrame, SparkSession

from ebt_node.errors import NetworkError, StorageError
from ebt_node.pipeline import admitting, upkeep
from ebt_node.pipeline.ingesting import Intake
from ebt_node.pipeline.keys import Keys
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.paths import Location
from ebt_node.pipeline.spark_errors import SPARK_ERRORS, cause_of, has_ended
from ebt_node.pipeline.staging import Stager
from ebt_node.pipeline.stream_sources import StreamSource, source_at
from ebt_node.pipeline.table import storage_errors
from ebt_node.pipeline.work import Work
from ebt_node.storage.feeds.record_pages import Cursor, RecordPage

POLL_SECONDS = 1.0
BATCH_PAGES = 32
# After this many batches, the small files that they have left are merged.
MERGE_BATCHES = 50
# The pause doubles after each failure in a row. A node that is away is awaited for good.
MAX_PAUSE_SECONDS = 60
MAX_FAILURES, MAX_FAILURES_ONCE = 10, 4

OnBatch = Callable[[dict[str, int]], object]

_log = logging.getLogger(__name__)


class Checkpoint:
    """How far one node has been copied into one lake.

    It only saves work: a batch that comes twice adds nothing, as no record that is held does.
    """

    def __init__(self, lake: Lake, source: StreamSource) -> None:
        self._lake = lake
        self._source = source
        self.name = sha256(f"{lake.place} {source.name}".encode()).hexdigest()[:16]
        self._place = lake.place / "_streams" / f"{self.name}.json"
        self.cursor = self._load()

    def hold(self) -> bool:
        """Have the node keep all that follows, and nothing before. False if it does not."""
        page = self._source.page(self.cursor, self.name, 0)
        if self.cursor is None:  # The first says which gaps the node had already, and are no loss.
            self.save(page.cursor)
        return page.kept

    def save(self, cursor: str) -> None:
        with storage_errors(self._lake.place):
            state = {"messages": self._lake["messages"].id(), "cursor": cursor}
            self._place.write(json.dumps(state).encode())
        self.cursor = cursor

    def _load(self) -> str | None:
        with storage_errors(self._lake.place), suppress(ValueError, LookupError, TypeError):
            if self._place.find() and self._lake["messages"].exists():
                with self._place.open() as file:
                    state = json.load(file)
                if state["messages"] == self._lake["messages"].id():
                    return str(Cursor.parse(str(state["cursor"])))
        return None


def stream(
    spark: SparkSession,
    lake: Location,
    home: Location,
    *,
    once: bool = False,
    on_batch: OnBatch | None = None,
    should_stop: Callable[[], bool] | None = None,
    token_file: Location | None = None,
    as_home: Location | None = None,
    honour_trims: bool = False,
) -> DataFrame:
    """Copy a node's messages as they arrive, until `should_stop`; with `once`, until done.

    `home` may be the URL of a node's HTTP API. Returns the messages of the lake.
    """
    opened, keys = Lake(lake), None if as_home is None else Keys(as_home)
    source, stopping = source_at(home, token_file), should_stop or (lambda: False)
    follower = _Follower(Intake(spark, opened, keys, honour_trims), source)
    failures = 0
    while not stopping():
        try:
            counts = follower.step()
        except (NetworkError, StorageError, OSError, *SPARK_ERRORS) as error:
            failures += 1
            is_awaited = isinstance(error, NetworkError) and not once
            is_spent = failures >= (MAX_FAILURES_ONCE if once else MAX_FAILURES)
            if stopping() or has_ended(error) or (is_spent and not is_awaited):
                raise
            pause = min(POLL_SECONDS * 2 ** min(failures - 1, 16), MAX_PAUSE_SECONDS)
            _log.warning("Trying again in %g s: %s", pause, cause_of(error))
            _wait(pause, stopping)
            continue
        failures = 0
        if counts is not None and on_batch is not None:
            on_batch(counts)
        if follower.is_level and once:
            break
        if follower.is_level:
            _log.info("Waiting for messages")
            _wait(POLL_SECONDS, stopping)
    return opened.read(spark, "messages")


class _Follower:
    def __init__(self, intake: Intake, source: StreamSource) -> None:
        self._intake = intake
        self._source = source
        self._checkpoint = Checkpoint(intake.lake, source)
        if not self._checkpoint.hold():
            _log.warning(
                "The node may drop entries before they are read, since it has too many streams or"
                " cannot write its folder stream-holds"
            )
        self._unmerged = 0
        # The first step runs even with no records, to finish what a killed job has left undone.
        self._has_begun = False
        self.is_level = False

    def step(self) -> dict[str, int] | None:
        """Copy one batch, and give its counts. None if there was nothing to tell."""
        checkpoint = self._checkpoint
        if self._unmerged >= MERGE_BATCHES:
            upkeep.tidy(self._intake.lake)
            self._unmerged = 0
        first = self._source.page(checkpoint.cursor, checkpoint.name)
        if first.cursor == checkpoint.cursor and self._has_begun:
            self.is_level = True
            return None
        if first.restarted:
            _log.warning("The store was replaced or restored, so it is read again from its start")
        read: list[RecordPage] = []
        counts = self._intake.take(partial(self._admit, first, read))
        lost = [one for page in read for one in page.lost]
        for feed, last in lost:
            _log.warning("The node dropped %s up to %s before the stream had read it", feed, last)
        if read[-1].cursor != checkpoint.cursor:
            checkpoint.save(read[-1].cursor)
        with suppress(NetworkError):  # The batch is in, and must be told of.
            checkpoint.hold()
        self._unmerged += 1
        self._has_begun, self.is_level = True, not read[-1].more
        if lost:
            counts["lost"] = len(lost)
        return counts if lost or counts["read"] else None

    def _admit(self, page: RecordPage, read: list[RecordPage], work: Work) -> dict[str, int]:
        """`read` gets each page, less its records."""
        stager, name = Stager(work.folder, work.tombstones), self._source.name
        read.clear()
        while True:
            for record in page.records:
                stager.add(name, 0, *record)
            for arrival, cause in page.damaged:
                stager.reject(name, 0, arrival, None, None, cause)
            read.append(page._replace(records=[]))
            if not page.more or len(read) == BATCH_PAGES:
                break
            if (page := self._source.page(page.cursor, None)).restarted:
                break  # The next batch finds that too, and says so.
        return admitting.admit(work, stager.close(), {}, ())


def _wait(seconds: float, stopping: Callable[[], bool]) -> None:
    deadline = time.monotonic() + seconds
    while not stopping() and (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 0.1))
