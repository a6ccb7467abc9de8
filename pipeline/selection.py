"""The records of a store that the data source reads, and their rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import pyarrow as pa
from pyspark.sql.datasource import InputPartition

from ebt_node.pipeline import store_reader
from ebt_node.pipeline.schemas import MESSAGES, NUMBER, TIME, Row, batches, extended
from ebt_node.pipeline.validation import message_row
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats.registry import format_of, is_registered

STORED = extended(MESSAGES, arrival=NUMBER, received=TIME)


@dataclass(frozen=True)
class Selection:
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


def partitions_of(after: int, up_to: int) -> list[InputPartition]:
    return [InputPartition(span) for span in store_reader.ranges(after, up_to)]


def _row(stored: reading.Stored) -> Row:
    record = format_of(stored.feed).parse(stored.body)._replace(sealed=stored.sealed)
    return (*message_row(record), stored.arrival, stored.received * 1000)
