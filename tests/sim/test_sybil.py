"""Whole networks under attack, and honest ones that the defences must leave alone."""

import pytest

from ebt_node.errors import InvalidInputError
from ebt_node.sim.cluster import TOPIC, Cluster
from ebt_node.sim.network import Network
from ebt_node.sim.routers import ROUTERS
from ebt_node.sim.scenarios import run

# Each honest node has about as many honest peers as by default, and a crowd of 80 Sybils.
SMALL = {"nodes": 80, "sybils": 1, "messages": 40, "linger": 3}
TINY = {"nodes": 40, "sybils": 2, "connect": 10, "messages": 20, "linger": 5}


def attack(version, **settings):
    return run("sybil", versions=version, **settings)["versions"][version]


@pytest.mark.slow
def test_gossipsub_takes_its_meshes_back_after_a_cold_boot():
    results = attack("1.1", **SMALL)
    shares = results["sybil_share_of_meshes"]
    assert results["reliability"] == 1 and results["last_half_p99_ms"] < 400
    assert shares["first"] > 0.95 and shares["last"] < 0.2


@pytest.mark.slow
def test_without_the_alarm_the_sybils_keep_the_meshes():
    results = attack("1.1", set="alarm_misses=0", **TINY)
    assert results["sybil_share_of_meshes"]["last"] == 1 and results["last_half_p99_ms"] > 400


@pytest.mark.slow
def test_sybils_that_graft_again_after_each_backoff_do_not_retake_the_meshes():
    results = attack("1.1", **TINY | {"sybils": 1, "messages": 100, "delay": 2})
    assert results["sent"]["prune"] > 3 * 40 * 30
    assert results["reliability"] == 1 and results["sybil_share_of_meshes"]["last"] < 0.2


@pytest.mark.slow
def test_the_alarm_does_not_help_a_covert_attack():
    covert = TINY | {"attack": "covert", "connect": 20, "warmup": 20}
    on, off = (attack("1.1", set=f"alarm_misses={misses}", **covert) for misses in (2, 0))
    assert on["reliability"] == 1
    assert on["latency_ms"]["p99"] <= 1.05 * off["latency_ms"]["p99"]
    assert on["sybil_share_of_meshes"]["last"] <= off["sybil_share_of_meshes"]["last"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cold-boot", "covert"])
def test_episub_delivers_among_sybils_only_by_telling_outsiders(kind):
    settings = TINY | {"attack": kind, "warmup": 10}
    assert attack("episub", **settings)["reliability"] >= 0.999
    assert attack("episub", set="episub.outsiders=0", **settings)["reliability"] < 0.5


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"versions": "1.1,2"}, "no version '2'"), ({"set": "episub.d=8"}, "'d'")],
)
def test_bad_settings_are_refused_by_name(settings, named):
    with pytest.raises(InvalidInputError, match=named):
        run("sybil", **settings)


def honest(size, latency=lambda a, b: 0.05):
    """Gossipsub nodes with a live node's settings, and no links yet."""
    cluster = Cluster(Network(1, latency), ROUTERS["gossipsub"], ["version=1.2"], connect=10)
    cluster.tally.counted = range(size)
    for _ in range(size):
        member = cluster.add()
        member.router.subscribe(TOPIC, 0)
        member.flush()
    return cluster


def join_all(cluster):
    for member in cluster.members.values():
        cluster.join(member)


def publish(cluster, publishers):
    for number, node in enumerate(publishers):
        cluster.publish(f"m{number}", [node])
        cluster.network.clock.run(0.5)
    cluster.network.clock.run(10)


def meshes(cluster):
    return {node: set(one.router.links(TOPIC).eager) for node, one in cluster.members.items()}


def lowest_score(cluster):
    nodes = cluster.members
    return min(one.router.score(peer) for one in nodes.values() for peer in nodes)


def test_a_quiet_topic_sees_no_pruning_and_no_penalty():
    cluster = honest(20)
    join_all(cluster)
    cluster.network.clock.run(10)
    publish(cluster, range(20))
    cluster.network.clock.run(200)  # Opportunistic grafting uses up the scores of those messages.
    before = meshes(cluster)
    cluster.tally.forget_traffic()
    cluster.network.clock.run(900)
    assert (meshes(cluster), cluster.tally.sent.total()) == (before, 0)
    assert lowest_score(cluster) >= 0


def test_a_slow_peer_keeps_its_places_and_its_score_and_gets_everything():
    slow = 0
    cluster = honest(30, lambda a, b: 1.2 if slow in (a, b) else 0.05)
    join_all(cluster)
    cluster.network.clock.run(10)
    publish(cluster, [*range(30)] * 2)
    assert len(meshes(cluster)[slow]) >= 4
    assert all(slow in meshes(cluster)[peer] for peer in meshes(cluster)[slow])
    assert cluster.tally.results()["reliability"] == 1 and lowest_score(cluster) >= 0


def test_a_hub_keeps_the_leaves_in_its_mesh_though_all_news_comes_from_the_others():
    cluster = honest(41)
    for leaf in range(1, 41):
        cluster.network.dial(leaf, 0)
    cluster.network.clock.run(5)
    mesh = meshes(cluster)[0]
    publish(cluster, [leaf for leaf in range(1, 41) if leaf not in mesh])
    assert len(mesh) == 12 and meshes(cluster)[0] == mesh
    assert cluster.tally.results()["reliability"] == 1 and lowest_score(cluster) >= 0
