"""Peers come and go, and the node that they visit does not grow.

The full 15 minutes: EBT_NODE_LONG=1 pytest -s tests/stress/test_soak.py
"""

import asyncio
import random
import time
from contextlib import suppress

import pytest

from ebt_node import NetworkError, Node
from ebt_node.node.node import services_of
from tests.support import jobs
from tests.support.nodes import holds, post
from tests.support.subject import LONG, MIB, Subject, attribute, eventually, vitals

SECONDS = 900 if LONG else 0
SAMPLES = 15 if LONG else 6
REGULARS = 4
# What the second half may add. The quick run ends while caches of recent messages still fill.
RSS_SLACK, OBJECT_SLACK = (3 * MIB, 1000) if LONG else (8 * MIB, 3000)


class Visits:
    def __init__(self, hub, folder):
        self.count = 0
        self._hub = hub
        self._homes = [folder / f"regular-{number}" for number in range(REGULARS)]
        self._random = random.Random(1)

    async def round(self):
        """A regular, a stranger and a libp2p peer at once, and one who says nothing."""
        home = self._random.choice(self._homes)
        await self._hub.call("publish", post(self.count))
        last = await self._hub.call("append", "sensor", self.count)
        await asyncio.gather(self._by_ssb(home, last), self._by_ssb(None, last), self._by_libp2p())
        port = int(self._hub.address.split("~")[0].rsplit(":", 1)[1])
        _, silent = await asyncio.open_connection("127.0.0.1", port)
        silent.close()
        self.count += 4

    async def _by_ssb(self, home, last):
        hub, rudely = self._hub, self._random.random() < 0.4
        async with Node(home, redial=False) as node:
            await node.request(hub.id, log="sensor", keep=5)
            if home is not None:
                await hub.call("request", node.id, log="notes")
            await node.connect(hub.address)
            await node.publish_many([post(number) for number in range(3)])
            await node.append("notes", b"x" * 500, public=True)
            await holds(node, f"{hub.id}/sensor", last.sequence)
            await self._chat(node)
            if rudely:
                await node.publish_many([post(number) for number in range(3)])
                for peer in list(services_of(node).manager.peers.values()):
                    peer.connection.abort(NetworkError("the cable was pulled"))
            else:
                await node.caught_up(hub.id)

    async def _by_libp2p(self):
        async with Node(None, redial=False) as node:
            await node.connect(await self._hub.call(attribute, "libp2p_address"))
            await self._chat(node)

    async def _chat(self, node):
        name = node.id.encode()
        async with node.subscribe("chat") as chat, node.subscribe(node.id), asyncio.timeout(60):
            while True:
                await node.broadcast("chat", b"ping" + name, min_peers=1)
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        async for event in chat:
                            if event.data == b"pong" + name:
                                return


async def at_rest(hub):
    """The vitals once every visitor has gone, and two looks in a row agree."""
    looks = [None]

    async def look():
        now = await hub.call(vitals)
        looks.append((now["peers"], now["tasks"], now["fds"]))
        return not now["peers"] and looks[-1] == looks[-2] and now

    return await eventually(look)


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 300)
async def test_memory_tasks_and_descriptors_stay_flat(tmp_path):
    async with Subject(tmp_path / "hub", libp2p="127.0.0.1:0") as hub:
        await hub.call(jobs.answer_on_topic, "chat")
        visits, samples, start = Visits(hub, tmp_path), [], time.monotonic()
        print("\nseconds  visits  RSS MiB  objects  tasks  descriptors")
        for number in range(1, SAMPLES + 1):
            await visits.round()
            while time.monotonic() - start < SECONDS * number / SAMPLES:
                await asyncio.gather(visits.round(), asyncio.sleep(2))
            samples.append(now := await at_rest(hub))
            print(
                f"{time.monotonic() - start:7.0f} {visits.count:7} {now['rss'] / MIB:8.1f}"
                f" {now['objects']:8} {now['tasks']:6} {now['fds']:12}",
                flush=True,
            )
        assert (await hub.call("verify")).ok
    middle, last = samples[SAMPLES // 2], samples[-1]
    assert last["tasks"] <= middle["tasks"] and last["fds"] <= middle["fds"]
    assert last["rss"] - middle["rss"] < RSS_SLACK
    assert last["objects"] - middle["objects"] < OBJECT_SLACK
