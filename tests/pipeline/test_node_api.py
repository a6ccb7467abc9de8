"""What a stream makes of each answer from a node's URL. It needs no Spark."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ebt_node import EbtError, InvalidInputError, NetworkError
from ebt_node.pipeline.stream_sources import source_at

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


async def first_page(handler, tmp_path):
    app = web.Application()
    app.router.add_get("/{path:.*}", handler)
    (tmp_path / "token").write_text("the-token\n")
    async with TestServer(app, host="127.0.0.1") as server:
        source = source_at(str(server.make_url("/")), tmp_path / "token")
        return await asyncio.to_thread(source.page, None, "name")


@pytest.mark.parametrize(
    ("status", "body", "kind", "cause"),
    [
        (502, "<html>", NetworkError, "status 502"),
        (200, "<html>", InvalidInputError, "does not answer as this version"),
        (200, '{"records": 1}', InvalidInputError, "does not answer as this version"),
        (404, '{"error": {"code": "not_found", "message": ""}}', InvalidInputError, "upgrade"),
        (
            401,
            '{"error": {"code": "unauthorized", "message": "revoked"}}',
            EbtError,
            "says: revoked",
        ),
    ],
)
async def test_only_a_failure_that_may_pass_is_one_to_wait_out(status, body, kind, cause, tmp_path):
    async def answer(_):
        return web.Response(status=status, text=body)

    with pytest.raises(kind, match=cause) as raised:
        await first_page(answer, tmp_path)
    assert isinstance(raised.value, NetworkError) == (kind is NetworkError)


async def test_the_token_does_not_follow_a_redirect(tmp_path):
    given = []

    async def answer(request):
        given.append(request.headers.get("Authorization"))
        raise web.HTTPForbidden if request.path == "/elsewhere" else web.HTTPFound("/elsewhere")

    with pytest.raises(InvalidInputError):
        await first_page(answer, tmp_path)
    assert given == ["Bearer the-token", None]
