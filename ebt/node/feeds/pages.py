"""Some consecutive records of one feed, each with the key that it takes to read it."""

import sqlite3
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ebt_node.node.feeds.recent import RecentRun
from ebt_node.storage.feeds import reading
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.formats import logs, registry
from ebt_node.storage.formats.messages import Entry, Message
from ebt_node.storage.keys import ids

MAX_RECORDS = 500

Query = Callable[[sqlite3.Connection, str, int, int], list[reading.Stored]]


class Open(NamedTuple):
    """A record that is public, or whose key we have."""

    body: bytes
    received: int
    key: bytes | None


class Closed(NamedTuple):
    """A private block whose key we lack."""

    first: int
    last: int


class Page(NamedTuple):
    """The records, and for another's log, how its author's grants to us stood."""

    records: list[Open | Closed]
    # The lowest sequence in the records.
    first: int
    is_reader: bool = True
    keys_granted: int = 0
    main_length: int = 0


def of_store(
    db: sqlite3.Connection,
    keyring: Keyring,
    query: Query,
    feed: str,
    start: int,
    count: int,
    *,
    wants_grants: bool = False,
) -> Page:
    """Grants are looked for only if a record is private, or with `wants_grants`."""
    found, author = query(db, feed, start, min(count, MAX_RECORDS)), ids.author_of(feed)
    page = Page([], min((stored.first for stored in found), default=start))
    envelopes = [logs.envelope_of(one.body) if ids.is_log(feed) else None for one in found]
    key_of: Callable[[str, bytes], bytes | None] = keyring.cached_key
    if (wants_grants or any(envelopes)) and author != keyring.own_id:
        granted = keyring.granted_by(db, author)
        # Another thread may add keys. So they are counted before they are used, and none is missed.
        main_length, key_of = granted.read_to[0], granted.key
        page = Page([], page.first, feed in granted.logs, len(granted.keys), main_length)
    for stored, envelope in zip(found, envelopes, strict=True):
        key = key_of(feed, envelope.epoch) if envelope else None
        if envelope is None or key is not None:
            page.records.append(Open(stored.body, stored.received, key))
        else:
            page.records.append(Closed(stored.first, stored.last))
    return page


def of_run(keyring: Keyring, feed: str, run: RecentRun) -> Page | None:
    """None if it takes a key that has not been read from the store yet."""
    records: list[Open | Closed] = []
    for body in run.span.bodies:
        envelope, key = logs.envelope_of(body) if ids.is_log(feed) else None, None
        if envelope is not None and (key := keyring.cached_key(feed, envelope.epoch)) is None:
            return None
        records.append(Open(body, run.received, key))
    return Page(records, run.span.first)


def items(
    feed: str,
    body: bytes,
    received: int,
    key: bytes | None,
    *,
    reverse: bool = False,
    start: int = 1,
) -> Iterator[Message | Entry]:
    """A block's entries before `start` are not even decoded."""
    if not ids.is_log(feed):
        return registry.decode(feed, body, received, reverse=reverse)
    return logs.entries(body, key, reverse=reverse, start=start)
