"""A time of arrival for each message that is later than the one before, and never changes.

SSB's scripts page by that time, so `received` will not do: a whole commit shares it, and a clock
can step back. The table has a row wherever `received` gets ahead, and the arrivals after that row
each add a step. It is brought up to date on demand, so it costs a node without scripts nothing.
"""

import math
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import reading
from ebt_node.storage.feeds.reading import Stored

# In milliseconds. A double holds it exactly until the year 2109, and no record is written in less.
STEP = 2**-11
ROWS_A_COMMIT = 20_000
_STAMPED_TO = "stamped_to"


class Stamped(NamedTuple):
    """A message, with its time in milliseconds since 1970."""

    stamp: float
    stored: Stored


class _Row(NamedTuple):
    arrival: int = 0
    stamp: float = 0

    def stamp_of(self, arrival: int) -> float:
        return self.stamp + (arrival - self.arrival) * STEP


def stamped_to(db: sqlite3.Connection) -> int:
    """The arrival number up to which the table is whole. Ask about no later one."""
    return meta.number(db, _STAMPED_TO)


def catch_up(db: sqlite3.Connection) -> None:
    """Take one step towards the last record."""
    done = stamped_to(db)
    query = "SELECT arrival, received, id_prefix FROM records WHERE arrival > ? ORDER BY 1 LIMIT ?"
    records, row, new = db.execute(query, (done, ROWS_A_COMMIT)).fetchall(), _row_of(db, done), []
    for arrival, received, id_prefix in records:
        if id_prefix is not None and received > row.stamp_of(arrival):
            new.append(row := _Row(arrival, received))
    db.executemany("INSERT INTO stamps VALUES (?, ?)", new)
    is_last = len(records) < ROWS_A_COMMIT
    meta.put(db, _STAMPED_TO, max(done, reading.last_arrival(db)) if is_last else records[-1][0])


def stamped(db: sqlite3.Connection, messages: Iterable[Stored]) -> list[Stamped]:
    return [Stamped(_row_of(db, one.arrival).stamp_of(one.arrival), one) for one in messages]


def first_from(db: sqlite3.Connection, time: float) -> int:
    """The lowest arrival number whose stamp is `time` or later. It may be yet to come."""
    query = "SELECT arrival, stamp FROM stamps WHERE stamp <= ? ORDER BY stamp DESC LIMIT 1"
    row = _Row(*db.execute(query, (time,)).fetchone() or ())
    query = "SELECT min(arrival) FROM stamps WHERE arrival > ?"
    end = db.execute(query, (row.arrival,)).fetchone()[0] or stamped_to(db) + 1
    steps = (time - row.stamp) / STEP
    return end if steps >= end - row.arrival else row.arrival + math.ceil(max(steps, 0))


def _row_of(db: sqlite3.Connection, arrival: int) -> _Row:
    query = "SELECT arrival, stamp FROM stamps WHERE arrival <= ? ORDER BY arrival DESC LIMIT 1"
    return _Row(*db.execute(query, (arrival,)).fetchone() or ())
