"""The limits that span connections, just below and just above, and the tables of fixed limits."""

import asyncio
import json
import re
import resource
import struct
import sys
import tracemalloc
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

from ebt_node import NetworkError
from ebt_node.errors import ProtocolError
from ebt_node.netproto.budget import Budget
from ebt_node.netproto.ebt import native
from ebt_node.netproto.ebt.classic import ClassicCodec
from ebt_node.netproto.ebt.frames import Note, Notes
from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.calls import HANDLER_BYTES
from ebt_node.netproto.ssb.muxrpc import BodyKind, Packet
from ebt_node.netproto.ssb.stream import PACKET_OVERHEAD_BYTES
from ebt_node.node.node import services_of
from ebt_node.node.replication import fork_detection, in_flight
from ebt_node.node.replication.in_flight import InFlight
from ebt_node.storage.feeds import forks, writing
from ebt_node.storage.formats import classic, logs, registry
from ebt_node.storage.keys import ids
from ebt_node.storage.network import peers
from tests.support import hostile
from tests.support.nodes import eventually
from tests.support.signed import ANN, SENSOR, posts
from tests.support.ssb_wire import BYTES, ScriptedPeer, hold_stream, settle

PAGE = Path(__file__).parents[2] / "docs/reference/limits.md"
UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GB": 10**9}
ROWS = re.findall(r"^\|[^|]+\| `([\w.]+)` \| ([\d,.]+) ?(\w*) \|", PAGE.read_text(), re.MULTILINE)
DOCUMENTED = {name: float(number.replace(",", "")) * UNITS[unit] for name, number, unit in ROWS}
FIXED = {
    "MAX_JSON_ITEMS": "netproto.ssb.muxrpc",
    "MAX_JSON_CONTAINERS": "netproto.ssb.muxrpc",
    "MAX_ITEMS": "netproto.ebt.native",
    "MAX_NESTING": "storage.encoding.canonical",
    "MAX_CONTENT_NESTING": "storage.formats.classic",
    "MAX_ENTRY_NESTING": "storage.formats.values",
    "MAX_ENTRY_BYTES": "storage.formats.values",
    "MAX_BLOCK_BYTES": "storage.formats.logs",
    "MAX_PLAIN_BYTES": "storage.formats.encryption",
    "MAX_READERS": "storage.feeds.sharing",
    "MAX_KEYS_OF_AN_AUTHOR": "storage.feeds.keyring",
    "MAX_CACHED": "storage.feeds.keyring",
    "MAX_FILES": "storage.formats.attachments",
    "MAX_BYTES": "storage.formats.attachments",
    "MAX_PIECES": "storage.formats.attachments",
    "MAX_OF_AN_AUTHOR": "node.blobs.attached_wants",
    "MAX_WANTED": "node.blobs.attached_wants",
    "MAX_PATTERN_CHARACTERS": "node.feeds.change_reader",
    "MAX_PULLS": "replication.receipt_exchange",
    "MAX_RECEIPTS_A_FRAME": "netproto.ebt.receipts",
    "REQUESTS_A_PEER": "replication.tails",
    "MAX_BYTES_IN_FLIGHT": "node.replication.in_flight",
    "MAX_REMEMBERED_VISITORS": "storage.network.peers",
    "MAX_REMEMBERED_NOTES": "storage.network.peers",
    "MAX_FORKED_PEERS": "storage.feeds.forks",
}


def test_the_table_gives_every_named_limit_with_its_value():
    fixed = {name: getattr(import_module(f"ebt_node.{at}"), name) for name, at in FIXED.items()}
    assert fixed == DOCUMENTED


async def test_the_limits_in_the_file_hold_for_dialled_and_accepted_peers_alike(nodes, tmp_path):
    (tmp_path / "ann").mkdir()
    (tmp_path / "ann" / "config.toml").write_text("limits.max_packet_bytes = 100_000\n")
    ann, (bob, cat) = await nodes.start("ann"), await nodes.several(2)
    await ann.connect(bob.address)
    await cat.connect(ann.address)
    for other in (bob, cat):
        connection = (
            await eventually(partial(services_of(ann).manager.connected, other.id))
        ).connection
        await ann.request(other.id, log="large")
        await other.append("large", bytes(150_000), public=True)
        await connection.wait_closed()
        assert "100000" in str(connection.error).replace(",", "")


