from random import Random

from hypothesis import given
from hypothesis import strategies as st

from ebt_node.plumtree import Plumtree

PEERS = "abcdef"


def tree_with(eager="", lazy=""):
    tree = Plumtree()
    for peer in eager:
        tree.graft("key", peer)
    for peer in lazy:
        tree.add("key", peer)
    return tree


_changes = st.tuples(
    st.sampled_from(["add", "graft", "prune", "remove", "remove_peer"]),
    st.sampled_from([1, 2]),
    st.sampled_from("ab"),
)


@given(st.lists(_changes))
def test_links_behave_like_one_table_of_states(changes):
    tree, is_eager = Plumtree(), {}
    for change, key, peer in changes:
        was = is_eager.get((key, peer))
        if change == "add":
            tree.add(key, peer)
            is_eager.setdefault((key, peer), False)
        elif change == "graft":
            assert tree.graft(key, peer) == (not was)
            is_eager[key, peer] = True
        elif change == "prune":
            assert tree.prune(key, peer) == bool(was)
            is_eager |= {(key, peer): False} if was else {}
        elif change == "remove":
            assert tree.remove(key, peer) == is_eager.pop((key, peer), False)
        else:
            orphaned = [key for key in (1, 2) if is_eager.pop((key, peer), False)]
            assert sorted(tree.remove_peer(peer)) == orphaned
        links = [((key, peer), True) for key in (1, 2) for peer in tree.eager(key)]
        links += [((key, peer), False) for key in (1, 2) for peer in tree.lazy(key)]
        assert sorted(links) == sorted(is_eager.items())
        assert set(tree.keys()) == {key for key, _ in is_eager}


def test_growing_takes_only_eligible_links_and_only_as_many_as_are_lacking():
    tree = tree_with(eager="a", lazy="bcdef")
    assert len(tree.grow("key", 3, Random(1), lambda peer: peer in "bcd")) == 2
    assert tree.grow("key", 2, Random(1)) == []
    assert len(tree.grow("key", 9, Random(1), lambda peer: peer in "bcd")) == 1
    assert set(tree.eager("key")) == set("abcd")


def test_shrinking_spares_the_protected():
    tree = tree_with(eager=PEERS)
    assert len(tree.shrink("key", 4, Random(1), protected="ab")) == 2
    tree.shrink("key", 0, Random(1), protected="ab")
    assert (set(tree.eager("key")), set(tree.lazy("key"))) == (set("ab"), set("cdef"))


def test_rotation_gives_each_eligible_lazy_link_its_turn():
    tree = tree_with(eager="a", lazy="bcdef")
    turns = ["".join(tree.rotate("key", 3, lambda peer: peer != "c")) for _ in range(3)]
    assert turns == ["bde", "fbd", "efb"]


def test_a_later_announcement_keeps_a_running_timer_and_restarts_a_spent_one():
    tree = Plumtree()
    tree.announce("key", "item", "a", deadline=1)
    tree.announce("key", "item", "b", deadline=2)
    assert list(tree.overdue(0.9)) == []
    assert list(tree.overdue(1)) == [("key", "item")]
    assert tree.next_deadline() is None
    tree.announce("key", "item", "c", deadline=3)
    assert list(tree.overdue(9)) == [("key", "item")]


def test_the_best_rank_is_asked_first_and_equals_take_turns():
    tree = Plumtree()
    for peer, rank in (("far", 5), ("a", 1), ("b", 1)):
        tree.announce("key", "item", peer, 1, rank)
    assert [tree.next_announcer("key", "item") for _ in range(3)] == ["a", "b", "a"]
    assert tree.next_announcer("key", "item", besides=["a", "b"]) == "far"
    assert tree.next_announcer("key", "item", besides=["a", "b", "far"]) is None
    assert tree.missing("key", "item").attempts == 4


def test_progress_puts_the_deadline_off_however_often_it_comes():
    tree = Plumtree()
    tree.announce("key", "stalled", "a", deadline=500.5)
    tree.announce("key", "flowing", "a", deadline=1)
    tree.next_announcer("key", "flowing")
    for deadline in range(2, 1000):
        tree.progressed("key", "flowing", deadline)
    assert tree.missing("key", "flowing").attempts == 0
    assert list(tree.overdue(998)) == [("key", "stalled")]
    assert tree.next_deadline() == 999


def test_an_item_is_missing_until_it_arrives_or_nobody_offers_it():
    tree = Plumtree()
    for item in ("arrives", "retracted", "abandoned", "kept"):
        tree.announce("key", item, "a", deadline=1)
    tree.announce("key", "kept", "b", deadline=1)
    assert list(tree.arrived("key", "arrives").announcers) == ["a"]
    tree.retract("key", "retracted", "a")
    assert set(tree.all_missing()) == {("key", "abandoned"), ("key", "kept")}
    tree.remove_peer("a")
    assert list(tree.overdue(1)) == list(tree.all_missing()) == [("key", "kept")]
