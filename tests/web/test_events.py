"""The WebSocket."""

import aiohttp
import pytest

from ebt_node.node.node import services_of
from ebt_node.web import events
from ebt_node.web.server import serving
from tests.support.nodes import post


async def test_a_reader_goes_on_from_its_cursor_with_no_gap_and_no_repeat(api):
    await api.node.publish(post("before"))
    async with api.client.ws_connect("/api/events") as socket:
        live = await api.node.publish(post("live"))
        event = await socket.receive_json()
        assert (event["type"], event["message"]) == ("message", live.to_json())
    await api.node.append("sensor", 1, b"hi")
    async with api.client.ws_connect("/api/events", params={"after": event["cursor"]}) as socket:
        missed = [await socket.receive_json() for _ in range(3)]
    assert [event["type"] for event in missed] == ["message", "entry", "entry"]
    async with api.client.ws_connect(f"/api/events?after={missed[1]['cursor']}") as socket:
        assert (await socket.receive_json())["entry"]["value"] == {"$bytes": "aGk="}


async def test_it_can_start_at_the_start_and_keep_to_some_authors(api, nodes):
    bob = await nodes.start()
    message = await bob.publish(post())
    await api.node.follow(bob.id)
    await api.node.sync(bob.address)
    query = {"after": "start", "feed": bob.id}
    async with api.client.ws_connect("/api/events", params=query) as socket:
        assert (await socket.receive_json())["message"]["key"] == message.id


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"params": {"after": "nonsense"}}, 400),
        ({"params": {"after": f"{'0' * 16}-1-1"}}, 400),
        ({"params": {"feed": "nonsense"}}, 400),
        ({"origin": "http://other.example"}, 403),
    ],
)
async def test_a_bad_request_is_refused_before_the_upgrade(api, options, status):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
        await api.client.ws_connect("/api/events", **options)
    assert refused.value.status == status


async def test_sockets_are_limited(api, monkeypatch):
    monkeypatch.setattr(events, "MAX_SOCKETS", 1)
    async with api.client.ws_connect("/api/events"):
        with pytest.raises(aiohttp.WSServerHandshakeError, match="429"):
            await api.client.ws_connect("/api/events")


async def test_a_stream_that_meets_a_bug_says_so_and_closes(api, monkeypatch):
    async def broken(after, wanted, *, live):
        yield 1 / 0

    logged = []
    monkeypatch.setattr(services_of(api.node).change_reader, "steps", broken)
    monkeypatch.setattr(events.log, "exception", logged.append)
    async with api.client.ws_connect("/api/events") as socket:
        assert (await socket.receive_json())["error"]["code"] == "internal"
        assert (await socket.receive()).data == aiohttp.WSCloseCode.INTERNAL_ERROR
    assert len(logged) == 1


async def test_a_node_that_stops_says_so(nodes):
    node = await nodes.start("ann")
    home = services_of(node).opened.home
    async with aiohttp.ClientSession() as client:
        async with serving(node, home, "127.0.0.1:0") as url:
            headers = {"Authorization": f"Bearer {home.token.read_text()}"}
            socket = await client.ws_connect(f"{url}/api/events", headers=headers)
        assert (await socket.receive()).data == aiohttp.WSCloseCode.GOING_AWAY
