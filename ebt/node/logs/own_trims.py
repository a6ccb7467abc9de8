"""`trim`: drops the start of an own log, here or from every replica."""

import sqlite3
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ebt_node.errors import InvalidInputError, NotFoundError
from ebt_node.node.arguments import whole_number
from ebt_node.node.feeds.publisher import Publisher
from ebt_node.node.logs.trimmer import Trimmer
from ebt_node.node.runtime import now_ms
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import gaps, reading, receipts, signed_trims, signing, trimming, writing
from ebt_node.storage.feeds.deletion import Truncated
from ebt_node.storage.feeds.signing import Signed
from ebt_node.storage.formats.logs import LOGS
from ebt_node.storage.formats.records import Head
from ebt_node.storage.formats.trims import Trim
from ebt_node.storage.keys import ids
from ebt_node.storage.keys.identity import Identity


@dataclass(frozen=True, slots=True)
class Trimmed:
    """Where an own log starts after `trim`."""

    log: str
    # The first entry that is held. If none is, it is the next that will be appended.
    first: int


@dataclass(frozen=True, slots=True)
class OwnTrims:
    """Trims an own log on the owner's word."""

    identity: Identity
    store: Store
    publisher: Publisher
    trimmer: Trimmer
    # The entries of a log that each peer has said that it holds.
    copies_of: Callable[[str], Awaitable[list[range]]]

    async def trim(self, name: str, before: int, *, everywhere: bool, force: bool) -> Trimmed:
        log, before = ids.log_key(self.identity.id, name), whole_number("before", before)
        pass_over = partial(_pass_over_gap, log=log, before=before)
        if force and not everywhere and await self.trimmer.commit(pass_over):
            return Trimmed(name, before)
        await self.store.read(_checked_head, log, before)
        if everywhere:
            sign = partial(_sign, me=self.identity, log=log, before=before)
            await self.publisher.sign(self.identity.id, sign, force=force)
        copies = None if everywhere or force else await self.copies_of(log)
        await self.trimmer.drop(partial(_choose, log=log, before=before, copies=copies))
        return Trimmed(name, (await self.store.read(reading.head, log)).first)


def _checked_head(db: sqlite3.Connection, log: str, before: int) -> Head:
    head, name = reading.head(db, log), ids.split_key(log)[1]
    if not head.sequence:
        raise NotFoundError(
            f"you have no log {name!r}; see `ebt-node logs` for those that you have"
        )
    if before > head.sequence + 1:
        raise InvalidInputError(
            f"your log {name!r} ends at sequence {head.sequence};"
            f" to drop all of it, trim before {head.sequence + 1}"
        )
    return head


def _pass_over_gap(db: sqlite3.Connection, log: str, before: int) -> list[Truncated]:
    """Take a peer's word for a later head, of which nobody has a block to show."""
    gap, id = gaps.unreachable(db, log), gaps.head_beyond(db, log)
    if not gap or gap.stop != before or id is None:
        return []
    head = writing.skip_to(db, log, trimming.Cut(before - 1, id), for_good=True)
    return [Truncated(log, head.sequence, head, {}, [], before)]


def _choose(
    db: sqlite3.Connection, log: str, before: int, copies: list[range] | None
) -> dict[str, int]:
    """With `copies` None, nobody else need hold what goes."""
    head, first = _checked_head(db, log, before), trimming.first_after(db, log, before)
    if copies is not None:
        # A relay that is behind the cut will drop its copy, so as to start again there.
        lasting = [copy for copy in copies if copy.stop >= first]
        alone = _first_not_in(head.first, [*lasting, *receipts.counted(db, log).values()])
        if alone < first:
            raise InvalidInputError(
                f"this may be the only copy of entry {alone} of your log {ids.split_key(log)[1]!r};"
                f" first sync with a peer that fetches the log, or use --force to lose it"
            )
    if first == head.first <= before and first > 1:  # What is missing already must stay away.
        trimming.note_cut(db, log, trimming.cut_before(db, log, first), for_good=True)
    return {log: before}


def _first_not_in(start: int, ranges: Iterable[range]) -> int:
    for one in sorted(ranges, key=lambda one: one.start):
        if start in one:
            start = one.stop
    return start


def _sign(db: sqlite3.Connection, me: Identity, log: str, before: int) -> Signed:
    head = _checked_head(db, log, before)
    if before < head.first:  # Its blocks have gone here, so replicas find the edge themselves.
        trim = Trim(log, before, None)
    else:
        first = trimming.first_after(db, log, before)
        trim = Trim(log, first, trimming.cut_before(db, log, first).id)
    earlier = signed_trims.of_log(db, log)
    is_done = earlier is not None and trim.before <= earlier.trim.before <= head.first
    if trim.before == 1 or is_done:
        return Signed([])
    # It covers only the blocks that are older than itself, and the clock may have stepped back.
    stamps = (LOGS.timestamp(stored.body) for stored in reading.in_order(db, log, 0))
    return signing.publish(db, me, [trim.content()], max(now_ms(), int(max(stamps, default=0))) + 1)
