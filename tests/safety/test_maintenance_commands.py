"""The commands and routes for care, as a user meets them."""

import json
from urllib.parse import quote
from urllib.request import Request, urlopen

import pytest

from tests.support import damage

pytestmark = pytest.mark.slow


def over_http(node, route, body=None):
    headers = {"Authorization": f"Bearer {node.token}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(node.http + route, data, headers)) as response:
        return response.read()


def test_a_restore_that_is_forced_too_early_ends_in_a_proof_that_anyone_can_check(homes, tmp_path):
    ann, bob, stranger = homes("ann"), homes("bob"), homes("stranger")
    ann.run("publish", "one")
    assert "secret is not in the backup" in ann.run("backup", tmp_path / "copy").stderr
    ann.run("publish", "--content", '{"type": "post", "n": [1e21, 1e-7], "2": "\\u00a0", "1": 0}')
    bob.run("request", ann.id)
    node = bob.serve()
    ann.run("sync", node.address)
    assert "stop it" in bob.fails("restore", tmp_path / "copy")
    assert "publishing is held" in ann.run("restore", tmp_path / "copy").stderr
    assert "reaches sequence 2 elsewhere" in ann.fails("publish", "too early")
    ann.run("publish", "--force", "too early")
    ann.run("sync", node.address)

    printed = bob.run("forks", "--json").stdout
    fork = json.loads(printed)
    assert (fork["feed"], fork["sequence"]) == (ann.id, 2)
    assert json.loads(over_http(node, "/api/forks")) == [fork]
    assert json.loads(over_http(node, "/api/forks/check", fork)) == fork
    saved = json.dumps(fork, indent=2).encode("utf-16")
    assert "The proof holds" in stranger.run("forks", "--check", "-", input=saved).stdout
    forged = printed.replace("too early", "too late")
    assert "does not hold" in stranger.fails("forks", "--check", "-", input=forged)
    assert not stranger.path.exists()

    assert "forked at sequence 2" in bob.run("explain", ann.id).stdout
    assert json.loads(over_http(node, f"/api/explain?feed={quote(ann.id)}"))["forked_at"] == 2
    (tmp_path / "download").write_bytes(over_http(node, "/api/backup"))
    secret = bob.path / "secret"
    assert stranger.one("restore", tmp_path / "download", "--secret", secret)["messages"] == 2
    assert json.loads(over_http(node, "/api/verify", {}))["ok"]
    assert bob.one("forget", ann.id)["messages"] == 2


def test_a_damaged_store_is_refused_in_one_line_and_then_repaired(homes):
    ann = homes("ann")
    ann.run("publish", "one")
    damage.overwrite(ann.path / "store.sqlite", 0, b"\xff" * 100)
    for command in (["status"], ["publish", "two"], ["verify"]):
        assert "verify --repair" in ann.fails(*command)
    assert "publishing is held" in ann.run("verify", "--repair").stderr
    result = ann.one("verify")
    assert (result["ok"], result["messages"]) == (True, 1)
