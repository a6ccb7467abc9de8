"""Between Parquet files, Python tasks and DataFrames, in ways that every Spark and Connect have."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as fn
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from ebt_node.pipeline import parquet
from ebt_node.pipeline.parquet import File
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.requirements import spark_is_at_least
from ebt_node.pipeline.schemas import (
    BYTES,
    TEXT,
    Layout,
    Row,
    batch_of,
    batches,
    columns,
    extended,
    rows_of,
)

# Not a column of the files, but `read_files` can give it: the name of the file that a row is in.
FILE = "file"

Item = TypeVar("Item")
Result = TypeVar("Result")
Lists = TypeVar("Lists", bound=tuple[list[File], ...])
Batches = Iterable[pa.RecordBatch]

_RESULT = columns(pickled=BYTES)


def for_spark(schema: pa.Schema) -> StructType:
    return from_arrow_schema(schema)


def read_files(
    spark: SparkSession, files: Sequence[File], schema: pa.Schema, *names: str
) -> DataFrame:
    """The named columns, or all. Spark reads a disk itself, and Python tasks read S3."""
    whole = extended(schema, file=TEXT)
    chosen = pa.schema(map(whole.field, names or schema.names))
    if not files:
        return _empty_frame(spark, chosen)
    if not files[0].place.on_s3:
        # With its scheme, or a cluster would look for it in HDFS.
        paths = [f"file:{file.place}" for file in files]
        rows = spark.read.schema(for_spark(schema)).parquet(*paths)
        name = fn.expr("url_decode(replace(_metadata.file_name, '+', '%2B'))")
        return rows.select(*(name.alias(FILE) if one == FILE else one for one in chosen.names))
    groups = shared_out(spark, files, [file.size for file in files], 1 << 20, 128 << 20)
    # Spark guesses the size from the length of this range, and would broadcast a short one.
    step = max(1, parquet.row_count(files) // len(groups))
    numbers = spark.range(0, step * len(groups), 1, len(groups)).where(f"id % {step} = 0")
    reader = partial(_read_groups, groups, chosen)
    return numbers.selectExpr(f"id DIV {step}").mapInArrow(reader, for_spark(chosen))


def write_files(rows: DataFrame, folder: Place, layout: Layout) -> list[File]:
    """In the order of the partitions. A task that failed may have left other files."""
    write = partial(parquet.write, folder=folder, layout=layout)
    return [file for files in each_partition(rows, write) for file in files]


def each_partition(rows: DataFrame, task: Callable[[Batches], Result]) -> list[Result]:
    """Run `task` on the executors, and bring its small results back."""

    def run(source: Batches) -> Iterator[pa.RecordBatch]:
        return batches([(pickle.dumps(task(source)),)], _RESULT)

    return [pickle.loads(row[0]) for row in rows.mapInArrow(run, for_spark(_RESULT)).collect()]


def each_item(
    spark: SparkSession, items: Sequence[Item], task: Callable[[Item], Result]
) -> list[Result]:
    """As `each_partition`, with a task for each item."""
    if not items:
        return []
    numbers = spark.range(0, len(items), 1, len(items))
    results = each_partition(numbers, lambda source: [task(items[n]) for (n,) in rows_of(source)])
    return [result for some in results for result in some]


def joined(results: Iterable[Lists], into: Lists) -> Lists:
    """Of tasks that each give several lists of files."""
    for result in results:
        for whole, part in zip(into, result, strict=True):
            whole += part
    return into


def shared_out(
    spark: SparkSession, items: Sequence[Item], sizes: Sequence[int], least: int, most: int
) -> list[list[Item]]:
    """Neighbouring items in groups of about equal size, as many as `task_count` says."""
    total = max(1, sum(sizes))
    count = task_count(spark, total, least, most)
    groups: list[list[Item]] = [[] for _ in range(count)]
    reached = 0
    for item, size in zip(items, sizes, strict=True):
        groups[min(count - 1, (reached + size // 2) * count // total)].append(item)
        reached += size
    return [group for group in groups if group]


def task_count(spark: SparkSession, work: int, least: int, most: int) -> int:
    """How many tasks share `work`: one a core if each gets `least`, and none gets over `most`."""
    if work < 2 * least:
        return 1
    waves = -(-work // (most * cores(spark)))
    return min(waves * cores(spark), work // least)


def cores(spark: SparkSession) -> int:
    return _cores_of_server(spark) if is_connect(spark) else spark.sparkContext.defaultParallelism


def is_connect(spark: SparkSession) -> bool:
    return type(spark).__module__.startswith("pyspark.sql.connect")


def small_frame(spark: SparkSession, rows: Iterable[Row], schema: pa.Schema) -> DataFrame:
    """Through Arrow, since a list would start a Python task each time that the frame is used."""
    if not (listed := list(rows)):
        return _empty_frame(spark, schema)
    data = pa.table(batch_of(listed, schema)) if spark_is_at_least(4, 0) else listed
    return spark.createDataFrame(data, for_spark(schema))


def json_texts(rows: DataFrame) -> Iterator[str]:
    """An object for each row, a partition at a time. Spark makes it, so any type will do."""
    texts = rows.select(fn.to_json(fn.struct("*"), {"ignoreNullFields": "false"}))
    return (text for (text,) in texts.toLocalIterator())


def among(rows: DataFrame, others: DataFrame, keys: Sequence[str], how: str = "semi") -> DataFrame:
    """The rows that have their `keys` in common with one of `others`; with "anti", the rest."""
    theirs = others.select(*(fn.col(key).alias(f"their_{key}") for key in keys))
    return rows.join(theirs, [fn.col(key).eqNullSafe(fn.col(f"their_{key}")) for key in keys], how)


def _empty_frame(spark: SparkSession, schema: pa.Schema) -> DataFrame:
    nulls = (fn.lit(None).cast(field.dataType).alias(field.name) for field in for_spark(schema))
    return spark.range(0).select(*nulls).limit(0)


@cache
def _cores_of_server(spark: SparkSession) -> int:
    """Connect does not tell, but it gives a range one partition for each core."""
    return spark.range(100_000).select(fn.spark_partition_id()).distinct().count()


def _read_groups(
    groups: Sequence[Sequence[File]], schema: pa.Schema, numbers: Batches
) -> Iterator[pa.RecordBatch]:
    for file in (file for (number,) in rows_of(numbers) for file in groups[number]):
        for batch in parquet.read([file], [name for name in schema.names if name != FILE]):
            named = batch.append_column(FILE, pa.repeat(file.place.name, len(batch)))
            yield named.select(schema.names).cast(schema)
