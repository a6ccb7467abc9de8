"""The room that the store takes on its disk."""

import sqlite3

# A checkpoint waits this long for readers, and then leaves the rest to a later one.
_CHECKPOINT_MS = 50
VACUUM_PAGES = 256
# Any store has a few free pages, which its next commits use.
_USUAL_FREE_PAGES = 4


def prove_space(db: sqlite3.Connection, size: int) -> None:
    """Write and free this many bytes, which fails if the disk has no room for them."""
    db.execute("INSERT OR REPLACE INTO meta VALUES ('room', zeroblob(?))", (size,))
    db.execute("DELETE FROM meta WHERE key = 'room'")


def has_space_to_release(db: sqlite3.Connection) -> bool:
    return bool(db.execute("PRAGMA freelist_count").fetchone()[0] > _USUAL_FREE_PAGES)


def release_space(db: sqlite3.Connection) -> bool:
    """Give some free pages back to the file system, outside any transaction. True if that was all.

    A step is small, so that it needs little room and other writes get their turn.
    """
    (patience,) = db.execute("PRAGMA busy_timeout").fetchone()
    (before,) = db.execute("PRAGMA freelist_count").fetchone()
    db.executescript(f"PRAGMA incremental_vacuum({VACUUM_PAGES})")
    db.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_MS}")
    try:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        db.execute(f"PRAGMA busy_timeout = {patience}")
    return not 0 < db.execute("PRAGMA freelist_count").fetchone()[0] < before
