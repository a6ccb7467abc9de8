"""Stores what comes from a peer or an archive, less what has been trimmed.

The caller opens the transaction.
"""

import sqlite3
from collections.abc import Sequence

from ebt_node.storage.feeds import (
    imported,
    promising,
    reading,
    roles,
    signed_trims,
    trimming,
    writing,
)
from ebt_node.storage.feeds.signed_trims import Honours
from ebt_node.storage.feeds.trimming import Cut
from ebt_node.storage.feeds.writing import Appended
from ebt_node.storage.formats.records import Record
from ebt_node.storage.keys import ids


def honours_by_default(db: sqlite3.Connection, log: str) -> bool:
    """A stolen device can sign a trim, so a reader that is asked for receipts obeys none."""
    return not roles.is_relied_on(db, log)


def receive(
    db: sqlite3.Connection,
    records: Sequence[Record],
    now_ms: int,
    honours: Honours,
    *,
    peer: str | None = None,
    restart: bool = False,
) -> Appended:
    """As `writing.append`. Trimmed blocks count as duplicates, and the head moves past them."""
    log = records[0].feed
    # The peer may have held its run back, while this node came to be relied on.
    restart = restart and not roles.is_relied_on(db, log)
    signed = signed_trims.of_log(db, log) if ids.is_log(log) else None
    if signed is None or records[0].first >= signed.trim.before or not honours(db, log):
        return writing.append(db, records, now_ms, peer=peer, as_tail=True, restart=restart)
    last = signed_trims.covered(db, signed, records)
    gone = [record for record in records if record.last <= last]
    if skipped := last > reading.head(db, log).sequence:
        writing.skip_to(db, log, Cut(last, gone[-1].id), for_good=True)
    appended = writing.append(db, records, now_ms, peer=peer, as_tail=True, restart=restart)
    appended.skipped |= skipped
    return appended


def import_run(
    db: sqlite3.Connection,
    records: Sequence[Record],
    now_ms: int,
    own_id: str,
    honours: Honours = honours_by_default,
) -> Appended:
    """As `receive`, for a run from an archive or from the pipeline."""
    appended = receive(db, records, now_ms, honours)
    if appended.added and ids.author_of(appended.feed) != own_id:
        appended.imported = imported.add(db, appended.feed)
    log, first = appended.feed, appended.head.first
    if records[0].last < first and not promising.extent(db, log)[0]:
        appended.missing_past = range(signed_trims.floor(db, log, honours), first)
    return appended


def receive_past(
    db: sqlite3.Connection, records: Sequence[Record], now_ms: int, honours: Honours
) -> Appended:
    """Put the blocks of a checked run that are wanted in front of what is held."""
    log = records[0].feed
    held, floor = reading.head(db, log), signed_trims.floor(db, log, honours)
    past = [record for record in records if floor <= record.last < held.first]
    if not past or past[-1].last + 1 != held.first:
        return Appended(log, held, duplicates=len(records))
    if past[-1].id != trimming.cut_before(db, log, held.first).id:
        return Appended(log, held, diverges=True)
    return writing.prepend(db, past, now_ms)
