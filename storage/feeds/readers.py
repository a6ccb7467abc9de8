"""Which own logs are private, who reads them, and which epochs they have had.

The own main feed says all that, so a node that is restored from its secret finds it again. These
tables are an index of that feed, which whoever is about to sign brings up to date first. Only
`removed_readers` outlives the messages, so that no repair or restore lets a reader back in.
"""

import sqlite3
from binascii import a2b_base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from ebt_node.storage.db import meta
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import indexes, reading
from ebt_node.storage.formats import grants
from ebt_node.storage.formats.encryption import EPOCH_BYTES
from ebt_node.storage.formats.grants import Grant, Revocation
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import Identity

_INDEXED_TO = "readers_indexed_to"
# With a log's key, the row of `meta` that says how many readers it has.
_COUNT_OF = "readers:"
_OWN_HEAD = "coalesce((SELECT sequence FROM feeds WHERE key = ?1), 0)"
# SQL for whether `catch_up` has work to do. Its first parameter is the own id.
IS_BEHIND = f"{_OWN_HEAD} != coalesce((SELECT value FROM meta WHERE key = '{_INDEXED_TO}'), 0)"
# A message that says anything of readers has one of these in its body.
_SIGNS = (box.BOXED_END, b'"contact"', indexes.LOG_ANNOUNCEMENT.encode())
_REMOVE = (
    "INSERT INTO removed_readers VALUES (?, ?, ?)"
    " ON CONFLICT DO UPDATE SET sequence = max(sequence, excluded.sequence)"
)


class OwnLog(NamedTuple):
    """What the own main feed says of one log."""

    # None until its first append.
    private: bool | None
    # The epoch to write in. It was begun by this store, and its readers have not changed unseen.
    epoch: bytes | None

    @classmethod
    def of_row(cls, private: int | None, epoch: bytes | None) -> Self:
        return cls(None if private is None else bool(private), epoch)


class Announcement(NamedTuple):
    """A log has begun. A private one names its first epoch."""

    log: str
    epoch: bytes | None

    def content(self) -> dict[str, Any]:
        content = {"type": indexes.LOG_ANNOUNCEMENT, "name": ids.split_key(self.log)[1]}
        return content | ({"epoch": ids.to_base64(self.epoch)} if self.epoch else {})


class _Blocked(NamedTuple):
    reader: str


_Said = Announcement | Grant | Revocation | _Blocked


def own_log(db: sqlite3.Connection, log: str) -> OwnLog | None:
    """None if the log has been neither announced nor shared."""
    row = db.execute("SELECT private, epoch FROM own_logs WHERE log = ?", (log,)).fetchone()
    return row and OwnLog.of_row(*row)


def of_log(db: sqlite3.Connection, log: str) -> list[str]:
    query = "SELECT reader FROM log_readers WHERE log = ? ORDER BY reader"
    return [reader for (reader,) in db.execute(query, (log,))]


def count(db: sqlite3.Connection, log: str) -> int:
    if (known := meta.get(db, _COUNT_OF + log)) is not None:
        return int(known)
    return int(db.execute("SELECT count(*) FROM log_readers WHERE log = ?", (log,)).fetchone()[0])


def reads_from_start(db: sqlite3.Connection, log: str, reader: str) -> bool | None:
    """None if it is not a reader."""
    query = "SELECT from_start FROM log_readers WHERE log = ? AND reader = ?"
    row = db.execute(query, (log, reader)).fetchone()
    return row and bool(row[0])


def removed_at(db: sqlite3.Connection, log: str, reader: str) -> int:
    """The sequence of the message that removed it. 0 if none has, or it is a reader again."""
    query = "SELECT sequence FROM removed_readers WHERE log = ? AND reader = ?"
    return int((db.execute(query, (log, reader)).fetchone() or (0,))[0])


def forget_removals(db: sqlite3.Connection, log: str, feeds: Iterable[str]) -> None:
    rows = [(log, feed) for feed in feeds]
    db.executemany("DELETE FROM removed_readers WHERE log = ? AND reader = ?", rows)


def copy_removals(source: sqlite3.Connection, target: sqlite3.Connection) -> None:
    target.executemany(_REMOVE, source.execute("SELECT log, reader, sequence FROM removed_readers"))


