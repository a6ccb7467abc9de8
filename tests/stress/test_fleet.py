"""Devices, two relays that cannot read, and a headquarters that no device ever meets.

With 50 devices and more rounds: EBT_NODE_LONG=1 pytest tests/stress/test_fleet.py
"""

import asyncio
import random
import shutil
import sqlite3
from contextlib import AsyncExitStack, closing, nullcontext, suppress
from pathlib import Path

import pytest

from ebt_node import NetworkError, Node
from tests.support import fleet
from tests.support.nodes import eventually, is_connected
from tests.support.private_logs import values
from tests.support.proxy import proxy_to
from tests.support.subject import LONG, DiedError, Subject
from tests.support.twins import archive_of

DEVICES = 50 if LONG else 20
# Of the devices, about so many are killed in each round that has a fault.
DEATHS = 5
# One for each round. The last two let the receipts of the others come home.
FAULTS = ["partition", "relay killed", "relay replaced", "hq killed"] * (8 if LONG else 1)
FAULTS += ["none", "idle"]
ROUND_BYTES = 2 * fleet.BATCH * fleet.READING_BYTES


def size_of(home):
    return sum(path.stat().st_size for path in home.rglob("*") if path.is_file())


class Device:
    def __init__(self, home, id):
        self.home, self.id = home, id
        self.written = 0
        self.empty_size = size_of(home)


