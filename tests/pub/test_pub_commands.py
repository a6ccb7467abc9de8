"""The pub's commands and routes, as an operator and a member use them."""

import json
import os
from base64 import b64decode
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.pub import id_of

pytestmark = pytest.mark.slow


def test_a_member_joins_shares_a_file_and_writes_in_private(homes, tmp_path):
    pub, ann, data = homes("pub"), homes("ann"), os.urandom(300_000)
    assert "needs a running node" in pub.fails("invite", "create")
    served = pub.serve()
    code = pub.one("invite", "create", "--note", "Ann")["invite"]
    assert ann.one("invite", "use", "-", input=code + "\r\n")["id"] == served.id
    assert "expired" in homes("late").fails("invite", "use", code)
    assert "closed" in pub.run("invite", "list").stdout

    assert ann.one("blob", "add", "-", input=data) == {"id": id_of(data)}
    ann.run("publish", f"![]({id_of(data)})")
    ann.run("private", "send", "--to", served.id, "thanks\x1b[2J")
    ann.run("sync", served.address)

    pub.run("blob", "get", id_of(data), "--timeout", 0, "--output", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == data
    assert b64decode(ann.one("blob", "get", id_of(data))["data"]) == data
    assert "is not held" in ann.fails("blob", "get", id_of(b"other"))
    assert "larger than" in ann.fails("blob", "add", "/dev/zero")
    assert r"thanks\x1b[2J" in pub.run("private", "read").stdout
    assert ann.one("pubs")["address"] == served.address
    served.stop()
    assert code.partition("~")[2] not in served.log


def test_the_routes(homes):
    served = homes("pub").serve()

    def http(path, body=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = Request(served.http + path, data, {"Authorization": f"Bearer {served.token}"})
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                return response.read()
        except HTTPError as error:
            return error.code

    code = json.loads(http("/api/invites", {"uses": 3, "days": 0}))["invite"]
    assert http("/api/invites/revoke", {"invite": code}) == b""
    (invite,) = json.loads(http("/api/invites"))
    assert (invite["uses"], invite["expires"]) == (0, None)
    assert http("/api/invites/use", {"invite": "nonsense"}) == 400

    blob = json.loads(http("/api/blobs", b"<script>"))["id"]
    assert http(f"/api/blob?id={quote(blob)}") == b"<script>"
    assert http("/api/blobs/remove", {"id": blob}) == b""
    assert http(f"/api/blob?id={quote(blob)}") == 404

    http("/api/private", {"to": ["me"], "content": {"type": "post", "text": "note"}})
    assert [one["content"]["text"] for one in json.loads(http("/api/private"))] == ["note"]
    assert json.loads(http("/api/pubs")) == []
