"""The blobs and pubs that main feeds name, indexed in the commit that stores the messages."""

import re
import sqlite3
from binascii import a2b_base64
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ebt_node.storage.formats.records import Record
from ebt_node.storage.keys import ids

MAX_HOST_CHARACTERS = 253

# Anywhere in a message, since clients put blob ids in fields of their own and in Markdown.
_BLOB_ID = re.compile(rb"&([A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=)\.sha256")


class NamedPub(NamedTuple):
    id: str
    host: str
    port: int
    # The feed whose `pub` message gave this address.
    author: str


class Mentions(NamedTuple):
    blobs: dict[bytes, None]
    # The latest host and port of each pub.
    pubs: dict[str, tuple[str, int]]


def index(db: sqlite3.Connection, author: int, records: Sequence[Record]) -> list[bytes]:
    """Index one feed's new records, and return the hashes of the blobs that they name."""
    found = read(records, Mentions({}, {}))
    if found.blobs:
        rows = [(author, digest) for digest in found.blobs]
        db.executemany("INSERT OR IGNORE INTO named_blobs VALUES (?, ?)", rows)
    for pub, place in found.pubs.items():
        db.execute("INSERT OR REPLACE INTO named_pubs VALUES (?, ?, ?, ?)", (author, pub, *place))
    return list(found.blobs)


def read(records: Sequence[Record], found: Mentions) -> Mentions:
    """Add what the records name to `found`."""
    text = b"".join([record.body for record in records if record.content is not None])
    found.blobs.update(dict.fromkeys(map(a2b_base64, _BLOB_ID.findall(text))))
    if b'"pub"' in text:
        for record in records:
            if record.content is not None and (pub := _pub_in(record.content)):
                found.pubs[pub[0]] = pub[1:]
    return found


def stored(db: sqlite3.Connection, feed: str) -> Mentions:
    """All that the indexes hold of one feed."""
    return Mentions(dict.fromkeys(blobs_named_by(db, [feed])), stored_pubs(db, feed))


def stored_pubs(db: sqlite3.Connection, feed: str) -> dict[str, tuple[str, int]]:
    query = "SELECT pub, host, port FROM named_pubs JOIN feeds ON id = author WHERE key = ?"
    return {pub: (host, port) for pub, host, port in db.execute(query, (feed,))}


def blobs_named_by(db: sqlite3.Connection, feeds: Iterable[str]) -> Iterable[bytes]:
    """Lazy. A blob that several feeds name comes several times."""
    query = "SELECT hash FROM named_blobs WHERE author = (SELECT id FROM feeds WHERE key = ?)"
    for feed in feeds:
        yield from (digest for (digest,) in db.execute(query, (feed,)))


def pubs(db: sqlite3.Connection) -> list[NamedPub]:
    """The latest address that each feed has given for each pub."""
    query = "SELECT pub, host, port, key FROM named_pubs JOIN feeds ON id = author"
    return [NamedPub(*row) for row in db.execute(query)]


def _pub_in(content: Mapping[str, Any]) -> tuple[str, str, int] | None:
    match content:
        case {"type": "pub", "address": {"key": key, "host": str(host), "port": int(port)}}:
            is_host = 0 < len(host) <= MAX_HOST_CHARACTERS and host.isascii()
            if ids.is_feed_id(key) and is_host and 0 < port < 1 << 16:
                return key, host, port
    return None
