"""Sets the rules by which own logs are trimmed, and runs them."""

import math
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ebt_node.errors import InvalidInputError, PublishRefusedError, StorageError
from ebt_node.node.arguments import whole_number
from ebt_node.node.feeds.events import Stored
from ebt_node.node.feeds.known_receipts import ReceiptsCounted
from ebt_node.node.feeds.worklist import Worklist
from ebt_node.node.logs.asks import Asks
from ebt_node.node.logs.receipt_reports import ReceiptReports
from ebt_node.node.logs.trimmer import Trimmer
from ebt_node.node.runtime import Alarm, now, now_ms
from ebt_node.node.runtime import log as logger
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import reading, retention
from ebt_node.storage.feeds.retention import Due, Rule
from ebt_node.storage.formats.records import MAX_SEQUENCE
from ebt_node.storage.keys import ids

# All the appends and receipts of this long share one trim.
PAUSE_SECONDS = 2.0
# The loop's clock stands still while the machine sleeps, and the date may be set meanwhile.
LONGEST_WAIT_SECONDS = 600.0
MAX_DAYS = 1_000_000


@dataclass(frozen=True, slots=True)
class Retained:
    """A log's rule, just set and run."""

    log: str
    # None if every entry is kept.
    rule: Rule | None
    # The first entry that is held.
    first: int
    # What the owner should know of this rule, a sentence each.
    warnings: list[str]


def rule_from(
    readers: Sequence[str], entries: int | None, days: float | None, *, keep_all: bool
) -> Rule | None:
    if entries is not None:
        entries = min(whole_number("entries", entries, 0), MAX_SEQUENCE)
    if days is not None and not (type(days) in (int, float) and 0 <= days <= MAX_DAYS):
        raise InvalidInputError(f"days must be a number from 0 to {MAX_DAYS:,}, not {days!r}")
    if not readers and entries is None and days is None:
        if keep_all:
            return None
        # An empty list of readers is more likely a slip than a wish to end the rule.
        raise InvalidInputError("the rule has no condition; give one, or `all` to end the rule")
    if keep_all:
        raise InvalidInputError("`all` keeps every entry, so it takes no condition; give only one")
    return Rule(list(dict.fromkeys(readers)), entries, days)


class Retention:
    """Runs each rule at the start, after appends and receipts, and as its entries grow old."""

    def __init__(
        self,
        reports: ReceiptReports,
        rules: dict[str, Rule],
        asks: Asks,
        trimmer: Trimmer,
        store: Store,
        committer: Committer,
    ) -> None:
        self._reports = reports
        self._rules = rules
        self._asks = asks
        self._trimmer = trimmer
        self._store = store
        self._committer = committer
        self._work = Worklist(self._run, PAUSE_SECONDS)
        # The logs whose next entries wait only to grow old, each with the time.
        self._ageing: dict[str, float] = {}
        self._alarm = Alarm(self._on_alarm)

    async def start(self) -> None:
        """A full or damaged store must still open, so that it can be put right."""
        self._work.add(self._rules)
        with suppress(StorageError):
            await self.settle()
            await self._trimmer.finish_last_trim()

    async def retain(self, log: str, rule: Rule | None) -> Retained:
        readers = rule.until_held_by if rule else []
        self._asks.check(readers)
        await self._asks.ask(log, readers)
        former = self._rules[log].until_held_by if log in self._rules else []
        saving = partial(retention.set_rule, log=log, rule=rule)
        await self._committer.submit(saving, lambda _: self._on_saved(log, rule))
        # A hold must not keep the owner from ending a rule, and a stale ask does no harm.
        with suppress(PublishRefusedError):
            await self._asks.withdraw(log, list(set(former).difference(readers)))
        await self.settle()
        warnings = await self._store.read(self._reports.never_to_come, log, readers)
        for warning in warnings:
            logger.warning("%s", warning)
        if rule is not None and not readers:
            warnings.append(
                "this rule waits for no receipt, so it deletes entries even if no other node has"
                " them; add --until-held-by to prevent that"
            )
        head = await self._store.read(reading.head, log)
        return Retained(ids.split_key(log)[1] or "", rule, head.first, warnings)

    async def settle(self) -> None:
        """Wait until all that the rules allow at this moment has been trimmed."""
        await self._work.settle()

    async def close(self) -> None:
        self._alarm.stop()
        await self._work.close()

    def on_stored(self, event: Stored) -> None:
        if self._rules:
            self._work.add(run.feed for run in event.runs if run.feed in self._rules)

    def on_counted(self, event: ReceiptsCounted) -> None:
        self._work.add(log for log in event.logs if log in self._rules)

    def _on_saved(self, log: str, rule: Rule | None) -> None:
        self._rules.pop(log, None)
        if rule is not None:
            self._rules[log] = rule
            self._work.add([log])

    def _on_alarm(self) -> None:
        at = now_ms()
        self._work.add(log for log, due_ms in self._ageing.items() if due_ms <= at)
        if later := [due_ms for due_ms in self._ageing.values() if due_ms > at]:
            self._wake_at(min(later))

    def _wake_at(self, due_ms: float) -> None:
        seconds = math.ceil((due_ms - now_ms()) / 1000)
        self._alarm.set(now() + min(seconds, LONGEST_WAIT_SECONDS))

    async def _run(self, logs: list[str]) -> None:
        """A read comes first, since most of the time there is nothing to commit."""
        found = await self._store.read(_due, logs)
        for log, due in found.items():
            self._ageing.pop(log, None)
            if due.next_ms is not None:
                self._ageing[log] = due.next_ms
                self._wake_at(due.next_ms)
        if ripe := [log for log, due in found.items() if due.first]:
            # The rule may have changed since the read, so it is judged again.
            await self._trimmer.drop(
                lambda db: {log: due.first for log, due in _due(db, ripe).items() if due.first}
            )


def _due(db: sqlite3.Connection, logs: list[str]) -> dict[str, Due]:
    """A damaged log holds up no other, and no sync."""
    found = {}
    for log in logs:
        try:
            found[log] = retention.due(db, log, now_ms())
        except reading.DamagedRecordError as error:
            logger.warning("a rule cannot run: %s", error)
    return found
