"""More tokens: what each may do, and how it ends."""

import asyncio
import logging
import stat

import aiohttp
import pytest

from ebt_node import EbtError, InvalidInputError, Node, NotFoundError, StorageError
from ebt_node.cli.log_output import Formatter
from ebt_node.netproto.ssb.blobs import blob_id
from ebt_node.node import tokens
from ebt_node.node.node import services_of
from ebt_node.storage.blobs.blob_store import digest_of
from ebt_node.web import openapi
from ebt_node.web.operation import Needs, operation
from ebt_node.web.operations import every_operation
from ebt_node.web.roles import Role
from tests.support.nodes import post

# Add a route here only if it changes nothing, asks no peer, and gives out no key or setting.
READABLE = {"/healthz", "/metrics", "/openapi.json"} | {
    f"/api/{name}"
    for names in (
        ("whoami", "status", "clock", "names", "peers", "pubs", "topics", "forks", "explain"),
        ("feeds", "links", "graph", "recent", "traffic", "records", "rooms", "members", "log"),
        ("message", "messages", "changes", "cursor", "events", "export", "logs", "blob", "blobs"),
    )
    for name in names
}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def every_route():
    paths = openapi.document()["paths"]
    return {(method.upper(), path) for path, methods in paths.items() for method in methods}


async def refused_routes(client, token):
    """An unknown parameter keeps each route that lets the token in from doing anything."""
    refused = set()
    for method, path in every_route():
        async with client.request(method, f"{path}?odd=1", headers=bearer(token)) as response:
            assert response.status in (200, 400, 403), path
            if response.status == 403:
                refused.add((method, path))
    return refused


async def test_a_read_only_token_gets_the_listed_routes_and_no_other(api, stranger):
    refused = await refused_routes(stranger, await api.node.create_token(read_only=True))
    assert every_route() - refused == {("GET", path) for path in READABLE}
    paths = openapi.document()["paths"]
    for method, path in refused:
        assert paths[path][method.lower()]["security"] != [{"token": ["read"]}]


async def test_only_the_homes_token_manages_tokens(api, stranger):
    token = (await api.post("/api/tokens", {"note": "an app"}))["token"]
    managing = {route for route in every_route() if route[1].startswith("/api/tokens")}
    assert len(managing) == 3 and await refused_routes(stranger, token) == managing
    async with stranger.post("/api/publish", json=post(), headers=bearer(token)) as response:
        assert response.status == 200
    (listed,) = await api.get("/api/tokens")
    assert (listed["read_only"], listed["note"]) == (False, "an app")


async def test_no_token_reaches_what_is_for_the_homes_socket(api):
    for found in every_operation().values():
        if not found.is_public:
            await api.post(found.path, {}, 404)


def test_a_new_operation_needs_a_token_that_may_write():
    async def fresh(call):
        raise AssertionError

    assert operation("GET /api/fresh", Needs.READER)(fresh).role is Role.READ_WRITE
    for route, needs in (("GET /api/fresh", Needs.WRITER), ("POST /api/fresh", Needs.READER)):
        with pytest.raises(TypeError, match="may write"):
            operation(route, needs, role=Role.READ_ONLY)(fresh)


async def test_a_read_only_token_joins_no_topic(api, stranger):
    headers = bearer(await api.node.create_token(read_only=True))
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await stranger.ws_connect("/api/events?topic=news", headers=headers)
    assert await api.node.topics() == []


async def test_a_read_only_token_neither_fetches_a_blob_nor_keeps_one(api, stranger, nodes):
    headers = bearer(await api.node.create_token(read_only=True))
    bob, blobs = await nodes.start(), services_of(api.node).blob_store
    query = {"id": await bob.add_blob(b"at bob"), "timeout": 60}
    await api.node.follow(bob.id)
    await api.node.connect(bob.address)
    async with stranger.get("/api/blob", params=query, headers=headers) as response:
        assert response.status == 404 and "read-only" in await response.text()
    await blobs.put_fetched(digest := await digest_of(b"carried"), b"carried", carried=True)
    async with stranger.get("/api/blob", params={"id": blob_id(digest)}, headers=headers) as got:
        assert await got.read() == b"carried"
    assert digest in blobs.carried and await digest_of(b"at bob") not in blobs.sizes


async def test_each_request_on_one_connection_has_the_role_of_its_own_token(api):
    reader, owner = await api.node.create_token(read_only=True), api.home.token.read_text()
    query = {"id": blob_id(await digest_of(b"nowhere")), "timeout": 0.001}
    async with aiohttp.ClientSession(api.url, connector=aiohttp.TCPConnector(limit=1)) as client:
        for token in (owner, reader, owner, reader):
            async with client.get("/api/blob", params=query, headers=bearer(token)) as response:
                assert ("read-only" in await response.text()) == (token == reader)


