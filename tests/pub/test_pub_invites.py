"""Invites, given out and redeemed."""

import asyncio
import logging
import time

import pytest

from ebt_node import EbtError, InvalidInputError, NetworkError, NotFoundError
from ebt_node.errors import RemoteError
from ebt_node.netproto.ssb.history import METHOD
from ebt_node.node.node import services_of
from ebt_node.storage.network import invites
from tests.support.nodes import collect, holds, post
from tests.support.pub import source, visiting
from tests.support.signed import ANN


async def test_an_invite_makes_both_follow_and_replicate(nodes):
    pub, ann = await nodes.several(2)
    joined = await ann.use_invite(f' "{await pub.create_invite(note="for Ann")}"\r\n')
    assert (joined.id, joined.address, joined.following) == (pub.id, pub.address, True)
    await holds(pub, ann.id, 2)
    await holds(ann, pub.id, 1)
    port = services_of(pub).tcp.addresses()[0].port
    assert [message.content async for message in pub.read(ann.id)] == [
        {"type": "contact", "following": True, "autofollow": True, "contact": pub.id},
        {"type": "pub", "address": {"host": "127.0.0.1", "port": port, "key": pub.id}},
    ]
    assert [(one.uses, one.used, one.note) for one in await pub.invites()] == [(1, 1, "for Ann")]


async def test_using_a_code_again_costs_nothing_and_says_nothing_twice(nodes):
    pub, ann = await nodes.several(2)
    code = await pub.create_invite(2)
    assert await ann.use_invite(code) == await ann.use_invite(code)
    assert (await pub.invites())[0].used == 1
    assert ((await pub.clock())[pub.id], (await ann.clock())[ann.id]) == (1, 2)


async def test_a_crowd_at_once_gets_exactly_the_uses_also_across_a_restart(nodes):
    pub = await nodes.start("pub")
    code = await pub.create_invite(3)
    await (await nodes.start()).use_invite(code)
    await nodes.stop(pub)
    pub = await nodes.start("pub", listen=code.partition(":@")[0])
    crowd = [one.use_invite(code) for one in await nodes.several(6)]
    outcomes = await asyncio.gather(*crowd, return_exceptions=True)
    refusals = [str(outcome) for outcome in outcomes if isinstance(outcome, EbtError)]
    assert len(refusals) == 4
    assert all("used up" in refusal for refusal in refusals)
    assert (await pub.clock())[pub.id] == 3


async def test_an_expired_or_revoked_invite_is_refused_and_nothing_is_signed(nodes, monkeypatch):
    pub, ann = await nodes.several(2)
    expiring, lasting = await pub.create_invite(days=1), await pub.create_invite(days=None)
    by_code, by_id = await pub.create_invite(days=9), await pub.create_invite(days=9)
    await pub.revoke_invite(by_code)
    await pub.revoke_invite((await pub.invites())[3].id)
    with pytest.raises(NotFoundError):
        await pub.revoke_invite(ANN.id)
    tomorrow = time.time() + 24 * 3600
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    for code in (expiring, by_code, by_id):
        with pytest.raises(NetworkError, match=r"the invite has expired.*ask for a new one"):
            await ann.use_invite(code)
    assert await ann.clock() == await pub.clock() == {}
    assert (await ann.use_invite(lasting)).following


async def test_an_invite_undoes_no_block(nodes):
    pub, ann = await nodes.several(2)
    await pub.block(ann.id)
    with pytest.raises(NetworkError, match="blocks this feed"):
        await ann.use_invite(await pub.create_invite())
    assert (await pub.invites())[0].used == 0


