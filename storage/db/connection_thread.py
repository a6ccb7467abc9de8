"""A SQLite connection on a thread of its own, so that the event loop never waits for the disk.

An executor would do, but its futures and locks cost as much as a small commit's statements.
"""

import asyncio
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from ebt_node.storage.db import database

Result = TypeVar("Result")
# Is given the result and None, or None and the error.
Done = Callable[[Any, BaseException | None], object]


class ConnectionThread:
    """Runs functions on one connection, in the order that they were given."""

    def __init__(self, name: object) -> None:
        """`name` stands for the store in errors. Call `connect` first, and `close` last."""
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._db: sqlite3.Connection | None = None
        self._jobs: SimpleQueue[tuple[Callable[[Any], Any], Done] | None] = SimpleQueue()
        # A node that is never closed must not keep its process alive. SQLite survives the cut.
        self._thread = threading.Thread(target=self._serve, name="ebt-node-store", daemon=True)
        self._thread.start()

    def connect(self, connector: Callable[[], sqlite3.Connection]) -> asyncio.Future[None]:
        def connect(_: None) -> None:
            self._db = connector()

        return self.run(connect)

    def start(self, work: Callable[[sqlite3.Connection], Any], done: Done) -> None:
        """`done` is called on the loop, one turn sooner than a future would wake a task."""
        self._jobs.put((work, done))

    def run(self, work: Callable[[Any], Result]) -> asyncio.Future[Result]:
        """The work is done even if the future is cancelled."""
        future = self._loop.create_future()
        self.start(work, partial(settle, future))
        return future

    async def close(self) -> None:
        closed = self.run(lambda db: db and db.close())
        self._jobs.put(None)
        try:
            await closed
        finally:
            self._thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            self._do(*job)
            del job  # It may hold megabytes, and the next may be long in coming.

    def _do(self, work: Callable[[Any], Any], done: Done) -> None:
        result = failure = None
        try:
            result = work(self._db)
        except BaseException as error:
            failure = database.explained(error, self._name)
        with suppress(RuntimeError):  # The loop has been closed, so nobody waits.
            self._loop.call_soon_threadsafe(done, result, failure)


def settle(future: asyncio.Future[Any], result: object, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
