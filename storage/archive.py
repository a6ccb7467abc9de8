"""Archives: NDJSON of messages and blocks, and the logs of other SSB stores. Verifies nothing."""

import codecs
from binascii import a2b_base64
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.storage import canonical, classic, ids, ssb_logs
from ebt_node.storage.formats import format_of
from ebt_node.storage.jsonstream import MAX_RECORD_BYTES, Parsed, scan, too_large
from ebt_node.storage.jsonstream import Unreadable as Unreadable
from ebt_node.storage.logs import LOGS
from ebt_node.storage.streams import Source, as_text, opened


class Found(NamedTuple):
    """A message or a block, with the place in a feed that it claims."""

    line: int
    feed: str
    first: int
    body: bytes
    # The `key` that it was filed under, if any. The caller compares it with the real id.
    claimed_id: bytes | None


def read_archive(
    source: Source, on_progress: Callable[[int], object] | None = None
) -> Iterator[Found | Unreadable]:
    """Every record of a file, in order, in bounded memory. The format is told from the content.

    `on_progress` gets the bytes read so far. Raises InvalidInputError only if the file cannot be
    read at all.
    """
    with opened(source, on_progress) as stream:
        records = ssb_logs.records_of(stream)
        for item in records or scan(as_text(stream), canonical.loads, unwrap_arrays=True):
            yield _found(*item) if isinstance(item, Parsed) else item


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


def archive_line(feed_key: str, body: bytes, received: int) -> bytes:
    """A stored body as a line of NDJSON. Raises InvalidMessageError if it is malformed."""
    record = format_of(feed_key).parse(body)
    if ids.is_log(feed_key):
        block = ids.to_base64(body)
        form = {"feed": feed_key, "sequence": record.first, "block": block, "timestamp": received}
        return canonical.compact(form) + b"\n"
    key = ids.message_id(record.id).encode()
    return b'{"key":"%b","value":%b,"timestamp":%d}\n' % (key, record.body, received)


def _found(line: int, record: Any) -> Found | Unreadable:
    try:
        if not isinstance(record, dict):
            raise _not_a_record()
        if "block" in record:
            return _block(line, record)
        if "value" in record:
            return _message(line, record["value"], record.get("key"))
        return _message(line, record, None)
    except InvalidInputError as error:
        return Unreadable(line, str(error))


def _message(line: int, value: object, key: Any) -> Found:
    place = classic.claimed_place(value)
    if place is None:
        raise _not_a_record()
    claimed_id = None if key is None else ids.message_hash(key) or ids.parse_message_id(key)
    return Found(line, *place, canonical.compact(value), claimed_id)


def _block(line: int, form: dict[str, Any]) -> Found:
    try:
        body = a2b_base64(form["block"], strict_mode=True)
    except (TypeError, ValueError):
        raise InvalidInputError('the "block" is not base64') from None
    block = LOGS.parse(body)
    if (form.get("feed", block.feed), form.get("sequence", block.first)) != (
        block.feed,
        block.first,
    ):
        raise InvalidInputError('the "feed" or "sequence" is not that of the block')
    return Found(line, block.feed, block.first, body, None)


def _not_a_record() -> InvalidInputError:
    return InvalidInputError("not a signed message with an author and a sequence, nor a log block")
