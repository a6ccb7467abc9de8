"""Answers a call on the home's socket with its callbacks and its results, as they happen."""

import asyncio
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

import msgpack
from aiohttp import web

from ebt_node.errors import EbtError
from ebt_node.node.runtime import Signal, log
from ebt_node.web import error_codes, home_socket
from ebt_node.web.json_codec import dumps_for_python
from ebt_node.web.operation import AnyOperation, Call

# A stream pauses while this much is unsent.
WINDOW_BYTES = 256 << 10
# Callbacks cannot pause, so past this much they are lost. A gap never is.
MAX_UNSENT_BYTES = 32 << 20


async def answer(
    operation: AnyOperation, call: Call, given: Mapping[str, Any], request: web.Request
) -> web.StreamResponse:
    outbox, wanted = _Outbox(), request.headers[home_socket.CALLBACKS_HEADER].split()
    callbacks = {name: partial(outbox.put_callback, name) for name in wanted}
    if (notice := callbacks.pop(home_socket.NOTICE, None)) is not None:
        call = replace(call, notice=notice)
    response = web.StreamResponse(headers={"Content-Type": home_socket.CALLBACKS_MEDIA_TYPE})
    await response.prepare(request)
    running = asyncio.create_task(_run(operation, call, {**given, **callbacks}, outbox))
    try:
        while chunk := await outbox.take():
            await response.write(chunk)
    finally:
        running.cancel()
        await asyncio.wait([running])
    return response


class _Outbox:
    """What an operation has given, and its caller has yet to be sent."""

    def __init__(self) -> None:
        self._unsent = bytearray()
        self._pack = msgpack.Packer().pack
        self._changed = Signal()
        self._ended = False

    def put(self, name: str, value: object) -> None:
        payload = value if isinstance(value, bytes) else dumps_for_python(value)
        self._unsent += self._pack((name, payload))
        self._changed.notify()

    def put_callback(self, name: str, *arguments: object) -> None:
        if len(self._unsent) < MAX_UNSENT_BYTES or name == "on_gap":
            self.put(name, arguments)

    def end(self) -> None:
        self._ended = True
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


async def _run(
    operation: AnyOperation, call: Call, given: Mapping[str, Any], outbox: _Outbox
) -> None:
    try:
        async with aclosing(operation.run(call, given)) as items:
            async for item in items:
                outbox.put(home_socket.RESULT, item)
                await outbox.room()
    except EbtError as error:
        outbox.put(home_socket.ERROR, error)
    except Exception:
        log.exception("%s failed", operation.name)
        outbox.put(home_socket.ERROR, error_codes.form("internal", error_codes.BUG))
    outbox.end()
