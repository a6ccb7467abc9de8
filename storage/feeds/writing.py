"""Changes to feeds. The caller opens the transaction, so that many share one commit.

A record, its feed's head and what it says about the follow graph always change together.
"""

import sqlite3
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import NamedTuple
from zlib import crc32

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import (
    attachments,
    forks,
    gaps,
    indexes,
    kept_blocks,
    kept_members,
    keyring,
    private_contacts,
    readers,
    reading,
    receipts,
    stream_holds,
    trimming,
)
from ebt_node.storage.feeds.trimming import Cut
from ebt_node.storage.formats.records import EMPTY, MAX_SEQUENCE, Head, Record
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids

ID_PREFIX_BYTES = 6
# Each statement gives the GIL up and takes it back, which costs more than a row does.
ROWS_A_STATEMENT = 256
_SMALL_BYTES = 4096
_LAST = attrgetter("last")
# Shared by all runs of logs, which say nothing to the indexes.
_NOTHING_INDEXED = indexes.Indexed()


class FeedRow(NamedTuple):
    """A feed's row in `feeds`."""

    id: int
    head: Head
    # How many of its last entries to keep, or 0 for all.
    keep: int


@dataclass(slots=True)
class Appended:
    """What became of one run. Records that are neither added nor duplicates did not fit."""

    feed: str
    head: Head
    added: Sequence[Record] = ()
    # When those were stored, in milliseconds since 1970.
    received: int = 0
    duplicates: int = 0
    # Set when they did not fit because they belong to another history; otherwise it was a gap.
    fork: forks.Proof | None = None
    # What the added messages say about contacts, logs, blobs and pubs.
    indexed: indexes.Indexed = field(default_factory=indexes.Indexed)
    # The hashes of the blobs that the added blocks have attached.
    attached: Sequence[bytes] = ()
    # Its author now counts as imported.
    imported: bool = False
    # The head jumped, with or without `added`, and what was held before has gone.
    skipped: bool = False
    # `added` went in front of what was held.
    is_past: bool = False
    # They belong to another history, but the block that would prove it is not held.
    diverges: bool = False
    # Only from an archive: the entries before what is held that are wanted, yet were not stored.
    missing_past: range = range(0)


def append(
    db: sqlite3.Connection,
    records: Sequence[Record],
    now_ms: int,
    *,
    peer: str | None = None,
    as_tail: bool = False,
    restart: bool = False,
) -> Appended:
    """Add the new part of a checked, non-empty run, if it follows what is held.

    `peer` is who sent it. With `as_tail`, a log that holds no entry may go on from any later
    block. With `restart`, so may one that does, and it then loses them.
    """
    feed = records[0].feed
    row = feed_row(db, feed)
    held, start = row.head, records[0]
    may_skip = row.keep or restart or (as_tail and not held.messages)
    if may_skip and not ids.is_main_feed(feed):
        if start.first > held.sequence + 1:
            held = skip_to(db, feed, Cut(start.first - 1, start.previous or b""))
            appended = extend(db, row._replace(head=held), records, now_ms)
            appended.skipped = True
            return appended
        if not held.sequence:
            gaps.clear(db, feed)

    known = bisect_right(records, held.sequence, key=_LAST)
    new = records[known:]
    if new and new[0].first == held.sequence + 1 and new[0].previous == (held.id or None):
        appended = extend(db, row, new, now_ms)
        appended.duplicates = known
        return appended
    if not new and _is_held(db, records[-1], held):
        return Appended(feed, held, duplicates=known)

    proof = forks.find(db, records, held.sequence)
    if proof is not None:
        forks.keep(db, proof, peer)
        known = bisect_right(records, proof.sequence - 1, key=_LAST)
    elif (at := forks.against_head(records, held)) is not None:
        forks.note_peer(db, peer, feed)
        return Appended(feed, held, duplicates=at, diverges=True)
    return Appended(feed, held, duplicates=known, fork=proof)


