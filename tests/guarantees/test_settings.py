"""No slip in the settings opens a node, and `serve` takes new ones on SIGHUP."""

import json
import os
import signal

import pytest

from ebt_node import InvalidInputError, NetworkError, Node
from tests.support.commands import eventually
from tests.support.signed import ANN


def configure(home, **settings):
    home.mkdir(exist_ok=True)
    lines = (f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
    (home / "config.toml").write_text("".join(lines))


def hang_up(served, answer="reloaded"):
    """Send SIGHUP, and wait for the line that `serve` logs."""
    before = served.log.count(answer)
    served.process.send_signal(signal.SIGHUP)
    eventually(lambda: served.log.count(answer) > before or served.process.poll() is not None)
    assert served.process.poll() is None


def listed(served):
    return {peer["id"]: peer["connected"] for peer in served.home.json("peers")}


@pytest.mark.parametrize("way", ["file", "environment", "argument"])
async def test_an_empty_allow_list_lets_in_nobody(nodes, monkeypatch, way):
    stranger = await nodes.start()
    if way == "file":
        configure(nodes.folder / "closed", allow=[])
    if way == "environment":
        monkeypatch.setenv("EBT_NODE_ALLOW", "")
    closed = await nodes.start("closed", allow=[] if way == "argument" else None)
    with pytest.raises(NetworkError, match="refuses us"):
        await stranger.connect(closed.address)
    with pytest.raises(NetworkError, match="not on the allow list"):
        await closed.connect(stranger.address)


@pytest.mark.slow
def test_an_empty_allow_flag_lets_in_nobody(homes):
    closed = homes("closed").serve("--allow", "")
    assert "refuses us" in homes("stranger").fails("sync", closed.address)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("ALOW", ANN.id, "EBT_NODE_ALOW is no setting; did you mean EBT_NODE_ALLOW"),
        ("ALOW", "", "EBT_NODE_ALOW is no setting"),
        ("LOGGING_LEVL", "debug", "did you mean EBT_NODE_LOGGING_LEVEL"),
        ("PORT", "8008", "EBT_NODE_PORT is no setting"),
        ("CAPS", " ", "the network key"),
    ],
)
async def test_a_slip_in_the_environment_is_refused_by_name(
    nodes, monkeypatch, variable, value, cause
):
    monkeypatch.setenv(f"EBT_NODE_{variable}", value)
    with pytest.raises(InvalidInputError, match=cause):
        await nodes.start("ann")
    assert not (nodes.folder / "ann").exists()


async def test_the_variables_that_kubernetes_sets_are_no_slip(nodes, monkeypatch):
    for service in ("EBT_NODE", "EBT_NODE_PUB"):
        monkeypatch.setenv(f"{service}_PORT", "tcp://10.0.0.11:8008")
        monkeypatch.setenv(f"{service}_PORT_8008_TCP_ADDR", "10.0.0.11")
        monkeypatch.setenv(f"{service}_SERVICE_HOST", "10.0.0.11")
        monkeypatch.setenv(f"{service}_SERVICE_PORT_SSB", "8008")
    assert (await (await nodes.start()).status()).warnings == []


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.symlink_to("nowhere.toml"), "a link that leads to no file"),
        (lambda path: path.mkdir(), r"config\.toml"),
        (lambda path: path.with_suffix(".toml.txt").write_text("allow = []"), "rename it"),
        (lambda path: path.write_text('caps = ""'), "the network key"),
        (lambda path: path.write_text("[pub]\nallow = []"), "move allow above"),
        (lambda path: path.write_text("[topics]\nallow = []"), "move allow above"),
        (lambda path: path.write_text("[topics.gossipsub]\ndd = 1"), "gossipsub.dd"),
        (lambda path: path.write_text('connect = ["pub.example"]'), "lacks net:"),
    ],
)
async def test_a_config_that_would_not_be_obeyed_stops_the_node_before_it_makes_a_key(
    tmp_path, make, cause
):
    make(tmp_path / "config.toml")
    with pytest.raises(InvalidInputError, match=cause):
        async with Node(tmp_path):
            pass
    assert not (tmp_path / "secret").exists()


@pytest.mark.parametrize(
    ("logs", "fetched"),
    [("a-*, b-*", {"a-1", "b-1"}), ("[a,b]-1", {"a-1", "b-1"}), (["a-1, b-1"], {"a-1, b-1"})],
)
async def test_commas_separate_the_items_of_a_text_and_never_those_of_a_list(nodes, logs, fetched):
    configure(nodes.folder / "bob", logs=logs)
    ann, bob = await nodes.start(), await nodes.start("bob")
    names = {"a-1", "b-1", "c-1"} | fetched
    for name in names:
        await ann.append(name, 1)
    await bob.follow(ann.id)
    await bob.sync(ann.address)
    assert {name for name in names if f"{ann.id}/{name}" in await bob.clock()} == fetched


async def test_a_peer_that_is_taken_out_of_the_file_is_not_dialled_after_a_restart(nodes):
    by_file, by_hand = await nodes.several(2)
    configure(nodes.folder / "ann", connect=[by_file.address])
    ann = await nodes.start("ann")
    await ann.connect(by_hand.address)
    await nodes.stop(ann)
    configure(nodes.folder / "ann")
    assert [peer.id for peer in await (await nodes.start("ann")).peers()] == [by_hand.id]


@pytest.mark.slow
def test_sighup_reloads_whom_serve_lets_in_and_dials(homes):
    ann, bob, hub = homes("ann").serve(), homes("bob").serve(), homes("hub")
    configure(hub.path, allow=[ann.id], connect=[ann.address])
    served = hub.serve()
    eventually(lambda: listed(served) == {ann.id: True})

    configure(hub.path, allow=f"{ann.id}, {bob.id}", connect=[bob.address], hops=3)
    hang_up(served)
    eventually(lambda: listed(served) == {bob.id: True})
    assert "a restart is needed for the change to hops" in served.log

    configure(hub.path, allow=[], connect=[bob.address])
    hang_up(served)
    eventually(lambda: listed(served) == {bob.id: False})


@pytest.mark.slow
def test_sighup_opens_no_node_by_accident(homes):
    hub, stranger = homes("hub"), homes("stranger")
    configure(hub.path, allow=[])
    served = hub.serve()
    configure(hub.path, alow=[])
    hang_up(served, "did you mean allow")
    configure(hub.path, caps=ANN.id[1:45])
    hang_up(served, "allow is gone and caps has changed")
    (hub.path / "config.toml").unlink()
    hang_up(served, "config.toml is gone")
    assert "refuses us" in stranger.fails("sync", served.address)


@pytest.mark.slow
def test_a_flag_overrides_the_file_also_after_sighup(homes):
    hub, ann = homes("hub"), homes("ann")
    served = hub.serve("--allow", f"{ANN.id},{ann.id}")
    configure(hub.path, allow=[])
    hang_up(served)
    assert ann.one("sync", served.address)["received"] == 0


@pytest.mark.slow
def test_sighup_does_not_end_a_serve_that_is_starting(homes):
    hub = homes("hub")
    hub.path.mkdir()
    os.mkfifo(config := hub.path / "config.toml")
    process = hub.start("serve", "--json", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
    with config.open("w"):  # It opens once `serve` reads the pipe, and holds it up until it closes.
        process.send_signal(signal.SIGHUP)
        config.unlink()
        config.touch()
    assert "address" in json.loads(process.stdout.readline())
