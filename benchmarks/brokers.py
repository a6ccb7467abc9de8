"""NATS JetStream and Valkey as sides of `benchmarks.native`, which says what each does."""

import asyncio
import os
import shutil
import socket
import subprocess
import time
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from benchmarks.contenders import sync_figures
from benchmarks.worker import ENTRY_BYTES, arrivals, usage

BATCH = 1000
POLL_SECONDS = 0.01
START_SECONDS = 60
# A replica that needs longer is rated on what it has stored by then.
CATCH_UP_SECONDS = 10


class Server(NamedTuple):
    pid: int
    client: Any
    # Where a replica connects.
    link: int


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@asynccontextmanager
async def running(folder, ready, *command):
    """Gives the process's id, once it has printed the text `ready`."""
    log = folder / "output"
    with log.open("wb") as output:
        process = subprocess.Popen(map(str, command), stdout=output, stderr=output)
    with process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while ready not in log.read_text():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
                await asyncio.sleep(POLL_SECONDS)
            yield process.pid
        finally:
            process.terminate()


class Broker:
    """The work that is the same for both. A subclass speaks to its own kind of server."""

    def lacks(self):
        """What must be installed first, if anything."""
        if shutil.which(self.program) is None:
            return f"the program {self.program} is not on PATH"
        if find_spec(self.module) is None:
            return f"the Python package {self.package} is not installed"
        return None

    @asynccontextmanager
    async def writer(self, arena):
        async with self.source(arena.fresh()) as source:
            yield self.appender(source), source.pid

    @asynccontextmanager
    async def replicated(self, arena):
        async with (
            self.source(arena.fresh()) as source,
            self.replica(arena.fresh(), source) as replica,
        ):
            await self.follow(replica, source)
            yield self.appender(source), partial(arrivals, await self.reader(replica))

    async def catch_up(self, arena, count, batch):
        """Each entry is stored alone however it was appended, so `batch` makes no difference.

        Each run fills a source of its own, since NATS serves an odd one at under half its rate.
        """
        filled, target = arena.fresh(), arena.fresh()
        async with self.source(filled, is_synced=False) as source:
            for at in range(0, count, BATCH):
                values = [os.urandom(ENTRY_BYTES) for _ in range(min(BATCH, count - at))]
                await self.append_many(source, values)
        os.sync()  # Or the disk would write it out during the timed part.
        async with self.source(filled) as source, self.replica(target, source) as copy:
            before, start, held = [usage(source.pid), usage(copy.pid)], time.monotonic(), 0
            await self.follow(copy, source)
            while held < count and not (held and time.monotonic() - start > CATCH_UP_SECONDS):
                await asyncio.sleep(POLL_SECONDS)
                held = await self.held(copy)
            seconds, after = time.monotonic() - start, [usage(source.pid), usage(copy.pid)]
        for folder in (filled, target):
            shutil.rmtree(folder)
        return sync_figures(held, seconds, before, after)


