"""A node with many feeds tells a leaf only of those that the leaf names."""

import pytest

from ebt_node.netproto.ebt import native
from ebt_node.netproto.ebt.frames import Note, Notes
from ebt_node.replication import leaves
from ebt_node.sim.replica import Disk
from tests.support.ebt_net import Net, held, lazy

FEEDS = {f"f{n}": 3 for n in range(100)}


@pytest.fixture
def net():
    net = Net()
    net.leaves = {"bob"}
    return net


def test_a_leaf_is_offered_nothing_that_it_has_not_named(net):
    hub, bob = net.node("hub", **FEEDS), net.node("bob", "f1", "unknown")
    net.connect(bob, hub)
    net.expect("""
        hub > bob: NOTES none, to a leaf
        bob > hub: NOTES f1 0 lazy, unknown 0 lazy
        bob > hub: DIGEST of 0 in 1
        hub > bob: DIGEST of 0 in 1
        hub > bob: NOTES unknown declined
        hub > bob: NOTES f1 3 lazy
        bob > hub: NOTES f1 0 eager
        hub > bob: MESSAGES f1 1..3
        bob > hub: NOTES f1 3
    """)
    hub.hold("f2", 4)
    hub.follow("new")
    net.expect("")
    net.hang_up(bob, hub)
    assert hub.disk.clocks["bob"] == {"f1": 3}


@pytest.mark.parametrize("reconnects", [False, True])
def test_a_feed_that_was_declined_comes_once_the_hub_has_it(net, reconnects):
    hub, bob = net.node("hub", **FEEDS), net.node("bob", *(f"late{n}" for n in range(20)))
    net.connect(bob, hub)
    net.settle()
    if reconnects:
        net.hang_up(bob, hub)
    for feed in bob.disk.wanted:
        hub.follow(feed)
        hub.hold(feed, 2)
    net.connect(bob, hub)
    net.converge()
    assert {held(bob, feed) for feed in bob.disk.wanted} == {2}


def test_a_hub_that_has_forgotten_a_leaf_finds_its_skipped_feeds_by_the_digest(net):
    hub, bob = net.node("hub", **FEEDS), net.node("bob", "f1", "f2")
    net.sync(bob, hub)
    hub.disk.clocks.clear()
    hub.hold("f1", 5)
    net.connect(bob, hub)
    link = hub.ebt.links["bob"]
    net.run_until(lambda: link.heard)
    assert link.leaves_out("f1") and not link.has_shown_what_it_shares()
    net.settle()
    assert not link.leaves_out("f1") and link.has_shown_what_it_shares()
    hub.hold("f2", 6)
    net.converge()
    assert (held(bob, "f1"), held(bob, "f2")) == (5, 6)


@pytest.mark.parametrize("restored", ["hub", "bob"])
def test_each_end_hears_of_its_own_logs_in_the_opening_which_is_what_ends_a_hold(net, restored):
    log = f"{restored}/log"
    hub, bob = net.node("hub", **FEEDS, **{log: 7}), net.node("bob", **{log: 7})
    net.sync(bob, hub)
    hub.disk.clocks.clear()
    net.restart(restored, Disk(wanted={log: 0}))
    ends = net.by_name["bob"], net.by_name["hub"]
    net.connect(*ends)
    (link,) = net.by_name[restored].ebt.links.values()
    net.run_until(lambda: link.heard)
    assert link.clock[log] == 7


def test_the_refusals_that_were_stored_before_it_was_a_leaf_are_dropped(net):
    hub, bob = net.node("hub", **FEEDS), net.node("bob", "f1")
    net.leaves = set()
    net.sync(bob, hub)
    assert len(hub.disk.clocks["bob"]) == len(FEEDS)
    net.leaves = {"bob"}
    net.sync(bob, hub)
    assert hub.disk.clocks["bob"] == {"f1": 3}


@pytest.mark.parametrize("note", [lazy(0), None])
def test_a_leaf_that_names_too_many_feeds_becomes_an_ordinary_peer(net, monkeypatch, note):
    monkeypatch.setattr(leaves, "MAX_LISTED_FEEDS", 10)
    hub = net.node("hub", **FEEDS)
    net.leaves = {"eve"}
    eve = net.puppet("eve", hub, classic=False, dials=True, f0=Note(3, True))
    net.settle()
    link = hub.ebt.links["eve"]
    assert "f0" in link.listed and "f1" not in link.listed
    eve.notes(hub, **dict.fromkeys([*list(FEEDS)[1:6], *"abcdef"], note))
    net.begin()
    assert link.listed is None and link.clock["f0"] == 3
    hub.follow("a")
    hub.hold("f0", 4)
    net.expect("""
        hub > eve: NOTES a 0 lazy
        hub > eve: MESSAGES f0 4
    """)


def test_a_peer_that_is_remembered_to_hold_many_feeds_is_no_leaf(net, monkeypatch):
    monkeypatch.setattr(leaves, "MAX_LISTED_FEEDS", 10)
    hub, bob = net.node("hub", **FEEDS), net.node("bob")
    hub.disk.clocks["bob"] = FEEDS
    net.connect(bob, hub)
    assert hub.ebt.links["bob"].listed is None


def test_a_log_that_the_hub_begins_is_offered_so_that_its_refusal_is_heard(net):
    hub, bob = net.node("hub", **FEEDS), net.node("bob")
    net.connect(bob, hub)
    net.begin()
    hub.follow("hub/log")
    net.expect("""
        hub > bob: NOTES hub/log 0 lazy
        bob > hub: NOTES hub/log declined
    """)


@pytest.mark.parametrize(
    ("its_feeds", "own_logs", "others", "is_leaf"),
    [
        (3, 0, 32, True),
        (3, 0, 31, False),
        (255, 0, 3000, True),
        (256, 0, 3000, False),
        (3, 253, 3000, False),
        (None, 0, 3000, False),
    ],
)
def test_who_counts_as_a_leaf(net, its_feeds, own_logs, others, is_leaf):
    feeds = [f"hub/{n}" for n in range(own_logs)] + [f"f{n}" for n in range(others - 1)]
    assert leaves.is_leaf(its_feeds, net.node("hub", *feeds).ebt.holdings) == is_leaf


def test_the_wire_carries_both_signs_and_takes_an_older_peers_words():
    codec = native.NativeCodec(bool)
    for frame in (Notes({}, to_leaf=True), Notes({})):
        assert codec.decode(codec.encode(frame)) == [frame]
    assert native.feeds_in(native.arguments_for(7)) == 7
    for arguments in ([], [{"feeds": "7"}], [7], [None]):
        assert native.feeds_in([native.ARGUMENTS, *arguments]) is None
