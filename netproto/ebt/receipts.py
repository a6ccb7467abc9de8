"""The frames that carry receipts: one msgpack array a packet. See docs/internals/replication.md."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgpack

from ebt_node.errors import ProtocolError
from ebt_node.netproto.ebt.frames import checked_number
from ebt_node.netproto.ebt.native import MAX_ITEMS, unpack

METHOD = "ebtNode.receipts"
ARGUMENTS = {"version": 1}

MAX_RECEIPTS_A_FRAME = 256

# What a pull is about: one log, or None for all that the two peers share.
Scope = str | None


class Hello(NamedTuple):
    """Comes first, and again whenever it changes."""

    # It carries others' receipts, and not only those that it signs or asks for.
    relays: bool


class Pull(NamedTuple):
    """Asks for the receipts that the sender lacks, by a digest of those that it has."""

    scope: Scope
    held: int
    digest: int


class Buckets(NamedTuple):
    """Answers a pull whose digest differs, with finer ones."""

    scope: Scope
    digests: Sequence[int]


class Have(NamedTuple):
    """Of `size` buckets these differ, and the puller has these fingerprints in them."""

    scope: Scope
    size: int
    differing: Sequence[int]
    fingerprints: Sequence[int]


class Done(NamedTuple):
    """Ends a pull. All that it brought came before this."""

    scope: Scope


class Receipts(NamedTuple):
    bodies: Sequence[bytes]


class Settle(NamedTuple):
    """Asks the peer to sign what it owes, to pull, and then to answer."""

    number: int


class Settled(NamedTuple):
    number: int


Frame = Hello | Pull | Buckets | Have | Done | Receipts | Settle | Settled
_KINDS = (Hello, Pull, Buckets, Have, Done, Receipts, Settle, Settled)


def encode(frame: Frame) -> bytes:
    return msgpack.packb((_KINDS.index(type(frame)), *frame))


def decode(packet: bytes, is_log: Callable[[object], bool]) -> Frame | None:
    """Later versions may add kinds of frame, and fields at the end: those are skipped."""
    fields = unpack(packet)
    if not isinstance(fields, list) or not fields or type(fields[0]) is not int:
        raise ProtocolError("the peer sent a receipt frame with no kind")
    has_scope = len(fields) > 1 and (fields[1] is None or is_log(fields[1]))
    match fields:
        case [0, bool(relays), *_]:
            return Hello(relays)
        case [1, scope, held, int(digest), *_] if has_scope:
            return Pull(scope, checked_number(held), digest)
        case [2, scope, list(digests), *_] if has_scope and digests and _all(int, digests):
            return Buckets(scope, digests)
        case [3, scope, int(size), list(differing), list(fingerprints), *_] if (
            has_scope and 0 < size <= MAX_ITEMS and _all(int, differing + fingerprints)
        ):
            return Have(scope, size, differing, fingerprints)
        case [4, scope, *_] if has_scope:
            return Done(scope)
        case [5, list(bodies), *_] if len(bodies) <= MAX_RECEIPTS_A_FRAME and _all(bytes, bodies):
            return Receipts(bodies)
        case [6, number, *_]:
            return Settle(checked_number(number))
        case [7, number, *_]:
            return Settled(checked_number(number))
    if 0 <= fields[0] < len(_KINDS):
        raise ProtocolError(f"the peer sent a malformed receipt frame of kind {fields[0]}")
    return None


def _all(kind: type, values: list[object]) -> bool:
    return set(map(type, values)) <= {kind}
