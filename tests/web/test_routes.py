"""What the routes do."""

import asyncio
import io
import json
from unittest.mock import AsyncMock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ebt_node import NetworkError
from ebt_node.storage.encoding import canonical
from ebt_node.web.bodies import MAX_JSON_BYTES
from tests.support.nodes import post


async def pages(api, path):
    found = []
    while path:
        async with api.client.get(path) as response:
            found.append(await response.json())
            path = response.links and response.links["next"]["url"].raw_path_qs
    return found


async def test_a_published_message_is_read_back_as_it_was_signed(api):
    content = {"type": "post", "text": "<b>\x1b é", "whole": 2.0, "tiny": 1e-7}
    message = await api.post("/api/publish", content, expect=1)
    assert await api.post("/api/publish", content, expect=1) == message
    assert await api.get("/api/messages", feed=api.node.id) == [message]
    async with api.client.get("/api/message", params={"id": message["key"]}) as response:
        assert await response.read() == canonical.compact(message)
    assert await api.get("/api/clock") == {api.node.id: 1}
    refused = await api.post("/api/publish", post(), 409, expect=5)
    assert refused["error"]["code"] == "publish_refused"


async def test_pages_link_to_the_next_in_either_direction(api):
    await api.post("/api/publish/many", [post(number) for number in range(6)])
    await api.post("/api/append", {"log": "a b&c", "values": [1.0, {"$bytes": "aGk="}, None]})

    async def sequences(query):
        found = await pages(api, f"/api/messages?feed=me&{query}")
        return [[item["value"]["sequence"] for item in page] for page in found]

    assert await sequences("from=2&limit=3") == [[2, 3, 4], [5, 6, 7]]
    assert await sequences("from=2&to=6&limit=3&reverse=true") == [[6, 5, 4], [3, 2]]
    entries = await pages(api, "/api/messages?feed=me&log=a%20b%26c&limit=2")
    assert [[e["value"] for e in page] for page in entries] == [[1.0, {"$bytes": "aGk="}], [None]]
    changes = await pages(api, "/api/changes?limit=4")
    assert [len(page) for page in changes] == [4, 4, 2]
    assert await api.get("/api/changes", after=changes[-1][-1]["cursor"]) == []


async def test_a_plus_that_was_not_escaped_still_names_its_feed(api):
    feed = f"@{'+' * 42}A=.ed25519"
    assert (await api.get(f"/api/explain?feed={feed}"))["feed"] == feed


async def test_peers_are_managed_and_counted(api, nodes):
    bob = await nodes.start()
    await bob.publish(post())
    await bob.append("sensor", 1, 2)
    await api.post("/api/follow", {"feed": bob.id})
    assert (await api.post("/api/sync", {"address": bob.address}))["received"] == 2
    assert (await api.post("/api/sync", {"address": bob.address, "logs": ["s*"]}))["received"] == 2
    await bob.append("sensor", 3)
    assert (await api.post("/api/sync", {"address": bob.address}))["received"] == 0
    await api.post("/api/connect", {"address": bob.address})
    assert [peer["id"] for peer in await api.get("/api/peers")] == [bob.id]
    async with api.client.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    figures = {sample.name: sample.value for family in families for sample in family.samples}
    assert (figures["ebt_node_peers"], figures["ebt_node_messages_received_total"]) == (1, 4)
    await api.post("/api/disconnect", {"peer": bob.id}, 204)
    address = bob.address
    await nodes.stop(bob)
    assert (await api.post("/api/connect", {"address": address}, 424))["error"]["code"] == "network"


async def test_a_sync_may_reach_further_than_the_node_does(api, nodes):
    chain = [api.node, *await nodes.several(3)]
    await chain[3].publish(post())
    for near, far in (chain[2:4], chain[1:3]):
        await near.follow(far.id)
        await near.sync(far.address)
    await api.node.follow(chain[1].id)
    await api.post("/api/sync", {"address": chain[1].address})
    assert chain[3].id not in await api.get("/api/clock")
    await api.post("/api/sync", {"address": chain[1].address, "hops": 3})
    assert chain[3].id in await api.get("/api/clock")


