"""`subscribe`, `broadcast` and `topics` through real `serve` processes, and their routes."""

import json

import aiohttp
import pytest

from tests.support.commands import eventually

pytestmark = pytest.mark.slow


def test_messages_cross_a_libp2p_link_between_two_served_nodes(homes):
    ann, bob = homes("ann"), homes("bob")
    for command in (["subscribe", "chat"], ["broadcast", "chat", "hi"]):
        assert "needs a running node" in ann.fails(*command)
    served = ann.serve("--libp2p", "127.0.0.1:0")
    sender = bob.serve("--connect", served.ready["libp2p"]).id
    assert "nobody got" in bob.fails("broadcast", "other", "unheard")
    program = ann.start("subscribe", "chat", "--count", 3, "--json")
    person = ann.start("subscribe", "chat", "--count", 3)
    for reader in (program, person):
        assert reader.stderr.readline() == b"Subscribed to chat.\n"
    assert ann.one("topics") == {"topic": "chat", "subscriptions": 2, "eager": [], "lazy": []}
    sent = bob.one("broadcast", "chat", "héllo", "--min-peers", 1)
    assert sent == {"topic": "chat", "peers": 1, "subscriptions": 0}
    bob.run("broadcast", "chat", "--file", "-", input=b"\xff\x00")
    bob.run("broadcast", "chat", "\x1b[2J\nforged line")
    assert [json.loads(line) for line in program.stdout] == [
        {"topic": "chat", "from": sender, "text": "héllo"},
        {"topic": "chat", "from": sender, "data": "/wA="},
        {"topic": "chat", "from": sender, "text": "\x1b[2J\nforged line"},
    ]
    assert person.stdout.read().decode().splitlines() == [
        f"{sender}: héllo",
        f"{sender} (base64): /wA=",
        rf"{sender}: \x1b[2J\nforged line",
    ]
    assert program.wait() == person.wait() == 0
    assert "limit of 1,048,576" in bob.fails("broadcast", "t", "--file", "-", input=bytes(2 << 20))
    assert "TEXT or --file" in bob.fails("broadcast", "chat", status=2)
    assert "0 of 1" in bob.fails("broadcast", "t", "x", "--min-peers", 1, "--timeout", 0.1)


def test_a_killed_subscriber_leaves_its_topic(homes):
    ann = homes("ann")
    ann.serve()
    reader = ann.start("subscribe", "chat")
    reader.stderr.readline()
    assert "chat" in ann.run("topics").stdout
    reader.kill()
    eventually(lambda: not ann.json("topics"))


async def test_an_app_subscribes_and_broadcasts_over_http(homes):
    served = homes("ann").serve("--router", "episub")
    headers = {"Authorization": f"Bearer {served.token}"}
    async with (
        aiohttp.ClientSession(served.http, headers=headers) as http,
        http.ws_connect("/api/events?topic=chat&topic=news&messages=false") as socket,
        http.get("/api/subscribe?topic=news&count=1") as stream,
    ):
        while sum(t["subscriptions"] for t in await (await http.get("/api/topics")).json()) < 3:
            pass
        for body in ({"topic": "chat", "text": "hi"}, {"topic": "news", "data": "/wA="}):
            answer = await http.post("/api/broadcast", json=body)
            here = {"chat": 1, "news": 2}[body["topic"]]
            assert await answer.json() == {
                "topic": body["topic"],
                "peers": 0,
                "subscriptions": here,
            }
            assert await socket.receive_json() == {"type": "topic", "from": served.id, **body}
        assert json.loads(await stream.read()) == {"from": served.id, **body}
        for bad in ({}, {"text": "a", "data": ""}, {"data": "é"}, {"text": "a", "min_peers": -1}):
            assert (await http.post("/api/broadcast", json={"topic": "t", **bad})).status == 400
        assert (await http.get("/api/subscribe?topic=")).status == 400
        largest = {"topic": "t", "text": "\n" * (1 << 20)}
        assert (await http.post("/api/broadcast", json=largest)).status == 200