def epochs(db: sqlite3.Connection, log: str) -> dict[bytes, int]:
    """Each epoch's id, oldest first, with the sequence that it starts at."""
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
    for _, said in _unindexed(db, identity):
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


def announcements(db: sqlite3.Connection, author: str) -> dict[str, Announcement]:
    """The first of each log, for any author."""
    found: dict[str, Announcement] = {}
    for body in reading.bodies_with(db, author, indexes.LOG_ANNOUNCEMENT.encode()):
        if said := _announcement_in(canonical.loads(body)["content"], author):
            found.setdefault(said.log, said)
    return found


def catch_up(db: sqlite3.Connection, identity: Identity) -> None:
    """Index what the own feed has gained. Whatever it says of a log ends that log's epoch."""
    head, is_behind = db.execute(f"SELECT {_OWN_HEAD}, {IS_BEHIND}", (identity.id,)).fetchone()
    if is_behind:
        for sequence, said in _unindexed(db, identity):
            _index(db, sequence, said)
        meta.put(db, _INDEXED_TO, head)


def write_in(db: sqlite3.Connection, log: str, epoch: bytes) -> None:
    """Call this once the index has caught up with the grants that were just signed."""
    db.execute("UPDATE own_logs SET epoch = ? WHERE log = ?", (epoch, log))


def reset(db: sqlite3.Connection) -> None:
    """An own feed or log may have lost its end. So index anew, and write in no old epoch."""
    for table in ("own_logs", "log_readers", "log_epochs"):
        db.execute(f"DELETE FROM {table}")
    db.execute("DELETE FROM meta WHERE key GLOB ?", (_COUNT_OF + "*",))
    meta.delete(db, _INDEXED_TO)


def _unindexed(db: sqlite3.Connection, identity: Identity) -> Iterator[tuple[int, _Said]]:
    """Each with its sequence. A grant comes without the readers that a later message removed."""
    for stored in reading.in_order(db, identity.id, meta.number(db, _INDEXED_TO) + 1):
        at = stored.last
        said = _said_in(stored.body, identity, at)
        if isinstance(said, Grant):
            stay = [reader for reader in said.readers if removed_at(db, said.log, reader) < at]
            yield at, said._replace(readers=stay)
        elif said is not None:
            yield at, said


def _said_in(body: bytes, identity: Identity, sequence: int) -> _Said | None:
    if not any(sign in body for sign in _SIGNS):
        return None
    signed = canonical.loads(body)["content"]
    is_boxed = isinstance(signed, str)
    content = box.unseal(identity, signed) if is_boxed else signed
    edge = indexes.contact_edge(content) if isinstance(content, dict) else None
    if edge is not None and edge[1] == indexes.BLOCK:
        return _Blocked(edge[0])
    if is_boxed:
        return grants.read(content, identity.id, sequence)
    return _announcement_in(content, identity.id)


def _announcement_in(content: object, author: str) -> Announcement | None:
    match content:
        case {"type": indexes.LOG_ANNOUNCEMENT, "name": str(name), **rest}:
            with suppress(ValueError):
                epoch = a2b_base64(str(rest["epoch"])) if "epoch" in rest else None
                if epoch is None or len(epoch) == EPOCH_BYTES:
                    return Announcement(ids.log_key(author, name), epoch)
    return None


def _index(db: sqlite3.Connection, sequence: int, said: _Said) -> None:
    if isinstance(said, _Blocked):
        for (log,) in db.execute("SELECT log FROM log_readers WHERE reader = ?", said).fetchall():
            _index(db, sequence, Revocation(log, [said.reader]))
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
            rows, before = [(log, reader) for reader in said.readers], count(db, log)
            added = db.executemany("INSERT OR IGNORE INTO log_readers VALUES (?, ?, 0)", rows)
            meta.put(db, _COUNT_OF + log, before + added.rowcount)
            query = "UPDATE log_readers SET from_start = 1 WHERE log = ? AND reader = ?"
            db.executemany(query, [] if said.from_now else rows)
            forget_removals(db, log, said.readers)
        case Revocation():
            rows, before = [(log, reader) for reader in said.readers], count(db, log)
            gone = db.executemany("DELETE FROM log_readers WHERE log = ? AND reader = ?", rows)
            meta.put(db, _COUNT_OF + log, before - gone.rowcount)
            db.executemany(_REMOVE, [(*row, sequence) for row in rows])
