"""Opening a TCP stream, on whichever loop the tests run."""

import asyncio
import gc
import itertools
import os
import socket
from contextlib import suppress

from ebt_node.netproto.sockets import tcp_opener


class HangsUp(asyncio.Protocol):
    def connection_made(self, transport):
        transport.abort()


async def test_a_cancelled_dial_never_closes_a_file_that_took_its_descriptor():
    with socket.create_server(("127.0.0.1", 0)) as server:
        open_tcp = tcp_opener(*server.getsockname(), seconds=30)
        for turns in itertools.count():
            dialling = asyncio.create_task(open_tcp(HangsUp()))
            for _ in range(turns):
                await asyncio.sleep(0)
            if not dialling.cancel():
                break
            await asyncio.wait([dialling])
            file = os.open(os.devnull, os.O_RDONLY)
            with suppress(asyncio.CancelledError):
                dialling.result()
            del dialling  # Its traceback held the socket.
            gc.collect(1)
            os.close(file)
    assert turns > 1
