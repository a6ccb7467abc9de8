"""Peers that behave on the wire as solar and scuttlego do, going by their source."""

import asyncio
import contextlib
import json
import os

from ebt_node.netproto.ssb import muxrpc
from ebt_node.netproto.ssb.address import MAIN_NETWORK, Address
from ebt_node.netproto.ssb.boxstream import Boxer, Unboxer
from ebt_node.netproto.ssb.handshake import ServerHandshake
from tests.support.ssb_wire import DATA, END


class Solar:
    """It serves `ebt.replicate`, acknowledges no message, and ignores every other call."""

    def __init__(self, identity, records, wants):
        self._identity, self._records = identity, records
        self._clock = dict.fromkeys(wants, 0) | {record.feed: record.last for record in records}
        self.received, self.calls = [], []

    @contextlib.asynccontextmanager
    async def listening(self):
        """Gives its address."""
        async with await asyncio.start_server(self._serve, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            yield str(Address("127.0.0.1", port, self._identity.public_key))

    def on_unknown_call(self, send):
        """Nothing is sent."""

    async def _serve(self, reader, writer):
        key = self._identity.signing_key
        shake = ServerHandshake(key, MAIN_NETWORK, os.urandom(32), lambda _: True)
        while shake.session is None:
            writer.write(shake.receive(await reader.readexactly(shake.expected)))
        boxer = Boxer(shake.session.send_key, shake.session.send_nonce)
        unboxer = Unboxer(shake.session.receive_key, shake.session.receive_nonce)
        decoder, names = muxrpc.Decoder(), {}
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                for run in decoder.feed(b"".join(unboxer.feed(data))):

                    def send(flags, *bodies, number=-run.number):
                        writer.write(boxer.seal(muxrpc.encode(number, flags, bodies)))

                    for packet in run.packets if run.number > 0 else ():
                        self._on_packet(names, run.number, packet.json(), send)

    def _on_packet(self, names, number, value, send):
        if number not in names:
            names[number] = ".".join(value["name"])
            self.calls.append(names[number])
            if names[number] == "ebt.replicate":
                send(DATA, json.dumps({feed: 2 * n for feed, n in self._clock.items()}).encode())
            else:
                self.on_unknown_call(send)
        elif names[number] == "ebt.replicate" and isinstance(value, dict):
            if "signature" in value:
                self.received.append(value)
                return
            for record in self._records:
                note = value.get(record.feed, -1)
                if note % 2 == 0 and record.last > note // 2:
                    send(DATA, record.body)


class Scuttlego(Solar):
    """It refuses what it does not know with the stream flag set, whatever kind of call that was."""

    def on_unknown_call(self, send):
        send(END, b'{"error": "handler not found"}')
