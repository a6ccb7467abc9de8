"""Verifies a store, and repairs it: in a running node, or in a home that none can open."""

import hashlib
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ebt_node.errors import StorageError
from ebt_node.node.arguments import OnProgress
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Dropped
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.home import OpenHome, adopt, locked
from ebt_node.node.maintenance import worker
from ebt_node.storage.backup.backup_file import describe_blob
from ebt_node.storage.blobs.blob_files import BlobFolder
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db import copies, database, meta
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import to_the_end
from ebt_node.storage.feeds import deletion, message_ids, publish_locks, watermark
from ebt_node.storage.feeds.publish_locks import Hold
from ebt_node.storage.files.atomic_write import replacing, temp_file_beside
from ebt_node.storage.files.home import Home
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import read_secret
from ebt_node.storage.progress import ReportProgress
from ebt_node.storage.repair import damaged_feeds, fsck, salvage
from ebt_node.storage.repair.fsck import Damage, Findings


@dataclass(frozen=True, slots=True)
class Verification:
    """What a check of the whole store found."""

    # The store is sound now: nothing was found, or all was repaired.
    ok: bool
    # Feeds and logs, and their messages and entries, that were found sound.
    feeds: int
    messages: int
    damage: list[Damage]
    # Where a repair put the damaged file, and the sound own messages that it had to drop.
    set_aside: str | None = None
    rescued: str | None = None
    # Feeds in a format that is not registered, which were left as they are.
    unchecked: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Fsck:
    """Verifies and repairs the store of a running node."""

    opened: OpenHome
    committer: Committer
    guard: ForkGuard
    blobs: BlobStore
    emit: Emit

    async def verify(self, repair: bool, on_progress: OnProgress) -> Verification:
        home, store, own_id = self.opened.home, self.opened.store, self.opened.identity.id
        blobs: list[bytes] = []
        if home is None:
            found = await worker.on_store(store, fsck.check, on_progress)
        else:
            found, blobs = await worker.run(partial(_audit, home), on_progress)
        if not (repair and found.damage):
            return _report(found)
        if found.broken:
            raise StorageError(
                f"{found.damage[0]}; stop the node, then run `ebt-node verify --repair` again"
            )
        for digest in blobs:
            await self.blobs.remove(digest)
        with self.guard.repairing():
            await self.committer.flush()
            rescued = await store.read(_rescue, home, own_id, found)
            truncate = partial(damaged_feeds.truncate, last_good=found.last_good, own_id=own_id)
            await to_the_end(self.committer.submit(truncate, self._on_truncated))
        return Verification(
            True, found.feeds, found.messages, found.damage, None, rescued, found.unchecked
        )

    def _on_truncated(self, feeds: list[deletion.Truncated]) -> None:
        self.emit(Dropped(feeds))
        own = [
            truncated
            for truncated in feeds
            if ids.author_of(truncated.feed) == self.opened.identity.id
        ]
        for truncated in own:
            if truncated.had > truncated.head.sequence:
                self.guard.place(truncated.feed, Hold.BEHIND, truncated.had)
        self.guard.write_mark(truncated.feed for truncated in own)


async def verify_closed(
    home: Home, repair: bool, wait: float, on_progress: ReportProgress | None
) -> Verification:
    home.check_store()
    found, _ = await worker.run(partial(_audit, home), on_progress)
    if not (repair and found.damage):
        return _report(found)
    async with locked(home, wait):
        return await worker.run(partial(_repair, home), on_progress)


def mend_file(path: Path, home: Home, found: Findings, *, is_copy: bool) -> str | None:
    """Drop what is damaged from a file that no node has open. Returns the archive of `rescued`.

    A copy may lack anything, so all own feeds are held, and old cursors are refused.
    """
    with closing(database.open_writer(path)) as db:
        own_id = read_secret(home.secret).id if home.secret.exists() else meta.owner(db)
        rescued = _rescue(db, home, own_id, found)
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
            watermark.write(home.watermark, own_id, heads.get(own_id, 0), sum(heads.values()))
    return rescued


def salvaged(source: Path, draft: Path, tick: ReportProgress) -> Findings:
    """Fill `draft` from a broken file, and say what is still wrong in it."""
    salvage.rebuild(source, draft, tick)
    with closing(database.open_writer(draft)) as db, database.transaction(db):
        meta.renew_store_id(db)
        message_ids.reset(db)
        if not publish_locks.is_readable(db):
            publish_locks.save(db, {})
    found = fsck.check_file(draft, tick)
    if found.broken:
        raise StorageError(f"{source} is beyond repair; move it away, and sync or restore a backup")
    return found


def _audit(home: Home, tick: ReportProgress) -> tuple[Findings, list[bytes]]:
    """What is wrong in the store and the blobs, and the hashes of the damaged blobs."""
    try:
        found = fsck.check_file(home.store, tick)
    except database.OutdatedStoreError:
        with closing(database.open_migrated_copy(home.store)) as db:
            found = fsck.check(db, tick)
    files, damaged = list(BlobFolder(home.blobs).files()), []
    for done, (digest, path) in enumerate(files):
        tick(done, len(files))
        try:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").digest() != digest:
                    damaged.append(digest)
        except FileNotFoundError:
            continue  # It was removed meanwhile.
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}; check the disk") from None
    causes = (f"{describe_blob(digest)} does not match its hash" for digest in damaged)
    found.damage += (Damage(None, None, cause) for cause in causes)
    return found, damaged


def _repair(home: Home, tick: ReportProgress) -> Verification:
    # Checked again, since a writer may have had its turn before we got the lock.
    first, blobs = _audit(home, tick)
    with database.storage_errors(home.store):
        for digest in blobs:
            BlobFolder(home.blobs).remove(digest)
        if not first.broken:
            rescued = mend_file(home.store, home, first, is_copy=False)
            return Verification(
                True, first.feeds, first.messages, first.damage, None, rescued, first.unchecked
            )
        with temp_file_beside(home.store) as draft:
            found = salvaged(home.store, draft, tick)
            rescued = mend_file(draft, home, found, is_copy=True)
            former = copies.swap(draft, home.store, "damaged")
    damage = first.damage + found.damage
    return Verification(
        True, found.feeds, found.messages, damage, str(former), rescued, found.unchecked
    )


def _rescue(
    db: sqlite3.Connection, home: Home | None, own_id: str | None, found: Findings
) -> str | None:
    own = {feed: kept for feed, kept in found.last_good.items() if ids.author_of(feed) == own_id}
    if home is None or not own:
        return None
    path = copies.unused_name(home.path, "rescued", ".ndjson")
    with replacing(path, 0o600) as file:
        count = damaged_feeds.rescue(db, own, file)
    if not count:
        path.unlink()
    return str(path) if count else None


def _report(found: Findings) -> Verification:
    return Verification(
        not found.damage, found.feeds, found.messages, found.damage, unchecked=found.unchecked
    )
