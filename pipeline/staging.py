"""Puts the records that a job has read into files, with their hashes. Nothing is verified yet.

So a source is read once, though it may change, and copies are found before any is verified.

Reading a record costs a third of what verifying it does, so duplicates are found first.
"""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256

import pyarrow as pa

from ebt_node.errors import InvalidMessageError
from ebt_node.pipeline import parquet
from ebt_node.pipeline.parquet import File, Writer
from ebt_node.pipeline.places import Place
from ebt_node.pipeline.schemas import (
    BYTES,
    NUMBER,
    TEXT,
    TIME,
    Layout,
    Row,
    batch_of,
    claimed_time,
    columns,
    extended,
    storable,
)
from ebt_node.pipeline.tombstones import Tombstones
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids

# A file has no more rows than one of Spark's bitmaps has bits.
FILE_ROWS = 32_768
BODY_BYTES = 8 << 20

# `line` counts from the start of the part.
WHERE = columns(source=TEXT, part=NUMBER, line=NUMBER, feed=TEXT, sequence=NUMBER)
_READ = extended(WHERE, timestamp=TIME, hash=BYTES, body=BYTES)
# `position` is the file's number times FILE_ROWS, plus the row's in the file.
RECORDS = extended(_READ, position=NUMBER)
UNREADABLE = extended(WHERE, cause=TEXT)

_FILES_A_TASK = 1 << 24
_BOUNDED = ("source", "feed", "sequence", "timestamp")


@dataclass
class Staged:
    """Files of RECORDS by their numbers, and files of UNREADABLE."""

    records: dict[int, File] = field(default_factory=dict)
    unreadable: list[File] = field(default_factory=list)
    # How many records were left out for a tombstone.
    forgotten: int = 0

    @classmethod
    def joined(cls, parts: Iterable["Staged"]) -> "Staged":
        whole = cls()
        for part in parts:
            whole.records |= part.records
            whole.unreadable += part.unreadable
            whole.forgotten += part.forgotten
        return whole

    def count(self) -> int:
        return parquet.row_count([*self.records.values(), *self.unreadable]) + self.forgotten


class Stager:
    """Stages for one task. Each method takes the columns of WHERE first."""

    def __init__(self, folder: Place, tombstones: Tombstones, task: int = 0) -> None:
        self._folder = folder
        self._tombstones = tombstones
        self._first_number = task * _FILES_A_TASK
        self._staged = Staged()
        self._unreadable = Writer(folder, Layout(UNREADABLE))
        self._rows: list[Row] = []
        self._bytes = 0

    def add(self, source: str, part: int, line: int, feed: str, sequence: int, body: bytes) -> None:
        try:
            time = claimed_time(format_of(feed).timestamp(body))
        except ValueError:  # Verifying it will name the cause.
            feed, time = storable(feed), None
        if self._tombstones.stones and self._is_forgotten(feed, body, time):
            return
        self._rows.append((source, part, line, feed, sequence, time, sha256(body).digest(), body))
        self._bytes += len(body)
        if self._bytes >= BODY_BYTES or len(self._rows) == FILE_ROWS:
            self._write()

    def reject(
        self,
        source: str,
        part: int,
        line: int | None,
        feed: str | None,
        sequence: int | None,
        cause: str,
    ) -> None:
        if feed is None or not self._is_forgotten(feed, b"", None):
            self._unreadable.add_row((source, part, line, feed, sequence, storable(cause)))

    def close(self) -> Staged:
        self._write()
        self._staged.unreadable = self._unreadable.close()
        return self._staged

    def _is_forgotten(self, feed: str, body: bytes, time: int | None) -> bool:
        (author, log), last = ids.split_key(feed), None
        if ids.is_log(feed):
            with suppress(InvalidMessageError):
                last = format_of(feed).parse(body).last
        is_forgotten = self._tombstones.cover(author, log, last, time)
        self._staged.forgotten += is_forgotten
        return is_forgotten

    def _write(self) -> None:
        if not self._rows:
            return
        number = self._first_number + len(self._staged.records)
        positions = pa.array(
            range(number * FILE_ROWS, number * FILE_ROWS + len(self._rows)), NUMBER
        )
        rows = pa.table(batch_of(self._rows, _READ)).append_column("position", positions)
        place = self._folder / f"{uuid.uuid4().hex}.parquet"
        self._staged.records[number] = parquet.write_file(rows, place, _BOUNDED, "none")
        self._rows, self._bytes = [], 0
