"""Chooses and drops the feeds that do not fit in the disk budget.

The table `shed` lists the dropped feeds that are still wanted, so that they are not fetched again.
"""

import math
import sqlite3
from collections.abc import Mapping
from typing import NamedTuple

from ebt_node.storage.feeds import (
    attachments,
    deletion,
    gaps,
    indexes,
    kept_members,
    reading,
    receipts,
)
from ebt_node.storage.feeds.deletion import Truncated
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.keys import ids

# A dropped feed returns only if it leaves this share of the budget unused, so none comes and goes.
HEADROOM = 0.2


class Evicted(NamedTuple):
    """What one eviction dropped, and what is left."""

    dropped: list[Truncated]
    # Each dropped feed that is wanted, with its priority then.
    priorities: dict[str, int]
    used: int
    only_own_left: bool


def used(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT total(bytes) FROM feeds").fetchone()[0])


def space_for_promises(db: sqlite3.Connection, budget: int, own_id: str) -> float:
    """How many bytes may be promised in all, so that eviction can still keep to the budget."""
    if not budget:
        return math.inf
    query = "SELECT total(bytes) FROM feeds WHERE key >= :own AND key < :own || '~'"
    return float(budget * (1 - HEADROOM) - db.execute(query, {"own": own_id}).fetchone()[0])


def priorities(db: sqlite3.Connection) -> dict[str, int]:
    return dict(db.execute("SELECT feed, priority FROM shed"))


def evict(db: sqlite3.Connection, budget: int, own_id: str, wanted: Mapping[str, int]) -> Evicted:
    """Entries that their readers hold go first, then what nobody wants, then the farthest.

    Among equals, logs go first, then the largest. What this node has signed for never goes.
    """
    dropped = _drop_receipted(db, budget, own_id)
    sizes, protected = reading.sizes(db), _protected(db)
    total = sum(sizes.values())
    # A node that dropped the feed that names its members would hear of no revocation.
    spared = wanted.keys() & kept_members.watched(db)
    others = [feed for feed in sizes if ids.author_of(feed) != own_id and feed not in spared]
    others.sort(
        key=lambda feed: (wanted.get(feed, float("inf")), not ids.is_main_feed(feed), sizes[feed])
    )
    while total > budget and others:
        feed = others.pop()
        if feed not in protected:
            gaps.mark(db, feed, MAX_SEQUENCE)
            if ids.is_main_feed(feed):
                receipts.discard_of_author(db, feed)
            last_kept, size = 0, sizes[feed]
        else:
            last_kept, size = _beyond(db, feed, protected[feed])
            if not size:
                continue
        attachments.release(db, feed, after=last_kept)
        dropped.append(deletion.truncate(db, feed, last_kept))
        total -= size
        if feed in wanted:
            row = feed, wanted[feed], size
            db.execute("INSERT OR REPLACE INTO shed VALUES (?, ?, ?)", row)
    return Evicted(dropped, priorities(db), total, not others)


def readmit(db: sqlite3.Connection, budget: int) -> dict[str, int]:
    """Let the nearest dropped feeds back in while they fit; with no budget, all. Gives the rest."""
    room = budget * (1 - HEADROOM) - used(db)
    for feed, size in db.execute(
        "SELECT feed, bytes FROM shed ORDER BY priority, bytes"
    ).fetchall():
        if not budget or size <= room:
            db.execute("DELETE FROM shed WHERE feed = ?", (feed,))
            room -= size
    return priorities(db)


def _drop_receipted(db: sqlite3.Connection, budget: int, own_id: str) -> list[Truncated]:
    """Trim, for good, what every asked reader holds: of the largest logs, until there is room."""
    total, dropped = used(db), list[Truncated]()
    logs = db.execute(
        "SELECT key, bytes FROM feeds WHERE key IN (SELECT log FROM receipts EXCEPT"
        " SELECT log FROM promises) AND instr(key, ?) != 1 ORDER BY bytes DESC",
        (own_id,),
    )
    for log, size in logs.fetchall() if total > budget else ():
        dropped += deletion.trim(db, {log: first_unreceipted(db, log)})
        total -= size - db.execute("SELECT bytes FROM feeds WHERE key = ?", (log,)).fetchone()[0]
        if total <= budget * (1 - HEADROOM):
            break
    return dropped


def first_unreceipted(db: sqlite3.Connection, log: str) -> int:
    """The first entry that some asked reader has not signed for. That may be this node."""
    head = reading.head(db, log)
    signed = {
        receipt.reader: receipt.last + 1
        for receipt in receipts.highest(db, log)
        if head.first in receipt.entries
        and (receipt.last > head.sequence or receipts.is_on_chain(db, receipt))
    }
    return min((signed.get(reader, 1) for reader in indexes.asked(db, log)), default=1)


def _protected(db: sqlite3.Connection) -> dict[str, int]:
    """The sequence up to which each promised log, and its author's main feed, must stay."""
    found: dict[str, int] = {}
    for log, promise in receipts.promises(db).items():
        author = ids.author_of(log)
        found[log], found[author] = promise.last, max(promise.main_sequence, found.get(author, 0))
    return found


def _beyond(db: sqlite3.Connection, feed: str, sequence: int) -> tuple[int, int]:
    """The first place from that sequence at which the feed may end, and the bytes after it."""
    rows = "FROM records WHERE feed = (SELECT id FROM feeds WHERE key = ?)"
    query = f"SELECT min(sequence) {rows} AND sequence >= ? AND sealed"
    end = db.execute(query, (feed, sequence)).fetchone()[0] or MAX_SEQUENCE
    query = f"SELECT total(length(body)) {rows} AND sequence > ?"
    return end, int(db.execute(query, (feed, end)).fetchone()[0])
