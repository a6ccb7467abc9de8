"""Serves a node: to its owner on the socket in its home, and to holders of a token over TCP."""

import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from ebt_node.errors import NetworkError, StorageError
from ebt_node.netproto.interfaces import is_loopback
from ebt_node.netproto.ssb.address import parse_host_port
from ebt_node.node.node import Node, services_of
from ebt_node.node.runtime import log
from ebt_node.storage.files.home import Home
from ebt_node.web import api, home_socket
from ebt_node.web.access import Access, load_token
from ebt_node.web.bodies import ACCESS, CALLS, NODE
from ebt_node.web.long_polls import LongPolls
from ebt_node.web.operation import Call
from ebt_node.web.roles import Role

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8009
# How long a request under way may take to finish, once the node is told to stop.
GRACE_SECONDS = 0.5
# How long the rest of a refused body is read and dropped, so that its sender can hear the answer.
LINGER_SECONDS = 1.0

# aiohttp quotes a malformed request in its log, token and all. We log failures ourselves.
_silent_logger = logging.Logger("aiohttp", logging.CRITICAL + 1)


@asynccontextmanager
async def serving(node: Node, home: Home, http: str | None) -> AsyncIterator[str]:
    """Gives the base URL. The node must hold the home's lock."""
    host, port = parse_host_port(http or DEFAULT_HOST, DEFAULT_PORT)
    services = services_of(node)
    await services.tokens.load()
    access = Access(load_token(home.token), services.tokens, host, services.config)
    polls = LongPolls()
    calls = {role: Call(node, access=access, role=role, polls=polls) for role in Role}
    async with AsyncExitStack() as stack:

        async def start(app: web.Application, listener: socket.socket) -> None:
            stack.enter_context(listener)
            app[NODE], app[ACCESS], app[CALLS] = node, access, calls
            runner = web.AppRunner(
                app,
                access_log=None,
                logger=_silent_logger,
                handler_cancellation=True,
                shutdown_timeout=GRACE_SECONDS,
                lingering_time=LINGER_SECONDS,
                auto_decompress=False,
            )
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.SockSite(runner, listener).start()

        public = _http_socket(host, port, or_any_port=http is None)
        access.url = _url(host, public.getsockname()[1])
        await start(api.http_application(), public)
        await start(api.socket_application(), _private_socket(home.socket))
        stack.callback(home.socket.unlink, missing_ok=True)
        stack.callback(polls.close)
        if not is_loopback(host):
            log.warning("HTTP on %s is not encrypted; put a proxy with TLS in front", host)
        yield access.url


def _http_socket(host: str, port: int, *, or_any_port: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if or_any_port:  # Nobody chose it, so a second node on this machine need not fail.
        with suppress(OSError):
            return socket.create_server((host, port), family=family)
        port = 0
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        known = error.errno is not None and error.errno > 0
        cause = os.strerror(error.errno or 0).lower() if known else "there is no such host"
        raise NetworkError(
            f"cannot serve HTTP on {host} port {port}: {cause}; choose another with --http"
        ) from None


def _url(host: str, port: int) -> str:
    host = {"0.0.0.0": DEFAULT_HOST, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _private_socket(path: Path) -> socket.socket:
    """Nobody can connect before it listens, and by then only the owner may."""
    private = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        with home_socket.address(path) as address:
            private.bind(address)
        path.chmod(0o600)
    except OSError as error:
        private.close()
        raise StorageError(f"cannot make {path}: {error.strerror}; use another home") from None
    return private
