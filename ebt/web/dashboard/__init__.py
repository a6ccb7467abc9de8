"""Serves the dashboard: the files beside this one, as they are.

They are ES modules with no build step. Build elements with `dom.js`, and restart `serve` to see an
edit.
"""

from functools import cache
from importlib.resources import files

from aiohttp import web

# With no trusted types, the browser itself refuses to turn any text into markup.
POLICY = (
    "default-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none';"
    " script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " require-trusted-types-for 'script'; trusted-types 'none'"
)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


async def page(request: web.Request) -> web.Response:
    return _response("index.html")


async def asset(request: web.Request) -> web.Response:
    if (name := request.match_info["name"]) not in _files():
        raise web.HTTPNotFound
    return _response(name)


@cache
def _files() -> dict[str, bytes]:
    found = (file for file in files(__name__).iterdir() if file.name.rpartition(".")[2] in _TYPES)
    return {file.name: file.read_bytes() for file in found}


def _response(name: str) -> web.Response:
    return web.Response(
        body=_files()[name],
        content_type=_TYPES[name.rpartition(".")[2]],
        charset="utf-8",
        headers={"Content-Security-Policy": POLICY},
    )