async def test_the_allow_list_holds_in_both_directions(nodes, tmp_path):
    friend, stranger = await nodes.several(2)
    (tmp_path / "ann").mkdir()
    (tmp_path / "ann" / "config.toml").write_text(f'allow = ["{friend.id}"]')
    ann = await nodes.start("ann")
    await friend.sync(ann.address)
    await ann.sync(friend.address)
    with pytest.raises(NetworkError, match="refuses us"):
        await stranger.sync(ann.address)
    with pytest.raises(NetworkError, match="not on the allow list"):
        await ann.sync(stranger.address)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows another process's limits")
def test_serve_takes_all_the_open_files_that_it_may(homes):
    files = resource.RLIMIT_NOFILE
    served = homes("ann").serve(preexec_fn=lambda: resource.setrlimit(files, (100, 900)))
    assert resource.prlimit(served.process.pid, files) == (900, 900)


def sharing(budget):
    peer = ScriptedPeer(start=False)
    peer.connection.share(budget)
    peer.connection.start({}, {"hold": hold_stream})
    return peer


def begin_a_packet(peer, size):
    peer.say_plain(struct.pack(">BIi", BYTES, 1 << 20, 1).ljust(size, b"x"))


async def test_over_the_budget_the_connection_that_holds_most_ends():
    budget = Budget(1000)
    most, less, later = (sharing(budget) for _ in range(3))
    begin_a_packet(most, 600)
    begin_a_packet(less, 400)
    assert not most.aborted
    less.say_plain(b"x")
    assert most.aborted and "limits.max_buffered_bytes" in str(most.connection.error)
    await settle()
    begin_a_packet(later, 599)
    assert not less.aborted and not later.aborted


async def test_what_has_been_sent_no_longer_counts():
    budget = Budget(1000)
    reader, other = sharing(budget), sharing(budget)
    reader.connection.open("s").send([bytes(900)], BodyKind.BINARY)
    await reader.heard()
    begin_a_packet(other, 1000)
    assert not reader.aborted and not other.aborted


@pytest.mark.parametrize("excess", [0, 1])
@pytest.mark.parametrize("place", ["outbox", "inbox", "reader", "kept"])
async def test_each_place_that_holds_bytes_counts(place, excess):
    peer = sharing(Budget(1000))
    stream = peer.connection.open("s")
    await peer.heard()
    size = 1000 + excess
    if place == "outbox":
        stream.send([bytes(size - muxrpc.HEADER_BYTES)], BodyKind.BINARY)
    elif place == "kept":
        stream.count_kept(size)
    else:
        peer.say(-1, BYTES, bytes(500 - PACKET_OVERHEAD_BYTES))
        if place == "reader":
            await stream.receive()
        peer.say(-1, BYTES, bytes(size - 500 - PACKET_OVERHEAD_BYTES))
    assert peer.aborted == bool(excess)


async def test_streams_count_until_they_end():
    peer = sharing(Budget(3 * HANDLER_BYTES))
    for number in range(1, 6):
        peer.open(number, "hold")
        await settle()
        if number < 4:
            peer.say(number, 14, True)
            await settle()
    assert not peer.aborted
    peer.open(6, "hold")
    assert peer.aborted


async def test_refusals_owed_to_a_peer_that_never_reads_count(nodes):
    node = await nodes.start(settings={"limits": {"max_buffered_bytes": "6 MiB"}})
    for _ in range(12):
        await node.append("large", bytes(hostile.MIB - 10), public=True)
    scene = hostile.Scene(ANN.id, f"{node.id}/large")
    connection = await hostile.play(hostile.names_unknown_feeds, node.address, scene)
    await eventually(lambda: not services_of(node).manager.peers)
    hostile.hang_up(connection)
    (peer,) = (await node.explain(node.id)).peers
    assert "limits.max_buffered_bytes" in peer.error


async def test_libp2p_connections_share_the_budget(nodes):
    settings = {"limits": {"max_buffered_bytes": 100_000}}
    ann, bob = await nodes.start(libp2p="127.0.0.1:0", settings=settings), await nodes.start()
    async with ann.subscribe("chat") as chat:
        await bob.connect(ann.libp2p_address)
        await bob.broadcast("chat", bytes(90_000), min_peers=1)
        await anext(chat)
        (first,) = services_of(ann).manager.peers.values()
        await bob.broadcast("chat", bytes(900_000))
        await first.connection.wait_closed()
    assert "limits.max_buffered_bytes" in str(first.connection.error)


