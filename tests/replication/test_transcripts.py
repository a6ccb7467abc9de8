"""What two or three peers say to each other, frame by frame.

A note reads `feed sequence mode`. Without a mode it is news, which leaves the link as it is.
"""

import pytest

from ebt_node.netproto.ebt.frames import Notes
from tests.support.ebt_net import Net, Puppet, eager, held, lazy


@pytest.fixture
def net():
    return Net()


def test_one_feed_is_copied_between_two_nodes(net):
    net.connect(net.node("bob", "ann"), net.node("ann", ann=12))
    net.expect("""
        ann > bob: NOTES ann 12 lazy
        bob > ann: NOTES ann 0 eager
        bob > ann: DIGEST of 0 in 1
        ann > bob: DIGEST of 0 in 1
        ann > bob: MESSAGES ann 1..10
        ann > bob: MESSAGES ann 11..12
        bob > ann: NOTES ann 10
        bob > ann: NOTES ann 12
    """)


def test_a_classic_link_has_no_digest_and_no_acknowledgement(net):
    net.connect(net.node("bob", "ann", classic=True), net.node("ann", ann=12))
    net.expect("""
        ann > bob: NOTES ann 12 lazy
        bob > ann: NOTES ann 0 eager
        ann > bob: MESSAGES ann 1..10
        ann > bob: MESSAGES ann 11..12
    """)


def test_the_dialler_waits_for_the_first_notes_and_answers_even_with_none(net):
    ann, bob = net.node("ann"), Puppet(net, "bob")
    net.classic.add("bob")
    net.connect(ann, bob)
    net.expect("")
    bob.notes(ann)
    net.expect("""
        bob > ann: NOTES none
        ann > bob: NOTES none
    """)


def test_the_answerer_speaks_first_even_with_nothing_to_say(net):
    net.connect(Puppet(net, "bob"), net.node("ann"))
    net.expect("ann > bob: NOTES none")


def test_appends_and_timers_before_the_opening_send_nothing_and_lose_nothing(net):
    ann, bob = net.node("ann", ann=1), Puppet(net, "bob")
    net.connect(ann, bob)
    ann.publish()
    ann.follow("cat")
    ann.wake(net.network.clock.now)
    net.expect("")
    bob.notes(ann)
    net.expect("ann > bob: NOTES ann 2 lazy, cat 0 lazy", "ann >", "NOTES")


def test_an_append_is_pushed_on_an_eager_link_and_announced_on_a_lazy_one(net):
    ann = net.node("ann", ann=1)
    net.puppet("bob", ann, ann=eager(1))
    net.puppet("cat", ann, ann=lazy(1))
    net.puppet("dan", ann, ann=None)
    net.begin()
    ann.publish()
    net.expect("""
        ann > cat: NOTES ann 2 lazy
        ann > bob: MESSAGES ann 2
    """)


def test_an_announcement_brings_a_request_and_the_link_stays_eager(net):
    bob, cat = net.node("bob", ann=1), net.node("cat", ann=1, classic=True)
    net.connect(bob, cat)
    net.begin()
    bob.hold("ann", 2)
    net.settle()
    bob.hold("ann", 3)
    net.expect("""
        bob > cat: NOTES ann 2 lazy
        cat > bob: NOTES ann 1 eager
        bob > cat: MESSAGES ann 2
        bob > cat: MESSAGES ann 3
    """)


def test_every_first_note_is_answered_and_a_refusal_never_is(net):
    ann = net.node("ann", one=1, two=2)
    net.puppet("bob", ann, one=lazy(5), two=lazy(0), three=eager(0), four=None)
    net.expect("ann > bob: NOTES three declined, one 1 eager, two 2 lazy", "ann >")


def test_a_refusal_is_sent_once_and_holds_while_the_feed_grows(net):
    ann, bob = net.node("ann", ann=1), net.node("bob", classic=True)
    net.connect(bob, ann)
    net.settle()
    ann.publish()
    net.expect("""
        ann > bob: NOTES ann 1 lazy
        bob > ann: NOTES ann declined
    """)
    net.hang_up(ann, bob)
    assert ann.disk.clocks == {"bob": {"ann": -1}}


def test_a_feed_that_neither_holds_yet_flows_once_it_begins(net):
    bob, cat = net.node("bob", "ann"), net.node("cat", "ann")
    net.connect(bob, cat)
    net.begin()
    cat.hold("ann", 1)
    net.expect("""
        cat > bob: NOTES ann 1
        bob > cat: NOTES ann 0 eager
        cat > bob: MESSAGES ann 1
        bob > cat: NOTES ann 1
    """)


