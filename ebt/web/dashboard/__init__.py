"""Serves the dashboard: the files beside this one, as they are."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from ebt_node.web.access import SIGN_IN_PATH

_NOTHING = "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
# With no trusted types, the browser itself refuses to turn any text into markup.
POLICY = (
    f"{_NOTHING}; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " require-trusted-types-for 'script'; trusted-types 'none'"
)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


async def page(request: web.Request) -> web.Response:
    return _response("index.html")


async def asset(request: web.Request) -> web.Response:
    if (name := request.match_info["name"]) not in _files():
        raise web.HTTPNotFound
    return _response(name)


@web.middleware
async def signed_out(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A person who is refused gets a page in place of JSON. It may fetch nothing, not even CSS."""
    response = await handler(request)
    is_page = request.path in ("/", SIGN_IN_PATH)
    if response.status == 401 and is_page and "text/html" in request.headers.get(hdrs.ACCEPT, ""):
        style = _files()["signed-out.html"].partition(b"<style>")[2].partition(b"</style>")[0]
        digest = b64encode(sha256(style).digest()).decode()
        response = _response("signed-out.html", 401, f"{_NOTHING}; style-src 'sha256-{digest}'")
        response.headers[hdrs.WWW_AUTHENTICATE] = "Bearer"
    return response


@cache
def _files() -> dict[str, bytes]:
    found = (file for file in files(__name__).iterdir() if file.name.rpartition(".")[2] in _TYPES)
    return {file.name: file.read_bytes() for file in found}


def _response(name: str, status: int = 200, policy: str = POLICY) -> web.Response:
    return web.Response(
        body=_files()[name],
        status=status,
        content_type=_TYPES[name.rpartition(".")[2]],
        charset="utf-8",
        headers={"Content-Security-Policy": policy},
    )
