"""Gossipsub's parameters. The defaults are the hardened ones, for a small network."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_network

from ebt_node.broadcast.floodsub import FloodSettings
from ebt_node.checks import check_choice, check_order, check_range
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.pubsub import Protocol

MAX_BACKOFF_SECONDS = 3600
MAX_CACHE_WINDOWS = 1000

# What each version speaks, best first.
VERSIONS = {
    "1.0": (Protocol.MESHSUB_1_0, Protocol.FLOODSUB),
    "1.1": (Protocol.MESHSUB_1_1, Protocol.MESHSUB_1_0, Protocol.FLOODSUB),
    "1.2": (Protocol.MESHSUB_1_2, Protocol.MESHSUB_1_1, Protocol.MESHSUB_1_0, Protocol.FLOODSUB),
}
_LOCAL_NETWORKS = (
    *("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"),
    *("::1/128", "fc00::/7", "fe80::/10"),
)


@dataclass(frozen=True, kw_only=True)
class TopicScoring:
    """P1 to P4, for one topic. Times are seconds."""

    weight: float = 1
    mesh_time_weight: float = 0.01  # P1, for each second in the mesh.
    mesh_time_cap: float = 300
    first_weight: float = 1  # P2, for each message that the peer brought first.
    first_cap: float = 50
    first_half_life: float = 120
    # P3 and P3b stay off until a quota is set. Only the application knows a topic's rate, and an
    # honest peer that gets all its messages from us has none to bring.
    quota: float = 0
    quota_cap: float = 100
    quota_half_life: float = 10
    quota_grace: float = 10
    quota_window: float = 0.05  # A copy this soon after the first still counts.
    shortfall_weight: float = -1  # P3
    failure_weight: float = -1  # P3b
    failure_half_life: float = 120
    invalid_weight: float = -10  # P4
    invalid_half_life: float = 120

    def __post_init__(self) -> None:
        check_range(self, "weight", "mesh_time_weight", "mesh_time_cap", low=0)
        check_range(self, "first_weight", "first_cap", "quota", "quota_cap", low=0)
        check_range(self, "quota_grace", "quota_window", low=0)
        check_range(self, "shortfall_weight", "failure_weight", "invalid_weight", high=0)
        check_range(self, "first_half_life", "quota_half_life", low=0.001)
        check_range(self, "failure_half_life", "invalid_half_life", low=0.001)
        check_order(self, "quota", "quota_cap")


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """The weights and thresholds of peer scores, over all topics."""

    default_topic: TopicScoring = TopicScoring()
    topics: Mapping[str, TopicScoring] = field(default_factory=dict)
    topic_cap: float = 50  # The most that all topics together can add.
    app_weight: float = 1  # P5
    colocation_weight: float = -5  # P6
    colocation_allowance: int = 10
    colocation_exempt: tuple[str, ...] = _LOCAL_NETWORKS
    behaviour_weight: float = -10  # P7
    # An honest peer earns a few points too: its GRAFT may cross our PRUNE, or its cache run out.
    behaviour_allowance: float = 6
    behaviour_half_life: float = 30
    retention: float = 3600  # How long a bad score outlives the connection.
    gossip_threshold: float = -10
    publish_threshold: float = -50
    graylist_threshold: float = -80
    exchange_threshold: float = 10
    opportunistic_threshold: float = 5

    def __post_init__(self) -> None:
        check_range(self, "topic_cap", "app_weight", "behaviour_allowance", "retention", low=0)
        check_range(self, "exchange_threshold", "opportunistic_threshold", low=0)
        check_range(self, "colocation_allowance", low=1)
        check_range(self, "behaviour_half_life", low=0.001)
        check_range(self, "colocation_weight", "behaviour_weight", high=0)
        check_range(self, "graylist_threshold", "publish_threshold", "gossip_threshold", high=0)
        check_order(self, "graylist_threshold", "publish_threshold", "gossip_threshold")
        for network in self.colocation_exempt:
            try:
                ip_network(network)
            except ValueError:
                raise InvalidInputError(
                    f"colocation_exempt holds {network!r}; give networks such as 10.0.0.0/8"
                ) from None

    def of_topic(self, topic: str) -> TopicScoring:
        return self.topics.get(topic, self.default_topic)


@dataclass(frozen=True, kw_only=True)
class GossipSettings(FloodSettings):
    """The sizes and timers of the mesh and of gossip."""

    version: str = "1.2"
    d: int = 6
    d_low: int = 4
    d_high: int = 12
    d_lazy: int = 6
    heartbeat: float = 1
    fanout_ttl: float = 60
    cache_windows: int = 5
    gossip_windows: int = 3
    promise_timeout: float = 3

    # Version 1.0 ignores all that follow.
    d_score: int = 4
    d_out: int = 2
    gossip_factor: float = 1 / 3
    flood_publish: bool = True
    graft_at_once: bool = True  # Fill a thin mesh as subscribers appear, not at the heartbeat.
    prune_backoff: int = 60
    unsubscribe_backoff: int = 10
    peer_exchange: int = 16  # How many peers a PRUNE suggests, and how many we take from one.
    opportunistic_heartbeats: int = 60
    opportunistic_peers: int = 2
    alarm_misses: int = 2  # How many messages in a row a full mesh may miss; see `alarm.py`.
    scoring: Scoring = field(default_factory=Scoring)
    idontwant_bytes: int = 1024  # Version 1.2: the size from which a message is worth declining.

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self, "version", VERSIONS)
        check_range(self, "d_low", "d", "d_high", "d_lazy", "fanout_ttl", low=0)
        check_range(self, "heartbeat", "promise_timeout", low=0.001)
        check_range(self, "gossip_windows", "cache_windows", low=1, high=MAX_CACHE_WINDOWS)
        check_order(self, "d_low", "d", "d_high")
        check_order(self, "gossip_windows", "cache_windows")
        if self.seen_ttl < self.cache_windows * self.heartbeat:
            raise InvalidInputError(
                f"seen_ttl ({self.seen_ttl:g}) is under cache_windows × heartbeat, so gossip would"
                " deliver messages twice; raise seen_ttl"
            )
        if self.hardened:
            self._check_defences()

    @property
    def hardened(self) -> bool:
        return self.version != "1.0"

    def _check_defences(self) -> None:
        check_range(self, "d_score", "d_out", "peer_exchange", "opportunistic_peers", low=0)
        check_range(self, "alarm_misses", "idontwant_bytes", low=0)
        check_range(self, "gossip_factor", low=0, high=1)
        check_range(self, "opportunistic_heartbeats", low=1)
        check_range(self, "prune_backoff", "unsubscribe_backoff", low=1, high=MAX_BACKOFF_SECONDS)
        check_order(self, "d_score", "d")
        if self.d_out and (self.d_out >= self.d_low or 2 * self.d_out > self.d):
            raise InvalidInputError(
                f"d_out ({self.d_out}) must be under d_low ({self.d_low}) and at most half of d"
                f" ({self.d}); lower d_out"
            )
