"""One topic's active view: joining, asking for and granting links, dropping them, and healing.

A peer becomes a neighbour only over an open connection. Whoever is told of a link that it does not
have answers DISCONNECT, so the two ends agree again after any race or loss.
"""

from dataclasses import replace
from math import inf

from ebt_node.membership.connection_pool import ConnectionPool
from ebt_node.membership.views import Member, Views
from ebt_node.netproto.episub.frames import (
    Contact,
    Disconnect,
    ForwardJoin,
    Intent,
    Join,
    Leave,
    Neighbor,
    Peer,
)

MAX_APPLICANTS = 64
MAX_LOST = 8
MAX_PROVEN = 8


class Neighbors:
    """Keeps one topic's active view at its size, as HyParView does."""

    def __init__(self, views: Views, pool: ConnectionPool) -> None:
        self._topic = views.topic
        self._views = views
        self._pool = pool
        self._settings = pool.settings
        # Until a round finds a neighbour, links are sought by JOIN; after it, by NEIGHBOR.
        self._joined = False
        self._join_ttl = pool.settings.join_ttl if pool.me.address else 0
        # When each peer was sent the JOIN or request that is still unanswered.
        self._asked: dict[Peer, float] = {}
        # Joiners that we are dialling, and applicants whose round trip we are taking.
        self._joiners: dict[Peer, Join] = {}
        self._applicants: dict[Peer, tuple[Peer, ...]] = {}
        # Neighbours that vanished, next to be tried first. They lead back after a partition.
        self._lost: dict[Peer, Contact] = {}
        # Peers that had a message which no neighbour sent, and when we insisted on a link to each.
        self._proven: dict[Peer, float] = {}

    def is_waiting(self) -> bool:
        return bool(self._asked)

    # Seeking links.

    def grow(self) -> None:
        """Ask passive peers for as many links as the view lacks."""
        if self._joined:
            wanted = self._settings.active_size - len(self._views.active)
        else:
            wanted = self._settings.random_links
        if wanted <= len(self._asked):
            return
        for member in self._views.candidates(wanted - len(self._asked), self._asked):
            if self._joined:
                self._ask(member.contact, self._neighbor(Intent.REQUEST))
            else:
                self._ask(member.contact, Join(self._topic, self._pool.me, self._join_ttl))

    def stabilise(self) -> None:
        """A round of upkeep: bring the view towards its size, and tell the neighbours of it."""
        views = self._views
        self._give_up_on_the_silent()
        while len(views.active) > self._settings.active_size and (m := views.most_redundant()):
            self._drop(m.contact.peer)
        if views.is_starved() or all(member.refused for member in views.passive.values()):
            for member in views.passive.values():
                member.refused = False
        self.grow()
        update = self._neighbor(Intent.UPDATE)
        for peer in views.active if views.changed else views.pick([*views.active], 1):
            self._pool.send(peer, update)
        views.changed = False
        if self._settings.near_links:
            for member in views.pick([*views.active.values()], 1):
                self._pool.measure(member.contact, self._topic)
        for peer in views.active:
            self._pool.keep_alive(peer, self._topic)

    def rejoin(self, horizon: set[Peer], *, on_island: bool) -> None:
        """Insist on a link to someone who may be in another part of a split overlay."""
        if self._lost:
            contact = self._lost.pop(next(iter(self._lost)))
            self._lost[contact.peer] = contact
            self._insist(contact)
        if on_island and self._joined:
            outside = [m.contact for peer, m in self._views.passive.items() if peer not in horizon]
            for contact in self._views.pick(outside, 1):
                self._insist(contact)

    def befriend(self, peer: Peer) -> None:
        """Insist on a link to a connected peer that has proved itself, even at `max_active`."""
        pool = self._pool
        insisted_at = self._proven.get(peer, -inf)
        if peer in self._views.active or pool.now < insisted_at + self._settings.timeout:
            return
        self._proven.pop(peer, None)
        self._proven[peer] = pool.now
        if len(self._proven) > MAX_PROVEN:
            del self._proven[next(iter(self._proven))]
        if self._can_link(peer):
            pool.send(peer, Join(self._topic, pool.me, 0))

    def leave(self) -> None:
        farewell = Leave(self._topic, self._pool.me.peer, self._settings.leave_ttl)
        for peer in [*self._views.active]:
            self._pool.send(peer, farewell)
            self._views.deactivate(peer)

    def _give_up_on_the_silent(self) -> None:
        if not self._joined and self._views.active:
            self._joined = True
            self._asked.clear()
        if not self._joined and self._asked:
            # Perhaps nobody can dial us. With a ttl of 0, the answer needs no dial.
            self._join_ttl //= 2
        cutoff = self._pool.now - self._settings.timeout
        self._asked = {peer: since for peer, since in self._asked.items() if since > cutoff}

    def _insist(self, contact: Contact) -> None:
        # Not counted as asked: a peer that is probably dead must not hold up the healing.
        if contact.peer not in self._asked and not self._views.is_at_limit():
            self._pool.reach(contact, Join(self._topic, self._pool.me, 0))

    def _ask(self, contact: Contact, frame: Join | Neighbor) -> None:
        if self._pool.reach(contact, frame):
            self._asked[contact.peer] = self._pool.now

    # Frames.

    def on_join(self, sender: Peer, join: Join) -> None:
        views, joiner = self._views, join.joiner.peer
        if sender != joiner and sender not in views.active:
            return
        join = replace(join, ttl=min(join.ttl, self._settings.join_ttl))
        onward = views.next_hop(sender, joiner) if join.ttl else None
        if joiner in views.active and sender == joiner:
            self._pool.send(joiner, self._neighbor(Intent.ACCEPT))
        willing = (onward is None or views.has_vacancy()) and self._can_link(joiner)
        if willing and joiner in self._pool.up:
            self._welcome(joiner)
        elif willing and joiner not in self._joiners and self._pool.connect(join.joiner):
            self._joiners[joiner] = join
        elif onward is not None:
            self._pool.send(onward, replace(join, ttl=join.ttl - 1))
        elif sender == joiner and joiner not in views.active:
            self._pool.send(joiner, Disconnect(self._topic))

    def on_forward_join(self, sender: Peer, frame: ForwardJoin) -> None:
        if sender not in self._views.active:
            return
        self._views.remember([frame.joiner])
        ttl = min(frame.ttl, self._settings.forward_join_ttl)
        if ttl:
            self._views.walk_on(replace(frame, ttl=ttl - 1), sender, frame.joiner.peer)

    def on_neighbor(self, peer: Peer, frame: Neighbor) -> None:
        member = self._views.active.get(peer)
        if member is not None:
            member.peers = frame.peers
            if frame.intent is Intent.REQUEST:
                self._pool.send(peer, self._neighbor(Intent.ACCEPT))
        elif frame.intent is Intent.UPDATE:
            if peer not in self._asked:
                self._pool.send(peer, Disconnect(self._topic))
        elif not self._can_link(peer):
            self._asked.pop(peer, None)
            self._pool.send(peer, Disconnect(self._topic))
        elif frame.intent is Intent.ACCEPT:
            self._on_accept(peer, frame.peers)
        else:
            self._on_request(peer, frame.peers)

    def on_disconnect(self, peer: Peer) -> None:
        views = self._views
        was_asked = self._asked.pop(peer, None) is not None
        self._lost.pop(peer, None)
        if peer in views.active:
            views.demote(peer)
            self.grow()
        elif was_asked and peer in views.passive:
            views.passive[peer].refused = True
            if views.is_starved():
                self.grow()

    def on_leave(self, sender: Peer, leave: Leave) -> None:
        views, source = self._views, leave.source
        trusted = sender in views.active
        if sender == source:
            removed = self.forget(source)
        else:
            # Only a neighbour's own word ends its link.
            removed = trusted and views.passive.pop(source, None) is not None
        ttl = min(leave.ttl, self._settings.leave_ttl)
        if trusted and (removed or ttl):
            onward = Leave(self._topic, source, max(0, ttl - 1))
            for peer in views.active:
                if peer != sender:
                    self._pool.send(peer, onward)

    def _on_request(self, peer: Peer, peers: tuple[Peer, ...]) -> None:
        starved = len(peers) < self._settings.random_links
        if starved or self._views.has_vacancy() or peer in self._asked:
            self._accept(peer, peers)
        elif self._settings.near_links and len(self._applicants) < MAX_APPLICANTS:
            self._applicants[peer] = peers
            self._pool.measure(self._pool.contact(peer), self._topic)
        else:
            self._pool.send(peer, Disconnect(self._topic))

    def _on_accept(self, peer: Peer, peers: tuple[Peer, ...]) -> None:
        known = self._views.passive.get(peer)
        if known is not None and not self._views.has_vacancy():
            self._make_way(known.rtt)
        self._stay_within_limit()
        self._link(peer, peers)
        # Checks that the link still stands there, in case a DISCONNECT of ours crossed the ACCEPT.
        self._pool.send(peer, self._neighbor(Intent.UPDATE))

    # News of connections.

    def connected(self, peer: Peer) -> None:
        if self._joiners.pop(peer, None) is not None and self._can_link(peer):
            self._welcome(peer)

    def measured(self, peer: Peer, rtt: float) -> None:
        views = self._views
        member = views.find(peer)
        if member is not None:
            member.sampled(rtt)
        peers = self._applicants.pop(peer, None)
        if peers is None:
            if member is not None and peer not in views.active:
                self._consider(member)
        elif views.has_vacancy() or self._make_way(rtt):
            self._accept(peer, peers, rtt)
        else:
            self._pool.send(peer, Disconnect(self._topic))

    def disconnected(self, peer: Peer) -> None:
        """A connection closed, which is no fault unless we were counting on it."""
        views = self._views
        self._applicants.pop(peer, None)
        known = views.passive.get(peer)
        if peer in views.active or peer in self._asked or (known and not known.contact.address):
            self.failed(peer)

    def failed(self, peer: Peer) -> None:
        """A peer cannot be reached."""
        join = self._joiners.pop(peer, None)
        if join is not None and join.ttl:
            self._views.walk_on(replace(join, ttl=join.ttl - 1), peer)
        member = self._views.active.get(peer)
        if member is not None:
            self._pool.send(peer, Disconnect(self._topic))
            if member.contact.address:
                self._lost[peer] = member.contact
            if len(self._lost) > MAX_LOST:
                del self._lost[next(iter(self._lost))]
        self._remove(peer)

    def forget(self, peer: Peer) -> bool:
        """A peer is not in the topic. True if it was in a view."""
        self._lost.pop(peer, None)
        return self._remove(peer)

    def _remove(self, peer: Peer) -> bool:
        views = self._views
        self._applicants.pop(peer, None)
        was_asked = self._asked.pop(peer, None) is not None
        was_active = peer in views.active
        member = views.deactivate(peer) if was_active else views.passive.pop(peer, None)
        if was_active or was_asked:
            self.grow()
        return member is not None

    # Making and dropping links.

    def _consider(self, member: Member) -> None:
        """Ask a peer just measured, while its connection is open, if it would improve the view."""
        views = self._views
        if not self._joined or member.contact.peer in self._asked:
            return
        lacking = len(views.active) + len(self._asked) < self._settings.active_size
        if lacking or views.displaced_by(member.rtt):
            self._ask(member.contact, self._neighbor(Intent.REQUEST))

    def _can_link(self, peer: Peer) -> bool:
        views = self._views
        if peer == self._pool.me.peer or peer in views.active:
            return False
        if not views.is_at_limit():
            return True
        connection = self._pool.up.get(peer)
        deserving = connection is not None and (connection.chosen or peer in self._proven)
        return deserving and views.least_useful() is not None

    def _stay_within_limit(self) -> None:
        """Call this before a link is made."""
        if self._views.is_at_limit() and (peer := self._views.least_useful()) is not None:
            self._drop(peer)

    def _make_way(self, rtt: float) -> bool:
        displaced = self._views.displaced_by(rtt)
        if displaced is not None:
            self._drop(displaced.contact.peer)
        return displaced is not None

    def _welcome(self, joiner: Peer) -> None:
        self._accept(joiner, ())
        contact = self._pool.contact(joiner)
        if contact.address:
            ttl = self._settings.forward_join_ttl
            self._views.walk_on(ForwardJoin(self._topic, contact, ttl), joiner)

    def _accept(self, peer: Peer, peers: tuple[Peer, ...], rtt: float = inf) -> None:
        self._stay_within_limit()
        # Sent before the link is reported, so that it precedes whatever is broadcast over it.
        self._pool.send(peer, Neighbor(self._topic, Intent.ACCEPT, (*self._views.active, peer)))
        self._link(peer, (*peers, self._pool.me.peer), rtt)

    def _link(self, peer: Peer, peers: tuple[Peer, ...], rtt: float = inf) -> None:
        for table in (self._applicants, self._lost):
            table.pop(peer, None)
        if self._joined:
            self._asked.pop(peer, None)
        member = self._views.activate(peer)
        member.peers = peers
        member.relayed_at = self._proven.pop(peer, -inf)
        if member.rtt == inf:
            member.rtt = rtt
        if member.rtt == inf and self._settings.near_links:
            self._pool.measure(member.contact, self._topic)

    def _drop(self, peer: Peer) -> None:
        self._pool.send(peer, Disconnect(self._topic))
        self._views.demote(peer)

    def _neighbor(self, intent: Intent) -> Neighbor:
        return Neighbor(self._topic, intent, tuple(self._views.active))
