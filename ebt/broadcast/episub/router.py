"""The episub router: membership chooses each topic's links, and a tree broadcasts over them.

Drive it as `ebt_node.broadcast.router` says, with these additions.

- Peers and addresses are text. `me` is our feed id with the address that others can dial, or with
  None if we do not listen. Frames become packets through `ebt_node.netproto.episub.codec`.
- Report with `peer_up` every connection that speaks episub, whoever opened it and for whatever
  reason: searches for a topic's members walk over all of them. Its frames come after that.
- `Dial` is always a `DialAddress`. Its address is another peer's word, so dial it only if it names
  that peer's key. Answer with `peer_up`, or with `peer_down` if the dial fails or is not made.
- `Hangup` comes only for a connection that this router dialled or claimed. Close it and report
  `peer_down`, unless something else wants it. It also cancels a dial that has taken too long.
- Before closing a connection that a swarm has released, offer it to `claim`.
- To wait for an audience, call `seek`, and then watch `links` until enough are listed.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import inf
from random import Random

from ebt_node.broadcast.episub.cache import Cached
from ebt_node.broadcast.episub.outsiders import Outsiders
from ebt_node.broadcast.episub.settings import EpisubSettings
from ebt_node.broadcast.episub.tree import Tree
from ebt_node.broadcast.intake import Arrival, Verdict
from ebt_node.broadcast.router import (
    ConnectionInfo,
    Deliver,
    Dial,
    Hangup,
    Router,
    Send,
    TopicLinks,
    Validate,
    check_message,
    check_topic,
)
from ebt_node.membership import effects
from ebt_node.membership.protocol import Membership
from ebt_node.netproto.episub.frames import (
    CatchUp,
    Contact,
    Frame,
    Gossip,
    Graft,
    IHave,
    Peer,
    Prune,
)
from ebt_node.netproto.pubsub import Protocol, TopicMessage

# How often old messages and ids are cleared out, in seconds.
SWEEP_INTERVAL = 5.0


@dataclass(slots=True)
class DialAddress(Dial[Peer]):
    """A `Dial` that says where: episub learns of peers that the driver has never met."""

    address: str


class Episub(Router[Peer, Frame]):
    """Routes topics over broadcast trees, on the links that the membership protocol picks."""

    protocols = (Protocol.EPISUB,)

    def __init__(
        self,
        me: Contact,
        random: Random,
        settings: EpisubSettings | None = None,
        *,
        validate: bool = False,
    ) -> None:
        self._settings = settings = settings or EpisubSettings()
        super().__init__(settings.seen_ttl, validate)
        self._message_id = settings.message_id
        self._membership = Membership(me, random, settings.membership)
        self._tree = Tree(settings, self._intake, random, self._send)
        self._outsiders = Outsiders(settings, self._membership, self._tree.cache, self._send)
        self._upkeep_at = inf
        self._sweep_at = inf

    # Events.

    def peer_up(self, peer: Peer, connection: ConnectionInfo, now: float) -> None:
        self._membership.peer_up(peer, now, outbound=connection.outbound)
        self._follow_membership(now)

    def peer_down(self, peer: Peer, now: float) -> None:
        self._membership.peer_down(peer, now)
        self._follow_membership(now)
        self._tree.peer_down(peer)

    def subscribe(self, topic: str, now: float, seeds: Iterable[Contact] = ()) -> None:
        """Join through the peers connected, and through any `seeds`, which need not subscribe."""
        check_topic(topic)
        self._membership.join(topic, now, seeds)
        self._tree.subscribed.setdefault(topic, now)
        self._follow_membership(now)

    def unsubscribe(self, topic: str, now: float) -> None:
        self._tree.unsubscribe(topic)
        self._outsiders.forget(topic)
        self._membership.leave(topic, now)
        self._follow_membership(now)

    def seek(self, topic: str, now: float) -> None:
        """Look for a topic's subscribers, ahead of sending to it without subscribing."""
        check_topic(topic)
        self._membership.visit(topic, now)
        self._follow_membership(now)

    def claim(self, peer: Peer, now: float) -> bool:
        """Take over a connection that its opener is done with. False if it is not in use here."""
        claimed = self._membership.claim(peer, now)
        self._follow_membership(now)
        return claimed

    def publish(self, messages: Sequence[TopicMessage], now: float) -> None:
        for message in messages:
            check_message(message, self._settings.max_data_bytes)
        for topic in dict.fromkeys(message.topic for message in messages):
            if topic not in self._tree.subscribed:
                self.seek(topic, now)
        arrivals = [Arrival(self._message_id(message), message, None) for message in messages]
        self._accept([one for one in arrivals if self._intake.mark_seen(one.id, now)], now)

    def receive(self, peer: Peer, frame: Frame, now: float) -> None:
        if not self._membership.heard_from(peer, now):
            return
        if isinstance(frame, IHave):
            self._tree.on_ihave(peer, frame, now)
        elif isinstance(frame, Gossip):
            self._on_gossip(peer, frame, now)
        elif isinstance(frame, Prune):
            self._tree.on_prune(peer, frame)
        elif isinstance(frame, Graft):
            self._tree.on_graft(peer, frame)
        elif isinstance(frame, CatchUp):
            self._tree.on_catch_up(peer, frame, now)
        else:
            self._membership.receive(peer, frame, now)
            self._follow_membership(now)

    def validated(self, verdicts: Iterable[tuple[Arrival[Peer], Verdict]], now: float) -> None:
        accepted = [one for one, verdict in verdicts if self._intake.settle(one, verdict, now)]
        self._accept([one for one in accepted if one.message.topic in self._tree.subscribed], now)
        parents = {(one.message.topic, one.peer) for one in accepted}
        also_from = dict.fromkeys((one.message.topic, p) for one in accepted for p in one.also_from)
        for topic, peer in also_from:
            if (topic, peer) not in parents:
                self._tree.prune(topic, peer)

    def handle_timer(self, now: float) -> None:
        if self._upkeep_at <= now:
            self._membership.handle_timer(now)
            self._follow_membership(now)
        self._tree.tick(now)
        if self._outsiders.due_at <= now:
            self._outsiders.round(now)
        if self._sweep_at <= now:
            self._tree.cache.expire(now)
            self._intake.expire(now)
            self._sweep_at = now + SWEEP_INTERVAL if self._intake.seen else inf

    # Output and views.

    def next_deadline(self) -> float | None:
        # Asked after every frame, and a call to `min` would double its cost.
        deadline = self._tree.next_deadline()
        if self._sweep_at < deadline:
            deadline = self._sweep_at
        if self._upkeep_at < deadline:
            deadline = self._upkeep_at
        if self._outsiders.due_at < deadline:
            deadline = self._outsiders.due_at
        return None if deadline == inf else deadline

    def topics(self) -> Collection[str]:
        return self._tree.subscribed.keys()

    def links(self, topic: str) -> TopicLinks[Peer]:
        engine = self._tree.engine
        return TopicLinks(tuple(engine.eager(topic)), tuple(engine.lazy(topic)))

    def subscribers(self, topic: str) -> Collection[Peer]:
        return self._membership.subscribers(topic)

    def _on_gossip(self, peer: Peer, gossip: Gossip, now: float) -> None:
        topic, intake = gossip.topic, self._intake
        if topic not in self._tree.subscribed:
            return
        arrivals, duplicates = [], 0
        for message in gossip.messages:
            if message.topic != topic or len(message.data) > self._settings.max_data_bytes:
                continue
            id = self._message_id(message)
            if id in intake.seen:
                duplicates += 1
            elif arrival := intake.admit(id, message, peer, now, gossip.hops):
                arrivals.append(arrival)
        if not arrivals:
            if duplicates:
                self._tree.prune(topic, peer)
        elif intake.validate:
            self._effects.append(Validate(arrivals))
        else:
            self._accept(arrivals, now)

    def _accept(self, arrivals: Sequence[Arrival[Peer]], now: float) -> None:
        self._sweep_at = min(self._sweep_at, now + SWEEP_INTERVAL)
        for (topic, peer, hops), group in groupby(arrivals, key=_route):
            run = [Cached(one.id, one.message, hops, peer, now) for one in group]
            fetched = self._tree.was_asked(topic, run[0].id, peer)
            self._tree.spread(topic, run, now)
            if topic in self._tree.subscribed:
                self._effects.append(Deliver([entry.message for entry in run], peer))
                self._outsiders.on_news(topic, now)
                self._membership.relayed(topic, peer, now)
                if fetched:
                    self._membership.befriend(topic, peer, now)
                    self._follow_membership(now)

    def _follow_membership(self, now: float) -> None:
        for effect in self._membership.take_effects():
            match effect:
                case effects.Send():
                    self._effects.append(Send((effect.peer,), effect.frame))
                case effects.Dial():
                    self._effects.append(DialAddress(effect.peer, effect.address))
                case effects.Release():
                    self._effects.append(Hangup(effect.peer))
                case effects.NeighborUp():
                    self._tree.neighbor_up(effect.topic, effect.peer, now)
                case effects.NeighborDown():
                    self._tree.neighbor_down(effect.topic, effect.peer)
        deadline = self._membership.next_deadline()
        self._upkeep_at = inf if deadline is None else deadline

    def _send(self, peers: Sequence[Peer], frame: Frame) -> None:
        self._effects.append(Send(peers, frame))


def _route(arrival: Arrival[Peer]) -> tuple[str, Peer, int]:
    return arrival.message.topic, arrival.peer, arrival.hops