async def test_revoking_ends_what_is_open_under_that_token_alone(api, stranger):
    token, other = await api.node.create_token(), await api.node.create_token()
    socket = await stranger.ws_connect("/api/events", protocols=["bearer", token])
    staying = await stranger.ws_connect("/api/events", headers=bearer(other))
    stream = await stranger.get("/api/subscribe?topic=news", headers=bearer(token))
    await api.post("/api/tokens/revoke", {"token": token}, 204)
    message = await api.node.publish(post())
    assert (await socket.receive_json())["error"]["code"] == "unauthorized"
    assert (await socket.receive()).data == aiohttp.WSCloseCode.POLICY_VIOLATION
    with pytest.raises(aiohttp.ClientPayloadError):
        await stream.read()
    assert await api.node.topics() == []
    async with stranger.get("/api/whoami", headers=bearer(token)) as response:
        assert response.status == 401
    assert (await staying.receive_json())["message"]["key"] == message.id
    await staying.close()


@pytest.mark.parametrize("protocols", [["{}"], ["other", "{}"], ["bearer", "{}x"], ["bearer"]])
async def test_a_token_among_the_wrong_subprotocols_is_refused_and_not_logged(
    api, stranger, caplog, protocols
):
    caplog.set_level(logging.DEBUG)
    token = await api.node.create_token()
    with pytest.raises(aiohttp.WSServerHandshakeError, match="401"):
        await stranger.ws_connect("/api/events", protocols=[p.format(token) for p in protocols])
    assert token not in caplog.text
    assert token not in Formatter(as_json=False).format(logging.makeLogRecord({"msg": token}))


async def test_only_hashes_are_kept_and_for_the_owner_alone(api):
    token = await api.node.create_token(note="wall")
    (file,) = api.home.tokens.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    for path in api.home.path.rglob("*"):
        if path.is_file() and not path.name.startswith("store."):
            assert token.encode() not in path.read_bytes() + path.name.encode()
    with pytest.raises(NotFoundError):
        await api.node.revoke_token(file.name[:-1])
    with pytest.raises(EbtError):
        await api.node.backup(file)


async def test_a_backup_brings_no_revoked_token_back(tmp_path):
    async with Node(tmp_path / "ann") as ann:
        revoked = await ann.create_token(note="revoked")
        await ann.backup(tmp_path / "backup")
        await ann.revoke_token(revoked)
        await ann.create_token(note="later")
    await ann.restore(tmp_path / "backup")
    async with ann:
        assert [token.note for token in await ann.tokens()] == ["later"]


async def test_a_read_only_node_sees_the_tokens_as_they_are(api):
    async with Node(api.home.path, readonly=True) as beside:
        assert await beside.tokens() == []
        await api.node.create_token()
        assert await beside.tokens() == await api.node.tokens()


async def test_tokens_are_limited_also_when_asked_for_at_once(api, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_TOKENS", 2)
    made = await asyncio.gather(*(api.node.create_token() for _ in "abc"), return_exceptions=True)
    assert [type(one) for one in made] == [str, str, InvalidInputError]


async def test_bad_input_names_the_cure(tmp_path):
    async with Node(None) as in_memory:
        with pytest.raises(InvalidInputError, match="give it a home"):
            await in_memory.create_token()
    async with Node(tmp_path) as ann:
        with pytest.raises(InvalidInputError, match="one line"):
            await ann.create_token(note="a\nb")
        await ann.create_token()
    (file,) = (tmp_path / "tokens").iterdir()
    file.write_text("{}")
    async with ann:
        with pytest.raises(StorageError, match=f"{file.name} .* delete it"):
            await ann.tokens()


@pytest.mark.slow
async def test_the_commands_work_with_and_without_serve(homes):
    ann = homes("ann")
    early = ann.one("token", "create", "--read-only", "--note", "wall")["token"]
    served = ann.serve()
    late = ann.run("token", "create").stdout.strip()

    async def statuses(url):
        async with aiohttp.ClientSession(url) as client:
            given = (served.token, early, late)
            return [(await client.get("/api/whoami", headers=bearer(t))).status for t in given]

    assert await statuses(served.http) == [200, 200, 200]
    ann.run("token", "revoke", "-", input=f"{late}\n")
    assert await statuses(served.http) == [200, 200, 401]
    assert "delete that file" in ann.fails("token", "revoke", "-", input=served.token)
    served.stop()
    (listed,) = ann.json("token", "list")
    assert (listed["read_only"], listed["note"]) == (True, "wall")
    ann.run("token", "revoke", listed["id"])
    assert await statuses(ann.serve().http) == [200, 401, 401]
