"""Checks a whole store from scratch, in bounded memory, and changes nothing."""

import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ebt_node.errors import InvalidMessageError
from ebt_node.storage.db import database, meta, schema
from ebt_node.storage.feeds import (
    attachments,
    forks,
    indexes,
    message_ids,
    publish_locks,
    reading,
    trimming,
    writing,
)
from ebt_node.storage.feeds.indexes import Indexed
from ebt_node.storage.formats.records import EMPTY, MAX_SEQUENCE, Head, Record
from ebt_node.storage.formats.registry import format_of, is_registered
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.verifiers import Verifiers
from ebt_node.storage.progress import ReportProgress

BATCH_BYTES = 256 << 10
BATCH_FEEDS = 1000


@dataclass(frozen=True, slots=True)
class Damage:
    """One fault that a check of the store found."""

    # A feed's id, or FEED/NAME for a log. None if the fault is in no one feed.
    feed: str | None
    # The first sequence that cannot be trusted. None if the feed's messages are all sound.
    sequence: int | None
    cause: str

    def __str__(self) -> str:
        place = "" if self.sequence is None else f", from sequence {self.sequence}"
        return f"{self.feed or 'the store'}{place}: {self.cause}"


@dataclass(slots=True)
class Findings:
    """The outcome of checking a store."""

    # Feeds and logs, and their messages and entries, that are sound.
    feeds: int = 0
    messages: int = 0
    damage: list[Damage] = field(default_factory=list)
    # The last sequence to keep of each damaged feed.
    last_good: dict[str, int] = field(default_factory=dict)
    # The file itself is damaged, so it cannot be repaired in place.
    broken: bool = False
    # The feeds in a format that is not registered. They are neither checked nor repaired.
    unchecked: list[str] = field(default_factory=list)

    def mark_broken(self, cause: str) -> None:
        self.broken = True
        self.damage.append(Damage(None, None, " ".join(cause.split())[:200]))


class _Row(NamedTuple):
    """On a damaged disk any column can hold anything."""

    last: Any
    entries: Any
    sealed: Any
    id_prefix: Any
    checksum: Any
    body: Any


@dataclass(slots=True)
class _Feed:
    """What the store says of a feed, beside what its records have shown so far."""

    key: str
    head: Head
    size: int
    indexed: Indexed
    # A sum over the blobs that its blocks have attached. None if those are not indexed yet.
    attached: int | None
    # The log as it was just after its last trim, if its records start there.
    bare: Head
    reached: Head = EMPTY
    last_sealed: int = 0
    size_found: int = 0
    indexed_found: Indexed = field(default_factory=Indexed)
    attached_found: int = 0
    fault: str | None = None


class _Piece(NamedTuple):
    """The rows of one feed that are verified in one batch."""

    feed: _Feed
    rows: list[_Row]
    is_last: bool


def check_file(path: Path, on_progress: ReportProgress) -> Findings:
    """Needs no lock, and reports a file that cannot even be opened."""
    findings = Findings()
    with database.storage_errors(path):
        try:
            with closing(database.connect_existing(path)) as db:
                database.check_current(db, path)
                return check(db, on_progress)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if not database.is_damage(error):
                raise
            findings.mark_broken(f"SQLite cannot read the file: {error}")
    return findings


def check(db: sqlite3.Connection, on_progress: ReportProgress) -> Findings:
    """Each feed is read in a snapshot of its own, so a writer can go on, and can checkpoint."""
    findings = Findings()
    db.text_factory = database.lenient_text
    query = "SELECT total(sequence - first + 1) FROM feeds WHERE sequence > 0"
    total = max(0, int(db.execute(query).fetchone()[0]))
    on_progress(0, total)
    with database.snapshot(db):
        _check_structure(db, findings)
    if findings.broken:
        return findings
    findings.unchecked = [feed for feed in reading.sizes(db) if not is_registered(feed)]
    done = 0
    for piece, records, fault in _checked_pieces(db):
        _extend_chain(piece.feed, piece.rows, records, fault)
        if piece.is_last:
            _conclude(piece.feed, findings)
        done += sum(record.last - record.first + 1 for record in records)
        on_progress(done, max(done, total))
    with database.snapshot(db):
        if not message_ids.is_complete(db):
            findings.damage.append(Damage(None, None, "the index of message ids is incomplete"))
        for feed in forks.with_damaged_proof(db):
            findings.damage.append(Damage(None, None, f"the fork proof of {feed} does not hold"))
    return findings


