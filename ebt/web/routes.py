"""Turns an HTTP request into a call of its operation, and the result into the answer."""

import asyncio
import json
import socket
import struct
from contextlib import aclosing
from dataclasses import replace
from functools import cache
from typing import Any

from aiohttp import HttpVersion10, web
from aiohttp.typedefs import Handler

from ebt_node.errors import InvalidInputError
from ebt_node.storage.encoding import canonical
from ebt_node.web import callbacks, home_socket, json_codec, schema
from ebt_node.web.bodies import CALLS, upload
from ebt_node.web.middleware import CALLER
from ebt_node.web.operation import CURSOR_HEADER, WARNING_HEADER, AnyOperation, Call, Page
from ebt_node.web.roles import Role


def handler_of(operation: AnyOperation, *, on_socket: bool = False) -> Handler:
    body = operation.body

    async def handle(request: web.Request) -> web.StreamResponse:
        given = query_arguments(operation, request)
        if body is not None and body.is_upload:
            async with upload(request, operation) as file:
                return await answer(request, given | {body.name: file})
        if body is not None:
            given[body.name] = _json(await request.read())
        elif (on_socket or request.method != "GET") and (text := await request.read()):
            given |= _fields(text)
        return await answer(request, given)

    async def answer(request: web.Request, given: dict[str, Any]) -> web.StreamResponse:
        call = request.app[CALLS][Role.OWNER if on_socket else CALLER.get().role]
        if on_socket and home_socket.CALLBACKS_HEADER in request.headers:
            return await callbacks.answer(operation, call, given, request)
        if operation.streams:
            return await _streamed(operation, call, given, request)
        return _whole(await operation.start(call, given), request, on_socket)

    return handle


def query_arguments(operation: AnyOperation, request: web.Request) -> dict[str, Any]:
    given, query, known = {}, request.query, operation.parameters
    for name in query:
        kind = known[name].kind if name in known else str
        given[name] = schema.from_query(kind, query.getall(name))
    return given


def _fields(body: bytes) -> dict[str, Any]:
    if not isinstance(fields := _json(body), dict):
        raise InvalidInputError("the body must be a JSON object, with a field for each parameter")
    return fields


def _json(body: bytes) -> Any:
    """Whatever the Content-Type says, since curl's default is not JSON."""
    try:
        return canonical.loads_unrounded(body.removeprefix(b"\xef\xbb\xbf"))
    except InvalidInputError as error:
        raise InvalidInputError(f"the body: {error}") from None


def _whole(result: object, request: web.Request, on_socket: bool) -> web.Response:
    if result is None:
        return web.Response(status=204)
    dumps = json_codec.dumps_for_python if on_socket else json_codec.dumps
    response = web.Response(body=dumps(result), content_type="application/json")
    if isinstance(result, Page):
        response.headers.update(_headers_of(result, request))
    return response


def _headers_of(page: Page[Any], request: web.Request) -> dict[str, str]:
    headers = {}
    if page.next is not None:
        headers["Link"] = f'<{request.rel_url.update_query(page.next)}>; rel="next"'
    if page.cursor is not None:
        headers[CURSOR_HEADER] = page.cursor
    if page.warning is not None:
        headers[WARNING_HEADER] = json.dumps(page.warning)  # A log's name may be any text.
    return headers


async def _streamed(
    operation: AnyOperation, call: Call, given: dict[str, Any], request: web.Request
) -> web.StreamResponse:
    """The answer starts with the first item or notice. A failure before it gets its own status."""
    response = web.StreamResponse(headers={"Content-Type": operation.content_type})

    @cache
    def start() -> asyncio.Task[object]:
        _end_with_reset(request, True)
        return asyncio.create_task(response.prepare(request))

    async with aclosing(operation.run(replace(call, notice=lambda _: start()), given)) as items:
        async for item in items:
            await start()
            is_raw = isinstance(item, bytes)
            await response.write(item if is_raw else json_codec.dumps(item) + b"\n")
    if start.cache_info().currsize:
        await start()
        _end_with_reset(request, False)
    return response


def _end_with_reset(request: web.Request, is_on: bool) -> None:
    """HTTP/1.0, which many proxies speak, has no chunks, so a plain close passes for the end."""
    connection = request.get_extra_info("socket")
    if request.version == HttpVersion10 and connection is not None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_on, 0))
