"""The dashboard in real browsers: directly, through a forwarded port, and behind a proxy."""

import re
from contextlib import AsyncExitStack, asynccontextmanager, closing

import pytest
from playwright.async_api import expect

from ebt_node.client.client import Client
from ebt_node.node.node import services_of
from ebt_node.storage.formats import classic
from ebt_node.storage.keys.identity import Identity
from ebt_node.web.operations.signing_in import sign_in_link
from ebt_node.web.server import serving
from tests.support.api import served
from tests.support.browser import BROWSERS, browser_page
from tests.support.members import set_back, start_fleet
from tests.support.nginx import nginx_before
from tests.support.nodes import post
from tests.support.proxy import forwarding
from tests.support.receipts import via
from tests.support.rooms import invite_of, tunnel
from tests.support.scripted_ebt import scripted_ebt_peer
from tests.support.signed import ANN, posts
from tests.support.twins import secret_of

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b> &amp;"
NAME = "<i>Bob</i>"
LONG_LOG = "readings-from-the-northern-district-" * 3
STALE = re.compile(r"\bstale\b")

in_each_setting = pytest.mark.parametrize(
    "setting", ["chromium direct", "firefox forwarded", "chromium proxied"]
)


async def link_to(node):
    with closing(Client(services_of(node).opened.home)) as client:
        return (await client.call(sign_in_link)).url


@asynccontextmanager
async def signed_in(node, setting, directives=""):
    """Fails on any script error, breach of the policy, or request that leaves the page's path."""
    (browser, way), faults = setting.split(), []
    url, _, code = (await link_to(node)).partition("/signin")
    async with AsyncExitStack() as stack:
        if way == "forwarded":
            port = int(url.rpartition(":")[2])
            forwarder = await stack.enter_async_context(forwarding(port))
            url = f"http://localhost:{forwarder.port}"
        elif way == "proxied":
            url = await stack.enter_async_context(nginx_before(url, directives))
        size = {"width": 1440, "height": 900}
        page = await stack.enter_async_context(browser_page(browser, viewport=size))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda said: "Security" in said.text and faults.append(said))
        page.on("request", lambda sent: sent.url.startswith(url) or faults.append(sent))
        await page.goto(f"{url}/signin{code}")
        await expect(page.locator("#connection")).to_have_text("Live")
        page.forwarder = forwarder if way == "forwarded" else None
        yield page
    assert not faults


async def sign_in_again(page, node):
    """In another tab, by the way that the page came."""
    tab = await page.context.new_page()
    await tab.goto(page.url + (await link_to(node)).rpartition("/")[2])
    await expect(tab.locator("#connection")).to_have_text("Live")
    await tab.close()
    await page.bring_to_front()


async def import_records(node, records):
    path = services_of(node).opened.home.path.parent / "records.ndjson"
    path.write_bytes(b"\n".join(record.body for record in records))
    await node.import_archive(path)


async def name(node, text):
    await node.publish({"type": "about", "about": node.id, "name": text})


async def fits_a_phone(page):
    await page.set_viewport_size({"width": 360, "height": 700})
    spare = "(box) => box.clientWidth - box.scrollWidth"
    return [await page.locator(box).evaluate(spare) for box in ("html", "dialog")] == [0, 0]


@in_each_setting
async def test_it_shows_a_peer_connect_and_a_message_arrive_as_text(api, nodes, setting):
    async with signed_in(api.node, setting) as page:
        await expect(page.locator("#peers")).to_contain_text("No peers yet")
        await expect(page.locator("#address")).to_have_text(api.node.address)
        await expect(page.locator("#members-panel")).to_be_hidden()
        bob = await nodes.start()
        await name(bob, NAME)
        await api.node.follow(bob.id)
        await bob.connect(api.node.address)
        await expect(page.locator("#peers tbody")).to_contain_text(f"{NAME}level")
        await bob.publish(post(MARKUP))
        await expect(page.locator("#recent li p").first).to_have_text(MARKUP)
        await api.node.append("open", [MARKUP[:20]], public=True)
        await expect(page.locator("#recent li p").first).to_have_text('["<img src=x onerror=\\""]')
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
            await expect(page.locator("#sync")).to_contain_text("7 to come")
            await expect(page.locator("#feeds td.busy")).to_have_text("7")
            await expect(page.locator("#trouble")).to_be_empty()


@in_each_setting
async def test_the_keyboard_pages_searches_and_explains_and_it_fits_a_phone(api, setting):
    authors = [Identity.from_seed(bytes([number]) * 32) for number in range(60)]
    abouts = [{"type": "about", "about": a.id, "name": f"n{n:02}"} for n, a in enumerate(authors)]
    named = [classic.create(a, None, 1, c, 1) for a, c in zip(authors, abouts, strict=True)]
    other_history = posts(3, text="another history")
    await import_records(api.node, [*named, *posts(3), other_history[2]])
    async with signed_in(api.node, setting) as page:
        rows, focused = page.locator("#feeds tbody .feed"), page.locator(":focus")
        await expect(page.locator("#forks")).to_contain_text(f"{ANN.id[:9]}…two histories by #")
        await import_records(api.node, other_history[:1])
        await expect(page.locator("#forks")).to_contain_text("two histories from #1")
        await page.press("#feeds-next", "Enter")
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
        assert await fits_a_phone(page)
        await expect(page.locator("#address")).to_be_visible()