async def test_an_invites_key_gets_past_the_allow_list_and_no_further(nodes):
    pub = await nodes.start(allow=ANN.id)
    await pub.publish(post("for members"))
    code = await pub.create_invite()
    async with visiting(code) as guest:
        assert (await guest.call("manifest"))["invite"] == {"use": "async"}
        for method in (METHOD, "ebt.replicate", "blobs.get"):
            with pytest.raises(RemoteError, match="not in list of allowed methods"):
                await source(guest, method, {"id": pub.id})
        for request in (None, {}, {"feed": "me"}, {"feed": pub.id}):
            with pytest.raises(RemoteError, match="feed to follow is missing"):
                await guest.call("invite.use", request)
        assert await pub.peers() == []

    member = await nodes.start()
    with pytest.raises(NetworkError):
        await member.connect(pub.address)
    await member.use_invite(code)
    await holds(member, pub.id, 2)
    await member.disconnect(pub.id)
    await pub.unfollow(member.id)
    with pytest.raises(NetworkError):
        await member.connect(pub.address)


async def test_an_invite_lets_in_a_followed_feed_that_the_allow_list_lacks(nodes):
    member, listed = await nodes.several(2)
    pub = await nodes.start(allow=listed.id)
    await pub.follow(member.id)
    code = await pub.create_invite(2)
    await member.use_invite(code)
    await member.use_invite(code)
    assert (await member.connect(pub.address)).connected
    assert [invite.used for invite in await pub.invites()] == [1]


async def test_a_held_node_gets_its_feed_back_through_an_invite(nodes):
    pub, ann = await nodes.start(), await nodes.start("ann")
    await ann.publish_many(map(post, range(5)))
    await pub.request(ann.id)
    await ann.sync(pub.address)
    await nodes.stop(ann)
    restored = await nodes.start("again", secret=nodes.folder / "ann" / "secret")
    assert (await restored.use_invite(await pub.create_invite())).following
    kinds = [message.content["type"] for message in await collect(restored.read("me"))]
    assert kinds == ["post"] * 5 + ["contact", "pub"]


async def test_a_held_node_signs_nothing_for_an_invite_on_either_side(nodes):
    pub, ann = await nodes.start(), await nodes.start("ann")
    held = await nodes.start("held", secret=nodes.folder / "ann" / "secret")
    assert not (await held.use_invite(await pub.create_invite())).following
    await holds(held, pub.id, 1)
    with pytest.raises(NetworkError, match="cannot publish just now"):
        await (await nodes.start()).use_invite(await held.create_invite())
    assert ann.id not in await held.clock()
    assert (await held.invites())[0].used == 0


async def test_bad_input_is_refused_and_no_seed_is_logged_quoted_or_stored(nodes, caplog):
    caplog.set_level(logging.DEBUG)
    pub, ann = await nodes.start("pub"), await nodes.start("ann")
    code = await pub.create_invite()
    place, _, seed = code.partition("~")
    said = []
    for text in (
        "",
        place,
        seed,
        code[:-5],
        f"{seed}:{code}",
        f"net:{seed}:1~shs:x",
        None,
        code * 99,
    ):
        with pytest.raises(InvalidInputError) as refusal:
            await ann.use_invite(text)
        said.append(str(refusal.value))
    for refused in (pub.use_invite(code), ann.connect(code), ann.revoke_invite(code)):
        with pytest.raises(EbtError) as refusal:
            await refused
        said.append(str(refusal.value))
    for options in ({"uses": 0}, {"uses": 10**7}, {"days": 0}, {"days": "1"}, {"note": "a\nb"}):
        with pytest.raises(InvalidInputError):
            await pub.create_invite(**options)
    said += [repr(await ann.use_invite(code)), repr(await ann.peers()), caplog.text]
    assert seed[:12] not in "".join(said)
    files = [path for path in nodes.folder.rglob("*") if path.is_file()]
    assert not any(seed.encode() in path.read_bytes() for path in files)


async def test_at_the_limit_a_closed_invite_makes_room(nodes, monkeypatch):
    monkeypatch.setattr(invites, "MAX_INVITES", 2)
    pub = await nodes.start()
    await pub.create_invite(note="open")
    second = await pub.create_invite(note="closed")
    with pytest.raises(InvalidInputError, match="revoke some"):
        await pub.create_invite()
    await pub.revoke_invite(second)
    await pub.create_invite(note="new")
    assert [invite.note for invite in await pub.invites()] == ["open", "new"]
