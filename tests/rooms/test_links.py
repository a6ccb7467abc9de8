"""The invites and aliases of rooms 2, against a stand-in for go-ssb-room's web server."""

import asyncio
import base64
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from aiohttp import web

from ebt_node import EbtError, InvalidInputError, NetworkError, StorageError
from ebt_node.netproto.addresses import parse_addresses
from ebt_node.netproto.ssb import room_http
from ebt_node.node.invites import codes
from ebt_node.node.node import services_of
from ebt_node.node.peers import address_filter
from ebt_node.node.peers.address_filter import Reach
from tests.support.nodes import post
from tests.support.rooms import attendant, invite_of, through, tunnel

NEAR = {"settings": {"pub": {"private_pubs": True}}}
TOKEN = "t0ken+/="


@pytest.fixture
async def site(nodes):
    """`site.answers` holds what each path says, and `site.asked` gets each request."""
    site = SimpleNamespace(room=await nodes.start(room=True), asked=[])

    async def answer(request):
        body = await request.json() if request.method == "POST" else dict(request.query)
        site.asked.append((request.path, request.headers.get("Content-Type"), body))
        said = site.answers[request.path]
        return web.json_response(said) if isinstance(said, dict) else said

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    site.url = f"http://localhost:{runner.addresses[0][1]}"
    site.invite = f"{site.url}/join?{urlencode({'token': TOKEN})}"
    site.answers = {
        "/join": {"status": "success", "invite": TOKEN, "postTo": f"{site.url}/consume"},
        "/consume": {"status": "successful", "multiserverAddress": site.room.address},
    }
    yield site
    await runner.cleanup()


def alias_of(node, room, name="ann", encode=base64.b64encode):
    text = f"=room-alias-registration:{room.id}:{node.id}:{name}".encode()
    signature = services_of(node).opened.identity.signing_key.sign(text).signature
    return {
        "alias": name,
        "userId": node.id,
        "roomId": room.id,
        "multiserverAddress": room.address,
        "signature": encode(signature).decode(),
    }


def uri(action, fields):
    return f"ssb:experimental?{urlencode({'action': action, **fields})}"


async def test_a_web_invite_is_claimed_and_its_room_attended_from_then_on(nodes, site):
    ann = await nodes.start("ann", listen=None)
    joined = await ann.use_invite(f"<{site.invite}>\n")
    assert (joined.id, joined.address, joined.room) == (site.room.id, invite_of(site.room), True)
    assert site.asked == [
        ("/join", None, {"token": TOKEN, "encoding": "json"}),
        ("/consume", "application/json", {"id": ann.id, "invite": TOKEN}),
    ]
    assert [room.id for room in await ann.rooms()] == [site.room.id] and await ann.clock() == {}


async def test_a_uri_may_name_a_near_host_only_if_the_owner_allows_that(nodes, site):
    ann = await attendant(nodes, site.room)
    claim = uri("claim-http-invite", {"invite": TOKEN, "postTo": f"{site.url}/consume"})
    alias = uri("consume-alias", alias_of(ann, site.room, encode=base64.urlsafe_b64encode))
    wary, trusting = await nodes.start(listen=None), await nodes.start(listen=None, **NEAR)
    for call, link in ((wary.use_invite, claim), (wary.connect, alias), (wary.sync, alias)):
        with pytest.raises(NetworkError, match="less public"):
            await call(link)
    assert site.asked == [] and await wary.peers() == []
    assert (await trusting.connect(alias.replace("&", "&amp;"))).id == ann.id
    assert (await trusting.use_invite(claim)).id == site.room.id


@pytest.mark.parametrize("named", ["postTo", "multiserverAddress"])
async def test_a_public_room_cannot_point_at_a_near_host(nodes, site, monkeypatch, named):
    """Here 127.0.0.1 passes for public, and 127.0.0.2 stays near."""
    monkeypatch.setattr(
        address_filter,
        "_reach",
        lambda ip: Reach.PUBLIC if str(ip) == "127.0.0.1" else Reach.MACHINE,
    )
    answer = site.answers["/join" if named == "postTo" else "/consume"]
    answer[named] = answer[named].replace("localhost", "127.0.0.2").replace(".0.1:", ".0.2:")
    ann = await nodes.start(listen=None)
    with pytest.raises(NetworkError, match=r"127\.0\.0\.2 is less public"):
        await ann.use_invite(site.invite.replace("localhost", "127.0.0.1"))
    assert await ann.peers() == []


