"""A list of members that stays in force while the messages that made it are missing.

A repair, a restore or `forget` shortens a feed. If the node takes its members from that feed, its
follows, unfollows and blocks hold until it is as long again, so that the list never goes backwards.
"""

import sqlite3
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import indexes, private_contacts, reading
from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW
from ebt_node.storage.formats.records import MAX_SEQUENCE

_RECORD = "FROM records WHERE feed = (SELECT id FROM feeds WHERE key = ?) AND sequence = ?"


class KeptList(NamedTuple):
    """What a feed said of each contact when it had `until` messages."""

    edges: dict[str, int]
    until: int
    # For the own feed, only the message with this id will do: one signed by force ends nothing.
    id_prefix: int | None


def watch(db: sqlite3.Connection, feed: str) -> None:
    """From now on keep this feed's list whenever it is shortened, with or without the setting."""
    db.execute("INSERT OR IGNORE INTO member_lists VALUES (?, 0, NULL)", (feed,))


def watched(db: sqlite3.Connection) -> list[str]:
    return [feed for (feed,) in db.execute("SELECT feed FROM member_lists")]


def load(db: sqlite3.Connection, feed: str) -> KeptList | None:
    """None unless a kept list is in force."""
    if (end := _end(db, feed)) is None:
        return None
    edges = dict(db.execute("SELECT contact, edge FROM kept_members WHERE feed = ?", (feed,)))
    return KeptList(edges, *end)


def latest(db: sqlite3.Connection, feed: str) -> KeptList:
    """The kept list if it is in force, or else the present one."""
    if (kept := load(db, feed)) is not None:
        return kept
    until, edges, id_prefix = reading.head(db, feed).sequence, indexes.edges_of(db, feed), None
    if type(until) is not int or not 0 < until <= MAX_SEQUENCE:
        return KeptList({}, 0, None)
    if feed == meta.owner(db):
        (id_prefix,) = db.execute(f"SELECT id_prefix {_RECORD}", (feed, until)).fetchone() or [None]
        for contact, edge in private_contacts.indexed(db).items():
            said = edge, edges.get(contact)
            edges[contact] = BLOCK if BLOCK in said else FOLLOW if FOLLOW in said else edge
    return KeptList(edges, until, id_prefix)


def before_shortening(db: sqlite3.Connection, feed: str) -> None:
    if feed in watched(db):
        put(db, feed, latest(db, feed))


def put(db: sqlite3.Connection, feed: str, kept: KeptList) -> None:
    row = feed, kept.until, kept.id_prefix
    db.execute("INSERT OR REPLACE INTO member_lists VALUES (?, ?, ?)", row)
    db.execute("DELETE FROM kept_members WHERE feed = ?", (feed,))
    _set_edges(db, feed, kept.edges)


def on_signed(db: sqlite3.Connection, author: str, contents: Iterable[object]) -> None:
    """What is signed here is newer than any kept list, though the feed is short."""
    said = (indexes.contact_edge(one) for one in contents if isinstance(one, dict))
    if (edges := dict(filter(None, said))) and _end(db, author) is not None:
        _set_edges(db, author, edges)


def _set_edges(db: sqlite3.Connection, feed: str, edges: Mapping[str, int]) -> None:
    rows = ((feed, contact, edge) for contact, edge in edges.items())
    db.executemany("INSERT OR REPLACE INTO kept_members VALUES (?, ?, ?)", rows)


def _end(db: sqlite3.Connection, feed: str) -> tuple[int, int | None] | None:
    """The message that the kept list waits for. None if there is no list, or that has come."""
    query = "SELECT until, id_prefix FROM member_lists WHERE feed = ? AND until > 0"
    if (end := db.execute(query, (feed,)).fetchone()) is None:
        return None
    until, id_prefix = end
    found = db.execute(f"SELECT id_prefix {_RECORD}", (feed, until)).fetchone()
    return None if found and id_prefix in (None, found[0]) else (until, id_prefix)
