"""Runs an operation for a command at the other end of the home's socket. See `wire`."""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing
from typing import Any

from aiohttp import web

from ebt_node.errors import EbtError, InvalidInputError, NotFoundError
from ebt_node.netproto.ssb.address import parse_caps
from ebt_node.node.api.base import parts_of
from ebt_node.node.waiting import Signal, log
from ebt_node.web import wire
from ebt_node.web.bodies import ACCESS, CUT_SHORT, NODE, upload
from ebt_node.web.operation import Call
from ebt_node.web.operations import every_operation

# The operation pauses while this much is unsent. Notices cannot wait, so past more they are lost.
WINDOW_BYTES = 256 << 10
MAX_UNSENT_BYTES = 32 << 20


async def relay(request: web.Request) -> web.StreamResponse:
    frames, response = _Frames(), web.StreamResponse()
    await response.prepare(request)
    running = asyncio.create_task(_run(request, frames))
    try:
        while chunk := await frames.take():
            await response.write(chunk)
    finally:
        running.cancel()
        await asyncio.wait([running])
    return response


class _Frames:
    def __init__(self) -> None:
        self._unsent = bytearray()
        self._changed = Signal()
        self._ended = False

    def put(self, mark: bytes, value: object, after: bytes = b"") -> None:
        if mark not in (wire.NOTICE, wire.PROGRESS) or len(self._unsent) < MAX_UNSENT_BYTES:
            self._unsent += b"%b%b\n%b" % (mark, wire.dumps(value), after)
        self._ended = self._ended or mark in (wire.END, wire.FAILURE)
        self._changed.notify()

    async def room(self) -> None:
        await self._changed.until(lambda: len(self._unsent) < WINDOW_BYTES)

    async def take(self) -> bytes:
        """All that is unsent. It is empty only at the end."""
        await self._changed.until(lambda: self._unsent or self._ended)
        chunk = bytes(self._unsent)
        self._unsent.clear()
        self._changed.notify()
        return chunk


async def _run(request: web.Request, frames: _Frames) -> None:
    try:
        await _produce(request, frames)
        frames.put(wire.END, None)
    except EbtError as error:
        frames.put(wire.FAILURE, wire.error_form(wire.failure(error)[1], str(error)))
    except (ConnectionError, asyncio.IncompleteReadError):
        frames.put(wire.FAILURE, wire.error_form("invalid_input", CUT_SHORT))
    except Exception:
        log.exception("a command failed")
        frames.put(wire.FAILURE, wire.error_form("internal", "the node failed; see its log"))


async def _produce(request: web.Request, frames: _Frames) -> None:
    given = await _arguments(request)
    operation = every_operation().get(request.match_info["name"])
    if operation is None:
        raise NotFoundError("the running node is of another version; restart `ebt-node serve`")
    call = Call(
        request.app[NODE],
        lambda done, total: frames.put(wire.PROGRESS, [done, total]),
        lambda text: frames.put(wire.NOTICE, text),
        request.app[ACCESS],
    )
    async with AsyncExitStack() as stack:
        if operation.body is not None and operation.body.is_upload:
            given[operation.body.name] = await stack.enter_async_context(upload(request, operation))
        async for item in await stack.enter_async_context(aclosing(operation.run(call, given))):
            if isinstance(item, bytes):
                frames.put(wire.BYTES, len(item), item)
            else:
                frames.put(wire.VALUE, item)
            await frames.room()


async def _arguments(request: web.Request) -> dict[str, Any]:
    size = int(request.headers[wire.ARGUMENTS_HEADER])
    given, caps = json.loads(await request.content.readexactly(size))
    if caps is not None and parse_caps(caps) != parts_of(request.app[NODE]).connections.caps:
        raise InvalidInputError(
            "the running node is on another network; leave --caps out, or restart `serve` with it"
        )
    return dict(given)
