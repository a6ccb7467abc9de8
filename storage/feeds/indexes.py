"""What main feeds say about contacts, names, logs, blobs and pubs.

It is indexed in the commit that stores the messages, and can be rebuilt from them.
"""

import re
import sqlite3
import sys
from binascii import a2b_base64
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ebt_node.errors import InvalidInputError
from ebt_node.storage.feeds import receipts, signed_trims
from ebt_node.storage.feeds.signed_trims import SignedTrim
from ebt_node.storage.formats import trims
from ebt_node.storage.formats.records import Record
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids

# Edges of the follow graph, with the values that SSB gives them.
FOLLOW, BLOCK, UNFOLLOW = 1, -1, -2
LOG_ANNOUNCEMENT = "ebt-node/log"
RECEIPT_ASK = "ebt-node/ask"
MAX_NAME_CHARACTERS = 100
MAX_HOST_CHARACTERS = 253

# Matched anywhere in a message, since clients put blob ids in fields of their own and in Markdown.
_BLOB_ID = re.compile(rb"&([A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=)\.sha256")
_TABLES = (
    "contacts",
    "announced_logs",
    "names",
    "named_blobs",
    "named_pubs",
    "receipt_asks",
    "signed_trims",
)
_OF_FEED = "WHERE author = (SELECT id FROM feeds WHERE key = ?)"


@dataclass(slots=True)
class Indexed:
    """What the indexes take from some messages of one author. A later message wins."""

    edges: dict[str, int] = field(default_factory=dict)
    # The keys of the logs that it announces.
    logs: list[str] = field(default_factory=list)
    # What is stored of these changes as blocks arrive, so no check compares them.
    trims: list[SignedTrim] = field(default_factory=list, compare=False, kw_only=True)
    # They were signed just now, and are all grants or revocations, so none is a private contact.
    only_about_keys: bool = field(default=False, compare=False, kw_only=True)
    name: str | None = None
    # The hashes of the blobs that it names, as an ordered set.
    blobs: dict[bytes, None] = field(default_factory=dict)
    # The host and port of each pub.
    pubs: dict[str, tuple[str, int]] = field(default_factory=dict)
    # For a log and a reader: whether the author asks it for receipts.
    asks: dict[tuple[str, str], bool] = field(default_factory=dict)


class NamedPub(NamedTuple):
    id: str
    host: str
    port: int
    # The feed whose `pub` message gave this address.
    author: str


def read(records: Sequence[Record], earlier: Indexed | None = None) -> Indexed:
    """What these records of a main feed say. With `earlier`, it is added to that."""
    found = earlier or Indexed()
    readable = []
    for record in records:
        content = record.content
        if content is None:
            continue
        readable.append(record.body)
        kind = content.get("type")
        if kind == "contact":
            if edge := contact_edge(content):
                found.edges[edge[0]] = edge[1]
        elif kind == "about" and content.get("about") == record.feed:
            if isinstance(name := content.get("name"), str):
                # A lone surrogate is valid in a message, but not in SQLite.
                found.name = name[:MAX_NAME_CHARACTERS].encode(errors="replace").decode()
        elif kind == LOG_ANNOUNCEMENT and isinstance(name := content.get("name"), str):
            with suppress(InvalidInputError):
                found.logs.append(sys.intern(ids.log_key(record.feed, name)))
        elif kind == RECEIPT_ASK:
            found.asks.update(_asks_in(record.feed, content))
        elif kind == trims.TYPE and (trim := trims.read(record.feed, content)):
            found.trims.append(SignedTrim(trim, format_of(record.feed).timestamp(record.body)))
        elif kind == "pub" and (pub := _pub_in(content)):
            found.pubs[pub[0]] = pub[1:]
    found.blobs.update(dict.fromkeys(blobs_in(b"".join(readable))))
    return found


def blobs_in(text: bytes) -> Iterator[bytes]:
    """The hash of each blob id in it."""
    return map(a2b_base64, _BLOB_ID.findall(text))


