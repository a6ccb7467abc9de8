"""Signs inside the transaction, on the head that it finds there, so no race can fork a feed."""

import sqlite3
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from ebt_node.errors import InvalidInputError, PublishRefusedError
from ebt_node.storage import canonical, classic, ids, logs, reading, statements, writing
from ebt_node.storage.identity import Identity
from ebt_node.storage.writing import Appended


class Signed(NamedTuple):
    outcomes: list[Appended]
    # Each message's body and time of storage, in the order of the contents given.
    bodies: Sequence[tuple[bytes, int]] = ()


def publish(
    db: sqlite3.Connection,
    identity: Identity,
    contents: Sequence[object],
    now_ms: int,
    expect: int | None = None,
) -> Signed:
    """All or none. With `expect`, contents that are already at that place are not signed again."""
    head = reading.head(db, identity.id)
    done = [] if expect is None else _already_published(db, identity.id, contents, expect)
    sequence, previous, records = head.sequence, head.id or None, []
    if expect is not None and len(done) < len(contents) and expect + len(done) != sequence + 1:
        raise PublishRefusedError(
            f"expected to publish at sequence {expect + len(done)}, but the next is {sequence + 1};"
            " read your feed to see what is there"
        )
    for position, content in enumerate(contents[len(done) :], start=len(done) + 1):
        sequence += 1
        try:
            record = classic.create(identity, previous, sequence, content, now_ms)
        except InvalidInputError as error:
            raise (
                error if len(contents) == 1 else type(error)(f"item {position}: {error}")
            ) from None
        records.append(record)
        previous = record.id
    outcomes = [writing.append(db, records, now_ms)] if records else []
    return Signed(outcomes, done + [(record.body, now_ms) for record in records])


def append(
    db: sqlite3.Connection, identity: Identity, name: str, values: Sequence[object], now_ms: int
) -> Signed:
    """One block. A log's first also announces it on the main feed, in the same commit."""
    key = ids.log_key(identity.id, name)
    head = reading.head(db, key)
    block = logs.create_block(identity, name, head.id or None, head.sequence + 1, values, now_ms)
    outcomes = []
    if head.sequence == 0 and not statements.is_announced(db, key):
        announcement = {"type": statements.LOG_ANNOUNCEMENT, "name": name}
        outcomes = publish(db, identity, [announcement], now_ms).outcomes
    return Signed([*outcomes, writing.append(db, [block], now_ms)])


def _already_published(
    db: sqlite3.Connection, feed: str, contents: Sequence[object], expect: int
) -> list[tuple[bytes, int]]:
    done = []
    held = islice(reading.in_order(db, feed, expect), len(contents))
    for stored, content in zip(held, contents, strict=False):
        if canonical.compact(canonical.loads(stored.body)["content"]) != canonical.compact(content):
            break
        done.append((stored.body, stored.received))
    return done
