import aiohttp
import pytest

from tests.support.api import served

APP = "https://app.example"


@pytest.fixture
async def api(nodes):
    node = await nodes.start("ann", settings={"http_hosts": ["pub.example"], "http_origins": [APP]})
    async with served(node) as api:
        yield api


@pytest.fixture
async def stranger(api):
    """A client with no token."""
    async with aiohttp.ClientSession(api.url) as client:
        yield client
