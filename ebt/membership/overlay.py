"""A node's part in one topic: as a member with views, or as a visitor that only sends."""

from collections.abc import Collection, Iterable
from math import floor, log2

from ebt_node.membership.connection_pool import ConnectionPool
from ebt_node.membership.discovery import (
    MAX_CONTACTS_ANSWERED,
    NARROW_SEARCH,
    WIDE_SEARCH,
    Discovery,
)
from ebt_node.membership.neighbors import Neighbors
from ebt_node.membership.shuffling import Shuffler
from ebt_node.membership.views import Views
from ebt_node.netproto.episub.frames import (
    Contact,
    Disconnect,
    ForwardJoin,
    GetNodes,
    Join,
    Leave,
    Neighbor,
    OverlayFrame,
    Peer,
    Shuffle,
    ShuffleReply,
)

# After a round in which all is well, the wait for the next is this many times longer.
SLOWDOWN = 1.5
JITTER = 0.25


class RoundSchedule:
    """When the next round of upkeep is due."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self._interval = pool.settings.min_interval

    def hurry(self) -> float:
        self._interval = self._pool.settings.min_interval
        return self.next_round()

    def next_round(self, *, waiting: bool = False) -> float:
        pool, settings = self._pool, self._pool.settings
        wait = min(self._interval, settings.timeout) if waiting else self._interval
        self._interval = min(self._interval * SLOWDOWN, settings.max_interval)
        due = pool.now + wait * pool.random.uniform(1 - JITTER, 1 + JITTER)
        if pool.grid_origin is None:
            return due
        # Rounds that fall together share a wake-up, a ping and a packet to each peer, which cost
        # far more than a round does. With powers of two, the rounds of all speeds meet.
        grain = 2.0 ** floor(log2(wait * JITTER / 2))
        return pool.grid_origin + floor((due - pool.grid_origin) / grain) * grain


class Overlay:
    """Our membership of one topic: its views, and the rounds that keep them up."""

    def __init__(self, topic: str, pool: ConnectionPool, discovery: Discovery) -> None:
        self.views = Views(topic, pool)
        self.neighbors = Neighbors(self.views, pool)
        self.schedule = RoundSchedule(pool)
        # The nodes that we were told to join through. They need not be members.
        self.seeds: dict[Peer, Contact] = {}
        self._topic = topic
        self._pool = pool
        self._discovery = discovery
        self._shuffler = Shuffler(self.views, pool)

    def search(self, seeds: Collection[Contact], width: int) -> None:
        pool = self._pool
        query = self._discovery.query(self._topic, as_member=True)
        self._discovery.search(self._topic, width, as_member=True)
        for seed in self.views.pick([*seeds], pool.settings.random_links):
            pool.reach(seed, query)

    def start(self) -> None:
        """Ask the members already connected for their views, and join through them."""
        connected = self._connected_members()
        self.search(connected, WIDE_SEARCH)
        self.learn(connected)

    def learn(self, contacts: Iterable[Contact]) -> None:
        self.views.top_up(contacts)
        if self.views.is_starved():
            self.neighbors.grow()

    def round(self) -> float:
        """Do a round of upkeep. Returns the time of the next."""
        views = self.views
        if views.has_vacancy():
            views.top_up(self._connected_members())
        self.neighbors.stabilise()
        # Few peers within two hops mean that the overlay is small, or that we are cut off.
        horizon = views.horizon()
        on_island = len(horizon) <= 2 * self._pool.settings.active_size + 1
        self.neighbors.rejoin(horizon, on_island=on_island)
        seeds = [seed for seed in self.seeds.values() if on_island and seed.peer not in horizon]
        self.search(seeds, NARROW_SEARCH if views.active else WIDE_SEARCH)
        self._shuffler.shuffle()
        self._shuffler.probe()
        return self.schedule.next_round(waiting=not views.active and self.neighbors.is_waiting())

    def answer(self, query: GetNodes) -> None:
        views, me = self.views, self._pool.me
        known = views.sample(views.active | views.passive, MAX_CONTACTS_ANSWERED - 1)
        self._discovery.answer(query, [me, *known] if me.address else known)
        if query.address:
            self.learn([Contact(query.path[0], query.address)])

    def receive(self, peer: Peer, frame: OverlayFrame) -> None:
        match frame:
            case Neighbor():
                self.neighbors.on_neighbor(peer, frame)
            case Shuffle():
                self._shuffler.on_shuffle(peer, frame)
            case Join():
                self.neighbors.on_join(peer, frame)
            case ForwardJoin():
                self.neighbors.on_forward_join(peer, frame)
            case Disconnect():
                self.neighbors.on_disconnect(peer)
            case ShuffleReply():
                self._shuffler.on_reply(frame)
                self.learn(())
            case Leave():
                self.neighbors.on_leave(peer, frame)

    def _connected_members(self) -> list[Contact]:
        return [self._pool.contact(peer) for peer in self._pool.subscribers(self._topic)]


class Visit:
    """Links to a few members of a topic. They are one-way: the members keep no record of them."""

    def __init__(self, topic: str, pool: ConnectionPool, discovery: Discovery) -> None:
        self.views = Views(topic, pool)
        self.schedule = RoundSchedule(pool)
        self.ends_at = pool.now
        self._topic = topic
        self._pool = pool
        self._discovery = discovery

    def learn(self, contacts: Iterable[Contact]) -> None:
        """Dial members. Each is linked when it says that it is one."""
        lacking = self._pool.settings.random_links - len(self.views.active)
        strangers = [contact for contact in contacts if contact.peer not in self._pool.up]
        for contact in self.views.pick(strangers, lacking):
            self._pool.connect(contact)

    def refill(self) -> None:
        views = self.views
        members = [p for p in self._pool.subscribers(self._topic) if p not in views.active]
        for peer in views.pick(members, self._pool.settings.random_links - len(views.active)):
            views.activate(peer)

    def round(self) -> float:
        self.refill()
        for peer in self.views.active:
            self._pool.keep_alive(peer, self._topic)
        if self.views.is_starved():
            width = NARROW_SEARCH if self.views.active else WIDE_SEARCH
            self._discovery.search(self._topic, width, as_member=False)
        return min(self.schedule.next_round(), self.ends_at)

    def end(self) -> None:
        for peer in [*self.views.active]:
            self.views.deactivate(peer)
