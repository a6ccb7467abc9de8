"""The cursors of `changes`, which name a place in the order that records arrived."""

import re
import sqlite3
from typing import NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.storage.db import meta
from ebt_node.storage.feeds import gaps, reading

# An entry that a grant has opened has the grant's arrival number, and this plus its own sequence.
AFTER_GRANT = 10**16
# The sequence after everything with one arrival number.
END = 10**17 - 1
# Wherever a cursor is taken, this stands for the place before all that is held.
START = "start"

_CURSOR = re.compile(r"([0-9a-f]{16})-([0-9]{1,16})-([0-9]{1,17})(?:-([0-9]{1,16}))?")


class Position(NamedTuple):
    """What a cursor stands for."""

    store_id: str
    arrival: int
    sequence: int
    # The gaps up to this number were there before the reader began, so it lost nothing by them.
    known_gaps: int

    @property
    def place(self) -> tuple[int, int]:
        return self.arrival, self.sequence

    def at(self, arrival: int, sequence: int) -> str:
        """The same reader's cursor at another place."""
        cursor = f"{self.store_id}-{arrival}-{sequence}"
        return f"{cursor}-{self.known_gaps}" if self.known_gaps else cursor


def latest(db: sqlite3.Connection) -> Position:
    """The place after all that has arrived."""
    store_id, arrival = meta.store_id(db), reading.last_arrival(db)
    return Position(store_id, arrival, END, gaps.latest(db))


def is_start(cursor: object) -> bool:
    return cursor is None or (isinstance(cursor, str) and cursor.strip() == START)


def parse(cursor: object, now: Position) -> Position:
    if is_start(cursor):
        return now._replace(arrival=0, sequence=0)
    match = _CURSOR.fullmatch(cursor.strip()) if isinstance(cursor, str) else None
    if match is None:
        raise InvalidInputError("that is not a cursor; pass `start`, or one that `changes` gave")
    if match[1] != now.store_id or int(match[2]) > now.arrival:
        raise InvalidInputError(
            "the cursor is from another store, or from before a restore; start again without it"
        )
    return Position(match[1], int(match[2]), int(match[3]), int(match[4] or 0))
