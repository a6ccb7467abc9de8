"""From a bare TCP connection to an authenticated one that carries yamux."""

from nacl.signing import SigningKey

from ebt_node.netproto.libp2p import noise, yamux
from ebt_node.netproto.libp2p.multistream import Negotiation


class Upgrade:
    """Agrees on Noise, shakes hands, and agrees on yamux.

    Send `greeting()`, then whatever `receive` returns, until `records` is set.
    """

    def __init__(self, key: SigningKey, *, dialled: bool, expected: bytes | None = None) -> None:
        self.records: noise.Records | None = None
        self.bytes_in = self.bytes_out = 0
        self._security = Negotiation([noise.PROTOCOL], opener=dialled)
        self._handshake = noise.Handshake(key, dialled=dialled, expected=expected)
        self._muxer = Negotiation([yamux.PROTOCOL], opener=dialled)

    @property
    def peer_id(self) -> bytes:
        return self._handshake.peer_id

    @property
    def greeted(self) -> bool:
        return self._security.agreed is not None

    def greeting(self) -> bytes:
        greeting = self._security.greeting()
        self.bytes_out += len(greeting)
        return greeting

    def receive(self, data: bytes) -> bytes:
        reply = self._advance(data)
        self.bytes_in += len(data)
        self.bytes_out += len(reply)
        return reply

    def rest(self) -> bytes:
        """The first yamux bytes, already decrypted."""
        return self._muxer.rest()

    def _advance(self, data: bytes) -> bytes:
        reply = b""
        if self._security.agreed is None:
            reply += self._security.receive(data)
            if self._security.agreed is None:
                return reply
            reply += self._handshake.greeting()
            data = self._security.rest()
        if (records := self._handshake.records) is None:
            reply += self._handshake.receive(data)
            if (records := self._handshake.records) is None:
                return reply
            reply += records.seal(self._muxer.greeting())
            data = self._handshake.rest()
        reply += records.seal(self._muxer.receive(records.open(data)))
        if self._muxer.agreed is not None:
            self.records = records
        return reply
