"""A reader's signed word that it holds a range of a log. See docs/internals/formats.md."""

import struct
import sys
from typing import NamedTuple

from ebt_node.errors import InvalidInputError, InvalidMessageError
from ebt_node.storage.encoding.canonical import MAX_SAFE_INTEGER
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import SIGNATURE_BYTES, Identity
from ebt_node.storage.keys.signatures import Claim

_VERSION = 1
_DOMAIN = b"ebt-node receipt 1\n"
# Version, reader, author, first and last sequence, and the last block's id. The log's name follows.
_HEADER = struct.Struct(">B32s32sQQ32s")


class Receipt(NamedTuple):
    """`reader` holds the entries first..last of `log`, and `block` is the id of the last block."""

    log: str
    reader: str
    first: int
    last: int
    block: bytes
    # All of that as it is stored and sent, with the signature.
    body: bytes

    @property
    def entries(self) -> range:
        return range(self.first, self.last + 1)

    def outranks(self, other: "Receipt | None") -> bool:
        """It ends later, or else starts sooner. The body breaks a tie, so that all nodes agree."""
        if other is None:
            return True
        return (self.last, -self.first, self.body) > (other.last, -other.first, other.body)


def create(reader: Identity, log: str, first: int, last: int, block: bytes) -> Receipt:
    author, name = ids.split_key(log)
    keys = ids.public_key(reader.id), ids.public_key(author)
    unsigned = _HEADER.pack(_VERSION, *keys, first, last, block) + (name or "").encode()
    return parse(unsigned + reader.sign(_DOMAIN + unsigned))


def parse(body: bytes) -> Receipt:
    """The signature is not checked: see `claim_of`."""
    if len(body) <= _HEADER.size + SIGNATURE_BYTES or body[0] != _VERSION:
        raise InvalidMessageError("not a receipt, or one of a newer version")
    _, reader, author, first, last, block = _HEADER.unpack_from(body)
    if not 1 <= first <= last <= MAX_SAFE_INTEGER:
        raise InvalidMessageError("a receipt's range is impossible")
    name = body[_HEADER.size : -SIGNATURE_BYTES].decode(errors="surrogateescape")
    try:
        log = ids.log_key(ids.feed_id(author), name)
    except InvalidInputError:
        raise InvalidMessageError("a receipt has an invalid log name") from None
    return Receipt(sys.intern(log), sys.intern(ids.feed_id(reader)), first, last, block, body)


def claim_of(receipt: Receipt) -> Claim:
    """The key, the signature and the data that must verify."""
    unsigned, signature = receipt.body[:-SIGNATURE_BYTES], receipt.body[-SIGNATURE_BYTES:]
    return ids.public_key(receipt.reader), signature, _DOMAIN + unsigned
