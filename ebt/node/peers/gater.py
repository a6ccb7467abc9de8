"""Who may connect. A block, an allow list or `members_of` keeps a peer out here, on any transport.

The gater is asked before each dial, in each incoming handshake, and about every connected peer
when its answers may have changed. What a connected peer may be sent is for `Holdings.may_share`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from ebt_node.config.settings import parse_key_name
from ebt_node.node.events import Emit, Event
from ebt_node.node.peers.address_book import AddressBookChanged
from ebt_node.replication.graph import FollowGraph
from ebt_node.replication.holdings import Holdings

NO_NETWORK_KEY = (
    "this node is on a private network, whose key libp2p cannot check;"
    " set `allow` to the ids of all your peers"
)


class Gater(Protocol):
    """Decides who may connect, and who may do no more than redeem an invite."""

    def objection(
        self, key: str, *, is_vouched: bool = True, is_chosen: bool = False
    ) -> str | None:
        """Why we do not talk to this peer, in words for the owner.

        A peer is vouched for if it proves that it knows the network key. It is chosen if we dial
        it at an address that the owner gave.
        """

    def objection_to_room(self, key: str) -> str | None:
        """The same for a peer that we dial only as a room. It gets nothing, so no list applies."""

    def is_stranger(self, key: str) -> bool:
        """Whether the key is no member's, but may use our room to reach whoever admits members."""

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
    """The gater of a node: its blocks, its members, its allow list, its invites and its network."""

    def __init__(
        self,
        holdings: Holdings,
        graph: FollowGraph,
        invitations: Invitations,
        allow: tuple[str, ...] | None,
        dialled: Iterable[str],
        emit: Emit,
        *,
        is_private: bool,
        is_room: bool,
    ) -> None:
        """`dialled` are the ids of the peers that the node is set to dial."""
        self._holdings = holdings
        self._graph = graph
        self._invitations = invitations
        self.is_private = is_private
        self._is_room = is_room
        self._emit = emit
        self._allow = allow
        self._dialled = set(map(parse_key_name, dialled))

    @property
    def allow(self) -> tuple[str, ...] | None:
        """The only peers that we talk to, besides members or guests. None sets no such limit."""
        return self._allow

    def set_allow(self, allow: tuple[str, ...] | None) -> None:
        self._allow = allow
        self._emit(AllowListChanged())

    def on_address_book_changed(self, event: AddressBookChanged) -> None:
        change = self._dialled.add if event.is_listed else self._dialled.discard
        change(parse_key_name(event.peer_id))

    def objection(
        self, key: str, *, is_vouched: bool = True, is_chosen: bool = False
    ) -> str | None:
        if key == self._holdings.own_id:
            return None
        if self._holdings.is_blocked(key):
            return "you block it; unblock it first"
        if self._holdings.members.feed is not None:
            return self._unless_member(key, is_chosen)
        if self.allow is None:
            return NO_NETWORK_KEY if self.is_private and not (is_vouched or is_chosen) else None
        if key in self.allow or (key in self._invitations.members and self._graph.is_followed(key)):
            return None
        return "it is not on the allow list; add it there"

    def objection_to_room(self, key: str) -> str | None:
        return self.objection(key) if self._holdings.is_shunned(key) else None

    def is_stranger(self, key: str) -> bool:
        holdings = self._holdings
        if not self._is_room or holdings.members.feed in (None, holdings.own_id):
            return False
        return not holdings.is_shunned(key) and self.objection(key) is not None

    def is_invite(self, key: str) -> bool:
        return key in self._invitations.keys

    def admits(self, key: str) -> bool:
        return (
            not self._holdings.is_blocked(key)
            if self.is_invite(key)
            else self.objection(key) is None or self.is_stranger(key)
        )

    def warnings(self) -> list[str]:
        holdings, members = self._holdings, self._holdings.members
        if (feed := members.feed) is None or holdings.own_id == feed:
            return []
        if holdings.is_blocked(feed):
            return [f"you block {feed}, so no change to its members arrives; unblock it"]
        if holdings.own_id in members:
            return []
        if feed not in holdings.heads and not members.admitted:
            return [f"no member is known until the feed {feed} arrives; connect to a peer with it"]
        return [f"this node is no member, so others may refuse it; have {feed} follow it"]

    def _unless_member(self, key: str, is_chosen: bool) -> str | None:
        """A peer that we dial may dial us too, or two new relays could never meet."""
        members = self._holdings.members
        if key in members:
            return None
        is_ours = members.feed == self._holdings.own_id
        cure = "follow it" if is_ours else f"have {members.feed} follow it"
        if key in members.revoked:
            is_blocked = self._holdings.blocks(members.feed or "", key)
            return f"its membership is revoked; {cure}{' and unblock it' * is_blocked}"
        if is_chosen or key in self._dialled or key in (self.allow or ()):
            return None
        return f"it is not a member; {cure}"
