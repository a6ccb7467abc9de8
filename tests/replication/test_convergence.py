"""Small networks, each under many interleavings: what arrives, and at what cost."""

import pytest

from ebt_node.sim.replica import FORGED, Disk
from tests.support.ebt_net import Net, eager, held, lazy, source

SEEDS = range(100)


def nets():
    return map(Net, SEEDS)


def is_done(node):
    progress = node.ebt.fetching.progress()
    return progress.current == progress.total


@pytest.mark.parametrize("classic", [False, True])
def test_a_chain_relays_each_message_once(classic):
    for net in nets():
        ann, bob = net.node("ann", ann=3), net.node("bob", "ann", classic=classic)
        cat = net.node("cat", "ann")
        net.connect(ann, bob, cat)
        net.converge()
        assert cat.ebt.fetching.progress() == (0, 3, 3)
        assert net.counts["messages"] == 3 * 2


@pytest.mark.parametrize("classic", [False, True])
def test_a_triangle_sends_each_message_once_to_each_peer(classic):
    for net in nets():
        ann, bob = net.node("ann", ann=3), net.node("bob", "ann", classic=classic)
        net.mesh(ann, bob, net.node("cat", "ann"))
        net.run(2)
        for _ in range(5):
            ann.publish()
            net.run(0.05)
        net.converge()
        assert net.counts["messages"] == net.counts["delivered"] == 8 * 2


def test_a_leaf_drops_off_and_returns_through_another_peer():
    for net in nets():
        ann, bob, cat = net.node("ann", ann=3), net.node("bob", "ann"), net.node("cat", "ann")
        net.connect(bob, ann, cat)
        net.settle()
        net.hang_up(cat, ann)
        net.settle()
        ann.publish(3)
        net.connect(cat, bob)
        net.converge()
        assert (held(cat, "ann"), net.counts["messages"]) == (6, 6 * 2)


def test_each_feed_has_one_pusher_among_peers_that_offer_the_same():
    for net in nets():
        feeds = {"one": 20, "two": 20, "three": 20}
        ann, bob, cat = net.node("ann", **feeds), net.node("bob", **feeds), net.node("cat", *feeds)
        net.connect(ann, cat, bob)
        net.converge()
        for feed in feeds:
            assert ann.ebt.outbox.pushes(feed, "cat") != bob.ebt.outbox.pushes(feed, "cat")
        assert net.counts["messages"] == 60


@pytest.mark.parametrize("fault", ["freezes in mid-transfer", "freezes when idle", "is cut off"])
def test_the_others_converge_when_a_relay_fails(fault):
    for net in nets():
        ann = net.node("ann", ann=5)
        relays = {name: net.node(name, "ann") for name in ("bob", "cat")}
        dan = net.node("dan", "ann")
        net.connect(ann, relays["bob"], dan, relays["cat"], ann)
        net.settle()
        relay = relays[source(dan, "ann")]
        relay.read_seconds = 0.2
        if fault == "freezes when idle":
            net.network.stall(relay.node, 1000)
        ann.publish(50)
        net.run_until(lambda dan=dan: held(dan, "ann") > 5)
        if fault == "freezes in mid-transfer":
            net.network.stall(relay.node, 1000)
        elif fault == "is cut off":
            net.network.cut(relay.node, dan.node)
        assert net.run_until(lambda dan=dan: held(dan, "ann") == 55) < 4


def test_a_peer_without_the_start_cannot_supply_it_and_the_author_does_later():
    net = Net()
    bob, cat = net.node("bob"), net.node("cat", "ann")
    bob.hold("ann", 9, first=4)
    net.connect(cat, bob)
    net.expect("", "MESSAGES")
    net.connect(cat, net.node("ann", ann=9))
    net.converge()
    assert held(cat, "ann") == 9


@pytest.mark.parametrize("dials", [True, False])
@pytest.mark.parametrize("classic", [False, True])
@pytest.mark.parametrize("restored", ["from its key", "from a copy"])
def test_a_peer_that_lost_its_state_regains_its_own_feed_and_one_followed_later(
    dials, classic, restored
):
    net = Net()
    ann, bob = net.node("ann", "bob", ann=2, classic=classic), net.node("bob", "ann", bob=2)
    for _ in range(3):
        net.sync(bob, ann)
    copy = net.backup(bob)
    bob.publish(3)
    for _ in range(3):
        net.sync(bob, ann)
    bob = net.restart("bob", copy if restored == "from a copy" else Disk(wanted={"bob": 0}))
    net.connect(*((bob, ann) if dials else (ann, bob)))
    net.settle()
    assert held(bob, "bob") == 5
    bob.follow("ann")
    net.converge()
    assert held(bob, "ann") == 2


def test_the_source_rotates_through_every_peer_that_is_ahead_and_ever_more_slowly():
    net = Net()
    dan = net.node("dan", "ann")
    for name in ("bob", "cat", "eve"):
        net.puppet(name, dan, ann=lazy(3))
    net.run(0.1)
    turns = []
    for _ in range(7):
        turn = source(dan, "ann")
        turns.append((turn, round(net.run_until(lambda turn=turn: source(dan, "ann") != turn))))
    assert [name for name, _ in turns] == ["bob", "cat", "eve"] * 2 + ["bob"]
    assert [seconds for _, seconds in turns] == [3, 3, 6, 6, 6, 12, 12]


def test_the_source_moves_when_it_is_level_and_another_peer_is_ahead():
    net = Net()
    dan, bob, cat = net.node("dan", "ann"), net.node("bob", ann=1), net.node("cat", ann=1)
    net.connect(bob, dan, cat)
    net.begin()
    level, ahead = (bob, cat) if source(dan, "ann") == "bob" else (cat, bob)
    ahead.hold("ann", 2)
    assert 0.25 < net.run_until(lambda: held(dan, "ann") == 2) < 0.3
    net.converge()
    assert (source(dan, "ann"), held(level, "ann")) == (ahead.name, 2)


