"""Drives a real js-libp2p peer, tests/peers/libp2p/libp2p-peer.mjs."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from tests.support.npm import peer_folder

MAX_ANSWER_BYTES = 256 * 1024 * 1024
STOP_SECONDS = 5


class JsPeerError(Exception):
    """The peer refused a command, or stopped."""


class Libp2pPeer:
    """`id` and `address` are text. `await peer.call("subscribe", topic="chat")` runs a command."""

    def __init__(self, process):
        self.pid = process.pid
        self.id = self.address = None
        self._process = process
        self._turn = asyncio.Lock()

    async def call(self, command, **arguments):
        async with self._turn:
            self._process.stdin.write(json.dumps({"cmd": command, **arguments}).encode() + b"\n")
            answer = await self.read_reply()
        if not answer.pop("ok"):
            raise JsPeerError(f"{command}: {answer['error']}")
        return answer

    async def read_reply(self):
        line = await self._process.stdout.readline()
        if not line:
            raise JsPeerError(f"the peer exited with status {await self._process.wait()}")
        return json.loads(line)


@asynccontextmanager
async def libp2p_peer(**flags):
    """Run a peer. Flags: `port`, `router`, `policy`, `message_id` and `key`."""
    folder = await asyncio.to_thread(peer_folder, "libp2p")
    process = await asyncio.create_subprocess_exec(
        "node",
        folder / "libp2p-peer.mjs",
        *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items()),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=MAX_ANSWER_BYTES,
    )
    try:
        peer = Libp2pPeer(process)
        hello = await peer.read_reply()
        peer.id, peer.address = hello["id"], hello["address"]
        yield peer
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        except TimeoutError:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
