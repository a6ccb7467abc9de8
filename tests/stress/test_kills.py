"""SIGKILL at random moments of opening, publishing and syncing loses nothing acknowledged.

All 200: EBT_NODE_LONG=1 pytest -s tests/stress/test_kills.py
"""

import asyncio
import json
import random
from contextlib import suppress

import pytest

from ebt_node import NetworkError
from tests.support import jobs
from tests.support.nodes import head, post
from tests.support.subject import LONG, Subject, eventually

KILLS = 200 if LONG else 15
LOGS = (None, "sensor")


class Witness:
    """Outlives every kill, so it would see a message that was sent, lost and signed again."""

    def __init__(self, node):
        self.node = node
        # How far the victim has said that it stored each of our feeds.
        self.confirmed = {}
        self._before = {}

    def mark(self):
        self._before = dict(self.confirmed)

    async def has_news(self):
        return self.confirmed != self._before

    async def write(self):
        node = self.node
        while True:
            messages = await node.publish_many([post(number) for number in range(20)])
            entry = await node.append("sensor", *range(50))
            for feed, last in ((node.id, messages[-1]), (f"{node.id}/sensor", entry)):
                await node.held_by(last)
                self.confirmed[feed] = last.sequence


def read_receipts(path):
    acknowledged = {log: {} for log in LOGS}
    for line in path.read_text().split("\n")[:-1]:
        log, pairs = json.loads(line)
        acknowledged[log].update(pairs)
    return acknowledged


async def check_survivor(victim, witness, acknowledged):
    clock = await victim.call("clock")
    for feed, sequence in witness.confirmed.items():
        assert clock[feed] >= sequence, "it confirmed what it had not stored"
    for log, promised in acknowledged.items():
        feed = f"{victim.id}/{log}" if log else victim.id
        assert clock.get(feed, 0) >= head(witness.node, feed), "it sent what it had not stored"
        if promised:
            held = await victim.call(jobs.contents, "me", log, min(promised))
            assert promised.items() <= held.items()


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_nothing_acknowledged_is_lost(nodes, homes, tmp_path):
    dice, home, receipts = random.Random(1), homes("victim"), tmp_path / "receipts"
    witness = Witness(await nodes.start())
    node = witness.node
    async with Subject(home.path) as victim:
        await victim.call("request", node.id, log="sensor")
        await node.request(victim.id, log="sensor")
        await victim.call("share", "sensor", node.id)
        await node.share("sensor", victim.id)
    everything, latest = ({log: {} for log in LOGS} for _ in range(2))

    async def has_written():
        return receipts.stat().st_size

    async def sync(victim):
        with suppress(NetworkError):
            await node.connect(victim.address)
        await witness.write()

    for kill in range(KILLS):
        if kill % 10 == 5:
            (victim := Subject(home.path)).start()
            await asyncio.sleep(dice.uniform(0, 0.1))
            await victim.kill()
            continue
        async with Subject(home.path) as victim:
            await check_survivor(victim, witness, latest)
            receipts.write_text("")
            witness.mark()
            syncing = asyncio.create_task(sync(victim))
            await victim.call(jobs.write_until_killed, receipts, kill)
            await eventually(has_written)
            if kill % 2:
                await eventually(witness.has_news)
            await asyncio.sleep(dice.uniform(0, 0.2))
            await victim.kill()
            syncing.cancel()
            await asyncio.wait([syncing])
        latest = read_receipts(receipts)
        for log in LOGS:
            assert everything[log].keys().isdisjoint(latest[log]), "a sequence was signed twice"
            everything[log] |= latest[log]

    async with Subject(home.path) as victim:
        await check_survivor(victim, witness, everything)
        await node.sync(victim.address)
        assert await victim.call("clock") == await node.clock()
        for feed in (victim.id, node.id):
            for log in LOGS:
                held = await victim.call(jobs.contents, feed, log)
                assert list(held) == list(range(1, len(held) + 1))
                assert held == await jobs.contents(node, feed, log)
        assert await victim.call("forks") == await node.forks() == []
    assert witness.confirmed and all(everything.values())
    verified = await asyncio.to_thread(home.one, "verify")
    assert verified["ok"]
    print(
        f"\n{KILLS} kills; acknowledged: {len(everything[None])} messages and"
        f" {len(everything['sensor'])} entries written, {sum(witness.confirmed.values())} received;"
        f" verified: {verified['messages']}"
    )
