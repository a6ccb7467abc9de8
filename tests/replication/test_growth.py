"""What many feeds and many links cost the machine, in objects, timers and lines run."""

import gc
import tracemalloc

import pytest

from ebt_node.netproto.ebt.frames import Digest, Note, Notes, Run
from ebt_node.netproto.ebt.native import NativeCodec
from ebt_node.replication import fetching, sources, turns
from ebt_node.replication.core import Ebt
from ebt_node.replication.settings import Settings
from ebt_node.sim.replica import author_of
from ebt_node.storage.formats.records import Head
from tests.support.counting import lines_run
from tests.support.ebt_net import Net, eager, held, lazy, source

FRAME = 100
TIMEOUT = Settings().timeout


def names(count):
    return [f"f{n}" for n in range(count)]


def machine(feeds, sequence=0):
    ebt = Ebt("me", dict.fromkeys(feeds, Head(sequence)), Settings(notes_per_frame=FRAME))
    for feed in feeds:
        ebt.want(feed, 0)
    return ebt


def drain(ebt, link):
    frames = []
    while link.has_notes() or link.frames:
        frames += ebt.take_frames(link)
    return frames


def opened(ebt, peer, notes):
    link = ebt.connect(peer, {}, 0, dialled=True, native=True)
    ebt.on_control(link, Notes(notes), 0)
    drain(ebt, link)
    return link


def deliver(ebt, link, feed, sequence, now=0):
    run = Run(feed, sequence, sequence, [b""])
    assert ebt.on_run(link, run, now)
    ebt.stored(feed, Head(sequence), now)
    ebt.settled(link.peer, run, now)


def test_a_feed_that_one_peer_offers_costs_a_few_entries_and_no_object():
    feeds = names(5000)
    ebt, notes = machine(feeds), dict.fromkeys(feeds, lazy(1))
    gc.collect()
    objects = len(gc.get_objects())
    tracemalloc.start()
    try:
        opened(ebt, "ann", notes)
        gc.collect()
        size, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ebt.fetching.progress().total == len(feeds)
    assert size / len(feeds) < 80
    assert len(gc.get_objects()) - objects < 100


def test_every_table_has_the_same_string_for_a_feed():
    ebt = machine(["".join(("a", "nn"))])
    codec = NativeCodec(bool)
    (frame,) = codec.decode(codec.encode(Notes({"ann": lazy(1)})))
    opened(ebt, "bob", frame.notes)
    (wanted,), (offered,) = ebt.holdings.wanted, ebt.fetching.sources.offered_by("bob")
    assert wanted is offered is ebt.fetching.sources.feeds_in_use()[0]


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_source_has_one_timer_however_many_feeds_it_alone_offers(is_silent):
    def cost(count):
        ebt = machine(names(count))
        link = opened(ebt, "ann", dict.fromkeys(names(count), lazy(1)))
        if not is_silent:
            deliver(ebt, link, "f0", 1, now=1)
        lines = lines_run(lambda: ebt.on_timer(TIMEOUT))
        assert ebt.fetching.sources.suspects == ({"ann"} if is_silent else set())
        assert ebt.next_deadline() == (None if is_silent else 1 + TIMEOUT)
        return lines

    assert cost(10) == cost(500)


def test_a_source_that_was_slow_to_begin_is_trusted_once_it_delivers():
    ebt = machine(names(3))
    link = opened(ebt, "ann", dict.fromkeys(names(3), lazy(1)))
    ebt.on_timer(TIMEOUT)
    deliver(ebt, link, "f0", 1, now=2 * TIMEOUT)
    assert ebt.fetching.sources.suspects == set()


def test_delivering_other_feeds_does_not_excuse_a_claim_to_more_of_our_own():
    ebt = machine(["me", "junk"])
    link = opened(ebt, "eve", {"me": lazy(5), "junk": lazy(0)})
    for second in range(1, 10):
        deliver(ebt, link, "junk", second, now=second)
        ebt.on_timer(second)
        assert ("eve" in ebt.fetching.sources.suspects) == (second >= TIMEOUT)


