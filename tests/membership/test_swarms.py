"""Whole overlays on the model network.

All 1,000 join storms: EBT_NODE_LONG=1 pytest tests/membership/test_swarms.py
"""

import pytest

from ebt_node.membership.protocol import SWARM
from ebt_node.sim.census import take_census
from ebt_node.sim.latency import uniform
from ebt_node.sim.network import Network
from tests.support.episub import swarm
from tests.support.subject import LONG

STORMS = 1000 if LONG else 200


def test_the_census_sees_islands_one_sided_links_and_the_dead():
    census = take_census({0: [1, 2], 1: [0, 9], 2: [3], 3: [2], 4: []})
    assert (census.components, census.largest_component) == (3, 2)
    assert (census.one_sided, census.dead, census.degrees) == (1, 1, {0: 1, 1: 4})
    assert not census.is_sound


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_small_group_links_everyone_to_everyone(size):
    assert swarm(size, settle=10).census().degrees == {size - 1: size}


@pytest.mark.parametrize("seed", range(5))
def test_twenty_nodes_go_on_after_the_first_and_five_others_are_killed(seed):
    group = swarm(20, seed, settle=3)
    for node in (0, *group.network.random("victims").sample(range(1, 20), 5)):
        group.network.crash(node)
    assert group.network.clock.run_until(lambda: group.census().is_sound, 10, step=0.5)
    group.join(through=group.network.living()[0])
    group.network.clock.run(10)
    census = group.census()
    assert (len(census.links), census.components, census.dead) == (15, 1, 0)
    assert min(census.degrees) >= 4


def test_views_settle_at_their_size_and_spare_connections_close():
    group = swarm(60, settle=120)
    assert group.network.clock.run_until(lambda: group.census().is_sound, 5, step=0.5)
    degrees = group.census().degrees
    assert degrees[7] >= 50 and min(degrees) >= 5 and max(degrees) <= 8
    assert sum(len(group.network.peers(node)) for node in range(60)) / 60 < 9


@pytest.mark.parametrize(
    ("near_links", "seeds"), [(1, 20), pytest.param(0, STORMS, marks=pytest.mark.slow)]
)
def test_a_join_storm_leaves_no_island(near_links, seeds):
    for seed in range(seeds):
        group = swarm(9, seed, settle=15, random_links=3 - near_links, near_links=near_links)
        assert group.census().components == 1, f"seed {seed}"


@pytest.mark.parametrize("seed", range(3))
def test_two_halves_with_full_views_merge_after_a_long_partition(seed):
    group = swarm(40, seed)
    group.network.partition(range(1, 40, 2))
    group.network.clock.run(300)
    assert group.census().components == 2
    group.network.heal()
    assert group.network.clock.run_until(lambda: group.census().is_sound, 60, step=1)


def test_a_node_that_was_offline_for_long_finds_its_way_back_without_its_seed():
    group = swarm(20)
    group.network.crash(0)
    group.network.partition([7])
    group.network.clock.run(200)
    assert not group.members[7].membership.passive(SWARM)
    group.network.heal()
    assert group.network.clock.run_until(lambda: group.census().is_sound, 45, step=1)


def test_a_seed_that_starts_late_is_tried_again():
    group = swarm(1)
    group.network.crash(0)
    group.join()
    group.network.clock.run(100)
    group.restart(0)
    assert group.network.clock.run_until(lambda: group.census().degrees == {1: 2}, 45, step=1)


@pytest.mark.parametrize("knows_of_nat", [True, False])
def test_nodes_behind_nat_get_their_links(knows_of_nat):
    group = swarm(15)
    for _ in range(25):
        group.join(nat=True, knows_of_nat=knows_of_nat)
    group.network.clock.run(20)
    census = group.census()
    assert census.components == 1 and min(census.degrees) >= 4


def test_one_public_node_serves_many_behind_nat():
    group = swarm(1)
    for _ in range(30):
        group.join(nat=True, knows_of_nat=True)
    group.network.clock.run(60)
    assert group.census().degrees == {1: 30, 30: 1}


def test_views_agree_again_after_frames_are_lost():
    group = swarm(30, network=Network(3, loss=0.1), settle=60)
    group.network.loss = 0
    assert group.network.clock.run_until(lambda: group.census().is_sound, 300, step=5)


def test_pings_find_a_dead_neighbour_when_the_transport_does_not():
    group = swarm(12, network=Network(1, detection=10_000))
    group.network.crash(5)
    assert group.census().dead
    assert group.network.clock.run_until(lambda: group.census().is_sound, 70, step=1)


def test_a_node_that_leaves_is_soon_in_no_view():
    group = swarm(20)
    leaver = group.members.pop(5)
    leaver.membership.leave(SWARM, group.network.clock.now)
    leaver.flush()
    group.network.clock.run(1)
    for member in group.members.values():
        assert 5 not in member.membership.active(SWARM)
    assert sum(5 in m.membership.passive(SWARM) for m in group.members.values()) <= 2


def test_jitter_on_loopback_causes_no_swaps():
    group = swarm(20, network=Network(1, uniform(1, 0.0001, 0.002)), settle=200)
    before = {node: set(view) for node, view in group.views().items()}
    group.network.clock.run(300)
    assert all(before[node] <= set(view) for node, view in group.views().items())


def test_a_seed_replays_exactly():
    first, second = swarm(20, 7), swarm(20, 7)
    assert first.sent == second.sent
    assert [*map(list, first.views().values())] == [*map(list, second.views().values())]
