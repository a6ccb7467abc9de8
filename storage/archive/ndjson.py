"""Archives: NDJSON of messages and blocks, and the logs of other SSB stores. Verifies nothing."""

import codecs
from binascii import a2b_base64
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
from ebt_node.storage.files.streams import DamagedFileError, Source, as_text, name_of, opened
from ebt_node.storage.formats import classic
from ebt_node.storage.formats.logs import LOGS
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids

# A file that starts with this many bad records is not an archive, and may be endless.
MAX_BAD_AT_START = 1000

# What ssb-db adds to a message that it has decrypted.
_UNSIGNED_FIELDS = ("meta", "cyphertext", "private", "unbox")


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
            return _message(line, _as_signed(record["value"], record), record.get("key"))
        return _message(line, _as_signed(record, record), None)
    except InvalidInputError as error:
        return Unreadable(line, str(error))


def _as_signed(value: object, record: dict[str, Any]) -> object:
    """A dump made with `private: true` holds the decrypted content, and the signed one aside."""
    if not isinstance(value, dict) or (
        "meta" not in record and value.keys().isdisjoint(_UNSIGNED_FIELDS)
    ):
        return value
    signed = {name: item for name, item in value.items() if name not in _UNSIGNED_FIELDS}
    match record | value:
        case (
            {"meta": {"original": {"content": content}}}
            | {"meta": {"originalContent": content}}
            | {"cyphertext": content}
        ):
            return signed | {"content": content}
        case {"private": True} | {"meta": {"private": True}}:
            if not isinstance(value.get("content"), str):
                raise InvalidInputError(
                    "it was decrypted, and its signed text is gone; dump with `private: false`"
                )
    return signed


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
