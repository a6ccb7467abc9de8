"""The follows and blocks that the own feed makes in messages encrypted to itself.

Only the key can read them, so their index is brought up to date apart from the commit that stores
the messages. A reader decrypts what lies beyond the index.
"""

import sqlite3
from collections.abc import Iterable, Iterator

from ebt_node.storage.db import meta
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import indexes, reading
from ebt_node.storage.keys import box
from ebt_node.storage.keys.identity import Identity

_INDEXED_TO = "private_contacts_indexed_to"


def edges(db: sqlite3.Connection, identity: Identity) -> dict[str, int]:
    """The edge that the last private contact message sets, for each contact."""
    return indexed(db) | read_feed(db, identity, indexed_to(db))


def edge(db: sqlite3.Connection, identity: Identity, contact: str) -> int | None:
    """As `edges`, for one contact."""
    row = db.execute("SELECT edge FROM private_contacts WHERE contact = ?", (contact,)).fetchone()
    return read_feed(db, identity, indexed_to(db)).get(contact, row and row[0])


def indexed(db: sqlite3.Connection) -> dict[str, int]:
    """As `edges`, by the index alone."""
    return dict(db.execute("SELECT contact, edge FROM private_contacts"))


def read_feed(db: sqlite3.Connection, identity: Identity, after: int = 0) -> dict[str, int]:
    """As `edges`, from the messages after this sequence alone."""
    return read(identity, reading.bodies_with(db, identity.id, box.BOXED_END, after))


def read(identity: Identity, bodies: Iterable[bytes]) -> dict[str, int]:
    """As `edges`, from these messages of the own feed."""
    return dict(filter(None, map(indexes.contact_edge, contents(identity, bodies))))


def contents(identity: Identity, bodies: Iterable[bytes]) -> Iterator[dict[str, object]]:
    """The decrypted content of each message that has one for this key."""
    for body in bodies:
        content = box.unseal(identity, canonical.loads(body)["content"])
        if isinstance(content, dict):
            yield content


def indexed_to(db: sqlite3.Connection) -> int:
    return meta.number(db, _INDEXED_TO)


def catch_up(db: sqlite3.Connection, identity: Identity) -> None:
    found = read_feed(db, identity, indexed_to(db))
    db.executemany("INSERT OR REPLACE INTO private_contacts VALUES (?, ?)", found.items())
    pass_over(db, identity)


def pass_over(db: sqlite3.Connection, identity: Identity) -> None:
    """All that has been signed since `catch_up` is known to be no contact message."""
    meta.put(db, _INDEXED_TO, reading.head(db, identity.id).sequence)


def blocked(db: sqlite3.Connection) -> list[str]:
    """By the index alone, for a caller that has no key."""
    query = "SELECT contact FROM private_contacts WHERE edge = ?"
    return [contact for (contact,) in db.execute(query, (indexes.BLOCK,))]


def reset(db: sqlite3.Connection) -> None:
    """Empty the index. The next start builds it again."""
    db.execute("DELETE FROM private_contacts")
    meta.delete(db, _INDEXED_TO)
