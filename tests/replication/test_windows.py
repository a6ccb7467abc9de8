"""Named logs, of which a peer may want, or hold, only the tail."""

import pytest

from ebt_node.netproto.ebt.frames import Note, Notes
from tests.support.ebt_net import Net, held, source

LOG = "ann/log"


@pytest.fixture
def net():
    return Net()


def span(node):
    head = node.disk.head(LOG)
    return head.first, head.sequence


def holder(net, name, first, last):
    node = net.node(name)
    node.hold(LOG, last, first=first)
    return node


def test_a_new_peer_gets_the_tail_alone_and_its_window_moves(net):
    ann, bob = holder(net, "ann", 1, 1_000_000), net.node("bob")
    bob.follow(LOG, keep=5)
    net.connect(bob, ann)
    net.settle()
    ann.publish(log="log")
    net.expect(
        """
        ann > bob: NOTES ann/log 1000000 lazy
        bob > ann: NOTES ann/log 0 eager keep 5
        ann > bob: MESSAGES ann/log 999996..1000000
        bob > ann: NOTES ann/log 999996..1000000 keep 5
        ann > bob: MESSAGES ann/log 1000001
        bob > ann: NOTES ann/log 999997..1000001 keep 5
        """,
        LOG,
    )


def test_a_window_that_was_left_behind_jumps_and_progress_counts_only_the_window(net):
    ann, bob = holder(net, "ann", 1, 10), net.node("bob")
    bob.follow(LOG, keep=5)
    net.sync(bob, ann)
    ann.publish(1000, "log")
    net.connect(bob, ann)
    net.run(0.015)
    assert bob.ebt.fetching.progress() == (5, 5, 10)
    net.converge()
    assert (span(bob), net.counts["messages"]) == ((1006, 1010), 10)


def test_a_tail_is_relayed_to_a_peer_that_wants_a_tail(net):
    cat = net.node("cat")
    cat.follow(LOG, keep=50)
    net.sync(cat, holder(net, "bob", 91, 100))
    assert span(cat) == (91, 100)


def test_a_peer_that_wants_the_whole_log_starts_at_a_tail_and_fetches_the_past_once(net):
    dan, bob = net.node("dan", LOG), holder(net, "bob", 91, 100)
    net.connect(dan, bob)
    net.expect(
        """
        bob > dan: NOTES ann/log 91..100 lazy
        dan > bob: NOTES ann/log 0 eager from any start
        bob > dan: MESSAGES ann/log 91..100
        dan > bob: NOTES ann/log 91..100
        """,
        LOG,
    )
    for name in ("cat", "eve"):
        net.connect(dan, holder(net, name, 1, 100))
    net.converge()
    assert (span(dan), net.counts["delivered"], net.counts["backfills"]) == ((1, 100), 100, 9)


def test_a_start_from_one_peer_is_joined_to_a_tail_from_another(net):
    dan = net.node("dan", LOG)
    net.connect(holder(net, "bob", 51, 100), dan, holder(net, "cat", 1, 50))
    net.converge()
    assert span(dan) == (1, 100)


def test_a_tail_grows_to_the_whole_log_once_that_is_wanted(net):
    ann, bob = holder(net, "ann", 1, 100), net.node("bob")
    bob.follow(LOG, keep=5)
    net.connect(bob, ann)
    net.settle()
    bob.follow(LOG)
    net.converge()
    assert span(bob) == (1, 100)


def test_a_source_with_a_tail_resumes_when_an_import_closes_the_gap(net):
    bob, dan = holder(net, "bob", 1, 5), net.node("dan", LOG)
    net.connect(dan, bob)
    net.settle()
    bob.hold(LOG, 100, first=51)
    net.settle()
    assert (held(dan, LOG), source(dan, LOG)) == (5, "bob")
    dan.hold(LOG, 50)
    net.converge()
    assert span(dan) == (1, 100)


def test_a_tail_is_served_by_a_peer_that_wants_the_whole_log(net):
    bob, dan = holder(net, "bob", 91, 100), net.node("dan")
    bob.follow(LOG)
    dan.follow(LOG, keep=3)
    net.connect(dan, bob)
    net.converge()
    assert span(dan) == (98, 100)


def test_a_peer_that_asks_for_what_was_trimmed_is_told_where_the_tail_starts(net):
    bob, dan = holder(net, "bob", 1, 5), net.node("dan", LOG)
    net.connect(dan, bob)
    net.settle()
    net.begin()
    bob.hold(LOG, 100, first=91)
    net.expect("bob > dan: NOTES ann/log 91..100")
    net.converge()
    assert span(dan) == (1, 5)


def test_the_past_is_asked_of_another_peer_when_the_first_does_not_answer(net):
    ebt = holder(net, "dan", 91, 100).ebt
    ebt.want(LOG, 0)
    for peer in ("eve", "cat"):
        link = ebt.connect(peer, {}, 0, dialled=True, native=True)
        ebt.on_control(link, Notes({LOG: Note(100, False)}), 0)
    assert [request.link.peer for request in ebt.take_requests(0)] == ["eve"]
    ebt.on_timer(deadline := ebt.next_deadline())
    assert [request.link.peer for request in ebt.take_requests(deadline)] == ["cat"]


def test_a_classic_peer_never_hears_of_a_log(net):
    ann = holder(net, "ann", 1, 5)
    net.connect(net.node("bob", "ann", classic=True), ann)
    net.settle()
    ann.publish(log="log")
    net.expect("", LOG)


@pytest.mark.parametrize("wanted", [True, False])
def test_an_authors_block_covers_its_logs(net, wanted):
    ann, bob, eve = net.node("ann", "ann"), holder(net, "bob", 1, 5), net.node("eve", LOG)
    bob.follow("ann", *[LOG] * wanted)
    net.connect(ann, bob, eve)
    net.begin()
    ann.block("eve")
    net.settle()
    bob.hold(LOG, 6)
    net.expect("bob > eve: NOTES ann declined, ann/log declined", "eve", LOG)
