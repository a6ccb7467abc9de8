"""The one way that Parquet is written, and the bounds by which files are skipped.

Executors write the Arrow batches that they make straight to files. Handing them back would have
the JVM turn each into rows and the rows into columns again, and S3 would need a jar.
"""

import uuid
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import BATCH_ROWS, NUMBER, Layout, Row, batch_of

# Rows are sorted so many bytes at a time, as they come, and each such run is cut into files. So a
# run covers a span of time, and each of its files a range of feeds.
RUN_BYTES = 128 << 20
FILE_BYTES = 16 << 20
# The end of the name of a file that is from a full run, and so would gain nothing by a merge.
FULL = "-full.parquet"

_REPETITIVE = ["source", "feed", "author", "log", "type", "epoch"]


class Bounds(NamedTuple):
    """Of one column of one file. Both ends are None if it holds only nulls."""

    low: Any
    high: Any
    nulls: int


class File(NamedTuple):
    """A Parquet file. A column that has no bounds may hold anything."""

    place: Place
    size: int
    rows: int
    bounds: Mapping[str, Bounds]

    def may_hold(self, column: str, low: Any, high: Any) -> bool:
        """Whether some value, not a null, may lie in this range. None leaves an end open."""
        if (own := self.bounds.get(column)) is None:
            return True
        if own.low is None:
            return False
        return (low is None or own.high >= low) and (high is None or own.low <= high)

    def may_hold_any(self, column: str, ordered: Sequence[Any]) -> bool:
        """Whether it may hold one of these values, which must be sorted."""
        own = self.bounds.get(column)
        at = 0 if own is None or own.low is None else bisect_left(ordered, own.low)
        return at < len(ordered) and self.may_hold(column, ordered[at], ordered[at])


class Writer:
    """Takes rows in any number, and holds only one run of them in memory."""

    def __init__(self, folder: Place, layout: Layout) -> None:
        self._folder = folder
        self._layout = layout
        self._rows: list[Row] = []
        self._batches: list[pa.RecordBatch] = []
        self._bytes = 0
        self._files: list[File] = []

    def add_row(self, row: Row) -> None:
        """For small rows only."""
        self._rows.append(row)
        if len(self._rows) == BATCH_ROWS:
            self._take_rows()

    def add(self, batch: pa.RecordBatch) -> None:
        if not len(batch):
            return
        schema = self._layout.schema
        self._batches.append(batch.select(schema.names).cast(schema))
        self._bytes += self._batches[-1].nbytes
        if self._bytes >= (RUN_BYTES if self._layout.order else FILE_BYTES):
            self._write_run(FULL)

    def close(self) -> list[File]:
        self._take_rows()
        self._write_run(".parquet")
        return self._files

    def _take_rows(self) -> None:
        if rows := self._rows:
            self._rows = []
            self.add(batch_of(rows, self._layout.schema))

    def _write_run(self, ending: str) -> None:
        run = pa.Table.from_batches(self._batches, self._layout.schema)
        count = max(1, self._bytes // FILE_BYTES)
        self._batches, self._bytes = [], 0
        if not len(run):
            return
        run = run.combine_chunks()
        keys = [(name, "ascending") for name in self._layout.order]
        order, step = pc.sort_indices(run, keys) if keys else None, -(-len(run) // count)
        for at in range(0, len(run), step):
            rows = run[at : at + step] if order is None else run.take(order[at : at + step])
            place = self._folder / f"{uuid.uuid4().hex}{ending}"
            self._files.append(write_file(rows, place, self._layout.bounded))


def write(source: Iterable[pa.RecordBatch], folder: Place, layout: Layout) -> list[File]:
    writer = Writer(folder, layout)
    for batch in source:
        writer.add(batch)
    return writer.close()


def write_file(
    rows: pa.Table, place: Place, bounded: Sequence[str], compression: str = "zstd"
) -> File:
    place.parent.make_folder()
    with place.filesystem.open_output_stream(place.path) as file:
        pq.write_table(
            rows,
            file,
            compression=compression,
            use_dictionary=_REPETITIVE,
            write_statistics=list(bounded),
        )
        size = file.tell()
    return File(place, size, len(rows), {name: _bounds_of(rows[name]) for name in bounded})


def read(files: Iterable[File], names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for file in files:
        place = file.place
        with pq.ParquetFile(place.path, filesystem=place.filesystem) as parquet:
            # One row may be a block of 4 MiB.
            step = min(max(1, file.rows * FILE_BYTES // file.size), 16 * BATCH_ROWS)
            yield from parquet.iter_batches(step, columns=list(names), use_threads=False)


def apart_from(files: Iterable[File], others: Iterable[File]) -> list[File]:
    places = {other.place for other in others}
    return [file for file in files if file.place not in places]


def row_count(files: Iterable[File]) -> int:
    return sum(file.rows for file in files)


def overlapping(
    files: Iterable[File], others: Sequence[File], names: Iterable[str] = ()
) -> list[File]:
    """Those of `files` that may agree with a row of `others` in these columns, or else in all."""
    if not others:
        return []
    spans = {}
    for name in names or others[0].bounds:
        each = [other.bounds.get(name) for other in others]
        if len(known := [one for one in each if one is not None and not one.nulls]) == len(each):
            spans[name] = min(one.low for one in known), max(one.high for one in known)
    return [file for file in files if all(file.may_hold(name, *spans[name]) for name in spans)]


def _bounds_of(column: pa.ChunkedArray) -> Bounds:
    ends = pc.min_max(column.cast(NUMBER) if pa.types.is_timestamp(column.type) else column)
    return Bounds(ends["min"].as_py(), ends["max"].as_py(), column.null_count)
