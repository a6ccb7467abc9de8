"""What a browser must hear before it lets a page of another origin call the API.

No answer allows credentials, so the browser adds no cookie of its own. The page sends a token.
"""

from aiohttp import hdrs, web

from ebt_node.web.bodies import ACCESS
from ebt_node.web.operation import CURSOR_HEADER, WARNING_HEADER

PREFLIGHT_SECONDS = 600

_EXPOSED = f"Link, {CURSOR_HEADER}, {WARNING_HEADER}, Accept-Ranges, Content-Range, ETag"
_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST",
    # The wildcard does not cover Authorization.
    "Access-Control-Allow-Headers": "Authorization, *",
    # Chromium asks for this when a public page calls a private address.
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
}


def is_preflight(request: web.Request) -> bool:
    asks = hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
    return asks and request.method == hdrs.METH_OPTIONS


def preflight() -> web.Response:
    """It is the same for every path, so that the page gets to read a 404 too."""
    return web.Response(status=204, headers=_PREFLIGHT_HEADERS)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers[hdrs.VARY] = hdrs.ORIGIN
    if (origin := request.headers.get(hdrs.ORIGIN)) and origin in request.app[ACCESS].origins:
        response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
        response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED
