"""The order of `changes`, in which each entry comes once: when it is both held and readable.

A record comes at its arrival number. A private block that arrived before its key comes just after
the grant instead. That depends only on what is stored, so any cursor finds the same order.
"""

import sqlite3
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from ebt_node.storage.feeds import gaps, reading
from ebt_node.storage.feeds.cursors import AFTER_GRANT, END, Position
from ebt_node.storage.feeds.keyring import Granted, Keyring, Opened
from ebt_node.storage.feeds.reading import DamagedRecordError, Stored
from ebt_node.storage.formats import logs
from ebt_node.storage.keys import box, ids

# A page ends after looking at this many records, or at this many that it has to pass over.
PAGE_RECORDS = 500
PAGE_PASSED = 5_000

Place = tuple[int, int]
Wanted = Callable[[str], bool]


class Readable(NamedTuple):
    """A record. The place of each of its items is `(arrival, offset + sequence)`."""

    arrival: int
    offset: int
    stored: Stored
    key: bytes | None = None

    @property
    def place(self) -> Place:
        return self.arrival, self.offset + self.stored.last


class Gap(NamedTuple):
    """The feed's sequences up to `last` were dropped, and would have come here."""

    place: Place
    feed: str
    last: int


class Closed(NamedTuple):
    """A block of a private log that has never been shared with us."""

    place: Place
    log: str


class _Passed(NamedTuple):
    place: Place


class Page(NamedTuple):
    """What comes next, and where to go on from."""

    found: list[Readable | Gap | Closed]
    end: Place
    is_last: bool


def page(db: sqlite3.Connection, keyring: Keyring, start: Position, wanted: Wanted | None) -> Page:
    found: list[Readable | Gap | Closed] = []
    end, size, passed, is_last = start.place, 0, 0, False
    try:
        for step in _steps(db, keyring, start, wanted):
            if step.place <= start.place:
                continue
            end = step.place
            if isinstance(step, _Passed):
                passed += 1
            else:
                found.append(step)
                size += len(step.stored.body) if isinstance(step, Readable) else 0
            if size >= reading.PAGE_BYTES or len(found) >= PAGE_RECORDS or passed >= PAGE_PASSED:
                break
        else:
            end, is_last = max(end, (reading.last_arrival(db), END)), True
    except DamagedRecordError:
        # The good records come first. The next page starts at the damage, and raises.
        if end == start.place:
            raise
    for gap in gaps.between(db, start.arrival - 1, end[0], start.known_gaps):
        if start.place < (gap.arrival, gap.place) <= end and (wanted is None or wanted(gap.feed)):
            found.append(Gap((gap.arrival, gap.place), gap.feed, gap.last))
    return Page(sorted(found, key=lambda step: step.place), end, is_last)


def _steps(
    db: sqlite3.Connection, keyring: Keyring, start: Position, wanted: Wanted | None
) -> Iterator[Readable | Gap | Closed | _Passed]:
    granted_by = cache(partial(keyring.granted_by, db))
    has_logs = cache(partial(_has_logs, db))
    for arrival, feed, stored in _arrivals(db, start.arrival - (start.sequence < END), wanted):
        author = ids.author_of(feed)
        envelope = logs.envelope_of(stored.body) if stored and ids.is_log(feed) else None
        if stored is not None and envelope is None:
            yield Readable(arrival, 0, stored)
        elif stored is not None and envelope is not None:
            if author == keyring.own_id:
                yield Readable(arrival, 0, stored, keyring.cached_key(feed, envelope.epoch))
            else:
                yield _private_block(stored, envelope.epoch, granted_by(author))
        may_be_grant = feed == author != keyring.own_id and (
            stored is None or box.BOXED_END in stored.body
        )
        if may_be_grant and has_logs(author):
            granted = granted_by(author)
            opened = granted.by_arrival.get(arrival)
            if opened is not None and (wanted is None or wanted(opened.log)):
                yield from _opened_blocks(db, arrival, opened, granted, start)
        yield _Passed((arrival, END))


def _arrivals(
    db: sqlite3.Connection, after: int, wanted: Wanted | None
) -> Iterator[tuple[int, str, Stored | None]]:
    """A record of a feed that is not wanted is not read."""
    if wanted is None:
        return ((stored.arrival, stored.feed, stored) for stored in reading.arrivals(db, after))
    query = "SELECT arrival, key FROM records CROSS JOIN feeds ON id = feed WHERE arrival > ?"
    rows = db.execute(f"{query} ORDER BY arrival", (after,))
    return ((at, feed, _record(db, at) if wanted(feed) else None) for at, feed in rows)


def _private_block(stored: Stored, epoch: bytes, granted: Granted) -> Readable | Closed | _Passed:
    key = granted.keys.get((stored.feed, epoch))
    if key is not None and key.arrival < stored.arrival:
        return Readable(stored.arrival, 0, stored, key.secret)
    place = stored.arrival, stored.last
    return _Passed(place) if stored.feed in granted.logs else Closed(place, stored.feed)


def _opened_blocks(
    db: sqlite3.Connection, arrival: int, opened: Opened, granted: Granted, start: Position
) -> Iterator[Readable | Gap | _Passed]:
    """The blocks that were waiting for the grant with this arrival number."""
    log = opened.log
    gap = gaps.of_feed(db, log, start.known_gaps)
    if gap is not None and gap.arrival < arrival and gap.last >= min(opened.epochs.values()):
        yield Gap((arrival, AFTER_GRANT + gap.last), log, gap.last)
    resume = start.sequence - AFTER_GRANT + 1 if start.arrival == arrival else 1
    reached = 0
    for first in sorted(max(first, resume) for first in opened.epochs.values()):
        for stored in reading.in_order(db, log, first) if first > reached else ():
            reached, envelope = stored.last, logs.envelope_of(stored.body)
            # An epoch's blocks are consecutive. That keeps many grants from costing many scans.
            if envelope is None or envelope.epoch not in opened.epochs:
                break
            if stored.arrival < arrival:
                yield Readable(arrival, AFTER_GRANT, stored, granted.key(log, envelope.epoch))
            else:
                yield _Passed((arrival, AFTER_GRANT + stored.last))


def _record(db: sqlite3.Connection, arrival: int) -> Stored:
    return next(reading.arrivals(db, arrival - 1, arrival))


def _has_logs(db: sqlite3.Connection, author: str) -> bool:
    """It spares a node on SSB's main network from trying every private message that it holds."""
    query = "SELECT 1 FROM feeds WHERE key > ?1 || '/' AND key < ?1 || '0'"
    return db.execute(query, (author,)).fetchone() is not None
