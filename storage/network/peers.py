"""What we remember of peers: where to dial them, and what each was last known to hold."""

import json
import sqlite3
import sys
from collections.abc import Iterable, Mapping
from itertools import filterfalse
from typing import NamedTuple

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import forks
from ebt_node.storage.keys import ids

# Anyone can connect under a new key, so only the latest of the peers that we do not dial are kept.
MAX_REMEMBERED_VISITORS = 2_000
# The entries of all their clocks together.
MAX_REMEMBERED_NOTES = 2_000_000
MAX_REMEMBERED_ERRORS = 10_000
MAX_ERROR_CHARACTERS = 300
# An error that repeats is written again only after this long.
REPEAT_SECONDS = 600
_CONFIGURED = "configured_addresses"
# The entries of `{peer: {feed: value}}`, and the same with the rows of their peers and feeds.
_ENTRIES = "json_each(?) AS clock CROSS JOIN json_each(clock.value) AS entry"
_ROWS = (
    "json_each(?) AS clock CROSS JOIN peers ON peers.key = clock.key"
    " CROSS JOIN json_each(clock.value) AS entry CROSS JOIN feeds ON feeds.key = entry.key"
)


class KnownPeer(NamedTuple):
    id: str
    address: str | None
    # Seconds since 1970.
    last_seen: float | None
    last_level: float | None


class SavedClock(NamedTuple):
    """What a peer was last known to hold."""

    clock: dict[str, int]
    # When we last named every feed to this peer, skipping none.
    last_full_clock: float | None
    forked: list[str]
    # Where its copies of logs start, if that is known and is not 1.
    firsts: dict[str, int]


class PeerUpdate(NamedTuple):
    """News of one peer. None in `clock` forgets a feed; None elsewhere leaves what is stored."""

    peer: str
    clock: Mapping[str, int | None]
    seen: float
    level: float | None
    full_clock: float | None
    # Where its copy starts, for those logs of `clock` that it does not hold from 1.
    firsts: Mapping[str, int]


class Tail(NamedTuple):
    """A peer's copy of a log that lacks the start."""

    peer: str
    feed: str
    first: int
    last: int


def known(db: sqlite3.Connection) -> list[KnownPeer]:
    rows = db.execute("SELECT key, address, last_seen, last_level FROM peers ORDER BY id")
    return [KnownPeer(*row) for row in rows]


def last_seen(db: sqlite3.Connection, only: str | None = None) -> dict[str, float]:
    """When each remembered peer, and each member, was last connected."""
    where, values = ("last_seen", []) if only is None else ("last_seen AND key = ?", [only])
    seen: dict[str, float] = {}
    for table in ("members_seen", "peers"):  # The second is the later.
        seen.update(db.execute(f"SELECT key, last_seen FROM {table} WHERE {where}", values))
    return seen


def note_seen(db: sqlite3.Connection, peers: list[str], at: float) -> None:
    query = "UPDATE peers SET last_seen = ? WHERE key IN (SELECT value FROM json_each(?))"
    db.execute(query, (at, json.dumps(peers)))


def address_of(db: sqlite3.Connection, peer: str) -> str | None:
    """Several have `;` between them, as in any SSB address."""
    row = db.execute("SELECT address FROM peers WHERE key = ?", (peer,)).fetchone()
    return row[0] if row else None


def configured(db: sqlite3.Connection) -> dict[str, str]:
    """The addresses that are dialled on the word of config.toml, each with its peer."""
    return dict(json.loads(meta.get(db, _CONFIGURED) or "{}"))


def set_configured(db: sqlite3.Connection, addresses: Mapping[str, str]) -> None:
    meta.put(db, _CONFIGURED, json.dumps(addresses))


def set_address(db: sqlite3.Connection, peer: str, address: str | None) -> None:
    db.execute(
        "INSERT INTO peers (key, address) VALUES (?, ?)"
        " ON CONFLICT (key) DO UPDATE SET address = excluded.address",
        (peer, address),
    )


