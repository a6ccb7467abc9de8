"""The feed formats that this process knows, and which of them a feed has."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NoReturn

from ebt_node import pasted
from ebt_node.errors import InvalidMessageError
from ebt_node.storage.formats.classic import CLASSIC
from ebt_node.storage.formats.feed_format import Archived, FeedFormat, block_in
from ebt_node.storage.formats.logs import LOGS
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.formats.records import MAX_SEQUENCE, Checked
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.ids import FeedKey

_formats: list[FeedFormat] = [CLASSIC, LOGS]


class _Unregistered(FeedFormat):
    """Stands in for a format that this process lacks, and refuses every record."""

    def __init__(self, feed: str) -> None:
        self._feed = feed

    def owns(self, key: FeedKey) -> bool:
        return False

    def parse(self, body: bytes) -> NoReturn:
        raise _unknown_format(self._feed)

    def verify(self, body: bytes) -> NoReturn:
        raise _unknown_format(self._feed)

    def decode(self, body: bytes, received: int, reverse: bool) -> NoReturn:
        raise _unknown_format(self._feed)

    def to_proof(self, bodies: Sequence[bytes]) -> dict[str, Any]:
        return {"blocks": list(map(ids.to_base64, bodies))}

    def from_proof(self, side: Any) -> list[bytes]:
        return super().from_proof({"blocks": side["blocks"]})


def register(feed_format: FeedFormat) -> None:
    """Add a format, before any node opens. If two own a key, the earlier one keeps it."""
    _formats.append(feed_format)
    format_of.cache_clear()


@lru_cache(maxsize=4096)
def format_of(feed: str) -> FeedFormat:
    """If no registered format owns the key, this is one that refuses every record."""
    key = ids.parse_key(feed)
    owners = (known for known in _formats if key is not None and known.owns(key))
    return next(owners, None) or _Unregistered(feed)


def is_registered(feed: str) -> bool:
    return type(format_of(feed)) is not _Unregistered


def parse_feed_key(text: str) -> str:
    """A feed id, or the key of a feed in an added format, as a person pasted it."""
    key = pasted.unwrap(text) if isinstance(text, str) else text
    if ids.parse_tagged_key(key) is None:
        return ids.parse_feed_id(text)
    if not is_registered(key):
        raise _unknown_format(key)
    return key


def check_runs(runs: Sequence[tuple[str, Sequence[bytes]]]) -> list[Checked]:
    """`FeedFormat.check` for each (feed, bodies). Each format gets all its runs in one call."""
    formats = [format_of(feed) for feed, _ in runs]
    if len(set(formats)) == 1:
        return formats[0].check_runs(runs)
    grouped: dict[FeedFormat, list[tuple[str, Sequence[bytes]]]] = {}
    for feed_format, run in zip(formats, runs, strict=True):
        grouped.setdefault(feed_format, []).append(run)
    checked = {each: iter(each.check_runs(its_runs)) for each, its_runs in grouped.items()}
    return [next(checked[feed_format]) for feed_format in formats]


def decode(
    feed: str, body: bytes, received: int, *, reverse: bool = False
) -> Iterator[Message | Entry]:
    """What a stored record holds. One in a format that is not registered holds nothing."""
    feed_format = format_of(feed)
    if type(feed_format) is _Unregistered:
        return iter(())
    return feed_format.decode(body, received, reverse)


def from_archive(line: dict[str, Any]) -> Archived | None:
    """None if the line holds no record. Raises InvalidInputError if that is malformed."""
    for feed_format in _formats:
        if archived := feed_format.from_archive(line):
            return archived
    # A record of an unknown format is still a record: the file is an archive, and worth keeping.
    match line:
        case {"feed": str(feed), "sequence": int(first), "block": _} if 0 < first <= MAX_SEQUENCE:
            return Archived(feed, int(first), block_in(line))
    return None


def feed_of(body: bytes) -> str | None:
    """The feed that a record says it belongs to, if any format can read it."""
    for feed_format in _formats:
        with suppress(InvalidMessageError):
            return feed_format.parse(body).feed
    return None


def _unknown_format(feed: str) -> InvalidMessageError:
    return InvalidMessageError(
        f"{feed} has a feed format that this program lacks; use one that registers it"
    )
