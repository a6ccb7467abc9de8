"""Tells a reader that wants a whole log when it holds only the end."""

import sqlite3
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass

from ebt_node.replication.holdings import Holdings
from ebt_node.storage.db.store import Store
from ebt_node.storage.feeds import reading, receipts, roles, signed_trims
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.feeds.roles import Role
from ebt_node.storage.feeds.signed_trims import Honours

MAX_LOGS_NAMED = 5
# It is not offered to a reader that has given receipts, since that can have no window.
_DO_WITHOUT = ", or request the log with --keep to do without"


@dataclass(frozen=True, slots=True)
class MissingPast:
    """Gives a sentence for each such log. What was dropped on purpose is not missing."""

    store: Store
    holdings: Holdings
    keyring: Keyring
    honours: Honours

    async def of_log(self, log: str) -> list[str]:
        return await self.store.read(self._describe, [log]) if self._may_lack(log) else []

    async def of_all(self, among: Container[str] | None = None) -> list[str]:
        tails = self.holdings.heads.firsts
        logs = [log for log in tails if (among is None or log in among) and self._may_lack(log)]
        return await self.store.read(self._describe, logs) if logs else []

    def is_possible(self, db: sqlite3.Connection, log: str) -> bool:
        """By the store alone. If so, it remains to be seen whether the log is fetched."""
        has_window = db.execute("SELECT 1 FROM feeds WHERE key = ? AND keep", (log,)).fetchone()
        return not has_window and bool(self._describe(db, [log]))

    def _may_lack(self, log: str) -> bool:
        holdings = self.holdings
        return (
            log in holdings.wanted
            and log not in holdings.windows
            and holdings.author_of(log) != holdings.own_id
            and holdings.wanted_from(log) < holdings.head(log).first
        )

    def _describe(self, db: sqlite3.Connection, logs: list[str]) -> list[str]:
        found = []
        for log in logs:
            start, first = signed_trims.floor(db, log, self.honours), reading.head(db, log).first
            with suppress(reading.DamagedRecordError):  # Reading it will say so.
                if start < first and roles.role(db, self.keyring, log) is not Role.CARRIER:
                    cure = "" if receipts.promised(db, log) else _DO_WITHOUT
                    found.append(
                        f"entries {start} to {first - 1} of {log} are missing, and no peer has"
                        f" given them so far; sync with one that has them{cure}"
                    )
            if len(found) > MAX_LOGS_NAMED:
                return [*found[:MAX_LOGS_NAMED], "more logs lack their first entries"]
        return found