def contact_edge(content: Mapping[str, Any]) -> tuple[str, int] | None:
    """The contact and the edge that a message's content sets, if it is a contact message."""
    contact = content.get("contact")
    if content.get("type") != "contact" or not ids.is_feed_id(contact):
        return None
    if _is_truthy(content.get("blocking")) or _is_truthy(content.get("flagged")):
        return sys.intern(str(contact)), BLOCK
    return sys.intern(str(contact)), FOLLOW if content.get("following") is True else UNFOLLOW


def update(db: sqlite3.Connection, author: int, records: Sequence[Record]) -> Indexed:
    """Index a main feed's new records. `author` is its row in `feeds`."""
    new = read(records)
    if new.edges:
        rows = [(author, contact, edge) for contact, edge in new.edges.items()]
        db.executemany("INSERT OR REPLACE INTO contacts VALUES (?, ?, ?)", rows)
    for log in new.logs:
        name = ids.split_key(log)[1]
        db.execute("INSERT OR IGNORE INTO announced_logs VALUES (?, ?)", (author, name))
    signed_trims.index(db, author, new.trims)
    if new.name is not None:
        db.execute("INSERT OR REPLACE INTO names VALUES (?, ?)", (author, new.name))
    if new.blobs:
        blobs = [(author, digest) for digest in new.blobs]
        db.executemany("INSERT OR IGNORE INTO named_blobs VALUES (?, ?)", blobs)
    for pub, place in new.pubs.items():
        db.execute("INSERT OR REPLACE INTO named_pubs VALUES (?, ?, ?, ?)", (author, pub, *place))
    if new.asks:
        asks = [(author, ids.split_key(log)[1], who, on) for (log, who), on in new.asks.items()]
        db.executemany("INSERT OR REPLACE INTO receipt_asks VALUES (?, ?, ?, ?)", asks)
        receipts.discard(db, [pair for pair, asked in new.asks.items() if not asked])
    return new


def clear(db: sqlite3.Connection, author: int) -> None:
    for table in _TABLES:
        db.execute(f"DELETE FROM {table} WHERE author = ?", (author,))


def stored(db: sqlite3.Connection, feed: str) -> Indexed:
    """All that the indexes hold of one feed."""
    (name,) = db.execute(f"SELECT name FROM names {_OF_FEED}", (feed,)).fetchone() or (None,)
    blobs = dict.fromkeys(blobs_named_by(db, [feed]))
    pubs, asks = pubs_named_by(db, feed), asks_of(db, feed)
    return Indexed(edges_of(db, feed), logs_of(db, feed), name, blobs, pubs, asks)


def edges_of(db: sqlite3.Connection, author: str) -> dict[str, int]:
    return dict(db.execute(f"SELECT contact, edge FROM contacts {_OF_FEED}", (author,)))


def edge(db: sqlite3.Connection, author: str, contact: str) -> int | None:
    query = f"SELECT edge FROM contacts {_OF_FEED} AND contact = ?"
    row = db.execute(query, (author, contact)).fetchone()
    return row[0] if row else None


def announced_logs(db: sqlite3.Connection) -> list[str]:
    rows = db.execute("SELECT key || '/' || name FROM announced_logs JOIN feeds ON id = author")
    return [sys.intern(log) for (log,) in rows]


def logs_of(db: sqlite3.Connection, author: str) -> list[str]:
    """The keys of the logs that one author has announced, sorted."""
    rows = db.execute(f"SELECT name FROM announced_logs {_OF_FEED}", (author,))
    return sorted(f"{author}/{name}" for (name,) in rows)


def empty_logs_of(db: sqlite3.Connection, author: str) -> list[str]:
    """The logs that one author has announced, and that have not begun here."""
    begun = "SELECT 1 FROM feeds WHERE key = ? || '/' || name AND sequence > 0"
    query = f"SELECT name FROM announced_logs {_OF_FEED} AND NOT EXISTS ({begun})"
    return [f"{author}/{name}" for (name,) in db.execute(query, (author, author))]


