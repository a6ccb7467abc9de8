"""Takes feeds, or their damaged ends, out of a store. The caller opens the transaction."""

import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import IO, NamedTuple

from ebt_node.errors import InvalidMessageError
from ebt_node.storage.archive import ndjson
from ebt_node.storage.db import (
    forks,
    gaps,
    indexes,
    kept_blocks,
    lookup,
    publish_locks,
    reading,
    writing,
)
from ebt_node.storage.db.kept_blocks import KeptBlock
from ebt_node.storage.formats.classic import CLASSIC
from ebt_node.storage.formats.records import MAX_SEQUENCE, Head
from ebt_node.storage.keys import ids

# A checkpoint waits this long for readers, and then leaves the rest to a later one.
_CHECKPOINT_MS = 50
_VACUUM_PAGES = 256


class Cut(NamedTuple):
    feed: str
    # The head's sequence before the cut, and the head after it.
    had: int
    head: Head
    # The follows and blocks that are left.
    edges: dict[str, int]
    kept_blocks: list[KeptBlock]


def cut(db: sqlite3.Connection, feed: str, last_good: int = 0) -> Cut:
    had = reading.head(db, feed).sequence
    head = writing.truncate(db, feed, last_good)
    is_sane = type(had) is int and 0 <= had <= MAX_SEQUENCE
    edges = indexes.stored(db, feed).edges
    return Cut(feed, had if is_sane else 0, head, edges, kept_blocks.load(db, feed))


def mend(db: sqlite3.Connection, cuts: Mapping[str, int], own_id: str | None) -> list[Cut]:
    """Keep each feed up to its last good sequence. An own feed that this shortens is held."""
    made = [cut(db, feed, last_good) for feed, last_good in cuts.items()]
    for one in made:
        if ids.author_of(one.feed) == own_id and one.had > one.head.sequence:
            publish_locks.place(db, one.feed, one.had)
    for feed in forks.unsound(db):
        forks.discard(db, feed)
    lookup.reset(db)
    return made


def rescue(db: sqlite3.Connection, cuts: Mapping[str, int], file: IO[bytes]) -> int:
    """Write the sound records beyond each cut as an archive, since they may be the only copies."""
    count = 0
    for feed, last_good in cuts.items():
        rows = db.execute(
            "SELECT body FROM records WHERE feed = (SELECT id FROM feeds WHERE key = ?)"
            " AND sequence NOT BETWEEN 1 AND ? AND typeof(body) = 'blob' ORDER BY sequence",
            (feed, last_good),
        )
        for (body,) in rows:
            # A block may be vouched for by a later one. The import decides that.
            if ids.is_log(feed) or CLASSIC.is_signed(body):
                with suppress(InvalidMessageError):
                    file.write(ndjson.archive_line(feed, body, 0))
                    count += 1
    return count


def forget(db: sqlite3.Connection, feeds: Iterable[str]) -> list[Cut]:
    made = []
    for feed in feeds:
        made.append(cut(db, feed))
        writing.request(db, [feed], None)
        forks.discard(db, feed)
        gaps.clear(db, feed)
        db.execute("DELETE FROM peer_errors WHERE feed = ?", (feed,))
    lookup.reset(db)
    return made


def renew_id(db: sqlite3.Connection) -> None:
    """Arrival numbers may now be given out twice, so every cursor from before must be refused."""
    db.execute("INSERT OR REPLACE INTO meta VALUES ('store_id', lower(hex(randomblob(8))))")


def release_space(db: sqlite3.Connection) -> bool:
    """Give some free pages back to the file system, outside any transaction. True if that was all.

    A step is small, so that it needs little room and other writes get their turn.
    """
    (patience,) = db.execute("PRAGMA busy_timeout").fetchone()
    (before,) = db.execute("PRAGMA freelist_count").fetchone()
    db.executescript(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
    db.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_MS}")
    try:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        db.execute(f"PRAGMA busy_timeout = {patience}")
    return not 0 < db.execute("PRAGMA freelist_count").fetchone()[0] < before
