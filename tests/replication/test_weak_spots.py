"""The sixteen ways in which the original module stalls, leaks or misleads: none happens here.

docs/internals/replication.md lists them in this order. Those of request skipping come first.
"""

import pytest

from ebt_node.netproto.ebt.frames import MAX_NUMBER, Notes
from ebt_node.replication.core import Ebt
from ebt_node.sim.replica import Disk
from tests.support.ebt_net import Net, Puppet, eager, held, lazy, source


@pytest.fixture
def net():
    return Net()


@pytest.mark.parametrize("feed", ["bob", "dan"])
def test_1_a_restored_backup_catches_up(net, feed):
    ann, bob = net.node("ann", **{feed: 3}), net.node("bob", feed)
    net.sync(bob, ann)
    backup = net.backup(bob)
    ann.hold(feed, 5)
    net.sync(bob, ann)
    assert (backup.clocks["ann"][feed], ann.disk.clocks["bob"][feed]) == (3, 5)
    bob = net.restart("bob", backup)
    net.sync(bob, ann)
    assert held(bob, feed) == 5


def test_2_a_wiped_peer_is_told_of_what_was_skipped(net):
    ann, bob = net.node("ann", bob=3, dan=3), net.node("bob", "bob", "dan")
    net.sync(bob, ann)
    net.begin()
    net.connect(net.restart("bob", Disk()), ann)
    net.expect(
        """
        ann > bob: NOTES bob 3 eager
        ann > bob: NOTES dan 3 lazy
        """,
        "ann > bob: NOTES",
    )


def remembering_refusals(net):
    ann, bob = net.node("ann", dan=3), net.node("bob", "dan")
    ann.disk.clocks["bob"] = {"dan": -1}
    bob.disk.clocks["ann"] = {"dan": -1}
    net.connect(bob, ann)
    net.settle()
    return ann, bob


def test_3_two_remembered_refusals_are_questioned_on_connecting(net):
    assert held(remembering_refusals(net)[1], "dan") == 3


def test_3_two_remembered_refusals_are_questioned_when_the_feed_grows():
    net = Net(declines_rechecked=0)
    ann, bob = remembering_refusals(net)
    assert held(bob, "dan") == 0
    ann.hold("dan", 4)
    net.settle()
    assert held(bob, "dan") == 4


def test_4_an_unfollow_stops_the_pushing(net):
    ann, bob = net.node("ann", ann=1), net.node("bob", "ann")
    net.connect(bob, ann)
    net.begin()
    bob.unfollow("ann")
    net.settle()
    ann.publish()
    net.expect("""
        bob > ann: NOTES ann 1 lazy
        ann > bob: NOTES ann 2
    """)


def test_4_an_unblock_takes_the_refusal_back(net):
    ann, bob, eve = net.node("ann", "ann"), net.node("bob", "ann"), net.node("eve", "ann")
    ann.block("eve")
    net.sync(ann, bob)
    net.connect(ann, bob, eve)
    net.begin()
    ann.block("eve", False)
    net.expect(
        """
        bob > eve: NOTES ann 2 lazy
        eve > bob: NOTES ann 0 eager
        bob > eve: MESSAGES ann 1..2
        eve > bob: NOTES ann 2
        """,
        "eve",
    )


def test_5_a_block_stops_a_transfer_under_way_and_the_read_in_hand(net):
    ann, bob, eve = net.node("ann", ann=1000), net.node("bob", ann=1000), net.node("eve", "ann")
    bob.read_seconds = 1
    net.connect(ann, bob, eve)
    net.run_until(lambda: held(eve, "ann") == 20)
    ann.block("eve")
    net.settle()
    assert held(eve, "ann") == 20


def test_6_a_lazy_peer_takes_over_at_once_when_the_source_leaves(net):
    bob = net.node("bob", "ann")
    eve = net.puppet("eve", bob, ann=lazy(5))
    net.connect(bob, net.node("cat", ann=5))
    net.run(0.1)
    assert source(bob, "ann") == "eve"
    net.hang_up(eve, bob)
    assert net.run_until(lambda: held(bob, "ann") == 5) < 0.05


def test_7_a_timeout_picks_only_a_peer_that_is_ahead(net):
    bob = net.node("bob", ann=2)
    net.puppet("stalled", bob, ann=lazy(5))
    net.puppet("refusing", bob, ann=None)
    net.puppet("behind", bob, ann=lazy(1))
    net.puppet("level", bob, ann=lazy(2))
    net.connect(bob, net.node("ahead", ann=5))
    net.run(4)
    assert net.said("bob >", "eager") == [
        "bob > stalled: NOTES ann 2 eager",
        "bob > ahead: NOTES ann 2 eager",
    ]


def test_8_traffic_on_one_feed_hides_no_stall_on_another(net):
    bob = net.node("bob", "busy", "stuck")
    eve = net.puppet("eve", bob, busy=lazy(1000), stuck=lazy(5))
    net.connect(bob, net.node("cat", stuck=5))
    for sequence in range(1, 33):
        eve.messages(bob, "busy", sequence, sequence)
        net.run(0.1)
    assert (held(bob, "stuck"), source(bob, "busy")) == (5, "eve")


def test_9_a_huge_claim_does_not_displace_a_source_that_delivers(net):
    bob, cat = net.node("bob", "ann"), net.node("cat", ann=100)
    cat.read_seconds = 1
    net.connect(bob, cat)
    net.run(0.1)
    net.puppet("eve", bob, ann=lazy(10**9))
    assert net.run_until(lambda: held(bob, "ann") == 90) < 9
    assert net.said("bob > cat", "lazy") == []


