"""The trims that authors have signed, and which blocks each covers.

A replica that is behind cannot tell whether the log ever reached the sequence that a trim names.
So a trim covers only the blocks that are older than itself, and the first later one cuts it back.
"""

import sqlite3
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ebt_node.storage.feeds import reading, trimming
from ebt_node.storage.formats.logs import LOGS
from ebt_node.storage.formats.records import Record
from ebt_node.storage.formats.trims import Trim
from ebt_node.storage.keys import ids

# Whether this node obeys the signed trims of a log.
Honours = Callable[[sqlite3.Connection, str], bool]

_OF_LOG = "WHERE author = (SELECT id FROM feeds WHERE key = ?) AND name = ?"


class SignedTrim(NamedTuple):
    """A trim, with the timestamp of its message."""

    trim: Trim
    timestamp: float


def index(db: sqlite3.Connection, author: int, signed: Iterable[SignedTrim]) -> None:
    """`author` is the row in `feeds`. A trim that goes less far than an earlier one is void."""
    for (log, before, previous), timestamp in signed:
        db.execute(
            "INSERT INTO signed_trims VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE"
            " SET before = excluded.before, previous = excluded.previous,"
            " timestamp = excluded.timestamp WHERE excluded.before > before",
            (author, ids.split_key(log)[1], before, previous, timestamp),
        )


def of_log(db: sqlite3.Connection, log: str) -> SignedTrim | None:
    query = f"SELECT before, previous, timestamp FROM signed_trims {_OF_LOG}"
    row = db.execute(query, ids.split_key(log)).fetchone()
    return row and SignedTrim(Trim(log, row[0], row[1]), row[2])


def floor(db: sqlite3.Connection, log: str, honours: Honours) -> int:
    """Nothing before this is wanted: it was dropped for good here, or is trimmed everywhere."""
    signed = of_log(db, log)
    everywhere = signed.trim.before if signed and honours(db, log) else 1
    return max(everywhere, trimming.floor(db, log))


def not_yet_applied(db: sqlite3.Connection) -> list[str]:
    """The logs that hold entries from before their trim."""
    rows = db.execute(
        "SELECT log.key FROM signed_trims CROSS JOIN feeds AS main ON main.id = author"
        " CROSS JOIN feeds AS log ON log.key = main.key || '/' || name"
        " WHERE log.first < before AND log.first <= log.sequence"
    )
    return [log for (log,) in rows]


def held_before(db: sqlite3.Connection, signed: SignedTrim, *, only_proved: bool) -> int:
    """The sequence before which the trim covers what is held."""
    log, before, previous = signed.trim
    if before <= reading.head(db, log).first:
        return 1
    is_cut_there = trimming.first_after(db, log, before) == before
    if is_cut_there and trimming.cut_before(db, log, before).id == previous:
        return before  # Our own copy shows that it is sound, whatever the author's clock said.
    return 1 if only_proved else covered(db, signed, reading.in_order(db, log, 0)) + 1


def covered(
    db: sqlite3.Connection, signed: SignedTrim, blocks: Iterable[Record | reading.Stored]
) -> int:
    """The last sequence of the blocks at the start of these that the trim covers, or 0."""
    last = 0
    for block in blocks:
        if block.last >= signed.trim.before:
            break
        if LOGS.timestamp(block.body) >= signed.timestamp:
            cut_back = f"UPDATE signed_trims SET before = ?, previous = NULL {_OF_LOG}"
            db.execute(cut_back, (block.first, *ids.split_key(block.feed)))
            break
        last = block.last
    return last
