"""What `logs` shows."""

import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from ebt_node.storage.feeds import readers, reading, receipts, retention
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.retention import Rule
from ebt_node.storage.formats import logs
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity


@dataclass(frozen=True, slots=True)
class LogInfo:
    """One named log."""

    author: str
    log: str
    private: bool
    # Whether this node can read its latest entry.
    readable: bool
    # The sequences held. With none, `first` is one above `last`.
    first: int
    last: int
    bytes: int
    # For an own log: whom it is shared with, and how far each reader has signed for it.
    readers: list[str] = field(default_factory=list)
    receipts: dict[str, int] = field(default_factory=dict)
    # For an own log: the rule by which it is trimmed, if it has one.
    rule: Rule | None = None


def list_logs(
    db: sqlite3.Connection, identity: Identity, keyring: Keyring, author: str | None
) -> list[LogInfo]:
    """The own ones first. An own log with readers or a rule is listed before its first entry."""
    shared = readers.everyone(db, identity) if author in (None, identity.id) else {}
    rows = db.execute(
        "SELECT key, first, sequence, bytes FROM feeds WHERE sequence > 0 AND key > ? AND key < ?",
        (f"{author}/", f"{author}0") if author else ("", "~"),
    )
    held = {log: (1, 0, 0) for log, feeds in shared.items() if feeds}
    rules = retention.rules(db) if author in (None, identity.id) else {}
    held |= dict.fromkeys(rules, (1, 0, 0))
    held |= {key: extent for key, *extent in rows if ids.is_log(key)}
    announcements = cache(readers.announcements)
    found = []
    for log in sorted(held, key=lambda log: (not log.startswith(identity.id), log)):
        private, readable = access_to(db, keyring, log, announcements)
        its_readers = sorted(shared.get(log, ())) if private else []
        feed, name = ids.split_key(log)
        signed = {reader: entries[-1] for reader, entries in receipts.counted(db, log).items()}
        own = its_readers, signed, rules.get(log)
        found.append(LogInfo(feed, name or "", private, readable, *held[log], *own))
    return found


def access_to(
    db: sqlite3.Connection,
    keyring: Keyring,
    log: str,
    announcements: Callable[..., dict[str, readers.Announcement]] = readers.announcements,
) -> tuple[bool, bool]:
    """Whether the log is private, and whether we can read it."""
    if (last := reading.head_record(db, log)) is not None:
        return logs.envelope_of(last.body) is not None, not keyring.is_head_closed(db, log)
    announced = announcements(db, ids.author_of(log)).get(log)
    private = announced is None or announced.epoch is not None
    return private, not private or keyring.can_read(db, log)
