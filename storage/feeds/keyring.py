"""The keys of the private logs that this node may read.

They are found in grants on the authors' main feeds, and are kept only in memory. So a store or a
backup gives nothing away without the secret. The table `grants` only says where to look.
"""

import sqlite3
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import reading
from ebt_node.storage.formats import encryption, grants, logs
from ebt_node.storage.formats.grants import Grant
from ebt_node.storage.keys import box, ids
from ebt_node.storage.keys.identity import Identity

# An author's keys beyond this many are ignored.
MAX_KEYS_OF_AN_AUTHOR = 100_000
# Past this many keys and authors, those that were used longest ago are read again when needed.
MAX_CACHED = 200_000

_ROW = "(SELECT id FROM feeds WHERE key = :author)"


class Key(NamedTuple):
    """The key of one epoch, from the first grant that gave it."""

    secret: bytes
    # That grant's arrival number.
    arrival: int


class Opened(NamedTuple):
    """The epochs of one log that a grant was the first to give, each with where it starts."""

    log: str
    epochs: dict[bytes, int]


@dataclass(slots=True)
class Granted:
    """All that one author has granted to this node."""

    # The sequence and the arrival number of the last message that was looked at.
    read_to: tuple[int, int] = (0, 0)
    # By log and epoch.
    keys: dict[tuple[str, bytes], Key] = field(default_factory=dict, repr=False)
    logs: set[str] = field(default_factory=set)
    by_arrival: dict[int, Opened] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return 1 + len(self.keys) + len(self.logs)

    def key(self, log: str, epoch: bytes) -> bytes | None:
        found = self.keys.get((log, epoch))
        return None if found is None else found.secret

    def add(self, grant: Grant, arrival: int) -> None:
        if self.size > MAX_KEYS_OF_AN_AUTHOR:
            return
        self.logs.add(log := grant.log)
        new = [(epoch, start) for epoch, start in grant.epochs if (log, epoch.id) not in self.keys]
        if new:
            self.keys |= {(log, epoch.id): Key(epoch.key, arrival) for epoch, _ in new}
            self.by_arrival[arrival] = Opened(log, {epoch.id: start for epoch, start in new})


class Keyring:
    """Gives the key of a private block. Any thread may ask, with its own connection."""

    def __init__(self, identity: Identity) -> None:
        self._identity = identity
        self.own_id = identity.id
        self._authors: OrderedDict[str, Granted] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def key(self, db: sqlite3.Connection, log: str, epoch: bytes) -> bytes | None:
        if (key := self.cached_key(log, epoch)) is not None:
            return key
        return self.granted_by(db, ids.author_of(log)).key(log, epoch)

    def payload(self, db: sqlite3.Connection, log: str, block: bytes) -> bytes:
        """A block's plain entries field, which is empty if this node cannot read it."""
        envelope = logs.envelope_of(block)
        key = self.key(db, log, envelope.epoch) if envelope else None
        return logs.payload_of(block, key) or b""

    def cached_key(self, log: str, epoch: bytes) -> bytes | None:
        """As `key`, without the store. None may only mean that the grant is yet to be read."""
        author, name = ids.split_key(log)
        if author == self.own_id:
            return encryption.own_epoch(self._identity, name or "", epoch).key
        granted = self._authors.get(author)
        return granted.key(log, epoch) if granted else None

    def can_read(self, db: sqlite3.Connection, log: str) -> bool:
        """Whether this node wrote the log, or has ever been made one of its readers."""
        author = ids.author_of(log)
        return author == self.own_id or log in self.granted_by(db, author).logs

    def is_head_closed(self, db: sqlite3.Connection, log: str) -> bool:
        """Whether the log's last block is held, is private, and has a key that we lack."""
        last = reading.head_record(db, log)
        envelope = logs.envelope_of(last.body) if last else None
        return envelope is not None and self.key(db, log, envelope.epoch) is None

    def granted_by(self, db: sqlite3.Connection, author: str) -> Granted:
        """By the author's main feed, as it stands in the store."""
        with self._lock:
            granted = self._authors.pop(author, None)
            self._size -= granted.size if granted else 0
            # The feed may have been cut short or forgotten, and fetched again.
            if granted is None or _place(db, author, granted.read_to[0]) != granted.read_to:
                granted = Granted()
            head = reading.head(db, author).sequence
            if head > granted.read_to[0]:
                for _, arrival, grant in _grants(db, self._identity, author, granted.read_to[0]):
                    granted.add(grant, arrival)
                granted.read_to = _place(db, author, head)
            self._authors[author] = granted
            self._size += granted.size
            while self._size > MAX_CACHED:
                self._size -= self._authors.popitem(last=False)[1].size
            return granted

    def index(self, db: sqlite3.Connection, author: str) -> None:
        """Note which of an author's messages are grants to us, so that no start tries them all."""
        found = list(_grants(db, self._identity, author, _indexed_to(db, author)))
        rows = [{"author": author, "sequence": sequence} for sequence, _, _ in found]
        db.executemany(f"INSERT OR IGNORE INTO grants VALUES ({_ROW}, :sequence)", rows)
        db.execute(
            "INSERT OR REPLACE INTO grants_indexed SELECT id, sequence FROM feeds WHERE key = ?",
            (author,),
        )


def grant_in(identity: Identity, message: bytes | str) -> Grant | None:
    """None unless this verified message is a grant that the identity can open."""
    value = canonical.loads(message)
    said = grants.read(box.unseal(identity, value["content"]), value["author"], value["sequence"])
    return said if isinstance(said, Grant) else None


def reset_index(db: sqlite3.Connection, author: int | None = None) -> None:
    """That of the feed in this row of `feeds`, or else that of all."""
    where, values = ("", []) if author is None else (" WHERE author = ?", [author])
    for table in ("grants", "grants_indexed"):
        db.execute(f"DELETE FROM {table}{where}", values)


def _indexed_to(db: sqlite3.Connection, author: str) -> int:
    query = f"SELECT sequence FROM grants_indexed WHERE author = {_ROW}"
    return int((db.execute(query, {"author": author}).fetchone() or (0,))[0])


def _place(db: sqlite3.Connection, author: str, sequence: int) -> tuple[int, int]:
    query = f"SELECT sequence, arrival FROM records WHERE feed = {_ROW} AND sequence = :sequence"
    return db.execute(query, {"author": author, "sequence": sequence}).fetchone() or (0, 0)


def _grants(
    db: sqlite3.Connection, identity: Identity, author: str, after: int
) -> Iterator[tuple[int, int, Grant]]:
    """The grants to us after that sequence, each with its sequence and its arrival number."""
    select = f"SELECT sequence, arrival, checksum, body FROM records WHERE feed = {_ROW}"
    indexed = f"SELECT sequence FROM grants WHERE author = {_ROW} AND sequence > :after"
    rows = db.execute(
        f"{select} AND sequence IN ({indexed}) UNION ALL"
        f" {select} AND sequence > :beyond AND instr(body, :boxed) ORDER BY sequence",
        {
            "author": author,
            "after": after,
            "beyond": max(after, _indexed_to(db, author)),
            "boxed": box.BOXED_END,
        },
    )
    for sequence, arrival, checksum, body in rows:
        if not reading.is_intact(body, checksum):
            rows.close()
            raise reading.DamagedRecordError(author, sequence)
        if grant := grant_in(identity, body):
            yield sequence, arrival, grant
