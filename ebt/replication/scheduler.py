"""Decides which feeds and logs are fetched, and tells the EBT machine as that changes.

One follow can bring thousands of feeds within reach. So an input does at once only what it names,
and the driver calls `advance` for the rest, a slice at a time.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain, filterfalse
from typing import NamedTuple

from ebt_node.replication.core import Ebt
from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.members import Replay
from ebt_node.replication.tables import FeedMap
from ebt_node.replication.withholding import Withholding
from ebt_node.storage.feeds.edges import Edges
from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW
from ebt_node.storage.feeds.kept_blocks import KeptBlock
from ebt_node.storage.feeds.kept_members import KeptList
from ebt_node.storage.feeds.writing import Appended, id_prefix
from ebt_node.storage.formats.records import Head
from ebt_node.storage.keys import ids

# What was asked for by hand is fetched as early as what we follow.
_REQUESTED_PRIORITY = 1
# How many feeds one slice looks at, with few peers. That takes a few milliseconds.
FEEDS_A_SLICE = 500


class Scope(NamedTuple):
    """How much to fetch: the feeds within so many hops, and their logs that match a pattern."""

    hops: int
    logs: Sequence[str]


class SchedulerState(NamedTuple):
    """What a store says about the feeds to fetch and to keep back."""

    edges: dict[str, Edges]
    # Feeds and logs that were asked for by hand, with how many entries to keep (0: all).
    requests: dict[str, int]
    announced_logs: list[str]
    kept_blocks: list[KeptBlock]
    imported: set[str]
    # Feeds that were dropped to stay within the disk budget, with the priority that each had.
    evicted: dict[str, int]
    # The feed that names the members, and its list if that feed has been cut short.
    members_of: str | None
    kept_list: KeptList | None


class Scheduler:
    """Turns follows, blocks and requests into the feeds that the EBT machine wants and shares."""

    def __init__(self, ebt: Ebt, state: SchedulerState, scope: Scope, now: float) -> None:
        """Call `advance` until it is done, and then `start`."""
        self._ebt = ebt
        self._own_id = ebt.holdings.own_id
        # The node's own scope, then that of each sync that asks for more.
        self._scopes = [scope]
        self._patterns = set(scope.logs)
        # For each author, the blocks that hold until its feed is whole again.
        self._kept: dict[str, dict[str, KeptBlock]] = {}
        # Each author's logs that are announced or requested.
        self._logs: dict[str, dict[str, None]] = {}
        logs = list(filterfalse(ids.is_main_feed, state.requests))
        self._logs_requested = Counter(map(ids.author_of, logs))
        self._members = ebt.holdings.members
        self._members.start_over(state.members_of)
        self._changed_members: list[str] = []
        self._reviewed: dict[str, None] = {}
        # The feeds and logs to look at again. A main feed brings its logs after it.
        self._due: OrderedDict[str, None] = OrderedDict()
        # None unless the feed that names the members is shorter than it has been.
        self._replay: Replay | None = None
        self.graph = FollowGraph(self._own_id, scope.hops, state.edges, state.members_of)
        self.withholding = Withholding(ebt, state.imported)
        self.requests = FeedMap(ebt.holdings.numbers, state.requests)
        # An evicted feed is left alone, unless it comes nearer than it was when it was dropped.
        self.evicted = state.evicted
        self._own_contacts_changed = False
        self._keep(state.kept_blocks, now)
        self._note_logs([*state.announced_logs, *logs])
        for author, edges in state.edges.items():
            if blocked := edges.of_kind(BLOCK):
                self._apply_blocks(author, dict.fromkeys(blocked, BLOCK), now)
        self._load_members(state.kept_list, now)
        self._review_later([self._own_id, *map(ids.author_of, state.requests)])

    def start(self, now: float) -> None:
        self._reviewed = {}
        self.withholding.start(now)

    def has_work(self) -> bool:
        """Whether `advance` or any `take_…` has something to do. A live message leaves none."""
        news = self._reviewed or self._changed_members or self._own_contacts_changed
        is_due = self._due or not self.graph.is_settled
        return bool(is_due or news or self.withholding.no_longer_imported)

    def advance(self, now: float) -> bool:
        """Do a slice of what the inputs have left to do. True if there is more."""
        due, graph = self._due, self.graph
        if not graph.is_settled:
            self._review_later(graph.settle(FEEDS_A_SLICE))
        left = self._ebt.slice_of(FEEDS_A_SLICE)
        while due and left:
            feed, _ = due.popitem(last=False)
            author, left = ids.author_of(feed), left - 1
            self._review_feeds(author, [feed], now)
            if feed == author:
                self._reviewed[author] = None
                self._review_later(self._logs.get(author, ()))
        self._ebt.is_choosing = bool(due) or not graph.is_settled
        return self._ebt.is_choosing

    @property
    def hops(self) -> int:
        return self._scopes[0].hops

    def take_own_contacts_changed(self) -> bool:
        """Whether our own follows or blocks have changed since the last call."""
        changed, self._own_contacts_changed = self._own_contacts_changed, False
        return changed

    def take_changed_members(self) -> list[str]:
        """Those who may have been admitted or revoked since the last call."""
        changed, self._changed_members = self._changed_members, []
        return changed

    def take_reviewed(self) -> list[str]:
        """The authors who may have moved, or been shut out or let in, since the last call."""
        reviewed, self._reviewed = self._reviewed, {}
        return list(reviewed)

    def set_members_of(self, feed: str | None, kept: KeptList | None, now: float) -> None:
        self._end_replay(now)
        self._review_later(self._members.revoked)
        self._members.start_over(feed)
        self._load_members(kept, now)
        self._review_later(self._members.revoked)
        self._review_later(map(ids.author_of, self.evicted))
        self._apply_scopes()

    def stored(
        self, run: Appended, edges: Mapping[str, int], now: float, *, signed_here: bool
    ) -> None:
        """A run that says `edges` is on disk. Its blocks take effect before it can be sent."""
        author = run.feed
        if self._replay is not None and author == self._members.feed:
            if self._replay.is_over_after(run, edges):
                self._end_replay(now)
            edges = edges if signed_here else {}
        if edges:
            self._change_edges(author, edges, now)
        if author in self._kept:
            arrived = {record.last: id_prefix(record.id) for record in run.added}
            lapsed = [
                block.contact
                for block in self._kept[author].values()
                if block.until in arrived and block.id_prefix in (None, arrived[block.until])
            ]
            self._lapse(author, lapsed, now)
        if logs := run.indexed.logs:
            self._note_logs(logs)
            self._review_feeds(author, logs, now)
        self._ebt.stored(run.feed, run.head, now)
        if run.imported:
            self.withholding.on_imported(ids.author_of(run.feed), now)

    def dropped(
        self,
        feed: str,
        head: Head,
        edges: Mapping[str, int],
        kept: Iterable[KeptBlock],
        kept_list: KeptList | None,
        now: float,
    ) -> None:
        """A feed was cut short. It says only `edges` now, and the blocks `kept` stay in force."""
        self._ebt.dropped(feed, head, now)
        if feed == (author := ids.author_of(feed)):
            self._keep(kept, now)
            if feed == self._members.feed:
                self._replay = None if kept_list is None else Replay(kept_list, edges)
                edges = _in_force(kept_list, edges)
            self._replace_edges(author, edges, now)
        if not self._ebt.holdings.holds_any_of(author):
            self.withholding.review(author, now)

    def lift_kept_block(self, contact: str, now: float) -> None:
        if contact in self._kept.get(self._own_id, ()):
            self._lapse(self._own_id, [contact], now)

    def request(self, feeds: Sequence[str], keep: int | None, now: float) -> None:
        """With `keep` None, the requests end."""
        self._note_logs(feeds)
        for feed in feeds:
            author = ids.author_of(feed)
            before = self.priority(author), author in self.evicted
            if feed != author:
                self._logs_requested[author] += (keep is not None) - (feed in self.requests)
            self.requests.discard(feed)
            self.evicted.pop(feed, None)
            self.evicted.pop(author, None)
            if keep is not None:
                self.requests[feed] = keep
            if (self.priority(author), False) != before:
                self._review([author], now)
            if feed != author:
                self._review_feeds(author, [feed], now)

    def set_hops(self, hops: int) -> None:
        self._scopes[0] = self._scopes[0]._replace(hops=hops)
        self._apply_scopes()

    def widen(self, scope: Scope) -> None:
        """Fetch at least this much, until `narrow` is called with it."""
        self._scopes.append(scope)
        self._apply_scopes()

    def narrow(self, scope: Scope) -> None:
        self._scopes.pop(self._scopes.index(scope, 1))
        self._apply_scopes()

    def set_evicted(self, feeds: dict[str, int], now: float) -> None:
        changed, self.evicted = feeds.items() ^ self.evicted.items(), feeds
        for feed, _ in changed:
            if ids.is_main_feed(feed):
                self._review([feed], now)
            elif feed in self._logs.get(author := ids.author_of(feed), ()):
                self._review_feeds(author, [feed], now)

    def is_evicted(self, feed: str, priority: int) -> bool:
        """A log goes with its main feed, which says whom the author blocks."""
        keys = () if feed == self._members.feed else (feed, ids.author_of(feed))
        return any(key in self.evicted and priority >= self.evicted[key] for key in keys)

    def priority(self, author: str) -> int | None:
        """The lowest is fetched first. None if the author's feeds are not fetched at all."""
        if self._ebt.holdings.is_shunned(author) and author != self._own_id:
            return None
        distance = self.graph.distances.get(author, -1)
        # Whoever fetches a log needs the main feed too, which says whom the author blocks.
        if author in self.requests or self._logs_requested[author]:
            return 0 if distance == 0 else _REQUESTED_PRIORITY
        return distance if distance >= 0 else None

    def _apply_scopes(self) -> None:
        self.graph.set_reach(max(scope.hops for scope in self._scopes), self._members.feed)
        patterns = {pattern for scope in self._scopes for pattern in scope.logs}
        if patterns != self._patterns:
            self._patterns = patterns
            self._review_later(chain.from_iterable(self._logs.values()))

    def _change_edges(self, author: str, edges: Mapping[str, int | None], now: float) -> None:
        self._apply_blocks(author, edges, now)
        self.graph.update(author, edges)
        # These two can stop a feed whatever its distance, and even if it is requested.
        if author in (self._own_id, self._members.feed):
            self._review(filter(self._ebt.holdings.is_shunned, edges), now)
            self._review_later(edges)

    def _replace_edges(self, author: str, edges: Mapping[str, int], now: float) -> None:
        before = dict.fromkeys(self.graph.edges_of(author))
        self._change_edges(author, before | dict(edges), now)

    def _load_members(self, kept: KeptList | None, now: float) -> None:
        if (feed := self._members.feed) is None:
            return
        if kept is not None:
            held = self.graph.edges_of(feed)
            self._replay = Replay(kept, held)
            self._replace_edges(feed, _in_force(kept, held), now)
        edges = dict(self.graph.edges_of(feed))
        self._apply_blocks(feed, dict.fromkeys(self._kept.get(feed, ())) | edges, now)
        self._changed_members = []  # No peer is connected yet, or the caller looks at them all.

    def _end_replay(self, now: float) -> None:
        replay, self._replay = self._replay, None
        if replay is not None and self._members.feed is not None:
            self._replace_edges(self._members.feed, replay.edges, now)

    def _apply_blocks(self, author: str, edges: Mapping[str, int | None], now: float) -> None:
        self._own_contacts_changed |= author == self._own_id
        for contact, edge in edges.items():
            if contact != author:
                is_kept = contact in self._kept.get(author, ())
                self._ebt.block(author, contact, edge == BLOCK or is_kept, now)
                if author == self._members.feed:
                    self._members.set_edge(contact, BLOCK if is_kept else edge)
                    self._changed_members.append(contact)

    def _keep(self, blocks: Iterable[KeptBlock], now: float) -> None:
        for block in blocks:
            self._kept.setdefault(block.author, {})[block.contact] = block
            self._apply_blocks(block.author, {block.contact: BLOCK}, now)

    def _lapse(self, author: str, contacts: list[str], now: float) -> None:
        """What the author's feed says of these contacts counts again."""
        kept, edges = self._kept[author], self.graph.edges_of(author)
        for contact in contacts:
            del kept[contact]
        if not kept:
            del self._kept[author]
        self._apply_blocks(author, {contact: edges.get(contact) for contact in contacts}, now)
        self._review(contacts, now)

    def _note_logs(self, feeds: Iterable[str]) -> None:
        for log in filterfalse(ids.is_main_feed, feeds):
            self._logs.setdefault(ids.author_of(log), {})[log] = None

    def _review(self, authors: Iterable[str], now: float) -> None:
        """Look at these authors' main feeds now. If one is stopped, its logs stop with it."""
        for author in authors:
            self._reviewed[author] = None
            self._review_feeds(author, [author], now)
            if logs := self._logs.get(author):
                if author in self._ebt.holdings.wanted:
                    self._review_later(logs)
                else:
                    self._review_feeds(author, logs, now)

    def _review_later(self, feeds: Iterable[str]) -> None:
        self._due.update(dict.fromkeys(feeds))

    def _review_feeds(self, author: str, feeds: Iterable[str], now: float) -> None:
        priority, wanted = self.priority(author), self._ebt.holdings.wanted
        was_fetched = author in wanted
        for feed in feeds:
            if (
                priority is None
                or (self.evicted and self.is_evicted(feed, priority))
                or not self._is_chosen(author, feed)
            ):
                self._ebt.unwant(feed, now)
            else:
                self._ebt.want(feed, now, priority=priority, keep=self.requests.get(feed, 0))
        if (author in wanted) != was_fetched:
            self.withholding.review(author, now)

    def _is_chosen(self, author: str, feed: str) -> bool:
        name = ids.split_key(feed)[1]
        if name is None or author == self._own_id or feed in self.requests:
            return True
        return ids.is_log(feed) and any(fnmatchcase(name, pattern) for pattern in self._patterns)


def _in_force(kept: KeptList | None, edges: Mapping[str, int]) -> Mapping[str, int]:
    """A follow that damage has taken out of the kept list may have been revoked, so it is void."""
    if kept is None:
        return edges
    return {contact: edge for contact, edge in edges.items() if edge != FOLLOW} | kept.edges
