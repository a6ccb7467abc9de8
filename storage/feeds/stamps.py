"""A time of arrival for each record that no other record shares.

All the records of a commit have one `received`. A reader that goes on after the last time that it
saw would skip the rest of that commit, so each record adds a fraction for its place in it.
"""

import sqlite3
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from ebt_node.storage.feeds.reading import Stored

# In milliseconds. A double holds it exactly until the year 2109, and no record is written in less,
# so the stamps of a long commit end before those of the next begin.
STEP = 2**-11


class Stamped(NamedTuple):
    """A record, with its time in milliseconds since 1970."""

    stamp: float
    stored: Stored


def stamped(db: sqlite3.Connection, records: Iterable[Stored]) -> list[Stamped]:
    firsts: dict[int, int] = {}
    found = []
    for stored in records:
        if stored.received not in firsts:
            firsts[stored.received] = _first_at_same_time(db, stored)
        found.append(
            Stamped(stored.received + (stored.arrival - firsts[stored.received]) * STEP, stored)
        )
    return found


def extent(db: sqlite3.Connection, first: int, last: int) -> tuple[float, float] | None:
    """Two times that enclose the stamps of these arrival numbers. None if no record has one."""
    earliest, latest = db.execute(
        "SELECT min(received), max(received) FROM records WHERE arrival BETWEEN ? AND ?",
        (first, last),
    ).fetchone()
    return None if earliest is None else (earliest, latest + last * STEP)


def _first_at_same_time(db: sqlite3.Connection, stored: Stored) -> int:
    """The arrival number at which the unbroken row of records with this one's time begins."""

    def first_from(arrival: int) -> tuple[int, int]:
        query = "SELECT arrival, received FROM records WHERE arrival >= ? ORDER BY arrival LIMIT 1"
        first, received = db.execute(query, (arrival,)).fetchone()
        return first, received

    def is_within(arrival: int) -> bool:
        return first_from(arrival)[1] == stored.received

    reach = 1
    while reach < stored.arrival and is_within(stored.arrival - reach):
        reach *= 2
    unsure = range(stored.arrival - reach + 1, stored.arrival - reach // 2)
    return first_from(unsure.start + bisect_left(unsure, True, key=is_within))[0]
