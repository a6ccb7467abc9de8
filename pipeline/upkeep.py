"""Merges the lake's small files, and deletes those that it no longer needs. Neither takes Spark."""

import time
from collections.abc import Iterator, Sequence
from operator import attrgetter

from ebt_node.errors import InvalidInputError
from ebt_node.pipeline import parquet
from ebt_node.pipeline.lake import Lake
from ebt_node.pipeline.parquet import FULL, File
from ebt_node.pipeline.paths import Location
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import in_groups
from ebt_node.pipeline.stretches import CHAIN_TABLES
from ebt_node.pipeline.table import CLEANED, Snapshot, Table, storage_errors

KEEP_HOURS = 168
# A stream merges the files that are smaller than this.
STREAM_FILE_BYTES = 2 << 20
# So much goes into one commit, and a file of this size is left alone.
COMMIT_BYTES = 128 << 20

# The other tables are written whole each time, and so gather no small files.
_GROWING = ("messages", "entries", "closed", "rejected", "sightings", "sweeps")
_FOLLOWING_MESSAGES = ("entries", "closed", *CHAIN_TABLES, "forgotten")


def compact(lake: Location) -> dict[str, int]:
    """Merge small files, such as a stream leaves, and sort them. The old stay until `clean`."""
    opened = Lake.existing(lake)
    before = sum(len(opened.files(name)) for name in opened.tables)
    merge_files(opened, COMMIT_BYTES)
    after = sum(len(opened.files(name)) for name in opened.tables)
    return {"files_before": before, "files_after": after}


def tidy(lake: Lake) -> None:
    """What a stream does now and then, since each of its batches leaves files and commits."""
    merge_files(lake, STREAM_FILE_BYTES)
    with storage_errors(lake.place):
        for name in CHAIN_TABLES:  # A batch writes these whole.
            delete_unused(lake[name], keep_hours=1)
    _shorten_logs(lake)


def merge_files(lake: Lake, up_to_bytes: int) -> None:
    with lake.workspace() as folder, storage_errors(lake.place):
        for name in _GROWING:
            for files in _groups(lake[name], up_to_bytes):
                _merge(lake, lake[name], files, folder)


def clean(lake: Location, keep_hours: int = KEEP_HOURS) -> dict[str, int]:
    """Delete what killed jobs left, and the files that no commit has named for `keep_hours`."""
    if keep_hours < 0:
        raise InvalidInputError(f"keep_hours is {keep_hours}; give 0 or more")
    opened = Lake.existing(lake)
    opened.remove_abandoned_work(time.time() - 3600 * keep_hours)
    with storage_errors(opened.place):
        tables = [table for table in opened.tables.values() if table.exists()]
        sizes = [size for table in tables for size in delete_unused(table, keep_hours)]
    _shorten_logs(opened)
    return {"files_removed": len(sizes), "bytes_freed": sum(sizes)}


def delete_unused(table: Table, keep_hours: int) -> list[int]:
    """Returns the sizes of the files that it deleted.

    A running job may be about to commit one of them. The mark that is left first fails that
    commit, and the job then makes new copies.
    """
    found = {
        one.place: one.size
        for one in table.place.listing(recursive=True)
        if one.size is not None and _is_data(one.place, table)
    }
    doomed = found.keys() & table.expired(keep_hours) if keep_hours else set(found)
    while True:
        base = table.snapshot()
        doomed -= base.places()
        if not doomed or table.commit(base, marks={CLEANED: base.version}):
            break
    for place in doomed:
        place.delete()
    return [found[place] for place in doomed]


def _shorten_logs(lake: Lake) -> None:
    for table in lake.tables.values():
        if table.exists():
            table.shorten_log()


def _is_data(place: Place, table: Table) -> bool:
    log = table.place / "_delta_log"
    return place.name.endswith(".parquet") and not place.path.startswith(log.path)


def _groups(table: Table, up_to_bytes: int) -> Iterator[list[File]]:
    """In the order of time, so that the merged files can still be skipped by it."""
    files = table.snapshot().files
    loose = [one for one in files if one.size < up_to_bytes and not one.place.name.endswith(FULL)]
    for group in in_groups(sorted(loose, key=_start), attrgetter("size"), COMMIT_BYTES):
        # A file of an earlier release has no bounds, and gets them by being written again.
        if len(group) > 1 or (table.layout.bounded and not group[0].bounds):
            yield group


def _start(file: File) -> int:
    return (file.bounds["timestamp"].low or 0) if "timestamp" in file.bounds else 0


def _merge(lake: Lake, table: Table, old: Sequence[File], folder: Place) -> None:
    new = parquet.write(parquet.read(old, table.layout.schema.names), folder, table.layout)
    while True:
        base = table.snapshot()
        if parquet.apart_from(old, base.files):
            return  # Another job has rewritten some of them.
        if table.commit(base, new, old, changes_rows=False):
            break
    if table.name == "messages":
        _carry_marks(lake, base)


def _carry_marks(lake: Lake, before: Snapshot) -> None:
    """A table that was level before a merge is level after it, and need not look at its files."""
    for name in _FOLLOWING_MESSAGES:
        base, reached = lake[name].snapshot(), lake.reached_by(name)
        if reached is not None and reached.places() == before.places():
            lake[name].commit(base, marks={lake.progress_mark(): before.version + 1})
