"""Keeps the index of grants close behind the main feeds of authors who have logs."""

from dataclasses import dataclass
from functools import partial

from ebt_node.node.feeds.events import Stored
from ebt_node.replication.holdings import Holdings
from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds.keyring import Keyring
from ebt_node.storage.keys import ids

# Whoever needs a key tries about this many messages beyond the index. A short feed needs none.
MAX_UNINDEXED = 64


@dataclass(frozen=True, slots=True)
class GrantIndex:
    """A log with many readers makes many grants, and few of them are to us."""

    keyring: Keyring
    committer: Committer
    holdings: Holdings

    def on_stored(self, event: Stored) -> None:
        for run in () if event.signed_here else event.runs:
            if not run.added or not ids.is_main_feed(run.feed) or run.feed == self.keyring.own_id:
                continue
            is_due = (run.added[0].first - 1) // MAX_UNINDEXED != run.head.sequence // MAX_UNINDEXED
            if is_due and len(self.holdings.feeds_of(run.feed)) > 1:
                self.committer.submit_quietly(partial(self.keyring.index, author=run.feed))
