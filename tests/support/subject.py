"""A node in a process of its own, to be measured, capped, killed or put in a network namespace.

It is forked from a server that has imported the package, so a start costs milliseconds.
"""

import asyncio
import ctypes
import functools
import gc
import logging
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path

import psutil

from ebt_node import EbtError, Node

LONG = bool(os.environ.get("EBT_NODE_LONG"))
PATIENCE_SECONDS = 120
MIB = 1 << 20
_LRU_CACHE = type(functools.lru_cache(1)(len))

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["ebt_node._public", "psutil", "pytest"])


class DiedError(AssertionError):
    """The process ended in the middle of a call."""


class Subject:
    """`await subject.call("publish", content)` calls a method of the node, and `await
    subject.call(job, ...)` awaits `job(node, ...)` there. A job lives in tests/support.
    """

    def __init__(self, home, *, namespace=None, headroom=None, **options):
        """`headroom` is how many bytes of data the process may map, beyond those at its start."""
        self.home = Path(home)
        self._log = self.home.with_suffix(".log")
        self._arguments = self.home, self._log, namespace, headroom, options

    def start(self):
        self._pipe, far_end = _processes.Pipe()
        self.process = _processes.Process(target=_main, args=(far_end, *self._arguments))
        self.process.start()
        far_end.close()
        self._turn = asyncio.Lock()

    async def kill(self):
        self.process.kill()
        await asyncio.to_thread(self.process.join)
        self._pipe.close()
        assert self.process.exitcode == -signal.SIGKILL, self.log

    async def __aenter__(self):
        self.start()
        self.id, self.address = await self._answer()
        return self

    async def __aexit__(self, *_):
        self._pipe.close()
        await asyncio.to_thread(self.process.join, PATIENCE_SECONDS)
        status = self.process.exitcode
        self.process.kill()
        assert status in (0, -signal.SIGKILL) and "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self._log.read_text()

    async def call(self, job, *args, **options):
        async with self._turn:
            self._pipe.send((job, args, options))
            return await self._answer()

    async def _answer(self):
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._pipe.fileno(), readable.set)
        try:
            await asyncio.wait_for(readable.wait(), PATIENCE_SECONDS)
        finally:
            loop.remove_reader(self._pipe.fileno())
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise DiedError(f"the node died:\n{self.log}") from None
        if isinstance(answer, EbtError):
            raise answer
        return answer


async def vitals(node):
    _empty_capped_caches()
    gc.collect()
    me = psutil.Process()
    status = Path("/proc/self/status").read_text()
    return {
        "peers": sum(peer.connected for peer in await node.peers()),
        "rss": me.memory_info().rss,
        "peak": int(status.split("VmHWM:")[1].split()[0]) * 1024,
        "objects": sys.getallocatedblocks(),
        "tasks": len(asyncio.all_tasks()),
        "fds": me.num_fds(),
    }


async def attribute(node, name):
    return getattr(node, name)


async def eventually(look, seconds=PATIENCE_SECONDS):
    """Poll for what another process brings about, and return it."""
    async with asyncio.timeout(seconds):
        while not (found := await look()):
            await asyncio.sleep(0.05)
    return found


def _empty_capped_caches():
    """They take thousands of peers to fill, and until then they look like a leak."""
    sys._clear_type_cache()
    for cache in gc.get_objects():
        if type(cache) is _LRU_CACHE and cache.cache_parameters()["maxsize"] is not None:
            cache.cache_clear()


def _main(pipe, home, log, namespace, headroom, options):
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    logging.basicConfig(level=logging.WARNING)
    if namespace is not None:
        with open(f"/run/netns/{namespace}") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    if headroom is not None:
        cap = psutil.Process().memory_info().data + headroom
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    asyncio.run(_obey(pipe, Node(home, **{"listen": "127.0.0.1:0"} | options)))


async def _obey(pipe, node):
    async with node:
        pipe.send((node.id, node.address))
        while order := await asyncio.to_thread(_next_order, pipe):
            job, args, options = order
            try:
                if isinstance(job, str):
                    pipe.send(await getattr(node, job)(*args, **options))
                else:
                    pipe.send(await job(node, *args, **options))
            except EbtError as error:
                pipe.send(error)


def _next_order(pipe):
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return None
