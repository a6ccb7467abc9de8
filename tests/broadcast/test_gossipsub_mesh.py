import pytest

from ebt_node.broadcast.gossipsub.router import MAX_SUGGESTIONS
from ebt_node.broadcast.gossipsub.settings import (
    MAX_BACKOFF_SECONDS,
    GossipSettings,
    Scoring,
    TopicScoring,
)
from ebt_node.broadcast.router import Connect, Dial
from ebt_node.errors import InvalidInputError
from ebt_node.netproto.pubsub import Graft, PeerInfo, Protocol, Prune, Rpc, Subscription
from tests.support.pubsub import TOPIC, gossipsub, message, names

GRAFT = [Graft(TOPIC)]
every_version = pytest.mark.parametrize("version", ["1.0", "1.1", "1.2"])


@every_version
def test_joining_grafts_d_peers_and_leaving_prunes_them(version):
    stage = gossipsub(names(20), subscribed=False, version=version)
    stage.do("subscribe", TOPIC)
    mesh = stage.mesh
    assert len(mesh) == 6
    assert stage.sent("graft") == dict.fromkeys(mesh, GRAFT)
    stage.do("unsubscribe", TOPIC)
    backoff = None if version == "1.0" else 10
    assert stage.sent("prune") == {peer: [Prune(TOPIC, (), backoff)] for peer in mesh}
    assert (stage.mesh, stage.lazy) == (set(), set(names(20)))


@every_version
def test_messages_are_relayed_to_the_mesh_and_to_floodsub_peers(version):
    stage = gossipsub(names(20), version=version)
    mesh = stage.mesh
    stage.add("old", protocol=Protocol.FLOODSUB)
    stage.hear(min(mesh), message())
    stage.beat(5)
    assert set(stage.sent("messages")) == mesh - {min(mesh)} | {"old"}
    assert all(frame.control is None for frame in stage.frames("old"))


@every_version
def test_the_heartbeat_refills_a_mesh_only_below_d_low(version):
    stage = gossipsub(names(20), version=version)
    for size in (5, 4, 6):
        stage.do("peer_down", min(stage.mesh))
        stage.beat()
        assert len(stage.mesh) == size
    assert len(stage.sent("graft")) == 3


def test_the_heartbeat_cuts_a_mesh_to_d_only_above_d_high():
    stage = gossipsub(names(20), version="1.0")
    for size in (7, 8, 9, 10, 11, 12, 6):
        stage.hear(min(stage.lazy), graft=GRAFT)
        stage.beat()
        assert len(stage.mesh) == size
    assert len(stage.sent("prune")) == 7


@pytest.mark.parametrize(("version", "answer"), [("1.0", {"ann": [Prune(TOPIC)]}), ("1.1", {})])
def test_a_graft_for_a_topic_that_we_are_not_in(version, answer):
    stage = gossipsub(["ann"], subscribed=False, version=version)
    stage.hear("ann", graft=GRAFT)
    assert (stage.sent("prune"), stage.mesh) == (answer, set())


def test_a_fanout_is_stable_is_refilled_and_expires():
    stage = gossipsub(names(20), subscribed=False, version="1.0")
    stage.do("publish", [message()])
    stage.wait(50)
    stage.do("publish", [message()])
    assert [len(got) for got in stage.sent("messages").values()] == [2] * 6
    stage.do("peer_down", min(stage.mesh))
    stage.wait(59)
    assert len(stage.mesh) == 6
    stage.wait(3)
    assert stage.mesh == set()
    assert stage.sent("graft") == stage.sent("prune") == {}


def test_joining_turns_the_fanout_into_the_mesh():
    stage = gossipsub(names(50), subscribed=False, version="1.0")
    stage.do("publish", [message()])
    stage.do("subscribe", TOPIC)
    stage.wait(100)
    assert set(stage.sent("graft")) == set(stage.sent("messages")) == stage.mesh


@every_version
def test_a_peer_that_only_grafts_and_leaves_is_no_ghost(version):
    stage = gossipsub(names(3), version=version, graft_at_once=False)
    stage.add("ghost", topic=None)
    stage.hear("ghost", graft=GRAFT)
    stage.add("spare")
    assert stage.mesh == {*names(3), "ghost"}
    stage.do("peer_down", "ghost")
    assert "ghost" not in stage.router.subscribers(TOPIC)
    stage.beat()
    assert stage.mesh == {*names(3), "spare"}


