"""Stops serving the feeds of an author whose blocks we have stopped learning.

A feed that we fetch brings its author's blocks with it. One that we only hold does not. So it is
withheld once we stop fetching it, or, if it was imported, once we hear that it has gone on.
"""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from ebt_node.netproto.ebt.frames import Note
from ebt_node.node.feeds.committer import Committer
from ebt_node.replication.core import Ebt
from ebt_node.storage import withheld


class Withholding:
    """Tells the replicator whose feeds to withhold, and remembers that across restarts."""

    def __init__(self, ebt: Ebt, committer: Committer, now: Callable[[], float]) -> None:
        self._ebt = ebt
        self._committer = committer
        self._now = now

    def review(self, author: str, *, fetched: bool) -> None:
        """We have begun or ceased to fetch the author's main feed."""
        self._set(author, not fetched and self._ebt.holdings.holds_any_of(author))

    def hear(self, peer: str, notes: Mapping[str, Note | None], *, dialled: bool) -> None:
        """A stranger is believed only about its own feed, or anyone could empty an archive."""
        holdings = self._ebt.holdings
        wanted = holdings.wanted
        for feed in notes if dialled or peer in wanted else [peer]:
            if feed in wanted or (note := notes.get(feed)) is None:
                continue
            if note.sequence > holdings.head(feed).sequence and holdings.author_of(feed) == feed:
                self.review(feed, fetched=False)

    def release(self, author: str) -> None:
        """The owner has brought in more of the author's main feed, or has deleted all of it."""
        self._set(author, False)

    def _set(self, author: str, withholding: bool) -> None:
        if (author in self._ebt.holdings.withheld) != withholding:
            self._ebt.withhold(author, withholding, self._now())
            save = partial(withheld.save, author=author, is_withheld=withholding)
            self._committer.submit(save).add_done_callback(asyncio.Future.exception)