def extend(db: sqlite3.Connection, row: FeedRow, new: Sequence[Record], now_ms: int) -> Appended:
    """Add a run that is known to follow the feed's head."""
    feed = new[0].feed
    head = Head(new[-1].last, new[-1].id, row.head.first)
    _set_head(db, row.id, head, _insert_rows(db, row.id, new, now_ms))
    if ids.is_main_feed(feed):
        return Appended(feed, head, new, now_ms, indexed=indexes.update(db, row.id, new))
    attached = attachments.index(db, row.id, new)
    head = _keep_last(db, feed, head, row.keep) if row.keep else head
    return Appended(feed, head, new, now_ms, indexed=_NOTHING_INDEXED, attached=attached)


def skip_to(db: sqlite3.Connection, log: str, cut: Cut, *, for_good: bool = False) -> Head:
    """Move a log's head forward to a block that is not held, and drop all that is."""
    row, held, _ = feed_row(db, log)
    if held.messages or gaps.has_any(db, log):  # Or else no reader has begun it.
        gaps.mark_skipped(db, log, cut.sequence)
    trimming.delete_records(db, log, before=held.sequence + 1)
    trimming.note_cut(db, log, cut, for_good=for_good)
    head = Head(*cut, cut.sequence + 1)
    _set_head(db, row, head, 0)
    return head


def prepend(db: sqlite3.Connection, records: Sequence[Record], now_ms: int) -> Appended:
    """Add a run that is known to end just before a log's first block, as far as its window goes."""
    log = records[0].feed
    row, held, keep = feed_row(db, log)
    past = [record for record in records if not keep or record.last > held.sequence - keep]
    if not past:
        return Appended(log, held, duplicates=len(records))
    head = held._replace(first=past[0].first)
    _set_head(db, row, head, _insert_rows(db, row, past, now_ms))
    gaps.narrow(db, log, head.first)
    attached = attachments.index(db, row, past)
    return Appended(log, head, past, now_ms, attached=attached, is_past=True)


def request(db: sqlite3.Connection, feeds: Iterable[str], keep: int | None) -> dict[str, Head]:
    """Mark feeds as wanted, keeping about `keep` entries (0: all); None takes the mark away.

    Returns the new heads of the logs that a smaller window has trimmed. A promised log gets none.
    """
    new_heads = {}
    for feed in feeds:
        row, held, _ = feed_row(db, feed)
        if keep is not None and held.first > 1 and _asks_for_more(db, feed, keep):
            trimming.want_again(db, feed)
        window = 0 if receipts.overrides_keep(db, feed, keep or 0) else keep or 0
        db.execute(
            "UPDATE feeds SET requested = ?, keep = ? WHERE id = ?",
            (keep is not None, window, row),
        )
        db.execute("DELETE FROM shed WHERE feed IN (?, ?)", (feed, ids.author_of(feed)))
        if window and (trimmed := _keep_last(db, feed, held, window)) != held:
            new_heads[feed] = trimmed
    return new_heads


def truncate(db: sqlite3.Connection, feed: str, last_good: int) -> Head:
    """Delete all after `last_good`, a sealed record's last sequence or 0, and reindex."""
    row, _, _ = feed_row(db, feed)
    kept_members.before_shortening(db, feed)
    private_blocks = []
    if feed == meta.owner(db):
        private_blocks = private_contacts.blocked(db)
        private_contacts.reset(db)
    if ids.author_of(feed) == meta.owner(db):
        readers.reset(db)
    kept_blocks.drop_lapsed(db, feed)
    kept_blocks.add(db, kept_blocks.of_feed(db, feed, private_blocks))
    trimming.delete_records(db, feed, after=last_good)
    indexes.clear(db, row)
    attachments.clear(db, row)
    keyring.reset_index(db, row)
    head, size = EMPTY, 0
    if not last_good:
        trimming.forget_cut(db, feed)
    elif (cut := trimming.last_cut(db, feed)) is not None and cut.sequence <= last_good:
        head = Head(*cut, cut.sequence + 1)
    for stored in reading.in_order(db, feed, 0):
        record = format_of(feed).parse(stored.body)
        if ids.is_main_feed(feed):
            indexes.update(db, row, [record])
        attachments.index(db, row, [record])
        head = Head(record.last, record.id, head.first if size else record.first)
        size += len(record.body)
    db.execute("UPDATE feeds SET bytes = 0 WHERE id = ?", (row,))
    _set_head(db, row, head, size)
    # No peer may go on being skipped for a feed in which we went backwards.
    db.execute("DELETE FROM peer_clocks WHERE feed = ?", (row,))
    forks.clear_forked_peers(db, feed)
    receipts.uncount_after(db, feed, head.sequence)
    return head


