"""What executors do to each record: verify it with the node's code, and make its row."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import chain

import pyarrow as pa

from ebt_node.errors import InvalidMessageError
from ebt_node.pipeline.schemas import (
    MESSAGES,
    TEXT,
    Row,
    batches,
    claimed_time,
    extended,
    in_turns,
    rows_of,
    storable,
)
from ebt_node.storage.feeds.indexes import contact_edge
from ebt_node.storage.formats.records import Record
from ebt_node.storage.formats.registry import check_runs, format_of
from ebt_node.storage.keys import ids

# An UNSEALED block has a bad signature of its own. A descendant may still vouch for it.
VALID, UNSEALED, INVALID = "valid", "unsealed", "invalid"
# The fewest records that are worth a task, and the most that one gets.
TASK_RECORDS = (2_000, 250_000)
CHECKED = extended(MESSAGES, cause=TEXT, verdict=TEXT)


def check_records(source: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """From (feed, sequence, body) to CHECKED, in order."""
    turns = in_turns(rows_of(source), lambda row: len(row[2]))
    return batches(chain.from_iterable(map(_check_some, turns)), CHECKED, "text", "block")


def message_row(record: Record) -> Row:
    """The columns of MESSAGES."""
    feed, first, last, id, previous, body, sealed, content = record
    author, log = ids.split_key(feed)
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
        claimed_time(format_of(feed).timestamp(body)),
        content and storable(content["type"]),
        *(edge or (None, None)),
        sealed,
        len(body),
        sha256(body).digest(),
        text,
        block,
    )


def _check_some(rows: Sequence[Row]) -> list[Row]:
    runs = check_runs([(feed, [body]) for feed, _, body in rows])
    return [_checked(row, run.records) for row, run in zip(rows, runs, strict=True)]


def _checked(row: Row, verified: Sequence[Record]) -> Row:
    feed, sequence, body = row
    try:
        # If it failed, this gives the cause, or a block that a descendant may vouch for.
        record = verified[0] if verified else format_of(feed).verify(body)
        if record.feed != feed or record.first != sequence:
            raise InvalidMessageError("it is filed under another feed or sequence than its own")
        if record.body != body:  # Its hash would not show it to be a copy of another.
            raise InvalidMessageError("it is not in the compact form in which messages are stored")
    except InvalidMessageError as error:
        known = {"feed": feed, "sequence": sequence, "hash": sha256(body).digest()}
        return (*map(known.get, MESSAGES.names), storable(str(error)), INVALID)
    return (*message_row(record), None, VALID if record.sealed else UNSEALED)
