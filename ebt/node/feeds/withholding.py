"""Stops serving the feeds of an author whose blocks we have stopped learning.

A feed that we fetch brings its author's blocks with it. One that we only hold does not, so it is
withheld. An imported feed is an exception until we hear that it has gone on. The same news
withholds a fetched feed while fetching is paused.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from ebt_node.netproto.ebt.frames import Note
from ebt_node.replication.core import Ebt
from ebt_node.storage.db import imported
from ebt_node.storage.db.committer import Committer


class Withholding:
    """Tells the replicator whose feeds to withhold, and keeps the list of imported authors."""

    def __init__(
        self, ebt: Ebt, authors: set[str], committer: Committer, now: Callable[[], float]
    ) -> None:
        """`authors` are the imported ones."""
        self._ebt = ebt
        self._holdings = ebt.holdings
        self._imported = authors
        self._committer = committer
        self._now = now
        # Those that are still to be taken off the stored list.
        self._unsaved: set[str] = set()

    def start(self) -> None:
        """Call this once it is known what is fetched, and before any peer connects."""
        holdings = self._holdings
        unwanted = (holdings.author_of(f) for f in holdings.heads if f not in holdings.wanted)
        holdings.withheld = {a for a in unwanted if a not in holdings.wanted} - self._imported

    def review(self, author: str) -> None:
        """We have begun or ceased to fetch the author's main feed, or to hold anything of it."""
        is_unwanted = author not in self._holdings.wanted and self._holdings.holds_any_of(author)
        if not is_unwanted:
            self._forget_import(author)
        self._ebt.withhold(author, is_unwanted and author not in self._imported, self._now())

    def on_imported(self, author: str) -> None:
        self._imported.add(author)
        self._unsaved.discard(author)
        self.review(author)

    def hear(self, peer: str, notes: Mapping[str, Note | None], *, dialled: bool) -> None:
        """A stranger is believed only about its own feed, or anyone could empty an archive."""
        holdings, paused = self._holdings, self._ebt.fetching.paused
        if not (self._imported or paused):
            return
        for feed in notes if dialled or peer in holdings.wanted else [peer]:
            if feed in self._imported or (paused and feed in holdings.wanted):
                note = notes.get(feed)
                if note is not None and note.sequence > holdings.head(feed).sequence:
                    self._on_outdated(feed)

    def pause(self, behind: Iterable[str]) -> None:
        """Fetching has paused, with these feeds known to have gone on."""
        for feed in behind:
            self._on_outdated(feed)

    def resume(self) -> None:
        for author in self._holdings.withheld & self._holdings.wanted.keys():
            self.review(author)

    def _on_outdated(self, feed: str) -> None:
        holdings = self._holdings
        if feed == holdings.author_of(feed) != holdings.own_id and holdings.holds_any_of(feed):
            self._forget_import(feed)
            self._ebt.withhold(feed, True, self._now())

    def _forget_import(self, author: str) -> None:
        if author in self._imported:
            self._imported.remove(author)
            if not self._unsaved:
                asyncio.get_running_loop().call_soon(self._save)
            self._unsaved.add(author)

    def _save(self) -> None:
        """One commit for all of a loop turn. If it fails, later news mends it."""
        authors, self._unsaved = self._unsaved, set()
        saving = self._committer.submit(partial(imported.remove, authors=authors))
        saving.add_done_callback(asyncio.Future.exception)
