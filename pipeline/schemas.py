"""The columns of the lake's tables, and rows as Arrow batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

BATCH_ROWS = 4096
BATCH_BYTES = 4 << 20

Item = TypeVar("Item")
Row = tuple[Any, ...]
TEXT, NUMBER, BYTES, FLAG = pa.string(), pa.int64(), pa.binary(), pa.bool_()
TIME = pa.timestamp("us", "UTC")
UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# 1970 to 2261, which every tool that reads the lake can hold.
_MAX_MILLISECONDS = 9_214_646_400_000
_TURN_BYTES = 64 << 10


class Layout(NamedTuple):
    """What Parquet files hold, and how they are arranged so that a reader can skip most."""

    schema: pa.Schema
    # The columns that rows are sorted by. With none, rows keep their order.
    order: Sequence[str] = ()
    # The columns whose least and greatest values are recorded for each file.
    bounded: Sequence[str] = ()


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

_ENTRY = columns(author=TEXT, log=TEXT, sequence=NUMBER, timestamp=TIME)
_BY_LOG = ("author", "log", "sequence")
TABLES = {
    "messages": Layout(MESSAGES, ("feed", "sequence"), ("feed", *_BY_LOG, "timestamp")),
    "entries": Layout(
        extended(_ENTRY, value=TEXT, attachments=TEXT, id=TEXT), _BY_LOG, _ENTRY.names
    ),
    "closed": Layout(extended(_ENTRY, epoch=BYTES, id=TEXT), _BY_LOG, _ENTRY.names),
    "rejected": Layout(
        columns(source=TEXT, line=NUMBER, feed=TEXT, sequence=NUMBER, cause=TEXT),
        ("source", "line"),
        ("source", "line"),
    ),
    "sightings": Layout(columns(source=TEXT, hash=BYTES), ("source",), ("source",)),
    "stretches": Layout(
        columns(feed=TEXT, sequence=NUMBER, last_sequence=NUMBER, id=TEXT, previous=TEXT),
        bounded=("feed",),
    ),
    "forks": Layout(columns(feed=TEXT, sequence=NUMBER, exact=FLAG), bounded=("feed",)),
    "gaps": Layout(columns(feed=TEXT, first=NUMBER, last=NUMBER), bounded=("feed",)),
    "forgotten": Layout(columns(author=TEXT, log=TEXT, before=NUMBER, until=TIME)),
    "edges": Layout(
        columns(author=TEXT, contact=TEXT, state=TEXT, sequence=NUMBER), ("author",), ("author",)
    ),
    "hops": Layout(columns(root=TEXT, feed=TEXT, distance=NUMBER)),
    "sweeps": Layout(
        columns(
            started=TIME,
            scenario=TEXT,
            settings=pa.map_(TEXT, TEXT),
            seed=NUMBER,
            results=pa.map_(TEXT, pa.float64()),
        )
    ),
}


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
            yield batch_of(held, schema)
            held, size = [], 0
    if held:
        yield batch_of(held, schema)


def in_groups(
    items: Iterable[Item], size_of: Callable[[Item], int], size: int
) -> Iterator[list[Item]]:
    """Neighbouring items. Each group ends once it has reached `size`, and none is empty."""
    group, reached = list[Item](), 0
    for item in items:
        group.append(item)
        if (reached := reached + size_of(item)) >= size:
            yield group
            group, reached = [], 0
    if group:
        yield group


def in_turns(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """A few at a time, since the processor's caches favour taking each step for many in a row."""
    return in_groups(items, size_of, _TURN_BYTES)


def batch_of(rows: Sequence[Row], schema: pa.Schema) -> pa.RecordBatch:
    values = zip(zip(*rows, strict=True), schema.types, strict=True)
    return pa.record_batch([pa.array(column, kind) for column, kind in values], schema=schema)


def rows_of(source: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    """A time comes as microseconds since 1970, as `batches` takes it."""
    for batch in source:
        yield from zip(*map(values_of, batch.columns), strict=True)


def values_of(column: pa.Array) -> list[Any]:
    plain = column.cast(NUMBER) if pa.types.is_timestamp(column.type) else column
    values: list[Any] = plain.to_pylist()
    return values


def claimed_time(milliseconds: float) -> int | None:
    return round(milliseconds * 1000) if 0 <= milliseconds < _MAX_MILLISECONDS else None


def storable(text: str) -> str:
    """A message or a file's name may hold a lone surrogate, and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
