"""Topics between real nodes over SSB connections."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from ebt_node import InvalidInputError, InvalidMessageError, NetworkError, Node, StorageError
from ebt_node.config.pubsub_settings import ROUTERS
from ebt_node.netproto.pubsub import MAX_DATA_BYTES
from ebt_node.node.pubsub import subscriptions, wires
from tests.support.nodes import collect, holds, post
from tests.support.topics import heard, links, meshed, pubsub_of, take, topics, until_topics


async def pair(nodes, **options):
    ann, bob = await nodes.several(2, **options)
    await bob.connect(ann.address)
    return ann, bob


@pytest.mark.parametrize("router", ROUTERS)
async def test_a_sender_need_not_subscribe_and_a_subscriber_need_not_listen(nodes, router):
    alice = await nodes.start(router=router)
    bob = await nodes.start(router=router, listen=None)
    await bob.connect(alice.address)
    async with bob.subscribe("chat") as chat:
        assert await alice.broadcast("chat", b"hi", min_peers=1) == 1
        async for event in chat:
            assert (event.topic, event.sender, event.data) == ("chat", alice.id, b"hi")
            break


@pytest.mark.parametrize(
    "routers",
    [
        *([router] * 3 for router in ROUTERS),
        ["gossipsub", "floodsub", "gossipsub"],
        ["episub", "episub", "gossipsub"],
        ["floodsub", "episub", "episub"],
        ["episub", "gossipsub", "episub"],
    ],
    ids="-".join,
)
async def test_a_subscriber_relays_each_message_once_and_in_order(nodes, routers):
    line = [await nodes.start(router=router) for router in routers]
    ann, bob, cat = line
    await ann.connect(bob.address)
    await cat.connect(bob.address)
    async with AsyncExitStack() as stack:
        chats = [await stack.enter_async_context(node.subscribe("chat")) for node in line]
        await asyncio.gather(meshed(ann), meshed(bob, 2), meshed(cat))
        for sender in (ann, cat):
            texts = [b"%d" % number for number in range(50)]
            for text in texts:
                await sender.broadcast("chat", text)
            for chat in chats:
                events = await take(chat, 50)
                assert [(e.sender, e.data) for e in events] == [(sender.id, t) for t in texts]


@pytest.mark.slow
@pytest.mark.parametrize("router", ["gossipsub", "episub"])
async def test_a_burst_loses_nothing_even_if_the_sender_then_leaves(nodes, router):
    ann, bob = await pair(nodes, router=router)
    async with bob.subscribe("chat") as chat:
        for number in range(10_000):
            await ann.broadcast("chat", b"%256d" % number, min_peers=1)
        await nodes.stop(ann)
        assert list(map(int, await heard(chat, 10_000))) == list(range(10_000))


async def test_a_message_sent_just_before_the_link_is_ready_still_arrives(nodes):
    gossip = {"heartbeat": 0.02, "cache_windows": 1000, "gossip_windows": 1000}
    ann, bob = await nodes.several(2, settings=topics(gossipsub=gossip))
    async with bob.subscribe("chat") as chat:
        assert await ann.broadcast("chat", "early") == 0
        await ann.connect(bob.address)
        assert await heard(chat) == [b"early"]


async def test_min_peers_waits_for_that_many_subscribers(nodes):
    ann, bob = await pair(nodes)
    cat = await nodes.start()
    async with bob.subscribe("chat") as early, cat.subscribe("chat") as late:
        with pytest.raises(NetworkError, match=r"of 2 subscribers to 'chat'.*nothing was sent"):
            await ann.broadcast("chat", "never", min_peers=2, timeout=0.05)
        sending = asyncio.create_task(ann.broadcast("chat", "both", min_peers=2))
        await cat.connect(ann.address)
        assert await sending == 2
        assert await heard(early) == await heard(late) == [b"both"]


async def test_subscriptions_share_a_topic_until_the_last_ends(nodes):
    ann, bob = await pair(nodes)
    async with ann.subscribe("chat"):
        async with bob.subscribe("chat") as first:
            async with bob.subscribe("chat") as second:
                await meshed(bob)
                (info,) = await bob.topics()
                assert (info.topic, info.subscriptions, info.eager) == ("chat", 2, [ann.id])
                await bob.broadcast("chat", "own")
            await ann.broadcast("chat", "more", min_peers=1)
            assert await heard(first, 2) == [b"own", b"more"]
            assert [event.data for event in await collect(second)] == [b"own"]
        await until_topics(ann, lambda: links(ann) == (set(), set()))
    assert await bob.topics() == []


async def test_a_relayed_topic_needs_no_subscriber_in_the_middle(nodes):
    middle = await nodes.start(settings=topics(relay=["chat"]))
    ann, cat = await nodes.several(2, connect=middle.address)
    async with middle.subscribe("chat"):
        pass
    async with cat.subscribe("chat") as chat:
        await meshed(middle)
        await ann.broadcast("chat", "through", min_peers=1)
        assert await heard(chat) == [b"through"]


async def test_a_slow_subscriber_is_told_what_it_missed_and_holds_nobody_up(nodes):
    ann, bob = await pair(nodes)
    async with bob.subscribe("chat", buffer=10) as slow, bob.subscribe("chat") as prompt:
        for number in range(100):
            await ann.broadcast("chat", str(number), min_peers=1)
        assert len(await take(prompt, 100)) == 100
        events = await take(slow, 10)
        assert [int(event.data) for event in events] == list(range(90, 100))
        assert [event.missed for event in events] == [90] + [0] * 9


async def test_a_buffer_is_bounded_in_bytes_too(nodes, monkeypatch):
    monkeypatch.setattr(subscriptions, "MAX_BUFFER_BYTES", 250)
    ann = await nodes.start()
    async with ann.subscribe("chat") as chat:
        for _ in range(5):
            await ann.broadcast("chat", bytes(100))
        assert [event.missed for event in await take(chat, 2)] == [3, 0]


async def test_closing_the_node_ends_its_readers_and_its_waiting_senders(nodes):
    ann = await nodes.start()
    async with ann.subscribe("chat") as chat:
        reading = asyncio.create_task(collect(chat))
        sending = asyncio.create_task(ann.broadcast("chat", "unheard", min_peers=1))
        await ann.broadcast("chat", "last")
        await asyncio.sleep(0)
        await nodes.stop(ann)
        assert [event.data for event in await reading] == [b"last"]
        with pytest.raises(StorageError, match="closed"):
            await sending
    with pytest.raises(StorageError, match="closed"):
        await ann.broadcast("chat", "late")


def judge(event):
    return {b"good": True, b"bad": False, b"dull": "ignore", b"odd": None}[event.data]


async def judge_later(event):
    await asyncio.sleep(0)
    return judge(event)


@pytest.mark.parametrize("router", ["gossipsub", "episub"])
@pytest.mark.parametrize("validator", [judge, judge_later])
async def test_only_what_a_validator_accepts_is_delivered_and_passed_on(nodes, router, validator):
    bob = await nodes.start(router=router)
    ann, cat = await nodes.several(2, router=router, listen=None)
    await ann.connect(bob.address)
    await cat.connect(bob.address)
    async with bob.subscribe("chat", validator=validator) as near, cat.subscribe("chat") as far:
        await meshed(bob)
        for text in ("dull", "odd", "raises", "good", "bad", "good"):
            await ann.broadcast("chat", text, min_peers=1)
        assert await heard(near, 2) == await heard(far, 2) == [b"good"] * 2
        with pytest.raises(InvalidMessageError, match="validator of 'chat'"):
            await bob.broadcast("chat", "bad")


async def test_a_rejection_counts_against_the_sender_and_ignoring_does_not(nodes):
    ann, bob = await pair(nodes)
    async with bob.subscribe("chat", validator=judge) as chat:
        scores = []
        for text in ("dull", "raises", "bad"):
            await ann.broadcast("chat", text, min_peers=1)
            await ann.broadcast("chat", "good")
            await take(chat)
            scores.append(pubsub_of(bob).rpc.router.score(ann.id))
        assert [score < 0 for score in scores] == [False, False, True]
        assert (pubsub_of(bob).counters.accepted, pubsub_of(bob).counters.refused) == (3, 3)


async def test_a_validator_that_takes_too_long_ignores_the_message(nodes, caplog):
    async def dawdle(event):
        return event.data == b"quick" or await asyncio.Future()

    ann, bob = await pair(nodes, settings=topics(validator_seconds=0.01))
    async with bob.subscribe("chat", validator=dawdle) as chat:
        await ann.broadcast("chat", "stuck", min_peers=1)
        await ann.broadcast("chat", "quick")
        assert await heard(chat) == [b"quick"]
    assert "took over 0.01 s" in caplog.text


async def test_a_stuck_validator_holds_up_neither_other_topics_nor_feeds(nodes, monkeypatch):
    monkeypatch.setattr(wires, "PATIENCE_SECONDS", 0.05)
    ann, bob = await pair(nodes, settings=topics(validator_seconds=3600))
    await bob.request(ann.id)
    stuck = bob.subscribe("stuck", validator=lambda event: asyncio.Future())
    async with stuck, bob.subscribe("chat") as chat:
        for _ in range(60):
            await ann.broadcast("stuck", bytes(100_000), min_peers=1)
        await ann.broadcast("chat", "past it", min_peers=1)
        await ann.publish(post())
        assert await heard(chat) == [b"past it"]
        await holds(bob, ann.id, 1)


async def test_a_blocked_author_is_not_heard_through_others(nodes):
    bob = await nodes.start(settings=topics(relay=["chat"]))
    ann, cat = await nodes.several(2, connect=bob.address)
    await cat.block(ann.id)
    async with cat.subscribe("chat") as chat, bob.subscribe("chat") as middle:
        await meshed(bob)
        await ann.broadcast("chat", "blocked", min_peers=1)
        await take(middle)
        await bob.broadcast("chat", "welcome")
        assert await heard(chat) == [b"welcome"]


async def test_unsigned_messages_have_no_sender_and_are_named_by_their_content(nodes):
    ann, bob = await pair(nodes, settings=topics(signing="StrictNoSign"))
    async with bob.subscribe("chat") as chat:
        counts = [await ann.broadcast("chat", text, min_peers=1) for text in "aab"]
        assert counts == [1, 0, 1]
        assert [(e.sender, e.data) for e in await take(chat, 2)] == [(None, b"a"), (None, b"b")]


@pytest.mark.parametrize("router", ["gossipsub", "episub"])
async def test_the_largest_and_the_smallest_message_arrive(nodes, router):
    ann, bob = await pair(nodes, router=router)
    topic = "é" * 128
    async with bob.subscribe(topic) as chat:
        for data in (bytes(MAX_DATA_BYTES), b""):
            await ann.broadcast(topic, data, min_peers=1)
            assert await heard(chat) == [data]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"data": bytes(MAX_DATA_BYTES + 1), "min_peers": 1}, "the limit is 1,048,576"),
        ({"data": {"a": 1}}, "bytes or text"),
        ({"data": "\ud800"}, "not valid Unicode"),
        ({"topic": ""}, "1 to 256 bytes"),
        ({"topic": "é" * 129}, "1 to 256 bytes"),
        ({"topic": b"chat"}, "must be text"),
        ({"min_peers": -1}, "min_peers must be"),
        ({"timeout": 0}, "timeout must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_broadcast_is_refused_at_once(nodes, arguments, cause):
    ann = await nodes.start()
    with pytest.raises(InvalidInputError, match=cause):
        await ann.broadcast(**{"topic": "chat", "data": b"", **arguments})


async def test_a_subscription_says_how_it_is_to_be_used(nodes):
    ann = await nodes.start("ann")
    with pytest.raises(InvalidInputError, match="inside `async with"):
        await anext(ann.subscribe("chat"))
    with pytest.raises(InvalidInputError, match="must be a function"):
        ann.subscribe("chat", validator=True)
    async with Node(nodes.folder / "ann", readonly=True) as reader:
        assert await reader.topics() == []
        with pytest.raises(StorageError, match="read-only"):
            reader.subscribe("chat")
