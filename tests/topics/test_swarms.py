"""Swarms of real nodes: one known address, and no hub."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from ebt_node import InvalidInputError, NetworkError
from ebt_node.netproto.addresses import parse_addresses
from ebt_node.node.node import services_of
from tests.support.nodes import eventually, holds, is_connected, post
from tests.support.ssb_wire import settle
from tests.support.topics import heard, links, pubsub_of, take, topics

BRISK = {"min_interval": 0.1, "max_interval": 3}
SWARM = topics(membership=BRISK)


def neighbours(node):
    return set(pubsub_of(node).swarm.neighbours())


def is_one_piece(group, links_of):
    """By the links that both ends hold."""
    views = {node.id: links_of(node) for node in group}
    reached = [group[0].id]
    for id in reached:
        reached += [p for p in views[id] if id in views.get(p, ()) and p not in reached]
    return len(reached) == len(group) and all(view <= views.keys() for view in views.values())


async def swarm_of(nodes, count, **options):
    first = await nodes.start(**options)
    group = [first, *await nodes.several(count - 1, join=first.address, **options)]
    await eventually(lambda: is_one_piece(group, neighbours))
    return group


async def kill(nodes, victims):
    """With no LEAVE and no goodbye."""
    for node in victims:
        services = services_of(node)
        for peer in services.manager.peers.values():
            peer.connection.abort(NetworkError("it was killed"))
        services.gater.set_allow(())
    await asyncio.gather(*map(nodes.stop, victims))


async def everyone_hears(group, chats, sender, text):
    await eventually(lambda: is_one_piece(group, lambda node: set.union(*links(node))))
    await sender.broadcast("chat", text)
    for node in group:
        assert [(e.sender, e.data) for e in await take(chats[node])] == [(sender.id, text)]


@pytest.mark.slow
@pytest.mark.parametrize("router", ["gossipsub", "episub"])
async def test_twenty_nodes_go_on_after_the_first_and_five_others_die(nodes, router):
    group = await swarm_of(nodes, 20, router=router)
    async with AsyncExitStack() as stack:
        chats = {node: await stack.enter_async_context(node.subscribe("chat")) for node in group}
        for node in group:
            await node.request(*(other.id for other in group))
        for sequence, survivors in enumerate((group, group[6:]), start=1):
            await kill(nodes, [node for node in group if node not in survivors])
            for author in survivors:
                await author.publish(post())
            for node in survivors:
                for author in survivors:
                    await holds(node, author.id, sequence)
            for sender in survivors[:: len(survivors) // 3]:
                await everyone_hears(survivors, chats, sender, b"round %d" % sequence)
    await eventually(lambda: is_one_piece(survivors, neighbours))
    await eventually(lambda: all(3 <= len(neighbours(node)) <= 10 for node in survivors))
    for node in survivors:
        assert (await node.clock()).items() >= {author.id: 2 for author in survivors}.items()


@pytest.mark.slow
async def test_with_episub_three_subscribers_among_twenty_find_each_other(nodes):
    group = await swarm_of(nodes, 20, router="episub")
    strangers = []
    for node in sorted(group, key=lambda node: len(neighbours(node))):
        if not any(other.id in neighbours(node) for other in strangers):
            strangers.append(node)
    three = [*strangers, *(node for node in group if node not in strangers)][:3]
    outsider = next(node for node in group if node not in three)
    async with AsyncExitStack() as stack:
        chats = {node: await stack.enter_async_context(node.subscribe("chat")) for node in three}
        for sender in three:
            await everyone_hears(three, chats, sender, b"among three")
        # It does not wait: the members ask for what they have missed once it finds them.
        await outsider.broadcast("chat", b"from outside")
        for chat in chats.values():
            assert await heard(chat) == [b"from outside"]


@pytest.mark.slow
async def test_connections_that_no_view_needs_are_closed_but_the_owners_stay(nodes):
    few = topics(membership=BRISK | {"random_links": 2, "near_links": 0, "timeout": 0.5})
    first = await nodes.start(settings=few)
    group = await nodes.several(8, join=first.address, settings=few)
    loyal = await nodes.start(join=first.address, connect=first.address, settings=few)
    await eventually(lambda: is_connected(loyal, first))
    kept = services_of(loyal).manager.peers[first.id]
    await eventually(lambda: all(map(neighbours, [*group, loyal])))
    await eventually(lambda: len(services_of(first).manager.peers) <= 5)
    assert not kept.connection.closed


async def test_a_connection_made_in_passing_exchanges_no_clocks_until_it_is_wanted(nodes):
    ann, bob = await nodes.several(2)
    await ann.publish(post())
    await bob.request(ann.id)
    pubsub_of(bob).dialler.dial(ann.id, ann.address, None, lambda peer: None)
    async with ann.subscribe("chat") as chat:
        await bob.broadcast("chat", "linked", min_peers=1)
        await take(chat)
    assert not services_of(ann).ebt.links
    assert (await bob.sync(ann.address)).received == 1
    pubsub_of(bob).dialler.release(ann.id)
    await eventually(lambda: not is_connected(bob, ann))


async def test_a_release_does_not_cut_a_sync_short(nodes):
    ann, bob = await nodes.several(2)
    pubsub_of(bob).dialler.dial(ann.id, ann.address, None, lambda peer: None)
    await eventually(lambda: is_connected(bob, ann))
    async with services_of(bob).manager.connection_to(parse_addresses(ann.address)) as peer:
        pubsub_of(bob).dialler.release(ann.id)
        await settle()
        assert not peer.connection.closed


async def test_a_node_that_listens_nowhere_can_join(nodes):
    first, second = await swarm_of(nodes, 2, settings=SWARM)
    hidden = await nodes.start(listen=None, join=first.address, settings=SWARM)
    await hidden.request(second.id)
    await eventually(lambda: neighbours(hidden) == {first.id, second.id})
    await nodes.stop(first)
    await second.publish(post())
    await holds(hidden, second.id, 1)
    assert ((await hidden.status()).address, await hidden.clock()) == (None, {second.id: 1})


async def test_a_wildcard_address_is_replaced_by_the_one_that_its_peers_see(nodes):
    first = await nodes.start(settings=SWARM)
    wild = await nodes.start(external="0.0.0.0", join=first.address, settings=SWARM)
    await eventually(lambda: neighbours(wild))
    late = await nodes.start(listen=None, join=first.address, settings=SWARM)
    await eventually(lambda: is_connected(late, wild))
    assert services_of(late).manager.peers[wild.id].address.host == "127.0.0.1"


async def test_a_peer_that_a_member_merely_connects_to_is_not_drawn_in(nodes):
    _, member = await swarm_of(nodes, 2)
    pub = await nodes.start()
    await member.connect(pub.address)
    await member.caught_up(pub.id)
    assert not pubsub_of(pub).swarm.is_member


@pytest.mark.parametrize("options", [{"settings": topics(admit_joiners=False)}, {"redial": False}])
async def test_a_node_may_refuse_joiners_and_they_are_told(nodes, caplog, options):
    closed = await nodes.start(**options)
    joiner = await nodes.start(join=closed.address, settings=SWARM)
    await eventually(lambda: "admits no joiners" in caplog.text)
    assert ["admits no joiners" in text for text in (await joiner.status()).warnings] == [True]
    assert not pubsub_of(closed).swarm.is_member


async def test_a_first_node_that_is_down_is_joined_when_it_comes_up(nodes, caplog):
    first = await nodes.start("first", settings=SWARM)
    address, place = first.address, "{}:{}".format(*services_of(first).tcp.bound)
    await nodes.stop(first)
    joiner = await nodes.start(join=address, settings=SWARM)
    await eventually(lambda: "cannot join through" in caplog.text)
    first = await nodes.start("first", listen=place, settings=SWARM)
    await eventually(lambda: neighbours(joiner) == {first.id})
    assert (await joiner.status()).warnings == []


async def test_two_nodes_that_join_each_other_end_with_one_link(nodes):
    places = {}
    for name in ("ann", "bob"):
        node = await nodes.start(name)
        places[name] = "{}:{}".format(*services_of(node).tcp.bound), node.address
        await nodes.stop(node)
    everyone = [address for _, address in places.values()]
    group = await asyncio.gather(
        *(nodes.start(n, listen=at, join=everyone, settings=SWARM) for n, (at, _) in places.items())
    )
    await eventually(lambda: is_one_piece(group, neighbours))
    assert [neighbours(node) for node in group] == [{node.id} for node in reversed(group)]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("127.0.0.1:8008", "lacks net:"),
        (
            "/ip4/127.0.0.1/tcp/1/p2p/12D3KooWA4Xop1JaT3MHxwYMkCepYsv4iPVopMXwCz5iHYdBfeSB",
            "give the peer's net: address",
        ),
    ],
)
async def test_a_bad_address_to_join_is_refused_at_the_start(nodes, address, cause):
    with pytest.raises(InvalidInputError, match=cause):
        await nodes.start(join=address)
