"""Web apps of other origins."""

from contextlib import closing

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from ebt_node import InvalidInputError
from ebt_node.client.client import Client
from ebt_node.config.loading import load_config
from ebt_node.node.node import services_of
from ebt_node.web.operations.signing_in import sign_in_link
from ebt_node.web.server import serving
from tests.support.browser import browser_page
from tests.support.nodes import post
from tests.web.conftest import APP

ALLOWED = "Access-Control-Allow-Origin"
PREFLIGHT = {"Access-Control-Request-Method": "POST"}


@pytest.mark.parametrize(
    ("typed", "sent"),
    [
        ("HTTPS://App.Example.org:443/", "https://app.example.org"),
        ("http://app.example.org:443", "http://app.example.org:443"),
        (" 'http://localhost:80' ", "http://localhost"),
        ("app.example.org", "https://app.example.org"),
        ("localhost:5173", "http://localhost:5173"),
        ("127.0.0.1:3000/", "http://127.0.0.1:3000"),
        ("http://[0:0::1]:3000", "http://[::1]:3000"),
        ("https://Bücher.example", "https://xn--bcher-kva.example"),
        ("tauri://localhost", "tauri://localhost"),
    ],
)
def test_an_origin_is_taken_as_people_type_it(typed, sent):
    assert load_config(None, {"http_origins": [typed]}).http_origins == (sent,)


@pytest.mark.parametrize(
    "typed",
    [
        *("*", "https://*.example.org", "http://localhost:*", "null", "file:///app.html", ""),
        *("https://", "https://a@b.example", "https://a.example:70000", "https://a b", "http://["),
        "https://ann.example/app",
    ],
)
def test_what_is_not_exactly_one_origin_is_refused(typed):
    with pytest.raises(InvalidInputError, match="http_origins"):
        load_config(None, {"http_origins": [typed]})


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": APP}, 204),
        ({"Origin": APP, "Host": "app.example"}, 403),
        ({"Origin": APP.replace("https", "http")}, 403),
        ({"Origin": f"{APP}:8443"}, 403),
        ({"Origin": f"{APP}.other.example"}, 403),
    ],
)
async def test_a_preflight_passes_for_the_listed_origin_and_this_host(stranger, headers, status):
    async with stranger.options("/api/publish", headers=headers | PREFLIGHT) as response:
        assert response.status == status
        assert (ALLOWED in response.headers) == (headers["Origin"] == APP)
        assert "Access-Control-Allow-Credentials" not in response.headers


async def test_a_listed_origin_needs_a_token_and_gets_no_session(api, stranger):
    with closing(Client(api.home)) as client:
        link = (await client.call(sign_in_link)).url.removeprefix(api.url)
    origin = {"Origin": APP}
    assert (await stranger.post("/api/publish", json=post(), headers=origin)).status == 401
    assert (await stranger.post(link, headers=origin)).status == 403
    session = {"Authorization": f"Bearer {(await (await stranger.post(link)).json())['session']}"}
    assert (await stranger.get("/api/status", headers=session)).status == 200
    assert (await stranger.get("/api/status", headers=session | origin)).status == 403
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await stranger.ws_connect("/api/events", origin=APP)


CALL = """async ([url, token, body]) => {
    const headers = {Authorization: `Bearer ${token}`, "Content-Type": "application/json"};
    const answer = await fetch(url, {headers, method: body ? "POST" : "GET", body});
    return {body: await answer.json(), ...Object.fromEntries(answer.headers)};
}"""
LISTEN = """([url, token]) => new Promise((opened, failed) => {
    const socket = new WebSocket(url, ["bearer", token]), events = [];
    window.heard = new Promise(done => socket.onclose = ({code}) => done({events, code}));
    window.first = new Promise(done => socket.onmessage = ({data}) => {
        events.push(JSON.parse(data));
        done();
    });
    socket.onopen = opened;
    socket.onerror = () => failed(new Error("refused"));
})"""


@pytest.mark.slow
async def test_a_page_on_another_port_calls_the_api_from_a_real_browser(nodes):
    async def empty_page(request):
        return web.Response(text="<title>An app</title>", content_type="text/html")

    async with RawTestServer(empty_page) as app, browser_page() as page:
        node = await nodes.start("ann", settings={"http_origins": f"localhost:{app.port}/"})
        writer, reader = await node.create_token(), await node.create_token(read_only=True)
        async with serving(node, services_of(node).opened.home, "127.0.0.1:0") as url:

            async def call(path, token, body=None):
                return await page.evaluate(CALL, [url + path, token, body])

            events = [f"{url.replace('http', 'ws')}/api/events?feed=me", reader]
            await page.goto(f"http://localhost:{app.port}")
            await page.evaluate(LISTEN, events)
            message = (await call("/api/publish", writer, '{"type": "post"}'))["body"]
            await page.evaluate("first")
            failures = [
                await call("/api/publish", reader, '{"type": "post"}'),
                await call("/api/whoami", "wrong"),
                await call("/api/nothing", reader),
                await call("/api/events?feed=nonsense", reader),
            ]
            codes = [failure["body"]["error"]["code"] for failure in failures]
            assert codes == ["forbidden", "unauthorized", "not_found", "invalid_input"]
            await node.revoke_token(reader)
            heard = await page.evaluate("heard")
            assert [event["type"] for event in heard["events"]] == ["message", "error"]
            assert (heard["events"][0]["message"], heard["code"]) == (message, 1008)
            await node.publish(post())
            changes = await call("/api/changes?limit=1&wait=1", writer)
            assert changes["ebt-cursor"] in changes["link"]

            await page.goto(f"http://127.0.0.1:{app.port}")  # The same server, by another name.
            with pytest.raises(Exception, match="Failed to fetch"):
                await call("/api/whoami", writer)
            with pytest.raises(Exception, match="refused"):
                await page.evaluate(LISTEN, [events[0], writer])
