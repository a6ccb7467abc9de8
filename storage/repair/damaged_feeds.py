"""Removes the damaged ends of feeds, as `fsck` found them. The caller opens the transaction."""

import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from ebt_node.errors import InvalidMessageError
from ebt_node.storage.archive import ndjson
from ebt_node.storage.feeds import deletion, forks, message_ids, publish_locks
from ebt_node.storage.feeds.deletion import Truncated
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids


def truncate(
    db: sqlite3.Connection, last_good: Mapping[str, int], own_id: str | None
) -> list[Truncated]:
    """Keep each feed up to its last good sequence. An own feed that this shortens is held."""
    truncated = [deletion.truncate(db, feed, sequence) for feed, sequence in last_good.items()]
    for one in truncated:
        if ids.author_of(one.feed) == own_id and one.had > one.head.sequence:
            publish_locks.place(db, one.feed, one.had)
    for feed in forks.with_damaged_proof(db):
        forks.discard(db, feed)
    message_ids.reset(db)
    return truncated


def rescue(db: sqlite3.Connection, last_good: Mapping[str, int], file: IO[bytes]) -> int:
    """Write the sound records beyond the damage as an archive. They may be the only copies."""
    count = 0
    for feed, sequence in last_good.items():
        rows = db.execute(
            "SELECT body FROM records WHERE feed = (SELECT id FROM feeds WHERE key = ?)"
            " AND sequence NOT BETWEEN 1 AND ? AND typeof(body) = 'blob' ORDER BY sequence",
            (feed, sequence),
        )
        for (body,) in rows:
            # A block may be vouched for by a later one. The import decides that.
            if format_of(feed).seal_window or format_of(feed).is_signed(body):
                with suppress(InvalidMessageError):
                    file.write(ndjson.archive_line(feed, body, 0))
                    count += 1
    return count
