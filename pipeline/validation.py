"""What executors do to each record: verify it with the node's code, and make its row."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import groupby

import pyarrow as pa

from ebt_node.errors import InvalidMessageError
from ebt_node.pipeline.schemas import MESSAGES, TEXT, Row, batches, extended, rows_of, storable
from ebt_node.storage.feeds.indexes import contact_edge
from ebt_node.storage.formats.records import Record
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids

# An UNSEALED block has a bad signature of its own. A descendant may still vouch for it.
VALID, UNSEALED, INVALID = "valid", "unsealed", "invalid"
# The fewest records that are worth a task, and the most that one gets.
TASK_RECORDS = (2_000, 250_000)
CHECKED = extended(MESSAGES, cause=TEXT, verdict=TEXT)

# 1970 to 2261, which every tool that reads the lake can hold.
_MAX_MILLISECONDS = 9_214_646_400_000


def check_records(source: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """From (feed, sequence, body) to CHECKED, in order. Equal neighbours make one row."""
    checked = (_checked(*row) for row, _ in groupby(rows_of(source)))
    return batches(checked, CHECKED, "text", "block")


def message_row(record: Record) -> Row:
    """The columns of MESSAGES."""
    feed, first, last, id, previous, body, sealed, content = record
    author, log = ids.split_key(feed)
    milliseconds = format_of(feed).timestamp(body)
    text, block = (body, None) if log is None else (None, body)
    edge = content and contact_edge(content)
    return (
        feed,
        author,
        log,
        first,
        last,
        ids.message_id(id),
        previous and ids.message_id(previous),
        round(milliseconds * 1000) if 0 <= milliseconds < _MAX_MILLISECONDS else None,
        content and storable(content["type"]),
        *(edge or (None, None)),
        sealed,
        len(body),
        sha256(body).digest(),
        text,
        block,
    )


def _checked(feed: str, sequence: int, body: bytes) -> Row:
    try:
        record = format_of(feed).verify(body)
        if record.feed != feed or record.first != sequence:
            raise InvalidMessageError("it is filed under another feed or sequence than its own")
    except InvalidMessageError as error:
        known = {"feed": feed, "sequence": sequence, "hash": sha256(body).digest()}
        return (*map(known.get, MESSAGES.names), storable(str(error)), INVALID)
    return (*message_row(record), None, VALID if record.sealed else UNSEALED)
