"""Request bodies, within their limits. None is written to the disk on its way."""

import asyncio
import io
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError, Future
from contextlib import asynccontextmanager
from typing import IO, Any

from aiohttp import StreamReader, web

from ebt_node.errors import InvalidInputError, NodeStoppedError
from ebt_node.node.node import Node, services_of
from ebt_node.web import error_codes
from ebt_node.web.access import Access
from ebt_node.web.operation import AnyOperation, Call
from ebt_node.web.roles import Role

MAX_JSON_BYTES = 16 << 20
MAX_UPLOAD_BYTES = 64 << 30
CUT_SHORT = "the body is damaged or cut short; send it again"
_CHUNK_BYTES = 256 << 10

NODE = web.AppKey("node", Node)
ACCESS = web.AppKey("access", Access)
# What an operation is given, by the role of its caller.
CALLS = web.AppKey("calls", dict[Role, Call])


@asynccontextmanager
async def upload(request: web.Request, operation: AnyOperation) -> AsyncIterator[IO[bytes]]:
    """The rest of the body as a file, which the operation must read in a thread.

    An operation can so refuse an upload by its start, without waiting for the rest.
    """
    if (request.content_length or 0) > MAX_UPLOAD_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_UPLOAD_BYTES, request.content_length or 0)
    if operation.reads_at_most is not None:
        # It is small, and a slow sender then holds no thread.
        yield await _start_of(
            request.content, operation.reads_at_most(services_of(request.app[NODE]))
        )
        return
    with _BodyFile(request.content) as body:
        yield io.BufferedReader(body, _CHUNK_BYTES)


async def _start_of(content: StreamReader, size: int) -> IO[bytes]:
    file = io.BytesIO()
    while file.tell() < size and (chunk := await content.read(size - file.tell())):
        file.write(chunk)
    file.seek(0)
    return file


class _BodyFile(io.RawIOBase):
    """A body as a blocking file. One that is cut short raises, and never simply ends."""

    def __init__(self, content: StreamReader) -> None:
        self._content = content
        self._loop = asyncio.get_running_loop()
        self._reading: Future[bytes] = Future()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        read = self._content.read(len(buffer))
        self._reading = asyncio.run_coroutine_threadsafe(read, self._loop)
        if self.closed:
            self._reading.cancel()
        try:
            chunk = self._reading.result()
        except CancelledError:  # aiohttp cancels the read when the server shuts down.
            raise NodeStoppedError(error_codes.STOPPED) from None
        except (ConnectionError, web.RequestPayloadError):
            raise InvalidInputError(CUT_SHORT) from None
        if self._content.total_bytes > MAX_UPLOAD_BYTES:
            raise InvalidInputError(
                f"the upload is over the limit of {MAX_UPLOAD_BYTES >> 30} GiB; send it in parts"
            )
        buffer[: len(chunk)] = chunk
        return len(chunk)

    def close(self) -> None:
        """Also frees a thread that waits for more."""
        super().close()
        self._reading.cancel()
