"""Changes to feeds. The caller opens the transaction, so that many share one commit.

A record, its feed's head and what it says about the follow graph always change together.
"""

import sqlite3
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from zlib import crc32

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import (
    attachments,
    forks,
    gaps,
    imported,
    indexes,
    kept_blocks,
    kept_members,
    keyring,
    private_contacts,
    readers,
    reading,
    receipts,
    trimming,
)
from ebt_node.storage.formats.records import EMPTY, Head, Record
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids

ID_PREFIX_BYTES = 6
# Each statement gives the GIL up and takes it back, which costs more than a row does.
ROWS_A_STATEMENT = 32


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


def append(
    db: sqlite3.Connection,
    records: Sequence[Record],
    now_ms: int,
    *,
    peer: str | None = None,
    as_tail: bool = False,
) -> Appended:
    """Add the new part of a checked, non-empty run, if it follows what is held.

    `peer` is who sent it. With `as_tail`, a log that is not held at all may start anywhere.
    """
    feed = records[0].feed
    row, held, keep = _feed_row(db, feed)
    may_be_tail = not ids.is_main_feed(feed)
    if may_be_tail and _starts_afresh(records[0].first, held, keep, peer, as_tail):
        trimming.delete_records(db, feed, before=held.sequence + 1)
        appended = _insert(db, row, Head(0, first=records[0].first), keep, records, now_ms)
        if records[0].first == 1:
            gaps.clear(db, feed)
        elif held.sequence:
            gaps.mark_skipped(db, row)
        return appended

    known = bisect_right(records, held.sequence, key=lambda record: record.last)
    new = records[known:]
    if new and new[0].first == held.sequence + 1 and new[0].previous == (held.id or None):
        appended = _insert(db, row, held, keep, new, now_ms)
        appended.duplicates = known
        return appended
    if not new and _is_held(db, records[-1], held):
        return Appended(feed, held, duplicates=known)

    proof = forks.find(db, records, held.sequence)
    if proof is not None:
        forks.keep(db, proof, peer)
        known = bisect_right(records, proof.sequence - 1, key=lambda record: record.last)
    return Appended(feed, held, duplicates=known, fork=proof)


def import_run(
    db: sqlite3.Connection, records: Sequence[Record], now_ms: int, own_id: str
) -> Appended:
    """As `append`, for a run from an archive or from the pipeline."""
    if ids.author_of(records[0].feed) == own_id:
        return append(db, records, now_ms)  # An own log is held whole.
    appended = append(db, records, now_ms, as_tail=True)
    appended.imported = bool(appended.added) and imported.add(db, appended.feed)
    return appended


def request(db: sqlite3.Connection, feeds: Iterable[str], keep: int | None) -> dict[str, Head]:
    """Mark feeds as wanted, keeping about `keep` entries (0: all); None takes the mark away.

    Returns the new heads of the logs that a smaller window has trimmed. A promised log gets none.
    """
    new_heads = {}
    for feed in feeds:
        row, held, _ = _feed_row(db, feed)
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
    row, _, _ = _feed_row(db, feed)
    kept_members.before_shortening(db, feed)
    private_blocks = []
    if feed == meta.owner(db):
        private_blocks = private_contacts.blocked(db)
        private_contacts.reset(db)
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


def _starts_afresh(first: int, held: Head, keep: int, peer: str | None, as_tail: bool) -> bool:
    """Whether a run of a log replaces what is held, rather than extending it."""
    if keep:
        return first > held.sequence + 1
    if held.sequence == 0:
        return as_tail
    # A tail gives way to the whole log only once a peer is sending that.
    return peer is not None and first == 1 < held.first


def _is_held(db: sqlite3.Connection, record: Record, held: Head) -> bool:
    if record.last == held.sequence:
        return record.id == held.id
    if record.last < held.first:
        return True
    stored = next(reading.in_order(db, record.feed, record.last), None)
    return stored is not None and stored.body == record.body


def _insert(
    db: sqlite3.Connection, row: int, held: Head, keep: int, new: Sequence[Record], now_ms: int
) -> Appended:
    feed = new[0].feed
    is_main = ids.is_main_feed(feed)
    for start in range(0, len(new), ROWS_A_STATEMENT):
        some = new[start : start + ROWS_A_STATEMENT]
        values: list[object] = []
        for _, first, last, digest, _, body, sealed, _ in some:
            prefix = id_prefix(digest) if is_main else None
            values += row, last, last - first + 1, now_ms, int(sealed), prefix, crc32(body), body
        db.execute(_insert_records(len(some)), values)
    attached = () if is_main else attachments.index(db, row, new)
    head = Head(new[-1].last, new[-1].id, held.first)
    _set_head(db, row, head, sum([len(record.body) for record in new]))
    if keep:
        head = _keep_last(db, feed, head, keep)
    indexed = indexes.update(db, row, new if is_main else ())
    return Appended(feed, head, new, now_ms, indexed=indexed, attached=attached)


@cache
def _insert_records(count: int) -> str:
    # A failure undoes the whole transaction, so OR FAIL spares SQLite a journal for the statement.
    return (
        "INSERT OR FAIL INTO records"
        " (feed, sequence, entries, received, sealed, id_prefix, checksum, body) VALUES "
    ) + ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?)"] * count)


def _keep_last(db: sqlite3.Connection, feed: str, held: Head, keep: int) -> Head:
    """Drop the blocks that hold none of the last `keep` entries."""
    if held.messages <= keep:
        return held
    return trimming.drop_front(db, feed, held.sequence - keep + 1, for_good=False)


def _set_head(db: sqlite3.Connection, row: int, head: Head, added_bytes: int) -> None:
    db.execute(
        "UPDATE feeds SET sequence = ?, head = ?, first = ?, bytes = bytes + ? WHERE id = ?",
        (*head, added_bytes, row),
    )


def _feed_row(db: sqlite3.Connection, feed: str) -> tuple[int, Head, int]:
    query = "SELECT id, sequence, head, first, keep FROM feeds WHERE key = ?"
    found = db.execute(query, (feed,)).fetchone()
    if found is None:
        return db.execute("INSERT INTO feeds (key) VALUES (?)", (feed,)).lastrowid or 0, EMPTY, 0
    row, sequence, head_id, first, keep = found
    return row, Head(sequence, head_id, first) if sequence else EMPTY, keep