@pytest.mark.parametrize(
    ("item", "most"), [(b"0", muxrpc.MAX_JSON_ITEMS), (b"{}", muxrpc.MAX_JSON_CONTAINERS - 1)]
)
def test_items_of_json(item, most):
    def packet(count):
        return Packet(BodyKind.JSON, b"[%s]" % b",".join([item] * count))

    assert len(packet(most).json()) == most
    with pytest.raises(ProtocolError, match="arrays and objects"):
        packet(most + 1).json()


def test_classic_notes_with_too_many_items_are_not_parsed():
    def notes(arrays):
        body = json.dumps({ANN.id: 2, "padding": [[]] * (arrays - 2)}).encode()
        return ClassicCodec(ids.is_feed_id, classic.peek).decode([body])

    assert notes(muxrpc.MAX_JSON_CONTAINERS) == [Notes({ANN.id: Note(1, True)})]
    assert notes(muxrpc.MAX_JSON_CONTAINERS + 1) == [Notes({})]


@pytest.mark.parametrize("read", [native.unpack, fork_detection.unpack_answer])
@pytest.mark.parametrize(
    "packet",
    [b"\xdc\xff\xff" * 500 + bytes(70_000), b"\x9f" + (b"\xdc\xff\xff" + b"\x90" * 65535) * 15],
    ids=["lengths that are not there", "empty arrays"],
)
def test_a_small_packet_of_msgpack_cannot_take_much_memory(read, packet):
    tracemalloc.start()
    with pytest.raises(NetworkError):
        read(packet)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20


def test_a_block_is_decoded_an_entry_at_a_time():
    def peak(entries):
        body = logs.create_block(ANN, "sensor", None, 1, [[{}] * 5000] * entries, 1).body
        tracemalloc.start()
        assert sum(len(entry.value) for entry in registry.decode(SENSOR, body, 0)) == entries * 5000
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(20) < 2 * peak(2)


async def test_a_peer_that_always_has_more_takes_its_turn_for_the_verifiers():
    queue, order, full = InFlight(), [], in_flight.MAX_BYTES_IN_FLIGHT

    async def send(peer, batches):
        for _ in range(batches):
            await queue.until_space_for(peer, full)
            queue.add(peer, full)
            order.append(peer)

    senders = asyncio.gather(send("flooder", 4), send("honest", 2))
    await settle()
    assert order == ["flooder"]
    await queue.until_space_for("live", in_flight.LIVE_BYTES)
    while not senders.done():
        queue.remove(order[-1], full)
        await settle()
    assert order == ["flooder", "flooder", "honest", "flooder", "honest", "flooder"]


@pytest.mark.parametrize(
    ("limit", "most"), [("MAX_REMEMBERED_VISITORS", 3), ("MAX_REMEMBERED_NOTES", 6)]
)
async def test_only_the_latest_visitors_clocks_are_kept(nodes, monkeypatch, limit, most):
    monkeypatch.setattr(peers, limit, most)

    def visit(db, names):
        peers.set_address(db, "dialled", "somewhere")
        for name in names:
            sighting = peers.PeerUpdate(name, {ANN.id: 0, SENSOR: 0}, ord(name[-1]), None, None, {})
            peers.record(db, [sighting])
        peers.forget_old_visitors(db)
        return sorted(peers.holders(db, ANN.id))

    store = services_of(await nodes.start()).opened.store
    assert await store.write(visit, ["dialled", *"xyz"]) == ["dialled", *"xyz"]
    assert await store.write(visit, ["~"]) == ["dialled", *"yz~"]


async def test_only_so_many_peers_are_remembered_on_other_branches(nodes, monkeypatch):
    monkeypatch.setattr(forks, "MAX_FORKED_PEERS", 3)

    def replay(db, names):
        for name in names:
            db.execute("UPDATE forked_peers SET since = since - 10")
            writing.append(db, posts(1), 0)
            writing.append(db, posts(1, text="other"), 0, peer=name)
        return sorted(forks.on_other_branch(db, ANN.id))

    store = services_of(await nodes.start()).opened.store
    assert await store.write(replay, "abc") == [*"abc"]
    assert await store.write(replay, "d") == [*"bcd"]
