"""Adds a block to an own log, with all that the main feed must say first, in one transaction."""

import sqlite3
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple

from ebt_node.errors import InvalidInputError, PublishRefusedError
from ebt_node.storage.feeds import readers, reading, sharing, signing, writing
from ebt_node.storage.feeds.readers import Announcement, OwnLog
from ebt_node.storage.feeds.reading import Stored
from ebt_node.storage.feeds.signing import Signed
from ebt_node.storage.feeds.writing import Appended, FeedRow
from ebt_node.storage.formats import attachments, encryption, logs, values
from ebt_node.storage.formats.attachments import AttachedFile
from ebt_node.storage.formats.records import EMPTY, Head
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

# How the refusal starts when `expect` does not fit, and so none of the values went in.
MISPLACED = "expected to append at sequence"

_STATE = (
    f"SELECT {readers.IS_BEHIND}, feeds.id, feeds.sequence, head, first, keep, checksum, body,"
    " log NOT NULL, private, epoch"
    " FROM (SELECT 1) LEFT JOIN feeds ON key = ?2 LEFT JOIN own_logs ON log = ?2"
    " LEFT JOIN records ON feed = feeds.id AND records.sequence = feeds.sequence"
)


class Batch(NamedTuple):
    """One call of `append`."""

    name: str
    values: Sequence[object]
    # It counts only for a log's first block.
    public: bool = False
    # The sequence that the first value should get.
    expect: int | None = None
    force: bool = False
    # They are attached to the last value, and their blobs are on disk.
    files: Sequence[AttachedFile] = ()


def append(
    db: sqlite3.Connection, me: Identity, batch: Batch, defaults: Sequence[str], now_ms: int
) -> Signed:
    """`defaults` are the readers of a new log. Gives the last value's block, and its timestamp.

    The block is empty for a retry of an append that has been trimmed since.
    """
    log, new = ids.log_key(me.id, batch.name), batch.values
    row, last, known = _state_of(db, me, log)
    head = row.head if row else EMPTY
    is_new = not head.sequence and sharing.is_new(db, log)
    is_public = batch.public if is_new else sharing.is_public(known, last)
    if batch.public and not is_public:
        raise InvalidInputError(
            f"the log {batch.name!r} is private for good; `share` it, or make a new log public"
        )
    if is_public and not batch.public and not head.sequence:
        raise InvalidInputError(
            f"your feed announces the log {batch.name!r} as public; add --public if anyone may read"
            " it, or append to another"
        )
    if batch.files and any((file.key is None) != is_public for file in batch.files):
        raise PublishRefusedError(f"another append began the log {batch.name!r}; do this one again")
    if batch.expect is not None:
        if batch.expect < head.first:
            return Signed([], [(b"", _time_of_trimmed(db, me, log, batch, head))])
        done, block = _already_appended(db, me, batch, head, batch.expect)
        if block is not None and done == len(new):
            _check_same_files(me, batch, block, batch.expect + done - 1)
            return Signed([], [(block.body, int(logs.LOGS.timestamp(block.body)))])
        new = new[done:]
    if is_new:
        id, outcomes = _begin_log(db, me, log, is_public, defaults, now_ms)
    elif is_public:
        id, outcomes = None, []
    else:
        id, outcomes = _usable_epoch(db, log, known, last, batch.force), []
        if id is None:
            id, outcomes = sharing.begin_epoch(db, me, log, now_ms)
    epoch = None if id is None else encryption.own_epoch(me, batch.name, id)
    first = head.sequence + 1
    record = logs.create_block(
        me,
        batch.name,
        head.id or None,
        first,
        new,
        now_ms,
        epoch,
        blobs=attachments.pieces_of(batch.files) if batch.files else (),
        trailer=attachments.encode(batch.files) if batch.files else b"",
    )
    if batch.expect is not None:
        retry = log, _fingerprint(me, batch), now_ms
        db.execute("INSERT OR REPLACE INTO last_appends VALUES (?, ?, ?)", retry)
    outcomes.append(writing.extend(db, row or writing.feed_row(db, log), [record], now_ms))
    return Signed(outcomes, [(record.body, now_ms)])


def will_be_public(db: sqlite3.Connection, me: Identity, batch: Batch) -> bool:
    """Files are encrypted, or not, in a transaction before the one that appends them."""
    log = ids.log_key(me.id, batch.name)
    readers.catch_up(db, me)
    return batch.public if sharing.is_new(db, log) else sharing.is_log_public(db, log)


def files_in(me: Identity, name: str, block: bytes) -> list[AttachedFile]:
    """Those attached to a block of an own log."""
    return logs.files_in(block, _payload(me, name, block))