def test_a_peer_that_unsubscribes_leaves_the_mesh():
    stage = gossipsub(["ann"])
    stage.do("receive", "ann", Rpc([Subscription(TOPIC, False)]))
    stage.beat()
    assert not stage.router.subscribers(TOPIC)


def test_joining_and_leaving_in_one_breath_leaves_no_graft_behind():
    stage = gossipsub(["ann"], subscribed=False)
    stage.router.subscribe(TOPIC, 0)
    stage.do("unsubscribe", TOPIC)
    assert stage.sent("graft") == {}


def test_a_thin_mesh_takes_a_new_subscriber_at_once():
    stage = gossipsub()
    stage.add(*names(10))
    assert stage.mesh == set(stage.sent("graft")) == set(names(4))


@pytest.mark.parametrize("leaves_first", [False, True])
def test_neither_resubscribing_nor_reconnecting_escapes_a_backoff(leaves_first):
    stage = gossipsub(["bob"])
    if leaves_first:
        stage.do("unsubscribe", TOPIC)
    stage.hear("bob", prune=[Prune(TOPIC, (), 60)])
    stage.do("unsubscribe", TOPIC)
    stage.do("subscribe", TOPIC)
    stage.do("peer_down", "bob")
    stage.add("bob")
    stage.wait(61)
    assert stage.sent("graft") == {}
    stage.wait(3)
    assert stage.sent("graft") == {"bob": GRAFT}


def test_a_peer_cannot_ask_for_an_endless_backoff():
    stage = gossipsub(["bob"], heartbeat=10)
    stage.hear("bob", prune=[Prune(TOPIC, (), 2**64 - 1)])
    stage.wait(MAX_BACKOFF_SECONDS)
    assert stage.mesh == set()
    stage.wait(30)
    assert stage.mesh == {"bob"}


@pytest.mark.parametrize(
    ("protocol", "wait", "points", "backoff"),
    [
        (Protocol.MESHSUB_1_1, 1, 2, 60),
        (Protocol.MESHSUB_1_1, 20, 1, 60),
        (Protocol.MESHSUB_1_0, 1, 0, None),
    ],
)
def test_an_early_graft_is_refused_and_costs_a_peer_that_knows_better(
    protocol, wait, points, backoff
):
    stage = gossipsub(scoring=Scoring(behaviour_allowance=0))
    stage.add("bob", protocol=protocol)
    stage.hear("bob", prune=[Prune(TOPIC)])
    stage.wait(wait)
    stage.hear("bob", graft=GRAFT)
    assert stage.sent("prune") == {"bob": [Prune(TOPIC, (), backoff)]}
    assert (stage.mesh, stage.router.score("bob")) == (set(), -10 * points**2)


def crowded(**settings):
    stage = gossipsub(names(30), **settings)
    for peer in sorted(stage.lazy)[:6]:
        stage.hear(peer, graft=GRAFT)
    assert len(stage.mesh) == 12
    return stage


def test_a_full_mesh_refuses_inbound_peers_and_suggests_good_ones_instead():
    stage = crowded()
    late, *bad = sorted(stage.lazy)[:14]
    for peer in bad:
        stage.router.set_app_score(peer, -1)
    stage.hear(late, graft=GRAFT)
    [prune] = stage.sent("prune")[late]
    assert {info.id.decode() for info in prune.peers} == set(names(30)) - {late, *bad}


def test_cutting_a_mesh_keeps_the_best_and_the_outbound_quota():
    stage = crowded()
    best = sorted(stage.mesh)[:4]
    for peer in best:
        stage.router.set_app_score(peer, 5)
    stage.add("out0", "out1", outbound=True)
    for peer in ("out0", "out1"):
        stage.hear(peer, graft=GRAFT)
    stage.beat()
    assert stage.mesh == {*best, "out0", "out1"}


def test_a_mesh_of_inbound_peers_gains_outbound_ones():
    stage = gossipsub(names(6))
    stage.add(*names(5, "out"), outbound=True)
    stage.beat(3)
    assert len(stage.mesh - set(names(6))) == 2


