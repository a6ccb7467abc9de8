"""What crosses a fleet's connections, and how many bytes each write takes."""

from collections.abc import Sequence
from typing import NamedTuple

from ebt_node.netproto.ebt import frames, receipts
from ebt_node.netproto.ssb import boxstream
from ebt_node.netproto.ssb.handshake import CLIENT_PROOF_BYTES, HELLO_BYTES, SERVER_PROOF_BYTES
from ebt_node.sim.ssb_sizes import wire_bytes

# The messages of the secret handshake, of which the dialler sends the first.
HANDSHAKE_BYTES = (HELLO_BYTES, HELLO_BYTES, CLIENT_PROOF_BYTES, SERVER_PROOF_BYTES)
# The calls that open a connection's streams, and their answers, as two real nodes send them.
OFFER_BYTES = 556
ANSWER_BYTES = 279
GOODBYE_BYTES = wire_bytes(0) + boxstream.HEADER_BYTES


class Handshake(NamedTuple):
    step: int


class Offer(NamedTuple):
    """The dialler opens its streams, and says how many feeds it has."""

    feeds: int


class Answer(NamedTuple):
    pass


class Goodbye(NamedTuple):
    is_reply: bool


class FeedFrames(NamedTuple):
    frames: Sequence[frames.Frame]


class ReceiptFrames(NamedTuple):
    frames: Sequence[receipts.Frame]


Write = Handshake | Offer | Answer | Goodbye | FeedFrames | ReceiptFrames
