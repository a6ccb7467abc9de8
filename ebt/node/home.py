"""Opens a home: its lock, its store and its identity, made if need be."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from ebt_node.errors import EbtError, HomeBusyError, StorageError
from ebt_node.storage.db import meta
from ebt_node.storage.db.database import OutdatedStoreError
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import message_ids, publish_locks, reading, watermark
from ebt_node.storage.files import atomic_write
from ebt_node.storage.files.home import Home, HomeLock
from ebt_node.storage.keys.identity import Identity, read_secret, write_secret
from ebt_node.storage.network import peers

LOCK_POLL_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class OpenHome:
    """A home with its identity read and its store open."""

    # None for a node in memory.
    home: Home | None
    identity: Identity
    store: Store
    # The identity was made just now.
    created: bool = False

    @property
    def runs_elsewhere(self) -> bool:
        """It is open only for reading, beside a node whose connections cannot be seen from here."""
        return not self.store.writable and self.home is not None and self.home.has_writer()


@asynccontextmanager
async def locked(home: Home, wait: float) -> AsyncIterator[None]:
    """Be the home's one writer, after waiting up to `wait` seconds for another to finish."""
    lock, loop = HomeLock(home), asyncio.get_running_loop()
    deadline = loop.time() + wait
    while True:
        try:
            lock.acquire()
            break
        except HomeBusyError:
            if loop.time() >= deadline:
                raise
            await asyncio.sleep(LOCK_POLL_SECONDS)
    try:
        atomic_write.remove_abandoned(home.path)
        atomic_write.remove_abandoned(home.blobs, "*/*")
        yield
    finally:
        lock.release()


@asynccontextmanager
async def open_home(
    home: Home | None, *, wait: float = 0, secret: Identity | None = None
) -> AsyncIterator[OpenHome]:
    """Open for writing; None is a home in memory. `secret` is an identity to restore.

    If the block fails before anything is stored, a home that was made for it is taken away again.
    """
    is_unused = False

    def unmake() -> None:
        if home is not None and is_unused:
            for file in (home.secret, home.store, home.watermark):
                with suppress(OSError):
                    file.unlink()

    async with AsyncExitStack() as stack:
        is_new = False
        if home is not None:
            await stack.enter_async_context(locked(home, wait))
            stack.callback(unmake)
            if secret is not None:
                restore_secret(home, secret)
            is_new = not (home.exists() or home.blobs.exists())
            secret = read_secret(home.secret) if home.secret.exists() else None
        store = await Store.open(home.store if home else None)
        stack.push_async_callback(store.close)
        if secret is not None:
            await store.write(adopt, home, secret.id)
            yield OpenHome(home, secret, store)
            return
        try:
            yield OpenHome(home, await _create_identity(home, store), store, created=True)
        except EbtError:
            if is_new and home is not None and not home.blobs.exists():
                is_unused = await store.read(_is_unused)
            raise


@asynccontextmanager
async def open_home_readonly(home: Home, *, wait: float = 0) -> AsyncIterator[OpenHome]:
    """Makes no home, and takes no lock unless the store must first be migrated."""
    if not (os.path.exists(home.store) and os.path.exists(home.secret)) and home.has_writer():
        async with locked(home, wait):
            pass  # That writer was making the home.
    home.check_store()
    try:
        store = await Store.open_readonly(home.store)
    except OutdatedStoreError:
        is_migrated = await _migrate(home, wait)
        store = await (Store.open_readonly if is_migrated else Store.open_outdated)(home.store)
    try:
        if not os.path.exists(home.secret):
            raise _missing_secret(home, await store.read(meta.owner))
        yield OpenHome(home, read_secret(home.secret), store)
    finally:
        await store.close()


async def _migrate(home: Home, wait: float) -> bool:
    """False if the home cannot be written, since its disk is read-only or full."""
    try:
        async with locked(home, wait):
            await (await Store.open(home.store)).close()
    except HomeBusyError:
        raise
    except StorageError:
        return False
    return True


async def index_ids_if_free(opened: OpenHome) -> None:
    """For a command that only reads. Or else each `get` would search all that the index lacks."""
    if opened.home is None or not await opened.store.read(message_ids.is_behind):
        return
    with suppress(HomeBusyError, StorageError):
        async with locked(opened.home, wait=0):
            store = await Store.open(opened.home.store)
            try:
                await store.write(message_ids.catch_up)
            finally:
                await store.close()


def restore_secret(home: Home, secret: Identity) -> None:
    if not home.secret.exists():
        write_secret(home.secret, secret)
    elif (present := read_secret(home.secret).id) != secret.id:
        raise StorageError(f"the home {home.path} already belongs to {present}; use another home")


async def _create_identity(home: Home | None, store: Store) -> Identity:
    owner = await store.read(meta.owner)
    records = await store.read(reading.last_arrival)
    is_restored = await store.read(publish_locks.load) != {}
    if home is not None and owner is not None and (records or is_restored):
        raise _missing_secret(home, owner)
    identity = Identity.generate()
    # The store learns of it first: a secret with no store would look restored, and be held.
    await store.write(meta.put, meta.OWNER, identity.id)
    if home is not None:
        write_secret(home.secret, identity)
    return identity


def _is_unused(db: sqlite3.Connection) -> bool:
    return not (reading.last_arrival(db) or peers.known(db))


def _missing_secret(home: Home, owner: str | None) -> StorageError:
    return StorageError(
        f"the secret of {owner or 'this node'} is missing from {home.path};"
        " put it back with `ebt-node init --secret FILE`"
    )


def adopt(db: sqlite3.Connection, home: Home | None, own_id: str) -> None:
    """A store that has not grown up with this key may lack some of what the key has signed."""
    if meta.owner(db) != own_id:
        meta.put(db, meta.OWNER, own_id)
        publish_locks.after_restore(db, own_id)
    publish_locks.hold_missing_logs(db, own_id)
    if home is not None:
        watermark.hold_if_below(db, home.watermark, own_id)
