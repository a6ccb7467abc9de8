"""Whom a node lets in and dials, and the address that it gives out."""

import asyncio
import base64
import json
import socket
import subprocess
import sys

import pytest

from ebt_node import EbtError, NetworkError
from ebt_node.errors import RemoteError
from ebt_node.netproto.ssb import lan as lan_wire
from tests.support import commands
from tests.support.namespaces import Lan
from tests.support.nodes import collect, eventually, post
from tests.support.pub import source, take, visiting
from tests.support.signed import ANN, BOB
from tests.support.ssb_peer import AppPeer
from tests.support.ssb_wire import Server, pass_time, raw_server

SEED = base64.b64encode(bytes(32)).decode()
ROOM_SEED = "SSB+Room+PSK3TLYC2T86EHQCUHBUHASCASE18JBV24="
KEY = ANN.id[1:45]


@pytest.fixture
def lan():
    with Lan() as network:
        yield network


async def connected(node):
    return {peer.id for peer in await node.peers() if peer.connected}


async def until_connected(node, ids):
    async def check():
        return await connected(node) == ids

    await eventually(check)


async def opening_notes(connection, notes):
    stream = connection.open("ebt.replicate", {"version": 3, "format": "classic"})
    (first, *_) = await take(stream, 1)
    stream.send_json(notes)
    return stream, first.json()


async def test_an_invited_member_that_is_unfollowed_is_hung_up_on(nodes):
    listed, member = await nodes.several(2)
    pub = await nodes.start(allow=[listed.id])
    await listed.connect(pub.address)
    await member.use_invite(await pub.create_invite())
    await until_connected(pub, {listed.id, member.id})
    await pub.unfollow(member.id)
    assert await connected(pub) == {listed.id}


async def test_a_pub_with_an_allow_list_may_dial_its_invited_member(nodes):
    pub, member = await nodes.start(allow=[ANN.id]), await nodes.start()
    await member.use_invite(await pub.create_invite())
    await member.disconnect(pub.id)
    await until_connected(pub, set())
    assert (await pub.connect(member.address)).connected


async def test_a_revoked_invite_ends_its_connection_and_tells_of_no_follow(nodes):
    pub = await nodes.start(allow=[ANN.id])
    await pub.follow(ANN.id)
    code = await pub.create_invite()
    async with visiting(code) as guest:
        await guest.call("whoami")
        await pub.revoke_invite(code)
        with pytest.raises(NetworkError):
            await guest.call("whoami")
    async with visiting(code) as guest:
        for feed in (ANN.id, BOB.id):
            with pytest.raises(RemoteError, match="invite has expired"):
                await guest.call("invite.use", {"feed": feed})


async def test_an_invites_key_that_is_blocked_is_refused(nodes):
    pub = await nodes.start()
    code = await pub.create_invite()
    await pub.block((await pub.invites())[0].id)
    with pytest.raises(NetworkError, match="refuses us"):
        await (await nodes.start()).use_invite(code)


async def test_one_feed_that_redeems_twice_at_once_spends_one_use(nodes):
    pub = await nodes.start()
    async with visiting(await pub.create_invite(5)) as guest:
        calls = [guest.call("invite.use", {"feed": ANN.id}) for _ in range(3)]
        await asyncio.gather(*calls, return_exceptions=True)
    assert (await pub.invites())[0].used == 1


async def test_several_who_share_an_invites_key_may_each_do_what_a_stranger_may(nodes):
    pub = await nodes.start()
    code = await pub.create_invite(2)
    async with visiting(code) as first, visiting(code) as second:
        await first.call("invite.use", {"feed": ANN.id})
        await second.call("invite.use", {"feed": BOB.id})
        streams = [(await opening_notes(one, {pub.id: 4}))[0] for one in (first, second)]
        await pub.publish(post("for both"))
        for stream in streams:
            while not any(b"for both" in packet.body for packet in await take(stream, 1)):
                assert not stream.ended
        assert len(await source(first, "createHistoryStream", {"id": pub.id})) == 3


