"""Real routers talk to each other, with real signatures and in libp2p's encoding."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, pairwise
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nacl.signing import SigningKey

from ebt_node.broadcast.floodsub import Floodsub
from ebt_node.broadcast.gossipsub.router import Gossipsub
from ebt_node.broadcast.gossipsub.settings import VERSIONS, GossipSettings, Scoring
from ebt_node.broadcast.intake import Verdict
from ebt_node.broadcast.router import ConnectionInfo, Deliver, Send, Validate
from ebt_node.errors import InvalidMessageError
from ebt_node.netproto.libp2p.rpc import decode_rpc, encode_rpc
from ebt_node.netproto.libp2p.signing import MESSAGE_ID_NAMES, Signer, Verifier, message_id_function
from ebt_node.netproto.pubsub import (
    Control,
    Graft,
    IDontWant,
    IHave,
    IWant,
    PeerInfo,
    Protocol,
    Prune,
    Rpc,
    Subscription,
    TopicMessage,
    spec_id,
)
from tests.support.pubsub import NO_MESH, TOPIC, gossipsub, names

STRICT = Scoring(behaviour_allowance=0)
SMALL_FRAMES = {"max_frame_bytes": 1024, "max_data_bytes": 100}


class Wires:
    """Frames take no time, and move only in `pump`. Nodes are numbers."""

    def __init__(self):
        self.now = 0.0
        self.routers, self.signers, self.delivered = [], [], []
        self.log = []  # Each frame's sender, receiver, contents and size.

    def add(self, version="1.2", **settings):
        node = len(self.routers)
        self.signers.append(Signer(SigningKey(bytes([node]) * 32), first_seqno=1))
        options = {"validate": True, "author": self.signers[node].peer_id}
        if version == "floodsub":
            self.routers.append(Floodsub(**options))
        else:
            chosen = GossipSettings(version=version, **settings)
            self.routers.append(Gossipsub(Random(node), chosen, **options))
        self.delivered.append([])
        self.routers[node].subscribe(TOPIC, self.now)
        return node

    def connect(self, dialler, listener):
        offers, known = self.routers[dialler].protocols, self.routers[listener].protocols
        protocol = next(offer for offer in offers if offer in known)
        self.pump()
        for node, peer in ((dialler, listener), (listener, dialler)):
            connection = ConnectionInfo(
                protocol, node == dialler, info=PeerInfo(self.signers[peer].peer_id)
            )
            self.routers[node].peer_up(peer, connection, self.now)

    def publish(self, node, *texts):
        self.routers[node].publish([self.signers[node].sign(TOPIC, t) for t in texts], self.now)

    def pump(self):
        queue = deque()
        for node in range(len(self.routers)):
            self._carry_out(node, queue)
        while queue:
            sender, node, encoded = queue.popleft()
            frame = decode_rpc(encoded)
            self.log.append((sender, node, frame, len(encoded)))
            self.routers[node].receive(sender, frame, self.now)
            self._carry_out(node, queue)

    def wait(self, seconds):
        for _ in range(2 * seconds):
            self.pump()
            self.now += 0.5
            for router in self.routers:
                router.handle_timer(self.now)
        self.pump()

    def notes(self, sender, receiver, kind):
        frames = [frame for a, b, frame, _ in self.log if (a, b) == (sender, receiver)]
        return [note for frame in frames for note in getattr(frame.control, kind, ())]

    def _carry_out(self, node, queue):
        router = self.routers[node]
        while effects := router.take_effects():
            for effect in effects:
                if isinstance(effect, Send):
                    queue += [(node, peer, encode_rpc(effect.frame)) for peer in effect.peers]
                elif isinstance(effect, Deliver):
                    self.delivered[node] += [message.data for message in effect.messages]
                elif isinstance(effect, Validate):
                    router.validated([(a, judge(a.message)) for a in effect.arrivals], self.now)


def judge(message):
    with suppress(InvalidMessageError):
        Verifier().verify(message)
        return Verdict.ACCEPT
    return Verdict.FORGED


def chain(length, **settings):
    wires = Wires()
    for pair in pairwise([wires.add(**settings) for _ in range(length)]):
        wires.connect(*pair)
    wires.pump()
    return wires


@pytest.mark.parametrize("id_name", MESSAGE_ID_NAMES)
def test_messages_cross_by_gossip_alone_both_ways_and_nobody_is_blamed(id_name):
    settings = {"message_id": message_id_function(id_name), "scoring": STRICT}
    wires = chain(3, flood_publish=False, **settings, **NO_MESH)
    wires.publish(0, b"east")
    wires.publish(2, b"west")
    wires.wait(10)
    assert [sorted(texts) for texts in wires.delivered] == [[b"east", b"west"]] * 3
    assert len(wires.notes(2, 1, "iwant")) == len(wires.notes(0, 1, "iwant")) == 1
    assert all(wires.routers[1].score(peer) > 0 for peer in (0, 2))


def test_a_burst_fits_small_frames_and_the_lazy_peer_gets_all_of_it():
    wires = chain(3, **SMALL_FRAMES, **NO_MESH)
    texts = [b"%d" % number for number in range(500)]
    wires.publish(0, *texts)
    wires.wait(3)
    assert wires.delivered[2] == texts
    assert len({id for note in wires.notes(1, 2, "ihave") for id in note.ids}) == 500
    assert 900 < max(size for *_, size in wires.log) <= 1024


def test_subscriptions_grafts_and_suggestions_fit_small_frames():
    wires = Wires()
    hub = wires.add(**SMALL_FRAMES, peer_exchange=100)
    for _ in range(30):
        wires.connect(wires.add(**SMALL_FRAMES), hub)
    topics = [name.ljust(256, "x") for name in names(10)]
    for topic in topics:
        wires.routers[hub].subscribe(topic, 0)
        wires.routers[1].subscribe(topic, 0)
    wires.connect(1, hub)
    wires.pump()
    assert all(wires.routers[hub].links(topic).eager == (1,) for topic in topics)
    assert wires.notes(hub, 30, "prune")[0].peers
    assert max(size for *_, size in wires.log) <= 1024


def test_leaving_and_rejoining_during_a_backoff_earns_no_penalty():
    wires = chain(2, scoring=STRICT)
    ann, bob = wires.routers
    bob.set_app_score(0, -1)
    wires.wait(3)
    bob.set_app_score(0, 0)
    assert [prune.backoff for prune in wires.notes(1, 0, "prune")] == [60]
    wires.log.clear()
    ann.unsubscribe(TOPIC, wires.now)
    ann.subscribe(TOPIC, wires.now)
    wires.wait(58)
    assert (wires.notes(0, 1, "graft"), bob.score(0)) == ([], 0)
    wires.wait(10)
    assert (ann.links(TOPIC).eager, bob.links(TOPIC).eager) == ((1,), (0,))


def test_a_peer_hears_our_prune_before_it_hears_that_we_are_back():
    wires = chain(2, scoring=STRICT)
    wires.routers[0].unsubscribe(TOPIC, 0)
    wires.routers[0].subscribe(TOPIC, 0)
    wires.log.clear()
    wires.pump()
    assert (wires.notes(1, 0, "graft"), wires.routers[0].score(1)) == ([], 0)


@pytest.mark.parametrize(
    "damage",
    [
        {"signature": None},
        {"author": None, "seqno": None, "signature": None},
        {"data": b"lie"},
        {"signature": bytes(64)},
    ],
)
def test_an_unsigned_or_forged_message_is_neither_cached_nor_announced(damage):
    wires = chain(3, **NO_MESH)
    original = wires.signers[0].sign(TOPIC, b"truth")
    bad = replace(original, raw=None, **damage)
    wires.routers[1].receive(0, Rpc(messages=[bad]), 0)
    wires.pump()
    wires.routers[1].receive(2, Rpc(control=Control(iwant=[IWant([spec_id(bad)])])), 0)
    wires.log.clear()
    wires.wait(3)
    assert (wires.log, wires.delivered) == ([], [[], [], []])
    assert wires.routers[1].score(0) < 0
    wires.routers[0].publish([original], wires.now)
    wires.wait(3)
    assert wires.delivered[2] == [b"truth"]


def test_an_oversized_message_is_neither_cached_nor_announced():
    wires = chain(3, **SMALL_FRAMES, **NO_MESH)
    over, largest = (wires.signers[0].sign(TOPIC, bytes(size)) for size in (101, 100))
    wires.routers[1].receive(0, Rpc(messages=[over, largest]), 0)
    wires.wait(3)
    assert {id for note in wires.notes(1, 2, "ihave") for id in note.ids} == {spec_id(largest)}
    assert wires.delivered[1] == wires.delivered[2] == [bytes(100)]


def test_a_graft_never_overtakes_the_subscription_that_it_follows():
    wires = chain(2, version="1.0")
    wires.wait(3)
    wires.publish(0, b"hi")
    wires.routers[0].unsubscribe(TOPIC, wires.now)
    wires.routers[0].subscribe(TOPIC, wires.now)
    wires.pump()
    assert [router.links(TOPIC).eager for router in wires.routers] == [(1,), (0,)]


def shake(wires, random):
    """A few events at one node, whose driver takes the effects only after the last."""
    node, peer = random.sample(range(len(wires.routers)), 2)
    router = wires.routers[node]
    events = [
        lambda: wires.publish(node, random.randbytes(random.choice([8, 2000]))),
        lambda: router.unsubscribe(TOPIC, wires.now),
        lambda: router.subscribe(TOPIC, wires.now),
        lambda: wires.connect(node, peer),
        lambda: wires.wait(1),
    ]
    for event in random.choices(events, weights=[2, 2, 4, 1, 1], k=4):
        event()
    wires.pump()


@pytest.mark.parametrize("seed", range(5))
def test_mixed_versions_agree_on_the_mesh_and_deliver_once_after_any_history(seed):
    wires, random = Wires(), Random(seed)
    degrees = {"d": 3, "d_low": 2, "d_high": 4, "d_out": 1, "d_score": 2, "prune_backoff": 10}
    nodes = [wires.add(random.choice(list(VERSIONS)), **degrees) for _ in range(8)]
    flooder = wires.add("floodsub")
    for pair in combinations([*nodes, flooder], 2):
        wires.connect(*random.sample(pair, 2))
    for _ in range(30):
        shake(wires, random)
    for router in wires.routers:
        router.subscribe(TOPIC, wires.now)
    wires.wait(15)
    for node in (*nodes, flooder):
        wires.publish(node, b"last from %d" % node)
    wires.wait(5)
    for texts in wires.delivered:
        assert len(texts) == len(set(texts))
        assert sum(text.startswith(b"last from") for text in texts) == 9
    meshes = {(node, peer) for node in nodes for peer in wires.routers[node].links(TOPIC).eager}
    assert {(peer, node) for node, peer in meshes if peer != flooder} <= meshes
    assert all(wires.routers[node].score(peer) >= 0 for node in nodes for peer in nodes)


def few(strategy):
    return st.lists(strategy, max_size=3)


_topics = st.sampled_from([TOPIC, TOPIC, "other", "", "x" * 300, "\ud800"])
_ids = few(st.sampled_from([b"", b"a1", b"a2", bytes(300)]))
_prunes = st.builds(Prune, _topics, few(st.just(PeerInfo(b"x"))), st.sampled_from([None, 0, 2**64]))
_controls = st.builds(
    Control,
    few(st.builds(IHave, _topics, _ids)),
    few(st.builds(IWant, _ids)),
    few(st.builds(Graft, _topics)),
    few(_prunes),
    few(st.builds(IDontWant, _ids)),
)
_messages = st.builds(
    TopicMessage, _topics, st.binary(max_size=1), st.just(b"a"), st.sampled_from([b"1", b"2"])
)
_frames = st.builds(
    Rpc, few(st.builds(Subscription, _topics, st.booleans())), few(_messages), _controls
)
_peers = st.sampled_from(["ann", "bob"])
_events = st.one_of(
    st.tuples(st.just("receive"), _peers, _frames),
    st.tuples(
        st.just("peer_up"), _peers, st.builds(ConnectionInfo, st.sampled_from(VERSIONS["1.2"]))
    ),
    st.tuples(st.just("peer_down"), _peers),
    st.tuples(st.sampled_from(["subscribe", "unsubscribe"]), st.just(TOPIC)),
    st.tuples(st.just("judge"), st.sampled_from(Verdict)),
    st.just(("beat", 4)),
)


@pytest.mark.slow
@given(st.sampled_from(list(VERSIONS)), st.lists(_events, min_size=5, max_size=20))
def test_no_run_of_frames_leaves_a_trace_of_a_peer_that_has_gone(version, events):
    stage = gossipsub(["ann", "bob"], validate=True, version=version)
    for name, *arguments in events:
        if name in ("judge", "beat"):
            getattr(stage, name)(*arguments)
        else:
            stage.do(name, *arguments)
        assert not stage.mesh & stage.lazy
    for peer in ("ann", "bob"):
        stage.do("peer_down", peer)
    stage.add("cat", protocol=Protocol.MESHSUB_1_0)
    stage.forget()
    stage.beat(8)
    assert {peer for send in stage.of_kind(Send) for peer in send.peers} <= {"cat"}
    assert (*stage.router.subscribers(TOPIC), *stage.router.subscribers("other")) == ("cat",)
