"""One topic's two views, and the choices made from them. A peer is in at most one."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from math import inf
from typing import TypeVar

from ebt_node.membership.connection_pool import ConnectionPool
from ebt_node.membership.effects import NeighborDown, NeighborUp
from ebt_node.netproto.episub.frames import Contact, MembershipFrame, Peer

T = TypeVar("T")

# The weight of a new sample in the smoothed round trip.
SMOOTHING = 0.25


@dataclass(slots=True)
class Member:
    """A peer in one of the views."""

    contact: Contact
    # The smoothed round trip; infinite until measured.
    rtt: float = inf
    # A neighbour's own active view, as it last told us.
    peers: tuple[Peer, ...] = ()
    # It turned us down or dropped us, so others are asked first.
    refused: bool = False
    # When it was last the first to bring a message.
    relayed_at: float = -inf

    def sampled(self, rtt: float) -> None:
        self.rtt = rtt if self.rtt == inf else self.rtt + SMOOTHING * (rtt - self.rtt)


class Views:
    """Holds the active view, which is the neighbours, and the passive view of spare peers."""

    def __init__(self, topic: str, pool: ConnectionPool) -> None:
        self.topic = topic
        self.active: dict[Peer, Member] = {}
        self.passive: dict[Peer, Member] = {}
        # Whether the active view has changed since the neighbours were last told.
        self.changed = False
        self._pool = pool
        self._settings = pool.settings

    def find(self, peer: Peer) -> Member | None:
        return self.active.get(peer) or self.passive.get(peer)

    def has_vacancy(self) -> bool:
        return len(self.active) < self._settings.active_size

    def is_starved(self) -> bool:
        return len(self.active) < self._settings.random_links

    def is_at_limit(self) -> bool:
        return len(self.active) >= self._settings.max_active

    # Changes.

    def activate(self, peer: Peer) -> Member:
        """Make a connected peer a neighbour."""
        contact = self._pool.contact(peer)
        known = self.passive.pop(peer, None)
        member = self.active[peer] = known or Member(contact)
        member.contact, member.refused = contact, False
        self.changed = True
        self._pool.hold(peer)
        self._pool.effects.append(NeighborUp(self.topic, peer))
        return member

    def deactivate(self, peer: Peer) -> Member:
        member = self.active.pop(peer)
        member.peers = ()
        self.changed = True
        self._pool.let_go(peer)
        self._pool.effects.append(NeighborDown(self.topic, peer))
        return member

    def demote(self, peer: Peer) -> None:
        """Move a neighbour to the passive view."""
        member = self.deactivate(peer)
        member.refused = True
        self.remember([member.contact])
        if peer in self.passive:
            self.passive[peer] = member

    def remember(self, contacts: Iterable[Contact], replacing: Iterable[Contact] = ()) -> None:
        """Add passive peers. When the view is full, `replacing` go first, then random ones."""
        passive = self.passive
        spare = [contact.peer for contact in replacing]
        for contact in filter(self._is_news, contacts):
            while len(passive) >= self._settings.passive_size:
                passive.pop(spare.pop() if spare else self._pool.random.choice([*passive]), None)
            passive[contact.peer] = Member(contact)

    def top_up(self, contacts: Iterable[Contact]) -> None:
        """Add passive peers while there is room, so that no stranger can flush the view."""
        for contact in contacts:
            if len(self.passive) >= self._settings.passive_size:
                return
            if self._is_news(contact):
                self.passive[contact.peer] = Member(contact)

    def _is_news(self, contact: Contact) -> bool:
        peer = contact.peer
        if peer in self.passive or peer in self.active or peer == self._pool.me.peer:
            return False
        return contact.address is not None or peer in self._pool.up

    # Choices.

    def pick(self, items: list[T], count: int) -> list[T]:
        """Up to `count` items, in random order."""
        return self._pool.random.sample(items, max(0, min(count, len(items))))

    def sample(self, view: dict[Peer, Member], count: int) -> list[Contact]:
        """Random peers that others can dial."""
        return self.pick([m.contact for m in view.values() if m.contact.address], count)

    def next_hop(self, *besides: Peer) -> Peer | None:
        peers = [peer for peer in self.active if peer not in besides]
        return self._pool.random.choice(peers) if peers else None

    def walk_on(self, frame: MembershipFrame, *besides: Peer) -> bool:
        """Send a frame to a random neighbour. False if there is none."""
        peer = self.next_hop(*besides)
        if peer is not None:
            self._pool.send(peer, frame)
        return peer is not None

    def _by_distance(self) -> list[Member]:
        """The neighbours, nearest first. The first `near_links` count as near."""
        return sorted(self.active.values(), key=lambda member: member.rtt)

    def displaced_by(self, rtt: float) -> Member | None:
        """The near neighbour that should give way to a peer at this distance, if any."""
        settings = self._settings
        bar = max(rtt * settings.near_factor, rtt + settings.near_margin)
        for member in reversed(self._by_distance()[: settings.near_links]):
            if bar < member.rtt < inf and self._can_spare(member):
                crowded = len(self.active) > settings.active_size
                if not (crowded and member.contact.peer in self._needed()):
                    return member
        return None

    def candidates(self, count: int, besides: Collection[Peer]) -> list[Member]:
        """Passive peers to ask: random ones, and near ones once there are enough random links."""
        free = [member for peer, member in self.passive.items() if peer not in besides]
        starved = self.is_starved()
        willing = [member for member in free if not member.refused]
        if starved or not self._settings.near_links:
            return self.pick(willing, count)
        near = self._by_distance()[: self._settings.near_links]
        closer = sorted((m for m in willing if m.rtt < near[-1].rtt), key=lambda m: m.rtt)[:count]
        others = [member for member in willing if member.rtt >= near[-1].rtt]
        return closer + self.pick(others, count - len(closer))

    def most_redundant(self) -> Member | None:
        """The far neighbour that would miss its link least: well linked, best to our neighbours."""
        far = self._by_distance()[self._settings.near_links :]
        needed = self._needed()
        spare = [m for m in far if self._can_spare(m) and m.contact.peer not in needed]
        return max(self.pick(spare, len(spare)), key=self._redundancy, default=None)

    def least_useful(self) -> Peer | None:
        """Who gives way at the limit: the oldest neighbour that never relayed, as a rule."""
        needed, up = self._needed(), self._pool.up
        spare = [peer for peer in self.active if peer not in needed]
        return min(spare, key=lambda p: (up[p].chosen, self.active[p].relayed_at), default=None)

    def horizon(self) -> set[Peer]:
        """The peers within two hops, this node included."""
        return {self._pool.me.peer}.union(self.active, *(m.peers for m in self.active.values()))

    def _needed(self) -> list[Peer]:
        """Who stays in a crowded view, whatever the others say of their links.

        These are the latest to relay, and the oldest of those that our node chose. A tree's leaves
        relay nothing, so only the second rule keeps them.
        """
        active, up, count = self.active, self._pool.up, self._settings.random_links
        relaying = [peer for peer, member in active.items() if member.relayed_at > -inf]
        relaying.sort(key=lambda peer: active[peer].relayed_at)
        return relaying[-count:] + [peer for peer in active if up[peer].chosen][:count]

    def _can_spare(self, member: Member) -> bool:
        return len(member.peers) > self._settings.random_links

    def _redundancy(self, member: Member) -> tuple[int, bool]:
        return len(member.peers), any(peer in self.active for peer in member.peers)
