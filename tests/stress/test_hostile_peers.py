"""Under a memory cap, a node among hostile peers stays in bounds and serves an honest one.

At the default budget: EBT_NODE_LONG=1 pytest -s tests/stress/test_hostile_peers.py
"""

import asyncio

import psutil
import pytest

from tests.support import hostile
from tests.support.nodes import holds, post
from tests.support.subject import LONG, MIB, Subject, eventually, vitals

# Unchecked, the stallers alone would make the node hold 14 MiB each: more than its cap.
EACH, STALLERS, BUDGET, CAP = (
    (8, 100, 512 * MIB, 1024 * MIB) if LONG else (1, 24, 32 * MIB, 300 * MIB)
)
AT_ONCE = 8


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_an_honest_peer_is_served_throughout(nodes, tmp_path):
    honest = await nodes.start()
    home = tmp_path / "node"
    home.mkdir()
    limits = f"[limits]\nmax_buffered_bytes = {BUDGET}\nhandshake_seconds = 120\n"
    (home / "config.toml").write_text(limits)
    async with Subject(home, headroom=CAP) as node:
        for _ in range(12):
            await node.call("append", "large", bytes(MIB - 10), public=True)
        await node.call("request", honest.id)
        await honest.request(node.id)
        process = psutil.Process(node.process.pid)
        before = await node.call(vitals)
        scene, turns = hostile.Scene(honest.id, f"{node.id}/large"), asyncio.Semaphore(AT_ONCE)

        async def play(script):
            async with turns:
                return await hostile.play(script, node.address, scene)

        async def round_trip():
            """In the node's own CPU seconds, which other work on the machine does not stretch."""
            start = sum(process.cpu_times()[:2])
            await honest.held_by(await honest.publish(post()), timeout=120)
            await holds(honest, node.id, (await node.call("publish", post())).sequence)
            return sum(process.cpu_times()[:2]) - start

        # The first liar is there before the author, and so starts as the feed's source.
        liar = await play(hostile.lies_about_its_sequence)
        since = (await honest.connect(node.address)).since
        scripts = [*hostile.SCRIPTS * EACH, *[hostile.stalls_in_a_packet] * STALLERS]
        playing, waits = asyncio.gather(*map(play, scripts)), []
        while not playing.done():
            waits.append(await round_trip())
        connections = [liar, *await playing]

        await honest.request(node.id, log="large")
        await holds(honest, scene.large, 12)
        assert [peer.since for peer in await honest.peers()] == [since], "it was cut off"
        during = await node.call(vitals)
        for connection in connections:
            hostile.hang_up(connection)

        async def has_recovered():
            now = await node.call(vitals)
            return now["peers"] == 1 and now["fds"] <= before["fds"] + 2

        await eventually(has_recovered)
        assert (await node.call("verify")).ok
    growth = during["peak"] - before["rss"]
    print(
        f"\n{len(connections)} hostile peers, {during['peers'] - 1} left connected; RSS from"
        f" {before['rss'] / MIB:.0f} to at most {during['peak'] / MIB:.0f} MiB; {len(waits)} honest"
        f" round trips, the slowest {max(waits):.1f} CPU s"
    )
    assert growth < 1.5 * BUDGET + 100 * MIB
    assert "MemoryError" not in node.log
