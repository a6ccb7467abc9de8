"""Filters and long polling on `/api/changes`, `/api/messages` and `/api/events`."""

import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp
import pytest

from ebt_node.node.node import services_of
from ebt_node.storage.feeds import changes
from ebt_node.web import long_polls
from ebt_node.web.server import serving
from tests.support.nodes import post

LONG = long_polls.MAX_WAIT_SECONDS
ROUTES = ["/api/changes?log=sensor", "/api/messages?feed=me&log=sensor"]


@pytest.fixture
def waits(monkeypatch):
    """A queue that gets "began" and "ended" for each wait in the server."""
    seen, waiting = asyncio.Queue(), long_polls.LongPolls.waiting

    @asynccontextmanager
    async def watched(self, seconds):
        async with waiting(self, seconds):
            seen.put_nowait("began")
            try:
                yield
            finally:
                seen.put_nowait("ended")

    monkeypatch.setattr(long_polls.LongPolls, "waiting", watched)
    return seen


async def ask(client, path, **options):
    async with client.get(path, **options) as response:
        return response.status, await response.json(), response.headers


async def start_poll(waits, client, path, **options):
    task = asyncio.create_task(ask(client, f"{path}&wait={LONG}", **options))
    assert await waits.get() == "began"
    return task


def values(page):
    return [item.get("message", item)["value"] for item in page]


async def fetch_log(node, author, log):
    await node.request(author.id, log=log)
    await node.sync(author.address)


async def test_pages_and_events_keep_to_the_same_feeds_and_logs(api, nodes):
    bob, cat = await nodes.several(2)
    for name, node in (("ann", api.node), ("bob", bob), ("cat", cat)):
        for log in ("sensor-1", "other"):
            await node.append(log, f"{name} {log}", public=True)
            if node is not api.node:
                await fetch_log(api.node, node, log)
    for query, expected in (
        ([("log", "sensor-*")], ["ann sensor-1", "bob sensor-1", "cat sensor-1"]),
        ([("log", "*"), ("feed", bob.id)], ["bob sensor-1", "bob other"]),
        ([("log", "other"), ("feed", "me"), ("feed", cat.id)], ["ann other", "cat other"]),
    ):
        assert values((await ask(api.client, "/api/changes", params=query))[1]) == expected
        query.append(("after", "start"))
        async with api.client.ws_connect("/api/events", params=query) as socket:
            assert [(await socket.receive_json())["entry"]["value"] for _ in expected] == expected


@pytest.mark.parametrize("path", ROUTES)
async def test_a_poll_answers_with_the_first_item_that_it_asked_for(api, waits, path):
    poll = await start_poll(waits, api.client, path)
    await api.node.publish(post())
    await api.node.append("other", 0)
    await api.node.append("sensor", 1, 2)
    assert values((await poll)[1]) == [1, 2]
    assert values(await api.get(f"{path}&wait={LONG}")) == [1, 2]


@pytest.mark.parametrize("path", ROUTES)
async def test_a_poll_whose_time_is_up_gives_an_empty_page(api, path):
    assert await api.get(f"{path}&wait=0.01") == []


async def test_the_cursor_passes_what_does_not_match_and_misses_nothing(api, monkeypatch):
    monkeypatch.setattr(changes, "PAGE_PASSED", 2)
    await api.node.append("sensor", 1, 2, 3)
    await api.node.publish_many(map(post, range(5)))
    query, pages = {"log": "sensor", "limit": 2, "wait": 0.01, "after": "start"}, []
    for more in ((), (), (), (4,), ()):
        if more:
            await api.node.append("sensor", *more)
        _, page, headers = await ask(api.client, "/api/changes", params=query)
        query["after"] = headers["Ebt-Cursor"]
        pages.append(values(page))
        if "Link" not in headers:
            assert await api.get("/api/changes", after=query["after"]) == []
    assert pages == [[1, 2], [3], [], [4], []]


async def test_polls_are_limited_and_one_whose_client_leaves_makes_room(api, waits, monkeypatch):
    monkeypatch.setattr(long_polls, "MAX_WAITING", 1)
    leaving = await start_poll(waits, api.client, ROUTES[0])
    assert (await api.get(f"{ROUTES[1]}&wait=1", 429))["error"]["code"] == "too_many"
    assert await api.get(ROUTES[1]) == []
    leaving.cancel()
    assert await waits.get() == "ended"
    assert await api.get(f"{ROUTES[1]}&wait=0.01") == []


@pytest.mark.parametrize("path", ROUTES)
async def test_revoking_a_token_ends_its_poll(api, stranger, waits, path):
    token = await api.node.create_token(read_only=True)
    poll = await start_poll(waits, stranger, path, headers={"Authorization": f"Bearer {token}"})
    await api.node.revoke_token(token)
    status, answer, _ = await poll
    assert status == 401 and "revoked" in answer["error"]["message"]


