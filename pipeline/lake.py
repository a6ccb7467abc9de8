"""The lake: a folder of Delta tables, and the folders in which jobs work."""

import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from pyspark.sql import DataFrame, SparkSession

from ebt_node.errors import InvalidInputError, NotFoundError, StorageError
from ebt_node.pipeline import frames
from ebt_node.pipeline.parquet import File, apart_from, row_count
from ebt_node.pipeline.paths import Location, local_path
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import TABLES
from ebt_node.pipeline.table import Snapshot, Table, storage_errors
from ebt_node.storage.archive import outputs

# Spark takes these for patterns, or `deltalake` for parts of a URL.
_NOT_IN_PATHS = re.compile(r"[][{}*?\\|\x00-\x1f\x7f\ud800-\udfff]|%[0-9A-Fa-f]{2}")
_NOT_IN_URLS = re.compile(f"#|{_NOT_IN_PATHS.pattern}")
# What a job that was killed before a table's first commit leaves in its folder.
_OWN_FILE = re.compile(r"_delta_log|[0-9a-f]{32}(-full)?\.parquet")


class News(NamedTuple):
    """What a table that is derived from `messages` has yet to take in."""

    messages: Snapshot
    files: Sequence[File]
    # Rows may have been deleted too, and `files` may then hold rows that were taken in before.
    has_removals: bool
    # If false, a job was killed or is under way, and one of the tables has some of this already.
    tables_agree: bool
    # What its next commit must carry.
    marks: dict[str, int]


class Lake:
    """The tables, by name. `messages` is the table of record."""

    def __init__(self, location: Location) -> None:
        self.place = Place.at(location)
        if found := (_NOT_IN_URLS if self.place.on_s3 else _NOT_IN_PATHS).search(self.place.path):
            raise InvalidInputError(
                f"the lake's path {str(self.place)!r} holds {found[0]!r}, which Spark or Delta"
                " would misread; choose another folder"
            )
        self.tables = {name: Table(self.place, name) for name in TABLES}
        with storage_errors(self.place):
            self._check_place()

    @classmethod
    def existing(cls, location: Location) -> "Lake":
        lake = cls(location)
        if not any(table.exists() for table in lake.tables.values()):
            raise NotFoundError(
                f"there is no lake at {lake.place}; check --lake, or run `ebt-node pipeline ingest`"
            )
        return lake

    def __getitem__(self, name: str) -> Table:
        return self.tables[name]

    def files(self, name: str) -> Sequence[File]:
        return self[name].snapshot().files

    def read(self, spark: SparkSession, name: str, *columns: str) -> DataFrame:
        return frames.read_files(spark, self.files(name), TABLES[name].schema, *columns)

    def totals(self) -> dict[str, int]:
        return {name: row_count(self.files(name)) for name in ("forks", "gaps", "closed")}

    def generation(self) -> int:
        """A number that changes whenever the table `forgotten` does, and is 0 while it is empty."""
        names = " ".join(sorted(file.place.name for file in self.files("forgotten")))
        return int.from_bytes(sha256(names.encode()).digest()[:7]) if names else 0

    def progress_mark(self) -> str:
        """The mark by which a derived table says what version of `messages` it is level with."""
        return f"messages/{self['messages'].id()}"

    def reached_by(self, name: str) -> Snapshot | None:
        """What that table, in its last snapshot, had taken in of `messages`. None if unknown."""
        if (version := self[name].mark(self.progress_mark())) is not None:
            return self["messages"].at(version)
        return None if self[name].latest.files else Snapshot(0, ())

    def news_for(self, *names: str) -> News | None:
        """As of those tables' last snapshots. None if they are level."""
        latest = self["messages"].snapshot()
        reached = [then for name in names if (then := self.reached_by(name)) is not None]
        versions, is_known = {then.version for then in reached}, len(reached) == len(names)
        if is_known and versions == {latest.version}:
            return None
        before = min(reached, key=lambda then: then.version).files if is_known else ()
        has_removals = not is_known or any(then.places() - latest.places() for then in reached)
        marks = {self.progress_mark(): latest.version}
        return News(
            latest, apart_from(latest.files, before), has_removals, len(versions) == 1, marks
        )

    def check_output(self, location: Location) -> Path:
        """Where a page or a plot may go, which is never in place of data."""
        path = local_path(location)
        if path.is_dir():
            raise InvalidInputError(f"the output {path} is a folder; name a file")
        if any(path.resolve().is_relative_to(str(self.place / name)) for name in TABLES):
            raise InvalidInputError(f"the output {path} is in a table of the lake; use another")
        outputs.check_output(path)
        return path

    @contextmanager
    def workspace(self, generation: int | None = None) -> Iterator[Place]:
        """A job's own folder, inside the lake so that every executor can reach it.

        Its name starts with the job's `generation`, and so shows which tombstones the job knows.
        """
        generation = self.generation() if generation is None else generation
        folder = self.place / "_work" / f"{generation}-{uuid.uuid4().hex}"
        with ExitStack() as stack:
            if not self.place.on_s3:
                with storage_errors(self.place), self._listing_lock():
                    self._remove_unlocked_work()
                    folder.make_folder()
                    stack.enter_context(FileLock((folder / "lock").path))
            try:
                yield folder
            finally:
                with suppress(OSError, StorageError):  # `clean` deletes what is left.
                    for table in self.tables.values():
                        table.discard_copies()
                    folder.delete()

    def work_folders(self) -> list[Place]:
        return [one.place for one in (self.place / "_work").listing() if one.size is None]

    def remove_abandoned_work(self, untouched_since: float = 0) -> None:
        """On a disk, a lock shows whether a folder's job is running. On S3, only its age can."""
        with storage_errors(self.place):
            if self.place.on_s3:
                for folder in self.work_folders():
                    times = [one.modified or 0 for one in folder.listing(recursive=True)]
                    if max(times, default=0) <= untouched_since:
                        folder.delete()
            elif self.work_folders():
                with self._listing_lock():
                    self._remove_unlocked_work()

    def _remove_unlocked_work(self) -> None:
        for folder in self.work_folders():
            with suppress(Timeout), FileLock((folder / "lock").path, blocking=False):
                folder.delete()

    def _listing_lock(self) -> FileLock:
        """Without it, a folder could be taken for abandoned before its job had locked it."""
        (self.place / "_locks").make_folder()
        return FileLock((self.place / "_locks" / "workspaces").path)

    def _check_place(self) -> None:
        bucket = self.place.path.partition("/")[0]
        present = {one.place.name for one in self.place.listing()}
        if self.place.on_s3 and not present and not Place.at(f"s3://{bucket}").find():
            raise NotFoundError(f"there is no bucket {bucket}; check the URL, or make the bucket")
        for table in (self[name] for name in TABLES if name in present):
            # Once it was a table, `clean` would delete those files.
            if not table.exists() and not all(
                _OWN_FILE.fullmatch(one.place.name) for one in table.place.listing()
            ):
                raise InvalidInputError(
                    f"{table.place} holds other files, and the lake needs that name for a table;"
                    " give the lake a folder of its own"
                )