def is_announced(db: sqlite3.Connection, log: str) -> bool:
    query = f"SELECT 1 FROM announced_logs {_OF_FEED} AND name = ?"
    return db.execute(query, ids.split_key(log)).fetchone() is not None


def asks_of(db: sqlite3.Connection, author: str | None = None) -> dict[tuple[str, str], bool]:
    """As `Indexed.asks`, for one author or for all."""
    query = "SELECT key || '/' || name, reader, asked FROM receipt_asks JOIN feeds ON id = author"
    rows = db.execute(f"{query} WHERE key = ?", (author,)) if author else db.execute(query)
    return {(sys.intern(log), sys.intern(reader)): bool(asked) for log, reader, asked in rows}


def asked(db: sqlite3.Connection, log: str) -> list[str]:
    """The readers that a log's author asks for receipts."""
    query = f"SELECT reader FROM receipt_asks {_OF_FEED} AND name = ? AND asked"
    return [reader for (reader,) in db.execute(query, ids.split_key(log))]


def is_asked(db: sqlite3.Connection, log: str, reader: str) -> bool:
    query = f"SELECT 1 FROM receipt_asks {_OF_FEED} AND name = ? AND reader = ? AND asked"
    return db.execute(query, (*ids.split_key(log), reader)).fetchone() is not None


def was_ever_asked(db: sqlite3.Connection, log: str, reader: str) -> bool:
    query = f"SELECT 1 FROM receipt_asks {_OF_FEED} AND name = ? AND reader = ?"
    return db.execute(query, (*ids.split_key(log), reader)).fetchone() is not None


def names(db: sqlite3.Connection) -> dict[str, str]:
    """The name that each feed gives itself. It is the author's text: escape it to show it."""
    return dict(db.execute("SELECT key, name FROM names JOIN feeds ON id = author"))


def blobs_named_by(db: sqlite3.Connection, feeds: Iterable[str]) -> Iterator[bytes]:
    """A blob that several feeds name comes several times."""
    query = f"SELECT hash FROM named_blobs {_OF_FEED}"
    for feed in feeds:
        yield from (digest for (digest,) in db.execute(query, (feed,)))


def is_blob_named(db: sqlite3.Connection, digest: bytes) -> bool:
    query = "SELECT 1 FROM named_blobs WHERE hash = ?"
    return db.execute(query, (digest,)).fetchone() is not None


def pubs(db: sqlite3.Connection) -> list[NamedPub]:
    """The latest address that each feed has given for each pub."""
    query = "SELECT pub, host, port, key FROM named_pubs JOIN feeds ON id = author"
    return [NamedPub(*row) for row in db.execute(query)]


def pubs_named_by(db: sqlite3.Connection, feed: str) -> dict[str, tuple[str, int]]:
    rows = db.execute(f"SELECT pub, host, port FROM named_pubs {_OF_FEED}", (feed,))
    return {pub: (host, port) for pub, host, port in rows}


def _asks_in(author: str, content: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], bool]]:
    match content:
        case {"name": str(name), "readers": dict(readers)}:
            with suppress(InvalidInputError):
                log = sys.intern(ids.log_key(author, name))
                for reader, asked in readers.items():
                    if ids.is_feed_id(reader) and isinstance(asked, bool):
                        yield (log, sys.intern(reader)), asked


def _pub_in(content: Mapping[str, Any]) -> tuple[str, str, int] | None:
    match content:
        case {"address": {"key": key, "host": str(host), "port": int(port)}}:
            is_host = 0 < len(host) <= MAX_HOST_CHARACTERS and host.isascii()
            if ids.is_feed_id(key) and is_host and 0 < port < 1 << 16:
                return key, host, port
    return None


def _is_truthy(value: object) -> bool:
    """As in JavaScript, where an empty list or object is true."""
    return isinstance(value, list | dict) or bool(value)
