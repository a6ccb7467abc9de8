"""The last release's own code, taken from the repository's history, beside this version."""

import io
import json
import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

RELEASE = "86d2e6a"
ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("storage", "netproto", "cli")

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def released_code(tmp_path_factory):
    """A folder from which the release imports as `ebt_node`."""
    archive = subprocess.run(
        ["git", "archive", RELEASE, "ebt", *PACKAGES], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this needs the commit {RELEASE}")
    site = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(site, filter="data")
    package = (site / "ebt").rename(site / "ebt_node")
    for name in PACKAGES:
        (site / name).rename(package / name)
    return site


@pytest.fixture
def old(homes, released_code):
    """A home whose commands are the release's. Without its `prefix`, it is upgraded."""
    home = homes("old")
    home.prefix = ["env", f"PYTHONPATH={released_code}", sys.executable]
    assert "--private" not in home.run("block", "--help").stdout
    return home


def write_some(home, other):
    blob = home.one("blob", "add", "-", input=home.id)["id"]
    home.run("publish", f"see {blob}")
    home.run("append", "sensor", "--file", "-", input="1\n2\n3\n")
    home.run("follow", other.id)
    home.run("request", other.id, "--log", "sensor", "--keep", 2)
    return blob


@pytest.mark.parametrize("dialler", ["old", "new"])
def test_the_release_replicates_with_this_version(homes, old, dialler):
    new = homes("new")
    blobs = {home: write_some(home, other) for home, other in ((old, new), (new, old))}
    client, server = (old, new) if dialler == "old" else (new, old)
    address = server.serve().address
    assert client.one("sync", address)["received"] == 6
    for home in (old, new):
        home.run("append", "sensor", 4)
    assert client.one("sync", address)["sent"] == 1
    assert old.one("clock") == new.one("clock")
    assert len(new.one("clock")) == 4
    for home, other in ((old, new), (new, old)):
        assert home.run("blob", "get", blobs[other], "--timeout", 0).stdout == other.id


def test_the_release_goes_on_with_a_trimmed_log_and_gives_its_past(homes, old):
    ann, bob = homes("ann"), homes("bob")
    for home in (old, bob):
        home.run("request", ann.id, "--log", "sensor")
    relay, author = old.serve().address, ann.serve().address
    for value in (1, 2, 3):
        ann.run("append", "sensor", value, "--public")
        ann.run("sync", relay)
        ann.run("trim", "sensor", "--before", value + (value < 3))
    assert "entries 1 to 2" in bob.one("sync", author)["missing"][0]
    assert bob.one("sync", relay)["received"] == 2
    assert [entry["value"] for entry in bob.json("read", ann.id, "--log", "sensor")] == [1, 2, 3]


def test_what_the_release_has_just_written_opens_whole(homes, old, tmp_path):
    blob = write_some(old, homes("friend"))
    old.run("backup", tmp_path / "backup")
    old.run("export", "--output", tmp_path / "archive.gz")
    held = old.run("export").stdout
    old.prefix = []
    restored, imported = homes("restored"), homes("imported")
    restored.run("restore", tmp_path / "backup", "--secret", old.path / "secret")
    imported.run("import", tmp_path / "archive.gz")
    assert old.run("export").stdout == restored.run("export").stdout == held
    assert imported.one("clock") == old.one("clock")
    assert old.run("blob", "get", blob).stdout == old.id
    assert (old.one("verify")["ok"], old.one("append", "sensor", 4)["sequence"]) == (True, 4)


def test_a_log_of_the_release_stays_public(homes, old):
    old.run("append", "sensor", 1)
    old.prefix = []
    old.run("append", "sensor", 2)
    stranger = homes("stranger")
    stranger.run("import", "-", input=old.run("export").stdout)
    assert [entry["value"] for entry in stranger.json("read", old.id, "--log", "sensor")] == [1, 2]
    assert old.one("logs")["private"] is False


def test_a_relay_of_the_release_carries_a_private_log_unharmed(homes, old):
    device, reader = homes("device"), homes("reader")
    device.run("share", "sensor", reader.id)
    # They are enough for the device to offer large frames, which the release does not know.
    readings = [random.Random(number).randbytes(2000).hex() for number in range(500)]
    device.run("append", "sensor", "--file", "-", input="\n".join(map(json.dumps, readings)))
    device.run("append", "sensor", 7)
    old.run("request", device.id, "--log", "sensor")
    relay = old.serve()
    reader.run("request", device.id, "--log", "sensor")
    for home in (device, reader):
        home.run("sync", relay.address)
    at_reader, at_relay = (
        [entry["value"] for entry in home.json("read", device.id, "--log", "sensor")]
        for home in (reader, old)
    )
    assert at_reader == [*readings, 7]
    assert at_relay == [{"$undecodable": True}] * 501
    assert old.one("verify")["ok"]


def test_the_release_ignores_receipts_and_carries_them_once_upgraded(homes, old):
    device, hq = homes("device"), homes("hq")
    device.run("append", "sensor", 1, "--public")
    device.run("retain", "sensor", "--until-held-by", hq.id, "--until-held-by", old.id)
    device.run("retain", "sensor", "--until-held-by", hq.id)
    for home in old, hq:
        home.run("request", device.id, "--log", "sensor")
    for client, server in (old, device), (device, old):
        serving = server.serve()
        client.run("sync", serving.address)
        serving.stop()
    old.prefix = []
    assert old.one("verify")["ok"]
    address = old.serve().address
    for home in hq, device:
        home.run("sync", address)
    assert device.one("logs")["receipts"] == {hq.id: 1}
