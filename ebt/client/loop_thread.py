"""An event loop in a thread, which other threads hand work to and wait for."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, aclosing, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from ebt_node.errors import EbtError, InvalidInputError, StorageError

# An iterator is read ahead in steps of this many items, and by two steps at most. Waking the other
# thread for each item would cost more than the item.
STEP_ITEMS = 32
# Python misses a Ctrl-C that comes just as a wait begins, until the wait ends.
WAKE_SECONDS = 1.0

Result = TypeVar("Result")


class LoopClosedError(StorageError):
    """The loop ended before the work did."""

    def __init__(self) -> None:
        super().__init__("the node is closed; use it inside `with BlockingNode(...)`")


class Inbox:
    """What the loop has for one waiting thread: callbacks to run, items, and last its task."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[bool, Any]] = SimpleQueue()

    def deferred(self, callback: Callable[..., object]) -> Callable[..., None]:
        """A stand-in that has the waiting thread run `callback`, where it is free to block."""
        return lambda *arguments: self._queue.put((True, partial(callback, *arguments)))

    def put(self, item: object) -> None:
        self._queue.put((False, item))

    def get(self) -> Any:
        """The next item, after the callbacks that came before it."""
        while True:
            try:
                is_callback, found = self._queue.get(timeout=WAKE_SECONDS)
            except Empty:
                continue
            if not is_callback:
                return found
            found()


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
        inbox = inbox or Inbox()
        with self._running(work, inbox):
            return cast(Result, _result_of(inbox.get()))

    def iterate(
        self, items: AsyncIterator[Result], inbox: Inbox, step: int = STEP_ITEMS
    ) -> Generator[Result, None, None]:
        """Nothing runs before the first `next`, or once the iterator is closed or dropped."""
        steps = asyncio.Semaphore(1)

        async def read_ahead() -> None:
            sent = 0
            async with aclosing(cast(Any, items)):
                async for item in items:
                    inbox.put(item)
                    if (sent := sent + 1) % step == 0:
                        await steps.acquire()

        with self._running(read_ahead(), inbox):
            taken = 0
            while not isinstance(item := inbox.get(), asyncio.Task):
                if (taken := taken + 1) % step == 0:
                    self._soon(steps.release)
                yield item
            _result_of(item)

    def close(self) -> None:
        """Leave `stack`, cancel the work that is left, and wait for the thread."""
        self._check_caller()
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        self._ended.result()

    @contextmanager
    def _running(self, work: Coroutine[Any, Any, object], inbox: Inbox) -> Iterator[None]:
        """Run `work` as a task. An exception in the block, such as Ctrl-C, cancels it."""
        started: list[asyncio.Task[object]] = []

        def start() -> None:
            started.append(self._loop.create_task(work))
            started[0].add_done_callback(inbox.put)

        def cancel() -> None:
            for task in started:
                task.cancel()
                # Nobody waits for its error, which asyncio would otherwise log.
                task.add_done_callback(lambda done: done.cancelled() or done.exception())

        try:
            self._post(start, work)
            yield
        except BaseException:
            self._soon(cancel)
            raise

    def _post(self, start: Callable[[], None], work: Coroutine[Any, Any, object]) -> None:
        try:
            self._check_caller()
            with self._lock:  # Work that reached the loop after its end would never be answered.
                if self._is_closed:
                    raise LoopClosedError
                self._loop.call_soon_threadsafe(start)
        except EbtError:
            work.close()
            raise

    def _soon(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has ended, and its tasks with it.
            self._loop.call_soon_threadsafe(callback)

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


def _result_of(task: "asyncio.Task[Result]") -> Result:
    if task.cancelled():
        raise LoopClosedError
    return task.result()
