"""Signs inside the transaction, on the head that it finds there, so no race can fork a feed."""

import sqlite3
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from ebt_node.errors import InvalidInputError, PublishRefusedError
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import kept_members, reading, sealing, writing
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.formats import classic
from ebt_node.storage.keys import box
from ebt_node.storage.keys.identity import Identity


class Signed(NamedTuple):
    outcomes: list[Appended]
    # Each record's body and time of storage, in the order of the contents given.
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
    done = [] if expect is None else _already_published(db, identity, contents, expect)
    sequence, previous, records = head.sequence, head.id or None, []
    if expect is not None and len(done) < len(contents) and expect + len(done) != sequence + 1:
        raise PublishRefusedError(
            f"expected to publish at sequence {expect + len(done)}, but the next is {sequence + 1};"
            " read your feed to see what is there"
        )
    timestamp = _last_timestamp(db, identity.id, head.sequence)
    for position, content in enumerate(contents[len(done) :], start=len(done) + 1):
        # Clients sort by timestamp, so each is above the last, even if the clock steps back.
        sequence, timestamp = sequence + 1, max(now_ms, timestamp + 1)
        try:
            signable = sealing.sealed(identity.id, content)
            record = classic.create(identity, previous, sequence, signable, timestamp)
        except InvalidInputError as error:
            raise (
                error if len(contents) == 1 else type(error)(f"item {position}: {error}")
            ) from None
        records.append(record)
        previous = record.id
    kept_members.on_signed(db, identity.id, contents[len(done) :])
    outcomes = [writing.append(db, records, now_ms)] if records else []
    return Signed(outcomes, done + [(record.body, now_ms) for record in records])


def _last_timestamp(db: sqlite3.Connection, feed: str, sequence: int) -> int:
    stored = next(reading.in_order(db, feed, sequence), None)
    timestamp = canonical.loads(stored.body)["timestamp"] if stored else 0
    # Another program may have signed a number that a whole millisecond cannot follow.
    return int(timestamp) if timestamp < canonical.MAX_SAFE_INTEGER // 2 else 0


def _already_published(
    db: sqlite3.Connection, identity: Identity, contents: Sequence[object], expect: int
) -> list[tuple[bytes, int]]:
    done = []
    held = islice(reading.in_order(db, identity.id, expect), len(contents))
    for stored, content in zip(held, contents, strict=False):
        signed = canonical.loads(stored.body)["content"]
        if isinstance(content, dict):  # Its ciphertext differs each time.
            signed = box.unseal(identity, signed) or signed
        if canonical.compact(signed) != canonical.compact(sealing.addressed(identity.id, content)):
            break
        done.append((stored.body, stored.received))
    return done
