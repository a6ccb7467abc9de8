"""The settings of the episub router. Times are in seconds."""

from dataclasses import dataclass, field

from ebt_node.checks import check_order, check_range
from ebt_node.errors import InvalidInputError
from ebt_node.membership.settings import MAX_SECONDS, MembershipSettings
from ebt_node.netproto.episub.frames import MAX_HOPS
from ebt_node.netproto.pubsub import MAX_DATA_BYTES, MessageIdFunction, spec_id

MAX_TICKS = 1000


@dataclass(frozen=True, kw_only=True)
class EpisubSettings:
    """How soon episub announces, repairs and forgets messages."""

    membership: MembershipSettings = field(default_factory=MembershipSettings)

    # Announcements go out in a batch on each tick.
    tick: float = 0.1
    # A message that is still missing on this tick after its announcement is asked for.
    graft_ticks: int = 2
    # The ticks until the next announcer is asked. They should outlast a round trip.
    retry_ticks: int = 4
    # How often each announcer is asked for a message, and how often we answer one peer.
    graft_attempts: int = 3
    # A lazy link replaces an eager one if it saves more hops than this.
    hop_threshold: int = 2
    # Graft every lazy link as soon as an eager one is lost.
    eager_repair: bool = False
    # How many subscribers that are not neighbours hear of a topic's newest messages each second.
    outsiders: int = 32

    cache_ttl: float = 30.0
    seen_ttl: float = 120.0
    max_data_bytes: int = MAX_DATA_BYTES
    message_id: MessageIdFunction = spec_id

    def __post_init__(self) -> None:
        check_range(self, "tick", "cache_ttl", "seen_ttl", low=0.001, high=MAX_SECONDS)
        check_range(self, "graft_ticks", "retry_ticks", "graft_attempts", low=1, high=MAX_TICKS)
        check_range(self, "outsiders", low=0)
        check_range(self, "hop_threshold", low=0, high=MAX_HOPS)
        check_range(self, "max_data_bytes", low=1, high=MAX_DATA_BYTES)
        check_order(self, "cache_ttl", "seen_ttl")
        repair = self.tick * (1 + self.graft_ticks + self.retry_ticks)
        if repair > self.cache_ttl:
            raise InvalidInputError(
                f"cache_ttl is {self.cache_ttl:g}, but tick, graft_ticks and retry_ticks let a "
                f"repair take {repair:g} s; raise cache_ttl or lower those"
            )
