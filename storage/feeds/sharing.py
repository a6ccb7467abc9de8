"""Gives and withholds the keys of own logs. Call these inside the transaction that signs.

The rule is that the key of the epoch being written is held by the log's readers, and nobody else.
A change that would break it only ends the epoch. The next append begins one and grants it, so any
number of revocations between two appends cost one round of grants.

An epoch's blocks are consecutive, from the sequence that its grants name. `changes` relies on that.
"""

import sqlite3
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

from ebt_node.errors import InvalidInputError
from ebt_node.storage.feeds import contacts, indexes, private_contacts, readers, reading, signing
from ebt_node.storage.feeds.readers import OwnLog
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.formats import encryption, grants, logs
from ebt_node.storage.formats.grants import Grant, Revocation
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

# A new epoch is granted to them all in one transaction.
MAX_READERS = 100_000

Item = TypeVar("Item")


def share(
    db: sqlite3.Connection,
    me: Identity,
    log: str,
    feeds: Sequence[str],
    now_ms: int,
    *,
    from_now: bool = False,
    defaults: Sequence[str] = (),
) -> list[Appended]:
    """Make those feeds readers. `defaults` become readers too, if the log is a new one."""
    _refuse_if_public(db, me, log)
    if blocked := contacts.blocked_among(db, me, feeds):
        raise InvalidInputError(f"you block {min(blocked)}; unblock it before you share with it")
    signed = share_by_default(db, me, log, defaults, now_ms)
    readers.forget_removals(db, log, feeds)
    return signed + _add_readers(db, me, log, feeds, now_ms, from_now=from_now)


def unshare(
    db: sqlite3.Connection,
    me: Identity,
    log: str,
    feeds: Sequence[str],
    now_ms: int,
    *,
    defaults: Sequence[str] = (),
) -> list[Appended]:
    """Give those feeds no key to what is written from now on."""
    _refuse_if_public(db, me, log)
    signed = []
    if readers.own_log(db, log) is None:
        if not set(feeds) & set(defaults):
            raise InvalidInputError(f"you have no log {_name(log)!r}; see `ebt-node logs`")
        # The revocation makes the log known, so its first append would leave out the others.
        gone = list(feeds)
        signed = share_by_default(db, me, log, set(defaults).difference(feeds), now_ms)
    else:
        gone = [feed for feed in feeds if readers.reads_from_start(db, log, feed) is not None]
    parts = _parts(gone, grants.READERS_A_REVOCATION)
    return signed + _publish(db, me, [Revocation(log, part) for part in parts], now_ms)


def share_by_default(
    db: sqlite3.Connection, me: Identity, log: str, defaults: Collection[str], now_ms: int
) -> list[Appended]:
    """The setting `readers` applies once, to a log of which nothing has been said."""
    if not defaults or readers.own_log(db, log) is not None:
        return []
    welcome = {feed for feed in defaults if not readers.removed_at(db, log, feed)}
    feeds = sorted(welcome - contacts.blocked_among(db, me, welcome))
    return _add_readers(db, me, log, feeds, now_ms, from_now=False)


def begin_epoch(
    db: sqlite3.Connection, me: Identity, log: str, now_ms: int
) -> tuple[bytes, list[Appended]]:
    """A new epoch's id, and the grants that give its key to every reader."""
    epoch, present = encryption.new_epoch_id(), readers.of_log(db, log)
    # A block still stands while the message that made it is lost.
    blocked = contacts.blocked_among(db, me, present)
    to = [reader for reader in present if reader not in blocked]
    start = reading.head(db, log).sequence + 1
    signed = _publish(db, me, _grants(me, log, to, {epoch: start}, from_now=True), now_ms)
    readers.write_in(db, log, epoch)
    return epoch, signed


def is_new(db: sqlite3.Connection, log: str) -> bool:
    """Whether an own log has yet to have its first append."""
    return not reading.head(db, log).sequence and not indexes.is_announced(db, log)


def is_public(known: OwnLog | None, last: bytes | None) -> bool:
    """Whether an own log, with this last block, began as public. Any sign of privacy wins."""
    if known is not None and known.private:
        return False
    if last is not None:
        return logs.envelope_of(last) is None
    return known is not None and known.private is False


def is_log_public(db: sqlite3.Connection, log: str) -> bool:
    """As `is_public`. While the index is behind, a log with no block held counts as private."""
    last = reading.head_record(db, log)
    return is_public(readers.own_log(db, log), last.body if last else None)


def _refuse_if_public(db: sqlite3.Connection, me: Identity, log: str) -> None:
    readers.catch_up(db, me)
    if is_log_public(db, log):
        raise InvalidInputError(
            f"the log {_name(log)!r} is public for good, so anyone can read it;"
            " append to a new log to choose its readers"
        )


def _add_readers(
    db: sqlite3.Connection,
    me: Identity,
    log: str,
    feeds: Sequence[str],
    now_ms: int,
    from_now: bool,
) -> list[Appended]:
    satisfied = (True, False) if from_now else (True,)
    others = (feed for feed in dict.fromkeys(feeds) if feed != me.id)
    new = [feed for feed in others if readers.reads_from_start(db, log, feed) not in satisfied]
    if not new:
        return []
    if readers.count(db, log) + len(new) > MAX_READERS:
        raise InvalidInputError(f"a log has at most {MAX_READERS:,} readers; use several logs")
    known, epochs = readers.own_log(db, log), readers.epochs(db, log)
    epoch, is_unwritten = known.epoch if known else None, is_new(db, log)
    if from_now:
        epochs = {epoch: 1} if is_unwritten and epoch is not None else {}
    if is_unwritten and epoch is None and not readers.count(db, log):
        # With no other reader to tell, these same grants can begin the first epoch.
        epoch = encryption.new_epoch_id()
        epochs[epoch] = 1
    signed = _publish(db, me, _grants(me, log, new, epochs, from_now=from_now), now_ms)
    if epoch is not None and epoch in epochs:
        readers.write_in(db, log, epoch)
    return signed


def _grants(
    me: Identity, log: str, to: Sequence[str], epochs: dict[bytes, int], from_now: bool
) -> list[Grant]:
    """The oldest keys go first, so that a live reader never passes a block that it may read."""
    keys = [(encryption.own_epoch(me, _name(log), id), start) for id, start in epochs.items()]
    return [
        Grant(log, some_readers, some_keys, from_now)
        for some_readers in list(_parts(to, grants.READERS_A_GRANT)) or [[]]
        for some_keys in list(_parts(keys, grants.EPOCHS_A_GRANT)) or [[]]
    ]


def _publish(
    db: sqlite3.Connection, me: Identity, statements: Sequence[Grant | Revocation], now_ms: int
) -> list[Appended]:
    if not statements:
        return []
    first = reading.head(db, me.id).sequence + 1
    contents = [said.content(sequence) for sequence, said in enumerate(statements, first)]
    private_contacts.catch_up(db, me)
    outcomes = signing.publish(db, me, contents, now_ms).outcomes
    readers.catch_up(db, me)
    # There may be thousands, and the search for private contacts would decrypt each.
    private_contacts.pass_over(db, me)
    for appended in outcomes:
        appended.indexed.only_about_keys = True
    return outcomes


def _parts(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[at : at + size] for at in range(0, len(items), size))


def _name(log: str) -> str:
    return ids.split_key(log)[1] or ""
