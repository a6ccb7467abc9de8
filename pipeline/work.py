"""What a job changes the lake through. It copes with other jobs that commit meanwhile."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from pyspark.sql import DataFrame, SparkSession

from ebt_node.errors import StorageError
from ebt_node.pipeline import frames, parquet
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.parquet import File
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import TABLES
from ebt_node.pipeline.table import Snapshot
from ebt_node.pipeline.tombstones import Tombstones

# The columns that make a row of each table the same as another.
KEYS = {
    "messages": ("hash",),
    "entries": ("id", "sequence"),
    "closed": ("id", "sequence"),
    "rejected": TABLES["rejected"].schema.names,
    "sightings": ("source", "hash"),
}


class OvertakenError(StorageError):
    """Something was forgotten while a job ran, so what it has prepared may hold that."""


@dataclass
class Work:
    """One job's session, lake and folder."""

    spark: SparkSession
    lake: Lake
    folder: Place
    # The files of the table `forgotten`, as the job began.
    forgotten: Sequence[File]

    @classmethod
    @contextmanager
    def on(cls, spark: SparkSession, lake: Lake) -> Iterator["Work"]:
        forgotten = lake.files("forgotten")
        with lake.workspace(parquet.row_count(forgotten)) as folder:
            work = cls(spark, lake, folder, forgotten)
            try:
                yield work
            except Exception:
                work.check_tombstones()  # Forgetting deletes files that the job may have needed.
                raise

    @cached_property
    def tombstones(self) -> Tombstones:
        with self.lake["forgotten"].storage_errors():
            return Tombstones.read(self.forgotten)

    def check_tombstones(self) -> None:
        if self.lake.tombstone_count() != parquet.row_count(self.forgotten):
            raise OvertakenError("a feed was forgotten while this job ran; run it again")

    def read(self, name: str, files: Sequence[File], *columns: str) -> DataFrame:
        return frames.read_files(self.spark, files, TABLES[name].schema, *columns)

    def write(self, name: str, rows: DataFrame) -> list[File]:
        layout = TABLES[name]
        return frames.write_files(rows.select(*layout.schema.names), self.folder, layout)

    def commit(
        self,
        name: str,
        base: Snapshot,
        add: Sequence[File] = (),
        remove: Sequence[File] = (),
        marks: Mapping[str, int] | None = None,
    ) -> bool:
        """False if another job has committed since `base`.

        Forgetting commits to every table after its tombstone. So if there is no new tombstone
        now, this commit either fails or comes in time to be searched.
        """
        self.check_tombstones()
        return self.lake[name].commit(base, add, remove, marks)

    def add(
        self,
        name: str,
        files: Sequence[File],
        base: Snapshot,
        marks: Mapping[str, int] | None = None,
    ) -> int:
        """Commit rows that `base` lacks, less any that are added meanwhile. Returns how many."""
        table, marks = self.lake[name], dict(marks or {})
        while (files or marks) and not self.commit(name, base, files, marks=marks):
            known, base = {file.place for file in base.files}, table.snapshot()
            files = self.not_in(name, files, [one for one in base.files if one.place not in known])
            marks = {mark: at for mark, at in marks.items() if at > (table.mark(mark) or -1)}
        return parquet.row_count(files)

    def not_in(self, name: str, files: Sequence[File], others: Sequence[File]) -> Sequence[File]:
        """Files with those rows of `files` that `others` lack."""
        if not (near := parquet.overlapping(others, files)):
            return files
        old, new = self.without(name, files, self.read(name, near, *KEYS[name]))
        return [file for file in files if file not in old] + new

    def delete(self, name: str, unwanted: DataFrame, may_hold: Callable[[File], bool]) -> None:
        while True:
            base = self.lake[name].snapshot()
            old, new = self.without(name, list(filter(may_hold, base.files)), unwanted)
            if not old or self.commit(name, base, new, old):
                return

    def replace(self, name: str, rows: DataFrame) -> None:
        files = self.write(name, rows)
        while not self.commit(name, base := self.lake[name].snapshot(), files, base.files):
            pass

    def without(
        self, name: str, files: Sequence[File], unwanted: DataFrame
    ) -> tuple[list[File], list[File]]:
        """Those of `files` that hold an unwanted row, and new files with the rest of their rows."""
        if not files:
            return [], []
        keys = unwanted.columns
        found = frames.among(self.read(name, files, *keys, frames.FILE), unwanted, keys)
        counts = dict(map(tuple, found.groupBy(frames.FILE).count().collect()))
        old = [file for file in files if file.place.name in counts]
        if not (mixed := [file for file in old if counts[file.place.name] < file.rows]):
            return old, []
        return old, self.write(name, frames.among(self.read(name, mixed), unwanted, keys, "anti"))
