"""The holds on own feeds, kept in memory and saved to the store as they change."""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial

from ebt_node.storage.db.committer import Committer
from ebt_node.storage.feeds import publish_locks
from ebt_node.storage.feeds.publish_locks import PublishLock


class Holds:
    """A change is in force at once. Many are then saved by one call of `save`."""

    def __init__(self, committer: Committer, stored: dict[str, PublishLock]) -> None:
        self._committer = committer
        self._by_feed = stored
        self.by_feed: Mapping[str, PublishLock] = stored
        # The feeds whose holds differ from the store's, and those that it has failed to take.
        self._unsaved: set[str] = set()
        self._failed: set[str] = set()

    def put(self, feed: str, held: PublishLock | None) -> None:
        """None lifts the hold."""
        if self._by_feed.get(feed) == held:
            return
        if held is None:
            del self._by_feed[feed]
        else:
            self._by_feed[feed] = held
        self._unsaved.add(feed)

    def save(self) -> None:
        if self._unsaved:
            changes = {feed: self._by_feed.get(feed) for feed in self._unsaved}
            self._unsaved = set()
            saving = self._committer.submit(partial(publish_locks.update, changes=changes))
            saving.add_done_callback(partial(self._note_failure, changes))

    def retry(self) -> None:
        """Call this once the store has taken something else."""
        if self._failed:
            self._unsaved, self._failed = self._unsaved | self._failed, set()
            self.save()

    def _note_failure(self, feeds: Iterable[str], saving: asyncio.Future[None]) -> None:
        if saving.exception() is not None:
            self._failed.update(feeds)
