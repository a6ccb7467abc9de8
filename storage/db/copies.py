"""Whole copies of a store: made while it is in use, and put in its place without loss."""

import itertools
import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from ebt_node.storage.db import database
from ebt_node.storage.files.atomic_write import put_in_place, sync_folder
from ebt_node.storage.progress import ReportProgress

STEP_PAGES = 1024


def copy(source: sqlite3.Connection, target: Path, on_progress: ReportProgress) -> None:
    """One commit of `source`, as a single file with no write-ahead log."""
    with closing(sqlite3.connect(target, isolation_level=None)) as db:
        with database.snapshot(source):
            source.execute("SELECT count(*) FROM sqlite_master").fetchall()  # Takes the snapshot.
            source.backup(
                db,
                pages=STEP_PAGES,
                progress=lambda _, left, total: on_progress(total - left, total),
            )
        db.execute("PRAGMA journal_mode = DELETE")


def swap(new: Path, store: Path, label: str) -> Path | None:
    """Make `new` the store, and return where the former one now is. Needs the home's lock.

    At any crash the former store is whole, with its write-ahead log, under one name or the other.
    """
    former = unused_name(store.parent, label, ".sqlite") if store.exists() else None
    wal = Path(f"{store}-wal")
    if former is not None and wal.exists():
        _link_or_move(wal, Path(f"{former}-wal"))
        store.rename(former)
    elif former is not None:
        _link_or_move(store, former)
    sync_folder(store.parent)
    for side in (wal, Path(f"{store}-shm")):
        side.unlink(missing_ok=True)
    sync_folder(store.parent)
    put_in_place(new, store)
    return former


def _link_or_move(file: Path, name: Path) -> None:
    with suppress(OSError):  # Some file systems have no links.
        os.link(file, name)
        return
    file.rename(name)


def unused_name(folder: Path, label: str, suffix: str) -> Path:
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (folder / f"{stem}{f'-{n}' if n else ''}{suffix}" for n in itertools.count())
    return next(path for path in paths if not path.exists())
