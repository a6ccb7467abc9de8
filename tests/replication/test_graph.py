"""The follow graph, by example and against a computation from scratch."""

from itertools import pairwise
from random import Random

import pytest

from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW, UNFOLLOW
from tests.support.graphs import ALL, settled_graph

SIGNS = {">": FOLLOW, "x": BLOCK, "-": UNFOLLOW}


def graph(text, hops=2):
    """`a>b` is a follow, `axb` a block and `a-b` an unfollow. We are `a`."""
    edges = {}
    for author, sign, contact in text.split():
        edges.setdefault(author, {})[contact] = SIGNS[sign]
    return settled_graph("a", hops, edges)


def from_scratch(edges, own_id, hops, members_of=None):
    """Ring by ring. An unfollow lands a ring further out than a block."""
    distances = {own_id: 0}
    if members_of is not None:
        distances.setdefault(members_of, 1)
        edges = {author: edges.get(author, {}) for author in (own_id, members_of)}
    for ring in range(1, hops + 2):
        for edge, origin, distance in (
            (FOLLOW, ring - 1, ring),
            (BLOCK, ring - 1, -ring),
            (UNFOLLOW, ring - 2, -ring),
        ):
            for author in [feed for feed, at in distances.items() if 0 <= at == origin < hops]:
                for contact, value in edges.get(author, {}).items():
                    if value == edge:
                        distances.setdefault(contact, distance)
    return distances


@pytest.mark.parametrize(
    ("edges", "distance"),
    [
        ("a>b b>z", 2),
        ("a>b b>c c>z", None),
        ("a>b b>z axz", -1),
        ("a>b bxz a>z", 1),
        ("a>b a>c bxz c>z", 2),
        ("a>b b>z a-z", 2),
        ("a-z", -2),
        ("axb b>z", None),
    ],
)
def test_distances(edges, distance):
    assert graph(edges).distances.get("z") == distance


def test_nobody_moves_us_and_no_hops_reach_nobody():
    assert graph("a>b bxa a>a").distances == {"a": 0, "b": 1}
    assert graph("a>b", hops=0).distances == {"a": 0}


def test_a_cycle_does_not_hold_itself_up():
    cycle = graph("a>b b>c c>b", hops=50)
    cycle.update("a", {"b": None})
    assert sorted(cycle.settle(ALL)) == ["b", "c"]
    assert cycle.distances == {"a": 0}


def test_paths_explain_a_distance():
    known = graph("a>b bxz cxz")
    assert known.path_to("z") == ["a", "b", "z"]
    assert known.path_to("c") == []


def change_at_random(kept, said, reach, random, feeds):
    """Returns the hops and the `members_of` that are in force afterwards."""
    if random.random() < 0.1:
        reach = random.randint(0, 6), random.choice([None, None, random.choice(feeds)])
        kept.set_reach(*reach)
        return reach
    author, edges = random.choice(feeds), (FOLLOW, FOLLOW, FOLLOW, BLOCK, UNFOLLOW, None)
    changes = {one: random.choice(edges) for one in random.sample(feeds, random.randint(1, 2))}
    kept.update(author, changes)
    said[author] = {one: edge for one, edge in (said.get(author, {}) | changes).items() if edge}
    return reach


@pytest.mark.parametrize("seed", range(0, 100, 25))
def test_random_changes_agree_with_a_computation_from_scratch(seed):
    for random in map(Random, range(seed, seed + 25)):
        feeds, reach = list("abcdefghijkl"[: random.randint(2, 12)]), (random.randint(1, 6), None)
        kept, said = settled_graph("a", reach[0], {}), {}
        for _ in range(80):
            before = dict(kept.distances)
            reach = change_at_random(kept, said, reach, random, feeds)
            moved, expected = kept.settle(ALL), from_scratch(said, "a", *reach)
            assert (kept.edges, kept.distances) == (said, expected)
            assert sorted(moved) == [f for f in feeds if before.get(f) != expected.get(f)]
        assert settled_graph("a", reach[0], said, reach[1]).distances == expected
        for feed, distance in expected.items():
            if distance >= 0 and reach[1] is None:
                steps = [said[one][other] for one, other in pairwise(kept.path_to(feed))]
                assert steps == [FOLLOW] * distance


def test_changes_that_come_between_slices_give_only_true_distances():
    for seed in range(60):
        random, feeds, reach = Random(seed), list("abcdefghij"), (4, None)
        kept, said = settled_graph("a", reach[0], {}), {}
        for _ in range(120):
            reach = change_at_random(kept, said, reach, random, feeds)
            expected = from_scratch(said, "a", *reach)
            for feed in kept.settle(random.randint(0, 4)):
                assert kept.distances.get(feed) == expected.get(feed), f"seed {seed}"
            assert not kept.is_settled or kept.distances == expected, f"seed {seed}"
        kept.settle(ALL)
        assert kept.distances == expected, f"seed {seed}"


def test_a_change_looks_only_at_the_feeds_that_it_bears_on():
    crowd = graph(" ".join(f"a>{one} {one}>z" for one in "bcdefghijklmnopqrstuvw"), hops=3)
    crowd.update("b", {"z": None, "y": FOLLOW})
    assert crowd.settle(1) == ["y"] and crowd.is_settled
