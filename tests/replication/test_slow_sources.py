"""A source that delivers, but slowly, gives way to a much faster one, and to no other."""

import pytest

from ebt_node.netproto.ebt.frames import Notes, Run
from ebt_node.replication.core import Ebt
from ebt_node.replication.settings import Settings
from ebt_node.storage.formats.records import Head
from tests.support.ebt_net import Net, held, lazy, source

TIMEOUT = Settings().timeout
JUST_IN_TIME = TIMEOUT - 0.1


def relay(net, name, taker, seconds_a_turn=0.001, **holds):
    """A real node that sends ten messages of each feed in a turn."""
    node = net.node(name, **holds)
    node.read_seconds = seconds_a_turn
    net.connect(taker, node)
    net.run(0.05)
    return node


def trickler(net, name, taker, *feeds, every=JUST_IN_TIME, messages=1):
    """Claims much, and keeps sending the next messages of the feeds that it is asked for."""
    puppet = net.puppet(name, taker, **dict.fromkeys(feeds, lazy(10**6)))

    def drip():
        for feed in feeds:
            if taker.ebt.fetching.sources.asks(feed, name):
                puppet.messages(taker, feed, held(taker, feed) + 1, held(taker, feed) + messages)
        net.network.clock.after(every, drip)

    net.network.clock.after(0.02, drip)
    net.run(0.05)
    return puppet


def times_asked(net):
    return len(net.said("bob >", "eager"))


def test_the_machine_asks_a_second_peer_and_drops_the_first_once_it_is_beaten():
    ebt = Ebt("bob", {}, Settings())
    ebt.want("ann", 0)
    eve, cat = (ebt.connect(peer, {}, 0, dialled=True, native=False) for peer in ("eve", "cat"))

    def deliver(link, first, last, now):
        run = Run("ann", first, last, [b""])
        assert ebt.on_run(link, run, now)
        ebt.stored("ann", Head(last), now)
        ebt.settled(link.peer, run, now)

    def asked(link):
        return [frame.notes["ann"].eager for frame in ebt.take_frames(link)]

    for link in (eve, cat):
        ebt.on_control(link, Notes({"ann": lazy(100)}), 0)
    assert (asked(eve), asked(cat)) == ([True], [False])
    deliver(eve, 1, 1, 2)
    deliver(eve, 2, 2, 4)
    assert ebt.next_deadline() == 2 + TIMEOUT
    ebt.on_timer(2 + TIMEOUT)
    assert (asked(eve), asked(cat)) == ([], [True])
    deliver(cat, 3, 10, 5.1)
    assert (asked(eve), ebt.fetching.sources.of("ann")) == ([], "eve")
    deliver(cat, 11, 11, 5.2)
    assert (asked(eve), asked(cat), ebt.fetching.sources.of("ann")) == ([False], [], "cat")


@pytest.mark.parametrize("slow", ["eve", "ann"])
@pytest.mark.parametrize(("every", "messages"), [(JUST_IN_TIME, 1), (0.2, 1), (0.1, 10)])
def test_a_much_faster_peer_takes_over_even_from_the_author(slow, every, messages):
    net = Net()
    bob = net.node("bob", "ann")
    trickler(net, slow, bob, "ann", every=every, messages=messages)
    relay(net, "cat", bob, ann=5000)
    assert net.run_until(lambda: source(bob, "ann") == "cat") < 2 * TIMEOUT
    assert net.run_until(lambda: held(bob, "ann") >= 5000) < 1
    assert bob.ebt.fetching.duplicates <= 20


@pytest.mark.parametrize("count", [2, 200])
def test_a_trickle_on_each_of_many_feeds_loses_them_all_at_once(count):
    net, feeds = Net(), [f"f{n}" for n in range(count)]
    bob = net.node("bob", *feeds)
    trickler(net, "eve", bob, *feeds)
    relay(net, "cat", bob, **dict.fromkeys(feeds, 30))
    assert net.run_until(lambda: bob.ebt.holdings.messages >= 30 * count) < 2 * TIMEOUT + 0.5


def test_speed_on_one_feed_hides_no_trickle_on_another():
    net = Net()
    bob = net.node("bob", "ann", "junk")
    eve = trickler(net, "eve", bob, "ann")
    relay(net, "cat", bob, ann=500)
    for step in range(60):
        eve.messages(bob, "junk", 1000 * step + 1, 1000 * step + 1000)
        net.run(0.1)
    assert held(bob, "ann") == 500


def test_a_faster_peer_that_comes_later_takes_over():
    net = Net()
    bob = net.node("bob", "ann")
    for name in ("eve", "fay"):
        trickler(net, name, bob, "ann")
    net.run(200)
    relay(net, "cat", bob, ann=1000)
    assert net.run_until(lambda: held(bob, "ann") >= 1000) < 2 * TIMEOUT


def test_a_source_that_slows_down_loses_to_a_peer_that_it_had_beaten():
    net = Net()
    bob = net.node("bob", "ann")
    eve = relay(net, "eve", bob, 0.05, ann=10**6)
    relay(net, "cat", bob, 0.05, ann=10**6)
    net.run(10)
    assert (times_asked(net), source(bob, "ann")) == (2, "eve")
    eve.read_seconds = JUST_IN_TIME
    assert net.run_until(lambda: source(bob, "ann") == "cat") < 3 * TIMEOUT


