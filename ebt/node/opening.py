"""Opens a home: its lock, its store and its identity, made if need be."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from ebt_node.errors import HomeBusyError, StorageError
from ebt_node.storage import holds, reading, watermark, writing
from ebt_node.storage.database import OutdatedStoreError
from ebt_node.storage.home import Home, HomeLock
from ebt_node.storage.identity import Identity, read_secret, write_secret
from ebt_node.storage.store import Store

LOCK_POLL_SECONDS = 0.02
OWNER = "owner"


@dataclass(frozen=True, slots=True)
class Opened:
    identity: Identity
    store: Store
    # The identity was made just now.
    created: bool = False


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
        yield
    finally:
        lock.release()


@asynccontextmanager
async def open_home(
    home: Home | None, *, wait: float = 0, secret: Identity | None = None
) -> AsyncIterator[Opened]:
    """Open for writing; None is a home in memory. `secret` is an identity to restore."""
    async with AsyncExitStack() as stack:
        if home is not None:
            await stack.enter_async_context(locked(home, wait))
            if secret is not None:
                restore_secret(home, secret)
            secret = read_secret(home.secret) if home.secret.exists() else None
        store = await Store.open(home.store if home else None)
        stack.push_async_callback(store.close)
        if secret is not None:
            await store.write(adopt, home, secret.id)
            yield Opened(secret, store)
        else:
            yield Opened(await _create_identity(home, store), store, created=True)


@asynccontextmanager
async def open_home_readonly(home: Home, *, wait: float = 0) -> AsyncIterator[Opened]:
    """Takes no lock, unless the home must first be made or migrated."""
    created = False
    try:
        if not (os.path.exists(home.secret) and os.path.exists(home.store)):
            raise OutdatedStoreError
        store = await Store.open_readonly(home.store)
    except OutdatedStoreError:
        async with open_home(home, wait=wait) as made:
            created = made.created
        store = await Store.open_readonly(home.store)
    try:
        yield Opened(read_secret(home.secret), store, created)
    finally:
        await store.close()


def restore_secret(home: Home, secret: Identity) -> None:
    if not home.secret.exists():
        write_secret(home.secret, secret)
    elif (present := read_secret(home.secret).id) != secret.id:
        raise StorageError(f"the home {home.path} already belongs to {present}; use another home")


async def _create_identity(home: Home | None, store: Store) -> Identity:
    owner = await store.read(reading.meta, OWNER)
    records = await store.read(reading.last_arrival)
    if home is not None and owner is not None and records:
        raise StorageError(
            f"the secret of {owner} is missing from {home.path};"
            " put it back with `ebt-node init --secret FILE`"
        )
    identity = Identity.generate()
    # The store learns of it first: a secret with no store would look restored, and be held.
    await store.write(writing.set_meta, OWNER, identity.id)
    if home is not None:
        write_secret(home.secret, identity)
    return identity


def adopt(db: sqlite3.Connection, home: Home | None, own_id: str) -> None:
    """A store that has not grown up with this key may lack some of what the key has signed."""
    if reading.meta(db, OWNER) != own_id:
        writing.set_meta(db, OWNER, own_id)
        holds.after_restore(db, own_id)
    holds.hold_missing_logs(db, own_id)
    if home is not None:
        watermark.hold_if_below(db, home.watermark, own_id)
