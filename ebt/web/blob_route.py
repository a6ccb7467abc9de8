"""`GET /api/blob`: all of a blob or an attachment, or the range of it that is asked for.

aiohttp's `FileResponse` cannot serve it, since the bytes are checked, and perhaps decrypted.
"""

from contextlib import aclosing

from aiohttp import hdrs, web

from ebt_node.web.bodies import CALLS
from ebt_node.web.middleware import CALLER, refusal
from ebt_node.web.operations.blobs import get_blob, open_blob
from ebt_node.web.routes import query_arguments


async def handle(request: web.Request) -> web.StreamResponse:
    arguments = get_blob.check(query_arguments(get_blob, request))
    content = await open_blob(request.app[CALLS][CALLER.get().role], **arguments)
    etag, size = f'"{content.id}"', content.size
    response = web.StreamResponse(headers={hdrs.ETAG: etag, hdrs.ACCEPT_RANGES: "bytes"})
    if any(tag.value in (content.id, "*") for tag in request.if_none_match or ()):
        return web.Response(status=304, headers=response.headers)
    if (part := _range_asked(request, etag, size)) is None:
        part = range(size)
    elif part:
        response.set_status(206)
        response.headers[hdrs.CONTENT_RANGE] = f"bytes {part[0]}-{part[-1]}/{size}"
    else:
        refused = refusal(416, "bad_range", f"it has {size} bytes; ask for a range within them")
        refused.headers[hdrs.CONTENT_RANGE] = f"bytes */{size}"
        return refused
    response.content_type, response.content_length = get_blob.content_type, len(part)
    async with aclosing(content.read(part.start, part.stop)) as pieces:
        async for piece in pieces:
            await response.prepare(request)  # Not sooner, so that a failure gets its own status.
            await response.write(piece)
    return response


def _range_asked(request: web.Request, etag: str, size: int) -> range | None:
    """None stands for the whole. RFC 9110 lets a server ignore several ranges, or a bad one."""
    header = request.headers.get(hdrs.RANGE)
    if header is None or request.headers.get(hdrs.IF_RANGE, etag) != etag:
        return None
    try:
        asked = request.http_range
    except ValueError:
        return None
    if "=-" in header and asked.start == 0:  # aiohttp reads "the last 0 bytes" as all of them.
        return range(0)
    if asked.start < 0 and not size:  # It is satisfied, but no Content-Range could say so.
        return None
    return range(*asked.indices(size))