@in_each_setting
async def test_it_leads_from_the_members_to_why_one_is_silent_and_to_its_log(nodes, setting):
    hq, relay, (busy, quiet, new) = await start_fleet(nodes, 3)
    for device, text in ((busy, "Busy"), (quiet, NAME)):
        await name(device, text)
        await device.share(LONG_LOG, hq.id)
        await device.retain(LONG_LOG, until_held_by=[hq.id])
        await device.append(LONG_LOG, {"celsius": 21.5}, MARKUP)
    await hq.share("commands", busy.id)
    await via(relay, busy, quiet, hq)
    await set_back(hq, quiet, hours=5)
    await hq.connect(invite_of(room := await nodes.start(room=True)))
    await busy.connect(invite_of(room))
    await hq.connect(tunnel(room, busy))
    async with served(hq), signed_in(hq, setting) as page:
        rows = page.locator("#members tbody tr")
        await expect(rows.first).to_contain_text(f"{NAME}silent5 h")
        await expect(rows.nth(1)).to_contain_text(f"{new.id[:9]}…never heard")
        await expect(page.locator("#peers")).to_contain_text(f"Busyvia {room.id[:9]}…")
        await expect(page.locator("#peers")).to_contain_text(f"{room.id[:9]}…room of 2")
        await page.get_by_role("button", name="silent over 1 h").click()
        await expect(rows).to_have_count(1)

        await rows.get_by_role("button").click()
        await expect(page.locator(".conclusion")).to_contain_text("Silent for 5 hours")
        await page.locator("#logs").get_by_role("button").click()
        await expect(page.locator("#values .value").last).to_have_text('{"celsius":21.5}')
        await expect(page.locator("#values .value").first).to_contain_text("<b>bold</b>")
        await expect(page.locator("#receipts")).to_contain_text("signed to #2nothing waits")
        await expect(page.locator("#holders")).to_contain_text("to #2")
        assert await fits_a_phone(page)
        is_whole = "(name) => name.scrollWidth <= name.clientWidth"
        assert await page.locator("#explain-title .feed").evaluate(is_whole)
        await page.keyboard.press("Escape")

        await hq.append("commands", "reboot")
        await page.fill("#feeds-search", "/commands")
        await page.locator("#feeds").get_by_role("button", name="/commands").click()
        await expect(page.locator("#readers")).to_have_text("Busy")


@in_each_setting
async def test_it_says_when_the_node_is_gone_and_when_another_has_taken_its_place(nodes, setting):
    node = await nodes.start("restored", secret=secret_of(nodes, await nodes.start()))
    other = await nodes.start("other")
    server = serving(node, services_of(node).opened.home, "127.0.0.1:0")
    url = await server.__aenter__()
    async with signed_in(node, setting) as page:
        await expect(page.locator("#warnings")).to_contain_text("Publishing is held")
        await page.click("#identity button")
        await expect(page.locator(".conclusion")).to_be_visible()
        await expect(page.locator(".stale")).to_have_count(0)
        assert await fits_a_phone(page)
        await server.__aexit__(None, None, None)
        await expect(page.locator("#explain-trouble")).to_contain_text("does not answer")
        await expect(page.locator("#explain-trouble")).to_contain_text("What you see is from")
        await expect(page.locator("#explanation")).to_have_class(STALE)
        async with serving(other, services_of(other).opened.home, url.removeprefix("http://")):
            await expect(page.locator("#trouble")).to_contain_text("Run ebt-node dashboard")
            await expect(page.locator("#reach")).to_have_class(STALE)
            await sign_in_again(page, other)
            await expect(page.locator("#reach")).to_contain_text(other.id)
            await expect(page.locator("#connection")).to_have_text("Live")
            await expect(page.locator("#trouble")).to_be_empty()


@pytest.mark.parametrize("browser", BROWSERS)
async def test_it_looks_stale_while_it_is_paused_or_its_requests_hang(api, browser):
    async with signed_in(api.node, f"{browser} forwarded") as page:
        await page.click("#pause")
        await expect(page.locator("#figures")).to_have_class(STALE)
        await page.click("#pause")
        await expect(page.locator(".stale")).to_have_count(0)
        page.forwarder.relaying.clear()
        await expect(page.locator("#connection")).to_have_text(re.compile("Waiting|Reconnecting"))
        await expect(page.locator("#feeds-panel")).to_have_class(STALE)
        page.forwarder.relaying.set()
        await expect(page.locator(".stale")).to_have_count(0)


async def test_firefox_signs_in_behind_a_proxy_that_leaves_the_port_out_of_host(api):
    async with signed_in(api.node, "firefox proxied", "proxy_set_header Host $host;") as page:
        await expect(page.locator("#reach")).to_contain_text(api.node.id)


async def test_it_follows_the_systems_theme_and_the_browser_refuses_markup(api):
    async with signed_in(api.node, "chromium direct") as page:
        for theme, colour in (("light", "rgb(244, 245, 247)"), ("dark", "rgb(13, 17, 23)")):
            await page.emulate_media(color_scheme=theme)
            await expect(page.locator("body")).to_have_css("background-color", colour)
        with pytest.raises(Exception, match="TrustedHTML"):
            await page.evaluate("document.body.innerHTML = '<b>'")
