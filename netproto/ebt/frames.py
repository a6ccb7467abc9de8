"""What two replicators say to each other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ebt_node.errors import ProtocolError

HEAD_BYTES = 8
ID_BYTES = 32
# The largest sequence or count in a frame: what JSON carries exactly.
MAX_NUMBER = 2**53 - 1
# A window so wide that it only says: start at your first entry, if you lack the one that I need.
ANY_START = MAX_NUMBER


class Note(NamedTuple):
    """What the sender has of one feed. A classic peer knows only the first two fields."""

    # It durably holds first..sequence.
    sequence: int
    # True: send me the rest. False: only announce. None: this is news; leave the link as it is.
    eager: bool | None
    # The start of its last record's id, which tells two branches of equal length apart.
    # It is the whole id if the sender has dropped that record too.
    head: bytes = b""
    # One past `sequence` if it holds no entry. With a sequence of 0: it has a tail that ends
    # here, and offers none of it.
    first: int = 1
    # It wants only about this many of the last entries; 0 for all.
    keep: int = 0

    @property
    def last_held(self) -> int:
        return self.sequence or (self.first if self.first > 1 else 0)


@dataclass(frozen=True, slots=True)
class Notes:
    """A vector clock, or a part of one: a note for each of some feeds."""

    # None is the -1 of the wire: "I do not replicate this feed, or not with you".
    notes: dict[str, Note | None]
    # The opening notes go on in the next frame.
    more: bool = False
    # They end an opening that offers only what the receiver is known to want.
    to_leaf: bool = False


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive records of one feed. Nothing about them is checked yet."""

    feed: str
    first: int
    last: int
    # Bytes on a node; the caller's own messages behind the `Replicator` facade.
    bodies: list[Any]


@dataclass(frozen=True, slots=True)
class Digest:
    """A summary of the feeds that the opening notes skipped: one number for each bucket."""

    feeds: int
    buckets: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Probe:
    """Asks the peer to send `Level` once it has nothing more to ask or send."""

    number: int


@dataclass(frozen=True, slots=True)
class Level:
    """Answers a `Probe`: the sender has nothing more to ask or send."""

    number: int
    # Some of the logs that the sender wants, and cannot go on with from the receiver's tail.
    gaps: tuple[str, ...] = ()
    # Some of the feeds that it was asked for, and cannot read from its own disk.
    unreadable: tuple[str, ...] = ()


Frame = Notes | Run | Digest | Probe | Level


def checked_number(value: object) -> int:
    if type(value) is not int or not 0 <= value <= MAX_NUMBER:
        raise ProtocolError("the peer sent a sequence or a count that is out of range")
    return value
