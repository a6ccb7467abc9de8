"""A backup: a copy of the store's file, with a table of blobs and a label added to it."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ebt_node.errors import StorageError
from ebt_node.storage.blobs.blob_files import BlobFiles, Hold
from ebt_node.storage.db import database, meta
from ebt_node.storage.feeds import attachments, indexes, publish_locks, reading
from ebt_node.storage.keys import ids
from ebt_node.storage.progress import ReportProgress

_LABEL = "backup"
# What the column `carried` holds.
_CODES = {Hold.ADDED: 0, Hold.CARRIED: 1, Hold.COLLECTABLE: 2}
_HOLDS = {code: hold for hold, code in _CODES.items()}


class Label(NamedTuple):
    """What a backup says beyond its store. A bare store, or a backup of 0.1, has none."""

    blobs: int
    # The text of the home's `config.toml`.
    config: str
    # The node's network, allow list and members, wherever those were set.
    caps: str
    allow: list[str] | None
    members_of: str | None = None


class Blob(NamedTuple):
    """A blob as a backup holds it."""

    digest: bytes
    data: bytes
    hold: Hold


def add_blobs(db: sqlite3.Connection, blobs: BlobFiles, on_progress: ReportProgress) -> None:
    """Copy the blobs into a table of the backup, with only one in memory at a time."""
    db.execute("DROP TABLE IF EXISTS backup_blobs")  # The store may be a backup, copied by hand.
    db.execute(
        "CREATE TABLE backup_blobs"
        " (hash BLOB NOT NULL UNIQUE, carried INTEGER NOT NULL, data BLOB NOT NULL)"
    )
    digests, holds = sorted(blobs.sizes()), blobs.holds()
    for done, digest in enumerate(digests):
        on_progress(done, len(digests))
        if (data := blobs.read(digest, 0, -1)) is None:
            continue  # It was removed meanwhile.
        if hashlib.sha256(data).digest() != digest:
            raise StorageError(
                f"{describe_blob(digest)} is damaged; run `ebt-node verify --repair`"
            )
        code = _CODES[holds.get(digest, Hold.ADDED)]
        db.execute("INSERT INTO backup_blobs VALUES (?, ?, ?)", (digest, code, data))


def add_lost_blobs(old: sqlite3.Connection, new: sqlite3.Connection, removed: set[bytes]) -> None:
    """Copy over the blobs that the node has lost since an older backup, as to damage."""
    for digest in _blobs_only_in(old, new):
        query = "SELECT carried, data FROM backup_blobs WHERE hash = ?"
        code, data = old.execute(query, (digest,)).fetchone()
        if digest not in removed and hashlib.sha256(data).digest() == digest:
            new.execute("INSERT INTO backup_blobs VALUES (?, ?, ?)", (digest, code, data))


def count_blobs(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT count(*) FROM backup_blobs").fetchone()[0])


def sound_blobs(db: sqlite3.Connection, count: int, on_progress: ReportProgress) -> Iterator[Blob]:
    """Each blob that can be read and matches its hash."""
    for row in range(1, count + 1):
        on_progress(row - 1, count)
        found = None
        with suppress(sqlite3.DatabaseError, UnicodeDecodeError):
            query = "SELECT hash, data, carried FROM backup_blobs WHERE rowid = ?"
            found = db.execute(query, (row,)).fetchone()
        if found and type(found[1]) is bytes and hashlib.sha256(found[1]).digest() == found[0]:
            yield Blob(found[0], found[1], _HOLDS.get(found[2], Hold.ADDED))


def describe_blob(digest: bytes) -> str:
    return f"the blob &{ids.to_base64(digest)}.sha256"


def set_label(db: sqlite3.Connection, label: Label) -> None:
    meta.put(db, _LABEL, json.dumps(label))


def take_label(db: sqlite3.Connection) -> Label | None:
    """Read the label and remove it. Raises ValueError if it is damaged."""
    text = meta.get(db, _LABEL)
    meta.delete(db, _LABEL)
    match None if text is None else json.loads(str(text)):
        case None:
            return None
        case [int(blobs), str(config), str(caps), list() | None as allow, *rest] if blobs < 1 << 24:
            return Label(blobs, config, caps, allow, *rest[:1])  # Version 0.2 had no `members_of`.
    raise ValueError("not a label")


def drop_blobs(db: sqlite3.Connection) -> None:
    database.disable_journal(db)
    db.executescript("DROP TABLE IF EXISTS backup_blobs; PRAGMA incremental_vacuum")


def is_sound(db: sqlite3.Connection) -> bool:
    """Whether the file and each record's checksum are. No signature is checked."""
    if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
        return False
    return all(reading.is_intact(*row) for row in db.execute("SELECT body, checksum FROM records"))


def only_in(old: sqlite3.Connection, new: sqlite3.Connection, owner: str) -> str | None:
    """Names something that would be lost if one backup of `owner` replaced the other.

    What a store has dropped of others since its own last backup, it dropped on purpose.
    """
    is_same_store = meta.store_id(old) == meta.store_id(new)
    query = "SELECT key, sequence FROM feeds WHERE sequence > 0"
    heads, own = dict(new.execute(query)), publish_locks.own_heads(old, owner)
    for feed, sequence in own.items():
        if _body_at(new, feed, sequence) != _body_at(old, feed, sequence):
            return f"message {sequence} of {feed}"
    if is_same_store:
        return None
    for feed, sequence in old.execute(query).fetchall():
        if heads.get(feed, 0) < sequence:
            return f"message {sequence} of {feed}"
    return next(map(describe_blob, _blobs_only_in(old, new)), None)


def _blobs_only_in(old: sqlite3.Connection, new: sqlite3.Connection) -> list[bytes]:
    """Only those count that were added by hand, or that the new store still names."""
    if not old.execute("SELECT 1 FROM sqlite_master WHERE name = 'backup_blobs'").fetchone():
        return []
    held = {digest for (digest,) in new.execute("SELECT hash FROM backup_blobs")}
    return [
        digest
        for digest, code in old.execute("SELECT hash, carried FROM backup_blobs")
        if digest not in held
        and (not code or attachments.is_attached(new, digest) or indexes.is_blob_named(new, digest))
    ]


def _body_at(db: sqlite3.Connection, feed: str, sequence: int) -> bytes | None:
    query = (
        "SELECT body FROM records JOIN feeds ON id = feed WHERE key = ? AND records.sequence = ?"
    )
    row = db.execute(query, (feed, sequence)).fetchone()
    return row[0] if row else None