def test_a_feed_that_a_busy_source_leaves_out_goes_to_a_peer_that_comes_later():
    net = Net()
    bob = net.node("bob", "busy", "stuck")
    eve = net.puppet("eve", bob, busy=lazy(1000), stuck=lazy(5))
    for sequence in range(1, 100):
        if sequence == 60:
            net.connect(bob, net.node("cat", stuck=5))
        eve.messages(bob, "busy", sequence, sequence)
        net.run(0.1)
    assert (held(bob, "stuck"), source(bob, "busy")) == (5, "eve")


def test_timers_that_run_out_together_are_served_over_several_calls(monkeypatch):
    monkeypatch.setattr(sources, "TIMERS_A_TURN", 4)
    ebt, moved = machine(feeds := names(10)), []
    for peer in "ann", "bob":
        opened(ebt, peer, dict.fromkeys(feeds, lazy(1)))
    while ebt.next_deadline() <= TIMEOUT:
        ebt.on_timer(TIMEOUT)
        moved.append([ebt.fetching.sources.of(feed) for feed in feeds].count("bob"))
    assert moved == [4, 8, 10]


@pytest.mark.parametrize("peer", ["new", "level", "wiped"])
def test_no_call_names_or_skips_more_than_a_frame_of_feeds(peer):
    def costliest_call(count):
        ebt = machine(feeds := names(count), 1)
        clock = {} if peer == "new" else dict.fromkeys(feeds, 1)
        link = ebt.connect("ann", clock, 0, dialled=False, native=True)
        costs, frames = [], []

        def take_all():
            while ebt.has_work(link):
                assert ebt.take_woken() == ["ann"]
                costs.append(lines_run(lambda: frames.extend(ebt.take_frames(link))))

        take_all()
        ebt.on_control(link, Notes({}), 0)
        take_all()
        if peer == "wiped":
            ebt.on_control(link, Digest(0, (0,)), 0)
            take_all()
            ebt.on_control(link, Digest(0, (0,) * len(frames[-1].buckets)), 0)
            take_all()
        named = [feed for frame in frames if isinstance(frame, Notes) for feed in frame.notes]
        assert named == ([] if peer == "level" else feeds)
        return max(costs)

    assert costliest_call(2 * FRAME) == costliest_call(10 * FRAME)


def test_a_feed_that_grows_during_the_opening_is_announced_and_the_digests_agree():
    net, feeds = Net(notes_per_frame=1), dict.fromkeys(names(5), 1)
    ann, bob = net.node("ann", **feeds), net.node("bob", **feeds)
    net.sync(bob, ann)
    net.counts.clear()
    net.connect(bob, ann)
    net.run_until(lambda: "bob" in ann.ebt.links and len(ann.ebt.links["bob"].opening) < 4)
    for feed in "f0", "f4":
        ann.hold(feed, 2)
    net.converge()
    assert (held(bob, "f0"), held(bob, "f4"), net.counts["digests"]) == (2, 2, 2)


def test_an_entry_costs_a_relay_nothing_for_the_links_that_have_declined_its_feed():
    def cost(devices):
        ebt = machine(feeds := names(devices))
        links = [opened(ebt, feed, dict.fromkeys(feeds) | {feed: lazy(0)}) for feed in feeds]
        hq = opened(ebt, "hq", dict.fromkeys(feeds, eager(0)))
        ebt.take_woken()

        def relay():
            deliver(ebt, links[0], "f0", 1)
            assert ebt.take_woken() == ["f0", "hq"]
            assert ebt.take_reads(hq, 10) == [("f0", 1, 1)]
            ebt.reconsider_gaps("f0")
            ebt.dropped("f0", Head(1, first=2), 0)
            ebt.ask_again("f0")

        return lines_run(relay)

    assert cost(2) == cost(40)


