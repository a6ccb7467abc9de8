"""`Node`'s methods as plain calls, for code with no event loop.

Ctrl-C cancels the waiting call and leaves the node open. A callback runs in the calling thread, and
a validator in a thread of its own.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import wraps
from itertools import islice
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast

from ebt_node.client.attached import AttachedNode
from ebt_node.client.loop_thread import STEP_ITEMS, Inbox, LoopClosedError, LoopThread
from ebt_node.client.node import Node
from ebt_node.client.read_method import ReadMethod
from ebt_node.errors import StorageError
from ebt_node.node.arguments import FilePath
from ebt_node.node.feeds.publisher import MAX_CONTENTS
from ebt_node.node.pubsub.subscriptions import BUFFER_EVENTS, Subscription, TopicEvent, Validator
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.web.operations.publishing import Content

Params = ParamSpec("Params")
Result = TypeVar("Result")


def _opens_like(
    method: Callable[Concatenate[Node, Params], None],
) -> Callable[[Callable[..., None]], Callable[Concatenate["BlockingNode", Params], None]]:
    """Gives `__init__` the signature of `Node`'s, for editors and for `help`."""
    return wraps(method)


def _blocking(
    method: Callable[Concatenate[Node, Params], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["BlockingNode", Params], Result]:
    """A coroutine of `Node`, as a method that waits for the result."""

    @wraps(method)
    def call(self: "BlockingNode", /, *arguments: Any, **keywords: Any) -> Any:
        return self._call(method.__name__, arguments, keywords)

    return call


def _plain(
    method: Callable[Concatenate[Node, Params], Result],
) -> Callable[Concatenate["BlockingNode", Params], Result]:
    """A method of `Node` that is no coroutine. It too must run on the node's loop."""
    return _blocking(cast(Any, method))


def _iterating(
    method: Callable[Concatenate[Node, Params], AsyncIterator[Result]], step: int = STEP_ITEMS
) -> Callable[Concatenate["BlockingNode", Params], Generator[Result, None, None]]:
    """An async iterator of `Node`, as a plain one. It is read ahead by two steps of items."""

    @wraps(method)
    def iterate(self: "BlockingNode", /, *arguments: Any, **keywords: Any) -> Any:
        return self._iterate(method.__name__, arguments, keywords, step)

    return iterate


class BlockingNode:
    """A `Node`, or an attached one, that runs in a thread of its own and whose methods block.

    Use it as `with BlockingNode(home) as node`, from any number of threads.
    """

    _node: Node | AttachedNode
    # None unless the node is open.
    _loop: LoopThread | None = None

    @_opens_like(Node.__init__)
    def __init__(self, home: FilePath | None, **options: Any) -> None:
        self._node = Node(home, **options)

    @classmethod
    def attach(cls, home: FilePath) -> Self:
        """The same methods, on the `serve` that runs in `home`. Use it with `with`."""
        attached = cls.__new__(cls)
        attached._node = AttachedNode(home)
        return attached

    def __enter__(self) -> Self:
        if self._loop is not None:
            raise StorageError("the node is already open")
        loop = LoopThread()
        try:
            loop.call(loop.stack.enter_async_context(self._node))
        except BaseException:
            loop.close()
            raise
        self._loop = loop
        return self

    def __exit__(self, *_: object) -> None:
        if self._loop is not None:
            try:
                self._loop.close()
            finally:
                self._loop = None

    @property
    def id(self) -> str:
        """This node's feed id."""
        return self._node.id

    @property
    def address(self) -> str:
        """Where SSB peers and other ebt-nodes can dial this node."""
        return self._node.address

    @property
    def ws_address(self) -> str:
        """Where SSB peers and browsers can dial this node by WebSocket."""
        return self._node.ws_address

    @property
    def libp2p_address(self) -> str:
        """The multiaddr at which libp2p peers can dial this node."""
        return self._node.libp2p_address

    publish = _blocking(Node.publish)
    publish_private = _blocking(Node.publish_private)
    append = _blocking(Node.append)
    share = _blocking(Node.share)
    unshare = _blocking(Node.unshare)
    retain = _blocking(Node.retain)
    trim = _blocking(Node.trim)
    follow = _blocking(Node.follow)
    unfollow = _blocking(Node.unfollow)
    block = _blocking(Node.block)
    unblock = _blocking(Node.unblock)
    request = _blocking(Node.request)

    read = cast(
        ReadMethod[Generator[Message, None, None], Generator[Entry, None, None]],
        _iterating(Node.read),
    )
    changes = _iterating(Node.changes)
    private_messages = _iterating(Node.private_messages)
    get = _blocking(Node.get)
    clock = _blocking(Node.clock)
    logs = _blocking(Node.logs)
    names = _blocking(Node.names)
    decrypt = _plain(Node.decrypt)

    connect = _blocking(Node.connect)
    disconnect = _blocking(Node.disconnect)
    peers = _blocking(Node.peers)
    rooms = _blocking(Node.rooms)
    sync = _blocking(Node.sync)
    caught_up = _blocking(Node.caught_up)
    held_by = _blocking(Node.held_by)
    progress = _plain(Node.progress)
    status = _blocking(Node.status)

    broadcast = _blocking(Node.broadcast)
    topics = _blocking(Node.topics)
    rate_peer = _plain(Node.rate_peer)

    create_invite = _blocking(Node.create_invite)
    invites = _blocking(Node.invites)
    revoke_invite = _blocking(Node.revoke_invite)
    use_invite = _blocking(Node.use_invite)
    pubs = _blocking(Node.pubs)
    add_blob = _blocking(Node.add_blob)
    get_blob = _blocking(Node.get_blob)
    read_blob = _iterating(Node.read_blob, step=1)
    remove_blob = _blocking(Node.remove_blob)
    blobs = _blocking(Node.blobs)
    gc_blobs = _blocking(Node.gc_blobs)

    create_token = _blocking(Node.create_token)
    tokens = _blocking(Node.tokens)
    revoke_token = _blocking(Node.revoke_token)

    export_archive = _blocking(Node.export_archive)
    import_archive = _blocking(Node.import_archive)
    explain = _blocking(Node.explain)
    forks = _blocking(Node.forks)
    verify = _blocking(Node.verify)
    backup = _blocking(Node.backup)
    restore = _blocking(Node.restore)
    forget = _blocking(Node.forget)
    move_in = _blocking(Node.move_in)

    def publish_many(
        self, contents: Iterable[Content], *, expect: int | None = None, force: bool = False
    ) -> list[Message]:
        """As `publish`, for all the contents in one commit, or none of them."""
        # A generator runs in the caller's thread, where it may use this node or a database.
        batch = (
            contents if isinstance(contents, dict | str) else [*islice(contents, MAX_CONTENTS + 1)]
        )
        keywords = {"expect": expect, "force": force}
        return cast(list[Message], self._call("publish_many", (batch,), keywords))

    def subscribe(
        self, topic: str, *, validator: Validator | None = None, buffer: int = BUFFER_EVENTS
    ) -> "BlockingSubscription":
        """As `Node.subscribe`, inside a `with` block. A validator runs in a thread of its own."""
        thread = ThreadPoolExecutor(1, "ebt-node-validator")
        if callable(validator):
            validator = _in_thread(thread, validator)
        loop, keywords = self._open_loop(), {"validator": validator, "buffer": buffer}
        return BlockingSubscription(loop, self._call("subscribe", (topic,), keywords), thread)

    def _open_loop(self) -> LoopThread:
        if (loop := self._loop) is None:
            raise StorageError("the node is not open; use it inside `with BlockingNode(...)`")
        return loop

    def _call(self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        inbox = Inbox()
        if self._loop is None and name in ("verify", "restore"):  # They need no open node.
            with closing(LoopThread()) as loop:
                return loop.call(self._start(name, arguments, keywords, inbox), inbox)
        return self._open_loop().call(self._start(name, arguments, keywords, inbox), inbox)

    def _iterate(
        self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any], step: int
    ) -> Generator[Any, None, None]:
        loop, inbox = self._open_loop(), Inbox()
        items = loop.iterate(loop.call(self._start(name, arguments, keywords, inbox)), inbox, step)
        return _ending_quietly(items) if keywords.get("live") else items

    async def _start(
        self, name: str, arguments: tuple[Any, ...], keywords: dict[str, Any], inbox: Inbox
    ) -> Any:
        """Call the wrapped node's method, on its loop. Callbacks go back to the caller's thread."""
        callbacks = {
            keyword: inbox.deferred(value)
            for keyword, value in keywords.items()
            if keyword.startswith("on_") and callable(value)
        }
        result = getattr(self._node, name)(*arguments, **keywords | callbacks)
        return await result if inspect.iscoroutine(result) else result


class BlockingSubscription:
    """Made by `BlockingNode.subscribe`. Enter it with `with`, and read it with `for`."""

    def __init__(
        self, loop: LoopThread, subscription: Subscription, validator_thread: ThreadPoolExecutor
    ) -> None:
        self.topic = subscription.topic
        self._loop = loop
        self._subscription = subscription
        self._validator_thread = validator_thread

    def __enter__(self) -> Self:
        self._loop.call(self._subscription.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(LoopClosedError):
            self._loop.call(self._subscription.__aexit__())
        self._validator_thread.shutdown(wait=False)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TopicEvent:
        with suppress(LoopClosedError, StopAsyncIteration):
            return self._loop.call(self._subscription.__anext__())
        raise StopIteration


def _in_thread(thread: ThreadPoolExecutor, validator: Validator) -> Validator:
    async def validate(event: TopicEvent) -> Any:
        answer = await asyncio.wrap_future(thread.submit(validator, event))
        return await answer if inspect.isawaitable(answer) else answer

    return validate


def _ending_quietly(items: Generator[Result, None, None]) -> Generator[Result, None, None]:
    """A live iterator ends when its node closes."""
    with suppress(LoopClosedError):
        yield from items
