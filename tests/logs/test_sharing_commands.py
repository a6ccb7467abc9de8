"""`share`, `unshare`, `logs` and `append --expect`, through the real command."""

import pytest

pytestmark = pytest.mark.slow


def test_a_log_is_closed_until_it_is_shared(homes, tmp_path):
    ann, bob = homes("ann"), homes("bob")
    assert "only you can read it" in ann.run("append", "sensor", 1).stderr
    address = ann.serve().address
    bob.run("request", ann.id, "--log", "sensor")
    bob.run("sync", address)
    read = "read", ann.id, "--log", "sensor"
    refusal = bob.fails(*read)
    assert ann.id in refusal and f"ebt-node share LOG {bob.id}" in refusal

    bob.serve("--connect", address)
    live = bob.start(*read, "--live", "--limit", 1, "--json")
    assert b"is private" in live.stderr.readline()
    (tmp_path / "readers").write_bytes(f"\ufeff# The readers\r\n{bob.id}\r\n".encode())
    ann.run("share", "sensor", "--file", tmp_path / "readers")
    assert b'"value":1' in live.stdout.readline()
    assert ann.one("logs") | {"bytes": 0} == {
        "author": ann.id,
        "log": "sensor",
        "private": True,
        "readable": True,
        "first": 1,
        "last": 1,
        "bytes": 0,
        "readers": [bob.id],
        "receipts": {},
    }
    assert "can still read your logs 'sensor'" in ann.run("unfollow", bob.id).stderr

    ann.run("unshare", "sensor", bob.id)
    ann.run("append", "sensor", 2)
    bob.run("sync", address)
    partly = bob.run(*read, "--json")
    assert partly.stdout.count("\n") == 1 and "no key to entry 2" in partly.stderr


def test_a_file_that_is_appended_again_goes_on_from_where_it_stopped(homes):
    ann, lines = homes("ann"), [f'"{number:01000}"\n' for number in range(400)]
    append = "append", "sensor", "--file", "-", "--expect", 1
    assert ann.one(*append, input="".join(lines[:150]))["sequence"] == 150
    for _ in range(2):
        assert ann.one(*append, input="".join(lines))["sequence"] == 400
    assert "the next is 401" in ann.fails("append", "sensor", 0, "--expect", 400)
    assert len(ann.json("read", "me", "--log", "sensor")) == 400
