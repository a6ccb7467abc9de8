"""Each setting just below and just above its limit, and peers that lie, stall or flood."""

import pytest

from ebt_node.errors import InvalidInputError, ProtocolError
from ebt_node.netproto.ebt.frames import Notes, Probe, Run
from ebt_node.replication.core import Ebt
from ebt_node.replication.settings import Settings
from ebt_node.storage.formats.records import Head
from tests.support.counting import lines_run
from tests.support.ebt_net import LATENCY, Net, eager, held, lazy, source


def opened(**settings):
    ebt = Ebt("ann", {"ann": Head(5)}, Settings(**settings))
    ebt.want("ann", 0)
    return ebt, ebt.connect("eve", {}, 0, dialled=False, native=True)


def unknown(count):
    return Notes({f"f{n}": lazy(1) for n in range(count)})


@pytest.mark.parametrize(("silence", "expected"), [(1.99, "eve"), (2.01, "cat")])
def test_timeout(silence, expected):
    net = Net(timeout=2)
    bob = net.node("bob", "ann")
    net.puppet("eve", bob, ann=lazy(5))
    net.puppet("cat", bob, ann=lazy(5))
    net.run(LATENCY + silence)
    assert source(bob, "ann") == expected


@pytest.mark.parametrize(("lag", "expected"), [(0.49, "ann"), (0.51, "cat")])
def test_grace(lag, expected):
    net = Net(grace=0.5)
    bob = net.node("bob", "ann")
    ann = net.puppet("ann", bob, ann=lazy(0))
    net.puppet("cat", bob, ann=lazy(1))
    net.run(lag)
    ann.messages(bob, "ann", 1, 1)
    net.settle()
    assert source(bob, "ann") == expected


@pytest.mark.parametrize(("feeds", "sizes"), [(0, [0]), (4, [4]), (5, [4, 1]), (8, [4, 4])])
def test_notes_per_frame(feeds, sizes):
    ebt = Ebt("ann", {f"f{n}": Head(1) for n in range(feeds)}, Settings(notes_per_frame=4))
    link = ebt.connect("bob", {}, 0, dialled=False, native=True)
    frames = [frame for _ in sizes for frame in ebt.take_frames(link)]
    assert not ebt.has_work(link)
    assert [len(frame.notes) for frame in frames] == sizes
    assert [frame.more for frame in frames] == [True] * (len(sizes) - 1) + [False]


def test_a_burst_on_many_feeds_fits_small_frames():
    net, feeds = Net(notes_per_frame=7), [f"f{n}" for n in range(300)]
    ann, bob = net.node("ann", *feeds), net.node("bob", *feeds)
    net.connect(ann, bob)
    for feed in feeds:
        ann.hold(feed, 2)
    net.converge()
    assert bob.disk.heads == ann.disk.heads
    assert max(line.replace(", and more", "").count(",") + 1 for line in net.said()) == 7


@pytest.mark.parametrize(("declined", "named"), [(3, 3), (4, 4), (5, 4)])
def test_declines_rechecked(declined, named):
    feeds = [f"f{n}" for n in range(declined)]
    ebt = Ebt("ann", dict.fromkeys(feeds, Head(1)), Settings(declines_rechecked=4))
    link = ebt.connect("bob", dict.fromkeys(feeds, -1), 0, dialled=False, native=True)
    assert len(ebt.take_frames(link)[0].notes) == named


def test_max_notes_burst_counts_each_note_and_each_frame():
    ebt, link = opened(max_notes_burst=100)
    ebt.on_control(link, unknown(99), 1000)
    ebt, link = opened(max_notes_burst=100)
    with pytest.raises(ProtocolError, match="over 100 notes"):
        ebt.on_control(link, unknown(100), 1000)


def test_max_notes_per_second():
    ebt, link = opened(max_notes_burst=100, max_notes_per_second=10)
    ebt.on_control(link, unknown(99), 0)
    for second in range(1, 50):
        ebt.on_control(link, unknown(9), second)
    with pytest.raises(ProtocolError, match="more than 10 a second"):
        ebt.on_control(link, unknown(10), 50)


@pytest.mark.parametrize("frame", [Probe(1), Run("ann", 1, 1, [b""]), Run("unknown", 1, 1, [b""])])
def test_probes_duplicates_and_unwanted_runs_count_as_notes(frame):
    ebt, link = opened(max_notes_burst=100)
    take = ebt.on_run if isinstance(frame, Run) else ebt.on_control
    for _ in range(100):
        take(link, frame, 0)
    with pytest.raises(ProtocolError, match="over 100 notes"):
        take(link, frame, 0)


def test_new_messages_never_count_as_a_flood():
    ebt, link = opened(max_notes_burst=1)
    assert all(ebt.on_run(link, Run("ann", n, n, [b""]), 0) for n in range(6, 100))


def test_max_unknown_feeds_counts_only_answers_that_wait():
    ebt, link = opened(max_unknown_feeds=50)
    for _ in range(3):
        ebt.on_control(link, unknown(50), 0)
        ebt.take_frames(link)
    with pytest.raises(ProtocolError, match="over 50 unknown feeds"):
        ebt.on_control(link, unknown(51), 0)


