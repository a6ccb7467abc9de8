"""A transport is one file and one registration. This one carries SSB over Unix sockets."""

import asyncio
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from ebt_node import NetworkError
from ebt_node.node.peers.transport import register_transport
from tests.support.nodes import eventually, holds, is_connected, post


@dataclass(frozen=True)
class UnixAddress:
    path: str
    id: str

    def __str__(self):
        return f"unix:{self.path}~{self.id}"


def parse_unix_address(text):
    return UnixAddress(*text.removeprefix("unix:").split("~")) if text.startswith("unix:") else None


class UnixTransport:
    def __init__(self, folder, upgrader):
        name = upgrader.identity.public_key.hex()[:16]
        self._address = UnixAddress(str(folder / name), upgrader.identity.id)
        self._upgrader = upgrader
        self._loop = asyncio.get_running_loop()
        self._listener = self._server = None

    def can_dial(self, address):
        return isinstance(address, UnixAddress)

    async def dial(self, address, turn):
        def open_stream(protocol):
            return self._loop.create_unix_connection(lambda: protocol, address.path)

        return await self._upgrader.dial(address, open_stream, address.path, turn)

    async def listen(self, accept):
        self._listener = self._upgrader.listener(accept)
        path = self._address.path
        self._server = await self._loop.create_unix_server(self._listener.new_protocol, path)

    def addresses(self):
        return [self._address] if self._server else []

    async def close(self):
        if self._server:
            self._server.close()
            await self._listener.close()


@pytest.fixture(autouse=True)
def unix_transport():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        unregister = register_transport(
            lambda upgrader: UnixTransport(Path(folder), upgrader), parse_unix_address
        )
        yield
        unregister()


async def test_feeds_logs_blobs_and_topics_cross_it(nodes):
    ann, bob = await nodes.several(2, listen=None, logs="*")
    assert ann.address.startswith("unix:")
    blob = await ann.add_blob(b"a picture")
    await ann.publish(post(blob))
    await ann.append("sensor", 1, 2)
    await bob.follow(ann.id)
    assert (await bob.sync(ann.address)).received == 4
    assert await bob.get_blob(blob, timeout=0) == b"a picture"
    await bob.connect(ann.address)
    async with ann.subscribe("chat") as chat:
        await bob.broadcast("chat", "hello", min_peers=1)
        assert (await anext(chat)).data == b"hello"


async def test_it_is_dialled_again_after_a_restart_of_either_end(nodes):
    ann, bob = await nodes.start("ann", listen=None), await nodes.start("bob", listen=None)
    await bob.request(ann.id)
    await bob.connect(ann.address)
    await nodes.stop(bob)
    bob = await nodes.start("bob", listen=None)
    await eventually(lambda: is_connected(bob, ann))
    await nodes.stop(ann)
    ann = await nodes.start("ann", listen=None)
    await ann.publish(post())
    await holds(bob, ann.id, 1)


async def test_the_gater_holds_on_it_with_no_code_of_its_own(nodes):
    ann, bob = await nodes.several(2, listen=None)
    await bob.connect(ann.address)
    await ann.block(bob.id)
    await eventually(lambda: not is_connected(bob, ann))
    with pytest.raises(NetworkError, match="refuses us"):
        await bob.sync(ann.address)
