"""The lake: a folder of Delta tables. Spark writes Parquet aside, and `deltalake` commits it."""

import json
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, Transaction, WriterProperties
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction
from filelock import FileLock, Timeout
from pyspark.sql import DataFrame, SparkSession

from ebt_node.errors import InvalidInputError, NotFoundError, StorageError
from ebt_node.pipeline.paths import Location as Location
from ebt_node.pipeline.paths import local_path
from ebt_node.pipeline.schemas import TABLES, for_spark, small_frame
from ebt_node.storage.archive import outputs

KEEP_HOURS = 168
FILE_BYTES = 128 << 20

_log = logging.getLogger(__name__)
# Delta refuses the later of two commits that start from one version and carry the same id.
_WRITER_ID = "ebt-node"
# Spark takes these for patterns, or `deltalake` for parts of a URL.
_NOT_IN_PATHS = re.compile(r"[][{}*?\\|\x00-\x1f\x7f\ud800-\udfff]|%[0-9A-Fa-f]{2}")
# What a job that was killed before a table's first commit leaves in its folder.
_OWN_FILE = re.compile(r"_delta_log|[0-9a-f]{32}\.parquet")
_ROW_GROUP_ROWS = 65_536
_PARQUET_OPTIONS = {
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",  # Delta's readers need it.
    "parquet.block.size": str(32 << 20),
    # Rows differ in size by ten thousand times, so Parquet must not guess when a page is full.
    "parquet.page.size.row.check.min": "4",
    "parquet.page.size.row.check.max": "32",
    "parquet.compression.codec.zstd.level": "1",
}


class Lake:
    """A folder of Delta tables, which one job at a time may change."""

    def __init__(self, location: Location) -> None:
        self.path = local_path(location).resolve()
        if found := _NOT_IN_PATHS.search(str(self.path)):
            raise InvalidInputError(
                f"the lake's path {str(self.path)!r} holds {found[0]!r}, which Spark or Delta"
                " would misread; choose another folder"
            )
        with self.storage_errors():
            taken = [name for name in TABLES if not self.has(name) and self._holds_others(name)]
        if taken:  # Once it was a table, `clean` would delete those files.
            raise InvalidInputError(
                f"{self.path / taken[0]} holds other files, and the lake needs that name for a"
                " table; give the lake a folder of its own"
            )

    @classmethod
    def existing(cls, location: Location) -> "Lake":
        lake = cls(location)
        if not any(map(lake.has, TABLES)):
            raise NotFoundError(
                f"there is no lake at {lake.path}; check --lake, or run `ebt-node pipeline ingest`"
            )
        return lake

    def has(self, name: str) -> bool:
        return any((self.path / name / "_delta_log").glob("*.json"))

    def _holds_others(self, name: str) -> bool:
        return not all(_OWN_FILE.fullmatch(file.name) for file in (self.path / name).glob("*"))

    def files(self, name: str) -> list[Path]:
        """What a table's last commit names. The folder may hold more, so it is never listed."""
        if not self.has(name):
            return []
        with self.storage_errors():
            actions = pa.table(DeltaTable(self.path / name).get_add_actions())
        return [self.path / name / file for file in actions["path"].to_pylist()]

    def read(self, spark: SparkSession, name: str) -> DataFrame:
        return read_files(spark, self.files(name), TABLES[name])

    def check_output(self, location: Location) -> Path:
        """Where a page or a plot may go, which is never in place of data."""
        path = local_path(location)
        if path.is_dir():
            raise InvalidInputError(f"the output {path} is a folder; name a file")
        if any(path.resolve().is_relative_to(self.path / name) for name in TABLES):
            raise InvalidInputError(f"the output {path} is in a table of the lake; use another")
        outputs.check_output(path)
        return path

    def id(self) -> str:
        """It changes if the table of record is deleted and made again."""
        with self.storage_errors():
            return str(DeltaTable(self.path / "messages").metadata().id)

    def merge_files(self, up_to_bytes: int) -> None:
        layout = WriterProperties(compression="ZSTD", max_row_group_size=_ROW_GROUP_ROWS)
        with self.writing(), self.storage_errors():
            for name in filter(self.has, TABLES):
                table = DeltaTable(self.path / name)
                table.optimize.compact(target_size=up_to_bytes, writer_properties=layout)
                table.update_incremental()
                for file in self.files(name):
                    _sync(file)
                _sync_commit(self.path / name, table.version())

    @contextmanager
    def writing(self) -> Iterator["Commit"]:
        """Writers take turns. What the block stages is published only if it ends well."""
        lock = FileLock(self.folder("_locks") / "writer")
        if not try_lock(lock):
            _log.info("Waiting for another job to finish with the lake")
            lock.acquire()
        try:
            commit = Commit(self)
            yield commit
            with self.storage_errors():
                commit.publish()
        finally:
            lock.release()

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """A job's own folder, inside the lake so that every executor can reach it."""
        self.remove_abandoned_work()
        with FileLock(self.folder("_locks") / "workspaces"):
            work = self.folder("_work", uuid.uuid4().hex)
            lock = FileLock(work / "lock")
            lock.acquire()
        try:
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)
            lock.release()

    def remove_abandoned_work(self) -> None:
        if not (self.path / "_work").is_dir():
            return
        with FileLock(self.folder("_locks") / "workspaces"):
            for work in (self.path / "_work").iterdir():
                lock = FileLock(work / "lock")
                if work.is_dir() and try_lock(lock):
                    shutil.rmtree(work, ignore_errors=True)
                    lock.release()

    def folder(self, *names: str) -> Path:
        path = self.path.joinpath(*names)
        with self.storage_errors():
            path.mkdir(parents=True, exist_ok=True)
        return path

    @contextmanager
    def storage_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, DeltaError) as error:
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            raise StorageError(
                f"cannot use the lake {self.path}: {cause}; mend that, or choose another"
            ) from error


