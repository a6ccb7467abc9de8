"""Topics say who got a message, respect blocks, and give out addresses that can be dialled."""

import asyncio
import json
import logging
import socket

import pytest
import uvloop

from ebt_node import Node
from tests.support.commands import PATIENCE_SECONDS, eventually
from tests.support.namespaces import Lan
from tests.support.nodes import eventually as polled
from tests.support.topics import LOOPBACK, heard, topics


@pytest.mark.slow
def test_broadcast_fails_when_nobody_got_the_message(homes):
    ann = homes("ann")
    ann.serve()
    assert "nobody got the message" in ann.fails("broadcast", "chat", "hi")
    done = ann.run("broadcast", "chat", "hi", "--json", status=1)
    assert "nobody got the message" in done.stderr
    assert json.loads(done.stdout) == {"topic": "chat", "peers": 0, "subscriptions": 0}

    reader = ann.start("subscribe", "chat", "--count", 1)
    assert b"Subscribed" in reader.stderr.readline()
    assert "Only subscribers on this node" in ann.run("broadcast", "chat", "hi").stderr
    assert reader.stdout.read().endswith(b": hi\n")


@pytest.mark.slow
def test_a_subscriber_that_the_node_leaves_short_of_its_count_fails(homes):
    ann = homes("ann")
    served, reader = ann.serve(), ann.start("subscribe", "chat", "--count", 1)
    assert b"Subscribed" in reader.stderr.readline()
    served.stop()
    assert reader.wait(PATIENCE_SECONDS) == 1
    assert b"the node stopped" in reader.stderr.read()


def test_broadcasts_work_on_uvloop():
    """With so short a heartbeat, the next one is often due already when its timer is set."""
    settings = topics(gossipsub={"heartbeat": 0.001})

    async def exchange():
        async with Node(None, settings=settings) as ann, ann.subscribe("chat") as chat:
            for number in range(600):
                await ann.broadcast("chat", str(number))
            return await heard(chat, 600)

    assert uvloop.run(exchange()) == [b"%d" % number for number in range(600)]


async def learn_of_block(relay, author, blocked):
    await author.block(blocked)
    await relay.follow(author.id)
    await relay.connect(author.address)
    async with asyncio.timeout(PATIENCE_SECONDS):
        await anext(relay.read(author.id, live=True))


@pytest.mark.parametrize(
    ("router", "place"),
    [("gossipsub", "address"), ("gossipsub", "libp2p_address"), ("episub", "address")],
)
async def test_a_relay_passes_no_message_to_a_peer_whom_its_author_blocks(nodes, router, place):
    ann, relay, eve = await nodes.several(3, router=router, libp2p=LOOPBACK)
    await learn_of_block(relay, ann, eve.id)
    await eve.connect(getattr(relay, place))
    async with relay.subscribe("chat") as near, eve.subscribe("chat") as far:
        await relay.broadcast("chat", "before", min_peers=1)
        assert await heard(far) == [b"before"]
        await ann.broadcast("chat", "not for Eve", min_peers=1)
        assert await heard(near, 2) == [b"before", b"not for Eve"]
        await relay.broadcast("chat", "after")
        assert await heard(far) == [b"after"]


async def test_an_onion_name_that_a_member_gives_out_is_not_looked_up(nodes, monkeypatch, caplog):
    asked, look_up = [], socket.getaddrinfo

    def offline(host, *arguments, **options):
        if ".onion" not in str(host):
            return look_up(host, *arguments, **options)
        asked.append(host)
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", offline)
    caplog.set_level(logging.DEBUG, "ebt_node")
    first = await nodes.start()
    await nodes.start(external="hidden.onion", join=first.address)
    await nodes.start(listen=None, join=first.address)
    await polled(lambda: asked or "needs Tor" in caplog.text)
    assert not asked


@pytest.mark.slow
def test_nodes_that_listen_everywhere_are_reached_from_other_machines(homes):
    ann, bob, cat = homes("ann"), homes("bob"), homes("cat")
    everywhere = "--listen", "0.0.0.0:8008", "--libp2p", "0.0.0.0:4001"
    with Lan() as lan:
        for number, home in enumerate((ann, bob, cat), 1):
            home.prefix = lan.host(f"10.9.0.{number}")
        first = ann.serve(*everywhere)
        assert first.ready["libp2p"].startswith("/ip4/10.9.0.1/tcp/4001/")
        seed = f"net:10.9.0.1:8008~{first.address.partition('~')[2]}"
        members = [home.serve(*everywhere, "--join", seed) for home in (bob, cat)]

        def dialled():
            return {
                str(peer["address"]).partition("~")[0]
                for peer in bob.json("peers") + cat.json("peers")
            }

        eventually(lambda: dialled() & {"net:10.9.0.2:8008", "net:10.9.0.3:8008"})
        assert bob.one("connect", first.ready["libp2p"])["connected"]
        for served in (first, *members):
            served.stop()