def id_prefix(message_hash: bytes) -> int:
    return int.from_bytes(message_hash[:ID_PREFIX_BYTES], signed=True)


def _asks_for_more(db: sqlite3.Connection, log: str, keep: int) -> bool:
    """Whether a request for another's log is new or wider, and is not merely repeated."""
    query = "SELECT requested, keep FROM feeds WHERE key = ?"
    requested, before = db.execute(query, (log,)).fetchone()
    is_wider = not requested or 0 < before < (keep or MAX_SEQUENCE)
    return is_wider and ids.author_of(log) != meta.owner(db)


def _is_held(db: sqlite3.Connection, record: Record, held: Head) -> bool:
    if record.last == held.sequence:
        return record.id == held.id
    if record.last < held.first:
        return True
    stored = next(reading.in_order(db, record.feed, record.last), None)
    return stored is not None and stored.body == record.body


def _insert_rows(db: sqlite3.Connection, row: int, new: Sequence[Record], now_ms: int) -> int:
    """Returns the size of their bodies."""
    is_main, size, start = ids.is_main_feed(new[0].feed), 0, 0
    while left := len(new) - start:
        # Only powers of two, so that the few statements stay compiled.
        some = new[start : start + min(1 << left.bit_length() - 1, ROWS_A_STATEMENT)]
        start += len(some)
        values: list[object] = [row, now_ms]
        for _, first, last, digest, _, body, sealed, _ in some:
            # For `bytes` or a bool, sqlite3 looks for an adapter. A small copy costs less.
            blob = bytearray(body) if len(body) < _SMALL_BYTES else body
            values += last, last - first + 1, 1 if sealed else 0, crc32(body), blob
            size += len(body)
            if is_main:
                values.append(id_prefix(digest))
        db.execute(_insert_records(len(some), is_main), values)
    return size


@cache
def _insert_records(count: int, is_main: bool) -> str:
    """Binding is most of a small row's cost, so what the rows share is bound once."""
    row = f"(?1, ?2, ?, ?, ?, ?, ?, {'?' if is_main else 'NULL'})"
    # A failure undoes the whole transaction, so OR FAIL spares SQLite a journal for the statement.
    return (
        "INSERT OR FAIL INTO records"
        " (feed, received, sequence, entries, sealed, checksum, body, id_prefix) VALUES "
    ) + ", ".join([row] * count)


def _keep_last(db: sqlite3.Connection, feed: str, held: Head, keep: int) -> Head:
    """Drop the blocks that hold none of the last `keep` entries."""
    if held.messages <= keep:
        return held
    before = stream_holds.spare_unread(db, feed, held.sequence - keep + 1)
    return trimming.drop_front(db, feed, before, for_good=False)


def _set_head(db: sqlite3.Connection, row: int, head: Head, added_bytes: int) -> None:
    db.execute(
        "UPDATE feeds SET sequence = ?, head = ?, first = ?, bytes = bytes + ? WHERE id = ?",
        (*head, added_bytes, row),
    )


def feed_row(db: sqlite3.Connection, feed: str) -> FeedRow:
    """It is made if there is none."""
    query = "SELECT id, sequence, head, first, keep FROM feeds WHERE key = ?"
    found = db.execute(query, (feed,)).fetchone()
    if found is None:
        made = db.execute("INSERT INTO feeds (key) VALUES (?)", (feed,))
        return FeedRow(made.lastrowid or 0, EMPTY, 0)
    row, sequence, head_id, first, keep = found
    return FeedRow(row, Head(sequence, head_id, first) if sequence else EMPTY, keep)
