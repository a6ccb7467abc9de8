"""What a restore keeps of the store that it replaces, since forgetting it would do harm."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ebt_node.storage.db import database, meta
from ebt_node.storage.feeds import (
    imported,
    indexes,
    kept_blocks,
    kept_members,
    private_contacts,
    publish_locks,
    readers,
    reading,
    receipts,
    retention,
)
from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity
from ebt_node.storage.network import invites, peers


def carry_over(
    former: sqlite3.Connection, restored: sqlite3.Connection, owner: str, identity: Identity | None
) -> None:
    """`former` may be damaged or of an older version. `restored` is in a transaction."""
    for carry in (
        _heads,
        _holds,
        _kept_blocks,
        _blocks,
        partial(_private_blocks, identity=identity),
        _imports,
        _removed_readers,
        _invites,
        _members,
        _rules,
        _promises,
        _member_lists,
        _addresses,
    ):
        with as_far_as_readable():
            carry(former, restored, owner)


@contextmanager
def as_far_as_readable() -> Iterator[None]:
    """Damage ends the block quietly. A full or failing disk does not."""
    try:
        yield
    except sqlite3.Error as error:
        if not (database.is_damage(error) or isinstance(error, sqlite3.IntegrityError)):
            raise
    except (ValueError, TypeError, AttributeError):
        return


def _heads(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    """What the key has signed since the backup must not be signed over."""
    for feed, sequence in publish_locks.own_heads(former, owner).items():
        publish_locks.place(restored, feed, sequence)


def _holds(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    known = publish_locks.load(restored)
    for feed, held in publish_locks.load(former).items():
        known[feed] = held._replace(floor=max(held.floor, known.get(feed, held).floor))
    publish_locks.save(restored, known)


def _kept_blocks(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    kept_blocks.add(restored, kept_blocks.load(former))


def _blocks(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    """Keep the blocks made by each main feed that is shorter in the backup."""
    for author, head in reading.heads(former).items():
        if ids.is_main_feed(author) and head.sequence > reading.head(restored, author).sequence:
            kept_blocks.add(restored, kept_blocks.of_feed(former, author))


def _private_blocks(
    former: sqlite3.Connection, restored: sqlite3.Connection, owner: str, identity: Identity | None
) -> None:
    if identity is None:
        blocked = private_contacts.blocked(former)
    else:
        edges = private_contacts.read_feed(former, identity)
        blocked = [contact for contact, edge in edges.items() if edge == BLOCK]
    kept_blocks.add(restored, kept_blocks.of_feed(former, owner, blocked))


def _imports(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    """An imported feed that the node has stopped serving since the backup stays unserved."""
    held = set(map(ids.author_of, reading.heads(former)))
    imported.remove(restored, held - imported.load(former))


def _removed_readers(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    readers.copy_removals(former, restored)


def _invites(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    """An invite that was revoked or used up stays so."""
    for invite in invites.everything(former):
        invites.merge(restored, invite)


def _members(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    """Whoever came in by an invite, and has been unfollowed since the backup, stays out."""
    members = invites.invited(former)
    invites.add_invited(restored, members)
    if reading.head(former, owner).sequence > reading.head(restored, owner).sequence:
        gone = [feed for feed in members if indexes.edge(former, owner, feed) != FOLLOW]
        invites.remove_invited(restored, gone)


def _member_lists(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    """Whoever has been admitted or revoked since the backup stays so."""
    for feed in kept_members.watched(former):
        kept_members.watch(restored, feed)
        kept = kept_members.latest(former, feed)
        if kept.until >= kept_members.latest(restored, feed).until:
            kept_members.put(restored, feed, kept)


def _rules(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    """A rule that the owner has ended or tightened since the backup must delete nothing."""
    is_origin = meta.store_id(former) == meta.store_id(restored)
    later = retention.rules(former)
    for log in [*later, *(retention.rules(restored) if is_origin else ())]:
        retention.set_rule(restored, log, later.get(log))


def _promises(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    """Entries that were signed for since the backup are protected again as they come back."""
    for log, promise in receipts.promises(former).items():
        receipts.promise(restored, log, promise)
        restored.execute("UPDATE feeds SET keep = 0 WHERE key = ?", (log,))


def _addresses(former: sqlite3.Connection, restored: sqlite3.Connection, owner: str) -> None:
    """The store that a backup was made from also knows whom it has stopped dialling since."""
    is_origin = meta.store_id(former) == meta.store_id(restored)
    dialled = {peer.id for peer in peers.known(restored) if peer.address is not None}
    for peer in peers.known(former):
        if peer.address is not None or (is_origin and peer.id in dialled):
            peers.set_address(restored, peer.id, peer.address)
