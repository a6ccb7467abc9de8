"""Who may connect. A block or an allow list keeps a peer out here, on every transport.

The gater is asked before each dial, in each incoming handshake, and about every connected peer
when its answers may have changed. What a connected peer may be sent is for `Holdings.may_share`.
"""

from dataclasses import dataclass
from typing import Protocol

from ebt_node.node.events import Emit, Event
from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.holdings import Holdings

NO_NETWORK_KEY = (
    "this node is on a private network, whose key libp2p cannot check;"
    " set `allow` to the ids of all your peers"
)


class Gater(Protocol):
    """Decides who may connect, and who may do no more than redeem an invite."""

    def objection(self, key: str, *, is_vouched: bool = True) -> str | None:
        """Why we do not talk to this peer, in words for the owner.

        A peer is vouched for if it proves that it knows the network key, or the owner chose it.
        """

    def is_invite(self, key: str) -> bool:
        """Whether the key is an invite's. Despite an objection, its holder may redeem it."""

    def admits(self, key: str) -> bool:
        """Whether this key may finish a secret handshake with us."""


@dataclass(slots=True)
class Invitations:
    """The keys of the invites that we gave out, and the feeds that came in by them."""

    keys: set[str]
    members: set[str]


@dataclass(frozen=True, slots=True)
class AllowListChanged(Event):
    """A running node has been given another allow list."""


class AccessRules:
    """The gater of a node: its blocks, its allow list, its invites and its network."""

    def __init__(
        self,
        holdings: Holdings,
        graph: FollowGraph,
        invitations: Invitations,
        allow: tuple[str, ...] | None,
        emit: Emit,
        *,
        is_private: bool,
    ) -> None:
        self._holdings = holdings
        self._graph = graph
        self._invitations = invitations
        self._is_private = is_private
        self._emit = emit
        self._allow = allow

    @property
    def allow(self) -> tuple[str, ...] | None:
        """The only peers that we talk to, besides invited ones that we follow. None is everyone."""
        return self._allow

    def set_allow(self, allow: tuple[str, ...] | None) -> None:
        self._allow = allow
        self._emit(AllowListChanged())

    def objection(self, key: str, *, is_vouched: bool = True) -> str | None:
        if self._holdings.is_blocked(key):
            return "you block it; unblock it first"
        if self.allow is None:
            return NO_NETWORK_KEY if self._is_private and not is_vouched else None
        if key in self.allow or (key in self._invitations.members and self._graph.is_followed(key)):
            return None
        return "it is not on the allow list; add it there"

    def is_invite(self, key: str) -> bool:
        return key in self._invitations.keys

    def admits(self, key: str) -> bool:
        return (
            not self._holdings.is_blocked(key)
            if self.is_invite(key)
            else self.objection(key) is None
        )
