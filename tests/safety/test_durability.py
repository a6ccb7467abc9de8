"""What is acknowledged or sent is on disk first, and a disk that fills loses nothing."""

import asyncio
import re
import resource
import sys
import threading

import pytest

from ebt_node.node.node import services_of
from tests.support.commands import eventually
from tests.support.nodes import holds, post
from tests.support.twins import keeper_of

FULL_SYNC = 2


@pytest.mark.parametrize("log", [None, "sensor"])
async def test_no_own_message_is_sent_or_acknowledged_before_its_commit_is_synced(nodes, log):
    ann = await nodes.start("ann")
    await ann.append("sensor", "first")
    bob, late = await keeper_of(nodes, ann), await nodes.start(logs="*")
    await late.request(ann.id)
    await bob.connect(ann.address)
    await bob.caught_up(ann.id)
    await services_of(ann).committer.flush()
    before, reached, synced = await ann.clock(), threading.Event(), threading.Event()

    def slow_disk(statement):
        if statement == "COMMIT":
            reached.set()
            synced.wait()

    def watch(db):
        db.set_trace_callback(slow_disk)
        return db.execute("PRAGMA synchronous").fetchone()[0]

    assert await services_of(ann).opened.store.maintain(watch) == FULL_SYNC
    signing = asyncio.create_task(ann.append(log, "second") if log else ann.publish(post()))
    try:
        await asyncio.to_thread(reached.wait)
        # Each of these ends only once Ann says that she has nothing more to send.
        await bob.caught_up(ann.id)
        await late.sync(ann.address)
        assert await ann.clock() == await bob.clock() == await late.clock() == before
        assert (await bob.explain(ann.id, log=log)).peers[0].holds == 1
        assert not signing.done()
    finally:
        synced.set()
    await signing
    await holds(bob, ann.id + (f"/{log}" if log else ""), 2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_node_whose_files_cannot_grow_says_so_and_goes_on_when_they_can(homes):
    ann, bob = homes("ann"), homes("bob")
    line = f'{{"type": "post", "text": "{"x" * 4000}"}}\n'
    ann.run("publish", "--file", "-", input=line * 300)
    bob.run("request", ann.id)
    source, node = ann.serve(), bob.serve()
    unlimited = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (400_000, unlimited[1]))
    bob.run("connect", source.address)
    assert "is full" in eventually(lambda: bob.one("status")["warnings"])[0]
    refusal = bob.fails("publish", "--file", "-", input=line * 200)
    assert "is full" in refusal
    # A pipe is published as it arrives, so its start may have fitted. The refusal says how much.
    fitted = re.search(r"the first (\d+) value", refusal)
    own = {bob.id: int(fitted[1])} if fitted else {}
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, unlimited)
    eventually(lambda: bob.one("clock") == {ann.id: 300} | own)
    assert bob.one("verify")["ok"]
    assert "not taking" not in node.log
