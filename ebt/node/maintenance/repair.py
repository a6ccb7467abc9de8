"""Takes the damage out of a store's file that no node has open, as a repair or a restore does."""

import sqlite3
from contextlib import closing
from pathlib import Path

from ebt_node.errors import StorageError
from ebt_node.node.home import adopt
from ebt_node.storage.db import copies, database, meta
from ebt_node.storage.feeds import keyring, message_ids, publish_locks, roles, watermark
from ebt_node.storage.files.atomic_write import replacing
from ebt_node.storage.files.home import Home
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import read_secret
from ebt_node.storage.progress import ReportProgress
from ebt_node.storage.repair import damaged_feeds, fsck, salvage
from ebt_node.storage.repair.fsck import Findings


def repair_file(path: Path, home: Home, found: Findings, *, is_copy: bool) -> str | None:
    """Drop what is damaged from a file that no node has open. Returns the archive of `rescued`.

    A copy may lack anything, so all own feeds are held, and old cursors are refused.
    """
    with closing(database.open_writer(path)) as db:
        own_id = read_secret(home.secret).id if home.secret.exists() else meta.owner(db)
        rescued = rescue_only_copies(db, home, own_id, found)
        with database.transaction(db):
            if own_id is not None:
                if is_copy:
                    publish_locks.after_restore(db, own_id)
                adopt(db, home, own_id)
            damaged_feeds.truncate(db, found.last_good, own_id)
            if is_copy:
                meta.renew_store_id(db)
        if own_id is not None and not is_copy:
            heads = publish_locks.own_heads(db, own_id)
            watermark.Watermark(home.watermark, own_id, heads).close()
    return rescued


def salvaged(source: Path, temp: Path, tick: ReportProgress) -> Findings:
    """Fill `temp` from a broken file, and say what is still wrong in it."""
    salvage.rebuild(source, temp, tick)
    with closing(database.open_writer(temp)) as db, database.transaction(db):
        meta.renew_store_id(db)
        message_ids.reset(db)
        keyring.reset_index(db)
        if not publish_locks.is_readable(db):
            publish_locks.save(db, {})
    found = fsck.check_file(temp, tick)
    if found.broken:
        raise StorageError(f"{source} is beyond repair; move it away, and sync or restore a backup")
    return found


def rescue_only_copies(
    db: sqlite3.Connection, home: Home | None, own_id: str | None, found: Findings
) -> str | None:
    """Archive what a repair is about to drop, and no peer may have. Returns the file, if any."""
    only_here = {
        feed: kept
        for feed, kept in found.last_good.items()
        if ids.author_of(feed) == own_id or roles.is_relied_on(db, feed)
    }
    if home is None or not only_here:
        return None
    path = copies.unused_name(home.path, "rescued", ".ndjson")
    with replacing(path, 0o600) as file:
        count = damaged_feeds.rescue(db, only_here, file)
    if not count:
        path.unlink()
    return str(path) if count else None
