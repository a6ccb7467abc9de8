"""Gives a node the settings of the private network that it has been invited to."""

import sqlite3
import tomllib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ebt_node.config import audience, config_file
from ebt_node.config.settings import Config
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.ssb.address import MAIN_NETWORK, parse_caps
from ebt_node.node.home import OpenHome
from ebt_node.node.invites.codes import Terms
from ebt_node.node.peers.manager import ConnectionManager
from ebt_node.replication.graph import FollowGraph
from ebt_node.storage.feeds import reading
from ebt_node.storage.keys import ids
from ebt_node.storage.network import peers

# How many of the relays that the inviter names a newcomer stays connected to.
RELAYS_DIALLED = 2

# Gives the node's settings, with these values where nothing else sets one.
LoadConfig = Callable[[Mapping[str, Any]], Config]


class Plan(NamedTuple):
    """What joining would change. Nothing has been changed yet."""

    # For the keys of config.toml that the owner has not set.
    values: dict[str, Any]
    config: Config
    notes: list[str]


@dataclass(frozen=True, slots=True)
class Settling:
    """It never moves a node that has lived on another network, or changes what the owner set."""

    opened: OpenHome
    graph: FollowGraph
    manager: ConnectionManager
    present: Callable[[], Config]
    adopt: Callable[[Config], Awaitable[None]]

    async def plan(self, inviter: str, terms: Terms, load: LoadConfig) -> Plan:
        """Raises if this node cannot join that network."""
        present, store = self.present(), self.opened.store
        text, own_id = audience.config_text(self.opened.home), self.opened.identity.id
        has_met_others = await store.read(_has_met_others, own_id)
        has_peers = any(peer.carries_feeds for peer in self.manager.peers.values())
        is_new = not (has_met_others or has_peers)
        caps = {} if terms.caps == MAIN_NETWORK else {"caps": ids.to_base64(terms.caps)}
        # A flag that the home was last served with shows in no file.
        remembered = await store.read(audience.overrides, text)
        home_caps = parse_caps(remembered.get("caps", present.caps))
        may_move = is_new and home_caps == MAIN_NETWORK
        is_set_elsewhere = parse_caps(load(caps).caps) != terms.caps
        if is_set_elsewhere or not (home_caps == terms.caps or may_move):
            raise InvalidInputError(_another_network(terms, is_set_elsewhere))
        if present.lan and parse_caps(present.caps) != terms.caps:
            raise InvalidInputError(
                "with `lan` on, a running node cannot change its network; stop it, use the invite,"
                " and start it again"
            )
        values, notes = dict[str, Any](caps), []
        closing = {} if present.refuses_strangers else _closing(inviter, terms)
        if terms.is_private and self._may_narrow(present, is_new):
            values["hops"] = 1
        elif terms.is_private and present.members_of is None and present.hops > 1:
            notes.append("To fetch only the feeds that you follow, and not theirs, set hops = 1.")
        if is_new and terms.is_private:
            # If only the inviter's feed is fetched, only it can steer a dial to a private address.
            relays = {"dial_pubs": RELAYS_DIALLED, "private_pubs": load(values).hops <= 1}
            values |= {**closing, "pub": relays}
        elif "members_of" in closing:
            notes.insert(0, f'To keep out all but members, set members_of = "{inviter}".')
        return Plan(_unset(values, tomllib.loads(text)), load(values), notes)

    async def carry_out(self, plan: Plan) -> list[str]:
        """The file comes first, so no data of the network is ever in a home that is open."""
        if not plan.values:
            return plan.notes
        notes = list(plan.notes)
        if (home := self.opened.home) is not None:
            config_file.update(home.config, plan.values)
            notes.append(f"The network's settings ({', '.join(plan.values)}) are in {home.config}.")
        if "hops" in plan.values and plan.config.hops == 1:
            notes.append("This node fetches no other member's feed. For a relay, set hops = 2.")
        await self.adopt(plan.config)
        return notes

    def _may_narrow(self, present: Config, is_new: bool) -> bool:
        """Whether `hops = 1` leaves the node all that it has been set up to fetch."""
        if present.members_of is not None:
            return is_new and "*" not in present.logs  # With that pattern, it is a relay.
        return is_new or not self.graph.follows_anyone()


def _closing(inviter: str, terms: Terms) -> dict[str, Any]:
    if terms.has_members:
        return {"members_of": inviter}
    return {} if terms.relays is None else {"allow": (inviter, *terms.relays)}


def _unset(values: Mapping[str, Any], filed: Mapping[str, Any]) -> dict[str, Any]:
    left = {}
    for key, value in values.items():
        if key not in filed:
            left[key] = value
        elif isinstance(value, dict) and (inner := _unset(value, filed[key])):
            left[key] = inner
    return left


def _has_met_others(db: sqlite3.Connection, own_id: str) -> bool:
    holds_others = any(ids.author_of(feed) != own_id for feed in reading.heads(db))
    return holds_others or any(peer.last_seen for peer in peers.known(db))


def _another_network(terms: Terms, is_set_elsewhere: bool) -> str:
    which = "SSB's main network" if terms.caps == MAIN_NETWORK else "a private network"
    if is_set_elsewhere:
        return (
            f"the invite is for {which}, and this node's `caps` names another;"
            " use the invite with a new --home, or take `caps` out"
        )
    return (
        f"the invite is for {which}, and this home has been used on another;"
        " use the invite with a new --home, or set `caps` to the inviter's to move this one"
    )
