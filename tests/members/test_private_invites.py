"""An invite brings a new node onto a private network, and moves no other."""

import logging
import signal
import tomllib

import pytest

from ebt_node import InvalidInputError, NetworkError
from ebt_node.netproto.ssb.address import parse_address
from ebt_node.storage.feeds import sharing
from ebt_node.storage.keys import ids
from tests.support import commands
from tests.support.nodes import collect, eventually, head, holds, is_connected, post

CAPS, OTHER_CAPS = (ids.to_base64(bytes([n]) * 32) for n in (1, 2))


def config_of(nodes, name):
    path = nodes.folder / name / "config.toml"
    return tomllib.loads(path.read_text()) if path.exists() else None


def write_config(nodes, name, text):
    (nodes.folder / name).mkdir()
    (nodes.folder / name / "config.toml").write_text(text)


async def name_relay(hq, relay):
    at = parse_address(relay.address)
    await hq.publish({"type": "pub", "address": {"host": at.host, "port": at.port, "key": at.id}})


async def test_a_new_node_joins_for_good_and_is_as_closed_as_the_network(nodes, caplog):
    caplog.set_level(logging.DEBUG)
    hq, other = await nodes.start(caps=CAPS, members_of="me"), await nodes.start(caps=CAPS)
    await other.publish(post())
    await hq.follow(other.id)
    await other.sync(hq.address)
    device = await nodes.start("device")
    await device.append("sensor", 1)
    code = await hq.create_invite()

    assert (await device.use_invite(code)).following

    for _ in ("running", "restarted"):
        await other.sync(device.address)
        with pytest.raises(NetworkError, match="no member"):
            await (await nodes.start(caps=CAPS)).sync(device.address)
        with pytest.raises(NetworkError, match="another network"):
            await (await nodes.start()).sync(device.address)
        await device.sync(hq.address)
        assert set(map(ids.author_of, await device.clock())) == {device.id, hq.id}
        await nodes.stop(device)
        device = await nodes.start("device")
    assert (await device.use_invite(code)).notes == []
    assert (nodes.folder / "device/config.toml").stat().st_mode & 0o077 == 0
    assert not any(secret in caplog.text for secret in (CAPS, code[-60:], code.classic[-44:]))


async def test_the_classic_code_works_for_one_who_has_the_networks_key(nodes):
    hq = await nodes.start(caps=CAPS)
    code = await hq.create_invite()
    with pytest.raises(NetworkError, match="another network"):
        await (await nodes.start()).use_invite(code.classic)
    assert (await (await nodes.start("ann", caps=CAPS)).use_invite(code.classic)).following
    assert config_of(nodes, "ann") is None


async def test_it_dials_the_relays_that_the_inviter_names_then_or_later(nodes):
    hq = await nodes.start(caps=CAPS, members_of="me")
    first, later = await nodes.several(2, caps=CAPS, members_of=hq.id)
    for relay in (first, later):
        await hq.follow(relay.id)
        await hq.connect(relay.address)
    await name_relay(hq, first)
    device = await nodes.start()
    joined = await device.use_invite(await hq.create_invite())
    assert joined.relays == [first.address]
    await holds(later, hq.id, head(hq, hq.id))
    await name_relay(hq, later)
    await eventually(lambda: is_connected(device, later))


async def test_an_allow_list_closes_the_newcomer_too(nodes):
    relay = await nodes.start(caps=CAPS)
    hq = await nodes.start(caps=CAPS, allow=relay.id)
    await name_relay(hq, relay)
    await (await nodes.start("device")).use_invite(await hq.create_invite())
    assert config_of(nodes, "device")["allow"] == [hq.id, relay.id]


async def test_what_the_owner_wrote_stays(nodes):
    hq = await nodes.start(caps=CAPS, members_of="me")
    written = '# Mine.\nhops = 2\nlogs = ["*"]\n\n[pub]\ndial_pubs = 0\n'
    write_config(nodes, "relay", written)
    relay = await nodes.start("relay")
    await relay.use_invite(await hq.create_invite())
    assert config_of(nodes, "relay") == {
        "hops": 2,
        "logs": ["*"],
        "caps": CAPS,
        "members_of": hq.id,
        "pub": {"dial_pubs": 0, "private_pubs": False},
    }
    assert (nodes.folder / "relay/config.toml").read_text().startswith("# Mine.\n")


@pytest.mark.parametrize("home", ["file", "argument", "remembered", "used"])
async def test_a_home_of_another_network_is_not_moved(nodes, home):
    hq = await nodes.start(caps=CAPS)
    if home == "file":
        write_config(nodes, "ann", f'caps = "{OTHER_CAPS}"')
    if home == "remembered":
        await nodes.stop(await nodes.start("ann", caps=OTHER_CAPS))
    options = {"argument": {"caps": OTHER_CAPS}, "remembered": {"listen": None}}
    ann = await nodes.start("ann", **options.get(home, {}))
    if home == "used":
        await ann.sync((await nodes.start()).address)
        await nodes.stop(ann)
        ann = await nodes.start("ann")
    before = config_of(nodes, "ann")
    with pytest.raises(InvalidInputError, match=r"a private network, and .* a new --home"):
        await ann.use_invite(await hq.create_invite())
    assert (config_of(nodes, "ann"), (await hq.invites())[0].used) == (before, 0)


async def test_a_node_that_follows_others_on_the_network_keeps_its_settings(nodes):
    hq, peer = await nodes.start(caps=CAPS, members_of="me"), await nodes.start(caps=CAPS)
    ann = await nodes.start("ann", caps=CAPS)
    await ann.follow(peer.id)
    await ann.connect(peer.address)
    joined = await ann.use_invite(await hq.create_invite())
    assert config_of(nodes, "ann") == {"caps": CAPS}
    assert "set members_of" in joined.notes[0] and "set hops = 1" in joined.notes[1]
    assert is_connected(ann, peer)


