"""The settings of the membership protocol. Times are in seconds."""

from dataclasses import dataclass

from ebt_node.checks import check_order, check_range
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.episub.frames import MAX_PEERS_LISTED, MAX_TTL

MAX_PASSIVE_SIZE = 4096
MAX_SAMPLE = 64
MAX_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class MembershipSettings:
    """The view sizes are those that the episub specification gives for 10,000 nodes."""

    # C_rand: a node with fewer neighbours than this is never refused one.
    random_links: int = 4
    # C_near: how many further neighbours are chosen for a short round trip.
    near_links: int = 3
    # The active view never passes this, however many nodes insist.
    max_active: int = 64
    passive_size: int = 42

    join_ttl: int = 6
    forward_join_ttl: int = 3
    shuffle_ttl: int = 3
    leave_ttl: int = 1
    # How many nodes outside the topic a search for its members passes through.
    search_ttl: int = 6

    # k_a and k_p: how many peers of each view a shuffle carries.
    shuffle_active: int = 3
    shuffle_passive: int = 4

    # How many unmeasured passive peers are pinged in a round.
    probes: int = 3
    # A peer displaces a near neighbour if it is closer by this factor, alpha, and this margin.
    near_factor: float = 2.0
    near_margin: float = 0.005

    # Rounds of upkeep start this far apart, and slow down to `max_interval` while all is well.
    min_interval: float = 1.0
    max_interval: float = 30.0
    # How long an answer may take, and how long an unused connection is kept.
    timeout: float = 5.0
    # How long a sender outside a topic keeps its links, and how long a passing seeker is recalled.
    visit_ttl: float = 90.0

    def __post_init__(self) -> None:
        check_range(self, "random_links", "max_active", low=1, high=MAX_PEERS_LISTED)
        samples = ("near_links", "probes", "shuffle_active", "shuffle_passive")
        check_range(self, *samples, low=0, high=MAX_SAMPLE)
        check_range(self, "passive_size", low=1, high=MAX_PASSIVE_SIZE)
        walks = ("join_ttl", "forward_join_ttl", "shuffle_ttl", "leave_ttl", "search_ttl")
        check_range(self, *walks, low=0, high=MAX_TTL)
        waits = ("near_margin", "min_interval", "max_interval", "timeout", "visit_ttl")
        check_range(self, *waits, low=0.001, high=MAX_SECONDS)
        check_range(self, "near_factor", low=1)
        check_order(self, "min_interval", "max_interval", "visit_ttl")
        check_order(self, "shuffle_passive", "passive_size")
        if not 2 <= self.active_size <= self.max_active:
            raise InvalidInputError(
                f"random_links + near_links is {self.active_size}; "
                f"make it from 2 to max_active ({self.max_active})"
            )
        if self.near_links and not self.probes:
            raise InvalidInputError(
                "near_links needs round trips, but probes is 0; raise probes or set near_links to 0"
            )

    @property
    def active_size(self) -> int:
        """A: the size that the active view tends to."""
        return self.random_links + self.near_links
