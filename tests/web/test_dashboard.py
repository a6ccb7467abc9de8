"""The dashboard in a real browser."""

import re
from contextlib import asynccontextmanager, closing

import pytest
from playwright.async_api import expect

from ebt_node.client.client import Client
from ebt_node.node.node import services_of
from ebt_node.storage.formats import classic
from ebt_node.storage.keys.identity import Identity
from ebt_node.web.operations.signing_in import sign_in_link
from ebt_node.web.server import serving
from tests.support.browser import browser_page
from tests.support.nodes import PATIENCE_SECONDS, post
from tests.support.scripted_ebt import scripted_ebt_peer
from tests.support.signed import ANN, posts
from tests.support.twins import secret_of

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b> &amp;"
NAME = "<i>Bob</i>"

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


async def link_to(node):
    with closing(Client(services_of(node).opened.home)) as client:
        return (await client.call(sign_in_link)).url


@asynccontextmanager
async def signed_in(node):
    """Fails on any script error, breach of the policy, or request to another origin."""
    link, faults = await link_to(node), []
    origin = link.partition("signin")[0]
    async with browser_page(viewport={"width": 1440, "height": 900}) as page:
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said))
        page.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent))
        await page.goto(link)
        await expect(page.locator("#connection")).to_have_text("Live")
        yield page
    assert not faults


async def import_records(node, records):
    path = services_of(node).opened.home.path.parent / "records.ndjson"
    path.write_bytes(b"\n".join(record.body for record in records))
    await node.import_archive(path)


async def test_it_shows_a_peer_connect_and_a_message_arrive_as_text(api, nodes):
    async with signed_in(api.node) as page:
        await expect(page.locator("#peers")).to_contain_text("No peers yet")
        bob = await nodes.start()
        await bob.publish({"type": "about", "about": bob.id, "name": NAME})
        await api.node.follow(bob.id)
        await bob.connect(api.node.address)
        await expect(page.locator("#peers tbody")).to_contain_text(f"{NAME}level")
        await bob.publish(post(MARKUP))
        await expect(page.locator("#recent li p").first).to_have_text(MARKUP)
        await expect(page.locator("#links .strand.in")).to_have_count(1)
        for view in ("#links", "#graph", "#feeds"):
            await expect(page.locator(view)).to_contain_text(NAME)
        await page.locator("#graph").get_by_role("button", name=NAME).press("Enter")
        await expect(page.locator(".conclusion")).to_contain_text("Up to date")
        await expect(page.locator("#explanation")).to_contain_text(f"you > {NAME}")
        assert await page.locator("main img, dialog img, #recent b, i").count() == 0
        await page.keyboard.press("Escape")

        async with api.node.subscribe(MARKUP[:20]), bob.subscribe(MARKUP[:20]):
            await page.select_option("#links-of", label=f"Topic {MARKUP[:20]}")
            await expect(page.locator("#links .caption")).to_have_text("eager")

        await api.node.request(ANN.id)
        async with scripted_ebt_peer({ANN.id: 7}, dialled_by=api.node):
            await expect(page.locator("#sync")).to_contain_text("0%7 to come")
            await expect(page.locator("#feeds td.busy")).to_have_text("7")
            await expect(page.locator("#trouble")).to_be_empty()
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>'")


async def test_the_keyboard_pages_searches_and_explains_and_it_fits_a_phone(api):
    authors = [Identity.from_seed(bytes([number]) * 32) for number in range(60)]
    abouts = [{"type": "about", "about": a.id, "name": f"n{n:02}"} for n, a in enumerate(authors)]
    named = [classic.create(a, None, 1, c, 1) for a, c in zip(authors, abouts, strict=True)]
    await import_records(api.node, [*named, *posts(3), *posts(1, text="another history")])
    async with signed_in(api.node) as page:
        rows, focused = page.locator("#feeds tbody .feed"), page.locator(":focus")
        await expect(page.locator("#forks")).to_contain_text(f"{ANN.id[:9]}…two histories from #1")
        await page.press("#next", "Enter")
        await expect(page.locator("#feeds-range")).to_have_text("51–62 of 62")
        await page.get_by_role("button", name="Messages").press("Enter")
        await expect(rows.first).to_have_attribute("data-feed", ANN.id)
        await page.get_by_role("button", name="Feed", exact=True).press("Enter")
        await page.keyboard.press("/")
        await page.keyboard.type("n4")
        await expect(rows.first).to_have_text("n40")
        await rows.first.press("ArrowDown")
        async with page.expect_response(re.compile("/api/feeds")):
            await expect(focused).to_have_text("n41")
        await page.keyboard.press("Enter")
        await expect(page.locator(".conclusion")).to_contain_text("not within 2 hops")
        await page.keyboard.press("Escape")
        await expect(focused).to_have_text("n41")

        await page.set_viewport_size({"width": 360, "height": 700})
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
        await expect(page.locator("body")).to_have_css("background-color", "rgb(244, 245, 247)")
        await page.emulate_media(color_scheme="dark")
        await expect(page.locator("body")).to_have_css("background-color", "rgb(13, 17, 23)")


async def test_it_says_when_publishing_is_held_the_node_is_gone_or_it_is_signed_out(nodes):
    node = await nodes.start("restored", secret=secret_of(nodes, await nodes.start()))
    home = services_of(node).opened.home
    server = serving(node, home, "127.0.0.1:0")
    url = await server.__aenter__()
    async with signed_in(node) as page:
        await expect(page.locator("#warnings")).to_contain_text("Publishing is held")
        await server.__aexit__(None, None, None)
        await expect(page.locator("#connection")).to_have_text("Reconnecting")
        async with serving(node, home, url.removeprefix("http://")):
            await expect(page.locator("#trouble")).to_contain_text("Run ebt-node dashboard")
            tab = await page.context.new_page()
            await tab.goto(await link_to(node))
            await page.bring_to_front()
            await expect(page.locator("#connection")).to_have_text("Live")
            await expect(page.locator("#trouble")).to_be_empty()
