"""What we hold and want, and with whom each feed may be shared."""

from collections.abc import Callable, Container, Iterable, Mapping

from ebt_node.replication.heads import Heads
from ebt_node.replication.members import Members
from ebt_node.replication.tables import FeedMap
from ebt_node.storage.formats.records import Head

_UNWANTED = 1 << 30


class Holdings:
    """The head of each feed, which feeds are fetched, and who blocks whom."""

    def __init__(
        self,
        own_id: str,
        heads: Mapping[str, Head],
        author_of: Callable[[str], str],
        serve_unwanted: bool,
    ) -> None:
        self.own_id = own_id
        self.author_of = author_of
        self._serve_unwanted = serve_unwanted
        self.heads = heads if isinstance(heads, Heads) else Heads(heads.items(), author_of)
        self.head, self.numbers = self.heads.of, self.heads.numbers
        # The feeds that we fetch, each with its priority: the lowest is asked for first.
        self.wanted = FeedMap(self.numbers)
        # The logs of which we want only the last so many entries.
        self.windows: dict[str, int] = {}
        # For each log, the entries before this were dropped on purpose, and are not wanted back.
        self.floors: dict[str, int] = {}
        # For each peer, the authors who block it.
        self.blockers: dict[str, set[str]] = {}
        self.members = Members()
        # Authors whose feeds only they may have from us, since we may have missed their blocks.
        self.withheld: set[str] = set()
        # Each author's named logs that have been held or wanted.
        self._logs: dict[str, dict[str, None]] = {}
        for feed in self.heads:
            self._index(feed)

    @property
    def messages(self) -> int:
        return self.heads.messages

    @property
    def feed_count(self) -> int:
        """How many feeds an opening looks at."""
        return len(self.numbers.feeds)

    def wanted_from(self, feed: str) -> int:
        """The first entry of a log that we would like to hold."""
        window = self.windows.get(feed)
        start = self.head(feed).sequence - window + 1 if window else 1
        return max(start, self.floors.get(feed, 1))

    def may_skip(self, feed: str, restarts: Container[str]) -> bool:
        """Whether a log may go on from any later block. It loses nothing if it holds no entry."""
        if feed in self.windows or feed in restarts:
            return True
        return not self.head(feed).messages and self.author_of(feed) != feed

    def want(self, feed: str, priority: int) -> None:
        self.wanted[feed] = priority
        self._index(feed)

    def set_head(self, feed: str, head: Head) -> None:
        if head.sequence and feed not in self.heads.sequences:
            self._index(feed)
        self.heads.set(feed, head)

    def set_block(self, author: str, peer: str, blocking: bool) -> bool:
        """True if that changed anything."""
        if self.blocks(author, peer) == blocking:
            return False
        authors = self.blockers.setdefault(peer, set())
        authors ^= {author}
        if not authors:
            del self.blockers[peer]
        return True

    def blocks(self, author: str, peer: str) -> bool:
        return author in self.blockers.get(peer, ())

    def is_blocked(self, peer: str) -> bool:
        """Whether we block it ourselves."""
        return self.own_id in self.blockers.get(peer, ())

    def is_shunned(self, author: str) -> bool:
        """Whether we block it, or the feed of `members_of` has blocked or unfollowed it."""
        return author in self.members.revoked or self.is_blocked(author)

    def may_share(self, feed: str, peer: str) -> bool:
        """Every way of sending a feed asks this, so it is where a block keeps data back.

        A feed is not shared with a peer that its author blocks, nor at all if we block its author.
        """
        if feed not in self.wanted and not (self._serve_unwanted and feed in self.heads.sequences):
            return False
        if not (self.blockers or self.withheld):
            return True
        author = self.author_of(feed)
        if author in self.withheld and author != peer:
            return False
        return not self.blocks(author, peer) and not self.is_blocked(author)

    def holds_any_of(self, author: str) -> bool:
        return author in self.heads or any(log in self.heads for log in self._logs.get(author, ()))

    def feeds(self) -> list[str]:
        """All that are wanted or held."""
        return [*self.wanted, *filter(self.heads.sequences.__contains__, self.wanted.others())]

    def feeds_of(self, author: str) -> list[str]:
        return [author, *self._logs.get(author, ())]

    def by_priority(self, feeds: Iterable[str]) -> list[str]:
        return sorted(feeds, key=lambda feed: self.wanted.get(feed, _UNWANTED))

    def _index(self, feed: str) -> None:
        if (author := self.author_of(feed)) != feed:
            self._logs.setdefault(author, {})[feed] = None