def test_a_peer_that_lost_is_tried_again_in_case_it_has_got_faster():
    net = Net()
    bob = net.node("bob", "ann")
    trickler(net, "eve", bob, "ann")
    cat = relay(net, "cat", bob, 2 * TIMEOUT, ann=1000)
    net.run(10)
    assert source(bob, "ann") == "eve"
    cat.read_seconds = 0.001
    assert net.run_until(lambda: held(bob, "ann") >= 1000) < 17 * TIMEOUT


def test_a_crowd_of_tricklers_costs_one_timeout_each():
    net = Net()
    bob = net.node("bob", "ann")
    for number in range(20):
        trickler(net, f"eve{number}", bob, "ann")
    relay(net, "cat", bob, ann=1000)
    assert net.run_until(lambda: held(bob, "ann") >= 1000) < 21 * TIMEOUT


def test_tricklers_that_pass_a_feed_between_them_lose_it():
    net = Net()
    bob = net.node("bob", "ann")
    pair = {name: net.puppet(name, bob, ann=lazy(10**6)) for name in ("eve", "fay")}
    for sequence, puppet in enumerate(pair.values(), start=1):
        puppet.messages(bob, "ann", sequence, sequence)
    relay(net, "cat", bob, ann=1000)
    for _ in range(10):
        if puppet := pair.get(source(bob, "ann")):
            puppet.messages(bob, "ann", held(bob, "ann") + 1, held(bob, "ann") + 1)
            puppet.notes(bob, ann=lazy(0))
            puppet.notes(bob, ann=lazy(10**6))
        net.run(1)
    assert held(bob, "ann") >= 1000


def test_a_source_that_claims_nothing_and_sends_within_each_grace_loses_the_feed():
    net = Net()
    bob = net.node("bob", "ann")
    ann = net.puppet("ann", bob, ann=lazy(0))
    relay(net, "cat", bob, ann=1000)
    for sequence in range(1, 20):
        ann.messages(bob, "ann", sequence, sequence)
        net.run(0.2)
    assert held(bob, "ann") == 1000


@pytest.mark.parametrize("classic", [False, True])
@pytest.mark.parametrize("seconds_a_turn", [JUST_IN_TIME, 1, 0.1])
def test_equally_slow_peers_never_swap_and_send_few_duplicates(seconds_a_turn, classic):
    net = Net()
    bob = net.node("bob", "ann", classic=classic)
    for name in ("cat", "dan", "eve", "fay"):
        relay(net, name, bob, seconds_a_turn, ann=10**6)
    sources = set()
    for _ in range(600):
        net.run(1)
        sources.add(source(bob, "ann"))
    assert sources == {"cat"}
    assert times_asked(net) == 1 + 3 * 3
    assert bob.ebt.fetching.duplicates < 0.05 * held(bob, "ann")


def test_peers_behind_our_own_slow_link_never_swap():
    net = Net()
    bob = net.node("bob", "ann")
    peers = [relay(net, name, bob, 0.1, ann=10**6) for name in ("cat", "dan", "eve")]
    sources = set()
    for _ in range(3000):
        senders = sum(peer.ebt.outbox.pushes("ann", "bob") for peer in peers)
        for peer in peers:
            peer.read_seconds = 0.1 * max(1, senders)
        net.run(0.1)
        sources.add(source(bob, "ann"))
    assert sources == {"cat"}
    assert held(bob, "ann") > 0.97 * 30_000


def test_no_second_peer_is_asked_while_our_own_disk_is_what_is_slow():
    net = Net()
    bob = net.node("bob", "ann")
    bob.write_seconds = 2
    relay(net, "cat", bob, 1, ann=10**6)
    relay(net, "dan", bob, ann=10**6)
    net.run(60)
    assert (times_asked(net), bob.ebt.fetching.duplicates) == (1, 0)


def test_no_second_peer_is_asked_for_a_feed_that_will_soon_be_whole():
    net = Net()
    bob = net.node("bob", "ann")
    for name in ("cat", "dan"):
        relay(net, name, bob, 0.1, ann=3000)
    net.converge()
    assert (times_asked(net), bob.ebt.fetching.duplicates) == (1, 0)


@pytest.mark.parametrize(("pause", "burst"), [(0.05, 1), (JUST_IN_TIME, 1), (TIMEOUT, 50), (20, 1)])
def test_a_live_feed_keeps_a_source_that_is_a_little_late(pause, burst):
    net = Net()
    bob, ann = net.node("bob", "ann"), net.node("ann", "ann")
    relay(net, "cat", bob, ann=1)
    net.connect(net.by_name["cat"], ann)
    ann.hold("ann", 1)
    net.connect(bob, net.node("dan", "ann"), ann)
    net.by_name["cat"].read_seconds = 0.1 if burst == 1 else 0.02
    net.begin()
    for _ in range(200):
        ann.publish(burst)
        net.run(pause)
    assert (times_asked(net), bob.ebt.fetching.duplicates) == (0, 0)


@pytest.mark.parametrize("how", ["leaves", "declines", "is unfollowed", "source leaves"])
def test_a_trial_that_is_cut_short_leaves_both_ends_agreed(how):
    net = Net()
    bob = net.node("bob", "ann")
    cat, dan = (relay(net, name, bob, 2, ann=400) for name in ("cat", "dan"))
    net.run_until(lambda: dan.ebt.outbox.pushes("ann", "bob"))
    {
        "leaves": lambda: net.hang_up(dan, bob),
        "declines": lambda: dan.unreadable.add("ann"),
        "is unfollowed": lambda: bob.unfollow("ann"),
        "source leaves": lambda: net.hang_up(cat, bob),
    }[how]()
    net.converge()
    assert bob.ebt.next_deadline() is None
