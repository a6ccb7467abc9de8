"""The columns of the lake's tables, and rows as Arrow batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as fn
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from ebt_node.storage.keys.ids import FEED_ID_PATTERN

BATCH_ROWS = 4096
BATCH_BYTES = 4 << 20

Row = tuple[Any, ...]
TEXT, NUMBER, BYTES, FLAG = pa.string(), pa.int64(), pa.binary(), pa.bool_()
TIME = pa.timestamp("us", "UTC")


def columns(**types: pa.DataType) -> pa.Schema:
    return pa.schema(types.items())


def extended(schema: pa.Schema, **types: pa.DataType) -> pa.Schema:
    return pa.schema([*schema, *columns(**types)])


MESSAGES = columns(
    feed=TEXT,
    author=TEXT,
    log=TEXT,
    sequence=NUMBER,
    last_sequence=NUMBER,
    id=TEXT,
    previous=TEXT,
    timestamp=TIME,
    type=TEXT,
    contact=TEXT,
    edge=NUMBER,
    sealed=FLAG,
    size=NUMBER,
    hash=BYTES,
    text=TEXT,
    block=BYTES,
)
# The signed bytes of a row of MESSAGES, in SQL.
BODY = "coalesce(block, CAST(text AS BINARY), X'') AS body"
TABLES = {
    "messages": MESSAGES,
    "rejected": columns(source=TEXT, line=NUMBER, feed=TEXT, sequence=NUMBER, cause=TEXT),
    "sightings": columns(source=TEXT, hash=BYTES),
    "forks": columns(feed=TEXT, sequence=NUMBER, exact=FLAG),
    "gaps": columns(feed=TEXT, first=NUMBER, last=NUMBER),
    "edges": columns(author=TEXT, contact=TEXT, state=TEXT, sequence=NUMBER),
    "hops": columns(root=TEXT, feed=TEXT, distance=NUMBER),
    "sweeps": columns(
        started=TIME,
        scenario=TEXT,
        settings=pa.map_(TEXT, TEXT),
        seed=NUMBER,
        results=pa.map_(TEXT, pa.float64()),
    ),
}


def for_spark(schema: pa.Schema) -> StructType:
    return from_arrow_schema(schema)


def batches(rows: Iterable[Row], schema: pa.Schema, *large: str) -> Iterator[pa.RecordBatch]:
    """Batches of bounded size. `large` names the columns whose bytes count toward it."""
    positions = [schema.get_field_index(name) for name in large]
    held: list[Row] = []
    size = 0
    for row in rows:
        held.append(row)
        for position in positions:
            size += len(row[position] or b"")
        if size >= BATCH_BYTES or len(held) == BATCH_ROWS:
            yield _batch(held, schema)
            held, size = [], 0
    if held:
        yield _batch(held, schema)


def rows_of(source: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    for batch in source:
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def small_frame(spark: SparkSession, rows: Iterable[Row], schema: pa.Schema) -> DataFrame:
    """Through Arrow, since a list would start a Python task each time that the frame is used."""
    return spark.createDataFrame(pa.Table.from_batches(batches(rows, schema), schema))


def is_main_feed() -> Column:
    """`ids.is_main_feed` of the column `feed`."""
    return fn.col("feed").rlike(rf"^{FEED_ID_PATTERN}\z")


def storable(text: str) -> str:
    """A message or a file's name may hold a lone surrogate, and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _batch(rows: Sequence[Row], schema: pa.Schema) -> pa.RecordBatch:
    values = zip(zip(*rows, strict=True), schema.types, strict=True)
    return pa.record_batch([pa.array(column, kind) for column, kind in values], schema=schema)
