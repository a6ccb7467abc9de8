"""The data source as a stream. An offset is a cursor of the store, as a dict."""

import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pyspark.sql.datasource import DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import ReadLimit, ReadMaxRows, SupportsTriggerAvailableNow

from ebt_node.errors import StorageError
from ebt_node.pipeline import store_reader
from ebt_node.pipeline.selection import Selection, partitions_of
from ebt_node.storage.db import database
from ebt_node.storage.feeds import reading, record_pages
from ebt_node.storage.feeds.record_pages import Cursor
from ebt_node.storage.formats.records import MAX_SEQUENCE

Offset = dict[str, Any]


class StreamReader(DataSourceStreamReader, SupportsTriggerAvailableNow):
    """It fails, rather than skip a record that it was to give."""

    def __init__(self, selection: Selection, batch_rows: int, *, fails_on_loss: bool) -> None:
        self._selection = selection
        self._batch_rows = batch_rows
        self._fails_on_loss = fails_on_loss
        self._stop_at = MAX_SEQUENCE

    def initialOffset(self) -> Offset:  # noqa: N802
        with self._snapshot() as db:
            return record_pages.beginning(db)._asdict() | {"stream": uuid.uuid4().hex}

    def getDefaultReadLimit(self) -> ReadLimit:  # noqa: N802
        return ReadMaxRows(self._batch_rows)

    def prepareForTriggerAvailableNow(self) -> None:  # noqa: N802
        with self._snapshot() as db:
            self._stop_at = reading.last_arrival(db)

    def latestOffset(self, start: Offset, limit: ReadLimit) -> Offset:  # noqa: N802
        """Spark asks only once the batch that ends at `start` is done."""
        with self._snapshot() as db:
            cursor, stream = _cursor(db, start), start.get("stream") or uuid.uuid4().hex
            if "stream" in start:
                store_reader.hold(self._selection.store, stream, cursor.arrival)
            end = min(reading.last_arrival(db), self._stop_at)
            if isinstance(limit, ReadMaxRows) and cursor.arrival + limit.max_rows < end:
                end = record_pages.next_seal(db, cursor.arrival + limit.max_rows, end)
            if end <= cursor.arrival:
                return start
            return record_pages.moved(db, cursor, end)._asdict() | {"stream": stream}

    def partitions(self, start: Offset, end: Offset) -> list[InputPartition]:
        with self._snapshot() as db:
            _cursor(db, end)  # After a crash, Spark repeats a batch unasked.
            lost = record_pages.lost_between(db, _cursor(db, start), end["arrival"])
        for feed, last in lost if self._fails_on_loss else ():
            if self._selection.feed in (None, feed):
                raise StorageError(
                    f"the node dropped {feed} up to {last} before the stream had read it;"
                    " to go on without that, set the option failOnDataLoss to false"
                )
        return partitions_of(start["arrival"], end["arrival"])

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return self._selection.arrived(*partition.value)

    @contextmanager
    def _snapshot(self) -> Iterator[sqlite3.Connection]:
        with store_reader.opened(self._selection.store) as db, database.snapshot(db):
            yield db


def _cursor(db: sqlite3.Connection, offset: Offset) -> Cursor:
    cursor = Cursor._make([offset.get(name) or 0 for name in Cursor._fields])
    if not record_pages.fits(db, cursor):
        raise StorageError(
            "the store was replaced or restored since the stream's checkpoint; use a new checkpoint"
        )
    return cursor