def saved_clock(db: sqlite3.Connection, peer: str) -> SavedClock:
    row = db.execute("SELECT id, last_full_clock FROM peers WHERE key = ?", (peer,)).fetchone()
    peer_row, last_full_clock = row or (None, None)
    rows = db.execute(
        "SELECT key, peer_clocks.sequence FROM peer_clocks JOIN feeds ON id = feed WHERE peer = ?",
        (peer_row,),
    )
    clock = {sys.intern(feed): sequence for feed, sequence in rows}
    tails = db.execute(
        "SELECT key, tail.first FROM peer_clocks AS clock CROSS JOIN peer_tails AS tail"
        " USING (feed, peer) CROSS JOIN feeds ON id = feed WHERE peer = ? AND tail.first > 1",
        (peer_row,),
    )
    firsts = {sys.intern(log): first for log, first in tails}
    return SavedClock(clock, last_full_clock, forks.forked_at(db, peer), firsts)


def forget_clock(db: sqlite3.Connection, peer: str) -> None:
    """For a key that several nodes use in turn, as an invite's is."""
    db.execute("DELETE FROM peer_clocks WHERE peer = (SELECT id FROM peers WHERE key = ?)", (peer,))


def forget_declines(db: sqlite3.Connection, peer: str) -> None:
    of_peer = "peer = (SELECT id FROM peers WHERE key = ?)"
    db.execute(f"DELETE FROM peer_clocks WHERE {of_peer} AND sequence < 0", (peer,))


def holders(db: sqlite3.Connection, feed: str) -> dict[str, int]:
    """The sequence that each peer was last known to hold of a feed; -1 if it declined it."""
    query = (
        "SELECT peers.key, sequence FROM peers CROSS JOIN peer_clocks ON peer = peers.id"
        " WHERE feed = (SELECT id FROM feeds WHERE key = ?)"
    )
    return dict(db.execute(query, (feed,)))


def holders_of(db: sqlite3.Connection, feed: str, sequence: int) -> dict[str, int]:
    """As `holders`, for the peers whose copy included this sequence when they last spoke of it."""
    copies = ranges_held(db, feed).items()
    return {peer: last for peer, (first, last) in copies if first <= sequence <= last}


def ranges_held(db: sqlite3.Connection, feed: str) -> dict[str, tuple[int, int]]:
    """The first and the last sequence of each peer's copy, when it last spoke of it."""
    query = (
        "SELECT peers.key, first FROM peer_tails JOIN peers ON peers.id = peer"
        " WHERE feed = (SELECT id FROM feeds WHERE key = ?)"
    )
    firsts = dict(db.execute(query, (feed,)))
    # Where the start is not known, only the last entry is sure.
    return {peer: (firsts.get(peer, 1) or last, last) for peer, last in holders(db, feed).items()}


def tails_out_of_reach(db: sqlite3.Connection) -> list[Tail]:
    """The copies that start too late to go on from ours, of the logs that have no window here."""
    rows = db.execute(
        "SELECT peers.key, feeds.key, tail.first, clock.sequence FROM peer_tails AS tail"
        " CROSS JOIN feeds ON feeds.id = tail.feed"
        " CROSS JOIN peer_clocks AS clock ON (clock.peer, clock.feed) = (tail.peer, tail.feed)"
        " CROSS JOIN peers ON peers.id = tail.peer"
        " WHERE NOT keep AND clock.sequence > 0 AND tail.first > feeds.sequence + 1"
    )
    return [Tail(*row) for row in rows]


