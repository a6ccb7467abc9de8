"""What the EBT machine knows. Code that only looks at the machine is given this type."""

from dataclasses import dataclass, field
from math import ceil

from ebt_node.replication.audience import FeedAudiences
from ebt_node.replication.fetching import Fetching
from ebt_node.replication.holdings import Holdings
from ebt_node.replication.link import Link
from ebt_node.replication.outbox import Outbox
from ebt_node.replication.settings import Settings
from ebt_node.replication.tails import Tails


@dataclass(slots=True)
class OwnClaims:
    """The news about what peers claim to hold of our own feeds."""

    # By peer: the feeds whose entries in its clock were stated or forgotten.
    restated: dict[str, dict[str, None]] = field(default_factory=dict)
    # The peers whose whole clock has begun to count, and whether any peer's has ceased to.
    heard: dict[str, None] = field(default_factory=dict)
    has_lost_peer: bool = False
    # By peer and feed: it has said that it holds this much, and cannot send the rest.
    out_of_reach: dict[tuple[str, str], int] = field(default_factory=dict)

    def lose(self, peer: str) -> None:
        self.restated.pop(peer, None)
        self.heard.pop(peer, None)
        self.has_lost_peer = True


class EbtState:
    """The feeds held and wanted, a link for each peer, and the questions that they answer."""

    def __init__(self, holdings: Holdings, settings: Settings) -> None:
        self.holdings = holdings
        self.links: dict[str, Link] = {}
        self.audience = FeedAudiences()
        self.outbox = Outbox(holdings, self.audience)
        self.fetching = Fetching(holdings, self.links, self.audience, self.outbox, settings)
        self.tails = Tails(holdings, self.links, settings.timeout)
        # Why nothing is being fetched, while the store cannot be written.
        self.pause_cause: str | None = None
        # The scheduler is still working out which feeds to want, so no link is level.
        self.is_choosing = False

    def has_work(self, link: Link) -> bool:
        """Whether serving this peer now would send or read anything."""
        owes_level = link.level_owed is not None and self.is_level(link)
        return link.opened and not link.ended and (link.has_output() or owes_level)

    def is_level(self, link: Link) -> bool:
        """Whether we have nothing more to ask of this peer or to send it."""
        return (
            link.heard
            and not self.is_choosing
            and link.skip_check is None
            and not (link.has_output() or link.tails or link.requests)
            and not self.fetching.awaits(link.peer)
        )

    def shares(self, link: Link, feed: str) -> bool:
        return (
            self.holdings.may_share(feed, link.peer)
            and feed not in link.refused
            and (link.native or self.holdings.author_of(feed) == feed)
            and not link.ended
        )

    def slice_of(self, feeds: int) -> int:
        """How many of so many feeds to take in one turn, if each is looked at on every link."""
        return ceil(feeds / (1 + len(self.links) // 8))

    def next_deadline(self) -> float | None:
        stall, turn = self.fetching.next_deadline(), self.tails.next_deadline()
        return stall if turn is None else turn if stall is None else min(stall, turn)
