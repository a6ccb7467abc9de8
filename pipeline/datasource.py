"""`spark.read.format("ebt")` and `spark.readStream.format("ebt")`, over a node's store.

It takes no filters from Spark: with `pushFilters`, a DataFrame that is used twice gives wrong
results. The options `feed`, `from` and `to` do that job.
"""

from collections.abc import Iterator

import pyarrow as pa
from pyspark.sql.datasource import (
    DataSource,
    DataSourceReader,
    DataSourceStreamReader,
    InputPartition,
)
from pyspark.sql.types import StructType

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline import store_reader
from ebt_node.pipeline.frames import for_spark
from ebt_node.pipeline.requirements import require_spark
from ebt_node.pipeline.selection import STORED, Selection, partitions_of
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.keys import ids

MAX_ROWS_PER_BATCH = 200_000
OPTIONS = ("path", "feed", "from", "to", "maxRowsPerBatch", "failOnDataLoss")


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
        require_spark(4, 2, '`readStream.format("ebt")`')
        from ebt_node.pipeline.datasource_stream import StreamReader

        rows = self._number("maxRowsPerBatch", MAX_ROWS_PER_BATCH)
        strict = self.options.get("failOnDataLoss", "true").lower()
        if strict not in ("true", "false"):
            raise InvalidInputError(f"the option failOnDataLoss is {strict!r}; give true or false")
        return StreamReader(self._selection(schema), rows, fails_on_loss=strict == "true")

    def _selection(self, schema: StructType) -> Selection:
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
        return Selection(store_reader.store_at(self.options["path"]), feed, first, last)

    def _number(self, option: str, default: int) -> int:
        text = self.options.get(option, str(default))
        if not (text.isdecimal() and len(text) < 20 and int(text) > 0):
            raise InvalidInputError(f"the option {option} is {text!r}; give a whole number from 1")
        return int(text)


class _BatchReader(DataSourceReader):
    def __init__(self, selection: Selection) -> None:
        self._selection = selection

    def partitions(self) -> list[InputPartition]:
        with store_reader.opened(self._selection.store) as db:
            top = reading.last_arrival(db)
        return [InputPartition((0, top))] if self._selection.feed else partitions_of(0, top)

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        after, up_to = partition.value
        if feed := self._selection.feed:
            return self._selection.of_feed(feed, up_to)
        return self._selection.arrived(after, up_to)
