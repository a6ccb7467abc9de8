"""The `[topics]` table of the config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from ebt_node.broadcast.episub.settings import EpisubSettings
from ebt_node.broadcast.gossipsub.settings import GossipSettings, Scoring, TopicScoring
from ebt_node.broadcast.router import check_topic
from ebt_node.checks import check_choice, check_range
from ebt_node.config.settings import Config, section
from ebt_node.errors import InvalidInputError
from ebt_node.membership.settings import MembershipSettings
from ebt_node.netproto.addresses import Addresses, parse_addresses, parse_ssb_addresses
from ebt_node.netproto.libp2p.limits import TransportLimits
from ebt_node.netproto.libp2p.signing import MESSAGE_ID_NAMES, Policy, message_id_function
from ebt_node.netproto.pubsub import MAX_DATA_BYTES

ROUTERS = ("gossipsub", "episub", "floodsub", "meshsub", "randomsub")

Weights = TypeVar("Weights", Scoring, TopicScoring)


@dataclass(frozen=True, slots=True)
class TopicsTable:
    """The `[topics]` table, as it is written."""

    signing: str = Policy.STRICT_SIGN
    # "auto" is the spec's id, put into js-libp2p's for the peers that use that.
    message_id: str = "auto"
    max_data_bytes: int = MAX_DATA_BYTES
    # Topics that are passed on with no subscriber here, as a bridge does.
    relay: tuple[str, ...] = ()
    # Addresses of peers that are kept connected and get every message.
    direct: tuple[str, ...] = ()
    validator_seconds: float = 10
    # Whether a peer that joins a swarm through this node makes this node a member.
    admit_joiners: bool = True
    # Whether to dial a private address that a peer on a public one names.
    dial_private: bool = False

    gossipsub: dict[str, Any] = field(default_factory=dict)
    scoring: dict[str, Any] = field(default_factory=dict)
    episub: dict[str, Any] = field(default_factory=dict)
    membership: MembershipSettings = field(default_factory=MembershipSettings)
    libp2p: TransportLimits = field(default_factory=TransportLimits)

    def __post_init__(self) -> None:
        check_choice(self, "signing", tuple(Policy))
        check_choice(self, "message_id", ("auto", *MESSAGE_ID_NAMES))
        check_range(self, "max_data_bytes", low=1, high=MAX_DATA_BYTES)
        check_range(self, "validator_seconds", low=0.001, high=3600)
        for topic in self.relay:
            check_topic(topic)

    @property
    def adapts_ids(self) -> bool:
        return self.message_id == "auto" and self.signing == Policy.STRICT_SIGN


@dataclass(frozen=True, slots=True)
class TopicSettings:
    """All that the topic routers need, checked and parsed."""

    router: str
    table: TopicsTable
    gossipsub: GossipSettings
    episub: EpisubSettings
    direct: tuple[Addresses, ...]
    seeds: tuple[Addresses, ...]


def topic_settings(config: Config) -> TopicSettings:
    check_choice(config, "router", ROUTERS)
    table = section(TopicsTable, config.topics, "topics.")
    shared: dict[str, Any] = {
        "message_id": message_id_function(table.message_id.replace("auto", "spec")),
        "max_data_bytes": table.max_data_bytes,
    }
    gossipsub = _router_table(table.gossipsub, "gossipsub", *shared, "scoring")
    episub = _router_table(table.episub, "episub", *shared, "membership")
    # Given from the start, or else `max_frame_bytes` would be checked against the default.
    gossipsub = gossipsub | {"max_data_bytes": table.max_data_bytes}
    return TopicSettings(
        router=config.router,
        table=table,
        gossipsub=replace(
            section(GossipSettings, gossipsub, "topics.gossipsub."),
            scoring=_scoring(table.scoring),
            **shared,
        ),
        episub=replace(
            section(EpisubSettings, episub, "topics.episub."), membership=table.membership, **shared
        ),
        direct=tuple(map(parse_addresses, table.direct)),
        seeds=tuple(map(parse_ssb_addresses, config.join)),
    )


def _router_table(values: dict[str, Any], router: str, *elsewhere: str) -> dict[str, Any]:
    for name in elsewhere:
        if name in values:
            raise InvalidInputError(
                f"there is no setting 'topics.{router}.{name}'; write it as topics.{name}"
            )
    return values


def _scoring(values: Mapping[str, Any]) -> Scoring:
    rest = dict(values)
    default = _table(rest.pop("default_topic", {}), "topics.scoring.default_topic")
    topics = {}
    for topic, own in _table(rest.pop("topics", {}), "topics.scoring.topics").items():
        name = f"topics.scoring.topics.{topic}"
        topics[topic] = _weights(TopicScoring, default | _table(own, name), name)
    return replace(
        _weights(Scoring, rest, "topics.scoring"),
        default_topic=_weights(TopicScoring, default, "topics.scoring.default_topic"),
        topics=topics,
    )


def _weights(kind: type[Weights], values: Mapping[str, Any], name: str) -> Weights:
    """As `section`, but a number may be negative. The class itself says which ones must be."""
    numbers = {item.name for item in fields(kind) if item.type is float}
    signed = {k: v for k, v in values.items() if k in numbers and type(v) in (int, float)}
    others = {k: v for k, v in values.items() if k not in signed}
    return replace(section(kind, others, f"{name}."), **signed)


def _table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidInputError(f"the setting {name} must be a table, not {value!r}")
    return value
