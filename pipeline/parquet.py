"""Executors write the Arrow batches that they make straight to Parquet.

Handing them back would have the JVM turn each into rows and the rows into columns again, which
costs a quarter as much as checking their signatures.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from ebt_node.pipeline.schemas import TEXT, batches, columns, for_spark

Mapper = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]

_WRITTEN = columns(file=TEXT)
_REPETITIVE = ["part", "feed", "author", "log", "type"]
_SEARCHED = ["feed", "author", "sequence", "timestamp", "type", "cause"]


def map_to_files(
    rows: DataFrame, mapper: Mapper, folder: Path, *, by: str | None = None, scratch: bool = False
) -> list[Path]:
    """Write what `mapper` makes of the rows, in a subfolder named for each value of `by`.

    Returns the files that hold rows. A task that failed may have left others.
    """
    write = partial(_write, mapper, folder, by, "none" if scratch else "zstd")
    return [folder / row.file for row in rows.mapInArrow(write, for_spark(_WRITTEN)).collect()]


def _write(
    mapper: Mapper, folder: Path, by: str | None, compression: str, source: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    name = f"{uuid.uuid4().hex}.parquet"
    writers: dict[str, pq.ParquetWriter] = {}
    with ExitStack() as stack:
        for batch in mapper(source):
            for key, share in _shares(batch, by):
                if key not in writers:
                    writer = _open(folder / key / name, share.schema, compression)
                    writers[key] = stack.enter_context(writer)
                writers[key].write_batch(share)
    return batches(((str(Path(key, name)),) for key in writers), _WRITTEN)


def _shares(batch: pa.RecordBatch, by: str | None) -> Iterator[tuple[str, pa.RecordBatch]]:
    if by is None:
        yield "", batch
        return
    keys = batch[by].to_pylist()
    for key in set(keys):
        yield key, batch.drop_columns(by).filter([each == key for each in keys])


def _open(path: Path, schema: pa.Schema, compression: str) -> pq.ParquetWriter:
    path.parent.mkdir(parents=True, exist_ok=True)
    return pq.ParquetWriter(
        path,
        schema,
        compression=compression,
        use_dictionary=_REPETITIVE,
        write_statistics=_SEARCHED,
    )
