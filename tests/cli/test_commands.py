"""The commands, as a user types them."""

import gzip
import json

import pytest

from ebt_node.storage.encoding import canonical
from tests.support.commands import PATIENCE_SECONDS, eventually
from tests.support.nodes import post

pytestmark = pytest.mark.slow


def lines(values):
    return "".join(f"{json.dumps(value)}\n" for value in values)


def test_what_is_published_is_read_back(ann):
    first = ann.one("publish", "[bold]hi\x1b[2J")
    odd = '{"type": "odd", "n": 2.0, "small": 1e-7}'
    printed = ann.run("publish", "--content", odd, "--expect", 2, "--json").stdout
    assert '"content":{"type":"odd","n":2,"small":1e-7}' in printed
    assert ann.run("publish", "--content", odd, "--expect", 2, "--json").stdout == printed
    assert "the next is 3" in ann.fails("publish", "late", "--expect", 2)
    assert ann.json("read", "me", "--reverse") == [json.loads(printed), first]
    assert ann.run("read", "me", "--to", 1).stdout.endswith("post     [bold]hi\\x1b[2J\n")
    assert ann.one("get", f" '{first['key']}' ") == first
    status = ann.one("status")
    assert (status["id"], status["messages"]) == (first["value"]["author"], 2)
    assert status["progress"].keys() == {"start", "current", "total"}


def test_log_values_keep_their_kind(ann, tmp_path):
    values = [1.0, 2**64 - 1, None, [1], {"$bytes": "aGk="}, *range(20_000)]
    (tmp_path / "values").write_text(lines(values))
    assert ann.one("append", "a", "--file", tmp_path / "values") == {"log": "a", "sequence": 20_005}
    assert "double quotes" in ann.fails("append", "a", "text")
    read = [entry["value"] for entry in ann.json("read", "me", "--log", "a")]
    assert repr(read) == repr(values)


def test_an_import_keeps_the_good_and_names_the_bad(ann, homes, tmp_path):
    bob, archive = homes("bob"), tmp_path / "bob.ndjson.gz"
    messages = bob.json("publish", "--file", "-", input=lines(map(post, range(3))))
    bob.run("export", "--output", archive)
    good = gzip.decompress(archive.read_bytes())
    done = ann.run("import", "-", "--json", input=good + b"oops\n" + good, status=1)
    assert json.loads(done.stdout) == {"imported": 3, "duplicates": 3, "rejected": 1}
    assert "line 4: not JSON" in done.stderr
    exported = map(canonical.loads, ann.run("export").stdout.splitlines())
    assert [message["key"] for message in exported] == [message["key"] for message in messages]
    assert "home's own files" in ann.fails("export", "--output", ann.path / "secret")


def test_sync_fetches_what_the_flags_say(ann, homes):
    bob = homes("bob")
    served = bob.serve()
    bob.run("publish", "--content", json.dumps({"type": "about", "about": served.id, "name": "Bo"}))
    bob.run("append", "sensor", "21.5")
    ann.run("follow", f'"{served.id}"\n')
    done = ann.one("sync", f" '{served.address}' ", "--logs", "sens*")
    assert done.keys() == {"received", "sent", "bytes_in", "bytes_out", "seconds"}
    assert done["received"] == 3
    assert ann.one("clock")[f"{served.id}/sensor"] == 1
    assert f"follows Bo ({served.id[:9]})" in ann.run("read", "me").stdout


def test_running_nodes_pass_a_message_on_at_once_and_a_reader_outlives_them(homes):
    ann, bob = homes("ann"), homes("bob")
    there, here = ann.serve(), bob.serve()
    bob.run("request", there.id)
    assert bob.one("connect", there.address)["id"] == there.id
    assert bob.run("peers").stdout.splitlines()[1].split()[0] == there.id
    reader = bob.start("read", there.id, "--live", "--limit", 2, "--json")
    key = ann.one("publish", "one")["key"]
    assert json.loads(reader.stdout.readline())["key"] == key
    bob.run("disconnect", there.id)
    eventually(lambda: not ann.json("peers"))
    here.stop()
    key = ann.one("publish", "two")["key"]
    bob.run("sync", there.address)
    assert json.loads(reader.stdout.readline())["key"] == key
    assert reader.wait(PATIENCE_SECONDS) == 0


def test_a_restored_identity_is_held_until_forced(homes):
    ann, again = homes("ann"), homes("again")
    feed = ann.id
    done = again.run("init", "--secret", ann.path / "secret", "--json")
    assert json.loads(done.stdout) == {"id": feed} and "publishing is held" in done.stderr
    assert "--force" in again.fails("publish", "hi")
    assert again.one("publish", "hi", "--force")["value"]["author"] == feed


def test_the_demo_checks_each_step_and_can_stay(homes):
    demo = homes("unused").start("demo", "--stay", "--json")
    checks = []
    while "dashboard" not in (line := json.loads(demo.stdout.readline())):
        checks.append(line)
    assert {check["step"] for check in checks} == {1, 2, 3, 4, 5}
    alice, relay = (homes(f"{line['homes']}/{name}") for name in ("alice", "relay"))
    cause = relay.fails("read", alice.id, "--log", "sensor").split(": ")[1].partition(";")[0]
    assert f"The relay cannot: “{cause}”" in [check["checked"] for check in checks]
    carol = homes(f"{line['homes']}/carol")
    assert len(carol.json("peers")) == 1
    demo.terminate()
    assert demo.wait(PATIENCE_SECONDS) == 0
    assert not carol.path.exists() and not homes("unused").path.exists()


def test_start_is_a_cursor_for_every_command(ann):
    ann.run("private", "send", "hi", "--to", "me")
    for words in (["changes"], ["private", "read"]):
        assert ann.one(*words, "--after", "start") == ann.one(*words)


def test_a_sync_says_when_it_has_ended_a_hold(homes):
    ann, keeper, restored = homes("ann"), homes("keeper"), homes("restored")
    ann.run("publish", "hello")
    keeper.run("follow", ann.id)
    address = keeper.serve().address
    assert "no longer held" not in ann.run("sync", address).stderr
    restored.run("init", "--secret", ann.path / "secret")
    assert "publishing is no longer held" in restored.run("sync", address).stderr
