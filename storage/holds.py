"""Own feeds that must not be signed, since they may be longer elsewhere than here."""

import json
import sqlite3
from collections.abc import Mapping
from enum import StrEnum

from ebt_node.storage import reading, writing

_KEY = "holds"


class Hold(StrEnum):
    # Ends once a peer has confirmed the feed's head.
    BEHIND = "behind"
    # Another device signs with this key. Only the owner can end this one.
    ELSEWHERE = "elsewhere"


def load(db: sqlite3.Connection) -> dict[str, Hold]:
    return {feed: Hold(hold) for feed, hold in json.loads(reading.meta(db, _KEY) or "{}").items()}


def save(db: sqlite3.Connection, holds: Mapping[str, Hold]) -> None:
    writing.set_meta(db, _KEY, json.dumps(holds))


def place(db: sqlite3.Connection, feed: str) -> None:
    save(db, {feed: Hold.BEHIND} | load(db))


def after_restore(db: sqlite3.Connection, own_id: str) -> None:
    """Hold the own feed, and trust nothing that peers said before."""
    save(db, {own_id: Hold.BEHIND})
    db.execute("DELETE FROM peer_clocks")
