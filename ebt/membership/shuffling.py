"""One topic's passive view: swapping entries with distant nodes, and probing those it holds."""

from math import inf

from ebt_node.membership.connection_pool import ConnectionPool
from ebt_node.membership.views import Views
from ebt_node.netproto.episub.frames import Contact, Peer, Shuffle, ShuffleReply


class Shuffler:
    """Keeps one topic's passive view fresh, with HyParView's shuffles and with pings."""

    def __init__(self, views: Views, pool: ConnectionPool) -> None:
        self._views = views
        self._pool = pool
        self._settings = pool.settings
        self._longest_walk = pool.settings.shuffle_ttl if pool.me.address else 0
        self._ttl = self._longest_walk
        # The most that one shuffle may change, whatever the other side sends.
        self._exchange = 1 + pool.settings.shuffle_active + pool.settings.shuffle_passive
        # What our unanswered shuffle offered.
        self._offered: tuple[Contact, ...] | None = None

    def shuffle(self) -> None:
        views, settings = self._views, self._settings
        first = views.next_hop()
        if first is None:
            return
        if self._offered is not None:
            # Perhaps nobody can dial us. With a ttl of 0, the answer needs no dial.
            self._ttl //= 2
        self._offered = (
            *views.sample(views.active, settings.shuffle_active),
            *views.sample(views.passive, settings.shuffle_passive),
        )
        self._pool.send(first, Shuffle(views.topic, self._pool.me, self._offered, self._ttl))

    def probe(self) -> None:
        """Check that some passive peers are alive and subscribed, and take their round trips."""
        views, settings = self._views, self._settings
        members = [*views.passive.values()]
        unmeasured = [member for member in members if member.rtt == inf and settings.near_links]
        chosen = views.pick(unmeasured, settings.probes)
        for member in chosen or views.pick(members, min(1, settings.probes)):
            self._pool.ask_topics(member.contact.peer, views.topic)
            self._pool.measure(member.contact, views.topic)

    def on_shuffle(self, sender: Peer, shuffle: Shuffle) -> None:
        views, origin = self._views, shuffle.origin
        if sender not in views.active:
            return
        contacts = shuffle.contacts[: self._exchange - 1]
        ttl = min(shuffle.ttl, self._settings.shuffle_ttl)
        onward = Shuffle(views.topic, origin, contacts, ttl - 1)
        if ttl and views.walk_on(onward, sender, origin.peer):
            return
        given = views.sample(views.passive, len(contacts) + 1)
        if self._pool.reach(origin, ShuffleReply(views.topic, tuple(given))):
            views.remember((origin, *contacts), replacing=given)

    def on_reply(self, reply: ShuffleReply) -> None:
        if self._offered is not None:
            self._views.remember(reply.contacts[: self._exchange], replacing=self._offered)
            self._offered = None
            self._ttl = min(self._ttl + 1, self._longest_walk)
