"""What every feed format has in common. The store and the replicator know nothing more."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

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


EMPTY = Head(0)


class Record(NamedTuple):
    """One authenticated link of a feed's chain: a classic message, or a block of a named log."""

    # `@key.ed25519` for a main feed, and `@key.ed25519/name` for a named log.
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
    # A classic message's content, if it is not encrypted, so that indexes need no second parse.
    content: dict[str, Any] | None = None


class Checked(NamedTuple):
    """The longest good start of a run, and what is wrong with the body after it."""

    records: list[Record]
    error: InvalidMessageError | None = None


class FeedFormat(Protocol):
    def check(self, feed: str, bodies: Sequence[bytes]) -> Checked:
        """Authenticate consecutive bodies of `feed`, wherever in the feed they start.

        Each record returned follows the one before. Whether the first follows what is held is
        for the store to say. Never raises on bad input, and may run on any thread.
        """

    def parse(self, body: bytes) -> Record:
        """Read one body without checking any signature. Raises InvalidMessageError."""

    def is_signed(self, body: bytes) -> bool:
        """Whether one body is well formed and its own signature verifies."""
