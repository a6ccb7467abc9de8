"""Ten nodes, each in a network namespace, converge whatever the network does to them.

With more data and the real timers: EBT_NODE_LONG=1 pytest -s tests/stress/test_bad_networks.py
"""

import asyncio
import random
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from tests.support import jobs
from tests.support.faults import PORT, FaultyLan
from tests.support.nodes import post
from tests.support.subject import LONG, Subject, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

HOSTS = [f"10.9.0.{number}" for number in range(1, 11)]
ROUNDS, MESSAGES, PATIENCE_SECONDS = (3, 50, 600) if LONG else (1, 5, 120)
SETTINGS = {} if LONG else {"limits": {"silent_seconds": 5}}


class Ring:
    """Each node dials the next, and the third from it. All want every feed and log."""

    def __init__(self, lan, folder, stack):
        self.lan, self.nodes, self.written = lan, {}, {}
        self._folder, self._stack = folder, stack

    async def start(self, host):
        place = {"namespace": self.lan.namespaces[host], "listen": f"{host}:{PORT}"}
        subject = Subject(self._folder / f"{host}.home", settings=SETTINGS, **place)
        node = self.nodes[host] = await self._stack.enter_async_context(subject)
        if not LONG:
            await node.call(jobs.hurry_redials, 1.0)

    async def join(self):
        nodes = [self.nodes[host] for host in HOSTS]
        for index, node in enumerate(nodes):
            await node.call("request", *(other.id for other in nodes), log="sensor")
            for step in (1, 3):
                await node.call("connect", nodes[(index + step) % len(nodes)].address)

    async def write(self):
        async def write(node):
            messages = await node.call("publish_many", [post(n) for n in range(MESSAGES)])
            await node.call("append", "sensor", *[messages[-1].id * 20] * MESSAGES, public=True)
            clock = await node.call("clock")
            self.written |= {feed: clock[feed] for feed in (node.id, f"{node.id}/sensor")}

        await asyncio.gather(*map(write, self.nodes.values()))

    async def converge(self, hosts=HOSTS):
        """Wait until each of these hosts holds all that they have written."""
        nodes = [self.nodes[host] for host in hosts]
        authors = tuple(node.id for node in nodes)
        due = {feed: last for feed, last in self.written.items() if feed.startswith(authors)}
        for node in nodes:

            async def holds_all(node=node):
                return due.items() <= (await node.call("clock")).items()

            await eventually(holds_all, PATIENCE_SECONDS)

    @asynccontextmanager
    async def timed(self, fault):
        start = time.monotonic()
        yield
        await self.converge()
        print(f"\n{fault}: converged in {time.monotonic() - start:.1f} s", end="", flush=True)


@pytest.fixture
async def ring(tmp_path):
    async with AsyncExitStack() as stack:
        ring = Ring(stack.enter_context(FaultyLan()), tmp_path, stack)
        for host in HOSTS:
            ring.lan.host(host)
        await asyncio.gather(*map(ring.start, HOSTS))
        await ring.join()
        await ring.write()
        await ring.converge()
        yield ring
        ring.lan.heal()
        for node in ring.nodes.values():
            assert await node.call("clock") == ring.written
            assert (await node.call("verify")).ok and not await node.call("forks")


async def test_partitions(ring):
    dice = random.Random(1)
    for _ in range(ROUNDS):
        turn, cut = dice.randrange(10), dice.randint(3, 7)
        hosts = HOSTS[turn:] + HOSTS[:turn]
        sides = hosts[:cut], hosts[cut:]
        ring.lan.partition(*sides)
        await ring.write()
        for side in sides:
            await ring.converge(side)
            assert await ring.nodes[side[0]].call("clock") != ring.written
        await asyncio.sleep(10 if LONG else 0)  # How long the fault lasts.
        async with ring.timed(f"split {cut} to {10 - cut}, then healed"):
            ring.lan.heal()


async def test_loss(ring):
    percent = 20 if LONG else 10
    ring.lan.lose(percent)
    for _ in range(ROUNDS):
        async with ring.timed(f"{percent}% of packets lost"):
            await ring.write()
    assert ring.lan.dropped()


async def test_delay_and_reordering(ring):
    for host in HOSTS if LONG else HOSTS[::3]:
        ring.lan.delay(host, 50, 20)
    assert await ring.nodes[HOSTS[1]].call(jobs.time_to_connect, HOSTS[0], PORT) > 0.06
    for _ in range(ROUNDS):
        async with ring.timed("50 ± 20 ms on a host's link"):
            await ring.write()


async def test_connections_that_die_in_silence(ring):
    assert ring.lan.freeze_connections() >= 2 * len(HOSTS)
    async with ring.timed("every connection dead, with neither end told"):
        await ring.write()
    assert ring.lan.dropped()


async def test_hosts_that_lose_power_leave_half_open_connections(ring):
    """No reset gets out, so their peers still believe in the old connections."""
    down = HOSTS[::3]
    ring.lan.partition(*([host] for host in HOSTS))
    for host in down:
        await ring.nodes[host].kill()
    await asyncio.gather(*map(ring.start, down))
    await ring.write()
    async with ring.timed(f"{len(down)} hosts restarted unseen"):
        ring.lan.heal()
    assert [await ring.nodes[host].call("clock") for host in down] == [ring.written] * len(down)