async def test_archives_go_in_and_out(api, nodes):
    bob, archive = await nodes.start(), io.BytesIO()
    await bob.publish_many([post(1), post(2)])
    await bob.export_archive(archive)
    async with api.client.post("/api/import", data=archive.getvalue() + b"oops\n") as response:
        done = await response.json()
    assert (done["imported"], done["rejected"], done["problems"][0][:7]) == (2, 1, "line 3:")
    async with api.client.get("/api/export", params={"feed": bob.id}) as response:
        lines = (await response.text()).splitlines()
    assert [json.loads(line)["value"]["content"] for line in lines] == [post(1), post(2)]
    await api.get("/api/export", 404, feed="me")


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/api/publish", b"", 400, "not JSON"),
        ("POST", "/api/publish", b"{", 400, "not JSON"),
        ("POST", "/api/publish", b"\xff", 400, "UTF-8"),
        ("POST", "/api/publish", b"[" * 100_000, 400, "nested"),
        ("POST", "/api/publish", b"[1]", 400, "must be a JSON object or text"),
        ("POST", "/api/publish", b'{"text": "hi"}', 400, '"type"'),
        ("POST", "/api/publish", b'{"type": "post", "x": 1e999}', 400, "infinite"),
        ("POST", "/api/publish", b" " * (MAX_JSON_BYTES + 1), 413, "over the limit"),
        ("POST", "/api/follow", b"[]", 400, "must be a JSON object"),
        ("POST", "/api/follow", b"", 400, "feed is missing"),
        ("POST", "/api/follow", b'{"feed": "\\ud800"}', 400, "not a feed id"),
        ("POST", "/api/append", b'{"log": "a", "values": []}', 400, "nothing to append"),
        ("GET", "/api/messages?feed=me&limit=0", None, 400, "from 1 to 10000"),
        ("GET", "/api/messages?feed=me&limit=10001", None, 400, "from 1 to 10000"),
        ("GET", "/api/messages?feed=me&from=x", None, 400, "from must be a whole number"),
        ("GET", "/api/messages?feed=me&feed=me", None, 400, "must be text"),
        (
            "GET",
            "/api/messages?feed=me&lmit=1",
            None,
            400,
            "no parameter 'lmit'; did you mean limit?",
        ),
        ("GET", "/api/events", None, 400, "WebSocket"),
        ("GET", "/api/publish", None, 405, "another method"),
        ("GET", "/api/nothing", None, 404, "no such route"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_request_gets_one_shape_of_error(api, method, path, body, status, cause):
    async with api.client.request(method, path, data=body and io.BytesIO(body)) as response:
        assert response.status == status
        error = (await response.json())["error"]
    assert error.keys() == {"code", "message"} and cause in error["message"]
    assert await api.node.clock() == {}


async def test_too_large_a_blob_is_refused_before_the_rest_of_it_is_sent(api):
    host, port = api.url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    head = f"Host: {host}\r\nAuthorization: Bearer {api.home.token.read_text()}"
    writer.write(
        f"POST /api/blobs HTTP/1.1\r\n{head}\r\nContent-Length: {1 << 30}\r\n\r\n".encode()
    )
    writer.write(bytes(5 << 20))
    assert b" 400 " in await reader.readline()
    await reader.readuntil(b"the blob is larger")
    writer.close()


async def test_the_status_gives_the_address(api):
    assert (await api.get("/api/status"))["address"] == api.node.address


@pytest.mark.parametrize("verb", ["connect", "sync"])
@pytest.mark.parametrize("host", ["0.0.0.0", "127.0.0.1"])
async def test_a_failed_dial_of_every_interface_names_the_cure(api, monkeypatch, verb, host):
    monkeypatch.setattr(api.node, verb, AsyncMock(side_effect=NetworkError("refused")))
    failed = await api.post(f"/api/{verb}", {"address": f"net:{host}:1~shs:KEY"}, 424)
    assert ("in place of 0.0.0.0" in failed["error"]["message"]) == (host == "0.0.0.0")
