"""The owner's calls for blobs.

muxrpc tells a script that `blobs.add` is done as soon as it has sent the last piece. So the blob is
stored even if the script then exits, and a call that asks about blobs waits until it is.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

from ebt_node.errors import EbtError, InvalidInputError, NetworkError
from ebt_node.muxrpc_api.options import positional
from ebt_node.netproto.ssb.blobs import blob_id, decode_id
from ebt_node.netproto.ssb.stream import BodyKind, Stream
from ebt_node.node.node import Node, services_of
from ebt_node.node.runtime import Tasks, log
from ebt_node.storage.blobs.blob_store import digest_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class OwnerBlobs:
    """Adds and fetches blobs for all scripts."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._blob_store = services_of(node).blob_store
        self._tasks = Tasks()
        self._adding: dict[asyncio.Task[None], Stream] = {}

    async def add(self, stream: Stream, arguments: list[Any]) -> None:
        # What is not read yet holds the script back, so blobs cannot pile up before the disk.
        adding = self._tasks.spawn(self._add(stream, arguments, self._sent_whole()))
        self._adding[adding] = stream
        adding.add_done_callback(self._adding.pop)
        await asyncio.wait([adding])

    async def want(self, arguments: list[Any]) -> bool:
        (given,) = positional(arguments, 1, "blobs.want(id)")
        await services_of(self._node).blobs.want(decode_id(given))
        return True

    async def has(self, arguments: list[Any]) -> bool | list[bool]:
        (asked,) = positional(arguments, 1, "blobs.has(id)")
        await self._blob_store.load()
        held = self._blob_store.sizes
        if isinstance(asked, list):
            return [decode_id(one) in held for one in asked]
        return decode_id(asked) in held

    def after_adding(
        self, handler: Callable[Arguments, Awaitable[Result]]
    ) -> Callable[Arguments, Awaitable[Result]]:
        async def waiting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            await _all_of(self._sent_whole())
            return await handler(*args, **kwargs)

        return waiting

    async def close(self) -> None:
        await _all_of(self._sent_whole())
        await self._tasks.close()

    def _sent_whole(self) -> list[asyncio.Task[None]]:
        return [adding for adding, stream in self._adding.items() if stream.ended]

    async def _add(
        self, stream: Stream, arguments: list[Any], earlier: list[asyncio.Task[None]]
    ) -> None:
        try:
            (given,) = positional(arguments, 1, "blobs.add(id)")
            expected = None if given is None else decode_id(given)
            await _all_of(earlier)
            if (data := await self._receive(stream)) is None:
                return
            if expected is not None and expected != await digest_of(data):
                raise InvalidInputError(f"the data does not have the id {blob_id(expected)}")
            await self._node.add_blob(data)
        except EbtError as error:
            # The script may be past hearing of it.
            log.warning("a blob from blobs.add was not stored: %s", error)
            stream.end(str(error))

    async def _receive(self, stream: Stream) -> bytes | None:
        """None if the script gave up. It stops past the size limit, for `add_blob` to refuse."""
        data = bytearray()
        try:
            while len(data) <= self._blob_store.max_blob_bytes and (more := await stream.receive()):
                if any(packet.kind is BodyKind.JSON for packet in more):
                    raise InvalidInputError("blobs.add takes buffers or strings")
                data += b"".join(packet.body for packet in more)
                stream.count_kept(len(data))
        except NetworkError:
            return None
        return bytes(data)


async def _all_of(tasks: list[asyncio.Task[None]]) -> None:
    if tasks:
        await asyncio.wait(tasks)
