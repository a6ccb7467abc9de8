"""A signed-in browser gives other programs on the machine nothing, and may only look."""

from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from playwright.async_api import expect

from tests.support.browser import BROWSERS, browser_page, new_profile

pytestmark = pytest.mark.slow


@asynccontextmanager
async def other_program(link):
    """Serves a page that holds the link. Gives its port, and the headers that it was sent."""
    seen = []

    async def answer(request):
        seen.append(request.headers)
        return web.Response(text=f'<a href="{link}">Sign in</a>', content_type="text/html")

    async with RawTestServer(answer) as server:
        yield server.port, seen


async def shows(page, state):
    await expect(page.locator("#connection")).to_have_text(state)


@pytest.mark.parametrize("browser", BROWSERS)
async def test_another_port_gets_nothing_and_the_link_works_once_from_any_site(homes, browser):
    ann = homes("ann")
    served = ann.serve()
    link = ann.one("dashboard")["url"]
    async with other_program(link) as (port, seen), browser_page(browser) as first:
        page = await new_profile(first.context.browser)
        await page.goto(f"http://localhost:{port}")  # To a browser, another site than 127.0.0.1.
        await page.click("a")
        await shows(page, "Live")
        assert page.url == f"{served.http}/"
        await page.reload()
        await shows(page, "Live")

        tab = await page.context.new_page()
        await tab.goto(f"http://127.0.0.1:{port}")
        assert not any("Cookie" in sent or "Authorization" in sent for sent in seen)
        assert await tab.evaluate("[document.cookie, localStorage.length]") == ["", 0]
        for url in (served.http, link):
            await tab.goto(url)
            await shows(tab, "Live")

        await first.goto(link)  # It has a profile of its own.
        await shows(first, "Signed out")
        await expect(first.locator("#trouble")).to_contain_text("Run ebt-node dashboard")
        assert served.id not in await first.content()


async def test_a_session_gets_only_what_the_dashboard_shows(homes):
    ann = homes("ann")
    served = ann.serve()
    link = ann.one("dashboard")["url"]
    async with aiohttp.ClientSession() as client:

        async def ask(method, path, bearer):
            headers = {"Authorization": f"Bearer {bearer}"}
            return await client.request(method, served.http + path, headers=headers)

        await client.get(link)  # As a chat program does for a preview.
        session = (await (await client.post(link)).json())["session"]
        assert (await client.post(link)).status == 401
        assert (await ask("GET", "/api/status", session)).status == 200
        paths = (await (await ask("GET", "/openapi.json", served.token)).json())["paths"]
        acting = [("POST", path) for path, methods in paths.items() if "post" in methods]
        secret = [("GET", f"/api/{name}") for name in ("backup", "private", "export", "subscribe")]
        for method, path in acting + secret:
            assert (await ask(method, path, session)).status == 403, path