def test_9_a_claim_that_failed_puts_the_claimant_behind_honest_peers(net):
    bob, cat = net.node("bob", "one", "two"), net.node("cat", "one", "two")
    eve = net.puppet("eve", bob, one=lazy(10**9))
    net.connect(bob, cat)
    net.settle()
    eve.notes(bob, two=lazy(10**9))
    net.run(0.02)
    cat.hold("one", 1)
    cat.hold("two", 1)
    assert net.run_until(lambda: held(bob, "one") == held(bob, "two") == 1) < 0.3


@pytest.mark.parametrize("own_feeds", [(), ("bob",), ("bob", "cat")])
def test_10_one_peer_is_asked_whichever_peers_own_feeds_are_known(net, own_feeds):
    dan = net.node("dan", "ann", *own_feeds)
    for name in ("bob", "cat"):
        net.puppet(name, dan, ann=lazy(5), **{name: lazy(0)})
    net.run(1)
    assert len(net.said("ann 0 eager")) == 1


@pytest.mark.parametrize("skipped", [False, True])
def test_11_branches_of_equal_length_are_told_apart(net, skipped):
    bob, cat = net.node("bob", ann=5), net.node("cat", ann=5)
    if skipped:
        net.sync(bob, cat)
    cat.hold("ann", 5, b"other")
    net.sync(bob, cat)
    assert (bob.diverged, cat.diverged) == ([("cat", "ann")], [("bob", "ann")])


def test_12_a_failed_read_sends_the_peer_elsewhere_at_once(net):
    bob, cat = net.node("bob", "ann", "dan"), net.node("cat", ann=5, dan=5)
    cat.unreadable.add("ann")
    net.connect(bob, cat)
    net.connect(bob, net.node("eve", ann=5))
    assert net.run_until(lambda: held(bob, "ann") == held(bob, "dan") == 5) < 0.1
    net.expect("cat > bob: NOTES ann declined", "cat >", "ann declined")


def test_13_notes_and_live_messages_overtake_a_backlog(net):
    ann, bob = net.node("ann", "ann", old=10_000, new=1), net.node("bob", "ann", "old")
    ann.read_seconds = 0.01
    net.connect(bob, ann)
    net.run_until(lambda: held(bob, "old") == 100)
    ann.publish()
    bob.follow("new")
    net.run_until(lambda: held(bob, "ann") == held(bob, "new") == 1)
    assert held(bob, "old") < 200


def test_13_a_peer_that_never_reads_makes_us_hold_one_entry_a_feed(net):
    ebt = Ebt("ann", {}, net.settings)
    ebt.want("one", 0)
    ebt.want("two", 0)
    link = ebt.connect("eve", {}, 0, dialled=False, native=False)
    ebt.take_frames(link)
    ebt.on_control(link, Notes({"one": eager(0), "two": lazy(0), "unknown": lazy(1)}), 0)
    for sequence in range(1, 1000):
        for feed in ("one", "two"):
            ebt.stored(feed, ebt.holdings.head(feed)._replace(sequence=sequence), 0)
    assert (link.frames, list(link.live), list(link.notes)) == ([], ["one"], ["two"])
    assert "unknown" not in link.clock


@pytest.mark.parametrize("sequence", [2**30, 2**31, MAX_NUMBER])
def test_14_large_sequences_replicate(net, sequence):
    ann, bob = net.node("ann", ann=sequence), net.node("bob", ann=sequence - 2)
    net.sync(bob, ann)
    assert held(bob, "ann") == ann.disk.clocks["bob"]["ann"] == sequence


def test_14_a_message_before_its_senders_note_is_taken(net):
    bob, eve = net.node("bob", "ann"), Puppet(net, "eve")
    net.connect(eve, bob)
    eve.messages(bob, "ann", 1, 2)
    net.settle()
    assert held(bob, "ann") == bob.ebt.links["eve"].clock["ann"] == 2


def test_15_progress_counts_each_message_once_and_a_broken_sync_is_not_done(net):
    bob = net.node("bob", ann=2)
    peers = [net.puppet(name, bob, ann=lazy(n)) for name, n in (("cat", 6), ("dan", 10))]
    peers[0].messages(bob, "ann", 3, 4)
    net.run(0.1)
    assert bob.ebt.fetching.progress() == (2, 4, 10)
    for peer in peers:
        net.hang_up(peer, bob)
    assert bob.ebt.fetching.progress() == (2, 4, 10)
    net.sync(bob, net.node("ann", ann=10))
    assert bob.ebt.fetching.progress() == (2, 10, 10)


def test_15_an_offer_that_its_peer_no_longer_makes_leaves_the_total(net):
    bob = net.node("bob", "ann")
    cat = net.puppet("cat", bob, ann=lazy(6))
    net.hang_up(cat, bob)
    assert bob.ebt.fetching.progress() == (0, 0, 6)
    net.connect(bob, cat)
    cat.notes(bob, ann=lazy(0))
    net.settle()
    assert bob.ebt.fetching.progress() == (0, 0, 0)


def test_16_a_feed_that_was_forgotten_is_fetched_again(net):
    ann, bob = net.node("ann", dan=3), net.node("bob", "dan")
    net.sync(bob, ann)
    bob.unfollow("dan")
    bob.hold("dan", 0)
    net.sync(bob, ann)
    assert (bob.disk.clocks["ann"], ann.disk.clocks["bob"]) == ({}, {"dan": -1})
    bob.follow("dan")
    net.sync(bob, ann)
    assert held(bob, "dan") == 3


def test_16_the_clock_of_an_open_link_can_be_saved_before_a_crash(net):
    ann, bob = net.node("ann", dan=3), net.node("bob", "dan")
    net.connect(bob, ann)
    net.begin()
    bob.save_clocks()
    bob = net.restart("bob")
    net.connect(bob, ann)
    net.expect("", "dan")
