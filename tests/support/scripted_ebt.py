"""An SSB peer whose EBT stream says only what a test tells it to."""

import asyncio
from contextlib import asynccontextmanager

from ebt_node.netproto.ebt import native
from ebt_node.netproto.ebt.frames import Note, Notes, Run
from ebt_node.netproto.ssb.address import MAIN_NETWORK, Address
from ebt_node.netproto.ssb.stream import BodyKind
from ebt_node.netproto.ssb.transport import listen
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

_CODEC = native.NativeCodec(ids.is_feed_key)


class ScriptedEbtPeer:
    """It opens with the heads in `claims`, and sends no record unless it is told to."""

    def __init__(self, claims):
        self.identity = Identity.generate()
        self.id, self.address = self.identity.id, None
        self.replicating = asyncio.Event()
        self._claims = claims
        self._stream = None

    def claim(self, heads):
        self._send(Notes({feed: Note(sequence, False) for feed, sequence in heads.items()}))

    def send(self, feed, first, bodies):
        self._send(Run(feed, first, first + len(bodies) - 1, bodies))

    def accept(self, connection):
        connection.start({}, {native.METHOD: self._replicate})

    async def _replicate(self, stream, _):
        self._stream = stream
        self.claim(self._claims)
        while await stream.receive():
            self.replicating.set()

    def _send(self, frame):
        self._stream.send(_CODEC.encode(frame), BodyKind.BINARY)


@asynccontextmanager
async def scripted_ebt_peer(claims=None, *, dialled_by=None):
    """With `dialled_by`, that node is connected to it and has sent its opening notes."""
    peer = ScriptedEbtPeer(claims or {})
    key = peer.identity.signing_key
    listener = await listen(
        "127.0.0.1", 0, key, MAIN_NETWORK, admit=lambda _: True, on_connection=peer.accept
    )
    try:
        peer.address = str(Address("127.0.0.1", listener.port, peer.identity.public_key))
        if dialled_by is not None:
            await dialled_by.connect(peer.address)
            await peer.replicating.wait()
        yield peer
    finally:
        await listener.close()
