"""Who gets in, and who does not."""

import asyncio
import logging
import stat
from urllib.parse import urlsplit

import pytest

from ebt_node import StorageError
from ebt_node.web import access, openapi


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer ", "Basic {}", "Bearer é", "{}"])
async def test_every_route_but_health_needs_the_token(api, stranger, header):
    headers = {"Authorization": header.format(api.home.token.read_text())} if header else {}
    for path, methods in openapi.document()["paths"].items():
        for method in methods:
            async with stranger.request(method, path, headers=headers) as response:
                if path == "/healthz":
                    assert response.status == 200
                else:
                    assert response.status == 401, path
                    assert (await response.json())["error"]["code"] == "unauthorized"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "PUB.example"}, 200),
        ({"Host": "pub.example", "Origin": "https://pub.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "other.example@localhost"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "other.example", "Sec-Fetch-Site": "same-origin"}, 403),
    ],
)
async def test_host_and_origin_are_checked_even_with_the_token(api, headers, status):
    async with api.client.post("/api/publish", json={"type": "post"}, headers=headers) as response:
        assert response.status == status
    assert len(await api.node.clock()) == (status == 200)


def test_sign_in_codes_expire_with_time_and_when_too_many_are_issued():
    now = [0]
    passes = access.ExpiringSecrets(10, lambda: now[0])
    first, second, *_ = (passes.issue() for _ in range(access.MAX_SECRETS + 1))
    now[0] = 9
    assert (passes.holds(first), passes.holds(second)) == (False, True)
    now[0] = 10
    assert not passes.spend(second)


def test_the_token_is_private_lasts_and_is_never_short(tmp_path):
    path = tmp_path / "token"
    token = access.load_token(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_text(f"{token}\r\n", "utf-16")
    assert access.load_token(path) == token
    path.write_text("\n")
    with pytest.raises(StorageError, match="delete the file"):
        access.load_token(path)


async def test_a_malformed_request_does_not_put_its_token_in_the_log(api, caplog):
    caplog.set_level(logging.DEBUG)
    token = api.home.token.read_text()
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(api.url).port)
    writer.write(f"GET / HTTP/1.1\r\nAuthorization Bearer {token}\r\n\r\n".encode())
    assert b" 400 " in await reader.readline()
    writer.close()
    assert token not in caplog.text
