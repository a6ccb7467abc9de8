"""Notices a write-ahead log that grows because a reader never ends its transaction."""

import sqlite3
from pathlib import Path

# More than the commits of a first sync leave unfolded while the node's own readers are at work.
PINNED_BYTES = 8 << 20


def size_of(store: Path) -> int:
    try:
        return Path(f"{store}-wal").stat().st_size
    except FileNotFoundError:
        return 0


def is_pinned(db: sqlite3.Connection) -> bool:
    """Fold in what can be, and say whether much is left. Call it outside any transaction."""
    _, frames, folded = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
    (page_bytes,) = db.execute("PRAGMA page_size").fetchone()
    return bool((frames - folded) * page_bytes >= PINNED_BYTES)
