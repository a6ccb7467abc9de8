"""`spark.read.format("ebt")` and `spark.readStream.format("ebt")`, over a node's store.

It takes no filters from Spark: with `pushFilters`, a DataFrame that is used twice gives wrong
results. The options `feed`, `from` and `to` do that job.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from sqlite3 import Connection

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql.datasource import (
    DataSource,
    DataSourceReader,
    DataSourceStreamReader,
    InputPartition,
)
from pyspark.sql.streaming.datasource import ReadLimit, ReadMaxRows, SupportsTriggerAvailableNow
from pyspark.sql.types import StructType

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline import store_reader
from ebt_node.pipeline.schemas import MESSAGES, NUMBER, TIME, Row, batches, extended, for_spark
from ebt_node.pipeline.validation import message_row
from ebt_node.storage.db import database
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.formats.registry import format_of, is_registered
from ebt_node.storage.keys import ids

MAX_ROWS_PER_BATCH = 200_000
OPTIONS = ("path", "feed", "from", "to", "maxRowsPerBatch")
STORED = extended(MESSAGES, arrival=NUMBER, received=TIME)


def register(spark: SparkSession) -> None:
    """Make the format "ebt" known to this session."""
    spark.dataSource.register(EbtDataSource)


class EbtDataSource(DataSource):
    """The Spark data source that reads a node's store, as a batch or as a stream."""

    @classmethod
    def name(cls) -> str:
        return "ebt"

    def schema(self) -> StructType:
        return for_spark(STORED)

    def reader(self, schema: StructType) -> DataSourceReader:
        return _BatchReader(self._selection(schema))

    def streamReader(self, schema: StructType) -> DataSourceStreamReader:  # noqa: N802
        rows = self._number("maxRowsPerBatch", MAX_ROWS_PER_BATCH)
        return _StreamReader(self._selection(schema), rows)

    def _selection(self, schema: StructType) -> "_Selection":
        if schema.names != STORED.names:
            raise InvalidInputError('the format "ebt" has its own schema; select columns instead')
        known = {option.lower() for option in OPTIONS}  # Spark ignores their case.
        if unknown := [option for option in self.options if option.lower() not in known]:
            raise InvalidInputError(
                f'the format "ebt" has no option {unknown[0]!r}; choose from {", ".join(OPTIONS)}'
            )
        if "path" not in self.options:
            raise InvalidInputError('the format "ebt" needs a home; pass its path to load()')
        feed = self.options.get("feed")
        if feed is not None and not ids.is_feed_key(feed):
            feed = ids.parse_feed_id(feed)
        first, last = self._number("from", 1), self._number("to", MAX_SEQUENCE)
        return _Selection(store_reader.store_at(self.options["path"]), feed, first, last)

    def _number(self, option: str, default: int) -> int:
        text = self.options.get(option, str(default))
        if not (text.isdecimal() and len(text) < 20 and int(text) > 0):
            raise InvalidInputError(f"the option {option} is {text!r}; give a whole number from 1")
        return int(text)


@dataclass(frozen=True)
class _Selection:
    """Which records to read. It is pickled for executors, so it holds no connection."""

    store: Path
    feed: str | None
    first: int
    last: int

    def arrived(self, after: int, up_to: int) -> Iterator[pa.RecordBatch]:
        with store_reader.opened(self.store) as db:
            yield from self._batches(reading.arrivals(db, after, up_to))

    def of_feed(self, feed: str, up_to: int) -> Iterator[pa.RecordBatch]:
        with store_reader.opened(self.store) as db:
            held = takewhile(
                lambda one: one.first <= self.last, reading.in_order(db, feed, self.first)
            )
            # A log's past may arrive after its end, so a late record is not the last to look at.
            yield from self._batches(one for one in held if one.arrival <= up_to)

    def _batches(self, records: Iterable[reading.Stored]) -> Iterator[pa.RecordBatch]:
        return batches(map(_row, filter(self._wants, records)), STORED, "text", "block")

    def _wants(self, stored: reading.Stored) -> bool:
        in_range = stored.last >= self.first and stored.first <= self.last
        return in_range and self.feed in (None, stored.feed) and is_registered(stored.feed)


class _BatchReader(DataSourceReader):
    def __init__(self, selection: _Selection) -> None:
        self._selection = selection

    def partitions(self) -> list[InputPartition]:
        with store_reader.opened(self._selection.store) as db:
            top = reading.last_arrival(db)
        return [InputPartition((0, top))] if self._selection.feed else _partitions(0, top)

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        after, up_to = partition.value
        if feed := self._selection.feed:
            return self._selection.of_feed(feed, up_to)
        return self._selection.arrived(after, up_to)


class _StreamReader(DataSourceStreamReader, SupportsTriggerAvailableNow):
    def __init__(self, selection: _Selection, batch_rows: int) -> None:
        self._selection = selection
        self._batch_rows = batch_rows
        self._stop_at = MAX_SEQUENCE

    def initialOffset(self) -> store_reader.Cursor:  # noqa: N802
        with self._snapshot() as db:
            return store_reader.cursor_at(db, 0)

    def getDefaultReadLimit(self) -> ReadLimit:  # noqa: N802
        return ReadMaxRows(self._batch_rows)

    def prepareForTriggerAvailableNow(self) -> None:  # noqa: N802
        with self._snapshot() as db:
            self._stop_at = reading.last_arrival(db)

    def latestOffset(self, start: store_reader.Cursor, limit: ReadLimit) -> store_reader.Cursor:  # noqa: N802
        with self._snapshot() as db:
            store_reader.check_cursor(db, start)
            end = min(reading.last_arrival(db), self._stop_at)
            if isinstance(limit, ReadMaxRows) and start["arrival"] + limit.max_rows < end:
                end = store_reader.sealed_from(db, start["arrival"] + limit.max_rows, end)
            return start if end <= start["arrival"] else store_reader.cursor_at(db, end)

    def partitions(
        self, start: store_reader.Cursor, end: store_reader.Cursor
    ) -> list[InputPartition]:
        with self._snapshot() as db:
            store_reader.check_cursor(db, end)  # After a crash, Spark repeats a batch unasked.
        return _partitions(start["arrival"], end["arrival"])

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        return self._selection.arrived(*partition.value)

    @contextmanager
    def _snapshot(self) -> Iterator[Connection]:
        with store_reader.opened(self._selection.store) as db, database.snapshot(db):
            yield db


def _partitions(after: int, up_to: int) -> list[InputPartition]:
    return [InputPartition(span) for span in store_reader.ranges(after, up_to) or [(after, after)]]


def _row(stored: reading.Stored) -> Row:
    record = format_of(stored.feed).parse(stored.body)._replace(sealed=stored.sealed)
    return (*message_row(record), stored.arrival, stored.received * 1000)
