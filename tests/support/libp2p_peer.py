"""Drives a real js-libp2p peer, tests/peers/libp2p/libp2p-peer.mjs."""

import asyncio
import json
from contextlib import asynccontextmanager, closing, suppress

from tests.support.hosts import start_host
from tests.support.npm import peer_folder

MAX_ANSWER_BYTES = 256 * 1024 * 1024
STOP_SECONDS = 5


class JsPeerError(Exception):
    """The peer refused a command, or stopped."""


class Libp2pPeer:
    """`id` and `address` are text. `await peer.call("subscribe", topic="chat")` runs a command."""

    def __init__(self, reader, writer):
        self.id = self.address = None
        self._reader, self._writer = reader, writer
        self._turn = asyncio.Lock()

    async def call(self, command, **arguments):
        answer = await self.ask({"cmd": command, **arguments})
        if not answer.pop("ok"):
            raise JsPeerError(f"{command}: {answer['error']}")
        return answer

    async def ask(self, value):
        async with self._turn:
            self._writer.write(json.dumps(value).encode() + b"\n")
            line = await self._reader.readline()
        if not line:
            raise JsPeerError("the peer has stopped")
        return json.loads(line)


_hosts = []


def _host():
    """The socket of the one process that runs this worker's peers. It is replaced if it dies."""
    if not _hosts or _hosts[-1][0].poll() is not None:
        script = peer_folder("libp2p") / "libp2p-peer.mjs"
        _hosts.append(start_host(lambda path: ["node", script, path]))
    return _hosts[-1][1]


@asynccontextmanager
async def libp2p_peer(**flags):
    """Run a peer. Flags: `router`, `policy`, `message_id` and `key`."""
    path = await asyncio.to_thread(_host)
    reader, writer = await asyncio.open_unix_connection(path, limit=MAX_ANSWER_BYTES)
    try:
        peer = Libp2pPeer(reader, writer)
        hello = await peer.ask([f"--{name.replace('_', '-')}={to}" for name, to in flags.items()])
        peer.id, peer.address = hello["id"], hello["address"]
        yield peer
    finally:
        with closing(writer), suppress(TimeoutError, ConnectionError):
            writer.write_eof()
            await asyncio.wait_for(reader.read(), STOP_SECONDS)  # It ends once the peer has.
