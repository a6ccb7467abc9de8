"""The receipts that a store holds: the highest of each reader, and those that its owner counts.

Entries are deleted on a receipt's word, so each has a checksum, and a damaged one is passed over.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from zlib import crc32

from ebt_node.storage.feeds import reading
from ebt_node.storage.formats import receipts
from ebt_node.storage.formats.receipts import Receipt
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids


class Promise(NamedTuple):
    """What this node has signed for of one log, and so never evicts."""

    first: int
    last: int
    # The author's main feed stays up to here, since it holds the keys and the author's blocks.
    main_sequence: int
    # What all of that took on disk.
    bytes: int


def highest(db: sqlite3.Connection, log: str | None = None) -> list[Receipt]:
    """Those of one log, or all. Their signatures were checked, but not their blocks."""
    query = "SELECT body, checksum FROM receipts"
    rows = db.execute(query) if log is None else db.execute(f"{query} WHERE log = ?", (log,))
    return list(_sound(rows))


def logs_signed_for(db: sqlite3.Connection) -> list[str]:
    return [log for (log,) in db.execute("SELECT DISTINCT log FROM receipts")]


def of_reader(db: sqlite3.Connection, log: str, reader: str) -> Receipt | None:
    return _one(db, "receipts", log, reader)


def put(db: sqlite3.Connection, receipt: Receipt, own_id: str) -> bool:
    """Keep a verified receipt if it is its reader's highest, and say whether it is."""
    if receipt.log.startswith(own_id) and is_on_chain(db, receipt):
        _put(db, "counted_receipts", receipt)
    return _put(db, "receipts", receipt)


def count_waiting(db: sqlite3.Connection, log: str) -> None:
    """Count the receipts of an own log that came before their blocks did."""
    for receipt in highest(db, log):
        if is_on_chain(db, receipt):
            _put(db, "counted_receipts", receipt)


def counted(db: sqlite3.Connection, log: str) -> dict[str, range]:
    """For an own log: the entries that each reader has signed for, on the chain held here."""
    rows = db.execute("SELECT body, checksum FROM counted_receipts WHERE log = ?", (log,))
    return {receipt.reader: receipt.entries for receipt in _sound(rows)}


def counted_of(db: sqlite3.Connection, log: str, reader: str) -> range:
    receipt = _one(db, "counted_receipts", log, reader)
    return receipt.entries if receipt else range(0)


def is_on_chain(db: sqlite3.Connection, receipt: Receipt) -> bool:
    """Whether our copy vouches for its block: as its head, or by naming it in the next block."""
    head = reading.head(db, receipt.log)
    if receipt.last >= head.sequence:
        return (receipt.last, receipt.block) == (head.sequence, head.id)
    try:
        following = next(reading.in_order(db, receipt.log, receipt.last + 1), None)
    except reading.DamagedRecordError:
        return False
    if following is None or following.first != receipt.last + 1:
        return False
    return format_of(receipt.log).parse(following.body).previous == receipt.block


def promised(db: sqlite3.Connection, log: str) -> range | None:
    """The entries of another's log that this node has signed for."""
    promise = promise_of(db, log)
    return promise and range(promise.first, promise.last + 1)


def promise_of(db: sqlite3.Connection, log: str) -> Promise | None:
    query = "SELECT first, last, main_sequence, bytes FROM promises WHERE log = ?"
    row = db.execute(query, (log,)).fetchone()
    return row and Promise(*row)


def logs_owed_by(db: sqlite3.Connection, reader: str) -> list[str]:
    """Those of which this node, the reader, is asked for receipts and holds more than it signed."""
    rows = db.execute(
        "SELECT held.key FROM receipt_asks CROSS JOIN feeds AS main ON main.id = author"
        " CROSS JOIN feeds AS held ON held.key = main.key || '/' || name"
        " LEFT JOIN promises ON log = held.key"
        " WHERE reader = ? AND asked AND held.sequence > coalesce(last, 0)",
        (reader,),
    )
    return [log for (log,) in rows]


def promises(db: sqlite3.Connection) -> dict[str, Promise]:
    rows = db.execute("SELECT log, first, last, main_sequence, bytes FROM promises")
    return {log: Promise(*rest) for log, *rest in rows}


def promised_bytes(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT total(bytes) FROM promises").fetchone()[0])


def promise(db: sqlite3.Connection, log: str, made: Promise) -> None:
    """A promise only grows: it goes on covering all that an earlier one did."""
    db.execute(
        "INSERT INTO promises VALUES (:log, :first, :last, :main_sequence, :bytes, 0)"
        " ON CONFLICT (log) DO UPDATE SET first = min(first, :first), last = max(last, :last),"
        " main_sequence = :main_sequence, bytes = :bytes",
        {"log": log, **made._asdict()},
    )


def overrides_keep(db: sqlite3.Connection, log: str, keep: int) -> bool:
    """Whether the log is promised, and so must be held whole. Notes the window for `status`."""
    query = "UPDATE promises SET overridden_keep = ? WHERE log = ?"
    return db.execute(query, (keep, log)).rowcount > 0


def overridden_keeps(db: sqlite3.Connection) -> list[str]:
    return [log for (log,) in db.execute("SELECT log FROM promises WHERE overridden_keep")]


def uncount_after(db: sqlite3.Connection, log: str, sequence: int) -> None:
    """The log was cut short there, and other entries may take the place of those that went."""
    gone = [(log, reader) for reader, held in counted(db, log).items() if held[-1] > sequence]
    db.executemany("DELETE FROM counted_receipts WHERE log = ? AND reader = ?", gone)


def discard(db: sqlite3.Connection, unasked: Iterable[tuple[str, str]]) -> None:
    """Delete the receipts of these pairs of a log and a reader."""
    pairs = list(unasked)
    for table in ("receipts", "counted_receipts"):
        db.executemany(f"DELETE FROM {table} WHERE log = ? AND reader = ?", pairs)


def discard_carried(db: sqlite3.Connection, own_id: str) -> None:
    """Delete those that are neither by this node nor for it."""
    query = "DELETE FROM receipts WHERE reader != :own AND instr(log, :own) != 1"
    db.execute(query, {"own": own_id})


def discard_of_author(db: sqlite3.Connection, author: str) -> None:
    """Its main feed has gone, and with it the asks."""
    db.execute("DELETE FROM receipts WHERE log > :id AND log < :id || '0'", {"id": author})


def forget(db: sqlite3.Connection, log: str) -> None:
    """The owner has deleted the log, which ends the promise too."""
    if ids.is_main_feed(log):
        discard_of_author(db, log)
    for table in ("receipts", "promises"):
        db.execute(f"DELETE FROM {table} WHERE log = ?", (log,))


def _put(db: sqlite3.Connection, table: str, receipt: Receipt) -> bool:
    key = receipt.log, receipt.reader
    if not receipt.outranks(_one(db, table, *key)):
        return False
    row = *key, crc32(receipt.body), receipt.body
    db.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?, ?)", row)
    return True


def _one(db: sqlite3.Connection, table: str, log: str, reader: str) -> Receipt | None:
    query = f"SELECT body, checksum FROM {table} WHERE log = ? AND reader = ?"
    return next(_sound(db.execute(query, (log, reader)).fetchall()), None)


def _sound(rows: Iterable[tuple[bytes, int]]) -> Iterator[Receipt]:
    return (receipts.parse(body) for body, checksum in rows if reading.is_intact(body, checksum))
