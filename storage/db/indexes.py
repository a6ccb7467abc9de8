"""What main feeds say about contacts, names and logs, indexed in the commit that stores them."""

import sqlite3
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ebt_node.errors import InvalidInputError
from ebt_node.storage.db import mentions
from ebt_node.storage.formats.records import Record
from ebt_node.storage.keys import ids

# Edges of the follow graph, with the values that SSB gives them.
FOLLOW, BLOCK, UNFOLLOW = 1, -1, -2
LOG_ANNOUNCEMENT = "ebt-node/log"
MAX_NAME_CHARACTERS = 100


@dataclass(slots=True)
class Statements:
    """What a run of one author's messages changed."""

    edges: dict[str, int] = field(default_factory=dict)
    logs: list[str] = field(default_factory=list)
    name: str | None = None
    blobs: list[bytes] = field(default_factory=list)


def contact_edge(content: Mapping[str, Any]) -> tuple[str, int] | None:
    """The contact and the edge that a message's content sets, if it is a contact message."""
    contact = content.get("contact")
    if content.get("type") != "contact" or not ids.is_feed_id(contact):
        return None
    if _is_truthy(content.get("blocking")) or _is_truthy(content.get("flagged")):
        return sys.intern(str(contact)), BLOCK
    return sys.intern(str(contact)), FOLLOW if content.get("following") is True else UNFOLLOW


def index(db: sqlite3.Connection, author: int, records: Sequence[Record]) -> Statements:
    """Index one feed's new records. `author` is its row in `feeds`."""
    said = read(records, Statements())
    said.blobs = mentions.index(db, author, records)
    if said.edges:
        rows = [(author, contact, edge) for contact, edge in said.edges.items()]
        db.executemany("INSERT OR REPLACE INTO contacts VALUES (?, ?, ?)", rows)
    for log in said.logs:
        name = ids.split_key(log)[1]
        db.execute("INSERT OR IGNORE INTO announced_logs VALUES (?, ?)", (author, name))
    if said.name is not None:
        db.execute("INSERT OR REPLACE INTO names VALUES (?, ?)", (author, said.name))
    return said


def clear(db: sqlite3.Connection, author: int) -> None:
    for table in ("contacts", "announced_logs", "names", "named_blobs", "named_pubs"):
        db.execute(f"DELETE FROM {table} WHERE author = ?", (author,))


def edges(db: sqlite3.Connection) -> dict[str, dict[str, int]]:
    graph: dict[str, dict[str, int]] = {}
    rows = db.execute("SELECT key, contact, edge FROM contacts JOIN feeds ON id = author")
    for author, contact, edge in rows:
        graph.setdefault(sys.intern(author), {})[sys.intern(contact)] = edge
    return graph


def edge(db: sqlite3.Connection, author: str, contact: str) -> int | None:
    query = "SELECT edge FROM contacts JOIN feeds ON id = author WHERE key = ? AND contact = ?"
    row = db.execute(query, (author, contact)).fetchone()
    return row[0] if row else None


def announced_logs(db: sqlite3.Connection) -> list[str]:
    rows = db.execute("SELECT key || '/' || name FROM announced_logs JOIN feeds ON id = author")
    return [sys.intern(log) for (log,) in rows]


def is_announced(db: sqlite3.Connection, log: str) -> bool:
    query = "SELECT 1 FROM announced_logs JOIN feeds ON id = author WHERE key = ? AND name = ?"
    return db.execute(query, ids.split_key(log)).fetchone() is not None


def names(db: sqlite3.Connection) -> dict[str, str]:
    """The name that each feed gives itself. It is the author's text: escape it to show it."""
    return dict(db.execute("SELECT key, name FROM names JOIN feeds ON id = author"))


def stored(db: sqlite3.Connection, feed: str) -> Statements:
    """All that the indexes hold of one feed, with its logs in order."""
    of_feed = "WHERE author = (SELECT id FROM feeds WHERE key = ?)"
    contacts = dict(db.execute(f"SELECT contact, edge FROM contacts {of_feed}", (feed,)))
    logs = db.execute(f"SELECT name FROM announced_logs {of_feed}", (feed,)).fetchall()
    (name,) = db.execute(f"SELECT name FROM names {of_feed}", (feed,)).fetchone() or (None,)
    return Statements(contacts, sorted(f"{feed}/{log}" for (log,) in logs), name)


def read(records: Iterable[Record], said: Statements) -> Statements:
    """Add what the records say to `said`."""
    for record in records:
        content = record.content
        if content is None:
            continue
        kind = content.get("type")
        if kind == "contact":
            if edge := contact_edge(content):
                said.edges[edge[0]] = edge[1]
        elif kind == "about" and content.get("about") == record.feed:
            if isinstance(name := content.get("name"), str):
                # A lone surrogate is valid in a message, but not in SQLite.
                said.name = name[:MAX_NAME_CHARACTERS].encode(errors="replace").decode()
        elif kind == LOG_ANNOUNCEMENT and isinstance(name := content.get("name"), str):
            try:
                said.logs.append(sys.intern(ids.log_key(record.feed, name)))
            except InvalidInputError:
                continue
    return said


def _is_truthy(value: object) -> bool:
    """As in JavaScript, where an empty list or object is true."""
    return isinstance(value, list | dict) or bool(value)
