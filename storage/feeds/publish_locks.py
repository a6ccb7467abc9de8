"""Own feeds that must not be signed, since they may be longer elsewhere than here.

Users know such a lock as a hold. `fork_guard` in the node decides when one is placed and lifted.
"""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import indexes, readers
from ebt_node.storage.keys import ids

# Each lock is a row of `meta`, under this prefix and the feed's key.
_PREFIX = "hold:"
_ALL_ROWS = "FROM meta WHERE key > 'hold:' AND key < 'hold;'"
# Earlier versions kept them all in this one row, which the first change takes apart.
_JOINT_KEY = "holds"


class HoldReason(StrEnum):
    """Why an own feed may not be signed."""

    # Ends once a peer has confirmed the feed's head, and all that may know better have been heard.
    BEHIND = "behind"
    # Only the owner can end these two: another device signs with this key, or has forked the feed.
    ELSEWHERE = "elsewhere"
    FORKED = "forked"


class PublishLock(NamedTuple):
    """The lock on one own feed, and what peers have said so far that could lift it."""

    kind: HoldReason = HoldReason.BEHIND
    # The feed is known to have reached this sequence, so a shorter copy cannot lift the lock.
    floor: int = 0
    # Peers that had none of the feed. What they say later may only be an echo of our own copy.
    echoes: tuple[str, ...] = ()
    # A peer has said that it holds some of the feed, and no more than we do.
    confirmed: bool = False
    # The peers that we must hear from, and that have nothing more of it.
    heard: tuple[str, ...] = ()


def applies_to(feed: str) -> bool:
    """A node signs only main feeds and named logs, so a lock on any other would guard nothing."""
    return ids.is_main_feed(feed) or ids.is_log(feed)


def load(db: sqlite3.Connection) -> dict[str, PublishLock]:
    stored = json.loads(meta.get(db, _JOINT_KEY) or "{}")
    for key, value in db.execute(f"SELECT key, value {_ALL_ROWS}"):
        stored[key.removeprefix(_PREFIX)] = json.loads(value)
    return {feed: _held(*fields) for feed, fields in stored.items()}


def is_readable(db: sqlite3.Connection) -> bool:
    try:
        load(db)
    except (ValueError, TypeError, AttributeError):
        return False
    return True


def save(db: sqlite3.Connection, holds: Mapping[str, PublishLock]) -> None:
    """Replace all locks."""
    meta.delete(db, _JOINT_KEY)
    db.execute(f"DELETE {_ALL_ROWS}")
    update(db, holds)


def update(db: sqlite3.Connection, changes: Mapping[str, PublishLock | None]) -> None:
    """None lifts a lock."""
    _take_apart(db)
    for feed, held in changes.items():
        if held is None:
            meta.delete(db, _PREFIX + feed)
        else:
            meta.put(db, _PREFIX + feed, json.dumps(held))


def place(db: sqlite3.Connection, feed: str, floor: int = 0) -> None:
    if not applies_to(feed):
        return
    _take_apart(db)
    stored = meta.get(db, _PREFIX + feed)
    held = _held(*json.loads(stored)) if stored else PublishLock()
    update(db, {feed: PublishLock(held.kind, max(floor, held.floor), held.echoes)})


def after_restore(db: sqlite3.Connection, own_id: str) -> None:
    """Hold the own feed and its logs, write in no old epoch, and trust nothing that peers said."""
    before = load(db) if is_readable(db) else {}
    own = [own_id, *indexes.logs_of(db, own_id), *filter(applies_to, own_heads(db, own_id))]
    kept = {
        feed: PublishLock(held.kind, held.floor, held.echoes)
        for feed, held in before.items()
        if ids.author_of(feed) == own_id
    }
    save(db, dict.fromkeys(own, PublishLock()) | kept)
    readers.reset(db)
    db.execute("DELETE FROM peer_clocks")
    db.execute("DELETE FROM forked_peers")


def hold_missing_logs(db: sqlite3.Connection, own_id: str) -> None:
    """A log is announced with its first block, so one that is empty here was begun elsewhere."""
    if missing := indexes.empty_logs_of(db, own_id):
        held = load(db)
        update(db, {log: PublishLock() for log in missing if log not in held})


def own_heads(db: sqlite3.Connection, own_id: str) -> dict[str, int]:
    """How long each own feed is, in every format."""
    query = "SELECT key, CAST(sequence AS INTEGER) FROM feeds WHERE key BETWEEN ? AND ?"
    rows = db.execute(query, ids.key_range(own_id))
    return {feed: sequence for feed, sequence in rows if sequence > 0}


def _take_apart(db: sqlite3.Connection) -> None:
    if meta.get(db, _JOINT_KEY) is not None:
        save(db, load(db))


def _held(
    kind: str, floor: int, echoes: Iterable[str], confirmed: bool = False, heard: Iterable[str] = ()
) -> PublishLock:
    return PublishLock(HoldReason(kind), int(floor), tuple(echoes), bool(confirmed), tuple(heard))