@pytest.mark.parametrize(
    ("name", "allowed", "refused"),
    [
        ("timeout", 0.001, 0),
        ("timeout", 1e9, float("nan")),
        ("grace", 0.001, 0),
        ("declines_rechecked", 0, -1),
        ("notes_per_frame", 1, 0),
        ("notes_per_frame", 65_536, 65_537),
        ("max_notes_burst", 1, 0),
        ("max_notes_per_second", 1, 0),
        ("max_unknown_feeds", 1, 0),
    ],
)
def test_a_setting_out_of_range_is_refused_by_name(name, allowed, refused):
    Settings(**{name: allowed})
    with pytest.raises(InvalidInputError, match=name):
        Settings(**{name: refused})


def test_a_flooder_loses_its_connection_and_an_honest_peer_goes_on():
    net = Net(max_notes_burst=100)
    ann, bob = net.node("ann", ann=30), net.node("bob", "ann")
    eve = net.puppet("eve", ann)
    net.connect(bob, ann)
    for _ in range(60):
        eve.notes(ann, ann=lazy(0))
    net.settle()
    assert (list(ann.ebt.links), held(bob, "ann")) == (["bob"], 30)


@pytest.mark.parametrize("between", [lazy(0), None, lazy(10**9 + 1)])
def test_a_staller_cannot_keep_its_turn_by_changing_its_claim(between):
    net = Net()
    bob = net.node("bob", "ann")
    eve = net.puppet("eve", bob, ann=lazy(10**9))
    net.connect(bob, net.node("cat", ann=5))
    for _ in range(32):
        net.run(0.1)
        eve.notes(bob, ann=between)
        eve.notes(bob, ann=lazy(10**9))
    assert held(bob, "ann") == 5


def test_a_staller_cannot_keep_its_turn_with_duplicates_or_runs_that_do_not_fit():
    net = Net()
    bob = net.node("bob", ann=1)
    eve = net.puppet("eve", bob, ann=lazy(10**9))
    net.connect(bob, net.node("cat", ann=5))
    for _ in range(32):
        net.run(0.1)
        eve.messages(bob, "ann", 1, 1)
        eve.messages(bob, "ann", 9, 9)
    assert held(bob, "ann") == 5


def test_a_standing_lie_delays_no_live_message_by_more_than_the_grace():
    net = Net()
    bob, cat = net.node("bob", "ann"), net.node("cat", "ann")
    net.puppet("eve", bob, ann=lazy(10**9))
    net.connect(bob, cat)
    for sequence, pause in enumerate((4, 0.1, 1, 7, 20, 60, 0.1), start=1):
        net.run(pause)
        cat.hold("ann", sequence)
        assert net.run_until(lambda sequence=sequence: held(bob, "ann") == sequence) < 0.3


@pytest.mark.parametrize(("honest", "seconds"), [("ann", 0.3), ("cat", 3.3)])
def test_a_crowd_of_new_liars_does_not_go_before_the_author_or_a_peer_that_has_delivered(
    honest, seconds
):
    net = Net()
    bob, other = net.node("bob", "ann"), net.node(honest, ann=1)
    net.connect(bob, other)
    net.settle()
    for number in range(20):
        net.puppet(f"eve{number}", bob, ann=lazy(10**9))
    net.run(1)
    other.hold("ann", 2)
    assert net.run_until(lambda: held(bob, "ann") == 2) < seconds


def test_an_author_that_was_slow_once_does_not_wait_for_the_whole_crowd():
    net = Net()
    bob = net.node("bob", "ann")
    net.puppet("ann", bob, ann=lazy(1))
    for number in range(20):
        net.puppet(f"eve{number}", bob, ann=lazy(10**9))
    net.run(4)
    assert source(bob, "ann") == "eve0"
    net.run(2.1)
    assert source(bob, "ann") == "ann"


def test_a_staller_that_delivers_after_all_is_trusted_again():
    net = Net()
    bob = net.node("bob", "ann")
    eve = net.puppet("eve", bob, ann=lazy(5))
    net.settle()
    assert bob.ebt.fetching.sources.suspects == {"eve"}
    eve.messages(bob, "ann", 1, 5)
    net.settle()
    assert bob.ebt.fetching.sources.suspects == set()


def test_no_step_does_more_work_because_there_are_more_feeds():
    def cost(feeds):
        names = [f"f{n}" for n in range(feeds)]
        net = Net()
        ann = net.node("ann", **dict.fromkeys(names, 1))
        bob = net.puppet("bob", ann, **dict.fromkeys(names, lazy(2)))
        net.puppet("cat", ann, **dict.fromkeys(names, eager(1)))
        net.run(0.1)
        ann.ebt.fetching.progress()

        def steps():
            bob.messages(ann, "f0", 2, 2)
            net.run(0.1)
            ann.follow("new")
            ann.unfollow("f1")
            ann.ebt.block("f2", "cat", True, 0)
            ann.block("f3")
            ann.wake(net.network.clock.now)
            ann.ebt.fetching.progress()

        return lines_run(steps)

    assert cost(10) == cost(500)
