"""Says which receipts are awaited or withheld, and what the owner can do about it."""

import sqlite3
from collections.abc import Iterator, Sequence

from ebt_node.storage.feeds import (
    attachments,
    contacts,
    eviction,
    indexes,
    promising,
    readers,
    reading,
    receipts,
    retention,
)
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.retention import Rule
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity

MAX_NAMED = 5


def never_to_come(
    db: sqlite3.Connection, me: Identity, log: str, feeds: Sequence[str]
) -> list[str]:
    """Why some of these feeds cannot give a receipt for an own log, as things stand."""
    name, blocked = ids.split_key(log)[1], contacts.blocked_among(db, me, feeds)
    found = []
    if blocked:
        found.append(
            f"you block {listed(sorted(blocked))}, so no receipt for {name!r} is taken from there;"
            " unblock it, or stop waiting for it"
        )
    if feeds and not _is_public(db, log):
        shared = readers.everyone(db, me).get(log, set())
        if closed := [feed for feed in feeds if feed not in shared and feed not in blocked]:
            found.append(
                f"{listed(closed)} cannot read the private log {name!r}, so no receipt will come"
                " from there; `share` the log with it"
            )
    return found


def receipt_warnings(
    db: sqlite3.Connection, me: Identity, keyring: Keyring, budget: int
) -> list[str]:
    """For `status`: rules that cannot free anything, and asks that this node does not answer."""
    found = [
        text for log, rule in retention.rules(db).items() for text in _stuck(db, me, log, rule)
    ]
    found += [
        f"`keep` is not applied to {log}, since this node has signed a receipt for it;"
        " `forget` the log to end that promise"
        for log in receipts.overridden_keeps(db)
    ]
    room = eviction.room_for_promises(db, budget, me.id) - receipts.promised_bytes(db)
    for log in indexes.logs_asked_of(db, me.id):
        if cause := _withheld(db, keyring, log, room):
            found.append(f"the author of {log} waits for this node's receipt, but {cause}")
    more = len(found) - MAX_NAMED
    return found[:MAX_NAMED] + [f"{more:,} more logs have trouble with receipts"] * (more > 0)


def listed(feeds: Sequence[str]) -> str:
    more = len(feeds) - MAX_NAMED
    return ", ".join(feeds[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _is_public(db: sqlite3.Connection, log: str) -> bool:
    announced = readers.announcement(db, log)
    return announced is not None and announced.epoch is None


def _stuck(db: sqlite3.Connection, me: Identity, log: str, rule: Rule) -> Iterator[str]:
    yield from never_to_come(db, me, log, rule.until_held_by)
    first, signed = reading.head(db, log).first, receipts.counted(db, log)
    if late := [feed for feed in rule.until_held_by if signed.get(feed, range(0)).start > first]:
        yield (
            f"{ids.split_key(log)[1]!r} is not trimmed, since the receipt of {listed(late)} leaves"
            " out its first entries; `share` it from its start, or `trim --force` those"
        )


def _withheld(db: sqlite3.Connection, keyring: Keyring, log: str, room: float) -> str | None:
    """Why our receipt falls short of what is held, unless it is only about to be signed."""
    head, promise = reading.head(db, log), receipts.promise_of(db, log)
    start = max(head.first, promise.last + 1 if promise else 1)
    if start > head.sequence:
        return None
    keep, size = promising.extent(db, log)
    if keep:
        return "`keep` would drop the entries; `request` the log without it"
    if size - (promise.bytes if promise else 0) > room:
        return "the disk budget has no room to keep the entries for good; raise disk_budget"
    last = reading.head_record(db, log)
    if last is not None and not promising.is_readable(db, keyring, log, last.body):
        return "this node cannot read its latest entries; the author can `share` the log"
    if next(attachments.of_log(db, log, start), None) is not None:
        return "an attachment has yet to arrive; sync with a peer that holds it"
    return None
