"""Mishaps that have stopped other implementations, here between real nodes."""

import asyncio
import io
from contextlib import AsyncExitStack

import pytest

from ebt_node.node.node import services_of
from ebt_node.storage.archive.ndjson import archive_line
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from tests.support.nodes import collect, eventually, head, holds, is_connected, post
from tests.support.scripted_ebt import scripted_ebt_peer
from tests.support.signed import ANN, BOB, posts, signed_anyway
from tests.support.twins import secret_of


async def holder_of(nodes, records, **options):
    node = await nodes.start(**options)
    lines = b"".join(archive_line(record.feed, record.body, 0) for record in records)
    assert not (await node.import_archive(io.BytesIO(lines))).rejected
    return node


@pytest.fixture
async def scripted_peer():
    """Makes connected peers that send runs which nobody asked for."""
    async with AsyncExitStack() as stack:
        yield lambda reader: stack.enter_async_context(scripted_ebt_peer(dialled_by=reader))


@pytest.mark.parametrize("was_blocked", [False, True])
async def test_an_unblock_leaves_no_refusal_behind_even_after_restarts(nodes, was_blocked):
    ann, bob = await nodes.start("ann"), await nodes.start("bob")
    await ann.follow(bob.id)
    await bob.follow(ann.id)
    await bob.connect(ann.address)
    await bob.caught_up(ann.id)
    if was_blocked:
        await ann.block(bob.id)
        await eventually(lambda: not is_connected(bob, ann))
    await ann.unblock(bob.id)
    await holds(bob, ann.id, (await ann.publish(post())).sequence)
    await nodes.stop(ann)
    await nodes.stop(bob)
    ann, bob = await nodes.start("ann"), await nodes.start("bob", redial=False)
    await bob.connect(ann.address)
    await bob.caught_up(ann.id)
    await holds(bob, ann.id, (await ann.publish(post())).sequence)
    assert await bob.clock() == await ann.clock()


@pytest.mark.parametrize("mishap", ["block", "second connection"])
async def test_frames_after_a_streams_end_stop_neither_the_node_nor_a_third_peer(nodes, mishap):
    hub, sender, third = await nodes.several(3)
    for _ in range(100):
        await sender.append("bulk", bytes(100_000), public=True)
    double = await nodes.start(secret=secret_of(nodes, sender))
    await hub.request(sender.id, log="bulk")
    await hub.request(third.id)
    await third.connect(hub.address)
    await sender.connect(hub.address)
    await holds(hub, f"{sender.id}/bulk", 1)
    first = services_of(hub).manager.peers[sender.id]
    await (hub.block(sender.id) if mishap == "block" else double.connect(hub.address))
    await first.connection.wait_closed()
    await third.publish(post())
    await holds(hub, third.id, 1)
    assert (await hub.verify()).ok


async def test_overlapping_ranges_from_three_peers_are_stored_and_shown_once(nodes, scripted_peer):
    records, reader = posts(1000), await nodes.start()
    await reader.request(ANN.id)
    seen = asyncio.create_task(collect(reader.read(ANN.id, live=True)))
    senders = [(await scripted_peer(reader)).send for _ in range(3)]
    for start in range(0, 1000, 250):
        for send, (back, ahead) in zip(senders, [(0, 100), (40, 200), (90, 250)], strict=True):
            first = max(0, start - back)
            send(ANN.id, first + 1, [record.body for record in records[first : start + ahead]])
        await holds(reader, ANN.id, start + 250)
    assert (await reader.verify()).messages == 1000
    assert len(await collect(reader.changes())) == 1000
    await nodes.stop(reader)
    assert [message.sequence for message in await seen] == list(range(1, 1001))


async def test_a_peer_that_begins_at_16_leaves_no_gap_and_an_honest_one_fills_the_feed(
    nodes, scripted_peer
):
    records, reader = posts(30), await nodes.start()
    await reader.request(ANN.id, BOB.id)
    send = (await scripted_peer(reader)).send
    send(ANN.id, 16, [record.body for record in records[15:]])
    send(BOB.id, 1, [posts(1, BOB)[0].body])
    await holds(reader, BOB.id, 1)
    assert head(reader, ANN.id) == 0
    await reader.connect((await holder_of(nodes, records)).address)
    await holds(reader, ANN.id, 30)
    assert (await reader.verify()).messages == 31


@pytest.mark.slow
async def test_twenty_thousand_feeds_and_a_burst_fit_a_small_packet_limit(nodes):
    small = {"limits": {"max_packet_bytes": 256 << 10}, "replication": {"notes_per_frame": 500}}
    authors = [Identity.from_seed(number.to_bytes(32)) for number in range(20_000)]
    burst = [classic.create(author, None, 1, post(), 0) for author in authors[:2000]]
    ann, bob = await nodes.several(2, settings=small)
    for node in (ann, bob):
        await node.request(*(author.id for author in authors))
    await bob.connect(ann.address)
    await bob.caught_up(ann.id)
    connection = services_of(bob).manager.peers[ann.id].connection
    await ann.import_archive(io.BytesIO(b"".join(archive_line(r.feed, r.body, 0) for r in burst)))
    await bob.caught_up(ann.id)
    assert (len(await bob.clock()), connection.closed) == (2000, False)


def chain_of(contents):
    """Ann's messages, signed with no check at all."""
    bodies, previous = [], None
    for sequence, content in enumerate(contents, 1):
        bodies.append(signed_anyway(previous=previous, sequence=sequence, content=content))
        previous = ids.message_id(classic.hash_of(canonical.reencode(bodies[-1])[2]))
    return bodies


async def test_awkward_text_and_numbers_keep_their_ids_over_two_hops(nodes):
    values = ["form\ffeed", "no\u00a0break", "\U0001f980", "\u2028", 1e21, 1e-7, 0.1, -1.5e300]
    bodies = chain_of([{"type": "post", "value": value} for value in values])
    records = list(map(classic.check_one, bodies))
    source, relay, reader = await holder_of(nodes, records), *await nodes.several(2)
    for node, peer in ((relay, source), (reader, relay)):
        await node.request(ANN.id)
        await node.sync(peer.address)
    got = [(message.id, message.content["value"]) async for message in reader.read(ANN.id)]
    assert got == [(ids.message_id(r.id), v) for r, v in zip(records, values, strict=True)]
    assert (await reader.verify()).ok


@pytest.mark.parametrize("letter", ["x", "\u00e9"])
@pytest.mark.parametrize(("excess", "reached"), [(0, 4), (1, 2)])
async def test_an_oversized_message_stops_only_its_own_feed(
    nodes, scripted_peer, letter, excess, reached
):
    empty = canonical.reencode(chain_of([post("")] * 3)[2])[2]
    text = letter * (classic.MAX_MESSAGE_LENGTH - len(empty) + excess)
    reader = await nodes.start()
    await reader.request(ANN.id, BOB.id)
    peer = await scripted_peer(reader)
    send = peer.send
    for sequence, body in enumerate(chain_of([post(""), post(""), post(text), post("")]), 1):
        send(ANN.id, sequence, [body])
    send(BOB.id, 1, [posts(1, BOB)[0].body])
    await holds(reader, BOB.id, 1)
    await holds(reader, ANN.id, reached)
    peer.send(BOB.id, 2, [posts(2, BOB)[1].body])
    await holds(reader, BOB.id, 2)
    assert (head(reader, ANN.id), is_connected(reader, peer)) == (reached, True)
    (explained,) = (await reader.explain(ANN.id)).peers
    assert ("over the limit" in explained.reason) == bool(excess)