@pytest.mark.parametrize("is_relay", [False, True], ids=["a device that has met a peer", "a relay"])
async def test_of_those_who_are_invited_only_a_relay_fetches_the_members(nodes, is_relay):
    hq, member = await nodes.start(members_of="me"), await nodes.start()
    await member.publish(post())
    await hq.follow(member.id)
    await member.sync(hq.address)
    newcomer = await nodes.start(**({"members_of": hq.id, "logs": "*"} if is_relay else {}))
    if not is_relay:
        await newcomer.sync((await nodes.start()).address)

    joined = await newcomer.use_invite(await hq.create_invite())
    await newcomer.sync(hq.address)

    assert (member.id in await newcomer.clock()) == is_relay
    assert any("For a relay, set hops = 2" in note for note in joined.notes) != is_relay


async def test_a_refused_invite_changes_nothing(nodes):
    hq, ann = await nodes.start(caps=CAPS), await nodes.start("ann")
    code = await hq.create_invite()
    await hq.revoke_invite(code)
    with pytest.raises(NetworkError, match="expired"):
        await ann.use_invite(code)
    assert config_of(nodes, "ann") is None
    await ann.sync((await nodes.start()).address)


async def test_only_the_feed_that_names_the_members_invites(nodes):
    hq, relay = await nodes.start(), await nodes.start("relay")
    code = await relay.create_invite()
    await nodes.stop(relay)
    relay = await nodes.start("relay", members_of=hq.id, listen=code.partition(":@")[0])
    with pytest.raises(InvalidInputError, match="create the invite there"):
        await relay.create_invite()
    with pytest.raises(NetworkError, match="admits members"):
        await (await nodes.start()).use_invite(code)


@pytest.mark.parametrize("caps", [None, CAPS])
async def test_the_newcomer_reads_the_shared_logs_and_shares_none_of_its_own(nodes, caps):
    hq, device = await nodes.start(caps=caps, logs="*"), await nodes.start()
    await hq.append("commands", "reboot")
    await hq.append("news", "hello", public=True)
    await hq.append("accounts", "secret")
    await device.append("sensor", 1)
    code = await hq.create_invite(share=["commands", "news", "later"])

    assert (await device.use_invite(code)).logs == (await hq.invites())[0].share

    await hq.append("later", "on")
    await device.sync(hq.address)
    for log, value in (("commands", "reboot"), ("news", "hello"), ("later", "on")):
        assert [entry.value for entry in await collect(device.read(hq.id, log=log))] == [value]
    assert {log.log: log.readers for log in await hq.logs("me")}["accounts"] == []
    assert [log.readable for log in await hq.logs(device.id)] == [False]


async def test_a_share_costs_one_use_also_for_one_who_is_followed(nodes):
    hq, device = await nodes.several(2)
    await hq.follow(device.id)
    await hq.append("commands", 1)
    code = await hq.create_invite(share="commands")
    await device.use_invite(code)
    signed = head(hq, hq.id)
    await device.use_invite(code)
    assert (head(hq, hq.id), (await hq.invites())[0].used) == (signed, 1)
    assert len(await collect(device.read(hq.id, log="commands"))) == 1


@pytest.mark.parametrize("uses", [1, 2])
async def test_only_a_fresh_invite_undoes_an_unshare(nodes, uses):
    hq, device = await nodes.several(2)
    code = await hq.create_invite(uses, share="commands")
    await device.use_invite(code)
    await hq.unshare("commands", device.id)
    await hq.append("commands", "not for it")
    await device.use_invite(code)
    assert (await hq.logs("me"))[0].readers == []
    await device.use_invite(await hq.create_invite(share="commands"))
    assert (await hq.logs("me"))[0].readers == [device.id]


async def test_a_share_that_fails_takes_the_follow_and_the_use_with_it(nodes, monkeypatch):
    hq, device = await nodes.several(2)
    code = await hq.create_invite(share="commands")
    with monkeypatch.context() as patch:
        patch.setattr(sharing, "MAX_READERS", 0)
        with pytest.raises(NetworkError, match="try again later"):
            await device.use_invite(code)
    assert (await hq.clock(), (await hq.invites())[0].used) == ({}, 0)
    assert (await device.use_invite(code)).following


@pytest.mark.parametrize("share", ["", ["a\nb"], [1], 7, list("abcdefghijklmnopq")])
async def test_a_bad_share_makes_no_invite(nodes, share):
    hq = await nodes.start()
    with pytest.raises(InvalidInputError, match="log"):
        await hq.create_invite(share=share)
    assert await hq.invites() == []


@pytest.mark.slow
def test_the_commands_need_no_flag_afterwards_with_or_without_serve(homes):
    hq, device, served = homes("hq"), homes("device"), homes("served")
    address = hq.serve("--caps", CAPS, "--members-of", "me").address
    made = hq.one("invite", "create", "--uses", 2)
    assert made["classic"].startswith("127.0.0.1:")
    code = made["invite"]
    assert "config.toml" in device.run("invite", "use", code[:70], code[70:]).stderr
    device.run("sync", address)
    running = served.serve()
    served.run("invite", "use", code)
    running.process.send_signal(signal.SIGHUP)
    commands.eventually(lambda: "reloaded" in running.log)
    status = served.one("status", "--caps", CAPS)
    assert (status["members"], status["peers"]) == (2, 1)
    assert "restart" not in running.log
    assert "relays cannot see" in hq.run("follow", "--private", ids.feed_id(bytes(32))).stderr
