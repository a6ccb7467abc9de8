"""What lets one node serve many peers that each send a little."""

import asyncio
import threading

import pytest

from ebt_node import StorageError
from ebt_node.node.feeds import recent, worklist
from ebt_node.node.feeds.events import Stored
from ebt_node.node.node import services_of
from ebt_node.node.replication.ingest import Ingest
from ebt_node.node.runtime import Signal
from ebt_node.replication.outbox import Read
from ebt_node.storage.feeds import receiving
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.formats.records import Head, Record
from tests.support.counting import calls_to
from tests.support.nodes import eventually, post


def cache_of(feeds, size):
    cache = recent.RecentRuns()
    for feed in feeds:
        record = Record(feed, 1, 1, b"", None, bytes(size))
        cache.on_stored(Stored([Appended(feed, Head(1), [record])]))
    return cache, [Read(feed, 1, 1) for feed in feeds]


def test_the_last_entry_of_each_device_in_a_fleet_is_sent_on_with_no_read():
    cache, reads = cache_of([f"f{number}" for number in range(2000)], 500)
    assert len(cache.spans(reads, recent.MAX_BYTES)) == 2000
    assert len(cache.spans(reads, 10 * (500 + recent.RUN_BYTES))) == 10
    assert len(cache.spans([*reads[:3], Read("f3", 2, 2), *reads[4:]], recent.MAX_BYTES)) == 3


def test_recent_runs_are_bounded_by_their_bytes():
    cache, reads = cache_of([f"f{number}" for number in range(1000)], 10_000)
    kept = cache.spans(reversed(reads), 2 * recent.MAX_BYTES)
    assert len(kept) == recent.MAX_BYTES // (10_000 + recent.RUN_BYTES)


async def behind_a_slow_commit(nodes, monkeypatch, before_it_ends=lambda devices: None):
    """Three devices each send a relay one message, and all wait for the same commit."""
    relay, *devices = await nodes.several(4)
    await relay.request(*(device.id for device in devices))
    for device in devices:
        await device.connect(relay.address)
        await device.caught_up(relay.id)
    queued, reports = (calls_to(monkeypatch, Ingest, name) for name in ("_commit", "_stored"))
    disk = threading.Event()
    slow_commit = services_of(relay).committer.submit(lambda _: disk.wait())
    try:
        messages = [await device.publish(post()) for device in devices]
        await eventually(lambda: len(queued) == len(devices))
        before_it_ends(devices)
    finally:
        disk.set()
    await slow_commit
    return relay, devices, messages, reports


async def test_runs_that_wait_for_one_commit_are_reported_together(nodes, monkeypatch):
    relay, devices, messages, reports = await behind_a_slow_commit(nodes, monkeypatch)
    for device, message in zip(devices, messages, strict=True):
        assert await device.held_by(message) == [relay.id]
    assert len(reports) == 1


async def test_a_run_that_cannot_be_stored_costs_no_other_peer_its_own(nodes, monkeypatch):
    def break_the_first(devices):
        def receive(db, records, *arguments, receive=receiving.receive, **options):
            if records[0].feed == devices[0].id:
                raise StorageError("its copy is damaged")
            return receive(db, records, *arguments, **options)

        monkeypatch.setattr(receiving, "receive", receive)

    relay, devices, *_ = await behind_a_slow_commit(nodes, monkeypatch, break_the_first)
    await eventually(lambda: services_of(relay).ebt.pause_cause)
    assert (await relay.clock()).keys() == {device.id for device in devices[1:]}


@pytest.mark.parametrize(("seconds", "pause"), [(0.001, 0.05), (0.5, 4.5), (60, 10)])
async def test_background_work_rests_for_nine_times_as_long_as_it_took(monkeypatch, seconds, pause):
    clock, pauses = [0.0], calls_to(monkeypatch, Signal, "within")
    monkeypatch.setattr(worklist, "now", lambda: clock[0])

    async def work(_):
        clock[0] += seconds

    logs = worklist.Worklist(work, 0.05, 10)
    logs.add(["sensor"])
    await asyncio.sleep(0)
    await logs.close()
    assert [waited for _, waited, _ in pauses] == [pause]
