"""Calls the operations of `ebt_node.web.operations` on the `serve` that runs in a home."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any, ParamSpec, TypeVar
from urllib.parse import urlencode

import msgpack

from ebt_node.client.connection import Connection
from ebt_node.errors import EbtError, NodeStoppedError, StorageError
from ebt_node.netproto.ssb.address import parse_caps
from ebt_node.storage.encoding import canonical
from ebt_node.storage.files.home import Home
from ebt_node.storage.keys.ids import to_base64
from ebt_node.web import error_codes, home_socket
from ebt_node.web.json_codec import decoder, loads
from ebt_node.web.operation import AnyOperation, Operation

# Each takes a connection, so more wait their turn. The limit is for each operation, so that calls
# which wait for a peer hold up no others.
MAX_CALLS_AT_ONCE = 64
MAX_IDLE_CONNECTIONS = 64

_ENCODER = json.JSONEncoder(allow_nan=False)

Params = ParamSpec("Params")
Result = TypeVar("Result")
Callbacks = Mapping[str, Callable[..., object]]


class Client:
    """Turns a typed call into a request on the home's socket, and the answer into its result.

    Cancelling a call closes its connection, which cancels it in the node too.
    """

    def __init__(
        self, home: Home, *, caps: str | None = None, notice: Callable[[str], object] | None = None
    ) -> None:
        """A node that is not on the network `caps` refuses each call. `notice` gets its remarks."""
        self._home = home
        self._caps = caps
        self._notice = notice
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_CALLS_AT_ONCE)
        )
        self.is_closed = False

    async def call(
        self,
        operation: Operation[Params, Coroutine[Any, Any, Result]],
        /,
        *arguments: Params.args,
        **keywords: Params.kwargs,
    ) -> Result:
        async with self._turns[operation.name]:
            result: Result = await self._call(operation, operation.bind(*arguments, **keywords))
        return result

    def stream(
        self,
        operation: Operation[Params, AsyncIterator[Result]],
        /,
        *arguments: Params.args,
        **keywords: Params.kwargs,
    ) -> AsyncGenerator[Result]:
        return self._events(operation, operation.bind(*arguments, **keywords))

    async def run(self, operation: AnyOperation, given: Mapping[str, Any]) -> AsyncGenerator[Any]:
        """As `Operation.run`, but on the running node."""
        if not operation.streams:
            yield await self._call(operation, given)
            return
        async with aclosing(self._events(operation, given)) as items:
            async for item in items:
                yield item

    def close(self) -> None:
        """Calls that are under way raise StorageError, as they do when a `Node` closes."""
        self.is_closed = True
        for connection in (*self._idle, *self._busy):
            connection.close()
        self._idle.clear()

    async def _call(self, operation: AnyOperation, given: Mapping[str, Any]) -> Any:
        if self._callbacks(operation, given):
            (result,) = [result async for result in self._events(operation, given)]
            return result
        connection = await self._start(operation, given, None)
        try:
            return await self._whole(connection, await self._receive(connection), operation)
        finally:
            self._release(connection)

    async def _events(
        self, operation: AnyOperation, given: Mapping[str, Any]
    ) -> AsyncGenerator[Any]:
        """Calls the callbacks, and yields the results. A stream so sent can end in an error."""
        callbacks = self._callbacks(operation, given)
        connection = await self._start(operation, given, callbacks)
        try:
            body = await self._receive(connection)
            if connection.status != 200:
                yield await self._whole(connection, body, operation)
                return
            events = msgpack.Unpacker(max_buffer_size=home_socket.MAX_BODY_BYTES)
            decode, is_raw = decoder(operation.result), operation.result is bytes
            while body:
                events.feed(body)
                for name, payload in events:
                    if name == home_socket.RESULT:
                        yield payload if is_raw else decode(loads(payload))
                    elif name == home_socket.ERROR:
                        raise error_codes.from_json(loads(payload))
                    else:
                        kinds = operation.callbacks.get(name, [str])
                        arguments = zip(kinds, loads(payload), strict=True)
                        callbacks[name](*[decoder(kind)(form) for kind, form in arguments])
                body = await self._receive(connection)
        finally:
            self._release(connection)

    def _callbacks(self, operation: AnyOperation, given: Mapping[str, Any]) -> Callbacks:
        found = {name: given[name] for name in operation.callbacks if given.get(name) is not None}
        return found if self._notice is None else found | {home_socket.NOTICE: self._notice}

    async def _start(
        self, operation: AnyOperation, given: Mapping[str, Any], callbacks: Callbacks | None
    ) -> Connection:
        """Send the request. Unless `callbacks` is None, it asks for its answer as events."""
        operation.check(given)
        connection = await self._send(self._request(operation, given, callbacks))
        if operation.body is not None and operation.body.is_upload:
            connection.upload(given[operation.body.name])
        return connection

    def _request(
        self, operation: AnyOperation, given: Mapping[str, Any], callbacks: Callbacks | None
    ) -> bytes:
        fields = {name: given[name] for name in operation.parameters if name in given}
        headers, body = {"Host": "localhost"}, b""
        if operation.body is not None and operation.body.is_upload:
            headers["Transfer-Encoding"] = "chunked"
            del fields[operation.body.name]
        elif operation.body is not None:
            body = _json(fields.pop(operation.body.name))
        else:
            body, fields = _json(fields), {}
        if body:
            headers["Content-Length"] = str(len(body))
        if callbacks is not None:
            headers[home_socket.CALLBACKS_HEADER] = " ".join(callbacks)
        if self._caps is not None:
            headers[home_socket.NETWORK_HEADER] = to_base64(parse_caps(self._caps))
        present = {name: value for name, value in fields.items() if value is not None}
        query = "?" + urlencode(present) if present else ""
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        return f"{operation.method} {operation.path}{query} HTTP/1.1\r\n{lines}\r\n".encode() + body

    async def _send(self, request: bytes) -> Connection:
        while True:
            self.check_open()
            was_idle = bool(self._idle)
            connection = self._idle.pop() if was_idle else await Connection.open(self._home)
            self._busy.add(connection)
            try:
                self.check_open()
                await connection.send(request)
                return connection
            except BaseException as error:
                is_cut = isinstance(error, ConnectionError)
                if is_cut and not was_idle:
                    return connection  # The node may have said why before it hung up.
                self._release(connection)
                # The node closed this connection before it had the whole request, so nothing was
                # done, and the request is sent again on another.
                if not is_cut:
                    raise

    async def _receive(self, connection: Connection) -> bytes:
        try:
            return await connection.receive()
        except ConnectionError:
            self.check_open()
            raise NodeStoppedError(error_codes.STOPPED) from None

    async def _whole(self, connection: Connection, start: bytes, operation: AnyOperation) -> Any:
        """The result in the body that begins with `start`. Raises the error, if it holds one."""
        pieces = [start]
        while not connection.is_complete:
            pieces.append(await self._receive(connection))
        return _result(operation, connection.status, b"".join(pieces))

    def _release(self, connection: Connection) -> None:
        self._busy.discard(connection)
        if connection.is_reusable and not self.is_closed and len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle.append(connection)
        else:
            connection.close()

    def check_open(self) -> None:
        if self.is_closed:
            raise StorageError("the node is closed; use it inside `async with Node.attach(...)`")


def _json(value: object) -> bytes:
    try:
        return _ENCODER.encode(value).encode()
    except (TypeError, ValueError, RecursionError):
        return canonical.compact(value)  # It raises the error that the node itself would.


def _result(operation: AnyOperation, status: int, body: bytes) -> Any:
    if status < 300:
        return decoder(operation.result)(loads(body) if body else None)
    failure = EbtError(error_codes.OTHER_VERSION)
    with suppress(ValueError, KeyError):
        failure = error_codes.from_json(loads(body))
    raise failure
