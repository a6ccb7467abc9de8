"""The driver's part of a load: streams sorted rows into a home's store, in bounded memory."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from threading import Event
from typing import Any, TypeVar

from ebt_node.errors import InvalidInputError, InvalidMessageError
from ebt_node.node.home import open_home
from ebt_node.pipeline import parquet
from ebt_node.pipeline.parquet import File
from ebt_node.pipeline.schemas import BYTES, FLAG, TABLES, TEXT, Row, extended, in_groups, rows_of
from ebt_node.storage.encoding import canonical
from ebt_node.storage.feeds import publish_locks, receiving
from ebt_node.storage.files.home import Home
from ebt_node.storage.formats.records import Record, check_follows
from ebt_node.storage.formats.registry import format_of
from ebt_node.storage.keys import ids

WAIT_SECONDS = 30
RUN_BYTES = 1 << 20
COMMIT_BYTES = 4 << 20
SORTED = extended(TABLES["stretches"].schema, sealed=FLAG, body=BYTES, cause=TEXT)

T = TypeVar("T")

_log = logging.getLogger(__name__)


@dataclass
class Written:
    """What a load has stored so far, and why it left out the rest of some feeds."""

    feeds: int = 0
    messages: int = 0
    refused: dict[str, str] = field(default_factory=dict)
    last_grown: str = ""


def prepare(home: Home) -> None:
    """Makes the home if need be, and fails if it is busy."""

    async def open_once() -> None:
        async with open_home(home, wait=WAIT_SECONDS) as opened:
            if opened.created:
                _log.warning("Made a new identity, %s, in %s", opened.identity.id, home.path)

    _run(open_once(), Event())


def write(home: Home, files: Sequence[File]) -> Written:
    """`files` have the columns of SORTED, and are in the order of feed and sequence."""
    written, total, interrupted = Written(), parquet.row_count(files), Event()

    async def write_all() -> None:
        async with open_home(home, wait=WAIT_SECONDS) as opened:
            done = 0
            for runs in in_groups(runs_in(files, written.refused), _size_of, COMMIT_BYTES):
                if interrupted.is_set():
                    return
                await opened.store.write(append_runs, runs, opened.identity.id, written)
                done += sum(map(len, runs))
                _log.info("Storing messages", extra={"share": done / total})

    _run(write_all(), interrupted)
    return written


def _run(work: Coroutine[Any, Any, T], interrupted: Event) -> T:
    """On a thread of its own, since the caller's may be running a loop, as a notebook's is."""
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, work).result()
        finally:
            interrupted.set()


def runs_in(files: Sequence[File], refused: dict[str, str]) -> Iterator[list[Record]]:
    """Chains that each end on a checked signature. Blocks after a feed's last one are left out."""
    for feed, of_feed in groupby(rows_of(parquet.read(files, SORTED.names)), itemgetter(0)):
        run: list[Record] = []
        size = sealed = 0
        try:
            for record in _chain(feed, of_feed):
                run.append(record)
                size += len(record.body)
                if record.sealed:
                    sealed = len(run)
                    if size >= RUN_BYTES:
                        yield run
                        run, size, sealed = [], 0, 0
        except InvalidInputError as error:
            refused.setdefault(feed, f"the lake's copy is damaged: {error}")
        if sealed:
            yield run[:sealed]


def _chain(feed: str, rows: Iterable[Row]) -> Iterator[Record]:
    is_main, window = ids.is_main_feed(feed), format_of(feed).seal_window
    before, unsealed_bytes = None, 0
    for _, first, last, id, previous, sealed, body, cause in rows:
        if cause is not None:
            raise InvalidMessageError(cause)
        digest = ids.message_hash(id) or ids.parse_message_id(id)
        content = _content(body) if is_main else None
        record = Record(
            feed, first, last, digest, ids.message_hash(previous), body, sealed, content
        )
        if before is not None:
            check_follows(record, before.last, before.id)
        unsealed_bytes = 0 if sealed else unsealed_bytes + len(body)
        if unsealed_bytes > window:
            return  # What vouched for these blocks lies on another branch.
        yield (before := record)


def _content(body: bytes) -> dict[str, Any] | None:
    match canonical.loads(body):
        case {"content": content}:
            return content if type(content) is dict else None
    raise InvalidMessageError("a row's text is not a message")


def _size_of(run: list[Record]) -> int:
    return sum([len(record.body) for record in run])


def append_runs(
    db: sqlite3.Connection, runs: list[list[Record]], own_id: str, written: Written
) -> None:
    now_ms = time.time_ns() // 10**6
    for run in runs:
        feed = run[0].feed
        is_own = ids.author_of(feed) == own_id
        appended = receiving.import_run(db, run, now_ms, own_id)
        if is_own and appended.fork is None and appended.duplicates < len(run):
            # The lake may itself be behind what this key has signed.
            publish_locks.place(db, feed, run[-1].last)
        if appended.added:
            written.feeds += feed != written.last_grown
            written.messages += appended.added[-1].last - appended.added[0].first + 1
            written.last_grown = feed
        elif appended.fork is not None:
            cause = f"the home holds another history of it, at sequence {appended.fork.sequence}"
            written.refused.setdefault(feed, cause)
        elif appended.diverges:
            written.refused.setdefault(feed, "the home holds another history of it")
        elif appended.duplicates < len(run):
            cause = f"the home's copy ends at {appended.head.sequence}, before the lake's starts"
            written.refused.setdefault(feed, cause)