def test_a_fork_stops_one_feed_on_one_link_and_progress_completes():
    net = Net()
    bob, cat = net.node("bob", "dan", ann=5), net.node("cat", "ann", dan=2)
    cat.hold("ann", 500, b"other")
    net.connect(bob, cat)
    net.settle()
    assert (held(bob, "ann"), held(bob, "dan")) == (5, 2)
    assert is_done(bob) and net.counts["messages"] < 300
    cat.hold("ann", 600, b"other")
    net.begin()
    cat.hold("dan", 3)
    net.expect("cat > bob: MESSAGES dan 3", "MESSAGES")


def test_a_forged_run_costs_only_that_feed_on_that_link():
    net = Net()
    bob = net.node("bob", "ann", "dan")
    eve = net.puppet("eve", bob, ann=lazy(9), dan=lazy(1))
    eve.messages(bob, "ann", 1, 2)
    eve.messages(bob, "ann", 3, 4, FORGED)
    eve.messages(bob, "ann", 5, 6)
    eve.messages(bob, "dan", 1, 1)
    net.settle()
    assert (held(bob, "ann"), held(bob, "dan")) == (2, 1)
    net.connect(bob, net.node("ann", ann=9))
    assert net.run_until(lambda: held(bob, "ann") == 9) < 0.1


def test_overlapping_runs_from_three_peers_are_stored_once():
    net = Net()
    dan = net.node("dan", "ann")
    for name, first, last in (("bob", 1, 600), ("cat", 400, 900), ("eve", 1, 1000)):
        net.puppet(name, dan, ann=lazy(last)).messages(dan, "ann", first, last)
    net.settle()
    assert (held(dan, "ann"), net.counts["delivered"]) == (1000, 1000)
    assert dan.ebt.fetching.duplicates == 201 + 900


def test_a_peer_that_begins_too_late_leaves_no_gap_and_gives_way():
    net = Net()
    bob = net.node("bob", "ann")
    net.puppet("eve", bob, ann=lazy(20)).messages(bob, "ann", 16, 20)
    net.run(0.1)
    assert held(bob, "ann") == 0
    net.connect(bob, net.node("cat", ann=20))
    net.settle()
    assert held(bob, "ann") == 20


def test_a_feed_that_is_deleted_in_mid_transfer_comes_from_elsewhere():
    net = Net()
    ann, bob = net.node("ann", one=100, two=100), net.node("bob", "one", "two")
    ann.read_seconds = 0.1
    net.connect(ann, bob)
    net.run_until(lambda: held(bob, "one") == 20)
    ann.unfollow("one")
    ann.hold("one", 0)
    net.connect(bob, net.node("cat", one=100))
    net.converge()
    assert (held(bob, "one"), held(bob, "two")) == (100, 100)


def test_frames_that_follow_our_block_are_ignored():
    net = Net()
    bob = net.node("bob", "ann")
    eve = net.puppet("eve", bob, ann=lazy(5))
    net.begin()
    link = bob.ebt.links["eve"]
    bob.ebt.block("bob", "eve", True, 0)
    eve.messages(bob, "ann", 1, 5)
    eve.notes(bob, ann=eager(0))
    net.settle()
    assert (held(bob, "ann"), link.ended, bob.ebt.links) == (0, "we block this peer", {})
    assert is_done(bob)


def test_a_full_disk_stops_the_traffic_blames_nobody_and_resumes():
    net = Net()
    ann, bob = net.node("ann", ann=1000), net.node("bob", "ann")
    ann.read_seconds = 0.01
    net.connect(bob, ann)
    net.run_until(lambda: held(bob, "ann") == 100)
    bob.set_disk_full(True)
    net.settle()
    assert held(bob, "ann") == 100 and net.counts["messages"] < 150
    assert not bob.ebt.fetching.sources.suspects and not bob.ebt.is_level(bob.ebt.links["ann"])
    bob.set_disk_full(False)
    net.converge()
    assert held(bob, "ann") == 1000


def test_a_slow_disk_of_ours_costs_the_source_nothing():
    net = Net()
    dan = net.node("dan", "ann")
    dan.write_seconds = 10
    net.connect(net.node("bob", ann=5), dan, net.node("cat", ann=5))
    net.converge()
    assert net.counts["messages"] == 5 and not dan.ebt.fetching.sources.suspects


@pytest.mark.parametrize("serve_unwanted", [True, False])
def test_what_is_held_and_not_wanted_is_served_unless_that_is_turned_off(serve_unwanted):
    net = Net(serve_unwanted=serve_unwanted)
    bob, cat = net.node("bob", ann=2), net.node("cat", "ann")
    bob.unfollow("ann")
    net.sync(cat, bob)
    assert held(cat, "ann") == 2 * serve_unwanted


def test_a_long_first_sync_is_shared_among_slow_peers():
    def seconds_with(peers):
        net, feeds = Net(), {f"f{n}": 20 for n in range(300)}
        dan = net.node("dan", *feeds)
        for name in peers:
            peer = net.node(name, **feeds)
            peer.read_seconds = 1
            net.connect(dan, peer)
        seconds = net.run_until(lambda: net.counts["delivered"] == 300 * 20)
        assert net.counts["messages"] <= 1.05 * 300 * 20
        assert not dan.ebt.fetching.sources.suspects
        return seconds

    assert seconds_with(["ann", "bob", "cat"]) < 0.5 * seconds_with(["ann"])
