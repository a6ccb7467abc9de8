"""One router among scripted peers, with a clock that the test moves."""

from itertools import count
from random import Random

from ebt_node.broadcast.gossipsub.router import Gossipsub
from ebt_node.broadcast.gossipsub.settings import GossipSettings
from ebt_node.broadcast.router import ConnectionInfo, Deliver, Send, Validate
from ebt_node.netproto.pubsub import (
    Control,
    PeerInfo,
    Protocol,
    Rpc,
    Subscription,
    TopicMessage,
)

TOPIC = "chat"
NO_MESH = {"d": 0, "d_low": 0, "d_high": 0, "d_out": 0, "d_score": 0}
_seqnos = count(1)


def message(data=b"hi", topic=TOPIC, author=b"author"):
    return TopicMessage(topic, data, author, next(_seqnos).to_bytes(8), b"signature")


class Stage:
    def __init__(self, router):
        self.router = router
        self.now = 0.0
        self.effects = []  # All since `forget`.

    def do(self, event, *arguments):
        getattr(self.router, event)(*arguments, self.now)
        self.effects += self.router.take_effects()

    def add(self, *peers, topic=TOPIC, protocol=Protocol.MESHSUB_1_2, **connection):
        for peer in peers:
            self.do(
                "peer_up",
                peer,
                ConnectionInfo(protocol, info=PeerInfo(peer.encode()), **connection),
            )
            if topic:
                self.do("receive", peer, Rpc([Subscription(topic)]))

    def hear(self, peer, *messages, **control):
        self.do("receive", peer, Rpc((), messages, Control(**control) if control else None))

    def wait(self, seconds):
        end = self.now + seconds
        while (deadline := self.router.next_deadline()) is not None and deadline <= end:
            self.now = max(self.now, deadline)
            self.do("handle_timer")
        self.now = end

    def beat(self, times=1):
        if not self.router.next_deadline():
            self.do("handle_timer")
        for _ in range(times):
            self.now = max(self.now, self.router.next_deadline())
            self.do("handle_timer")

    def judge(self, verdict):
        """Give one verdict on all that waits."""
        waiting = [arrival for effect in self.of_kind(Validate) for arrival in effect.arrivals]
        self.effects = [effect for effect in self.effects if not isinstance(effect, Validate)]
        self.do("validated", [(arrival, verdict) for arrival in waiting])

    def forget(self):
        self.effects.clear()

    def of_kind(self, kind):
        return [effect for effect in self.effects if isinstance(effect, kind)]

    def frames(self, peer):
        return [send.frame for send in self.of_kind(Send) if peer in send.peers]

    def sent(self, kind):
        """For each peer, the "messages" or the control notes of one kind that it was sent."""
        found = {}
        for send in self.of_kind(Send):
            holder = send.frame if kind == "messages" else send.frame.control
            for peer in send.peers:
                for item in getattr(holder, kind, ()):
                    found.setdefault(peer, []).append(item)
        return found

    @property
    def delivered(self):
        return [message for effect in self.of_kind(Deliver) for message in effect.messages]

    @property
    def mesh(self):
        return set(self.router.links(TOPIC).eager)

    @property
    def lazy(self):
        return set(self.router.links(TOPIC).lazy)


def gossipsub(peers=(), subscribed=True, validate=False, direct=(), **settings):
    """A router that joins the topic once it knows `peers`, with nothing sent so far."""
    options = {"validate": validate, "direct": direct, "author": b"me"}
    stage = Stage(Gossipsub(Random(1), GossipSettings(**settings), **options))
    stage.add(*peers)
    if subscribed:
        stage.do("subscribe", TOPIC)
    stage.forget()
    return stage


def names(count, prefix="peer"):
    return [f"{prefix}{number}" for number in range(count)]
