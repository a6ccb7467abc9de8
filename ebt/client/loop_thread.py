"""An event loop in a thread, which other threads hand work to and wait for."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import AsyncExitStack, aclosing, closing
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, cast

from ebt_node.errors import EbtError, InvalidInputError, StorageError

# An iterator is read ahead in steps of this many items, and by two steps at most. Waking the other
# thread for each item would cost more than the item.
STEP_ITEMS = 32

Result = TypeVar("Result")


class LoopClosedError(StorageError):
    """The loop ended before the work did."""

    def __init__(self) -> None:
        super().__init__("the node is closed; use it inside `with BlockingNode(...)`")


class Inbox:
    """What the loop has for one waiting thread: callbacks to run, items, and then the outcome."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[str, Any]] = SimpleQueue()

    def deferred(self, callback: Callable[..., object]) -> Callable[..., None]:
        """A stand-in that has the waiting thread run `callback`, where it is free to block."""
        return lambda *arguments: self._queue.put(("call", partial(callback, *arguments)))

    def put(self, item: object) -> None:
        self._queue.put(("item", item))

    def until(self, work: "Future[Any]") -> Generator[Any, None, None]:
        """Yields the items. Leaving early, as by Ctrl-C or a failed callback, cancels the work."""
        try:
            work.add_done_callback(lambda _: self._queue.put(("done", None)))
            while (found := self._queue.get())[0] != "done":
                if found[0] == "call":
                    found[1]()
                else:
                    yield found[1]
            if work.cancelled():
                raise LoopClosedError
            work.result()
        finally:
            work.cancel()


class LoopThread:
    """Runs an event loop until `close`. Its methods block, and any other thread may call them."""

    def __init__(self) -> None:
        # What is entered here is left on the loop, before the loop ends.
        self.stack = AsyncExitStack()
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._ended: Future[None] = Future()
        self._lock = threading.Lock()
        self._is_closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="ebt-node-loop", daemon=True)
        self._thread.start()

    def call(self, work: Coroutine[Any, Any, Result], inbox: Inbox | None = None) -> Result:
        future = self._submit(work)
        for _ in (inbox or Inbox()).until(future):
            pass
        return future.result()

    def iterate(self, items: AsyncIterator[Result], inbox: Inbox) -> Generator[Result, None, None]:
        """Nothing runs before the first `next`, or once the iterator is closed or dropped."""
        steps = asyncio.Semaphore(1)

        async def read_ahead() -> None:
            count = 0
            async with aclosing(cast(Any, items)):
                async for item in items:
                    inbox.put(item)
                    if (count := count + 1) % STEP_ITEMS == 0:
                        await steps.acquire()

        with closing(inbox.until(self._submit(read_ahead()))) as arrived:
            for count, item in enumerate(arrived, 1):
                if count % STEP_ITEMS == 0:
                    with self._lock:
                        if not self._is_closed:
                            self._loop.call_soon_threadsafe(steps.release)
                yield item

    def close(self) -> None:
        """Leave `stack`, cancel the work that is left, and wait for the thread."""
        self._check_caller()
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._ended.result()

    def _submit(self, work: Coroutine[Any, Any, Result]) -> "Future[Result]":
        try:
            self._check_caller()
            # Work that reached the loop after its end would never be answered.
            with self._lock:
                if self._is_closed:
                    raise LoopClosedError
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        except EbtError:
            work.close()
            raise

    def _check_caller(self) -> None:
        """Either of these callers would wait for ever."""
        if os.getpid() != self._process:
            raise InvalidInputError("a BlockingNode does not survive a fork; open one in the child")
        if threading.current_thread() is self._thread:
            raise InvalidInputError(
                "a BlockingNode was called from its own thread, as by a log handler; use another"
            )

    def _run(self) -> None:
        async def hold() -> None:
            async with self.stack:
                await self._stop.wait()

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(hold())
            self._ended.set_result(None)
        except BaseException as error:
            self._ended.set_exception(error)
