"""The WebSocket `/api/events`: each message as it is stored, and other live streams on request."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from aiohttp import WSCloseCode, web

from ebt_node.errors import EbtError, GapError, InvalidInputError, PrivateLogError
from ebt_node.node.feeds.change_reader import Change, ChangeReader, feed_filter
from ebt_node.node.runtime import Tasks, at_most, log
from ebt_node.storage.feeds import cursors
from ebt_node.storage.feeds.changes import Wanted
from ebt_node.storage.formats.messages import Message
from ebt_node.web import error_codes, json_codec
from ebt_node.web.access import REVOKED, Caller
from ebt_node.web.bodies import ACCESS, CALLS
from ebt_node.web.error_codes import TooManyError
from ebt_node.web.middleware import CALLER, TOKEN_PROTOCOL
from ebt_node.web.operation import EVENTS, AnyOperation, Call, Needs, operation
from ebt_node.web.operations import every_operation
from ebt_node.web.operations.pages import Authors, LogPattern
from ebt_node.web.roles import Role
from ebt_node.web.routes import query_arguments

MAX_SOCKETS = 256
MAX_STREAMS_A_SOCKET = 64
HEARTBEAT_SECONDS = 30.0
CLOSE_SECONDS = 1.0

SOCKETS = web.AppKey("sockets", set[web.WebSocketResponse])

Events = AsyncGenerator[dict[str, Any]]


@operation("GET /api/events", Needs.SERVER, role=Role.READ_ONLY)
async def events(
    call: Call,
    after: Annotated[str | None, "A cursor to go on from, or `start`. By default, now."] = None,
    feed: Authors = None,
    log: LogPattern = None,
    messages: Annotated[bool, "With false, only the other streams that are asked for."] = True,
) -> Any:
    """A WebSocket. Each text frame is one JSON object with a `type`.

    A `message` or an `entry` has it under that name, and a `cursor` to go on from. A `gap` says
    that the sequences of `feed` up to `last` were dropped before they could be sent. `closed` has
    the `error` of a private log that is not shared with this node.
    """
    reader = call.services.change_reader
    wanted = feed_filter(map(call.feed_id, feed or ()), log)
    if after is None:
        after = await reader.latest_cursor()
    else:  # A bad cursor fails before the upgrade.
        cursors.parse(after, await call.services.opened.store.read(cursors.latest))
    return _changes(reader, after, wanted) if messages else None


def live_streams() -> dict[str, AnyOperation]:
    """The operations that the socket offers, by the query parameter that asks for each."""
    offered = (found for found in every_operation().values() if found.route == EVENTS)
    return {next(iter(found.parameters)): found for found in offered}


async def handle(request: web.Request) -> web.StreamResponse:
    socket = web.WebSocketResponse(
        heartbeat=HEARTBEAT_SECONDS,
        timeout=CLOSE_SECONDS,
        protocols=[TOKEN_PROTOCOL],
        compress=False,
        max_msg_size=1024,
    )
    # A browser hides why a handshake failed, so a plain GET gets every other refusal first.
    caller, sockets, tasks = CALLER.get(), request.app[SOCKETS], Tasks()
    streams = await _streams(request, caller)
    if len(sockets) >= MAX_SOCKETS:
        raise TooManyError(f"{MAX_SOCKETS} WebSockets are open; close one")
    if not socket.can_prepare(request):
        raise InvalidInputError("this is a WebSocket; without one, poll /api/changes with `wait`")
    sockets.add(socket)
    try:
        await socket.prepare(request)
        for stream in streams:
            tasks.spawn(_send(stream, socket))
        async for _ in socket:  # Reading is what answers pings, and notices the end.
            pass
    finally:
        sockets.discard(socket)
        await tasks.close()
        if socket.prepared and request.app[ACCESS].is_revoked(caller):
            with contextlib.suppress(ConnectionError):
                farewell = _fail(socket, "unauthorized", REVOKED, WSCloseCode.POLICY_VIOLATION)
                await at_most(CLOSE_SECONDS, farewell)
    return socket


async def close_all(app: web.Application) -> None:
    closing = [socket.close(code=WSCloseCode.GOING_AWAY, drain=False) for socket in app[SOCKETS]]
    await at_most(CLOSE_SECONDS, asyncio.gather(*closing, return_exceptions=True))


async def _streams(request: web.Request, caller: Caller) -> list[Events]:
    call = request.app[CALLS][caller.role]
    given, streams = query_arguments(events, request), []
    for name, offered in live_streams().items():
        given.pop(name, None)
        for value in dict.fromkeys(request.query.getall(name, ())):
            caller.check(offered.role)
            streams.append(_labelled(name, offered.run(call, {name: value})))
    if len(streams) > MAX_STREAMS_A_SOCKET:
        raise InvalidInputError(f"over {MAX_STREAMS_A_SOCKET} streams on one socket; open another")
    return streams + [changes async for changes in events.run(call, given) if changes]


async def _changes(reader: ChangeReader, after: str | None, wanted: Wanted | None) -> Events:
    async for step in reader.steps(after, wanted, live=True):
        if isinstance(step, Change):
            kind = "message" if isinstance(step.message, Message) else "entry"
            yield {"type": kind, "cursor": step.cursor, kind: step.message}
        elif isinstance(step, GapError):
            yield {"type": "gap", "cursor": step.cursor, "feed": step.feed, "last": step.last}
        elif isinstance(step, PrivateLogError):
            yield {"type": "closed", **error_codes.to_json(step)}


async def _labelled(name: str, items: AsyncGenerator[Any]) -> Events:
    async with contextlib.aclosing(items):
        async for item in items:
            yield {"type": name, **json_codec.loads(json_codec.dumps(item))}


async def _send(stream: Events, socket: web.WebSocketResponse) -> None:
    """Sending waits for a slow reader, so the stream is read more slowly and nothing piles up."""
    with contextlib.suppress(ConnectionError):
        try:
            async with contextlib.aclosing(stream):
                async for event in stream:
                    await socket.send_str(json_codec.dumps(event).decode())
        except ConnectionError:
            return
        except EbtError as error:
            await _fail(
                socket,
                error_codes.status_and_code(error)[1],
                str(error),
                WSCloseCode.POLICY_VIOLATION,
            )
        except Exception:  # A socket that stayed open would look like one with no news.
            log.exception("a stream of events failed")
            await _fail(socket, "internal", error_codes.BUG, WSCloseCode.INTERNAL_ERROR)


async def _fail(socket: web.WebSocketResponse, code: str, message: str, closing: int) -> None:
    failure = {"type": "error", **error_codes.form(code, message)}
    await socket.send_str(json_codec.dumps(failure).decode())
    await socket.close(code=closing)
