"""Serves a node: to commands on the socket in its home, and to apps over HTTP."""

import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aiohttp import web

from ebt_node.errors import StorageError
from ebt_node.node.api import Node
from ebt_node.storage.home import Home
from ebt_node.web import wire
from ebt_node.web.bodies import NODE
from ebt_node.web.relay import relay

# How long a request under way may take to finish, once the node is told to stop.
GRACE_SECONDS = 0.5


@asynccontextmanager
async def serving(node: Node, home: Home, http: str | None) -> AsyncIterator[str | None]:
    """Gives the base URL, if there is one. The node must hold the home's lock."""
    async with AsyncExitStack() as stack:
        commands = web.Application()
        commands[NODE] = node
        commands.router.add_post(wire.CALL_PATH + "{name}", relay)
        private = stack.enter_context(_private_socket(home.socket))
        stack.callback(home.socket.unlink, missing_ok=True)
        await web.SockSite(await _runner(commands, stack), private).start()
        yield None


async def _runner(app: web.Application, stack: AsyncExitStack) -> web.AppRunner:
    # No access log: a query may hold a sign-in code or an invite.
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=GRACE_SECONDS
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    return runner


def _private_socket(path: Path) -> socket.socket:
    """Nobody can connect before it listens, and by then only the owner may."""
    private = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        with wire.socket_address(path) as address:
            private.bind(address)
        path.chmod(0o600)
    except OSError as error:
        private.close()
        raise StorageError(f"cannot make {path}: {error.strerror}; use another home") from None
    return private
