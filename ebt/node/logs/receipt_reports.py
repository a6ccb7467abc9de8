"""Says which receipts are awaited or withheld, and what the owner can do about it."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ebt_node.node.wording import MAX_NAMED, listed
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
    sharing,
)
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity


@dataclass(frozen=True, slots=True)
class ReceiptReports:
    """It reads only the store, so a node that is not running says the same as one that is."""

    me: Identity
    keyring: Keyring
    disk_budget: int
    # Those with whom a new log will be shared.
    default_readers: Sequence[str]

    def never_to_come(self, db: sqlite3.Connection, log: str, feeds: Sequence[str]) -> list[str]:
        """Why some of these feeds cannot give a receipt for an own log, as things stand."""
        if not feeds:
            return []
        shared = readers.everyone(db, self.me, feeds[0] if len(feeds) == 1 else None)
        return list(self._never_to_come(db, log, feeds, shared))

    def warnings(self, db: sqlite3.Connection) -> list[str]:
        """For `status`: rules that can free nothing, and asks that this node does not answer."""
        found, rules = list[str](), retention.rules(db)
        shared = readers.everyone(db, self.me) if rules else {}
        for log, rule in rules.items():
            with _damage_noted_in(found):
                found += self._never_to_come(db, log, rule.until_held_by, shared)
            found += _not_covered(db, log, rule.until_held_by)
        found += [
            f"`keep` is not applied to {log}, since this node has signed a receipt for it;"
            " `forget` the log to end that promise"
            for log in receipts.overridden_keeps(db)
        ]
        spare = eviction.space_for_promises(db, self.disk_budget, self.me.id)
        spare -= receipts.promised_bytes(db)
        for log in receipts.logs_owed_by(db, self.me.id):
            with _damage_noted_in(found):
                if cause := self._withheld(db, log, spare):
                    found.append(f"the author of {log} waits for this node's receipt, but {cause}")
        more = len(found) - MAX_NAMED
        return found[:MAX_NAMED] + [f"{more:,} more logs have trouble with receipts"] * (more > 0)

    def notes(self, db: sqlite3.Connection, log: str) -> list[str]:
        """For `explain`: whose receipts a log waits for, or what this node has signed of it."""
        if not log.startswith(self.me.id):
            promised = receipts.promised(db, log)
            span = promised and f"{promised[0]} to {promised[-1]}"
            return [f"This node has signed a receipt for {span} of it."] if span else []
        last, asked = reading.head(db, log).sequence, indexes.asked(db, log)
        if not (last and asked):
            return []
        signed = receipts.counted(db, log)
        if not (behind := [feed for feed in asked if last not in signed.get(feed, ())]):
            return ["Every reader that you ask has signed a receipt for its last entry."]
        causes = [f"But {cause}." for cause in self.never_to_come(db, log, behind)]
        return [f"Its last entry waits for a receipt from {listed(behind)}.", *causes]

    def _never_to_come(
        self, db: sqlite3.Connection, log: str, feeds: Sequence[str], shared: Mapping[str, set[str]]
    ) -> Iterator[str]:
        name, blocked = ids.split_key(log)[1], contacts.blocked_among(db, self.me, feeds)
        if blocked:
            yield (
                f"you block {listed(sorted(blocked))}, so no receipt for {name!r} is taken from"
                " there; unblock it, or stop waiting for it"
            )
        known, is_new = readers.own_log(db, log), not reading.head(db, log).sequence
        granted = shared.get(log, set(self.default_readers if is_new and not known else ()))
        closed = [feed for feed in feeds if feed not in granted and feed not in blocked]
        if closed and not sharing.is_log_public(db, log):
            yield (
                f"{listed(closed)} cannot read the private log {name!r}, so no receipt will come"
                " from there; `share` the log with it" + ", or begin it with --public" * is_new
            )

    def _withheld(self, db: sqlite3.Connection, log: str, spare: float) -> str | None:
        """Why our receipt falls short of what is held, unless it is only about to be signed."""
        head, promise = reading.head(db, log), receipts.promise_of(db, log)
        start = max(head.first, promise.last + 1 if promise else 1)
        if start > head.sequence:
            return None
        keep, size = promising.extent(db, log)
        if keep:
            return "`keep` would drop the entries; `request` the log without it"
        if size - (promise.bytes if promise else 0) > spare:
            return "the disk budget has no room to keep the entries for good; raise disk_budget"
        last = reading.head_record(db, log)
        if last is not None and not self.keyring.payload(db, log, last.body):
            return "this node cannot read its latest entries; the author can `share` the log"
        if next(attachments.of_log(db, log, start), None) is not None:
            return "an attachment has yet to arrive; sync with a peer that holds it"
        return None


@contextmanager
def _damage_noted_in(warnings: list[str]) -> Iterator[None]:
    try:
        yield
    except reading.DamagedRecordError as error:
        warnings.append(str(error))


def _not_covered(db: sqlite3.Connection, log: str, feeds: Sequence[str]) -> Iterator[str]:
    name, first = ids.split_key(log)[1], reading.head(db, log).first
    if unasked := sorted(set(feeds).difference(indexes.asked(db, log))):
        yield (
            f"what is held of your feed does not ask {listed(unasked)} for receipts of {name!r};"
            " sync, or run `retain` again"
        )
    signed = receipts.counted(db, log)
    if late := [feed for feed in feeds if signed.get(feed, range(0)).start > first]:
        yield (
            f"{name!r} is not trimmed, since the receipt of {listed(late)} leaves out its first"
            " entries; `share` it from its start, or `trim --force` those"
        )
