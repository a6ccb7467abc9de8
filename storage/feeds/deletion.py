"""Deletes feeds, or their ends, from a store. The caller opens the transaction."""

import sqlite3
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ebt_node.storage.feeds import (
    attachments,
    forks,
    gaps,
    indexes,
    kept_blocks,
    kept_members,
    message_ids,
    reading,
    receipts,
    trimming,
    writing,
)
from ebt_node.storage.feeds.kept_blocks import KeptBlock
from ebt_node.storage.feeds.kept_members import KeptList
from ebt_node.storage.formats.records import MAX_SEQUENCE, Head


class Truncated(NamedTuple):
    """What is left of a feed after its end, its front or all of it was deleted."""

    feed: str
    # The head's sequence before, and the head after.
    had: int
    head: Head
    # The follows and blocks that its remaining messages make.
    edges: dict[str, int]
    kept_blocks: list[KeptBlock]
    # The log's entries before this went for good.
    floor: int = 1
    kept_list: KeptList | None = None


def truncate(db: sqlite3.Connection, feed: str, last_good: int = 0) -> Truncated:
    """Delete all of a feed after the sequence `last_good`."""
    had = reading.head(db, feed).sequence
    head = writing.truncate(db, feed, last_good)
    is_sane = type(had) is int and 0 <= had <= MAX_SEQUENCE  # The row may be damaged.
    edges = indexes.edges_of(db, feed)
    kept, floor = kept_blocks.load(db, feed), trimming.floor(db, feed)
    kept_list = kept_members.load(db, feed)
    return Truncated(feed, had if is_sane else 0, head, edges, kept, floor, kept_list)


def trim(db: sqlite3.Connection, befores: Mapping[str, int]) -> list[Truncated]:
    """Drop, for good, the blocks of each log that lie before a sequence. Gives those changed."""
    trimmed = []
    for log, before in befores.items():
        if reading.head(db, log) != (head := trimming.drop_front(db, log, before)):
            trimmed.append(Truncated(log, head.sequence, head, {}, [], head.first))
    return trimmed


def forget(db: sqlite3.Connection, feeds: Iterable[str]) -> list[Truncated]:
    """Delete the feeds, with their requests, fork proofs and errors."""
    truncated = []
    for feed in feeds:
        attachments.release(db, feed)
        truncated.append(truncate(db, feed))
        writing.request(db, [feed], None)
        forks.discard(db, feed)
        receipts.forget(db, feed)
        gaps.clear(db, feed)
        gaps.clear_unreachable(db, feed)
        db.execute("DELETE FROM peer_errors WHERE feed = ?", (feed,))
    message_ids.reset(db)
    return truncated