class Fleet:
    """Only the relays stay up. Devices visit them, and then headquarters does."""

    def __init__(self, folder, stack):
        self.folder, self.stack, self.dice = folder, stack, random.Random(1)
        self.hq_home, self.index = folder / "hq", folder / "index.sqlite"
        self.devices, self.relays = [], [None, None]
        # The last sequence that headquarters holds of each device's log.
        self.at_hq = {}
        self.kills = 0

    def hq(self):
        return Node(self.hq_home, members_of="me", logs="sensor", redial=False)

    async def set_up(self):
        async with self.hq() as hq:
            self.hq_id = hq.id
            for number in range(DEVICES):
                async with Node(home := self.folder / f"device-{number}") as device:
                    await device.share("sensor", hq.id)
                    await device.retain("sensor", until_held_by=[hq.id])
                    await hq.follow(id := device.id)
                self.devices.append(Device(home, id))
        for place in (0, 1):
            await self.start_relay(place)
        await self.admit_relays()

    async def start_relay(self, place):
        relay = Subject(
            self.folder / f"relay-{place}", members_of=self.hq_id, logs="*", redial=False
        )
        self.relays[place] = await self.stack.enter_async_context(relay)

    async def admit_relays(self):
        async with self.hq() as hq:
            for relay in self.relays:
                await hq.follow(relay.id)
            for relay in self.relays:
                await hq.sync(relay.address)

    async def link_relays(self, is_partitioned):
        if not is_partitioned:
            await self.relays[1].call("sync", self.relays[0].address)
            return
        async with proxy_to(self.relays[0].address) as wire:
            wire.lets_through = 5  # The handshake and a little more, and then silence.
            wire.relaying.clear()
            syncing = asyncio.create_task(self.relays[1].call("sync", wire.address))
            await wire.waiting.wait()
        with pytest.raises(NetworkError):
            await syncing

    async def killed_during(self, subject, commits, job, *arguments):
        async with subject:
            with suppress(DiedError, NetworkError):
                await subject.call(fleet.die_at_commit, commits)
                await subject.call(job, *arguments)
            await subject.kill()
        self.kills += 1

    async def visit(self, device, fault, relay, dies_at):
        batches = [] if fault == "idle" else [device.written + 1, device.written + fleet.BATCH + 1]
        if dies_at:
            subject = Subject(device.home)
            await self.killed_during(subject, dies_at, fleet.measure_and_sync, batches, relay)
        async with Node(device.home) as node:
            with suppress(NetworkError) if fault == "relay killed" else nullcontext():
                await fleet.measure_and_sync(node, batches, relay)
            (log,) = await node.logs()
        device.written += len(batches) * fleet.BATCH
        assert log.last == device.written
        assert log.first - 1 <= self.at_hq.get(device.id, 0), "it trimmed what headquarters lacks"
        assert size_of(device.home) < device.empty_size + 1.5 * log.bytes + ROUND_BYTES
        return log

    async def devices_visit(self, fault):
        dice, turns = self.dice, asyncio.Semaphore(4)
        is_quiet = fault in ("none", "idle")

        async def one(device, is_offline, place, dies_at):
            async with turns:
                relay = None if is_offline else self.relays[place].address
                return await self.visit(device, fault, relay, dies_at)

        def plan():
            dies = dice.random() < DEATHS / DEVICES and not is_quiet
            dies_at = dice.randint(1, 4) if dies else None
            return dice.random() < 0.1 and not is_quiet, dice.randrange(2), dies_at

        return await asyncio.gather(*(one(device, *plan()) for device in self.devices))

    async def hq_visits(self, fault):
        # In a partition, it reaches only one of the relays.
        relays = [relay.address for relay in self.relays][: 1 if fault == "partition" else 2]
        job = fleet.collect_readings, relays, self.index
        if fault == "hq killed":
            options = {"members_of": "me", "logs": "sensor"}
            await self.killed_during(Subject(self.hq_home, **options), 3, *job)
            await self.killed_during(Subject(self.hq_home, **options), 10**6, *job, 100)
        async with self.hq() as hq:
            await fleet.collect_readings(hq, *job[1:])
            logs = await hq.logs()
        assert {log.first for log in logs} == {1}
        self.at_hq = {log.author: log.last for log in logs}

    def check_relay_files(self):
        """They run in other processes, so their files can be opened here."""
        for relay in self.relays:
            files = b"".join(path.read_bytes() for path in Path(relay.home).rglob("store*"))
            assert len(files) > DEVICES * ROUND_BYTES / 4
            for device in self.devices[:: DEVICES // 10]:
                for sequence in range(1, device.written + 1, fleet.BATCH):
                    assert fleet.reading(device.id, sequence)[100:116] not in files

    async def round(self, fault):
        if fault == "relay killed":
            await self.relays[0].call(fleet.die_at_commit, DEVICES // 4)
        logs = await self.devices_visit(fault)
        if fault == "relay killed":
            await self.relays[0].kill()
            await self.start_relay(0)
        if fault == "relay replaced":
            # It takes with it all that devices have just handed to it alone.
            self.check_relay_files()
            await self.relays[1].kill()
            shutil.rmtree(self.relays[1].home)
            await self.start_relay(1)
            await self.admit_relays()
        await self.link_relays(is_partitioned=fault == "partition")
        await self.hq_visits(fault)
        return logs


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_headquarters_gets_each_reading_once_and_devices_stay_small(tmp_path):
    async with AsyncExitStack() as stack:
        await (the := Fleet(tmp_path, stack)).set_up()
        for fault in FAULTS:
            logs = await the.round(fault)
        the.check_relay_files()

    with closing(sqlite3.connect(the.index)) as db:
        seen = db.execute("SELECT device, sequence, is_right FROM seen ORDER BY rowid").fetchall()
    for device, log in zip(the.devices, logs, strict=True):
        its_own = [
            (sequence, is_right) for author, sequence, is_right in seen if author == device.id
        ]
        assert its_own == [(sequence, True) for sequence in range(1, device.written + 1)]
        assert (log.bytes, log.receipts) == (0, {the.hq_id: device.written})
        assert device.written * fleet.READING_BYTES >= 5 * ROUND_BYTES
    assert the.kills > 10


async def test_a_stolen_device_is_cut_off_reads_nothing_new_and_cannot_erase_its_past(nodes):
    hq = await nodes.start(members_of="me", logs="*")
    near, far = await nodes.several(2, members_of=hq.id, logs="*")
    stolen, honest = await nodes.several(2, readers=hq.id)
    for member in (near, far, stolen, honest):
        await hq.follow(member.id)
    await hq.share("commands", stolen.id, honest.id)
    await hq.append("commands", "before")
    await hq.connect(near.address)
    await hq.caught_up(near.id)
    await far.connect(near.address)
    await far.caught_up(near.id)
    for device in (stolen, honest):
        await device.request(hq.id, log="commands")
        for relay in (near, far):
            await device.connect(relay.address)
    await stolen.held_by(await stolen.append("sensor", 1, 2), by=hq.id)
    last = await stolen.append("sensor", 3)
    await stolen.held_by(last, by=hq.id)

    # The thief acts before anyone knows.
    await stolen.trim("sensor", before=last.sequence + 1, everywhere=True)
    length = (await stolen.clock())[stolen.id]
    await anext(hq.read(stolen.id, start=length, live=True))
    await hq.block(stolen.id)
    await eventually(lambda: not (is_connected(near, stolen) or is_connected(far, stolen)))
    for relay in (near, far):
        with pytest.raises(NetworkError):
            await stolen.sync(relay.address)
    await hq.append("commands", "after")
    assert await values(honest, hq, "commands", live=True, limit=2) == ["before", "after"]
    # Not even a relay that cheats can help it.
    await stolen.import_archive(await archive_of(far, hq.id))
    assert (await stolen.clock())[f"{hq.id}/commands"] == 2
    assert await values(stolen, hq, "commands") == ["before"]
    assert await values(hq, stolen) == [1, 2, 3]
