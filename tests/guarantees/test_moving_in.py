"""An installation that moves in stays as closed as it was, and its losses are told truly."""

import base64
import json
import tomllib

import pytest

from ebt_node import InvalidInputError, NetworkError, Node
from tests.support.signed import ANN, BOB, posts
from tests.support.ssb_folders import dot_ssb, flume_log

# In JSON with comments, the slashes of a key must not be taken for one.
CAPS = base64.b64encode(b"\xff" * 32).decode()
OTHER_CAPS = base64.b64encode(b"\x01" * 32).decode()
PRIVATE = f'{{\n  // Ours.\n  "caps": {{"shs": "{CAPS}" /* Tell nobody. */, "sign": null}}\n}}'
NO_STRANGERS = '{"conn": {"firewall": {"rejectUnknown": true}}}'


def installation(place, config):
    folder = dot_ssb(place, flume_log(posts(3)))
    (folder / "config").write_text(config)
    return folder


def stored_settings(home):
    return tomllib.loads((home / "config.toml").read_text())


@pytest.mark.slow
async def test_the_command_brings_a_private_network_up_closed(homes, nodes, tmp_path):
    done = homes("pub").run("move-in", installation(tmp_path, PRIVATE))
    assert CAPS not in done.stdout + done.stderr
    pub, stranger = await nodes.start("pub"), await nodes.start()
    with pytest.raises(NetworkError):
        await stranger.connect(pub.address)
    member = await nodes.start(caps=CAPS)
    await member.follow(ANN.id)
    await member.sync(pub.address)
    assert (await member.clock())[ANN.id] == 3


@pytest.mark.parametrize(
    "config",
    [
        PRIVATE,
        f"\ufeff// Ours.\r\n{PRIVATE}",
        f"; Ours.\npub\n[caps]\n  shs = {CAPS} ; Tell nobody.\n[friends]\nhops=1",
        f'[caps]\r\nshs="{CAPS}"',
    ],
    ids=["comments", "comment first", "ini", "quoted ini"],
)
async def test_the_library_moves_in_only_on_the_folders_network_and_keeps_it(tmp_path, config):
    folder, home = installation(tmp_path, config), tmp_path / "home"
    async with Node(home, secret=folder / "secret") as node:
        with pytest.raises(InvalidInputError, match=r"nothing was moved.*another network"):
            await node.move_in(folder)
        assert await node.clock() == {}
    async with Node(home, caps=CAPS) as node:
        assert (await node.move_in(folder)).imported == 3
    assert stored_settings(home) == {"caps": CAPS}


async def test_the_rc_file_beside_the_folder_counts(tmp_path):
    folder = installation(tmp_path, "{}").rename(tmp_path / ".ssb")
    (tmp_path / ".ssbrc").write_text(PRIVATE)
    async with Node(None, secret=folder / "secret") as node:
        with pytest.raises(InvalidInputError, match="another network"):
            await node.move_in(folder)


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("config", PRIVATE[:-1], "line 4 is not JSON"),
        ("config", f"caps:\n  shs: {CAPS}", "line 1 is neither JSON nor INI"),
        ("config", f"caps.shs = {CAPS}", "not a section"),
        ("config", json.dumps({"caps": {"shs": CAPS[4:]}}), "not 32 bytes"),
        ("config", json.dumps({"caps": {"sign": CAPS}}), "caps.sign"),
        ("config", NO_STRANGERS, "refused strangers"),
        ("config.toml", f'shscap = "{CAPS}"', "its network is unknown"),
    ],
    ids=range(7),
)
async def test_a_config_that_leaves_a_doubt_moves_nothing(tmp_path, name, config, cause):
    folder = installation(tmp_path, "")
    (folder / name).write_text(config)
    async with Node(None, secret=folder / "secret") as node:
        with pytest.raises(InvalidInputError, match=cause) as refusal:
            await node.move_in(folder)
        assert await node.clock() == {}
    assert CAPS[4:] not in str(refusal.value)


@pytest.mark.slow
def test_a_refused_move_leaves_the_home_as_it_was(homes, tmp_path):
    folder, taken = installation(tmp_path, PRIVATE), homes("taken")
    taken.path.mkdir()
    (taken.path / "config.toml").write_text(f'caps = "{OTHER_CAPS}"')
    assert "another network" in taken.fails("move-in", folder)
    assert [file.name for file in taken.path.iterdir()] == ["config.toml"]
    assert stored_settings(taken.path) == {"caps": OTHER_CAPS}

    (folder / "config").write_text(PRIVATE[:-1])
    assert "nothing was moved" in homes("new").fails("move-in", folder)
    assert not homes("new").path.exists()


@pytest.mark.slow
def test_a_node_that_runs_on_the_main_network_takes_no_private_folder(homes, tmp_path):
    folder, home = installation(tmp_path, PRIVATE), homes("pub")
    home.run("init", "--secret", folder / "secret")
    home.serve()
    assert "another network" in home.fails("move-in", folder)
    assert home.one("status")["messages"] == 0


@pytest.mark.slow
def test_a_firewall_a_local_address_and_a_given_key_are_kept(homes, tmp_path):
    folder = installation(tmp_path, NO_STRANGERS.replace("{", '{"host": "localhost", ', 1))
    homes("pub").run("move-in", folder, "--caps", CAPS)
    closed = {"caps": CAPS, "allow": [], "listen": "127.0.0.1:8008"}
    assert stored_settings(homes("pub").path) == closed


@pytest.mark.slow
def test_a_torn_log_is_not_passed_off_as_one_lost_record(homes, tmp_path):
    folder = dot_ssb(tmp_path, flume_log(posts(3)) + b"\xff" + flume_log(posts(50, BOB)))
    done = homes("pub").run("move-in", folder, "--json", status=1)
    assert json.loads(done.stdout).items() >= {"imported": 3, "uncounted": True}.items()
    assert "the rest of the file" in done.stderr.splitlines()[-1]


async def test_a_log_that_cannot_be_read_at_all_does_not_cost_the_blobs(tmp_path):
    folder, problems = dot_ssb(tmp_path, b"PK\x03\x04", [b"one"]), []
    async with Node(None, secret=folder / "secret") as node:
        moved = await node.move_in(folder, on_problem=problems.append)
    assert (moved.blobs, moved.rejected, moved.uncounted) == (1, 1, True)
    assert "zip file" in problems[0]
