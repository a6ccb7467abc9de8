"""Puts an archive's records in order on disk, and authenticates them in batches."""

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

from ebt_node.errors import InvalidMessageError
from ebt_node.storage.archive.ndjson import Found
from ebt_node.storage.formats.feed_format import FeedFormat
from ebt_node.storage.formats.records import Checked, Record, not_covered
from ebt_node.storage.formats.registry import check_runs, format_of
from ebt_node.storage.formats.seals import covered_ids

BATCH_BYTES = 256 << 10

# Records that follow one another, each with the lines that hold it.
_Run = list[tuple[Record, list[int]]]


@dataclass(slots=True)
class Candidate:
    """One body, with each line that holds it and the key that the line gives it."""

    feed: str
    body: bytes
    lines: list[tuple[int, bytes | None]]


@dataclass(slots=True)
class Verdicts:
    """The runs that verified, and each rejected line with its cause."""

    runs: list[_Run] = field(default_factory=list)
    rejected: list[tuple[int, str]] = field(default_factory=list)


class Sorter:
    """Sorts records by feed and sequence, in a temporary file that even a crash does not leave.

    Any thread may call it, one at a time.
    """

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE found (line, feed, first, body, claimed_id)"
        )

    def add(self, found: Iterable[Found]) -> int:
        """Returns how many there were."""
        return self._db.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?)", found).rowcount

    def batches(self) -> Iterator[list[Candidate]]:
        """Batches that can be checked apart: none ends on a block that needs a later signature."""
        batch: list[Candidate] = []
        size = 0
        for candidate in self._in_order():
            batch.append(candidate)
            size += len(candidate.body)
            if size >= BATCH_BYTES and _may_end_batch(candidate, size):
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def close(self) -> None:
        self._db.close()

    def _in_order(self) -> Iterator[Candidate]:
        self._db.execute("CREATE INDEX in_order ON found (feed, first)")
        query = "SELECT feed, first, line, body, claimed_id FROM found ORDER BY feed, first, rowid"
        for (feed, _), rows in groupby(self._db.execute(query), lambda row: row[:2]):
            alike: dict[bytes, Candidate] = {}
            for _, _, line, body, claimed_id in rows:
                alike.setdefault(body, Candidate(feed, body, [])).lines.append((line, claimed_id))
            yield from alike.values()


def check(batch: list[Candidate]) -> Verdicts:
    """Verify each record, and chain the good ones into runs that the store can take."""
    verdicts = Verdicts()
    feeds = [(feed, list(its)) for feed, its in groupby(batch, attrgetter("feed"))]
    signed_singly = (its for feed, its in feeds if not format_of(feed).seal_window)
    verified = iter(check_runs([(one.feed, [one.body]) for its in signed_singly for one in its]))
    for feed, candidates in feeds:
        feed_format, read = format_of(feed), []
        is_sealed_later = feed_format.seal_window > 0
        for candidate in candidates:
            checked = _parsed(feed_format, candidate) if is_sealed_later else next(verified)
            read += _with_lines(candidate, checked, verdicts)
        verdicts.runs += _valid_runs(feed, read, verdicts) if is_sealed_later else _runs(read)
    return verdicts


def _may_end_batch(last: Candidate, size: int) -> bool:
    feed_format = format_of(last.feed)
    return (
        not feed_format.seal_window
        or feed_format.is_signed(last.body)
        or size - len(last.body) > BATCH_BYTES + 2 * feed_format.seal_window
    )


def _runs(in_order: _Run) -> list[_Run]:
    # Each run that is still open, by the id of its last record.
    open_runs: dict[bytes | None, _Run] = {}
    runs: list[_Run] = []
    for record, lines in in_order:
        run = open_runs.pop(record.previous, None)
        if run is None or run[-1][0].last + 1 != record.first:
            runs.append(run := [])
        run.append((record, lines))
        open_runs[record.id] = run
    return runs


def _valid_runs(feed: str, blocks: _Run, verdicts: Verdicts) -> list[_Run]:
    trial = Verdicts()
    runs = [_vouched_for(feed, run, trial) for run in _runs(blocks)]
    if not trial.rejected:
        return runs
    # A bad block must not cost the good ones after it, or on a branch beside it.
    signed = {record.id for record, _ in blocks if format_of(feed).is_signed(record.body)}
    links = ((*record[:5], len(record.body), record.id in signed) for record, _ in blocks[::-1])
    valid = signed.union(covered_ids(links))
    for record, lines in blocks:
        if record.id not in valid:
            verdicts.rejected += [(line, not_covered(record.first)) for line in lines]
    runs = _runs([block for block in blocks if block[0].id in valid])
    return [checked for run in runs if (checked := _vouched_for(feed, run, verdicts))]


def _parsed(feed_format: FeedFormat, block: Candidate) -> Checked:
    try:
        return Checked([feed_format.parse(block.body)])
    except InvalidMessageError as error:
        return Checked([], error)


def _with_lines(candidate: Candidate, checked: Checked, verdicts: Verdicts) -> _Run:
    """The candidate's record, if it is good, with the lines that give it its true id."""
    if not checked.records:
        verdicts.rejected += [(line, str(checked.error)) for line, _ in candidate.lines]
        return []
    (record,) = checked.records
    lines = []
    for line, claimed_id in candidate.lines:
        if claimed_id in (None, record.id):
            lines.append(line)
        else:
            verdicts.rejected.append((line, 'the "key" is not the id of the message'))
    return [(record, lines)] if lines else []


def _vouched_for(feed: str, run: _Run, verdicts: Verdicts) -> _Run:
    records, error = format_of(feed).check(feed, [record.body for record, _ in run])
    verdicts.rejected += [(line, str(error)) for _, lines in run[len(records) :] for line in lines]
    return [(record, lines) for record, (_, lines) in zip(records, run, strict=False)]
