"""The streams of messages, with ssb-db's options, sent only as fast as the script reads."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf, nextafter
from typing import Any

from ebt_node.muxrpc_api.options import Options
from ebt_node.muxrpc_api.shapes import Shape
from ebt_node.muxrpc_api.sources import (
    PAGE_MESSAGES,
    Bounds,
    FeedSource,
    LogSource,
    Source,
    Stretches,
)
from ebt_node.netproto.ssb.history import UNLIMITED
from ebt_node.netproto.ssb.stream import BodyKind, Stream
from ebt_node.node.node import Node, services_of
from ebt_node.node.runtime import paced_map
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats.classic import CLASSIC

_RANGE = "gt", "gte", "lt", "lte", "limit", "reverse"
# The last two change no answer of ssb-db's either.
_OPTIONS = *_RANGE, "live", "old", "sync", "keys", "values", "private", "meta", "fillCache"


class MessageStreams:
    """Serves the streams that one script has opened."""

    def __init__(self, node: Node, stretches: Stretches) -> None:
        self._services = services_of(node)
        self._store = self._services.opened.store
        self._stretches = stretches
        # One page is read at a time, so memory does not grow with the number of streams.
        self._turn = asyncio.Lock()

    async def log(self, stream: Stream, arguments: list[Any]) -> None:
        options = Options(stream.name, arguments, _OPTIONS, only_off=["raw"])
        source = LogSource(self._services, self._stretches, _bounds(options))
        await self._serve(stream, options, source)

    async def by_type(self, stream: Stream, arguments: list[Any]) -> None:
        options = Options(stream.name, arguments, ("type", *_OPTIONS), bare="type")
        source = LogSource(self._services, self._stretches, _bounds(options), options.text("type"))
        await self._serve(stream, options, source)

    async def user(self, stream: Stream, arguments: list[Any]) -> None:
        options = Options(stream.name, arguments, ("id", *_OPTIONS))
        source = FeedSource(self._services, options.feed("id"), _bounds(options))
        await self._serve(stream, options, source)

    async def latest(self, stream: Stream, arguments: list[Any]) -> None:
        Options(stream.name, arguments, ())
        after: str | None = ""
        while after is not None and not stream.ended:
            async with self._turn:
                await stream.drain()
                after = await self._send_heads(stream, after)

    async def _send_heads(self, stream: Stream, after: str) -> str | None:
        """Returns the last feed that was sent, if any."""
        page = await self._store.read(reading.page_of_heads, after, PAGE_MESSAGES)
        heads = [
            {"id": one.feed, "sequence": one.last, "ts": CLASSIC.timestamp(one.body)}
            for one in page
        ]
        stream.send(map(canonical.compact, heads), BodyKind.JSON)
        return page[-1].feed if page else None

    async def _serve(self, stream: Stream, options: Options, source: Source) -> None:
        """As in ssb-db, `limit` and `reverse` apply only to the messages that are held already."""
        reader = self._services.opened.identity if options.flag("private") else None
        keys, values = options.flag("keys", default=True), options.flag("values", default=True)
        shape, step = Shape(keys, values, reader), -1 if options.flag("reverse") else 1
        old, sync = options.flag("old", default=True), options.flag("sync", default=True)
        live, limit = options.flag("live") or not old, options.whole_number("limit", -1, lowest=-1)
        with _cancelled_at_end_of(stream):
            if old:
                last = await self._store.read(source.last)
                count = UNLIMITED if limit < 0 else limit
                await self._send(stream, source, (await source.span(0, last))[::step], shape, count)
            else:
                # In the writers' queue, so that what the script publishes next counts as new.
                last = await self._services.committer.submit(source.last)
            if live and old and sync:
                stream.send_json({"sync": True})
            while live:
                before, last = last, await source.grown_past(last)
                await self._send(stream, source, await source.span(before, last), shape, UNLIMITED)

    async def _send(
        self, stream: Stream, source: Source, span: range, shape: Shape, count: int
    ) -> None:
        while span and count > 0:
            async with self._turn:
                await stream.drain()
                page, span = await source.page(span)
                stream.send(await paced_map(shape.body, page[:count]), shape.kind)
                count -= len(page)
                del page  # Or each stream would keep one while it waits for its turn.


def _bounds(options: Options) -> Bounds:
    """Both ends are included, so `gt` and `lt` move to the next number."""
    low = max(options.number("gte", -inf), nextafter(options.number("gt", -inf), inf))
    high = min(options.number("lte", inf), nextafter(options.number("lt", inf), -inf))
    return Bounds(low, high)


@contextmanager
def _cancelled_at_end_of(stream: Stream) -> Iterator[None]:
    """A search or a wait may find nothing to send, and so never notice that the script has left."""
    handler = asyncio.current_task()
    assert handler is not None

    async def cancel() -> None:
        await stream.wait_ended()
        handler.cancel()

    watcher = asyncio.create_task(cancel())
    try:
        yield
    finally:
        watcher.cancel()
