"""Decides which feeds and logs are fetched, and tells the replicator as that changes."""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import NamedTuple

from ebt_node.node.feeds.own_contacts import OwnContacts
from ebt_node.node.feeds.withholding import Withholding
from ebt_node.replication.core import Ebt
from ebt_node.replication.graph import FollowGraph
from ebt_node.storage.db import indexes, kept_blocks, reading
from ebt_node.storage.db.indexes import BLOCK
from ebt_node.storage.db.kept_blocks import KeptBlock
from ebt_node.storage.db.writing import Appended, id_prefix
from ebt_node.storage.keys import ids

# What was asked for by hand is fetched as early as what we follow.
_REQUESTED_PRIORITY = 1


class Remembered(NamedTuple):
    edges: dict[str, dict[str, int]]
    requests: dict[str, int]
    logs: list[str]
    kept_blocks: list[KeptBlock]


def remembered(db: sqlite3.Connection) -> Remembered:
    edges, logs = indexes.edges(db), indexes.announced_logs(db)
    return Remembered(edges, reading.requests(db), logs, kept_blocks.load(db))


class Interests:
    def __init__(
        self,
        ebt: Ebt,
        stored: Remembered,
        own_contacts: OwnContacts,
        withholding: Withholding,
        hops: int,
        log_patterns: Sequence[str],
        now: Callable[[], float],
    ) -> None:
        self._ebt = ebt
        self._own_id = ebt.holdings.own_id
        self._patterns = log_patterns
        # The hops and log patterns of the node itself, then of each sync that asks for more.
        self._reaches = [(hops, log_patterns)]
        self._now = now
        self._own_contacts = own_contacts
        self._withholding = withholding
        # For each author, the blocks that hold until its feed is whole again.
        self._kept: dict[str, dict[str, KeptBlock]] = {}
        stored.edges[self._own_id] = own_contacts.edges()
        self.graph = FollowGraph(self._own_id, hops, stored.edges)
        self._keep(stored.kept_blocks)
        # Requests made by hand, with how much to keep (0: all).
        self.requests = stored.requests
        self._requests_by_author = Counter(map(ids.author_of, self.requests))
        # Each author's logs that are announced or requested.
        self.logs: dict[str, dict[str, None]] = {}
        # Feeds that are left alone to stay within the disk budget, unless they come nearer than
        # the priority that they had when they were dropped.
        self.shed: dict[str, int] = {}
        self._note_logs([*stored.logs, *stored.requests])
        for author, edges in stored.edges.items():
            self._apply_blocks(author, {c: edge for c, edge in edges.items() if edge == BLOCK})
        self._review([*self.graph.distances, *map(ids.author_of, stored.requests)])
        withholding.start()

    def heard(self, appended: Appended) -> None:
        """Call this before the replicator learns of the messages: a block must come first."""
        author, said = appended.feed, appended.said
        edges = self._own_contacts.hear(appended) if author == self._own_id else said.edges
        if edges:
            self._change_edges(author, edges)
        if author in self._kept:
            arrived = {record.last: id_prefix(record.id) for record in appended.added}
            lapsed = [
                block.contact
                for block in self._kept[author].values()
                if block.until in arrived and block.id_prefix in (None, arrived[block.until])
            ]
            self._lapse(author, lapsed)
        if said.logs:
            self._note_logs(said.logs)
            self._review_feeds(author, said.logs)

    def replace_edges(
        self, author: str, edges: Mapping[str, int], kept: Iterable[KeptBlock]
    ) -> None:
        """The author's feed was cut short. It says only `edges` now, and `kept` stay in force."""
        self._keep(kept)
        if author == self._own_id:
            self._own_contacts.replace_public(edges)
            edges = self._own_contacts.edges()
        self._change_edges(author, dict.fromkeys(self.graph.edges.get(author, ())) | dict(edges))

    def lift_kept_block(self, contact: str) -> None:
        if contact in self._kept.get(self._own_id, ()):
            self._lapse(self._own_id, [contact])

    def request(self, feeds: Sequence[str], keep: int | None) -> None:
        for feed in feeds:
            author = ids.author_of(feed)
            self._requests_by_author[author] += (keep is not None) - (feed in self.requests)
            self.requests.pop(feed, None)
            self.shed.pop(feed, None)
            self.shed.pop(author, None)
            if keep is not None:
                self.requests[feed] = keep
        self._note_logs(feeds)
        self._review(map(ids.author_of, feeds))

    @contextmanager
    def widened(self, hops: int, log_patterns: Sequence[str]) -> Iterator[None]:
        """Fetch at least this much, for a while."""
        self._reaches.append((hops, log_patterns))
        try:
            self._apply_reaches()
            yield
        finally:
            self._reaches.remove((hops, log_patterns))
            self._apply_reaches()

    def _apply_reaches(self) -> None:
        before, hops = self.graph, max(hops for hops, _ in self._reaches)
        self.graph = FollowGraph(self._own_id, hops, before.edges)
        self._patterns = [pattern for _, patterns in self._reaches for pattern in patterns]
        self._review([*before.distances, *self.graph.distances, *map(ids.author_of, self.requests)])

    def set_shed(self, feeds: dict[str, int]) -> None:
        changed, self.shed = feeds.items() ^ self.shed.items(), feeds
        self._review(ids.author_of(feed) for feed, _ in changed)

    def is_shed(self, feed: str, priority: int) -> bool:
        """A log goes with its main feed, which says whom the author blocks."""
        keys = feed, ids.author_of(feed)
        return any(key in self.shed and priority >= self.shed[key] for key in keys)

    def _change_edges(self, author: str, edges: Mapping[str, int | None]) -> None:
        self._apply_blocks(author, edges)
        moved = self.graph.update(author, edges)
        # An own block stops a requested feed too, whose distance may be the same after it.
        self._review([*moved, *edges] if author == self._own_id else moved)

    def _apply_blocks(self, author: str, edges: Mapping[str, int | None]) -> None:
        now = self._now()
        for contact, edge in edges.items():
            if contact != author:
                is_kept = contact in self._kept.get(author, ())
                self._ebt.block(author, contact, edge == BLOCK or is_kept, now)

    def _keep(self, blocks: Iterable[KeptBlock]) -> None:
        for block in blocks:
            self._kept.setdefault(block.author, {})[block.contact] = block
            self._apply_blocks(block.author, {block.contact: BLOCK})

    def _lapse(self, author: str, contacts: list[str]) -> None:
        """What the author's feed says of these contacts counts again."""
        kept, edges = self._kept[author], self.graph.edges.get(author, {})
        for contact in contacts:
            del kept[contact]
        if not kept:
            del self._kept[author]
        self._apply_blocks(author, {contact: edges.get(contact) for contact in contacts})
        self._review(contacts)

    def _note_logs(self, feeds: Iterable[str]) -> None:
        for log in filter(ids.is_log, feeds):
            self.logs.setdefault(ids.author_of(log), {})[log] = None

    def _review(self, authors: Iterable[str]) -> None:
        for author in dict.fromkeys(authors):
            self._review_feeds(author, (author, *self.logs.get(author, ())))

    def _review_feeds(self, author: str, feeds: Iterable[str]) -> None:
        now, priority = self._now(), self.priority(author)
        wanted = self._ebt.holdings.wanted
        was_fetched = author in wanted
        for feed in feeds:
            if (
                priority is None
                or (self.shed and self.is_shed(feed, priority))
                or not self.is_chosen(author, feed)
            ):
                self._ebt.unwant(feed, now)
            else:
                self._ebt.want(feed, now, priority=priority, keep=self.requests.get(feed, 0))
        if (author in wanted) != was_fetched:
            self._withholding.review(author)

    def priority(self, author: str) -> int | None:
        if self._ebt.holdings.blocks(self._own_id, author):
            return None
        distance = self.graph.distances.get(author, -1)
        # Whoever fetches a log needs the main feed too, which says whom the author blocks.
        if self._requests_by_author[author]:
            return 0 if distance == 0 else _REQUESTED_PRIORITY
        return distance if distance >= 0 else None

    def is_chosen(self, author: str, feed: str) -> bool:
        name = ids.split_key(feed)[1]
        if name is None or author == self._own_id or feed in self.requests:
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._patterns)
