"""Own feeds that must not be signed, since they may be longer elsewhere than here."""

import json
import sqlite3
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

from ebt_node.storage.db import indexes, reading, writing
from ebt_node.storage.keys import ids

_KEY = "holds"


class Hold(StrEnum):
    # Ends once a peer has confirmed the feed's head, and all that may know better have been heard.
    BEHIND = "behind"
    # Only the owner can end these two: another device signs with this key, or has forked the feed.
    ELSEWHERE = "elsewhere"
    FORKED = "forked"


class Held(NamedTuple):
    kind: Hold = Hold.BEHIND
    # The feed is known to have been this long, so no shorter copy confirms anything.
    floor: int = 0
    # Peers that had none of the feed. What they say later may only be an echo of our own copy.
    echoes: tuple[str, ...] = ()
    # A peer has said that it holds some of the feed, and no more than we do.
    confirmed: bool = False
    # The peers that we must hear from, and that have nothing more of it.
    heard: tuple[str, ...] = ()


def load(db: sqlite3.Connection) -> dict[str, Held]:
    stored = json.loads(reading.meta(db, _KEY) or "{}")
    return {feed: _held(*fields) for feed, fields in stored.items()}


def is_readable(db: sqlite3.Connection) -> bool:
    try:
        load(db)
    except (ValueError, TypeError, AttributeError):
        return False
    return True


def save(db: sqlite3.Connection, holds: Mapping[str, Held]) -> None:
    writing.set_meta(db, _KEY, json.dumps(holds))


def place(db: sqlite3.Connection, feed: str, floor: int = 0) -> None:
    holds = load(db)
    held = holds.get(feed, Held())
    save(db, holds | {feed: Held(held.kind, max(floor, held.floor), held.echoes)})


def after_restore(db: sqlite3.Connection, own_id: str) -> None:
    """Hold the own feed and its logs, and trust nothing that peers said before."""
    before = load(db) if is_readable(db) else {}
    own = [own_id, *indexes.stored(db, own_id).logs, *own_heads(db, own_id)]
    kept = {
        feed: Held(held.kind, held.floor, held.echoes)
        for feed, held in before.items()
        if ids.author_of(feed) == own_id
    }
    save(db, dict.fromkeys(own, Held()) | kept)
    db.execute("DELETE FROM peer_clocks")
    db.execute("DELETE FROM forked_peers")


def hold_missing_logs(db: sqlite3.Connection, own_id: str) -> None:
    """A log is announced with its first block, so one that is empty here was begun elsewhere."""
    heads = own_heads(db, own_id)
    if missing := [log for log in indexes.stored(db, own_id).logs if log not in heads]:
        save(db, dict.fromkeys(missing, Held()) | load(db))


def own_heads(db: sqlite3.Connection, own_id: str) -> dict[str, int]:
    """How long the own feed and each own log are."""
    # "0" is the character after the "/" that comes before a log's name.
    query = "SELECT key, CAST(sequence AS INTEGER) FROM feeds WHERE key >= ? AND key < ?"
    rows = db.execute(query, (own_id, own_id + "0"))
    return {feed: sequence for feed, sequence in rows if sequence > 0}


def _held(
    kind: str, floor: int, echoes: Iterable[str], confirmed: bool = False, heard: Iterable[str] = ()
) -> Held:
    return Held(Hold(kind), int(floor), tuple(echoes), bool(confirmed), tuple(heard))
