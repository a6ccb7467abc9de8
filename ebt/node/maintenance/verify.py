"""Verifies a store, and repairs it: in a running node, or in a home that none can open."""

import hashlib
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from ebt_node.errors import StorageError
from ebt_node.node.arguments import OnProgress
from ebt_node.node.events import Emit
from ebt_node.node.feeds.events import Dropped
from ebt_node.node.feeds.fork_guard import ForkGuard
from ebt_node.node.home import OpenHome, locked
from ebt_node.node.maintenance import worker
from ebt_node.node.maintenance.repair import repair_file, rescue_only_copies, salvaged
from ebt_node.storage.backup.backup_file import describe_blob
from ebt_node.storage.blobs.blob_files import BlobFolder
from ebt_node.storage.blobs.blob_store import BlobStore
from ebt_node.storage.db import copies, database
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import to_the_end
from ebt_node.storage.files.atomic_write import temp_file_beside
from ebt_node.storage.files.home import Home
from ebt_node.storage.progress import ReportProgress
from ebt_node.storage.repair import damaged_feeds, fsck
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
    # Where a repair put the damaged file, and what it dropped that no peer may have.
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
            found, blobs = await worker.run(partial(_check_home, home), on_progress)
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
            rescued = await store.read(rescue_only_copies, home, own_id, found)
            truncate = partial(damaged_feeds.truncate, last_good=found.last_good, own_id=own_id)
            await to_the_end(
                self.committer.submit(truncate, lambda feeds: self.emit(Dropped(feeds)))
            )
        return replace(_report(found), ok=True, rescued=rescued)


async def verify_closed(
    home: Home, repair: bool, wait: float, on_progress: ReportProgress | None
) -> Verification:
    home.check_store()
    found, _ = await worker.run(partial(_check_home, home), on_progress)
    if not (repair and found.damage):
        return _report(found)
    async with locked(home, wait):
        return await worker.run(partial(_repair, home), on_progress)


def _check_home(home: Home, tick: ReportProgress) -> tuple[Findings, list[bytes]]:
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
    first, blobs = _check_home(home, tick)
    with database.storage_errors(home.store):
        for digest in blobs:
            BlobFolder(home.blobs).remove(digest)
        if not first.broken:
            rescued = repair_file(home.store, home, first, is_copy=False)
            return replace(_report(first), ok=True, rescued=rescued)
        with temp_file_beside(home.store) as temp:
            found = salvaged(home.store, temp, tick)
            rescued = repair_file(temp, home, found, is_copy=True)
            former = copies.swap(temp, home.store, "damaged")
    damage = first.damage + found.damage
    return replace(_report(found), ok=True, damage=damage, set_aside=str(former), rescued=rescued)


def _report(found: Findings) -> Verification:
    return Verification(
        not found.damage, found.feeds, found.messages, found.damage, unchecked=found.unchecked
    )
