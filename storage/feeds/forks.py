"""Proofs that an author signed two histories. Anyone can check one, with no other data."""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgpack

from ebt_node.errors import InvalidMessageError
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats.records import Head, Record
from ebt_node.storage.formats.registry import format_of, is_registered
from ebt_node.storage.keys import ids

# A peer may have moved to our branch, so it is asked again after this long.
RECHECK_SECONDS = 24 * 3600
# Anyone can replay a fork under a new key, so only the latest forked peers are kept.
MAX_FORKED_PEERS = 10_000
_NOW = "CAST(strftime('%s', 'now') AS INTEGER)"


class Proof(NamedTuple):
    """Two short runs of one feed whose first records cannot lie on the same chain.

    Each run ends on a sealed record, so it is valid by itself.
    """

    feed: str
    # The histories differ here. If `exact`, they agree on everything before it.
    sequence: int
    exact: bool
    ours: list[bytes]
    theirs: list[bytes]


def conflict(ours: Record, theirs: Record) -> tuple[int, bool] | None:
    """Where two records of one feed contradict each other, and whether that is the very split."""
    if ours.id == theirs.id:
        return None
    if ours.previous == theirs.previous:
        return min(ours.first, theirs.first), True
    earlier, later = sorted((ours, theirs), key=lambda record: record.first)
    if later.first <= earlier.last:
        return later.first, False
    if later.first == earlier.last + 1 and later.previous != earlier.id:
        return earlier.first, False
    return None


def prove(feed: str, ours: list[bytes], theirs: list[bytes]) -> Proof:
    """Check two runs from scratch: the author signed both, and they conflict."""
    one, other = (format_of(feed).check(feed, bodies) for bodies in (ours, theirs))
    if error := one.error or other.error:
        raise InvalidMessageError(f"the proof does not hold: {error}")
    found = one.records and other.records and conflict(one.records[0], other.records[0])
    if not found:
        raise InvalidMessageError("the proof does not hold: its two sides can share one history")
    return Proof(feed, *found, ours, theirs)


def with_damaged_proof(db: sqlite3.Connection) -> list[str]:
    """The feeds whose stored proof is damaged. One in an unknown format cannot be judged."""
    damaged = []
    for feed, sequence, exact, runs in db.execute("SELECT feed, sequence, exact, proof FROM forks"):
        if ids.is_feed_key(feed) and not is_registered(feed):
            continue
        try:
            if prove(feed, *msgpack.unpackb(runs))[1:3] != (sequence, exact):
                damaged.append(feed)
        except (ValueError, TypeError, AttributeError, msgpack.UnpackException):
            damaged.append(feed)
    return damaged


def find(db: sqlite3.Connection, records: Sequence[Record], held_to: int) -> Proof | None:
    """Compare checked records with the feed that we hold up to `held_to`."""
    feed = records[0].feed
    for position, theirs in enumerate(records):
        if theirs.first > held_to + 1:
            break
        stored = next(reading.in_order(db, feed, min(theirs.first, held_to)), None)
        if stored is None:
            break
        if found := conflict(format_of(feed).parse(stored.body), theirs):
            held = reading.in_order(db, feed, stored.last)
            return Proof(feed, *found, _up_to_a_seal(held), _up_to_a_seal(records[position:]))
    return None


def against_head(records: Sequence[Record], head: Head) -> int | None:
    """The position of the first record that cannot share a chain with this head, if any."""
    for position, record in enumerate(records if head.sequence else ()):
        covers = record.first <= head.sequence <= record.last
        if covers and (record.last, record.id) != (head.sequence, head.id):
            return position
        if record.first == head.sequence + 1 and record.previous != head.id:
            return position
    return None


def keep(db: sqlite3.Connection, proof: Proof, peer: str | None) -> None:
    """Store the proof unless a better one is held, and note the peer as on the other branch."""
    db.execute(
        "INSERT INTO forks VALUES (?, ?, ?, ?) ON CONFLICT (feed) DO UPDATE"
        " SET sequence = excluded.sequence, exact = excluded.exact, proof = excluded.proof"
        " WHERE (excluded.sequence, NOT excluded.exact) < (sequence, NOT exact)",
        (proof.feed, proof.sequence, proof.exact, msgpack.packb([proof.ours, proof.theirs])),
    )
    note_peer(db, peer, proof.feed)


def note_peer(db: sqlite3.Connection, peer: str | None, feed: str) -> None:
    """The peer, if there is one, is on the other branch."""
    if peer is not None:
        db.execute(f"INSERT OR REPLACE INTO forked_peers VALUES (?, ?, {_NOW})", (peer, feed))
        db.execute(
            "DELETE FROM forked_peers WHERE (peer, feed) IN (SELECT peer, feed FROM forked_peers"
            " ORDER BY since LIMIT max(0, (SELECT count(*) FROM forked_peers) - ?))",
            (MAX_FORKED_PEERS,),
        )


def proofs(db: sqlite3.Connection) -> list[Proof]:
    rows = db.execute("SELECT feed, sequence, exact, proof FROM forks ORDER BY feed")
    return [Proof(feed, at, bool(exact), *msgpack.unpackb(runs)) for feed, at, exact, runs in rows]


def count(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT count(*) FROM forks").fetchone()[0])


def forked_at(db: sqlite3.Connection, peer: str) -> list[str]:
    """The feeds of which this peer holds the other branch."""
    query = f"SELECT feed FROM forked_peers WHERE peer = ? AND abs({_NOW} - since) < ?"
    return [feed for (feed,) in db.execute(query, (peer, RECHECK_SECONDS))]


def on_other_branch(db: sqlite3.Connection, feed: str) -> list[str]:
    return [peer for (peer,) in db.execute("SELECT peer FROM forked_peers WHERE feed = ?", (feed,))]


def splits(db: sqlite3.Connection) -> dict[str, int]:
    """The sequence at which each forked feed is known to differ."""
    return dict(db.execute("SELECT feed, sequence FROM forks"))


def clear_forked_peers(db: sqlite3.Connection, feed: str, peer: str | None = None) -> None:
    """This peer, or any, may be asked for the feed again."""
    db.execute("DELETE FROM forked_peers WHERE feed = ? AND peer = coalesce(?, peer)", (feed, peer))


def discard(db: sqlite3.Connection, feed: str) -> None:
    db.execute("DELETE FROM forks WHERE feed = ?", (feed,))
    clear_forked_peers(db, feed)


def _up_to_a_seal(records: Iterable[Record | reading.Stored]) -> list[bytes]:
    bodies = []
    for record in records:
        bodies.append(record.body)
        if record.sealed:
            break
    return bodies
