"""What a job changes the lake through. It copes with other jobs that commit meanwhile."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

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
    "rejected": TABLES["rejected"].schema.names,
    "sightings": ("source", "hash"),
}
# The tables whose rows stand on one of `messages`, with the column that names it.
DEPENDENTS = {"entries": "id", "closed": "id", "sightings": "hash"}


class OvertakenError(StorageError):
    """Something was forgotten while a job ran, so what it has prepared may hold that."""


@dataclass
class Work:
    """One job's session, lake and folder."""

    spark: SparkSession
    lake: Lake
    folder: Place
    # The lake's, and its table `forgotten`, as the job began.
    generation: int
    forgotten: Snapshot

    @classmethod
    @contextmanager
    def on(cls, spark: SparkSession, lake: Lake) -> Iterator["Work"]:
        generation, forgotten = lake.generation(), lake["forgotten"].snapshot()
        with lake.workspace(generation) as folder:
            work = cls(spark, lake, folder, generation, forgotten)
            try:
                yield work
            except Exception:
                work.check_tombstones()  # Forgetting deletes files that the job may have needed.
                raise

    @cached_property
    def tombstones(self) -> Tombstones:
        with self.lake["forgotten"].storage_errors():
            return Tombstones.read(self.forgotten.files)

    def check_tombstones(self) -> None:
        if self.lake.generation() != self.generation:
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

    def commit_marks(self, name: str, marks: Mapping[str, int]) -> None:
        """Even with none, it fails the commits that other jobs have prepared."""
        while not self.commit(name, self.lake[name].snapshot(), marks=marks):
            pass

    def add(self, name: str, files: Sequence[File], base: Snapshot) -> int:
        """Commit rows that `base` lacks, less any that are added meanwhile. Returns how many."""
        while files and not self.commit(name, base, files):
            known, base = base, self.lake[name].snapshot()
            files = self.not_in(name, files, parquet.apart_from(base.files, known.files))
        return parquet.row_count(files)

    def not_in(self, name: str, files: Sequence[File], others: Sequence[File]) -> Sequence[File]:
        """Files with those rows of `files` that `others` lack."""
        if not (near := parquet.overlapping(others, files)):
            return files
        old, new = self.without(name, files, self.read(name, near, *KEYS[name]))
        return parquet.apart_from(files, old) + new

    def delete(
        self,
        name: str,
        unwanted: Callable[[Sequence[File]], DataFrame],
        may_hold: Callable[[File], bool] = lambda _: True,
    ) -> None:
        """`unwanted` is given the files to search, and returns the keys of the rows that go."""
        while files := list(filter(may_hold, (base := self.lake[name].snapshot()).files)):
            old, new = self.without(name, files, unwanted(files))
            if not old or self.commit(name, base, new, old):
                return

    def delete_orphans(self) -> None:
        """Delete what other tables hold of rows that have gone from `messages`."""
        for name, key in DEPENDENTS.items():
            self.delete(name, partial(self._orphans, name, key))

    def _orphans(self, name: str, key: str, files: Sequence[File]) -> DataFrame:
        held = self.lake.read(self.spark, "messages", key)
        return frames.among(self.read(name, files, key), held, [key], "anti")

    def replace(self, name: str, rows: DataFrame) -> None:
        files = self.write(name, rows)
        while not self.commit(name, base := self.lake[name].snapshot(), files, base.files):
            pass

    def without(
        self, name: str, files: Sequence[File], unwanted: DataFrame
    ) -> tuple[list[File], list[File]]:
        """Those of `files` that hold an unwanted row, and new files with the rest of their rows."""
        keys = unwanted.columns
        found = frames.among(self.read(name, files, *keys, frames.FILE), unwanted, keys)
        counts = dict(map(tuple, found.groupBy(frames.FILE).count().collect()))
        old = [file for file in files if file.place.name in counts]
        if not (mixed := [file for file in old if counts[file.place.name] < file.rows]):
            return old, []
        return old, self.write(name, frames.among(self.read(name, mixed), unwanted, keys, "anti"))
