"""Which own logs are private, who reads them, and which epochs they have had.

The own main feed says all that, so a node that is restored from its secret finds it again. These
tables are an index of that feed, which whoever is about to sign brings up to date first.
"""

import sqlite3
from binascii import a2b_base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ebt_node.storage.db import meta
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import indexes, reading
from ebt_node.storage.formats import grants
from ebt_node.storage.formats.grants import Grant, Revocation
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import Identity

_INDEXED_TO = "readers_indexed_to"
# A message that says anything of readers has one of these in its body.
_SIGNS = (box.BOXED_END, b'"contact"', indexes.LOG_ANNOUNCEMENT.encode())


class OwnLog(NamedTuple):
    """What the own main feed says of one log."""

    # None until its first append.
    private: bool | None
    # The epoch to write in. It was begun by this store, and its readers have not changed unseen.
    epoch: bytes | None


class Announcement(NamedTuple):
    """A log has begun. A private one names its first epoch."""

    log: str
    epoch: bytes | None

    def content(self) -> dict[str, Any]:
        content = {"type": indexes.LOG_ANNOUNCEMENT, "name": ids.split_key(self.log)[1]}
        return content | ({"epoch": ids.to_base64(self.epoch)} if self.epoch else {})


class _Blocked(NamedTuple):
    reader: str


def own_log(db: sqlite3.Connection, log: str) -> OwnLog | None:
    """None if the log has been neither announced nor shared."""
    row = db.execute("SELECT private, epoch FROM own_logs WHERE log = ?", (log,)).fetchone()
    return row and OwnLog(None if row[0] is None else bool(row[0]), row[1])


def of_log(db: sqlite3.Connection, log: str) -> list[str]:
    query = "SELECT reader FROM log_readers WHERE log = ? ORDER BY reader"
    return [reader for (reader,) in db.execute(query, (log,))]


def count(db: sqlite3.Connection, log: str) -> int:
    return int(db.execute("SELECT count(*) FROM log_readers WHERE log = ?", (log,)).fetchone()[0])


def reads_from_start(db: sqlite3.Connection, log: str, reader: str) -> bool | None:
    """None if it is not a reader."""
    query = "SELECT from_start FROM log_readers WHERE log = ? AND reader = ?"
    row = db.execute(query, (log, reader)).fetchone()
    return row and bool(row[0])


def epochs(db: sqlite3.Connection, log: str) -> dict[bytes, int]:
    """Each epoch's id, oldest first, with a sequence at or before its first entry."""
    return dict(db.execute("SELECT id, start FROM log_epochs WHERE log = ? ORDER BY rowid", (log,)))


def everyone(
    db: sqlite3.Connection, identity: Identity, only: str | None = None
) -> dict[str, set[str]]:
    """The readers of each own log that has had any. It needs no write, however old the index is.

    With `only`, the answer is sure to be whole for that reader alone.
    """
    readers: dict[str, set[str]] = {}
    where, values = ("", []) if only is None else (" WHERE reader = ?", [only])
    for log, reader in db.execute(f"SELECT log, reader FROM log_readers{where}", values):
        readers.setdefault(log, set()).add(reader)
    for said in _unindexed(db, identity):
        match said:
            case Grant():
                readers.setdefault(said.log, set()).update(said.readers)
            case Revocation():
                readers.get(said.log, set()).difference_update(said.readers)
            case _Blocked():
                for of_one_log in readers.values():
                    of_one_log.discard(said.reader)
    return readers


def logs_read_by(db: sqlite3.Connection, identity: Identity, reader: str) -> list[str]:
    return sorted(log for log, feeds in everyone(db, identity, reader).items() if reader in feeds)


def announcement(db: sqlite3.Connection, log: str) -> Announcement | None:
    """The first that its author made, of any author's log."""
    author = ids.author_of(log)
    for body in reading.bodies_with(db, author, indexes.LOG_ANNOUNCEMENT.encode()):
        said = _announcement_in(canonical.loads(body)["content"], author)
        if said is not None and said.log == log:
            return said
    return None


def catch_up(db: sqlite3.Connection, identity: Identity) -> None:
    """Index what the own feed has gained. Whatever it says of a log ends that log's epoch."""
    head = reading.head(db, identity.id).sequence
    if head != _indexed_to(db):
        for said in _unindexed(db, identity):
            _index(db, said)
        meta.put(db, _INDEXED_TO, head)


def write_in(db: sqlite3.Connection, log: str, epoch: bytes) -> None:
    """Call this once the index has caught up with the grants that were just signed."""
    db.execute("UPDATE own_logs SET epoch = ? WHERE log = ?", (epoch, log))


def reset(db: sqlite3.Connection) -> None:
    """The own feed may have lost messages. So read it all again, and write in no old epoch."""
    for table in ("own_logs", "log_readers", "log_epochs"):
        db.execute(f"DELETE FROM {table}")
    meta.delete(db, _INDEXED_TO)


def _indexed_to(db: sqlite3.Connection) -> int:
    return int(meta.get(db, _INDEXED_TO) or 0)


def _unindexed(
    db: sqlite3.Connection, identity: Identity
) -> Iterator[Announcement | Grant | Revocation | _Blocked]:
    for stored in reading.in_order(db, identity.id, _indexed_to(db) + 1):
        if not any(sign in stored.body for sign in _SIGNS):
            continue
        signed = canonical.loads(stored.body)["content"]
        content = box.unseal(identity, signed) if isinstance(signed, str) else signed
        if not isinstance(content, dict):
            continue
        if (edge := indexes.contact_edge(content)) and edge[1] == indexes.BLOCK:
            yield _Blocked(edge[0])
        elif said := _announcement_in(signed, identity.id):
            yield said
        elif signed is not content and (keys := grants.read(content, identity.id, stored.last)):
            yield keys


def _announcement_in(content: object, author: str) -> Announcement | None:
    match content:
        case {"type": indexes.LOG_ANNOUNCEMENT, "name": str(name), **rest}:
            with suppress(ValueError):
                epoch = a2b_base64(str(rest["epoch"])) if "epoch" in rest else None
                return Announcement(ids.log_key(author, name), epoch)
    return None


def _index(db: sqlite3.Connection, said: Announcement | Grant | Revocation | _Blocked) -> None:
    if isinstance(said, _Blocked):
        its_logs = "SELECT log FROM log_readers WHERE reader = ?"
        db.execute(f"UPDATE own_logs SET epoch = NULL WHERE log IN ({its_logs})", said)
        db.execute("DELETE FROM log_readers WHERE reader = ?", said)
        return
    log = said.log
    db.execute(
        "INSERT INTO own_logs (log) VALUES (?) ON CONFLICT DO UPDATE SET epoch = NULL", (log,)
    )
    add_epoch = "INSERT OR IGNORE INTO log_epochs VALUES (?, ?, ?)"
    match said:
        case Announcement():
            query = "UPDATE own_logs SET private = coalesce(private, ?) WHERE log = ?"
            db.execute(query, (said.epoch is not None, log))
            db.executemany(add_epoch, [(log, said.epoch, 1)] if said.epoch else [])
        case Grant():
            db.executemany(add_epoch, [(log, epoch.id, start) for epoch, start in said.epochs])
            db.executemany(
                "INSERT INTO log_readers VALUES (?, ?, ?)"
                " ON CONFLICT DO UPDATE SET from_start = max(from_start, excluded.from_start)",
                [(log, reader, not said.from_now) for reader in said.readers],
            )
        case Revocation():
            rows = [(log, reader) for reader in said.readers]
            db.executemany("DELETE FROM log_readers WHERE log = ? AND reader = ?", rows)
