"""Request bodies, within their limits."""

import asyncio
import tempfile
from contextlib import AsyncExitStack
from typing import IO

from aiohttp import web

from ebt_node.errors import StorageError
from ebt_node.node.api import Node
from ebt_node.node.api.base import parts_of
from ebt_node.web.access import Access
from ebt_node.web.operation import Operation

MAX_JSON_BYTES = 16 << 20
MAX_UPLOAD_BYTES = 64 << 30
_CHUNK_BYTES = 1 << 20

NODE = web.AppKey("node", Node)
ACCESS = web.AppKey("access", Access)


async def spooled(request: web.Request, stack: AsyncExitStack, operation: Operation) -> IO[bytes]:
    """The rest of the body, in a file with no name. It is in the home, since /tmp may be memory."""
    parts = parts_of(request.app[NODE])
    folder, enough = parts.home.path if parts.home else None, operation.reads_at_most
    try:
        file = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        async for chunk in request.content.iter_chunked(_CHUNK_BYTES):
            if file.tell() + len(chunk) > MAX_UPLOAD_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_UPLOAD_BYTES, file.tell() + len(chunk))
            await asyncio.to_thread(file.write, chunk)
            if enough is not None and file.tell() >= enough(parts):
                break
        file.seek(0)
    except ConnectionError:
        raise
    except OSError as error:
        raise StorageError(f"cannot hold the upload: {error.strerror}; make room") from None
    return file
