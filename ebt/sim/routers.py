"""The routers that the simulator can run, by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ebt_node.broadcast.floodsub import FloodSettings, Floodsub, Randomsub
from ebt_node.broadcast.gossipsub.router import Gossipsub
from ebt_node.broadcast.gossipsub.settings import GossipSettings
from ebt_node.checks import check_range
from ebt_node.sim.cluster import RouterFactory, RouterKind, message_name
from ebt_node.sim.episub import EPISUB
from ebt_node.sim.settings import tuned

# The published simulations are of version 1.0.
_GOSSIPSUB = GossipSettings(version="1.0", message_id=message_name)


@dataclass(frozen=True, kw_only=True)
class _RandomSettings(FloodSettings):
    d: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(self, "d", low=1)


def _floodsub(changes: Sequence[str]) -> RouterFactory:
    settings = tuned(FloodSettings(message_id=message_name), changes)
    return lambda node, random: Floodsub(settings)


def _randomsub(changes: Sequence[str]) -> RouterFactory:
    settings = tuned(_RandomSettings(message_id=message_name), changes)
    return lambda node, random: Randomsub(random, settings.d, settings)


def _meshsub(changes: Sequence[str]) -> RouterFactory:
    """Gossipsub's mesh without its gossip."""
    settings = tuned(replace(_GOSSIPSUB, d_lazy=0, gossip_factor=0), changes)
    return lambda node, random: Gossipsub(random, settings)


def _gossipsub(changes: Sequence[str]) -> RouterFactory:
    settings = tuned(_GOSSIPSUB, changes)
    return lambda node, random: Gossipsub(random, settings)


ROUTERS: dict[str, RouterKind] = {
    "floodsub": RouterKind(configure=_floodsub),
    "randomsub": RouterKind(configure=_randomsub),
    "meshsub": RouterKind(configure=_meshsub),
    "gossipsub": RouterKind(configure=_gossipsub),
    "episub": EPISUB,
}