async def test_a_node_that_stops_answers_its_polls(nodes, waits):
    node = await nodes.start("ann")
    home = services_of(node).opened.home
    async with aiohttp.ClientSession() as client:
        async with serving(node, home, "127.0.0.1:0") as url:
            client.headers["Authorization"] = f"Bearer {home.token.read_text()}"
            polls = [await start_poll(waits, client, url + path) for path in ROUTES]
        assert [(await poll)[:2] for poll in polls] == [(200, []), (200, [])]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/api/changes?wait=301", "from 0 to 300"),
        ("/api/changes?wait=-1", "from 0 to 300"),
        ("/api/changes?log=", "pattern"),
        ("/api/changes?feed=bob", "not a feed id"),
        ("/api/events?log=", "pattern"),
        ("/api/messages?feed=me&reverse=true&wait=1", "choose one"),
    ],
)
async def test_a_bad_filter_or_wait_is_refused(api, path, cause):
    assert cause in (await api.get(path, 400))["error"]["message"]


async def test_a_gap_gives_the_cursor_to_go_on_from(api, nodes):
    bob = await nodes.start()
    await bob.append("sensor", 1, public=True)
    cursor = (await api.get("/api/cursor"))["cursor"]
    await api.node.request(bob.id, log="sensor", keep=1)
    for value in (2, 3, 4):
        await api.node.sync(bob.address)
        await bob.append("sensor", value)
    query = {"log": "sensor", "after": cursor}
    status, _, headers = await ask(api.client, "/api/changes", params=query)
    assert status == 404
    while status == 404:
        query["after"] = headers["Ebt-Cursor"]
        status, page, headers = await ask(api.client, "/api/changes", params=query)
    assert values(page)[-1] == 3


async def test_a_closed_log_names_its_cure_and_comes_once_it_is_shared(api, nodes, waits, caplog):
    bob, log = await nodes.start(), "sénsor"
    await bob.append(log, 1, 2)
    await fetch_log(api.node, bob, log)
    refused = (await api.get("/api/messages", 403, feed=bob.id, log=log, wait=LONG))["error"]
    assert refused["code"] == "private_log" and "ebt-node share" in refused["message"]
    _, page, headers = await ask(api.client, "/api/changes?log=*")
    assert page == [] and json.loads(headers["Ebt-Warning"]) == refused["message"]
    async with api.client.ws_connect("/api/events?after=start&log=*") as socket:
        assert await socket.receive_json() == {"type": "closed", "error": refused}
        poll = await start_poll(
            waits, api.client, f"/api/changes?log=*&after={headers['Ebt-Cursor']}"
        )
        await bob.share(log, api.node.id)
        await api.node.sync(bob.address)
        assert values((await poll)[1]) == [1, 2]
        assert (await socket.receive_json())["entry"]["value"] == 1
    assert "private" not in caplog.text


async def test_a_reader_that_was_shut_out_is_told_so(api, nodes):
    bob = await nodes.start()
    await bob.share("sensor", api.node.id)
    await bob.append("sensor", 1)
    await bob.unshare("sensor", api.node.id)
    await bob.append("sensor", 2)
    await fetch_log(api.node, bob, "sensor")
    query = {"feed": bob.id, "log": "sensor"}
    _, page, headers = await ask(api.client, "/api/messages", params=query)
    assert values(page) == [1] and "entry 2" in headers["Ebt-Warning"]
    for wait in (0, 0.01):
        refused = await api.get("/api/messages", 403, wait=wait, **query, **{"from": 2})
        assert refused["error"]["code"] == "private_log"


@pytest.mark.slow
def test_the_command_filters_and_goes_on_across_a_restart_of_serve(homes):
    ann = homes("ann")
    ann.run("append", "sensor-1", "1")
    ann.run("append", "other", "2")
    (first,) = ann.json("changes", "--feed", "me", "--log", "sensor-*")
    served = ann.serve()
    live = ann.start("changes", "--after", first["cursor"], "--log", "*", "--live")
    assert live.stdout.readline().split()[::4] == [f"{served.id}/other".encode(), b"2"]
    served.stop()
    ann.run("append", "sensor-1", "3")
    assert live.stdout.readline().split()[::4] == [f"{served.id}/sensor-1".encode(), b"3"]


@pytest.mark.parametrize("route", ["/api/changes", "/api/private", "/api/records"])
async def test_start_is_a_cursor_on_every_route(api, route):
    await api.node.publish_private(post(), [api.node.id])
    page = await api.get(route, after="start")
    assert (
        page == await api.get(route) and len(page["records"] if "records" in route else page) == 1
    )
    await api.get(route, after="begin", status=400)
