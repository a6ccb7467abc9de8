"""Puts an archive's records in order on disk, and authenticates them in batches."""

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from ebt_node.errors import InvalidMessageError
from ebt_node.storage.archive.ndjson import Found
from ebt_node.storage.formats import classic
from ebt_node.storage.formats.logs import LOGS, SEAL_WINDOW, covered_ids, not_covered
from ebt_node.storage.formats.records import Checked, Record
from ebt_node.storage.keys import ids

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
    runs: list[_Run] = field(default_factory=list)
    rejected: list[tuple[int, str]] = field(default_factory=list)


class Sorter:
    """Any thread may call it, one at a time. Its file vanishes with it, even after a crash."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE found (line, feed, first, body, claimed_id)"
        )

    def add(self, found: Iterable[Found]) -> int:
        """Returns how many there were."""
        return self._db.executemany("INSERT INTO found VALUES (?, ?, ?, ?, ?)", found).rowcount

    def batches(self) -> Iterator[list[Candidate]]:
        """Each can be checked by itself: none ends on a block that a later one could vouch for."""
        batch: list[Candidate] = []
        size = 0
        for candidate in self._in_order():
            batch.append(candidate)
            size += len(candidate.body)
            if size >= BATCH_BYTES and (
                not ids.is_log(candidate.feed)
                or LOGS.is_signed(candidate.body)
                or size - len(candidate.body) > BATCH_BYTES + 2 * SEAL_WINDOW
            ):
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
    verdicts = Verdicts()
    messages = ((one.feed, [one.body]) for one in batch if not ids.is_log(one.feed))
    next_message = iter(classic.check_runs(messages)).__next__
    for feed, candidates in groupby(batch, lambda candidate: candidate.feed):
        is_log, read = ids.is_log(feed), []
        for candidate in candidates:
            # A block's signature waits for its run.
            read += _filed(candidate, _parsed(candidate) if is_log else next_message(), verdicts)
        verdicts.runs += _valid_runs(feed, read, verdicts) if is_log else _runs(read)
    return verdicts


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
    signed = {record.id for record, _ in blocks if LOGS.is_signed(record.body)}
    links = ((*record[:5], len(record.body), record.id in signed) for record, _ in blocks[::-1])
    valid = signed.union(covered_ids(links))
    for record, lines in blocks:
        if record.id not in valid:
            verdicts.rejected += [(line, not_covered(record.first)) for line in lines]
    runs = _runs([block for block in blocks if block[0].id in valid])
    return [checked for run in runs if (checked := _vouched_for(feed, run, verdicts))]


def _parsed(block: Candidate) -> Checked:
    try:
        return Checked([LOGS.parse(block.body)])
    except InvalidMessageError as error:
        return Checked([], error)


def _filed(candidate: Candidate, checked: Checked, verdicts: Verdicts) -> _Run:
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
    records, error = LOGS.check(feed, [record.body for record, _ in run])
    verdicts.rejected += [(line, str(error)) for _, lines in run[len(records) :] for line in lines]
    return [(record, lines) for record, (_, lines) in zip(records, run, strict=False)]
