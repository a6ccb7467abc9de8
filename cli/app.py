"""What every command gets: its home, its output, and the node, whether or not `serve` runs."""

import asyncio
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Mapping,
)
from contextlib import AsyncExitStack, aclosing, suppress
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from ebt_node.cli import signals
from ebt_node.cli.names import Names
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
        self._writable = self._has_everything = False
        self._names = Names()
        # Gives the feeds that a stream's item will be shown with. No name can be fetched in `each`.
        self.feeds_shown: Callable[[Any], Iterable[str]] | None = None
        self._is_streaming = False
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
        """Call `each` with every item as it comes. To show names in it, set `feeds_shown`."""
        self._is_streaming = True
        try:
            self._perform(operation, operation.bind(*arguments, **keywords), each)
        finally:
            self._is_streaming = False

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Run it to its end, or until a signal cancels it."""
        return signals.run(self._runner, work)

    def is_served(self) -> bool:
        """Whether `serve` is running on the home."""
        return is_served(self.home)

    def name(self, feed: str) -> str:
        """How people know a feed: by its name and the start of its id, or else by its id."""
        name = None if self.out.as_json else self.bare_name(feed)
        return f"{safe(name)} ({feed[:9]})" if name else safe(feed)

    def bare_name(self, feed: str) -> str | None:
        """The name that a feed gives itself. It is the author's text: escape it to show it."""
        if not self._is_streaming and (asked := self._names.to_ask([feed])) != []:
            self._names.learn(asked, self.call(reading.names, asked))
        return self._names.get(feed)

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
        writable, everything = operation.needs is Needs.WRITER, operation.needs_all_feeds(given)
        if (
            operation.needs is Needs.SERVER
            or (writable and not self._writable)
            or (everything and not self._has_everything)
        ):
            self.release()
        while self._node is None:
            try:
                return self.run(self._pass_on(self._client.run(operation, given), each))
            except NotServingError:
                if operation.needs is Needs.SERVER:
                    raise
            try:
                self.run(self._open(writable=writable, everything=everything))
            except HomeBusyError:
                if time.monotonic() >= deadline:
                    raise
        items = operation.run(Call(self._node, self.out.note), given)
        return self._run_once(self._node, self._pass_on(items, each))

    async def _pass_on(self, items: AsyncGenerator[Any], each: Callable[[Any], object]) -> None:
        feeds_shown = self.feeds_shown if self._is_streaming and not self.out.as_json else None
        async with aclosing(items):
            async for item in items:
                if feeds_shown and (asked := self._names.to_ask(feeds_shown(item))) != []:
                    await self._fetch_names(asked)
                each(item)

    async def _fetch_names(self, feeds: list[str] | None) -> None:
        given = reading.names.bind(feeds)
        if self._node is None:
            answers = self._client.run(reading.names, given)
        else:
            answers = reading.names.run(Call(self._node), given)
        with suppress(NotServingError):  # It is stopping, and the stream will say so.
            async for names in answers:
                self._names.learn(feeds, names)

    async def _open(self, *, writable: bool, everything: bool) -> None:
        from ebt_node.node.node import Node, load_only_own, services_of

        node = Node(
            self.home.path, readonly=not writable, redial=False, wait=LOOK_SECONDS, **self.options
        )
        if not everything:
            load_only_own(node)
        self._node = await self._stack.enter_async_context(node)
        self._writable, self._has_everything = writable, everything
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