def test_a_poor_mesh_gains_better_peers_now_and_then():
    stage = gossipsub(names(30))
    better = sorted(stage.lazy)[:3]
    for peer in better:
        stage.router.set_app_score(peer, 3)
    stage.beat(59)
    assert stage.sent("graft") == {}
    stage.beat()
    assert len(stage.sent("graft")) == 2
    assert set(stage.sent("graft")) < set(better)


@pytest.mark.parametrize(("mesh_score", "admitted"), [(0, 2), (5, 0)])
def test_a_full_but_poor_mesh_admits_as_many_better_peers_as_it_failed_to_find(
    mesh_score, admitted
):
    stage = crowded()
    for peer in stage.mesh:
        stage.router.set_app_score(peer, mesh_score)
    too_soon, no_better, *better = sorted(stage.lazy)[:5]
    stage.router.set_app_score(too_soon, 9)
    stage.wait(30)
    stage.hear(too_soon, graft=GRAFT)
    stage.beat(60)
    for peer in better:
        stage.router.set_app_score(peer, 9)
    for peer in (no_better, *better):
        stage.hear(peer, graft=GRAFT)
    assert set(stage.sent("prune")) == {too_soon, no_better, *better[admitted:]}


@pytest.mark.parametrize(("score", "believed"), [(9, 0), (10, MAX_SUGGESTIONS)])
def test_suggestions_are_believed_only_from_a_trusted_peer_and_only_so_many(score, believed):
    stage = gossipsub(["bob"])
    stage.router.set_app_score("bob", score)
    infos = [PeerInfo(name.encode()) for name in ("me", "bob", *names(100))]
    stage.hear("bob", prune=[Prune(TOPIC, infos, 60)] * 10)
    suggested = [effect.info.id for effect in stage.of_kind(Connect)]
    assert len(suggested) == believed
    assert not {b"me", b"bob"} & set(suggested)


@pytest.mark.parametrize(("flood", "reached"), [(True, 20), (False, 6)])
def test_flood_publishing_reaches_every_subscriber(flood, reached):
    stage = gossipsub(names(20), flood_publish=flood)
    stage.do("publish", [message()])
    assert len(stage.sent("messages")) == reached


def test_a_direct_peer_is_dialled_gets_everything_and_stays_out_of_mesh_and_scores():
    stage = gossipsub(["ann"], direct=["twin"])
    stage.beat(30)
    assert stage.of_kind(Dial) == [Dial("twin")] * 2
    stage.add("twin")
    stage.router.set_app_score("twin", -1000)
    stage.hear("twin", graft=GRAFT)
    stage.hear("ann", news := message())
    stage.beat(30)
    assert stage.sent("messages") == {"twin": [news]}
    assert (set(stage.sent("prune")), stage.sent("graft")) == ({"twin"}, {})
    assert len(stage.of_kind(Dial)) == 2


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        (GossipSettings, {"d_low": 7}, r"d_low \(7\) is above d \(6\)"),
        (GossipSettings, {"d": 13}, "d_high"),
        (GossipSettings, {"d_out": 4}, "d_out.*d_low"),
        (GossipSettings, {"d_score": 7}, "d_score"),
        (GossipSettings, {"gossip_windows": 6}, "gossip_windows.*cache_windows"),
        (GossipSettings, {"seen_ttl": 4}, "seen_ttl.*cache_windows"),
        (GossipSettings, {"heartbeat": float("nan")}, "heartbeat"),
        (GossipSettings, {"max_frame_bytes": 2048}, "max_data_bytes.*max_frame_bytes"),
        (GossipSettings, {"version": "2"}, "version"),
        (Scoring, {"publish_threshold": -5}, "publish_threshold.*gossip_threshold"),
        (Scoring, {"colocation_exempt": ("home",)}, "colocation_exempt"),
        (TopicScoring, {"invalid_weight": 1}, "invalid_weight"),
        (TopicScoring, {"quota": 101}, "quota.*quota_cap"),
    ],
)
def test_contradictions_are_refused_by_name(kind, settings, named):
    with pytest.raises(InvalidInputError, match=named):
        kind(**settings)
