"""Episub as one of the simulator's routers."""

from collections.abc import Sequence
from dataclasses import fields
from enum import Enum
from typing import cast

from ebt_node.broadcast.episub.router import Episub
from ebt_node.broadcast.episub.settings import EpisubSettings
from ebt_node.netproto.episub.frames import Contact, Frame, Gossip
from ebt_node.netproto.pubsub import TopicMessage
from ebt_node.sim.cluster import TOPIC, Cluster, RouterFactory, RouterKind, message_name
from ebt_node.sim.routing import RouterNode
from ebt_node.sim.settings import tuned
from ebt_node.sim.swarm import contact_of
from ebt_node.sim.tally import describe_message


def _configure(changes: Sequence[str]) -> RouterFactory:
    settings = tuned(EpisubSettings(message_id=message_name), changes)
    # A node behind NAT gives out an address like any other: it does not know that it is useless.
    return lambda node, random: Episub(contact_of(node), random, settings)


def _join(cluster: Cluster, member: RouterNode) -> None:
    """Everyone knows one address: the first node's, for as long as that lives."""
    seeds = [0] if cluster.network.is_alive(0) else cluster.contacts(member.node, 1)
    router = cast(Episub, member.router)
    router.subscribe(TOPIC, cluster.network.clock.now, map(contact_of, seeds))


def _contents(frame: Frame) -> tuple[tuple[str, int]]:
    if isinstance(frame, Gossip):
        return (("publish", len(frame.messages)),)
    return ((type(frame).__name__.lower(), 1),)


def describe_frame(frame: Frame) -> str:
    """A frame of the simulator's one topic, such as `JOIN joiner=7 ttl=6`."""
    values = {item.name: getattr(frame, item.name) for item in fields(frame)}
    words = [
        f"{name}={_describe(value)}"
        for name, value in values.items()
        if name not in ("topic", "address", "nonce") and value != ()
    ]
    return " ".join([type(frame).__name__.upper(), *words])


def _describe(value: object) -> str:
    match value:
        case Contact():
            return str(value.peer)
        case TopicMessage():
            return describe_message(value)
        case Enum():
            return value.name.lower()
        case bytes():
            return value.decode()
        case (bytes() as id, int() as hops):
            return f"{id.decode()}@{hops}"
        case list() | tuple():
            return ",".join(map(_describe, value))
        case _:
            return str(value)


EPISUB = RouterKind(
    configure=_configure,
    join=_join,
    rejoin=lambda cluster, member, lost: None,  # It finds its own way back.
    join_seconds=10,
    settle_seconds=30,
    contents=_contents,
    describe=describe_frame,
)
