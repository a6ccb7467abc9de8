"""What every command gets: its home, its output, and the node, whether or not `serve` runs."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, aclosing
from functools import cached_property
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from ebt_node.cli import signals
from ebt_node.cli.output import Output, safe
from ebt_node.client.client import Client
from ebt_node.client.connection import is_served
from ebt_node.errors import HomeBusyError, InvalidInputError, NotFoundError, NotServingError
from ebt_node.storage.files.home import Home
from ebt_node.web.operation import AnyOperation, Call, Needs, Operation
from ebt_node.web.operations import reading

if TYPE_CHECKING:  # The node loads only when no `serve` runs, so that other commands start sooner.
    from ebt_node.node.node import Node

TURN_SECONDS = 30
# While it waits for its turn, a command looks this often for a `serve` that has started.
LOOK_SECONDS = 0.1

Params = ParamSpec("Params")
Result = TypeVar("Result")


class App:
    """Runs a command's operations on the home's `serve`, or else on a node of its own."""

    def __init__(self, home: Home, out: Output, options: Mapping[str, Any]) -> None:
        self.home = home
        self.out = out
        # For the `Node` that this command opens if no `serve` is running.
        self.options = dict(options)
        self._runner = asyncio.Runner()
        self._client = Client(home, caps=options.get("caps"), notice=out.note)
        self._stack = AsyncExitStack()
        self._node: Node | None = None
        self._writable = False
        # The node's identity was made for the call that is about to run.
        self._is_new = False
        # Whether all that the command has asked for was to print. None before its first call.
        self.only_prints: bool | None = None

    def call(
        self,
        operation: Operation[Params, Coroutine[Any, Any, Result]],
        /,
        *arguments: Params.args,
        **keywords: Params.kwargs,
    ) -> Result:
        results: list[Result] = []
        self._perform(operation, operation.bind(*arguments, **keywords), results.append)
        return results[0]

    def stream(
        self,
        operation: Operation[Params, AsyncIterator[Result]],
        each: Callable[[Result], object],
        /,
        *arguments: Params.args,
        **keywords: Params.kwargs,
    ) -> None:
        """Call `each` with every item as it comes."""
        self._perform(operation, operation.bind(*arguments, **keywords), each)

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Run it to its end, or until a signal cancels it."""
        return signals.run(self._runner, work)

    def is_served(self) -> bool:
        """Whether `serve` is running on the home."""
        return is_served(self.home)

    def name(self, feed: str) -> str:
        """How people know a feed: by its name and the start of its id, or else by its id."""
        name = None if self.out.as_json else self.names.get(feed)
        return f"{safe(name)} ({feed[:9]})" if name else safe(feed)

    @cached_property
    def names(self) -> dict[str, str]:
        """Fetched on first use, which must not be from within `stream`."""
        return self.call(reading.names)

    def release(self) -> None:
        """Close this command's own node, so that others get their turn. A call opens it again."""
        if self._node is not None:
            self._node, self._writable = None, False
            self.run(self._stack.aclose())

    def close(self) -> None:
        try:
            self.release()
        finally:
            self._client.close()
            self._runner.close()

    def _perform(
        self, operation: AnyOperation, given: dict[str, Any], each: Callable[[Any], object]
    ) -> None:
        prints = operation.needs is Needs.READER or operation.streams
        self.only_prints = prints and self.only_prints is not False
        deadline = time.monotonic() + TURN_SECONDS
        if operation.needs is Needs.SERVER or (
            operation.needs is Needs.WRITER and not self._writable
        ):
            self.release()
        while self._node is None:
            try:
                return self.run(_pass_on(self._client.run(operation, given), each))
            except NotServingError:
                if operation.needs is Needs.SERVER:
                    raise
            try:
                self.run(self._open(writable=operation.needs is Needs.WRITER))
            except HomeBusyError:
                if time.monotonic() >= deadline:
                    raise
        items = operation.run(Call(self._node, self.out.note), given)
        return self._run_once(self._node, _pass_on(items, each))

    async def _open(self, *, writable: bool) -> None:
        from ebt_node.node.node import Node, services_of

        node = Node(
            self.home.path, readonly=not writable, redial=False, wait=LOOK_SECONDS, **self.options
        )
        self._node, self._writable = await self._stack.enter_async_context(node), writable
        self._is_new = services_of(node).opened.created

    def _run_once(self, node: "Node", work: Coroutine[Any, Any, None]) -> None:
        """A command that fails on its arguments leaves no new home behind."""
        from ebt_node.node.node import close

        is_new, self._is_new = self._is_new, False
        try:
            self.run(work)
        except (InvalidInputError, NotFoundError) as error:
            if is_new:
                self.run(close(node, error))
                self.release()
                if isinstance(error, NotFoundError):
                    self.home.check_store()  # That there is no node is the better reason.
            raise
        finally:
            if is_new and self.home.exists():
                self.out.note(f"Made a new identity, {node.id}, in {self.home.path}")


async def _pass_on(items: AsyncGenerator[Any], each: Callable[[Any], object]) -> None:
    async with aclosing(items):
        async for item in items:
            each(item)