def _state_of(
    db: sqlite3.Connection, me: Identity, log: str
) -> tuple[FeedRow | None, bytes | None, OwnLog | None]:
    """A log's row, its last block if that is held, and what the main feed says of it.

    It is one statement, since each costs a twentieth of an append.
    """
    is_behind, row, sequence, id, first, keep, checksum, block, is_known, private, epoch = (
        db.execute(_STATE, (me.id, log)).fetchone()
    )
    if is_behind:
        readers.catch_up(db, me)
        return _state_of(db, me, log)
    if checksum is not None and not reading.is_intact(block, checksum):
        raise reading.DamagedRecordError(log, sequence)
    known = OwnLog.of_row(private, epoch) if is_known else None
    head = Head(sequence, id, first) if sequence else EMPTY
    return None if row is None else FeedRow(row, head, keep), block, known


def _check_same_files(me: Identity, batch: Batch, block: Stored, sequence: int) -> None:
    """A retry's files have new keys, so their contents are compared."""
    held = files_in(me, batch.name, block.body) if sequence == block.last else []
    if [(f.name, f.digest) for f in held] != [(f.name, f.digest) for f in batch.files]:
        raise PublishRefusedError(
            f"sequence {sequence} has that value with other attachments;"
            " read your log to see what is there"
        )


def _payload(me: Identity, name: str, block: bytes) -> bytes:
    envelope = logs.envelope_of(block)
    key = encryption.own_epoch(me, name, envelope.epoch).key if envelope else None
    return logs.payload_of(block, key) or b""


def _begin_log(
    db: sqlite3.Connection,
    me: Identity,
    log: str,
    is_public: bool,
    defaults: Sequence[str],
    now_ms: int,
) -> tuple[bytes | None, list[Appended]]:
    """Announce a log, after the grants that it needs. Gives its first epoch, if it is private."""
    epoch, signed = None, []
    if not is_public:
        signed = sharing.share_by_default(db, me, log, defaults, now_ms)
        epoch = _usable_epoch(db, log, readers.own_log(db, log), None, force=False)
        if epoch is None and readers.count(db, log):
            epoch, granted = sharing.begin_epoch(db, me, log, now_ms)
            signed += granted
        epoch = epoch or encryption.new_epoch_id()
    signed += signing.publish(db, me, [Announcement(log, epoch).content()], now_ms).outcomes
    readers.catch_up(db, me)
    if epoch is not None:
        readers.write_in(db, log, epoch)
    return epoch, signed


def _usable_epoch(
    db: sqlite3.Connection, log: str, known: OwnLog | None, last: bytes | None, force: bool
) -> bytes | None:
    """None if a new one must begin."""
    epoch = known.epoch if known else None
    envelope = logs.envelope_of(last) if last else None
    if last is None or (envelope is not None and envelope.epoch == epoch):
        return epoch
    # If so, the log has come back further than the main feed, whose rest may hold a revocation.
    if not force and envelope is not None and envelope.epoch not in readers.epochs(db, log):
        raise PublishRefusedError(
            f"your log {ids.split_key(log)[1]!r} has a key that your feed does not mention, so your"
            " feed is longer elsewhere; sync with a peer that holds it, or use --force"
        )
    return None


def _already_appended(
    db: sqlite3.Connection, me: Identity, batch: Batch, head: Head, expect: int
) -> tuple[int, Stored | None]:
    """How many of the values are in their place, and the last one's block. The rest must fit."""
    done, block = 0, None
    for value, (packed, stored) in zip(
        batch.values, _held(db, me, batch.name, expect), strict=False
    ):
        if values.pack(value) != packed:
            break
        done, block = done + 1, stored
    if done < len(batch.values) and expect + done != head.sequence + 1:
        raise PublishRefusedError(
            f"{MISPLACED} {expect + done}, but the next is {head.sequence + 1};"
            " read your log to see what is there"
        )
    return done, block


def _time_of_trimmed(
    db: sqlite3.Connection, me: Identity, log: str, batch: Batch, head: Head
) -> int:
    """A rule may trim a block before its writer has learned that it went in."""
    query = "SELECT timestamp FROM last_appends WHERE log = ? AND fingerprint = ?"
    if (row := db.execute(query, (log, _fingerprint(me, batch))).fetchone()) is None:
        raise PublishRefusedError(
            f"sequence {batch.expect} of your log {batch.name!r} was appended and has been trimmed,"
            f" so it cannot be compared; the next is {head.sequence + 1}"
        )
    return int(row[0])


def _fingerprint(me: Identity, batch: Batch) -> bytes:
    """It is keyed, so that whoever has only the store cannot try values against it."""
    files = [[file.name, file.digest] for file in batch.files]
    said = [values.pack([batch.name, batch.expect, len(batch.values), files])]
    said += map(values.pack, batch.values)
    return blake2b(b"".join(said), digest_size=32, key=me.seed, person=b"ebt-node append").digest()


def _held(
    db: sqlite3.Connection, me: Identity, name: str, start: int
) -> Iterator[tuple[bytes, Stored]]:
    """The encoding of each entry of an own log from `start` on, with its block."""
    for stored in reading.in_order(db, ids.log_key(me.id, name), start):
        payload = _payload(me, name, stored.body)
        packed = values.split(payload, stored.last - stored.first + 1)
        yield from ((one, stored) for one in packed[max(0, start - stored.first) :])