class Commit:
    """Changes to several tables. Delta commits one at a time, so all are made ready first."""

    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        with lake.storage_errors():
            self._tables = {n: DeltaTable(lake.path / n) for n in TABLES if lake.has(n)}
        self._changes: list[tuple[str, str, Sequence[Path]]] = []

    def append(self, name: str, files: Sequence[Path]) -> None:
        if files or name not in self._tables:
            self._changes.append((name, "append", files))

    def replace(self, name: str, files: Sequence[Path]) -> None:
        self._changes.append((name, "overwrite", files))

    def publish(self) -> None:
        # The table of record goes last: until its commit, a killed job has added no message.
        self._changes.sort(key=lambda change: change[0] == "messages")
        moved = [[self._move(file, name) for file in files] for name, _, files in self._changes]
        for (name, mode, _), actions in zip(self._changes, moved, strict=True):
            folder = self._lake.folder(name)
            _sync(folder)
            table = self._tables.get(name) or DeltaTable.create(folder, TABLES[name])
            turn = CommitProperties(app_transactions=[Transaction(_WRITER_ID, table.version())])
            table.create_write_transaction([*actions], mode, table.schema(), commit_properties=turn)
            table.update_incremental()
            _sync_commit(folder, table.version())

    def _move(self, file: Path, name: str) -> AddAction:
        target = file.rename(self._lake.folder(name) / f"{uuid.uuid4().hex}.parquet")
        _sync(target)
        statistics = json.dumps({"numRecords": row_count([target])})
        now = time.time_ns() // 10**6
        return AddAction(target.name, target.stat().st_size, {}, now, True, statistics)


def read_table(spark: SparkSession, lake: Location, name: str = "messages") -> DataFrame:
    """One of the lake's tables, as of its last commit."""
    if name not in TABLES:
        raise InvalidInputError(f"there is no table {name!r}; choose from {', '.join(TABLES)}")
    return Lake.existing(lake).read(spark, name)


def compact(lake: Location) -> dict[str, int]:
    """Merge small files, such as a stream leaves. The old ones stay until `clean`."""
    opened = Lake.existing(lake)
    before = sum(len(opened.files(name)) for name in TABLES)
    opened.merge_files(FILE_BYTES)
    after = sum(len(opened.files(name)) for name in TABLES)
    return {"files_before": before, "files_after": after}


def clean(lake: Location, keep_hours: int = KEEP_HOURS) -> dict[str, int]:
    """Delete what killed jobs left, and the files that no commit has named for `keep_hours`."""
    if keep_hours < 0:
        raise InvalidInputError(f"keep_hours is {keep_hours}; give 0 or more")
    opened = Lake.existing(lake)
    with opened.workspace(), opened.writing(), opened.storage_errors():
        before = _parquet_sizes(opened)
        for name in filter(opened.has, TABLES):
            DeltaTable(opened.path / name).vacuum(
                keep_hours, dry_run=False, enforce_retention_duration=False, full=True
            )
        after = _parquet_sizes(opened)
    return {"files_removed": len(before) - len(after), "bytes_freed": sum(before) - sum(after)}


def read_files(spark: SparkSession, files: Sequence[Path], schema: pa.Schema) -> DataFrame:
    if not files:
        return small_frame(spark, [], schema)
    return spark.read.schema(for_spark(schema)).parquet(*map(spark_path, files))


def write_files(rows: DataFrame, folder: Path, *, scratch: bool = False) -> list[Path]:
    """Write Parquet. Returns the files that hold rows."""
    writer = rows.write.options(**_PARQUET_OPTIONS, compression="none" if scratch else "zstd")
    writer.parquet(spark_path(folder))
    return [file for file in sorted(folder.glob("*.parquet")) if row_count([file])]


def spark_path(path: Path) -> str:
    """With its scheme, or a cluster would look for it in HDFS."""
    return f"file:{path}"


def row_count(files: Sequence[Path]) -> int:
    return sum(pq.read_metadata(file).num_rows for file in files)


def try_lock(lock: FileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True


def _parquet_sizes(lake: Lake) -> list[int]:
    return [file.stat().st_size for name in TABLES for file in (lake.path / name).glob("*.parquet")]


def _sync_commit(table: Path, version: int) -> None:
    _sync(table / "_delta_log" / f"{version:020}.json")
    _sync(table / "_delta_log")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
