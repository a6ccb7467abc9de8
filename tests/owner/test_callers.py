"""Who may make the owner's calls, and how a script differs from a peer."""

import asyncio
import logging

import pytest

from ebt_node import PublishRefusedError
from ebt_node.errors import NetworkError, RemoteError
from ebt_node.muxrpc_api import scripts
from ebt_node.netproto.ssb import history
from ebt_node.node.node import services_of
from ebt_node.node.replication import history as history_streams
from ebt_node.storage.keys.identity import Identity
from tests.support.nodes import collect, eventually, holds, is_connected, post
from tests.support.pub import history_of, id_of, source, take, visiting
from tests.support.signed import posts
from tests.support.twins import secret_of

KINDS = {
    "publish": "async",
    "private.publish": "async",
    "get": "async",
    "latest": "source",
    "latestSequence": "async",
    "createLogStream": "source",
    "createUserStream": "source",
    "messagesByType": "source",
    "friends.isFollowing": "async",
    "friends.isBlocking": "async",
    "friends.hops": "async",
    "blobs.add": "sink",
    "blobs.want": "async",
    "invite.create": "async",
}


async def owners_part_of_manifest(connection):
    flat = {}
    for name, kind in (await connection.call("manifest")).items():
        flat |= (
            {f"{name}.{k}": v for k, v in kind.items()} if isinstance(kind, dict) else {name: kind}
        )
    assert flat["createHistoryStream"] == flat["blobs.get"] == "source"
    return {name: kind for name, kind in flat.items() if name in KINDS}


@pytest.mark.parametrize("caller", ["stranger", "friend", "guest"])
async def test_another_key_is_refused_each_call(pubs, caller):
    pub, key = await pubs.start(), Identity.generate()
    if caller == "friend":
        await pub.follow(key.id)
    address = await pub.create_invite() if caller == "guest" else pub.address
    before = await pub.clock(), await pub.invites()
    assert await owners_part_of_manifest(await pubs.script(pub)) == KINDS
    async with visiting(address, key) as other:
        assert await owners_part_of_manifest(other) == {}
        for name, kind in KINDS.items():
            with pytest.raises(RemoteError, match="is not in list of allowed methods"):
                if kind == "async":
                    await other.call(name, post())
                else:
                    await take(other.open(name, {}, kind=kind))
    assert (await pub.clock(), await pub.invites()) == before


@pytest.mark.parametrize("setting", ["allow", "members_of"])
async def test_the_own_key_gets_into_a_closed_node(pubs, setting):
    pub = await pubs.start(**{setting: Identity.generate().id})
    script = await pubs.script(pub)
    await script.call("publish", {"type": "contact", "contact": pub.id, "blocking": True})
    assert await (await pubs.script(pub)).call("latestSequence", pub.id) == 1


async def test_scripts_stay_beside_a_second_device_and_count_for_nothing(pubs, nodes, caplog):
    caplog.set_level(logging.INFO)
    pub = await pubs.start()
    first = await pubs.script(pub)
    live = first.open(history.METHOD, {"id": pub.id, "live": True}, kind="source")
    message = await pub.publish(post())
    assert (await take(live, 1))[0].json()["key"] == message.id
    with pytest.raises(NetworkError, match="only 0 of 1 peers"):
        await pub.held_by(message, timeout=0.05)
    assert await pub.peers() == []

    device = await nodes.start(secret=secret_of(nodes, pub))
    await device.connect(pub.address)
    await holds(device, pub.id, 1)
    link, second = services_of(pub).manager.peers[pub.id], await pubs.script(pub)
    for script in (first, second):
        await script.call("publish", post())
    await holds(device, pub.id, 3)
    first.abort(NetworkError("killed"))
    await second.call("publish", post())
    await holds(device, pub.id, 4)

    assert list(services_of(pub).manager.peers.values()) == [link]
    assert (await pub.status()).warnings == []
    assert "another device has been signing" in (await device.status()).warnings[0]
    logged = [one.getMessage() for one in caplog.records if one.module != "fork_guard"]
    assert logged == [f"connected to {pub.id} at 127.0.0.1"] * 2  # The two ends of the one link.


async def test_a_script_does_not_lift_a_hold_and_a_device_does(pubs, nodes):
    device = await nodes.start()
    await device.publish(post())
    pub = await pubs.start(secret=secret_of(nodes, device))
    script = await pubs.script(pub)
    with pytest.raises(PublishRefusedError) as refusal:
        await pub.publish(post())
    with pytest.raises(RemoteError, match=str(refusal.value)[:40]):
        await script.call("publish", post())
    await device.sync(pub.address)
    assert (await script.call("publish", post()))["value"]["sequence"] == 2


async def test_a_device_without_ebt_is_asked_for_the_own_feed(pubs, monkeypatch):
    monkeypatch.setattr(scripts, "ASK_AFTER_SECONDS", 0)
    monkeypatch.setattr(history_streams, "SILENCE_SECONDS", 0)
    pub = await pubs.start()

    async def whoami(_):
        return {"id": pub.id}

    feed = history_of(posts(3, services_of(pub).opened.identity))
    await pubs.script(pub, calls={"whoami": whoami}, streams={history.METHOD: feed})
    await holds(pub, pub.id, 3)
    assert is_connected(pub, pub) and len(await collect(pub.read("me"))) == 3


async def test_a_silent_script_outlasts_the_limits_for_peers(pubs):
    pub = await pubs.start(settings={"limits": {"idle_seconds": 0.3, "silent_seconds": 0.1}})
    asked = []

    async def never_answer(_):
        asked.append(True)
        await asyncio.Event().wait()

    script = await pubs.script(pub, calls={"whoami": never_answer})
    await eventually(lambda: len(asked) >= 5 or script.closed)
    assert await source(script, "latest") == []
    assert await script.call("blobs.has", id_of(b"none")) is False
