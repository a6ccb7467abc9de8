"""The store as asyncio sees it: a whole query or transaction costs one hop to SQLite's thread."""

import asyncio
import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

import aiosqlite

from ebt_node.errors import StorageError
from ebt_node.storage import database

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Connection(aiosqlite.Connection):
    @classmethod
    async def open(cls, connector: Callable[[], sqlite3.Connection]) -> "_Connection":
        connection = cls(connector, iter_chunk_size=64)
        try:
            await connection
        except BaseException:
            # Its thread reports to the loop once more as it stops, and dies loudly if that is gone.
            await asyncio.to_thread(connection._thread.join)
            raise
        return connection

    async def run(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        result: Result = await self._execute(work, self._conn)  # type: ignore[no-untyped-call]
        return result


class Store:
    """Reads have a connection of their own, so they never wait for a commit's fsync."""

    def __init__(self, path: Path | None, reader: _Connection, writer: _Connection | None) -> None:
        self.path = path
        self._reader = reader
        self._writer = writer
        self._closed = False

    @classmethod
    async def open(cls, path: Path | None) -> Self:
        """Open for writing; None keeps everything in memory. The caller holds the home's lock."""
        writer = await _Connection.open(partial(database.open_writer, path))
        if path is None:
            return cls(path, writer, writer)
        try:
            return cls(path, await _Connection.open(partial(database.open_reader, path)), writer)
        except BaseException:
            await writer.close()
            raise

    @classmethod
    async def open_readonly(cls, path: Path) -> Self:
        return cls(path, await _Connection.open(partial(database.open_reader, path)), None)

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

        return await self._run(self._reader, work)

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
        if self._writer is None:
            raise StorageError("this node was opened read-only; open it without `readonly`")
        return await self._run(self._writer, work)

    async def close(self) -> None:
        self._closed = True
        # The writer goes last, since the last connection to close folds the WAL into the file.
        await self._reader.close()
        if self._writer is not None and self._writer is not self._reader:
            await self._writer.close()

    async def _run(
        self, connection: _Connection, work: Callable[[sqlite3.Connection], Result]
    ) -> Result:
        if self._closed:
            raise StorageError("the node is closed; use it inside `async with Node(...)`")
        with database.explained(self.path or "in memory"):
            return await connection.run(work)