async def test_a_name_that_a_public_room_gave_is_vetted_again_at_each_dial(
    nodes, site, monkeypatch
):
    site.answers["/consume"]["multiserverAddress"] = site.room.address.replace(
        "127.0.0.1", "localhost"
    )
    ann = await nodes.start("ann", listen=None)
    with monkeypatch.context() as patch:
        patch.setattr(address_filter, "_reach", lambda ip: Reach.PUBLIC)
        assert (await ann.use_invite(site.invite)).address.startswith("public:net:localhost:")
    address = (await ann.rooms())[0].address
    await ann.disconnect(site.room.id)
    with pytest.raises(NetworkError, match="localhost is less public"):
        await ann.connect(address)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"status": "failed", "error": "not\x1b[2J found"}, r"refuses the link: not \[2J found"),
        ({"status": "success", "invite": TOKEN}, "gives no postTo"),
        ({"status": "success", "invite": TOKEN, "postTo": "file:///x"}, "no http:// or https://"),
        ({"status": "success", "pad": "x" * room_http.MAX_ANSWER_BYTES}, "over 65,536 bytes"),
        (lambda: web.Response(text="<html>", status=404), "HTTP 404, and not as a room does"),
        (lambda: web.Response(status=302, headers={"Location": "/consume"}), "HTTP 302"),
    ],
)
async def test_a_faulty_answer_is_refused_and_the_token_is_not_quoted(nodes, site, answer, cause):
    site.answers["/join"] = answer() if callable(answer) else answer
    with pytest.raises(EbtError, match=cause) as caught:
        await (await nodes.start()).use_invite(site.invite)
    assert "t0ken" not in str(caught.value) and len(site.asked) == 1


async def test_a_room_that_is_down_once_the_invite_is_spent_is_remembered(nodes, site):
    ann = await nodes.start()
    await nodes.stop(site.room)
    with pytest.raises(NetworkError, match=r"has taken the invite.*refused"):
        await ann.use_invite(site.invite)
    assert [peer.id for peer in await ann.peers()] == [site.room.id]


async def test_an_alias_is_dialled_through_its_room(nodes, site):
    ann, bob = await attendant(nodes, site.room), await nodes.start(listen=None)
    site.answers["/alias/ann"] = {"status": "successful", **alias_of(ann, site.room)}
    await ann.publish(post())
    await bob.request(ann.id)
    assert (await bob.sync(f"{site.url}/alias/ann")).received == 1
    assert (await bob.connect(f"{site.url}/alias/ann")).address == ann.address
    assert through(bob, ann) == site.room.id


async def test_an_alias_that_its_feed_did_not_sign_is_not_dialled(nodes, site):
    ann, eve, bob = await nodes.several(3, **NEAR)
    good = alias_of(ann, site.room)
    for change, cause in (
        ({"userId": eve.id}, "not signed by the feed"),
        ({"alias": "bob"}, "not signed by the feed"),
        ({"roomId": eve.id, "multiserverAddress": eve.address}, "not signed by the feed"),
        ({"multiserverAddress": eve.address}, "address of another"),
        ({"multiserverAddress": ann.address + "~tunnel:x"}, "not 32 bytes"),
        ({"signature": "abc"}, "malformed"),
        ({"alias": ""}, "gives no alias"),
    ):
        with pytest.raises(InvalidInputError, match=cause):
            await bob.connect(uri("consume-alias", good | change))
    with pytest.raises(InvalidInputError, match="give it to `connect`"):
        await bob.use_invite(uri("consume-alias", good))
    assert await site.room.peers() == []


@pytest.mark.parametrize("link", ["http://[::1", "http://[::1]@", "http://127.0.0.1:99999/"])
async def test_a_link_that_is_no_url_is_refused(nodes, link):
    with pytest.raises(InvalidInputError, match="no http:// or https:// URL"):
        await (await nodes.start()).connect(link)


async def test_every_host_of_a_pubs_invite_passes_the_filter(nodes, site, monkeypatch):
    """Here 127.0.0.2 passes for a host that is never dialled."""
    reach = address_filter._reach
    monkeypatch.setattr(
        address_filter, "_reach", lambda ip: Reach.NEVER if str(ip) == "127.0.0.2" else reach(ip)
    )
    ann, pub = await nodes.several(2)
    key, never = f"~shs:{pub.id[1:45]}", site.room.address.replace(".0.1:", ".0.2:")
    for address, cause in {
        f"net:127.0.0.2:1{key}": "less public",
        f"{never}~{tunnel(site.room, pub)}": "less public",
        f"{site.url.replace('http', 'ws')}/consume{key}": "less public",
        tunnel(site.room, pub): "address of the room .* is not known",
        tunnel(ann, pub): "this node's own room",
    }.items():
        code = codes.format_code(parse_addresses(address), bytes(32), codes.Terms(bytes(32)))
        with pytest.raises(NetworkError, match=cause):
            await ann.use_invite(code)
    assert site.asked == []


async def test_a_lookup_ends_when_the_node_closes(nodes):
    ann, accepted = await nodes.start(), asyncio.Queue()
    async with await asyncio.start_server(
        lambda *pair: accepted.put_nowait(pair), "127.0.0.1"
    ) as server:
        call = asyncio.create_task(
            ann.connect(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        )
        reader, writer = await accepted.get()
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"GET /?encoding=json")
        await nodes.stop(ann)
        with pytest.raises(StorageError, match="closed"):
            await call
        assert await reader.read() == b""
        writer.close()
