from contextlib import AsyncExitStack

import pytest

from ebt_node import Node
from ebt_node.muxrpc_api.scripts import Scripts
from ebt_node.node.node import services_of
from tests.support.pub import visiting


class Pubs(AsyncExitStack):
    """Nodes in memory that serve scripts as `serve` does, and bare connections to them."""

    async def start(self, **options):
        node = Node(None, listen="127.0.0.1:0", **options)
        scripts = Scripts(node)
        await self.enter_async_context(node)
        await self.enter_async_context(scripts.serving())
        return node

    async def script(self, node, **handlers):
        identity = services_of(node).opened.identity
        return await self.enter_async_context(visiting(node.address, identity, **handlers))


@pytest.fixture
async def pubs(nodes):
    """It asks for `nodes`, which fails a test that has logged a traceback."""
    async with Pubs() as running:
        yield running
