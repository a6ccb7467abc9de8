"""The store as asyncio sees it: a whole query or transaction costs one hop to SQLite's thread."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ebt_node.errors import StorageError
from ebt_node.storage.db import database
from ebt_node.storage.db.connection_thread import ConnectionThread, Done

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


async def to_the_end(work: Awaitable[Result]) -> Result:
    """However often it is cancelled, this raises only once the work is over."""
    future, cancelled = asyncio.ensure_future(work), None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is not None:
        if not future.cancelled():
            future.exception()  # Or asyncio would log it as forgotten.
        raise cancelled
    return future.result()


async def _connect(
    path: Path | None, connector: Callable[[Any], sqlite3.Connection]
) -> ConnectionThread:
    thread = ConnectionThread(path or "in memory")
    try:
        await thread.connect(partial(connector, path))
    except BaseException:
        await to_the_end(thread.close())
        raise
    return thread


class Store:
    """Runs queries and transactions on SQLite's threads, so that the event loop never blocks.

    Reads have a connection of their own, so they never wait for a commit's fsync.
    """

    def __init__(
        self, path: Path | None, reader: ConnectionThread, writer: ConnectionThread | None
    ) -> None:
        self.path = path
        # Gives another thread a connection of its own to the file.
        self.open_reader: Callable[[Path], sqlite3.Connection] = database.open_reader
        self._reader = reader
        self._writer = writer
        self._closed = False

    @classmethod
    async def open(cls, path: Path | None) -> Self:
        """Open for writing; None keeps everything in memory. The caller holds the home's lock."""
        writer = await _connect(path, database.open_writer)
        if path is None:
            return cls(path, writer, writer)
        try:
            return cls(path, await _connect(path, database.open_reader), writer)
        except BaseException:
            await writer.close()
            raise

    @classmethod
    async def open_readonly(cls, path: Path) -> Self:
        return cls(path, await _connect(path, database.open_reader), None)

    @classmethod
    async def open_outdated(cls, path: Path) -> Self:
        """Read a store that cannot be migrated where it is."""
        store = cls(path, await _connect(path, database.open_migrated_copy), None)
        store.open_reader = database.open_migrated_copy
        return store

    @property
    def writable(self) -> bool:
        return self._writer is not None

    async def read(
        self,
        query: Callable[Concatenate[sqlite3.Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run `query` on one consistent state of the store."""

        def work(db: sqlite3.Connection) -> Result:
            with database.snapshot(db):
                return query(db, *args, **kwargs)

        return await self._unless_closed(self._reader).run(work)

    async def write(
        self,
        change: Callable[Concatenate[sqlite3.Connection, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run `change` as one transaction, which is on disk when this returns."""

        def work(db: sqlite3.Connection) -> Result:
            with database.transaction(db):
                return change(db, *args, **kwargs)

        return await self.maintain(work)

    async def maintain(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        """Run `work` on the writer outside any transaction, as VACUUM and checkpoints need."""
        return await self._unless_closed(self._writer).run(work)

    def start(self, work: Callable[[sqlite3.Connection], object], done: Done) -> None:
        """As `maintain`, for the committer, which has no task."""
        self._unless_closed(self._writer).start(work, done)

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        # The writer goes last, since the last connection to close folds the WAL into the file.
        try:
            await self._reader.close()
        finally:
            if self._writer is not None and self._writer is not self._reader:
                await self._writer.close()

    def _unless_closed(self, thread: ConnectionThread | None) -> ConnectionThread:
        if thread is None:
            raise StorageError("this node was opened read-only; open it without `readonly`")
        if self._closed:
            raise StorageError("the node is closed; use it inside `async with Node(...)`")
        return thread