def test_a_link_in_the_place_of_one_that_declined_a_feed_hears_of_it():
    ebt = machine(["dan"])
    opened(ebt, "ann", {"dan": None})
    ebt.disconnect("ann", 0)
    link = opened(ebt, "bob", {"dan": lazy(0)})
    ebt.stored("dan", Head(1), 0)
    assert drain(ebt, link) == [Notes({"dan": Note(1, None)})]


@pytest.mark.parametrize(
    ("sizes", "parts"),
    [
        ([3], [[3]]),
        ([4, 0], [[4, 0]]),
        ([9], [[4], [4], [1]]),
        ([4, 4], [[4], [4]]),
        ([1, 5, 1], [[1, 3], [2, 1]]),
    ],
)
def test_what_a_peer_sends_is_taken_in_turns_of_so_many_notes(monkeypatch, sizes, parts):
    monkeypatch.setattr(turns, "NOTES_A_TURN", 4)
    feeds = iter(names(9))
    frames = [Notes({next(feeds): None for _ in range(size)}) for size in sizes]
    cut = list(turns.in_turns(frames))
    assert [[len(frame.notes) for frame in turn] for turn in cut] == parts
    assert [feed for turn in cut for frame in turn for feed in frame.notes] == names(sum(sizes))
    assert [frame.more for turn in cut for frame in turn].count(False) == len(sizes)


def test_an_opening_to_a_leaf_says_so_at_its_end_though_it_is_taken_in_turns():
    opening = Notes(dict.fromkeys(names(turns.NOTES_A_TURN + 1)), to_leaf=True)
    parts = [frame for turn in turns.in_turns([opening]) for frame in turn]
    assert [(part.more, part.to_leaf) for part in parts] == [(True, False), (False, True)]


def test_what_follows_a_large_packet_is_not_decoded_in_the_same_turn():
    def decode(bodies):
        groups.append(bodies)
        return bodies

    groups, large = [], bytes(turns.LARGE_PACKET_BYTES)
    frames = turns.decoded([b"a", large, b"b", b"c"], decode)
    assert next(frames) == b"a" and groups == [[b"a", large]]
    assert list(frames) == [large, b"b", b"c"] and len(groups) == 2


def test_a_sync_that_breaks_off_is_counted_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(fetching, "MAX_UNCOUNTED", 10)

    def costliest_call(count):
        ebt, costs = machine(feeds := names(count)), []
        opened(ebt, "ann", dict.fromkeys(feeds, lazy(2)))
        ebt.fetching.progress()
        ebt.disconnect("ann", 0)
        while ebt.next_deadline() is not None:
            assert ebt.fetching.progress().total == 2 * count
            costs.append(lines_run(lambda: ebt.on_timer(0)))
        opened(ebt, "ann", {})
        while ebt.next_deadline() is not None:
            ebt.on_timer(0)
        assert ebt.fetching.progress().total == 0
        return max(costs)

    assert costliest_call(30) == costliest_call(300)


def test_a_main_feed_is_named_before_its_log_whichever_was_wanted_first():
    ebt = Ebt("me", {}, Settings(), author_of)
    for feed in "ann/log", "ann":
        ebt.want(feed, 0)
    (frame,) = ebt.take_frames(ebt.connect("bob", {}, 0, dialled=False, native=True))
    assert list(frame.notes) == ["ann", "ann/log"]


def test_a_link_that_always_has_live_messages_still_sends_its_backlog():
    busy = names(8)
    ebt = machine([*busy, "old"], sequence=1)
    link = opened(ebt, "hq", dict.fromkeys(busy, eager(1)) | {"old": eager(0)})
    for feed in busy:
        ebt.stored(feed, Head(2), 0)
    taken = [[read.feed for read in ebt.take_reads(link, 2)] for _ in range(4)]
    assert taken == [["f0", "f1"], ["old"]] * 2


def test_many_runs_are_taken_in_turns_too():
    runs = [Run(feed, 1, 1, [b""]) for feed in names(turns.NOTES_A_TURN)]
    cut = list(turns.in_turns(runs))
    assert len(cut) == turns.NOTES_A_RUN and [run for turn in cut for run in turn] == runs
