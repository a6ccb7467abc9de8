"""The standing rules by which own logs are trimmed."""

import sqlite3
from dataclasses import dataclass
from typing import NamedTuple

from ebt_node.storage.feeds import reading, receipts, stream_holds, trimming
from ebt_node.storage.formats.registry import format_of

DAY_MS = 86_400_000
# Nothing tells the node when a stream has read on, so a rule that waits for one looks again.
STREAM_WAIT_MS = 10_000


@dataclass(frozen=True, slots=True)
class Rule:
    """An entry is trimmed once all of the conditions that are set allow it."""

    # Each of these feeds has signed a receipt for it.
    until_held_by: list[str]
    # It is not among the last so many.
    entries: int | None
    # It is older than this.
    days: float | None


class Due(NamedTuple):
    """What a rule says of its log at one moment."""

    # Where the log is to start, if that is further on than it does.
    first: int | None
    # When time alone will allow more, in milliseconds since 1970.
    next_ms: float | None = None


def rules(db: sqlite3.Connection) -> dict[str, Rule]:
    rows = db.execute("SELECT log, readers, entries, days FROM retention")
    return {log: Rule(readers.split(), *rest) for log, readers, *rest in rows}


def rule_of(db: sqlite3.Connection, log: str) -> Rule | None:
    query = "SELECT readers, entries, days FROM retention WHERE log = ?"
    row = db.execute(query, (log,)).fetchone()
    return row and Rule(row[0].split(), *row[1:])


def set_rule(db: sqlite3.Connection, log: str, rule: Rule | None) -> None:
    """None keeps every entry."""
    db.execute("DELETE FROM retention WHERE log = ?", (log,))
    if rule is not None:
        row = log, " ".join(rule.until_held_by), rule.entries, rule.days
        db.execute("INSERT INTO retention VALUES (?, ?, ?, ?)", row)


def first_unreceipted(first: int, receipted: range) -> int:
    """Only the front of a log can go, so a receipt that starts after `first` frees nothing."""
    return receipted.stop if first in receipted else first


def due(db: sqlite3.Connection, log: str, now_ms: int) -> Due:
    rule, head = rule_of(db, log), reading.head(db, log)
    if rule is None or not head.messages:
        return Due(None)
    before = head.sequence + 1 - (rule.entries or 0)
    signed = receipts.counted(db, log) if rule.until_held_by else {}
    for reader in rule.until_held_by:
        before = min(before, first_unreceipted(head.first, signed.get(reader, range(0))))
    next_ms = None
    if rule.days is not None:
        for block in reading.in_order(db, log, head.first):
            if block.last >= before:
                break
            if (expires := format_of(log).timestamp(block.body) + rule.days * DAY_MS) > now_ms:
                before, next_ms = block.first, expires
                break
    if (spared := stream_holds.spare_unread(db, log, before)) < before:
        before, next_ms = spared, now_ms + STREAM_WAIT_MS
    first = trimming.first_after(db, log, before)
    if first <= head.first:
        return Due(None, next_ms)
    next(reading.in_order(db, log, first), None)  # The trim needs this block to be sound.
    return Due(first, next_ms)
