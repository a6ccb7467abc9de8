"""Both ends of the SSB transport for tests: over loopback, or with a script in place of TCP."""

import asyncio
import contextlib
import hmac
import json

import pytest
from nacl.signing import SigningKey

from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.address import MAIN_NETWORK, Address
from ebt_node.netproto.ssb.boxstream import Boxer, Unboxer
from ebt_node.netproto.ssb.connection import Connection
from ebt_node.netproto.ssb.handshake import Session
from ebt_node.netproto.ssb.transport import TransportLimits, dial, listen

CLIENT_KEY = SigningKey(b"c" * 32)
SERVER_KEY = SigningKey(b"s" * 32)
CALL, CALL_ERROR, BYTES, DATA, END = 2, 6, 8, 10, 14  # muxrpc flags.


def hello(ephemeral_key):
    """The handshake's first message, on the main network."""
    return hmac.digest(MAIN_NETWORK, ephemeral_key, "sha512")[:32] + ephemeral_key


def pieces(data, cuts):
    """`data`, split at each of `cuts` (taken modulo its length)."""
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]


async def settle():
    """Let everything run that is ready to."""
    for _ in range(30):
        await asyncio.sleep(0)


async def pass_time(seconds, step=1):
    """Move the loop's clock forward, without waiting."""
    loop = asyncio.get_running_loop()
    if not isinstance(loop, asyncio.BaseEventLoop):
        # Nobody will await the test's tasks now, and their errors would be logged in a later test.
        for task in asyncio.all_tasks():
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        pytest.skip("the timers of this loop follow a clock that a test cannot move")
    real_time = type(loop).time
    for _ in range(round(seconds / step)):
        await settle()
        loop.skipped = getattr(loop, "skipped", 0) + step
        loop.time = lambda: real_time(loop) + loop.skipped
    await settle()


class Server:
    """A listener on loopback that starts its connections with the given handlers."""

    def __init__(self, calls=None, streams=None, admit=lambda key: True, **limits):
        self.accepted = asyncio.Queue()
        self._handlers = calls or {}, streams or {}
        self._options = {"admit": admit, "limits": TransportLimits(**limits)}
        self._dialled = []

    async def __aenter__(self):
        self.listener = await listen(
            "127.0.0.1", 0, SERVER_KEY, MAIN_NETWORK, on_connection=self._start, **self._options
        )
        self.address = Address("127.0.0.1", self.listener.port, bytes(SERVER_KEY.verify_key))
        return self

    async def __aexit__(self, *_):
        await self.listener.close()
        for connection in self._dialled:
            await connection.wait_closed()

    async def dial(self, calls=None, streams=None):
        connection = await dial(self.address, CLIENT_KEY, MAIN_NETWORK)
        connection.start(calls or {}, streams or {})
        self._dialled.append(connection)
        return connection

    def _start(self, connection):
        connection.start(*self._handlers)
        self.accepted.put_nowait(connection)


class ScriptedPeer(asyncio.Transport):
    """Stands in for the socket of `self.connection`, and plays the peer behind it."""

    def __init__(self, calls=None, streams=None, *, start=True, **limits):
        super().__init__()
        self.being_read = True
        self.reads = True  # While False, what the connection writes stays in its buffer.
        self.aborted = self.got_eof = False
        self.writes = 0
        self.boxer = Boxer(b"i" * 32, bytes(24))
        self.unboxer = Unboxer(b"o" * 32, bytes(24))
        self.decoder = muxrpc.Decoder()
        self._buffer = bytearray()
        self._heard = []
        session = Session(b"p" * 32, b"o" * 32, bytes(24), b"i" * 32, bytes(24))
        self.connection = Connection(
            self, session, TransportLimits(**limits), remote_host="127.0.0.1", dialled=False
        )
        # Or a slow moment of the machine would count as its work, and make its input wait.
        self.protocol.cpu.close()
        if start:
            self.connection.start(calls or {}, streams or {})

    def say(self, number, flags, *values):
        bodies = [v if isinstance(v, bytes) else json.dumps(v).encode() for v in values]
        self.say_plain(muxrpc.encode(number, flags, bodies))

    def say_plain(self, plain):
        self.protocol.data_received(self.boxer.seal(plain))

    def call(self, number, name, *args):
        self.say(number, CALL, {"name": name.split("."), "args": args})

    def open(self, number, name, *args, kind="duplex"):
        self.say(number, DATA, {"name": name.split("."), "args": args, "type": kind})

    async def heard(self):
        """Each (number, flags, value) that the connection has sent since the last look."""
        await settle()
        heard, self._heard = self._heard, []
        return heard

    def read(self, size=None):
        size = len(self._buffer) if size is None else size
        plain = b"".join(self.unboxer.feed(bytes(self._buffer[:size])))
        del self._buffer[:size]
        for run in self.decoder.feed(plain):
            self._heard += [(run.number, run.flags, muxrpc.decode_result(p)) for p in run.packets]
        self.protocol.resume_writing()

    def write(self, data):
        self.writes += 1
        self._buffer += data
        if self.reads:
            self.read()

    def abort(self):
        self.aborted = True
        self._buffer.clear()
        asyncio.get_running_loop().call_soon(self.protocol.connection_lost, None)

    def write_eof(self):
        self.got_eof = True

    def set_protocol(self, protocol):
        self.protocol = protocol

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def get_write_buffer_size(self):
        return len(self._buffer)

    def is_closing(self):
        return self.aborted

    def pause_reading(self):
        self.being_read = False

    def resume_reading(self):
        self.being_read = True


def error(message):
    return {"name": "Error", "message": message}


async def echo_call(args):
    return args[0]


async def echo_stream(stream, args):
    while packets := await stream.receive():
        for packet in packets:
            stream.send([packet.body], packet.kind)
        await stream.drain()


async def hold_stream(stream, args):
    await stream.wait_ended()


@contextlib.asynccontextmanager
async def raw_server(serve):
    """A plain TCP server on loopback, and an address that points at it."""
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield Address("127.0.0.1", server.sockets[0].getsockname()[1], bytes(SERVER_KEY.verify_key))
