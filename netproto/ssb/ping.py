"""Answers gossip.ping, with which JavaScript peers keep a quiet connection open.

The caller sends its time and gets the other's back. Whoever answered starts the next exchange,
one interval later.
"""

import asyncio
import contextlib
import time
from typing import Any

from ebt_node.netproto.ssb.stream import Stream

PING = "gossip.ping"
DEFAULT_INTERVAL_SECONDS = 300.0
MIN_INTERVAL_SECONDS = 0.01
MAX_INTERVAL_SECONDS = 1800.0


async def answer_pings(stream: Stream, args: list[Any]) -> None:
    interval = _requested_interval(args)
    while await stream.receive():
        await _answer_until_our_turn(stream, interval)
        _send_time(stream)
        await stream.receive()


async def _answer_until_our_turn(stream: Stream, interval: float) -> None:
    while not stream.ended:
        _send_time(stream)
        # If each side takes the other's answer for a new ping, this keeps the echo slow.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(interval / 10):
                await stream.wait_ended()
        if not await _hear(stream, interval * 9 / 10):
            return


async def _hear(stream: Stream, seconds: float) -> bool:
    try:
        async with asyncio.timeout(seconds):
            return bool(await stream.receive())
    except TimeoutError:
        return False


def _send_time(stream: Stream) -> None:
    stream.send_json(time.time_ns() // 1_000_000)


def _requested_interval(args: list[Any]) -> float:
    timeout = args[0].get("timeout") if args and isinstance(args[0], dict) else None
    if not isinstance(timeout, int | float):
        return DEFAULT_INTERVAL_SECONDS
    return max(MIN_INTERVAL_SECONDS * 1000, min(timeout, MAX_INTERVAL_SECONDS * 1000)) / 1000
