"""The seam between feed formats and the rest of the node."""

from abc import abstractmethod
from binascii import a2b_base64
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ebt_node.errors import InvalidInputError, InvalidMessageError
from ebt_node.storage.encoding import canonical
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.formats.records import Checked, Record, check_follows
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.ids import FeedKey


class Archived(NamedTuple):
    """What a line of an archive holds, and where it claims to belong. Nothing is verified."""

    feed: str
    first: int
    body: bytes
    # The id that the line gives the record, if it gives one.
    claimed_id: bytes | None = None


class FeedFormat(Protocol):
    """How one kind of feed is recognised, verified, decoded and written as JSON.

    A format subclasses this, writes the four abstract methods, and is given to
    `registry.register`. The other methods suit any binary format that signs each record.
    Every method may be called on any thread.
    """

    # How many bytes of records one later signature can vouch for. 0: each needs its own.
    seal_window: int = 0

    @abstractmethod
    def owns(self, key: FeedKey) -> bool:
        """Whether the feed with this key has this format."""

    @abstractmethod
    def parse(self, body: bytes) -> Record:
        """Read one record without checking any signature. Raises InvalidMessageError."""

    @abstractmethod
    def verify(self, body: bytes) -> Record:
        """As `parse`, and raise too if the signature is bad.

        With a `seal_window`, such a record is returned with `sealed` false instead.
        """

    @abstractmethod
    def decode(self, body: bytes, received: int, reverse: bool) -> Iterator[Message | Entry]:
        """What readers get from a stored record: one item for each sequence that it holds."""

    def timestamp(self, body: bytes) -> float:
        """The time that a stored record claims, in milliseconds since 1970."""
        return next(self.decode(body, 0, False)).timestamp

    def is_signed(self, body: bytes) -> bool:
        """Whether a record is well formed and its own signature verifies."""
        try:
            return self.verify(body).sealed
        except InvalidMessageError:
            return False

    def check(self, feed: str, bodies: Sequence[bytes]) -> Checked:
        """Verify consecutive records of `feed`, wherever in it they start. Never raises.

        Each record returned follows the one before. Whether the first follows what is held is
        for the store to say.
        """
        records: list[Record] = []
        try:
            for record in map(self.verify, bodies):
                if record.feed != feed:
                    raise InvalidMessageError("a record belongs to another feed")
                if records:
                    check_follows(record, records[-1].last, records[-1].id)
                records.append(record)
        except InvalidMessageError as error:
            return Checked(records, error)
        return Checked(records)

    def check_runs(self, runs: Iterable[tuple[str, Sequence[bytes]]]) -> list[Checked]:
        """`check` for each (feed, bodies). A format may verify all their signatures at once."""
        return [self.check(feed, bodies) for feed, bodies in runs]

    def to_archive(self, record: Record, received: int) -> bytes:
        """A line of NDJSON."""
        return block_line(record.feed, record.first, record.body, received)

    def from_archive(self, line: dict[str, Any]) -> Archived | None:
        """None if the line is another format's. Raises InvalidInputError if it is malformed."""
        if "block" not in line:
            return None
        feed = line.get("feed")
        if (key := ids.parse_tagged_key(feed)) and not self.owns(key):
            return None
        record = self.parse(block_in(line))
        if line.get("sequence", record.first) != record.first or (
            feed != record.feed and "feed" in line
        ):
            raise InvalidInputError('the "feed" or "sequence" is not that of the block')
        return Archived(record.feed, record.first, record.body)

    def to_proof(self, bodies: Sequence[bytes]) -> dict[str, Any]:
        """One side of a fork proof, as JSON."""
        first = self.parse(bodies[0]).first
        return {"sequence": first, "blocks": list(map(ids.to_base64, bodies))}

    def from_proof(self, side: Any) -> list[bytes]:
        """The inverse of `to_proof`. Raises LookupError, TypeError or ValueError on bad input."""
        bodies = [a2b_base64(block, strict_mode=True) for block in side["blocks"]]
        if "sequence" in side and side["sequence"] != self.parse(bodies[0]).first:
            raise ValueError("the sequence is not that of the first block")
        return bodies


def block_line(feed: str, first: int, body: bytes, received: int) -> bytes:
    """The line of an archive that holds a binary record."""
    line = {"feed": feed, "sequence": first, "block": ids.to_base64(body), "timestamp": received}
    return canonical.compact(line) + b"\n"


def block_in(line: dict[str, Any]) -> bytes:
    try:
        return a2b_base64(line["block"], strict_mode=True)
    except (TypeError, ValueError):
        raise InvalidInputError('the "block" is not base64') from None
