"""Copies a whole node but its secret to one file, while it runs."""

import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from ebt_node.config import audience
from ebt_node.config.audience import Audience
from ebt_node.errors import InvalidInputError, InvalidMessageError, StorageError
from ebt_node.node.arguments import OnProgress
from ebt_node.node.home import OpenHome
from ebt_node.node.maintenance import worker
from ebt_node.storage.archive.outputs import Kind, check_output
from ebt_node.storage.backup import backup_file
from ebt_node.storage.backup.backup_file import Label
from ebt_node.storage.blobs.blob_files import BlobFiles
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db import copies, database, meta, schema
from ebt_node.storage.feeds import reading
from ebt_node.storage.files import atomic_write
from ebt_node.storage.progress import ReportProgress


@dataclass(frozen=True, slots=True)
class Backup:
    """A backup that has been written, and what it holds."""

    path: str
    bytes: int
    # Feeds and logs, and their messages and entries.
    feeds: int
    messages: int
    blobs: int


async def backup(
    opened: OpenHome, present: Audience, blob_store: BlobStore, path: Path, on_progress: OnProgress
) -> Backup:
    """`present` is how closed the node is now, which the backup remembers."""
    config, blobs = audience.config_text(opened.home), await blob_store.snapshot()

    def write(source: sqlite3.Connection, tick: ReportProgress) -> Backup:
        check_output(path, may_replace=Kind.BACKUP)
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise InvalidInputError(f"{path} is not a plain file; give the backup a file's name")
        with atomic_write.temp_file_beside(target) as temp:
            copies.copy(source, temp, tick)
            with closing(sqlite3.connect(temp, isolation_level=None)) as db:
                _add_blobs(db, blobs, tick)
                if check_output(path, may_replace=Kind.BACKUP):
                    _take_over(path, db, blobs, opened.identity.id)
                count = _add_label(db, config, present)
                heads = reading.heads(db).values()
            size = temp.stat().st_size
            tick(size, size)  # The last chance to stop.
            atomic_write.put_in_place(temp, target)
        return Backup(str(path), size, len(heads), sum(head.messages for head in heads), count)

    try:
        return await worker.on_store(opened.store, write, on_progress)
    except (OSError, sqlite3.Error) as error:
        if isinstance(error, sqlite3.Error) and database.is_damage(error):
            raise StorageError("the store is damaged; run `ebt-node verify --repair`") from None
        cause = getattr(error, "strerror", error)
        raise StorageError(f"cannot write {path}: {cause}; check the path and the disk") from None


def _add_blobs(db: sqlite3.Connection, blobs: BlobFiles, tick: ReportProgress) -> None:
    database.disable_journal(db)
    if not backup_file.is_sound(db):
        raise sqlite3.DatabaseError
    with database.transaction(db):
        backup_file.add_blobs(db, blobs, tick)


def _add_label(db: sqlite3.Connection, config: str, present: Audience) -> int:
    """Returns how many blobs the backup has."""
    closed = audience.effective(config, audience.overrides(db, config), present)
    allow = None if closed.allow is None else list(closed.allow)
    count = backup_file.count_blobs(db)
    backup_file.set_label(db, Label(count, config, closed.caps, allow, closed.members_of))
    return count


def _take_over(path: Path, new: sqlite3.Connection, blobs: BlobFiles, own_id: str) -> None:
    """Keep the blobs that only the backup at `path` still has, or refuse to replace it."""
    try:
        with closing(database.connect_existing(path)) as old:
            schema.version_of(old, str(path))
            if (owner := meta.owner(old)) != own_id:
                objection = f"is a backup of another identity, {owner}"
            elif (lost := backup_file.only_in(old, new, own_id)) is not None:
                objection = f"holds {lost}, which this node lacks"
            else:
                backup_file.add_lost_blobs(old, new, blobs.removed())
                return
    except (sqlite3.DatabaseError, UnicodeDecodeError, InvalidMessageError, TypeError):
        objection = "is a damaged backup, which may hold what this node lacks"
    raise InvalidInputError(f"{path} {objection}; use another name, or delete it first")
