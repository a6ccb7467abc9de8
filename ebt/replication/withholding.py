"""Stops serving the feeds of an author whose blocks we have stopped learning.

A feed that we fetch brings its author's blocks with it. One that we only hold does not, so it is
withheld. An imported feed is an exception until we hear that it has gone on. The same news
withholds a fetched feed while fetching is paused.
"""

from collections.abc import Iterable, Mapping

from ebt_node.netproto.ebt.frames import Note
from ebt_node.replication.core import Ebt


class Withholding:
    """Tells the EBT machine whose feeds to withhold, and keeps the list of imported authors."""

    def __init__(self, ebt: Ebt, imported: set[str]) -> None:
        self._ebt = ebt
        self._holdings = ebt.holdings
        self._imported = imported
        self.no_longer_imported: set[str] = set()

    def take_no_longer_imported(self) -> set[str]:
        """The authors to take off the stored list."""
        authors, self.no_longer_imported = self.no_longer_imported, set()
        return authors

    def start(self, now: float) -> None:
        """Call this once it is known what is fetched, and before any peer connects."""
        holdings = self._holdings
        unwanted = (holdings.author_of(f) for f in holdings.wanted.others() if f in holdings.heads)
        for author in {a for a in unwanted if a not in holdings.wanted} - self._imported:
            self._ebt.withhold(author, True, now)

    def review(self, author: str, now: float) -> None:
        """We have begun or ceased to fetch the author's main feed, or to hold anything of it."""
        is_unwanted = author not in self._holdings.wanted and self._holdings.holds_any_of(author)
        if not is_unwanted:
            self._forget_import(author)
        self._ebt.withhold(author, is_unwanted and author not in self._imported, now)

    def on_imported(self, author: str, now: float) -> None:
        self._imported.add(author)
        self.no_longer_imported.discard(author)
        self.review(author, now)

    def hear(
        self, peer: str, notes: Mapping[str, Note | None], now: float, *, dialled: bool
    ) -> None:
        """Withhold the feeds that these notes show to have grown.

        A stranger is believed only about its own feed, or anyone could empty an archive.
        """
        holdings, paused = self._holdings, self._ebt.fetching.paused
        if not (self._imported or paused):
            return
        for feed in notes if dialled or peer in holdings.wanted else [peer]:
            if feed in self._imported or (paused and feed in holdings.wanted):
                note = notes.get(feed)
                if note is not None and note.sequence > holdings.head(feed).sequence:
                    self._on_outdated(feed, now)

    def pause(self, behind: Iterable[str], now: float) -> None:
        """Fetching has paused, with these feeds known to have gone on."""
        for feed in behind:
            self._on_outdated(feed, now)

    def resume(self, now: float) -> None:
        for author in [one for one in self._holdings.withheld if one in self._holdings.wanted]:
            self.review(author, now)

    def _on_outdated(self, feed: str, now: float) -> None:
        holdings = self._holdings
        if feed == holdings.author_of(feed) != holdings.own_id and holdings.holds_any_of(feed):
            self._forget_import(feed)
            self._ebt.withhold(feed, True, now)

    def _forget_import(self, author: str) -> None:
        if author in self._imported:
            self._imported.remove(author)
            self.no_longer_imported.add(author)