async def test_what_one_holder_of_an_invites_key_declines_is_offered_to_the_next(nodes):
    pub, bob = await nodes.several(2)
    await bob.publish(post())
    await pub.follow(bob.id)
    await pub.sync(bob.address)
    code = await pub.create_invite()
    for _ in range(2):
        async with visiting(code) as guest:
            _, notes = await opening_notes(guest, {pub.id: 2, bob.id: -1})
            assert bob.id in notes

            async def is_level():
                return any(peer.level for peer in await pub.peers())

            await eventually(is_level)
        await until_connected(pub, set())


@pytest.mark.interop
async def test_an_app_that_redials_with_the_invites_key_replicates(nodes, tmp_path):
    pub = await nodes.start()
    async with AppPeer(tmp_path / "app") as app:
        for feed in (app.id, pub.id):
            await app.call("request", feed=feed)
        await app.call("invite_accept", invite=await pub.create_invite())
        # An app that redials mid-write asks for the message again, and ssb-db2 drops that batch.
        await asyncio.wait_for(app.call("wait", feed=pub.id, seq=1), 30)
        await app.call("redial")
        await app.call("publish", content=post("from the app"))
        await pub.publish(post("from the pub"))
        await asyncio.wait_for(app.call("wait", feed=pub.id, seq=2), 30)

        async def has_arrived():
            return (await pub.clock()).get(app.id) == 3

        await eventually(has_arrived)
        assert (await anext(pub.read(app.id, reverse=True))).content == post("from the app")


@pytest.mark.interop
async def test_a_real_room_is_not_taken_for_a_pub_though_it_accepts_any_seed(nodes, tmp_path):
    ann = await nodes.start()
    async with AppPeer(tmp_path / "room", "--room") as room:
        with pytest.raises(EbtError, match="a room"):
            await ann.use_invite(room.invite.replace(ROOM_SEED, SEED))
    assert (await ann.clock(), await ann.peers()) == ({}, [])


def follow(pub, feed):
    return {"author": pub, "content": {"type": "contact", "contact": feed, "following": True}}


def as_go_ssb_answers(message):
    return {"Message": {"Raw_": base64.b64encode(json.dumps(message).encode()).decode()}}


@pytest.mark.parametrize(
    ("answer", "joins"),
    [
        (lambda pub, feed: True, False),
        (lambda pub, feed: {"value": follow(pub, BOB.id)}, False),
        (lambda pub, feed: {"value": follow(BOB.id, feed)}, False),
        (lambda pub, feed: {"Message": {"Raw_": "?é"}}, False),
        (lambda pub, feed: {"value": follow(pub, feed)}, True),
        (lambda pub, feed: as_go_ssb_answers(follow(pub, feed)), True),
    ],
)
async def test_a_node_has_joined_only_if_the_answer_is_the_pubs_follow(nodes, answer, joins):
    async def use(arguments):
        return answer(pub.address.id, arguments[0]["feed"])

    ann = await nodes.start()
    async with Server({"invite.use": use}) as pub:
        joining = ann.use_invite(f"{pub.address}:{SEED}")
        (outcome,) = await asyncio.gather(joining, return_exceptions=True)
    assert ("does not show that it follows you" not in str(outcome)) == joins
    assert (len(await collect(ann.read("me"))), len(await ann.peers())) == (2 * joins, joins)


