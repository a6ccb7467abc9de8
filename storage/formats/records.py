"""What every feed format has in common. The store and the replicator know nothing more."""

from typing import Any, NamedTuple

from ebt_node.errors import InvalidMessageError

# The largest whole number that JSON carries exactly.
MAX_SEQUENCE = 2**53 - 1


class Head(NamedTuple):
    """What is held of a feed: first..sequence, ending in the record with this id."""

    sequence: int
    id: bytes = b""
    first: int = 1

    @property
    def messages(self) -> int:
        """How many messages or entries are held."""
        return self.sequence - self.first + 1

    def messages_after(self, sequence: int) -> int:
        return max(0, min(self.messages, self.sequence - sequence))


EMPTY = Head(0)


class Record(NamedTuple):
    """One link of a feed's hash chain, such as a classic message or a block of a named log."""

    # The feed's key, such as `@key.ed25519` or `@key.ed25519/name`.
    feed: str
    # It holds the sequences first..last: one for a message, one an entry for a block.
    first: int
    last: int
    # 32-byte hashes. `previous` is None at the start of a feed.
    id: bytes
    previous: bytes | None
    # Exactly what is stored and served.
    body: bytes
    # Its own signature was checked, so a run that is sent may end here.
    sealed: bool = True
    # What the indexes read: the content of a main feed's message, unless it is encrypted.
    content: dict[str, Any] | None = None


class Checked(NamedTuple):
    """The longest good start of a run, and what is wrong with the body after it."""

    records: list[Record]
    error: InvalidMessageError | None = None


def check_follows(record: Record, sequence: int, id: bytes | None) -> None:
    """Raise unless `record` comes right after the head with this sequence and id."""
    if record.first != sequence + 1:
        raise InvalidMessageError(f"expected sequence {sequence + 1}, but got {record.first}")
    if record.previous != id:
        raise InvalidMessageError(f"sequence {record.first} does not name the one before it")


def not_covered(sequence: object) -> str:
    return f"no valid signature covers the block at sequence {sequence}"
