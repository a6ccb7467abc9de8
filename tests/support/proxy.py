"""A TCP relay on loopback, whose connections can go silent without closing."""

import asyncio
import math
import socket
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from ebt_node.netproto.addresses import parse_addresses


class Proxy:
    """Stands in front of one port. `address` is the peer there, reached through it."""

    def __init__(self, target):
        self._target = target
        self.port = self.address = None
        self.accepted = 0
        # While this is clear, new connections are accepted and hear nothing.
        self.answering = asyncio.Event()
        self.answering.set()
        # While this is clear, what the dialler sends is held, and `waiting` is set.
        self.waiting = asyncio.Event()
        self.relaying = asyncio.Event()
        self.relaying.set()
        # So many of its first pieces pass regardless.
        self.lets_through = 0
        self._frozen = 0
        self._open = {}

    @property
    def open(self):
        """How many connections the dialling side has not closed."""
        return len(self._open)

    def freeze(self):
        """The connections that are open carry nothing more, and neither end is told."""
        self._frozen = self.accepted

    async def serve(self, reader, writer):
        self.accepted += 1
        number, pumps = self.accepted, []
        self._open[asyncio.current_task()] = writers = [writer]
        try:
            with suppress(OSError, asyncio.CancelledError):
                if not self.answering.is_set():
                    await reader.read()
                    return
                far_reader, far = await asyncio.open_connection("127.0.0.1", self._target)
                writers.append(far)
                pumps = [asyncio.create_task(self._pump(far_reader, writer, number, math.inf))]
                await self._pump(reader, far, number, self.lets_through)
                await pumps[0]
        finally:
            del self._open[asyncio.current_task()]
            for task in pumps:
                task.cancel()
            for one in writers:
                one.transport.abort()

    async def close(self):
        for task in (tasks := list(self._open)):
            task.cancel()
        await asyncio.gather(*tasks)

    async def _pump(self, reader, writer, number, free):
        with suppress(OSError):
            while (data := await reader.read(1 << 16)) and number > self._frozen:
                if (free := free - 1) < 0:
                    self.waiting.set()
                    await self.relaying.wait()
                writer.write(data)
        if number <= self._frozen:
            await asyncio.Future()
        with suppress(OSError):
            writer.write_eof()


@asynccontextmanager
async def forwarding(port):
    proxy = Proxy(port)
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
    # With a small buffer, a frozen connection stops taking data at once.
    server.sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 15)
    proxy.port = server.sockets[0].getsockname()[1]
    try:
        yield proxy
    finally:
        server.close()
        await proxy.close()


@asynccontextmanager
async def proxy_to(address):
    (target,) = parse_addresses(address)
    async with forwarding(target.port) as proxy:
        proxy.address = str(replace(target, port=proxy.port))
        yield proxy
