"""Archives and stores into the lake, and the steps that a stream shares with that."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from pyspark.sql import DataFrame, SparkSession

from ebt_node.pipeline import (
    admitting,
    entries,
    erasing,
    forgetting,
    frames,
    source_reader,
    sources,
    stretches,
)
from ebt_node.pipeline.keys import Keys
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.parquet import File
from ebt_node.pipeline.paths import Location
from ebt_node.pipeline.schemas import TABLES
from ebt_node.pipeline.staging import Staged
from ebt_node.pipeline.work import Work

Result = TypeVar("Result")

_log = logging.getLogger(__name__)
_WRITTEN = ("messages", "rejected", "sightings", *entries.ENTRY_TABLES, *stretches.CHAIN_TABLES)


@dataclass(frozen=True)
class Ingested:
    """The outcome of `ingest`."""

    # read = added + duplicates + rejected + forgotten, of this run. The last is left out if it is
    # 0. forks, gaps and closed are of the whole lake.
    counts: dict[str, int]
    # Each source that could not be read, or not all of it, with the cause.
    unread: dict[str, str]
    _spark: SparkSession = field(repr=False)
    _files: Mapping[str, Sequence[File]] = field(repr=False)

    # The lake's tables, as this run left them. They are made on demand, which looks at every file.

    @property
    def messages(self) -> DataFrame:
        return self._table("messages")

    @property
    def entries(self) -> DataFrame:
        return self._table("entries")

    @property
    def rejected(self) -> DataFrame:
        return self._table("rejected")

    @property
    def forks(self) -> DataFrame:
        return self._table("forks")

    @property
    def gaps(self) -> DataFrame:
        return self._table("gaps")

    def _table(self, name: str) -> DataFrame:
        return frames.read_files(self._spark, self._files[name], TABLES[name].schema)


@dataclass(frozen=True)
class Intake:
    """Takes records into a lake, and keeps the tables that follow from them level."""

    spark: SparkSession
    lake: Lake
    keys: Keys | None = None
    honour_trims: bool = False

    def take(self, admit: Callable[[Work], dict[str, int]]) -> dict[str, int]:
        """`admit` reads and commits the records. It is called again if a `forget` overtakes it."""
        counts = self._run(admit)
        if self.honour_trims:
            self._run(forgetting.note_trims)
        self.catch_up()
        if not counts["forgotten"]:
            del counts["forgotten"]
        return counts | self.lake.totals()

    def catch_up(self) -> None:
        self._run(self._catch_up)

    def _catch_up(self, work: Work) -> None:
        stretches.catch_up(work)
        entries.catch_up(work, self.keys)

    def _run(self, step: Callable[[Work], Result]) -> Result:
        for name in _WRITTEN:
            self.lake[name].create()
        return erasing.run(self.spark, self.lake, step)


def ingest(
    spark: SparkSession,
    lake: Location,
    *locations: Location,
    as_home: Location | None = None,
    honour_trims: bool = False,
) -> Ingested:
    """Add what is new and valid in archives, folders of them, and node homes.

    Private logs are decrypted by the grants to the identity of `as_home`.
    """
    opened, keys = Lake(lake), None if as_home is None else Keys(as_home)
    parts, unread = sources.plan(locations, opened.place), dict[str, str]()

    def admit(work: Work) -> dict[str, int]:
        _log.info("Reading the sources")
        staged, lines_before, failures = read_sources(work, parts)
        unread.update(failures)
        whole = {sources.source_name(part.path) for part in parts} - failures.keys()
        return admitting.admit(work, staged, lines_before, whole)

    counts = Intake(spark, opened, keys, honour_trims).take(admit)
    return Ingested(counts, unread, spark, {name: opened.files(name) for name in _WRITTEN})


def read_sources(
    work: Work, parts: Sequence[sources.Part]
) -> tuple[Staged, dict[int, int], dict[str, str]]:
    """Also the lines before each part that starts within its file, and what could not be read."""
    sizes, numbered = [part.size for part in parts], list(enumerate(parts))
    groups = frames.shared_out(work.spark, numbered, sizes, 1 << 20, 8 * sources.PART_BYTES)
    read = partial(source_reader.read_parts, work.folder, work.tombstones)
    done = frames.each_item(work.spark, groups, read)
    lines = {number: count for one in done for number, count in one.lines.items()}
    before: dict[int, int] = {}
    for number, part in numbered:
        if part.start and not part.is_store:
            before[number] = before.get(number - 1, 0) + lines[number - 1]
    unread = {source: cause for one in reversed(done) for source, cause in one.unread.items()}
    return Staged.joined(one.staged for one in done), before, unread
