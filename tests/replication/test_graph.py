"""The follow graph, by example and against a computation from scratch."""

from itertools import pairwise
from random import Random

import pytest

from ebt_node.replication.graph import FollowGraph
from ebt_node.storage.feeds.indexes import BLOCK, FOLLOW, UNFOLLOW

SIGNS = {">": FOLLOW, "x": BLOCK, "-": UNFOLLOW}


def graph(text, hops=2):
    """`a>b` is a follow, `axb` a block and `a-b` an unfollow. We are `a`."""
    edges = {}
    for author, sign, contact in text.split():
        edges.setdefault(author, {})[contact] = SIGNS[sign]
    return FollowGraph("a", hops, edges)


def from_scratch(edges, own_id, hops):
    """Ring by ring. An unfollow lands a ring further out than a block."""
    distances = {own_id: 0}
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
    assert sorted(cycle.update("a", {"b": None})) == ["b", "c"]
    assert cycle.distances == {"a": 0}


def test_paths_and_blockers_explain_a_distance():
    known = graph("a>b bxz cxz")
    assert known.path_to("z") == ["a", "b", "z"]
    assert known.path_to("c") == []
    assert known.blockers_of("z") == ["b", "c"]


@pytest.mark.parametrize("hops", [1, 2, 3, 6])
def test_random_changes_agree_with_a_computation_from_scratch(hops):
    for seed in range(25):
        random = Random(seed)
        feeds = list("abcdefghijkl"[: random.randint(2, 12)])
        kept = FollowGraph("a", hops, {})
        for _ in range(80):
            before = dict(kept.distances)
            contacts = random.sample(feeds, random.randint(1, 2))
            edges = (FOLLOW, FOLLOW, FOLLOW, BLOCK, UNFOLLOW, None)
            moved = kept.update(random.choice(feeds), {c: random.choice(edges) for c in contacts})
            expected = from_scratch(kept.edges, "a", hops)
            assert kept.distances == expected, f"seed {seed}"
            assert sorted(moved) == [f for f in feeds if before.get(f) != expected.get(f)]
        assert FollowGraph("a", hops, kept.edges).distances == expected
        for feed, distance in expected.items():
            if distance >= 0:
                steps = [kept.edges[one][other] for one, other in pairwise(kept.path_to(feed))]
                assert steps == [FOLLOW] * distance
