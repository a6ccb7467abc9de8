"""Archives: NDJSON of messages and blocks, and the logs of other SSB stores. Verifies nothing."""

import codecs
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.storage.archive import ssb_logs
from ebt_node.storage.encoding import canonical
from ebt_node.storage.encoding.json_stream import (
    MAX_RECORD_BYTES,
    Parsed,
    rest_of_file,
    scan,
    too_large,
)
from ebt_node.storage.encoding.json_stream import Unreadable as Unreadable
from ebt_node.storage.feeds.reading import Stored
from ebt_node.storage.files.streams import DamagedFileError, Source, as_text, name_of, opened
from ebt_node.storage.formats import registry
from ebt_node.storage.formats.feed_format import block_line

# A file that starts with this many bad records is not an archive, and may be endless.
MAX_BAD_AT_START = 1000


class Found(NamedTuple):
    """A message or a block, with the place in a feed that it claims."""

    line: int
    feed: str
    first: int
    body: bytes
    # The `key` that it was filed under, if any. The caller compares it with the real id.
    claimed_id: bytes | None


def read_archive(
    source: Source, skipped: ssb_logs.Skipped | None = None
) -> Generator[Found | Unreadable, None, None]:
    """Every record of a file, in order, in bounded memory. The format is told from the content.

    Raises InvalidInputError if the file cannot be read at all, or is not an archive.
    """
    bad: list[Unreadable] = []
    with closing(read_records(source, skipped)) as records:
        for record in records:
            if isinstance(record, Found):
                yield from bad
                yield record
                yield from records
                return
            bad.append(record)
            if len(bad) == MAX_BAD_AT_START:
                break
    if len(bad) == MAX_BAD_AT_START or any(record.uncounted for record in bad[-1:]):
        raise InvalidInputError(
            f"{name_of(source)} does not start like an archive"
            f" (line {bad[0].line}: {bad[0].cause}); check the path"
        )
    yield from bad


def read_records(
    source: Source, skipped: ssb_logs.Skipped | None = None
) -> Generator[Found | Unreadable, None, None]:
    """As `read_archive`, of a file or a piece of one that is known to be an archive."""
    line = 0
    try:
        with opened(source) as file, as_text(file) as text:
            logged = ssb_logs.records_of(file, skipped or ssb_logs.Skipped())
            for item in logged or scan(text, canonical.loads, unwrap_arrays=True):
                line = item.line
                yield _found(*item) if isinstance(item, Parsed) else item
    except DamagedFileError as error:
        yield rest_of_file(line + 1, error.cause)


def parse_line(line: bytes, number: int = 0) -> Found | Unreadable | None:
    """Read one line of UTF-8 NDJSON by itself. None if it is blank, or an array's bracket."""
    text = line.removeprefix(codecs.BOM_UTF8).strip().removesuffix(b",")
    if text in (b"", b"[", b"]"):
        return None
    try:
        if len(text) > MAX_RECORD_BYTES:
            raise too_large()
        return _found(number, canonical.loads(text))
    except InvalidInputError as error:
        return Unreadable(number, str(error))


def archive_line(feed: str, body: bytes, received: int) -> bytes:
    """A record as a line of NDJSON. Raises InvalidMessageError if it is malformed."""
    feed_format = registry.format_of(feed)
    return feed_format.to_archive(feed_format.parse(body), received)


def stored_line(stored: Stored) -> bytes:
    """As `archive_line`, also for a format that is not registered, so that no export loses it."""
    if registry.is_registered(stored.feed):
        return archive_line(stored.feed, stored.body, stored.received)
    return block_line(stored.feed, stored.first, stored.body, stored.received)


def _found(line: int, value: Any) -> Found | Unreadable:
    try:
        archived = registry.from_archive(value) if isinstance(value, dict) else None
    except InvalidInputError as error:
        return Unreadable(line, str(error))
    if archived is None:
        cause = "not a signed message with an author and a sequence, nor a log block"
        return Unreadable(line, cause)
    return Found(line, *archived)