def note_error(db: sqlite3.Connection, peer: str, feed: str | None, error: str, at: float) -> None:
    """With no feed, the error is the connection's."""
    row = peer, feed or "", error[:MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
    same = "SELECT 1 FROM peer_errors WHERE peer = ? AND feed = ? AND error = ? AND at > ?"
    if db.execute(same, (*row, at - REPEAT_SECONDS)).fetchone() is None:
        added = db.execute("INSERT OR REPLACE INTO peer_errors VALUES (?, ?, ?, ?)", (*row, at))
        oldest = (added.lastrowid or 0) - MAX_REMEMBERED_ERRORS
        db.execute("DELETE FROM peer_errors WHERE rowid <= ?", (oldest,))


def last_errors(db: sqlite3.Connection, feed: str) -> dict[str, tuple[str, float]]:
    """Each peer's last error that bears on this feed, and its time."""
    query = "SELECT peer, error, at FROM peer_errors WHERE feed IN (?, '') ORDER BY feed != '', at"
    return {peer: (error, at) for peer, error, at in db.execute(query, (feed,))}


def record(db: sqlite3.Connection, updates: list[PeerUpdate]) -> None:
    """At most one update for each peer.

    All go into each statement at once, as JSON. A statement for each row would wait for the GIL
    as many times, and a busy node's commits would wait behind it.
    """
    db.execute(
        "INSERT INTO peers (key, last_seen, last_level, last_full_clock)"
        " SELECT key, json_extract(value, '$[0]'), json_extract(value, '$[1]'),"
        " json_extract(value, '$[2]') FROM json_each(?) WHERE true"
        " ON CONFLICT (key) DO UPDATE SET last_seen = excluded.last_seen,"
        " last_level = coalesce(excluded.last_level, last_level),"
        " last_full_clock = coalesce(excluded.last_full_clock, last_full_clock)",
        [json.dumps({one.peer: [one.seen, one.level, one.full_clock] for one in updates})],
    )
    clocks = [json.dumps({one.peer: one.clock for one in updates})]
    firsts = [json.dumps({one.peer: one.firsts for one in updates})]
    # A feed with no row is one of which we hold nothing. A peer that is ahead is never skipped,
    # so its claim need not be kept.
    add_feeds = f"INSERT OR IGNORE INTO feeds (key) SELECT entry.key FROM {_ENTRIES}"
    db.execute(f"{add_feeds} WHERE entry.value <= 0", clocks)
    db.execute(add_feeds, firsts)
    db.execute(
        f"DELETE FROM peer_clocks WHERE (peer, feed) IN (SELECT peers.id, feeds.id FROM {_ROWS}"
        " WHERE entry.value IS NULL)",
        clocks,
    )
    db.execute(
        f"INSERT OR REPLACE INTO peer_clocks SELECT peers.id, feeds.id, entry.value FROM {_ROWS}"
        " WHERE entry.value IS NOT NULL",
        clocks,
    )
    db.execute(
        f"DELETE FROM peer_tails WHERE (feed, peer) IN (SELECT feeds.id, peers.id FROM {_ROWS})",
        [json.dumps({one.peer: dict.fromkeys(_logs_in(one.clock)) for one in updates})],
    )
    db.execute(
        f"INSERT OR REPLACE INTO peer_tails SELECT feeds.id, peers.id, entry.value FROM {_ROWS}",
        firsts,
    )


def forget_old_visitors(db: sqlite3.Connection) -> None:
    """Apply the limits on what is remembered. It counts every clock, so call it seldom.

    Of a member, the time of its last visit stays. The list of members bounds those rows.
    """
    stale = db.execute(
        "SELECT id FROM peers WHERE address IS NULL ORDER BY last_seen DESC LIMIT -1 OFFSET ?",
        (MAX_REMEMBERED_VISITORS,),
    ).fetchall()
    db.execute(
        "INSERT OR REPLACE INTO members_seen SELECT peers.key, last_seen FROM json_each(?) AS stale"
        " CROSS JOIN peers ON peers.id = stale.value CROSS JOIN member_lists"
        " CROSS JOIN feeds AS list ON list.key = member_lists.feed WHERE last_seen AND ("
        " list.key = peers.key"
        " OR EXISTS (SELECT 1 FROM contacts WHERE author = list.id AND contact = peers.key)"
        " OR EXISTS (SELECT 1 FROM private_contacts WHERE contact = peers.key))",
        [json.dumps([row for (row,) in stale])],
    )
    db.executemany("DELETE FROM peer_clocks WHERE peer = ?", stale)
    db.executemany("DELETE FROM peer_tails WHERE peer = ?", stale)
    db.executemany("DELETE FROM peers WHERE id = ?", stale)
    _trim_clocks(db)


def _trim_clocks(db: sqlite3.Connection) -> None:
    """Forget the clocks of the visitors seen longest ago. Each then hears every note again."""
    excess = db.execute("SELECT count(*) FROM peer_clocks").fetchone()[0] - MAX_REMEMBERED_NOTES
    if excess <= 0:
        return
    excess -= db.execute(
        "SELECT count(*) FROM peer_clocks"
        " WHERE peer IN (SELECT id FROM peers WHERE address IS NOT NULL)"
    ).fetchone()[0]
    visitors = db.execute("SELECT id FROM peers WHERE address IS NULL ORDER BY last_seen")
    for visitor in visitors.fetchall():
        if excess <= 0:
            break
        excess -= db.execute("DELETE FROM peer_clocks WHERE peer = ?", visitor).rowcount


def _logs_in(feeds: Iterable[str]) -> Iterable[str]:
    return filterfalse(ids.is_main_feed, feeds)