class Nats(Broker):
    """A stream on a hub, and its mirror on a leaf node."""

    program, module, package = "nats-server", "nats", "nats-py"

    def __init__(self, *, is_synced):
        self.name = "NATS, sync always" if is_synced else "NATS, defaults"
        self._is_synced = is_synced

    @asynccontextmanager
    async def source(self, folder, is_synced=True):
        link, is_new = free_port(), not folder.exists()
        leaf = f'listen: "127.0.0.1:{link}"'
        async with self._server(folder, "hub", leaf, "Server is ready", is_synced) as (pid, client):
            hub = client.jetstream(domain="hub")
            if is_new:
                await hub.add_stream(name="log", subjects=["log"])
            yield Server(pid, hub, link)

    @asynccontextmanager
    async def replica(self, folder, source):
        leaf = f'remotes: [{{url: "nats://127.0.0.1:{source.link}"}}]'
        async with self._server(folder, "edge", leaf, "JetStream using domains") as (pid, client):
            # A mirror that is made before the hub can be reached waits seconds to try again.
            await self._reach(client.jetstream(domain="hub"))
            yield Server(pid, client.jetstream(domain="edge"), source.link)

    async def follow(self, replica, source):
        from nats.js.api import ExternalStream, StreamSource

        mirror = StreamSource(name="log", external=ExternalStream(api="$JS.hub.API"))
        await replica.client.add_stream(name="copy", mirror=mirror)

    def appender(self, source):
        return partial(source.client.publish, "log")

    async def append_many(self, source, values):
        await asyncio.gather(*[await source.client.publish_async("log", one) for one in values])

    async def held(self, replica):
        return (await replica.client.stream_info("copy")).state.messages

    async def reader(self, replica):
        reader = await replica.client.subscribe("log", stream="copy", ordered_consumer=True)
        return (message.data async for message in reader.messages)

    @asynccontextmanager
    async def _server(self, folder, domain, leaf, ready, is_synced=True):
        import nats

        folder.mkdir(exist_ok=True)
        port, config = free_port(), folder / "nats.conf"
        interval = "sync_interval: always" if is_synced and self._is_synced else ""
        config.write_text(
            f'server_name: {domain}\nlisten: "127.0.0.1:{port}"\nleafnodes {{ {leaf} }}\n'
            f'jetstream {{ store_dir: "{folder}"\ndomain: {domain}\n{interval} }}\n'
        )
        async with (
            running(folder, ready, self.program, "-c", config) as pid,
            await nats.connect(f"nats://127.0.0.1:{port}") as client,
        ):
            yield pid, client

    async def _reach(self, hub):
        from nats.js.errors import ServiceUnavailableError

        async with asyncio.timeout(START_SECONDS):
            while True:
                with suppress(ServiceUnavailableError):
                    return await hub.stream_info("log")
                await asyncio.sleep(POLL_SECONDS)


class Valkey(Broker):
    """A stream on a primary, and a replica. Both sync their append-only file before they answer."""

    name = "Valkey, fsync always"
    program, module, package = "valkey-server", "valkey", "valkey"

    @asynccontextmanager
    async def source(self, folder, is_synced=True):
        from valkey.asyncio import Valkey as Client

        folder.mkdir(exist_ok=True)
        port = free_port()
        settings = {
            "bind": "127.0.0.1",
            "port": port,
            "dir": folder,
            "appendonly": "yes",
            "appendfsync": "always" if is_synced else "no",
            "save": "",
            "repl-diskless-sync-delay": 0,  # By default it waits 5 s for more replicas.
        }
        flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
        async with (
            running(folder, "Ready to accept connections", self.program, *flags) as pid,
            Client(host="127.0.0.1", port=port, single_connection_client=True) as client,
        ):
            yield Server(pid, client, port)

    def replica(self, folder, source):
        return self.source(folder)

    async def follow(self, replica, source):
        """Returns once the replica has the primary's snapshot, and has it on disk."""
        await replica.client.replicaof("127.0.0.1", source.link)
        async with asyncio.timeout(START_SECONDS):
            while True:
                state = await replica.client.info("replication", "persistence")
                is_writing = state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"]
                if state["master_link_status"] == "up" and not is_writing:
                    return
                await asyncio.sleep(POLL_SECONDS)

    def appender(self, source):
        return lambda value: source.client.xadd("log", {"value": value})

    async def append_many(self, source, values):
        pipeline = source.client.pipeline(transaction=False)
        for value in values:
            pipeline.xadd("log", {"value": value})
        await pipeline.execute()

    async def held(self, replica):
        return await replica.client.xlen("log")

    async def reader(self, replica):
        async def values(last="0"):
            while True:
                ((_, entries),) = await replica.client.xread({"log": last}, block=0)
                last = entries[-1][0]
                for _, fields in entries:
                    yield fields[b"value"]

        return values()
