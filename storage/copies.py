"""Whole copies of a store: made while it is in use, and put in its place without loss."""

import itertools
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from ebt_node.storage import database
from ebt_node.storage.auditing import Tick
from ebt_node.storage.drafts import sync_folder

STEP_PAGES = 1024


@contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """An empty file for the owner alone, in a folder that vanishes with all that is left in it."""
    with tempfile.TemporaryDirectory(".part", f".{path.name[:100]}-", path.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch(0o600)
        yield draft


def copy(source: sqlite3.Connection, target: Path, tick: Tick) -> None:
    """One commit of `source`, as a single file with no write-ahead log."""
    with closing(sqlite3.connect(target, isolation_level=None)) as db:
        with database.snapshot(source):
            source.execute("SELECT count(*) FROM sqlite_master").fetchall()  # Takes the snapshot.
            source.backup(
                db, pages=STEP_PAGES, progress=lambda _, left, total: tick(total - left, total)
            )
        db.execute("PRAGMA journal_mode = DELETE")


def put_in_place(draft: Path, path: Path) -> None:
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def swap(draft: Path, store: Path, label: str) -> Path | None:
    """Make `draft` the store, and return where the former one now is. Needs the home's lock.

    A crash in between leaves a secret with no store, which holds publishing.
    """
    former = unused_name(store.parent, label, ".sqlite") if store.exists() else None
    if former is not None:
        store.rename(former)
    for side in ("-wal", "-shm"):
        file = Path(f"{store}{side}")
        if former is not None and side == "-wal" and file.exists():
            file.rename(f"{former}{side}")
        file.unlink(missing_ok=True)
    sync_folder(store.parent)
    put_in_place(draft, store)
    return former


def unused_name(folder: Path, label: str, suffix: str) -> Path:
    stem = f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (folder / f"{stem}{f'-{n}' if n else ''}{suffix}" for n in itertools.count())
    return next(path for path in paths if not path.exists())