def _check_structure(db: sqlite3.Connection, findings: Findings) -> None:
    (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    orphans = "SELECT 1 FROM records WHERE feed NOT IN (SELECT id FROM feeds) LIMIT 1"
    if verdict != "ok":
        findings.mark_broken(f"SQLite's own check fails: {verdict.rpartition('***')[2]}")
    elif not schema.has_expected_tables(db):
        findings.mark_broken("its tables are not defined as they should be")
    elif any(db.execute(f"SELECT 1 {rows}").fetchone() for rows in schema.mistyped_rows(db)):
        findings.mark_broken("a table holds a value of the wrong type")
    elif not all(ids.is_feed_key(key) for (key,) in db.execute("SELECT key FROM feeds")):
        findings.mark_broken("the list of feeds holds something that is no feed")
    elif db.execute(orphans).fetchone():
        findings.mark_broken("some records belong to no feed")
    elif not isinstance(meta.store_id(db), str):
        findings.mark_broken("the store's id is missing")
    elif not publish_locks.is_readable(db):
        findings.mark_broken("its holds on publishing cannot be read")


def _checked_pieces(db: sqlite3.Connection) -> Iterator[tuple[_Piece, list[Record], str | None]]:
    pending: deque[Future[list[tuple[_Piece, list[Record], str | None]]]] = deque()
    with Verifiers() as pool:
        for batch in _batches(db):
            pending.append(pool.submit(_check_batch, batch))
            if len(pending) > 2 * pool.threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _batches(db: sqlite3.Connection) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    size = 0
    for row, key in db.execute("SELECT id, key FROM feeds ORDER BY id").fetchall():
        if not is_registered(key):
            continue
        feed, records = _start_feed(db, row)
        rows: list[_Row] = []
        for stored in map(_Row._make, records):
            if size >= BATCH_BYTES and (not rows or _may_end_batch(feed.key, rows[-1], size)):
                yield [*batch, _Piece(feed, rows, False)]
                batch, rows, size = [], [], 0
            rows.append(stored)
            size += _size(stored)
        db.rollback()
        batch.append(_Piece(feed, rows, True))
        if len(batch) >= BATCH_FEEDS:
            yield batch
            batch, size = [], 0
    yield batch


def _may_end_batch(feed: str, row: _Row, size: int) -> bool:
    """A block is vouched for by a later one, so a batch waits for a seal while one may come."""
    return bool(row.sealed) or size - _size(row) > BATCH_BYTES + 2 * format_of(feed).seal_window


def _start_feed(db: sqlite3.Connection, row: int) -> tuple[_Feed, sqlite3.Cursor]:
    """Begins the feed's snapshot."""
    db.execute("BEGIN")
    query = "SELECT key, sequence, head, first, bytes FROM feeds WHERE id = ?"
    key, sequence, head_id, first, size = db.execute(query, (row,)).fetchone()
    head = Head(sequence, head_id, first) if sequence else EMPTY
    attached = _sum(attachments.of_log(db, key)) if attachments.is_complete(db) else None
    cut = trimming.last_cut(db, key)
    bare = Head(*cut, first) if cut and cut.sequence + 1 == head.first else EMPTY
    feed = _Feed(key, head, size, indexes.stored(db, key), attached, bare)
    return feed, db.execute(
        "SELECT sequence, entries, sealed, id_prefix, checksum, body FROM records"
        " WHERE feed = ? ORDER BY sequence",
        (row,),
    )


def _sum(blobs: Iterable[tuple[int, bytes]]) -> int:
    return sum(map(hash, blobs))


def _size(row: _Row) -> int:
    return len(row.body) if isinstance(row.body, bytes | str) else 1


def _check_batch(batch: list[_Piece]) -> list[tuple[_Piece, list[Record], str | None]]:
    return [(piece, *_authenticate(piece.feed.key, piece.rows)) for piece in batch]


def _authenticate(feed: str, rows: list[_Row]) -> tuple[list[Record], str | None]:
    """The sound records at the start of `rows`, and what is wrong with the next."""
    form, is_main = format_of(feed), ids.is_main_feed(feed)
    intact = next(
        (at for at, row in enumerate(rows) if not reading.is_intact(row.body, row.checksum)),
        len(rows),
    )
    records, error = form.check(feed, [row.body for row in rows[:intact]])
    for at, (record, row) in enumerate(zip(records, rows, strict=False)):
        prefix = writing.id_prefix(record.id) if is_main else None
        filed_as = (row.last, row.entries, row.id_prefix, row.body)
        if filed_as != (record.last, record.last - record.first + 1, prefix, record.body):
            return records[:at], "a record is not filed as what it holds"
        if row.sealed and not record.sealed and not form.is_signed(row.body):
            return records[:at], "a block is marked as signed, and its signature does not verify"
    if intact < len(rows):
        return records, "a record does not match its checksum"
    return records, str(error) if isinstance(error, InvalidMessageError) else None


def _extend_chain(feed: _Feed, rows: list[_Row], records: list[Record], fault: str | None) -> None:
    if feed.fault is not None:
        return
    feed.fault = fault
    if not records:
        return
    start, reached = records[0], feed.reached
    if reached.sequence:
        fits = (start.first, start.previous) == (reached.sequence + 1, reached.id)
    else:
        is_tail = not ids.is_main_feed(feed.key) and start.first == feed.head.first
        fits = start.first == 1 or is_tail
    if not fits:
        feed.fault = f"the chain is broken before sequence {start.first}"
        return
    first = reached.first if reached.sequence else start.first
    feed.reached = Head(records[-1].last, records[-1].id, first)
    sealed = (record.last for record, row in zip(records, rows, strict=False) if row.sealed)
    feed.last_sealed = max(sealed, default=feed.last_sealed)
    feed.size_found += sum(len(record.body) for record in records)
    if ids.is_main_feed(feed.key):
        indexes.read(records, feed.indexed_found)
    feed.attached_found += _sum(set(attachments.attached(records)))


def _conclude(feed: _Feed, findings: Findings) -> None:
    kept, reached = feed.last_sealed, feed.reached
    stored, found = feed.indexed, feed.indexed_found
    if kept:
        findings.feeds += 1
        findings.messages += kept - reached.first + 1
    elif feed.bare.sequence and feed.head == feed.bare:  # All of it was trimmed.
        kept, reached = feed.bare.sequence, feed.bare
        findings.feeds += 1
    elif feed.head.messages:  # No record is sound, so a repair goes back to the last trim.
        kept = feed.bare.sequence
    found.logs = sorted(set(found.logs))
    if feed.fault is not None:
        damage = Damage(feed.key, kept + 1, feed.fault)
    elif kept < reached.sequence:
        damage = Damage(feed.key, kept + 1, "the log does not end on a block marked as signed")
    elif isinstance(feed.head.sequence, int) and feed.head.sequence > kept:
        damage = Damage(feed.key, kept + 1, f"the records up to {feed.head.sequence} are missing")
    elif (feed.head, feed.size) != (reached, feed.size_found):
        damage = Damage(feed.key, None, "its head or size does not match its records")
    elif (stored.edges, stored.name, stored.logs) != (found.edges, found.name, found.logs):
        damage = Damage(feed.key, None, "its follows, name or logs do not match its messages")
        kept = MAX_SEQUENCE  # Also what a running node adds before the repair begins.
    elif stored != found:
        damage = Damage(feed.key, None, "the blobs or pubs indexed do not match its messages")
        kept = MAX_SEQUENCE
    elif feed.attached not in (None, feed.attached_found):
        damage = Damage(feed.key, None, "the attachments indexed do not match its blocks")
        kept = MAX_SEQUENCE
    else:
        return
    findings.damage.append(damage)
    findings.last_good[feed.key] = kept