def test_an_author_is_asked_to_push_before_it_has_anything(net):
    ann, bob = net.node("ann", "ann"), net.node("bob", "ann")
    net.connect(ann, bob)
    net.begin()
    ann.publish()
    net.expect("""
        ann > bob: MESSAGES ann 1
        bob > ann: NOTES ann 1
    """)


def test_a_peer_that_lost_its_last_message_is_served_from_there(net):
    ann, bob = net.node("ann", ann=3), net.node("bob", "ann")
    net.connect(bob, ann)
    net.begin()
    bob.hold("ann", 2)
    net.expect("""
        bob > ann: NOTES ann 2 eager
        ann > bob: MESSAGES ann 3
        bob > ann: NOTES ann 3
    """)


def test_a_classic_peer_that_falls_behind_is_told_what_it_never_heard(net):
    bob, cat = net.node("bob", ann=5), net.node("cat", ann=1, classic=True)
    net.connect(bob, cat)
    net.begin()
    bob.hold("ann", 3)
    net.expect("""
        bob > cat: NOTES ann 3 lazy
        cat > bob: NOTES ann 5 eager
        bob > cat: NOTES ann 3 eager
        cat > bob: MESSAGES ann 4..5
    """)


def test_a_large_append_is_announced_so_that_its_receiver_can_show_progress(net):
    ann, bob = net.node("ann", "ann"), net.node("bob", "ann")
    net.connect(bob, ann)
    net.begin()
    ann.read_seconds = 0.1
    ann.publish(30)
    net.run_until(lambda: held(bob, "ann") == 10)
    assert bob.ebt.fetching.progress() == (0, 10, 30)


def test_a_follow_that_crosses_a_long_opening_loses_nothing(net):
    bob, ann = net.node("bob"), Puppet(net, "ann")
    net.connect(bob, ann)
    ann.say(bob, Notes({"cat": lazy(3)}, more=True))
    net.begin()
    bob.follow("cat")
    ann.notes(bob)
    # The refusal makes Ann forget that she has named the feed, so she answers the note.
    net.expect("""
        ann > bob: NOTES none
        bob > ann: NOTES cat declined
        bob > ann: DIGEST of 0 in 1
        bob > ann: NOTES cat 0 lazy
    """)


def test_an_authors_block_is_a_refusal_to_that_peer_alone(net):
    ann, bob = net.node("ann", "ann"), net.node("bob", "ann")
    cat, eve = net.node("cat", "ann"), net.node("eve", "ann")
    net.connect(ann, bob, cat)
    net.connect(eve, bob)
    net.begin()
    ann.block("eve")
    net.expect("bob > eve: NOTES ann declined", "eve")
    assert (held(cat, "ann"), held(eve, "ann")) == (1, 0)


@pytest.mark.parametrize("blocker_dials", [True, False])
@pytest.mark.parametrize("beforehand", [True, False])
def test_our_own_block_ends_the_link_at_both_ends(net, blocker_dials, beforehand):
    ann, eve = net.node("ann", "ann", "eve"), net.node("eve", "ann", "eve")
    if beforehand:
        ann.block("eve")
    net.connect(*((ann, eve) if blocker_dials else (eve, ann)))
    if not beforehand:
        net.begin()
        ann.block("eve")
    net.expect("", "ann >")
    assert ann.ebt.links == eve.ebt.links == {}


def test_a_feed_that_we_block_is_not_fetched_through_others(net):
    ann, bob = net.node("ann", "eve"), net.node("bob", eve=1)
    net.connect(ann, bob)
    net.begin()
    ann.block("eve")
    net.expect("ann > bob: NOTES eve declined", "ann >", "eve")
    bob.hold("eve", 2)
    net.expect("")


def test_unblocking_a_peer_that_was_never_blocked_changes_nothing(net):
    ann, bob = net.node("ann", ann=1), net.node("bob", "ann")
    net.connect(bob, ann)
    net.begin()
    ann.block("bob", False)
    net.expect("""
        ann > bob: MESSAGES ann 2
        bob > ann: NOTES ann 2
    """)


def test_a_probe_is_answered_only_once_all_is_stored(net):
    ann, bob = net.node("ann", ann=2), net.node("bob", "ann")
    bob.write_seconds = 1
    net.connect(bob, ann)
    net.run(0.5)
    net.said()
    link = ann.ebt.links["bob"]
    ann.ebt.probe(link)
    ann.react()
    net.expect("""
        ann > bob: PROBE 1
        bob > ann: NOTES ann 2
        bob > ann: LEVEL 1
    """)
    assert link.level_at == link.asked


def test_the_own_feed_is_asked_for_first(net):
    bob = net.node("bob", "ann", "bob")
    net.connect(bob, net.node("cat", ann=1, bob=1))
    net.expect(
        """
        cat > bob: MESSAGES bob 1
        cat > bob: MESSAGES ann 1
        """,
        "MESSAGES",
    )
