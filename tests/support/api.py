"""A node's HTTP API, called with its token."""

from contextlib import asynccontextmanager

import aiohttp

from ebt_node.node.node import services_of
from ebt_node.web.server import serving


class Api:
    """A node that is served in this process, and a client that holds its token."""

    def __init__(self, node, url, client):
        self.node, self.url, self.client = node, url, client
        self.home = services_of(node).opened.home

    async def get(self, path, status=200, **query):
        return await self._json(self.client.get(path, params=query or None), status)

    async def post(self, path, body, status=200, **query):
        return await self._json(self.client.post(path, json=body, params=query), status)

    async def _json(self, request, status):
        async with request as response:
            assert response.status == status, await response.text()
            return None if status == 204 else await response.json()


@asynccontextmanager
async def served(node):
    home = services_of(node).opened.home
    async with serving(node, home, "127.0.0.1:0") as url:
        headers = {"Authorization": f"Bearer {home.token.read_text()}"}
        async with aiohttp.ClientSession(url, headers=headers) as client:
            yield Api(node, url, client)
