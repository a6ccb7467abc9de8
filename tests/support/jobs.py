"""What a `Subject` does in its own process."""

import asyncio
import json
import os
import random
import time

from ebt_node.node.peers import dial_scheduler
from tests.support.nodes import post

_running = set()


def _keep_running(work):
    _running.add(asyncio.create_task(work))


async def answer_on_topic(node, topic):
    """From now on, answer each "ping…" with "pong…"."""

    async def answer():
        async with node.subscribe(topic) as events:
            async for event in events:
                if event.data.startswith(b"ping"):
                    await node.broadcast(topic, b"pong" + event.data[4:])

    _keep_running(answer())


async def write_until_killed(node, receipts, seed):
    """Publish and append from several tasks. A line in `receipts` follows each acknowledgement."""
    file = os.open(receipts, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    dice = random.Random(seed)

    async def publish():
        while True:
            contents = [post(dice.random()) for _ in range(dice.choice((1, 1, 2, 12)))]
            messages = await node.publish_many(contents)
            note(None, [(message.sequence, message.id) for message in messages])

    async def append():
        while True:
            values = [dice.randbytes(dice.choice((8, 2000))).hex() for _ in range(3)]
            last = await node.append("sensor", *values)
            note("sensor", list(enumerate(values, last.sequence - 2)))

    def note(log, acknowledged):
        os.write(file, json.dumps([log, acknowledged]).encode() + b"\n")

    for work in (publish(), publish(), append()):
        _keep_running(work)


async def contents(node, feed, log=None, start=1):
    """The id of each message, or the value of each entry, by sequence."""
    items = node.read(feed, log=log, start=start)
    return {item.sequence: item.value if log else item.id async for item in items}


async def hurry_redials(node, longest_backoff):
    dial_scheduler.MAX_DELAY_SECONDS = longest_backoff


async def time_to_connect(node, host, port):
    start = time.monotonic()
    _, writer = await asyncio.open_connection(host, port)
    writer.close()
    return time.monotonic() - start
