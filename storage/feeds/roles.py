"""Whether this node holds a log to read it, or only to carry it for others."""

import sqlite3
from enum import Enum, auto

from ebt_node.storage.db import meta
from ebt_node.storage.feeds import indexes, reading, receipts
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.formats import logs
from ebt_node.storage.keys import ids


class Role(Enum):
    # It wrote the log, has a key to it, is relied on for it, or asked for a public one by name.
    READER = auto()
    # The log is private, and was never shared with it.
    CARRIER = auto()
    # The log is public, and only a pattern chose it.
    EITHER = auto()


def is_relied_on(db: sqlite3.Connection, log: str) -> bool:
    """Whether this node has been asked for a receipt, and so may hold the only copy.

    An ask counts even once it is withdrawn, since a thief can withdraw it.
    """
    own_id = meta.owner(db) or ""
    return bool(receipts.promised(db, log)) or indexes.was_ever_asked(db, log, own_id)


def role(db: sqlite3.Connection, keyring: Keyring, log: str) -> Role:
    if not ids.is_log(log) or is_relied_on(db, log) or keyring.can_read(db, log):
        return Role.READER
    last = reading.head_record(db, log)
    if last is not None and logs.envelope_of(last.body) is not None:
        return Role.CARRIER
    if db.execute("SELECT 1 FROM feeds WHERE key = ? AND requested", (log,)).fetchone():
        return Role.READER
    return Role.CARRIER if last is None else Role.EITHER
