"""multistream-select: two ends agree on the protocol that a connection or a stream will carry."""

from collections.abc import Sequence

from ebt_node.errors import ProtocolError
from ebt_node.netproto.libp2p.protobuf import FrameReader, prefixed

MAX_LINE_BYTES = 1024
MAX_PROPOSALS = 32

_HEADER = b"/multistream/1.0.0\n"
_REFUSAL = b"na\n"


class NoCommonProtocolError(ProtocolError):
    """The peer refused every protocol that was proposed to it."""


class Negotiation:
    """Agrees on a protocol. Send `greeting()`, then what `receive` returns, until `agreed`."""

    def __init__(self, protocols: Sequence[str], *, opener: bool) -> None:
        self.agreed: str | None = None
        self._protocols = protocols
        self._lines = [f"{protocol}\n".encode() for protocol in protocols]
        self._opener = opener
        self._reader = FrameReader("a multistream line", MAX_LINE_BYTES)
        self._greeted = False
        self._refusals = 0

    def greeting(self) -> bytes:
        return prefixed(_HEADER) + (self._proposal() if self._opener else b"")

    def receive(self, data: bytes) -> bytes:
        self._reader.feed(data)
        reply = b""
        while self.agreed is None and (line := self._reader.next_frame()) is not None:
            if self._greeted:
                reply += self._on_answer(line) if self._opener else self._on_proposal(line)
            elif line == _HEADER:
                self._greeted = True
            else:
                raise ProtocolError(f"the peer does not speak libp2p: it began with {line[:20]!r}")
        return reply

    def rest(self) -> bytes:
        """The first bytes of the agreed protocol, which may arrive with the last line."""
        return self._reader.rest()

    def _proposal(self) -> bytes:
        if self._refusals == len(self._lines):
            raise NoCommonProtocolError(f"the peer speaks none of {', '.join(self._protocols)}")
        return prefixed(self._lines[self._refusals])

    def _on_answer(self, line: bytes) -> bytes:
        if line == _REFUSAL:
            self._refusals += 1
            return self._proposal()
        proposed = self._protocols[self._refusals]
        if line != self._lines[self._refusals]:
            raise ProtocolError(f"the peer answered {line[:40]!r} when offered {proposed}")
        self.agreed = proposed
        return b""

    def _on_proposal(self, line: bytes) -> bytes:
        if self._refusals == MAX_PROPOSALS:
            raise ProtocolError(f"the peer proposed more than {MAX_PROPOSALS} protocols")
        if line in self._lines:
            self.agreed = self._protocols[self._lines.index(line)]
            return prefixed(line)
        self._refusals += 1
        return prefixed(_REFUSAL)