@pytest.mark.parametrize("host", ["abcd.onion", "abcd.ONION.", "abcd.\uff4fnion"])
async def test_an_onion_name_is_never_looked_up(nodes, monkeypatch, host):
    asked, look_up = [], socket.getaddrinfo

    def numbers_only(name, port, family=0, type=0, proto=0, flags=0):
        if not flags & socket.AI_NUMERICHOST:
            asked.append(name)
        return look_up(name, port, family, type, proto, flags | socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", numbers_only)
    address = f"net:{host}:8008~shs:{KEY}"
    ann, other = await nodes.start(join=address), await nodes.start(libp2p="127.0.0.1:0")
    multiaddr = other.libp2p_address.replace("/ip4/127.0.0.1", "/dns4/abcd.onion")
    for attempt, text in (
        (ann.use_invite, f"{host}:8008:{ANN.id}~{SEED}"),
        (ann.use_invite, f"onion:{host}:8008~shs:{KEY}:{SEED}"),
        (ann.connect, address),
        (ann.sync, address),
        (ann.connect, multiaddr),
    ):
        with pytest.raises(EbtError, match="needs Tor"):
            await attempt(text)

    async def has_tried_to_join():
        return "needs Tor" in str((await ann.status()).warnings)

    await eventually(has_tried_to_join)
    assert asked == []


async def test_disconnect_ends_a_dial_that_is_under_way(nodes):
    reached, released = asyncio.Event(), asyncio.Event()

    async def stall(reader, writer):
        reached.set()
        await reader.read()
        released.set()
        writer.close()

    async with raw_server(stall) as address:
        patient = {"limits": {"handshake_seconds": 1000}}
        ann = await nodes.start(connect=str(address), settings=patient)
        await reached.wait()
        await ann.disconnect(address.id)
        await asyncio.wait_for(released.wait(), 30)
    assert await ann.peers() == []


async def test_a_named_pub_that_is_disconnected_is_not_dialled_again(nodes):
    pub, ann = await nodes.start(), await nodes.start("ann")
    port = int(pub.address.split(":")[2].partition("~")[0])
    await ann.publish(
        {"type": "pub", "address": {"host": "127.0.0.1", "port": port, "key": pub.id}}
    )
    await nodes.stop(ann)
    await pass_time(1)  # A node takes the loop's clock as it opens.
    ann = await nodes.start("ann", settings={"pub": {"dial_pubs": 1, "private_pubs": True}})
    await until_connected(ann, {pub.id})
    await ann.disconnect(pub.id)
    for _ in range(120):
        await pass_time(1)
        assert await ann.peers() == []


def serve_with_defaults(home):
    with (log := home.path.with_suffix(".log")).open("wb") as file:
        return commands.Served(home, home.start("serve", "--json", stderr=file), log)


@pytest.mark.slow
def test_serve_with_defaults_gives_out_an_address_that_another_machine_dials(lan, homes):
    pub, ann = homes("pub"), homes("ann")
    pub.prefix, ann.prefix = lan.host("10.9.0.1"), lan.host("10.9.0.2")
    served = serve_with_defaults(pub)
    assert served.address.startswith("net:10.9.0.1:8008~")
    assert pub.one("status")["address"] == served.address
    assert ann.one("invite", "use", pub.one("invite", "create")["invite"])["id"] == served.id
    assert [known["address"] for known in ann.json("pubs")] == [served.address]


@pytest.mark.slow
def test_a_machine_on_no_network_says_so_and_signs_no_wildcard(lan, homes):
    pub, ann = homes("pub"), homes("ann")
    pub.prefix = ann.prefix = lan.host("10.9.0.1")
    subprocess.run([*pub.prefix, "ip", "link", "delete", "eth0"], check=True)
    served = serve_with_defaults(pub)
    assert served.address.startswith("net:127.0.0.1:8008~")
    assert "on no network" in pub.one("status")["warnings"][0]
    made = pub.run("invite", "create")
    assert "works only on this machine" in made.stderr
    ann.run("invite", "use", made.stdout.replace("127.0.0.1", "0.0.0.0"))
    assert [message["value"]["content"]["type"] for message in ann.json("read", "me")] == [
        "contact"
    ]


# Prints all that the plain port has heard by the time of the second signed announcement.
EAVESDROPPER = f"""
import select, socket
plain, signed = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
plain.bind(("", {lan_wire.PLAIN_PORT}))
signed.bind(("", {lan_wire.SIGNED_PORT}))
print("ready", flush=True)
signed.recv(2000), signed.recv(2000)
print(plain.recv(2000) if select.select([plain], [], [], 0)[0] else "nothing")
"""


@pytest.mark.slow
def test_nodes_of_a_private_network_find_each_other_and_tell_the_lan_no_id(lan, homes):
    command = [*lan.host("10.9.0.9"), sys.executable, "-c", EAVESDROPPER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as listener:
        lan.callback(listener.kill)
        assert listener.stdout.readline() == "ready\n"
        ann, bob = homes("ann"), homes("bob")
        for home, host in ((ann, "10.9.0.1"), (bob, "10.9.0.2")):
            home.prefix = lan.host(host)
            home.serve("--listen", "0.0.0.0:0", "--lan", "--caps", KEY)
        assert listener.stdout.readline() == "nothing\n"
    assert commands.eventually(lambda: ann.json("peers"))[0]["id"] == bob.id
