"""Chooses and drops the feeds that do not fit in the disk budget.

The table `shed` lists the dropped feeds that are still wanted, so that they are not fetched again.
"""

import sqlite3
from collections.abc import Mapping
from typing import NamedTuple

from ebt_node.storage.feeds import attachments, deletion, gaps, kept_members, reading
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


def priorities(db: sqlite3.Connection) -> dict[str, int]:
    return dict(db.execute("SELECT feed, priority FROM shed"))


def evict(db: sqlite3.Connection, budget: int, own_id: str, wanted: Mapping[str, int]) -> Evicted:
    """What nobody wants goes first, then the farthest. Among equals: logs, then the largest."""
    sizes, dropped = reading.sizes(db), []
    total = sum(sizes.values())
    # A node that dropped the feed that names its members would hear of no revocation.
    spared = wanted.keys() & kept_members.watched(db)
    others = [feed for feed in sizes if ids.author_of(feed) != own_id and feed not in spared]
    others.sort(
        key=lambda feed: (wanted.get(feed, float("inf")), not ids.is_main_feed(feed), sizes[feed])
    )
    while total > budget and others:
        feed = others.pop()
        gaps.mark(db, feed, MAX_SEQUENCE)
        attachments.release(db, feed)
        dropped.append(deletion.truncate(db, feed))
        total -= sizes[feed]
        if feed in wanted:
            row = feed, wanted[feed], sizes[feed]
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
