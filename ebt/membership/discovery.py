"""Finding a topic's members through nodes that are not among them.

A search is a random walk over whatever connections there are. Each node on it answers with the
members it knows, and recalls the seeker for a while, so two searches that cross find each other.
"""

from ebt_node.membership.connection_pool import ConnectionPool
from ebt_node.netproto.episub.frames import Contact, GetNodes, Nodes, Peer

MAX_RECALLED_TOPICS = 1024
MAX_RECALLED_SEEKERS = 8
MAX_CONTACTS_ANSWERED = 16
# How many walks a search starts, and how many when it is only a check for strangers.
WIDE_SEARCH = 8
NARROW_SEARCH = 1


class Discovery:
    """Starts searches for a topic's members, and relays those of other nodes."""

    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        # For each topic, the members whose searches passed here and when. Both oldest first.
        self._seekers: dict[str, dict[Peer, tuple[Contact, float]]] = {}

    def search(self, topic: str, width: int, *, as_member: bool) -> None:
        """Start walks at connected peers outside the topic."""
        pool = self._pool
        outsiders = [peer for peer, connection in pool.up.items() if topic not in connection.topics]
        for peer in pool.random.sample(outsiders, min(width, len(outsiders))):
            pool.send(peer, self.query(topic, as_member=as_member))

    def query(self, topic: str, *, as_member: bool) -> GetNodes:
        me, ttl = self._pool.me, self._pool.settings.search_ttl
        return GetNodes(topic, (me.peer,), ttl, me.address if as_member else None)

    def answer(self, query: GetNodes, contacts: list[Contact]) -> None:
        others = [contact for contact in contacts if contact.peer != query.path[0]]
        if len(others) > MAX_CONTACTS_ANSWERED:
            others = self._pool.random.sample(others, MAX_CONTACTS_ANSWERED)
        if others:
            self._pool.send(query.path[-1], Nodes(query.topic, tuple(others), query.path[:-1]))

    def relay(self, query: GetNodes) -> None:
        """Serve a search for a topic that this node is not in."""
        pool, topic = self._pool, query.topic
        connected = [pool.contact(peer) for peer in pool.subscribers(topic)]
        known = {contact.peer: contact for contact, _ in self._seekers.get(topic, {}).values()}
        known.update((contact.peer, contact) for contact in connected if contact.address)
        self.answer(query, [*known.values()])
        if query.address:
            seeker = Contact(query.path[0], query.address)
            self._recall(topic, seeker)
            # The seeker cannot dial members behind NAT, so they must dial it.
            for contact in [c for c in connected if not c.address][:MAX_CONTACTS_ANSWERED]:
                pool.send(contact.peer, Nodes(topic, (seeker,)))
        ttl = min(query.ttl, pool.settings.search_ttl + 1 - len(query.path))
        onward = [peer for peer in pool.up if peer not in query.path]
        if ttl > 0 and onward:
            walk = GetNodes(topic, (*query.path, pool.me.peer), ttl - 1, query.address)
            pool.send(pool.random.choice(onward), walk)

    def pass_back(self, nodes: Nodes) -> None:
        if len(nodes.path) <= self._pool.settings.search_ttl:
            contacts = nodes.contacts[:MAX_CONTACTS_ANSWERED]
            self._pool.send(nodes.path[-1], Nodes(nodes.topic, contacts, nodes.path[:-1]))

    def expire(self) -> bool:
        """Forget the seekers of long ago. True if any are left."""
        cutoff = self._pool.now - self._pool.settings.visit_ttl
        self._seekers = {
            topic: recent
            for topic, seekers in self._seekers.items()
            if (recent := {peer: seen for peer, seen in seekers.items() if seen[1] > cutoff})
        }
        return bool(self._seekers)

    def _recall(self, topic: str, seeker: Contact) -> None:
        seekers = self._seekers[topic] = self._seekers.pop(topic, {})
        seekers.pop(seeker.peer, None)
        seekers[seeker.peer] = seeker, self._pool.now
        if len(seekers) > MAX_RECALLED_SEEKERS:
            del seekers[next(iter(seekers))]
        if len(self._seekers) > MAX_RECALLED_TOPICS:
            del self._seekers[next(iter(self._seekers))]
