"""Episub and its membership protocol under test: one node with scripted peers, or a network."""

from collections import Counter, defaultdict
from itertools import count
from random import Random

from ebt_node.broadcast import router
from ebt_node.broadcast.episub.router import Episub
from ebt_node.broadcast.episub.settings import EpisubSettings
from ebt_node.membership import effects
from ebt_node.membership.protocol import Membership
from ebt_node.membership.settings import MembershipSettings
from ebt_node.netproto.episub.frames import Contact, Intent, Neighbor, Ping, Pong, Topics
from ebt_node.netproto.pubsub import Protocol, TopicMessage, spec_id
from ebt_node.sim.network import Network
from ebt_node.sim.routing import RouterNode
from ebt_node.sim.swarm import Swarm, contact_of

TOPIC = "chat"
WELL_LINKED = ("me", "v", "w", "x", "y", "z", "zz")


def at(peer):
    return Contact(peer, f"{peer}.example:8008")


def message(number, topic=TOPIC, data=b"hello"):
    return TopicMessage(topic, data, b"author", number.to_bytes(8))


def id_of(number):
    return spec_id(message(number))


class Scripted:
    """The node "me". Its effects pile up in `log`. Peers in `rtts` answer pings after that long."""

    def __init__(self):
        self.now = 0.0
        self.log = []
        self.frames = []
        self.rtts = {}
        self._pongs = []

    def sent(self, kind):
        """Takes the frames of a kind that were sent, as (peer, frame)."""
        found = [pair for pair in self.frames if isinstance(pair[1], kind)]
        self.frames = [pair for pair in self.frames if not isinstance(pair[1], kind)]
        return found

    def effects(self, kind):
        found = [effect for effect in self.log if isinstance(effect, kind)]
        self.log = [effect for effect in self.log if not isinstance(effect, kind)]
        return found

    def clear(self):
        self.log, self.frames = [], []

    def connect(self, peer, topics=(TOPIC,), rtt=0.1, nat=False):
        if rtt is not None:
            self.rtts[peer] = rtt
        self._up(peer)
        self.hear(peer, Topics(None if nat else at(peer).address, topics))

    def hear(self, peer, frame):
        self.node.receive(peer, frame, self.now)
        self.collect()

    def befriend(self, *peers, rtt=0.1, their_peers=WELL_LINKED):
        for peer in peers:
            self.connect(peer, rtt=rtt)
            self.hear(peer, Neighbor(TOPIC, Intent.ACCEPT, their_peers))
        self.clear()

    def lose(self, peer):
        self.node.peer_down(peer, self.now)
        self.collect()

    def wait(self, seconds):
        end = self.now + seconds
        while True:
            self._pongs.sort(key=lambda pong: pong[0])
            deadline = self.node.next_deadline()
            due = end + 1 if deadline is None else deadline
            if self._pongs and self._pongs[0][0] <= min(due, end):
                self.now, peer, pong = self._pongs.pop(0)
                self.hear(peer, pong)
            elif due <= end:
                self.now = max(self.now, due)
                self.node.handle_timer(self.now)
                self.collect()
            else:
                self.now = end
                return

    def collect(self):
        for effect in self.node.take_effects():
            if isinstance(effect, effects.Send | router.Send):
                for peer in getattr(effect, "peers", None) or [effect.peer]:
                    self._record(peer, effect.frame)
            else:
                self.log.append(effect)

    def _record(self, peer, frame):
        self.frames.append((peer, frame))
        if isinstance(frame, Ping) and peer in self.rtts:
            self._pongs.append((self.now + self.rtts[peer], peer, Pong(frame.nonce)))


class ScriptedMember(Scripted):
    def __init__(self, topic=TOPIC, nat=False, seed=1, **settings):
        super().__init__()
        me = Contact("me", None) if nat else at("me")
        self.node = Membership(me, Random(seed), MembershipSettings(**settings))
        if topic:
            self.join(topic)

    @property
    def active(self):
        return set(self.node.active(TOPIC))

    @property
    def passive(self):
        return set(self.node.passive(TOPIC))

    def join(self, topic=TOPIC, seeds=()):
        self.node.join(topic, self.now, seeds)
        self.collect()

    def _up(self, peer):
        self.node.peer_up(peer, self.now)


class ScriptedRouter(Scripted):
    def __init__(self, subscribe=True, validate=False, **settings):
        super().__init__()
        self.node = Episub(at("me"), Random(1), EpisubSettings(**settings), validate=validate)
        if subscribe:
            self.node.subscribe(TOPIC, self.now)

    @property
    def eager(self):
        return set(self.node.links(TOPIC).eager)

    @property
    def lazy(self):
        return set(self.node.links(TOPIC).lazy)

    def publish(self, *messages):
        self.node.publish(messages, self.now)
        self.collect()

    def delivered(self):
        return [one for effect in self.effects(router.Deliver) for one in effect.messages]

    def _up(self, peer):
        self.node.peer_up(peer, router.ConnectionInfo(Protocol.EPISUB), self.now)


def swarm(size, seed=1, settle=30, network=None, **settings):
    """Nodes that all join through the first at the same instant."""
    group = Swarm(Network(seed) if network is None else network, MembershipSettings(**settings))
    for _ in range(size):
        group.join()
    group.network.clock.run(settle)
    return group


class Routers:
    """Episub routers on the model network, with no links and no topics to start with."""

    def __init__(self, size, network=None, nat=(), **settings):
        self.network = Network(1) if network is None else network
        self.clock = self.network.clock
        self.received = defaultdict(list)
        self.sent = Counter()
        self._numbers = count()
        self.nodes = []
        for node in range(size):
            me = Contact(node, None) if node in nat else contact_of(node)
            episub = Episub(me, self.network.random(node), EpisubSettings(**settings))
            self.nodes.append(
                RouterNode(self.network, episub, self._count, self._deliver, node in nat)
            )

    def call(self, node, method, *arguments, **options):
        getattr(self.nodes[node].router, method)(*arguments, self.clock.now, **options)
        self.nodes[node].flush()

    def subscribe(self, *nodes, through=None):
        for node in nodes:
            seeds = [] if through is None else [contact_of(through)]
            self.call(node, "subscribe", TOPIC, seeds=seeds)

    def publish(self, node):
        sent = message(next(self._numbers))
        self.call(node, "publish", [sent])
        return sent

    def links(self, node):
        return self.nodes[node].router.links(TOPIC)

    def _count(self, frame, peers, size):
        self.sent[type(frame)] += peers

    def _deliver(self, node, messages, peer):
        self.received[node] += messages
