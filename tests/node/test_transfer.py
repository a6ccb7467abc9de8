"""What a transfer costs, and what happens when it goes wrong."""

import asyncio
import io
import zlib

import pytest

from ebt_node.netproto.ssb import boxstream
from ebt_node.node.node import services_of
from ebt_node.node.replication import in_flight
from ebt_node.storage.archive.ndjson import archive_line
from ebt_node.storage.formats import classic
from ebt_node.storage.keys.identity import Identity
from tests.support.damage import run_sql, store_of
from tests.support.nodes import head, holds, post, stalled_disk
from tests.support.signed import ANN, BOB, SENSOR, blocks, posts


async def fill(node, records):
    lines = b"".join(archive_line(record.feed, record.body, 0) for record in records)
    assert not (await node.import_archive(io.BytesIO(lines))).rejected


async def tampered(nodes, liar, body, forged):
    """The node "liar", started again to serve `forged` for `body`, as a dishonest relay would."""
    await nodes.stop(liar)
    change = "UPDATE records SET body = ?, checksum = ? WHERE body = ?"
    run_sql(store_of(nodes, "liar"), change, forged, zlib.crc32(forged), body)
    return await nodes.start("liar")


@pytest.mark.slow
async def test_every_reconnect_over_ten_thousand_unchanged_feeds_costs_under_4_kib(nodes):
    authors = [Identity.from_seed(number.to_bytes(32)) for number in range(10_000)]
    hub, client = await nodes.start("hub"), await nodes.start("client")
    await fill(hub, [classic.create(author, None, 1, post(), 0) for author in authors])
    await client.request(*(author.id for author in authors))
    assert (await client.sync(hub.address)).received == 10_000
    for restart in (False, True):
        if restart:
            await nodes.stop(hub)
            await nodes.stop(client)
            hub, client = await nodes.start("hub"), await nodes.start("client")
        result = await client.sync(hub.address)
        assert result.bytes_in + result.bytes_out < 4096


async def test_a_forged_message_costs_only_what_follows_it_until_another_peer_has_it(nodes):
    liar, (honest, reader) = await nodes.start("liar"), await nodes.several(2)
    records = posts(5) + posts(3, BOB)
    await fill(liar, records)
    await fill(honest, records)
    liar = await tampered(nodes, liar, records[2].body, records[2].body.replace(b"hello", b"jello"))
    await reader.request(ANN.id, BOB.id)
    await reader.connect(liar.address)
    await reader.caught_up(liar.id)
    assert await reader.clock() == {ANN.id: 2, BOB.id: 3}
    await reader.connect(honest.address)
    await holds(reader, ANN.id, 5)
    assert [m.content["text"] async for m in reader.read(ANN.id)][2] == "hello 3"


@pytest.mark.parametrize("fault", ["altered", "reordered", "cut short", "unsigned end"])
async def test_a_bad_run_of_blocks_stores_nothing_that_is_not_authenticated(nodes, fault):
    liar, reader = await nodes.start("liar"), await nodes.start()
    bodies = blocks(["one", "two", "three", "four"])
    await liar.import_archive(io.BytesIO(b"".join(archive_line(SENSOR, b, 0) for b in bodies)))
    position, forged = {
        "altered": (2, bodies[2].replace(b"three", b"THREE")),
        "reordered": (2, bodies[3]),
        "cut short": (2, bodies[2][:-70]),
        "unsigned end": (3, bodies[3][:-64] + bytes(64)),
    }[fault]
    liar = await tampered(nodes, liar, bodies[position], forged)
    await reader.request(ANN.id, log="sensor")
    await reader.sync(liar.address)
    stored = [entry.value async for entry in reader.read(ANN.id, log="sensor")]
    assert stored == ["one", "two", "three"][:position]


async def test_a_stalled_disk_bounds_what_is_taken_from_the_socket(nodes, monkeypatch):
    monkeypatch.setattr(in_flight, "MAX_BYTES_IN_FLIGHT", 200_000)
    ann, bob = await nodes.start(), await nodes.start("bob")
    for _ in range(100):
        await ann.append("bulk", bytes(200_000), public=True)
    await bob.connect(ann.address)
    await bob.caught_up(ann.id)
    connection = services_of(bob).manager.peers[ann.id].connection
    await bob.request(ann.id, log="bulk")
    with stalled_disk(bob):
        while not connection.paused:
            await asyncio.sleep(0)
        assert connection.bytes_in < 4_000_000
        assert head(bob, f"{ann.id}/bulk") == 0
    await holds(bob, f"{ann.id}/bulk", 100)


async def test_a_live_message_overtakes_a_first_sync_on_the_same_connection(nodes):
    ann, bob = await nodes.several(2)
    for _ in range(200):
        await ann.append("bulk", bytes(250_000), public=True)
    await bob.request(ann.id, log="bulk")
    await bob.connect(ann.address)
    await holds(bob, f"{ann.id}/bulk", 1)
    live = await ann.publish(post())
    await holds(bob, f"{ann.id}/bulk", 200)
    arrived = [change.message async for change in bob.changes()]
    assert arrived.index(live) < len(arrived) - 1


async def test_only_a_large_transfer_goes_in_large_frames(nodes, monkeypatch):
    ann, bob = await nodes.several(2)
    sizes, box = [], boxstream.crypto_secretbox_easy
    monkeypatch.setattr(
        boxstream, "crypto_secretbox_easy", lambda *args: sizes.append(len(args[0])) or box(*args)
    )
    await ann.append("bulk", bytes(100_000), public=True)
    await bob.request(ann.id, log="bulk")
    await bob.sync(ann.address)
    assert max(sizes) == boxstream.MAX_FRAME_BYTES
    for number in range(40):
        await ann.append("bulk", bytes([number]) * 300_000)
    await bob.sync(ann.address)
    assert max(sizes) == boxstream.LARGE_FRAME_BYTES
    assert [entry.value[-1] async for entry in bob.read(ann.id, log="bulk")] == [0, *range(40)]
